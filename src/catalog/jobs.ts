// The record of each job, from when it is asked for. The queue carries only its id.
import { ColdthreadError, type Problem, RefusedError, toProblem } from "../base/errors.js";
import type { Sql } from "../db/database.js";
import type { Author } from "./journal.js";

/** What one kind of job is asked, keeps between attempts, and ends with. All plain JSON. */
export interface JobType {
  request: unknown;
  state: unknown;
  result: unknown;
}

export interface Job<T extends JobType = JobType> {
  id: string;
  kind: string;
  queue: string | null;
  author: Author;
  /** A queued job whose worker has died is `waiting` again. */
  status: "waiting" | "running" | "done" | "partial" | "paused" | "failed";
  attempt: number;
  /** Attempts that failed, and attempts whose worker died. */
  failures: number;
  crashes: number;
  stop: boolean;
  createdAt: Date;
  startedAt: Date | null;
  finishedAt: Date | null;
  /** Null once it is no longer needed. */
  request: T["request"] | null;
  state: T["state"] | null;
  /** An unfinished job has one while it waits for a thaw. */
  result: T["result"] | null;
  /** Why it failed or, while it is unfinished, why its last attempt did. */
  problem: Problem | null;
  progress: { done: number; total: number | null; bytes: number } | null;
  run: number | null;
  slot: Date | null;
  full: boolean;
}

/** A status other than `waiting` ends the job. */
export type JobChanges<T extends JobType = JobType> = Partial<
  Pick<Job<T>, "status" | "failures" | "request" | "state" | "result" | "problem" | "progress" | "full">
> & {
  totals?: object;
  /** Milliseconds until its next attempt. */
  later?: number;
};

/** SQL: a running job that has missed four of its slowest heartbeats. */
export const KILLED = "(status = 'running' and seen_at < now() - interval '1 minute')";
export const HEARTBEAT_INTERVAL = 15_000;
/** Why a job from before a rebuild has failed. */
export const OUTDATED_BY_REBUILD: Problem = toProblem(
  new RefusedError("The catalog was rebuilt before the job ended", { hint: "Ask for it again." }),
);
/** The field that marks a request which must not outlast its job. */
export const DROP_AT_END = "dropAtEnd";
/** SQL. It searches the text, since JSON's operators refuse a document that has a NUL. */
const REQUEST_AT_END = `case when kind <> 'search' and strpos(request::text, '"${DROP_AT_END}":true') = 0 then request end`;

const COLUMNS = `id, kind, queue, json_strip_nulls(json_build_object('actor', actor, 'case', case_name)) as author,
  case when ${KILLED} then case when queue is null then 'failed' else 'waiting' end else status end as status,
  attempt, failures, crashes, stop, created_at as "createdAt", started_at as "startedAt", finished_at as "finishedAt",
  request, state, result, problem, progress, run, slot, is_full as full`;

export async function readJob<T extends JobType>(sql: Sql, id: string): Promise<Job<T> | undefined> {
  return (await sql.query<Job<T>>(`select ${COLUMNS} from coldthread.jobs where id = $1`, [id]))[0];
}

export function readUnfinishedJobs(sql: Sql, kinds: string[]): Promise<Job[]> {
  return sql.query<Job>(
    `select ${COLUMNS} from coldthread.jobs where finished_at is null and kind = any($1) and not (queue is null and ${KILLED})`,
    [kinds],
  );
}

/** Makes the job the caller's, and so no longer that of a worker who had it. Undefined if it has ended. */
export async function takeJob<T extends JobType>(sql: Sql, id: string): Promise<Job<T> | undefined> {
  const [job] = await sql.query<Job<T>>(
    `update coldthread.jobs set attempt = attempt + 1, crashes = crashes + (status = 'running')::int, status = 'running',
        started_at = coalesce(started_at, now()), seen_at = now()
      where id = $1 and finished_at is null returning ${COLUMNS}`,
    [id],
  );
  return job;
}

/**
 * Undefined if the job has ended, or has been taken since that attempt. An end drops its state, its batches
 * and a request that is a search's or is marked `DROP_AT_END`.
 */
export async function updateJob(
  sql: Sql,
  { id, attempt }: Pick<Job, "id" | "attempt">,
  { later, full, ...changes }: JobChanges,
): Promise<{ stop: boolean } | undefined> {
  const ends = changes.status !== undefined && changes.status !== "waiting";
  const columns = Object.entries({ ...changes, is_full: full, ...(ends && { state: null }) }).filter(
    ([, value]) => value !== undefined,
  );
  const mayDropRequest = ends && changes.request === undefined;
  const [row] = await sql.query<{ stop: boolean }>(
    `with job as (update coldthread.jobs set ${columns.map(([name], index) => `${name} = $${index + 5},`).join(" ")}
          ${mayDropRequest ? `request = ${REQUEST_AT_END},` : ""}
          seen_at = now(), finished_at = case when $3 then now() end,
          due_at = coalesce(now() + $4 * interval '1 ms', due_at)
        where id = $1 and attempt = $2 and finished_at is null returning id, stop),
      batches as (delete from coldthread.jobs where $3 and parent_id = (select id from job))
    select stop from job`,
    [id, attempt, ends, later, ...columns.map(([, value]) => toParameter(value))],
  );
  return row;
}

function toParameter(value: unknown): unknown {
  return typeof value === "object" && value !== null ? JSON.stringify(value) : value;
}

/** Ends a job that no worker has, and asks one that is running to stop. */
export async function stopJob(sql: Sql, job: Job): Promise<void> {
  await sql.query("update coldthread.jobs set stop = true where id = $1 and not stop", [job.id]);
  if (job.status !== "waiting") return;
  const problem = toProblem(new ColdthreadError("The job was withdrawn from the queue"));
  await updateJob(sql, job, { status: "partial", problem, full: false });
}

export async function deleteJobs(sql: Sql, ids: string[]): Promise<void> {
  if (ids.length > 0) await sql.query("delete from coldthread.jobs where id = any($1)", [ids]);
}

/**
 * For an erasure. A search's phrase may name the person, and stays for as long as no worker runs if its command was
 * killed. A command that is still waiting submits its jobs again.
 */
export async function deleteUnfinishedSearches(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.jobs where finished_at is null and kind = 'search'");
}

/**
 * Drops what names threads from the jobs that ended `age` milliseconds ago, and from the one that has been `collected`.
 * Only a sweep's row stays, and one that did not end well keeps its request and its failed threads for 30 days.
 */
export async function dropJobDetails(sql: Sql, age: number | undefined, collected?: string): Promise<void> {
  const over =
    "parent_id is null and (id = $2 and finished_at is not null or finished_at <= now() - $1 * interval '1 ms')";
  await sql.query(
    `with others as (delete from coldthread.jobs where run is null and ${over})
    update coldthread.jobs set request = null, result = null
      where run is not null and (request is not null or result is not null) and (status = 'done' and ${over}
        or seen_at < now() - interval '30 days' and (finished_at is not null or queue is null))`,
    [age, collected],
  );
}

/** The queued jobs that no worker has been seen with for `age` milliseconds, and the milliseconds until each is due. */
export function readJobsToDeliver(
  sql: Sql,
  age: number,
): Promise<(Pick<Job, "id" | "kind" | "queue" | "attempt"> & { delay: number })[]> {
  return sql.query(
    `select id, kind, queue, attempt, greatest(0, ceil(1000 * date_part('epoch', due_at - now()))) as delay
      from coldthread.jobs where finished_at is null and queue is not null
        and (status = 'waiting' or seen_at < now() - $1 * interval '1 ms') order by created_at`,
    [age],
  );
}
