// The catalog SQL behind `stats` and the console's overview.

import type { ThreadStatus } from "../catalog/threads.js";
import type { Sql } from "../db/database.js";
import type { ThreadState } from "../settings/settings.js";

export interface Figures {
  hotBytes: number;
  coldBytes: number;
  sourceBytes: number;
  coldSourceBytes: number;
  archives: number;
  verifiedArchives: number;
  verifiedWithinDays: number;
  threadsByStatus: Record<ThreadStatus, number>;
  threadsByState: Record<ThreadState, { live: number; archived: number }>;
  monthlySavings: number;
}

export interface RecordedMeasurement {
  at: Date;
  /** Both in milliseconds. */
  took: number;
  age: number;
  figures: Figures;
}

interface SizeAt extends Pick<Figures, "hotBytes" | "coldBytes"> {
  at: Date;
}

export async function recordMeasurement(sql: Sql, schemas: string[], figures: Figures, took: number): Promise<void> {
  await sql.query(
    `with old as (delete from coldthread.measurements where hour < now() - interval '400 days')
      insert into coldthread.measurements values ($1, date_trunc('hour', now()), now(), $2, $3)
      on conflict (schemas, hour) do update set at = now(), took_ms = $2, figures = $3`,
    [schemas, took, JSON.stringify(figures)],
  );
}

export async function lastMeasurement(sql: Sql, schemas: string[]): Promise<RecordedMeasurement | undefined> {
  const [last] = await sql.query<RecordedMeasurement>(
    `select at, took_ms as took, 1000 * extract(epoch from now() - at)::float8 as age, figures
      from coldthread.measurements where schemas = $1 order by hour desc limit 1`,
    [schemas],
  );
  return last;
}

/** Oldest first: one for each hour of the last two days, and for each day before those. */
export function readSizeHistory(sql: Sql, schemas: string[]): Promise<SizeAt[]> {
  const period = "case when hour > now() - interval '2 days' then hour else date_trunc('day', hour) end";
  return sql.query<SizeAt>(
    `select distinct on (${period}) at, figures->'hotBytes' as "hotBytes", figures->'coldBytes' as "coldBytes"
      from coldthread.measurements where schemas = $1 order by ${period}, at desc`,
    [schemas],
  );
}

interface ArchiveGroup {
  status: ThreadStatus;
  state: ThreadState;
  threads: number;
  /** Archives of any generation. */
  verified: number;
}

export function countArchiveGroups(sql: Sql, schemas: string[], verifiedWithinDays: number): Promise<ArchiveGroup[]> {
  return sql.query<ArchiveGroup>(
    `select status, state, count(*) filter (where a.generation = t.generation)::int as threads,
        count(*) filter (where damage is null and checked_at > now() - $2 * interval '1 day')::int as verified
      from coldthread.archives a join coldthread.threads t using (schema_name, thread_id)
      where schema_name = any($1) group by 1, 2`,
    [schemas, verifiedWithinDays],
  );
}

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
