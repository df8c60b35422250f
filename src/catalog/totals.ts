import type { Sql } from "../db/sql.js";

export interface ArchiveTotals {
  /** Every generation counts. */
  archives: number;
  threads: number;
  sourceBytes: number;
  storedBytes: number;
  damaged: number;
  /** Threads whose rows have left Postgres, in whole or part, and the size of the rows in their current archives. */
  coldThreads: number;
  coldSourceBytes: number;
}

export async function readArchiveTotals(sql: Sql, schemas: string[]): Promise<ArchiveTotals> {
  const cold = "filter (where a.generation = t.generation and t.status <> 'live')";
  const [totals] = await sql.query<ArchiveTotals>(
    `select count(*)::int as archives, count(*) filter (where a.generation = t.generation)::int as threads,
        coalesce(sum(source_bytes), 0)::float8 as "sourceBytes", coalesce(sum(stored_bytes), 0)::float8 as "storedBytes",
        count(damage)::int as damaged, count(*) ${cold}::int as "coldThreads",
        coalesce(sum(source_bytes) ${cold}, 0)::float8 as "coldSourceBytes"
      from coldthread.archives a join coldthread.threads t using (schema_name, thread_id) where schema_name = any($1)`,
    [schemas],
  );
  if (!totals) throw new Error("An aggregate returned no row");
  return totals;
}

export interface RecordedSize {
  at: Date;
  bytes: number;
}

/** The size on disk of the tables after each of the last sweeps that deleted rows, oldest first. */
export async function readRecordedSizes(sql: Sql, limit: number): Promise<RecordedSize[]> {
  const sizes = await sql.query<RecordedSize>(
    `select finished_at as at, (totals#>>'{disk,bytesAfter}')::float8 as bytes from coldthread.runs
      where finished_at is not null and totals#>>'{disk,bytesAfter}' is not null order by id desc limit $1`,
    [limit],
  );
  return sizes.reverse();
}
