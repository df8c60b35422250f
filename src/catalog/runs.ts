// The records of sweeps: each run, the scheduled times that are done, and where a sweep that stopped early got to.

import type { Sql } from "../db/database.js";

export interface Run {
  id: number;
  mode: string;
  actor: string;
  /** The scheduled time that the run stands for. */
  slot: Date | null;
  startedAt: Date;
  finishedAt: Date | null;
  outcome: "running" | "killed" | "done" | "failed";
  totals: Record<string, unknown> | null;
  error: string | null;
}

/** Milliseconds between heartbeats. A run that misses four counts as killed. */
export const RUN_HEARTBEAT_INTERVAL = 15_000;

export async function startRun(sql: Sql, run: Pick<Run, "mode" | "actor" | "slot">): Promise<number> {
  const [row] = await sql.query<{ id: number }>(
    "insert into coldthread.runs (mode, actor, slot) values ($1, $2, $3) returning id",
    [run.mode, run.actor, run.slot],
  );
  return row?.id ?? 0;
}

export async function recordRunHeartbeat(sql: Sql, id: number, totals: object): Promise<void> {
  await sql.query("update coldthread.runs set seen_at = now(), totals = $2 where id = $1 and finished_at is null", [
    id,
    JSON.stringify(totals),
  ]);
}

export async function finishRun(
  sql: Sql,
  id: number,
  totals: object,
  error: string | null,
  nightly = false,
): Promise<void> {
  await sql.query(
    "update coldthread.runs set finished_at = now(), totals = $2, error = $3, nightly = $4 where id = $1",
    [id, JSON.stringify(totals), error, nightly],
  );
}

/** Newest first. */
export function readRuns(
  sql: Sql,
  limit: number,
  { before, mode }: { before?: number; mode?: string } = {},
): Promise<Run[]> {
  return sql.query<Run>(
    `select id, mode, actor, slot, started_at as "startedAt", finished_at as "finishedAt",
        case when error is not null then 'failed' when finished_at is not null then 'done'
          when seen_at > now() - interval '${4 * RUN_HEARTBEAT_INTERVAL} ms' then 'running' else 'killed' end as outcome,
        totals, error
      from coldthread.runs where ($2::int is null or id < $2) and ($3::text is null or mode = $3)
      order by id desc limit $1`,
    [limit, before, mode],
  );
}

/** The sweeps that failed or were killed since the last that went well. Newest first. */
export async function readFailuresSinceLastSuccess(sql: Sql): Promise<Run[]> {
  const runs = await readRuns(sql, 20, { mode: "archive" });
  const lastSuccess = runs.findIndex(({ outcome }) => outcome === "done");
  return runs.slice(0, lastSuccess < 0 ? undefined : lastSuccess).filter(({ outcome }) => outcome !== "running");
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

/** False once the scheduled time has had its run, or its schedule has been removed. */
export async function isScheduledRunDue(sql: Sql, name: string, scheduledTime: string): Promise<boolean> {
  const rows = await sql.query("select from coldthread.schedules where name = $1 and settled_through < $2", [
    name,
    scheduledTime,
  ]);
  return rows.length > 0;
}

export async function markScheduledRunDone(sql: Sql, name: string, scheduledTime: string): Promise<void> {
  await sql.query("update coldthread.schedules set settled_through = greatest(settled_through, $2) where name = $1", [
    name,
    scheduledTime,
  ]);
}

/** Removes every other schedule, and returns their names. */
export async function keepOnlySchedules(sql: Sql, names: string[]): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    "delete from coldthread.schedules where name <> all($1) returning name",
    [names],
  );
  return rows.map(({ name }) => name);
}

/** Undefined until a worker has taken up a schedule of sweeps. */
export async function lastScheduledSweep(sql: Sql): Promise<Date | undefined> {
  const [row] = await sql.query<{ time: Date }>(
    "select settled_through as time from coldthread.schedules where name like 'sweep %' order by 1 desc limit 1",
  );
  return row?.time;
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
