import type pg from "pg";
import type { ArchiveReader, Archives } from "./archives.js";
import { type Entry, liveDigests, readLedger } from "./ledger.js";
import { inventedRows, owedRows } from "./rows.js";

export interface Audit {
  owed: Entry[];
  live: Set<string>;
  archives: Archives;
  /** Owed, and neither in Postgres nor in a sound archive. */
  lost: Entry[];
  invented: Entry[];
}

/** Looks for every row that is owed. Nothing may be writing meanwhile. */
export async function audit(db: pg.Pool, schemas: string[], reader: ArchiveReader): Promise<Audit> {
  const [ledger, live, archives] = await Promise.all([readLedger(db), liveDigests(db, schemas), reader.read()]);
  const owed = owedRows(ledger);
  const lost = owed.filter(({ digest }) => !live.has(digest) && !archives.holding.has(digest));
  return { owed, live, archives, lost, invented: inventedRows(ledger) };
}
