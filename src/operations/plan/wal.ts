import type { Sql } from "../../db/sql.js";

/** The log that a sweep writes, before any vacuum. docs/planning.md has the method and its measured error. */
export interface WalEstimate {
  /** If the rows that go fill their pages together, as those of one period do. */
  bytes: number;
  /** If each shares its page with rows that stay. */
  bytesIfScattered: number;
}

export interface Deletion {
  threads: number;
  rows: number;
  diskBytes: number;
}

const PAGE = 8192;
/** One record locks the row and one deletes it. */
const PER_ROW = 2 * 56;
/** Its rows in the catalog and the journal, with their index entries. */
const PER_THREAD = 3400;
/** A large value lies in TOAST chunks of about 2 kB, and each is deleted by a record of its own. */
const PER_STORED_BYTE = 56 / 2000;
/** Page headers, padding and the chunks' own headers. */
const PAGE_OVERHEAD = 1.08;

export async function estimateWal(sql: Sql, deletion: Deletion, tableBytes: number): Promise<WalEstimate> {
  const { threads, rows, diskBytes } = deletion;
  const [server] = await sql.query<{ images: boolean }>("select current_setting('full_page_writes')::bool as images");
  const records = PER_THREAD * threads + PER_ROW * rows + PER_STORED_BYTE * diskBytes;
  // The first change to a page after a checkpoint logs the whole page.
  const withPages = (bytes: number): number => Math.round(records + (server?.images ? Math.min(bytes, tableBytes) : 0));
  return { bytes: withPages(PAGE_OVERHEAD * diskBytes), bytesIfScattered: withPages(diskBytes + PAGE * rows) };
}
