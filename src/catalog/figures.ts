import type { Sql } from "../db/sql.js";
import type { ThreadState } from "../settings/settings.js";
import { LAST_LOOK } from "./migrations/007-cold-archives.js";
import type { ThreadStatus } from "./threads.js";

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

export interface Measured {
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

export async function lastMeasurement(sql: Sql, schemas: string[]): Promise<Measured | undefined> {
  const [last] = await sql.query<Measured>(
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

// For monitoring. Times are seconds since the epoch, and every figure is of all schemas together.

interface Vitals {
  createdAt: number;
  paused: boolean;
  rebuilding: boolean;
  damaged: number;
  oldestCheckAt: number | null;
  pendingErasures: number;
  oldestErasureAt: number | null;
  unsealedEntries: number;
}

/** Reads only indexes and small tables, however many archives there are. */
export async function readVitals(sql: Sql): Promise<Vitals> {
  const [vitals] = await sql.query<Vitals>(
    `select (select date_part('epoch', min(applied_at)) from coldthread.migrations) as "createdAt",
        paused_at is not null as paused, rebuilding or rebuild is not null as rebuilding,
        (select count(*)::int from coldthread.archives where damage is not null) as damaged,
        (select date_part('epoch', min(${LAST_LOOK})) from coldthread.archives) as "oldestCheckAt",
        (select count(*)::int from coldthread.journal where seq is null) as "unsealedEntries", erasures.*
      from coldthread.control, (select -- A request may be waiting for the long-term store alone.
          greatest(count(*), (select count(*) from coldthread.receipts where pending_id is not null))::int as "pendingErasures",
          date_part('epoch', min(at)) as "oldestErasureAt"
        from (select requested_at as at from coldthread.erasure_requests
          union all select erased_at from coldthread.tombstones where finished_at is null) pending) erasures`,
  );
  if (!vitals) throw new Error("coldthread.control has no row");
  return vitals;
}

interface NightlyRun<Totals> {
  startedAt: number;
  finishedAt: number;
  failed: boolean;
  totals: Totals;
}

export async function lastNightlyRun<Totals>(
  sql: Sql,
  which: "any" | "successful",
): Promise<NightlyRun<Totals> | undefined> {
  const [run] = await sql.query<NightlyRun<Totals>>(
    `select date_part('epoch', started_at) as "startedAt", date_part('epoch', finished_at) as "finishedAt",
        error is not null as failed, totals
      from coldthread.runs where nightly ${which === "successful" ? "and error is null" : ""} order by id desc limit 1`,
  );
  return run;
}

export interface Inventory {
  takenAt: number;
  archives: number;
  sourceBytes: number;
  storedBytes: number;
  holds: number;
  threads: Record<"archived" | "trimmed" | "forgotten", number>;
}

/** Reads every row of the catalog's two large tables. */
export async function takeInventory(sql: Sql): Promise<Inventory> {
  const [inventory] = await sql.query<Inventory>(
    `select date_part('epoch', now()) as "takenAt", count(*)::int as archives,
        coalesce(sum(source_bytes), 0)::float8 as "sourceBytes", coalesce(sum(stored_bytes), 0)::float8 as "storedBytes",
        (select count(*)::int from coldthread.holds where released_at is null and filter_id is null) as holds,
        (select json_build_object('archived', count(*) filter (where status = 'archived'),
          'trimmed', count(*) filter (where status = 'trimmed'),
          'forgotten', count(*) filter (where status = 'forgotten')) from coldthread.threads) as threads
      from coldthread.archives`,
  );
  if (!inventory) throw new Error("An aggregate returned no row");
  return inventory;
}
