import type { PerTable } from "../checkpoints/tables.js";

/** What was really written or read. An intact archive gives its reader the summary that it gave its writer. */
export interface ArchiveSummary {
  storedBytes: number;
  /** Of the stored object, in hex. */
  sha256: string;
  /** Of the `COPY` rows. */
  sourceBytes: number;
  rows: PerTable<number>;
  /** The same for the same columns and rows, whatever else the header says. */
  contentDigest: string;
}
