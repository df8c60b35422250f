// The records of sweeps: each one's job as a run, the scheduled times that have had theirs, and where a sweep that
// stopped early got to.

import type { Sql } from "../db/database.js";
import { KILLED } from "./jobs.js";

/** Why some threads failed. The message has the next step, and names no thread. */
export interface FailureCause {
  code: string;
  retryable: boolean;
  message: string;
  count: number;
}

/** A sweep, from when it was asked for. It names no thread. */
export interface Run {
  id: number;
  jobId: string;
  mode: string;
  actor: string;
  /** The scheduled time that the run stands for. */
  slot: Date | null;
  /** It archives from all threads, and was not interrupted by hand. */
  full: boolean;
  /** Null for a run of an earlier release. `threads` is how many were named. */
  asked: { limit?: number; stopAfter?: number; olderThan?: number; threads?: number; labelled: boolean } | null;
  /** Until it starts, when it was asked for. */
  startedAt: Date;
  finishedAt: Date | null;
  status: "running" | "done" | "partial" | "paused" | "failed";
  /** A coarser `status`. */
  outcome: "running" | "killed" | "done" | "failed";
  /** Since when it has been due with no worker. */
  waitingSince: Date | null;
  /** When the workers try again, after an attempt that failed. */
  retryAt: Date | null;
  canRetry: boolean;
  /** Null if it never started. */
  totals: Record<string, unknown> | null;
  causes: FailureCause[];
  error: string | null;
}

const RUNS = `select run as id, id as "jobId", mode, actor, slot, is_full as full, asked, schemas, retry_of,
    coalesce(started_at, created_at) as "startedAt", finished_at as "finishedAt",
    case when finished_at is not null then status when killed or problem is not null then 'failed' else 'running' end as status,
    case when killed then 'killed' when problem is not null then 'failed' when finished_at is null then 'running' else 'done' end as outcome,
    case when (status = 'waiting' or ${KILLED}) and not killed and due_at <= now() then greatest(due_at, seen_at) end as "waitingSince",
    case when finished_at is null and not killed and problem is not null then due_at end as "retryAt",
    request is not null and (killed or status in ('partial', 'paused', 'failed')) as "canRetry",
    totals - 'causes' as totals, coalesce(totals->'causes', '[]') as causes,
    case when killed then 'Its process ended before it did. Run it again.' else problem->>'message' end as error
  from coldthread.jobs, lateral (select queue is null and ${KILLED} as killed) derived where run is not null`;

/**
 * SQL: the run `later` did all that the run `r` should have. Only the policy's own ages can stand in for a scheduled
 * sweep, and a sweep by hand that never started needs no more than a full one that works.
 */
const MAKES_GOOD = `later.id > r.id and later.status = 'done' and later.full
  and (r.slot is null or later.asked->'olderThan' is null)
  and (later.schemas @> r.schemas is not false or r.slot is null and r.totals is null)`;

async function selectRuns(sql: Sql, where: string, limit: number, values: unknown[] = []): Promise<Run[]> {
  const rows = await sql.query<Run & { schemas: unknown; retry_of: unknown }>(
    `with runs as not materialized (${RUNS}) select * from runs r where ${where} order by id desc limit $1`,
    [limit, ...values],
  );
  return rows.map(({ schemas: _schemas, retry_of: _retryOf, ...run }) => run);
}

/** Newest first. */
export function readRuns(
  sql: Sql,
  limit: number,
  { before, mode }: { before?: number; mode?: string } = {},
): Promise<Run[]> {
  return selectRuns(sql, "($2::int is null or id < $2) and ($3::text is null or mode = $3)", limit, [before, mode]);
}

export async function readRun(sql: Sql, id: number): Promise<Run | undefined> {
  return (await selectRuns(sql, "id = $2::bigint", 1, [id]))[0];
}

/** Of the last thousand runs, those that failed, and that neither a retry nor a later sweep has made good. */
export function readFailedRuns(sql: Sql): Promise<Run[]> {
  const where = `id > (select max(run) - 1000 from coldthread.jobs) and status = 'failed' and "retryAt" is null
    and not exists (select from runs later where later.id > r.id and (later.retry_of = r."jobId" or ${MAKES_GOOD}))`;
  return selectRuns(sql, where, 20);
}

const LAST = {
  full: "r.full and status <> 'running'",
  successful: "r.full and status in ('done', 'partial') and error is null",
  scheduled: "slot is not null and status <> 'running'",
  unfinished: `slot is not null and "finishedAt" is null and outcome <> 'killed'`,
};

export async function readLastRun(sql: Sql, which: keyof typeof LAST): Promise<Run | undefined> {
  return (await selectRuns(sql, LAST[which], 1))[0];
}

/** The newest run that did all that this one should have. */
export async function readRunThatMadeGood(sql: Sql, { id }: Run): Promise<Run | undefined> {
  const where = `id = (select max(later.id) from runs r, runs later where r.id = $2 and ${MAKES_GOOD})`;
  return (await selectRuns(sql, where, 1, [id]))[0];
}

/** Scheduled times up to this one need no run. A schedule that is new starts from now. */
export async function scheduleDoneThrough(sql: Sql, name: string): Promise<Date> {
  await sql.query("insert into coldthread.schedules (name) values ($1) on conflict do nothing", [name]);
  const [row] = await sql.query<{ time: Date }>(
    "select settled_through as time from coldthread.schedules where name = $1",
    [name],
  );
  return row?.time ?? new Date();
}

/** False if the scheduled time already has its job, or its schedule has been removed. */
export async function settleSlot(sql: Sql, name: string, slot: Date): Promise<boolean> {
  const rows = await sql.query(
    "update coldthread.schedules set settled_through = $2 where name = $1 and settled_through < $2 returning name",
    [name, slot],
  );
  return rows.length > 0;
}

/** Removes every other schedule, asks its job to stop, and returns their names. */
export async function keepOnlySchedules(sql: Sql, names: string[]): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    `with stale as (delete from coldthread.schedules where name <> all($1) returning name),
      stopped as (update coldthread.jobs set stop = true where finished_at is null and key in (table stale))
    table stale`,
    [names],
  );
  return rows.map(({ name }) => name);
}

/**
 * The time after which the next sweep is owed: the last scheduled time that has had its job, or the start of the last
 * full sweep, or else the catalog's making. A sweep by hand stands in for a scheduled one only if it is done.
 */
export async function sweepsOwedSince(sql: Sql, scheduled: boolean): Promise<Date> {
  const [row] = await sql.query<{ time: Date }>(
    `select coalesce(greatest((select max(settled_through) from coldthread.schedules where $1 and name like 'sweep %'),
        (select created_at from coldthread.jobs where run is not null and is_full
          and (not $1 or status = 'done' and asked->'olderThan' is null) order by run desc limit 1)),
      (select min(applied_at) from coldthread.migrations)) as time`,
    [scheduled],
  );
  return row?.time ?? new Date();
}

/** The last thread that a sweep dealt with before it stopped early. */
export interface SweepCursor {
  schema: string;
  threadId: string;
}

/** The newest cursor among these schemas. */
export async function readCursor(sql: Sql, mode: string, schemas: string[]): Promise<SweepCursor | undefined> {
  const [cursor] = await sql.query<SweepCursor>(
    `select schema_name as schema, thread_id as "threadId" from coldthread.cursors
      where mode = $1 and schema_name = any($2) order by stopped_at desc limit 1`,
    [mode, schemas],
  );
  return cursor;
}

export async function saveCursor(sql: Sql, mode: string, cursor: SweepCursor): Promise<void> {
  await sql.query(
    `insert into coldthread.cursors values ($1, $2, $3)
      on conflict (schema_name, mode) do update set thread_id = excluded.thread_id, stopped_at = now()`,
    [cursor.schema, mode, cursor.threadId],
  );
}

export async function clearCursors(sql: Sql, mode: string, schemas: string[]): Promise<void> {
  await sql.query("delete from coldthread.cursors where mode = $1 and schema_name = any($2)", [mode, schemas]);
}
