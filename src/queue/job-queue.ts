// Opens the queue, and adds, finds and removes its jobs.
import { createHash } from "node:crypto";
import { EventEmitter } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import type { Job, Queue } from "bullmq";
import { ColdthreadError, type Problem, UsageError } from "../base/errors.js";
import { readDeploymentName } from "../catalog/control.js";
import type { Sql } from "../db/database.js";
import { type Backend, bullmq, CONNECT_TIMEOUT, type QueueSettings, withTimeout } from "./backend.js";

/** What one kind of job is given (`order`), keeps between attempts (`state`), and ends with. All plain JSON. */
export interface JobType {
  order: unknown;
  state: unknown;
  result: unknown;
}

/**
 * A job's data. Its result is kept here and not returned, since BullMQ copies return values into events that outlive
 * the job.
 */
export interface JobPayload<T extends JobType> {
  order: T["order"];
  state?: T["state"];
  answer?: { result: T["result"] } | { problem: Problem };
  /** The job carries on after this answer, as a restore does while an archive thaws. */
  early?: boolean;
}

/** JSON inside a string, since Postgres's jsonb refuses NUL and lone surrogates. */
export interface EncodedPayload {
  json: string;
}

export type StoredJob = Job<EncodedPayload>;

/**
 * Asks a job to stop. Whoever waits for the job puts it in BullMQ's `progress`, which the job's worker never writes.
 */
export const STOP = "stop";

interface QueueCheck extends Pick<Backend, "kind" | "server"> {
  warnings: string[];
}

interface AddOptions {
  delay?: number;
  /** Keeps the job once it has finished, until its result is collected. */
  awaited?: boolean;
}

/**
 * BullMQ's retries, for a job that throws, as when the queue could not be written to. A job retries its own work by
 * returning `later`.
 */
const RETRIES = { attempts: 6, backoff: { type: "exponential", delay: 1000 } };

const UNFINISHED = ["waiting", "delayed", "active"] as const;

/** Connects to nothing until it is used. */
export async function openBackend(settings: QueueSettings): Promise<Backend> {
  const { queueUrl, databaseUrl } = settings;
  const url = queueUrl ?? databaseUrl;
  if (!url) throw new UsageError("No queue is set", { hint: "Set COLDTHREAD_DATABASE_URL or COLDTHREAD_QUEUE_URL." });
  if (/^redis/i.test(url)) return (await import("./redis.js")).redisBackend(url);
  return (await import("./postgres.js")).postgresBackend(
    { ...settings, databaseUrl: url },
    queueUrl ? "COLDTHREAD_QUEUE_URL" : "COLDTHREAD_DATABASE_URL",
  );
}

/** Throws, within seconds, if the queue could not work with these settings. Changes nothing. */
export async function checkQueue(settings: QueueSettings): Promise<QueueCheck> {
  const backend = await openBackend(settings);
  try {
    return {
      kind: backend.kind,
      server: backend.server,
      warnings: await withTimeout(backend, backend.check(), 2 * CONNECT_TIMEOUT),
    };
  } finally {
    await backend.close();
  }
}

/**
 * What the queues' names start with. It depends on both the store and the database, so that neither another deployment
 * nor a clone of this one shares its jobs.
 */
export async function readQueuePrefix(sql: Sql): Promise<string> {
  return `coldthread-${shortHash(await readDeploymentName(sql))}`;
}

/** The keys are the values of the `queue` label in the metrics. `chores` has the maintenance jobs. */
export function queueNames(prefix: string): Record<"sweeps" | "batches" | "restores" | "chores", string> {
  return {
    sweeps: `${prefix}-sweep`,
    batches: `${prefix}-batch`,
    restores: `${prefix}-rehydrate`,
    chores: `${prefix}-chore`,
  };
}

/** One BullMQ queue. */
export class JobQueue<T extends JobType> {
  /** Emits the id of each job that this process finishes, which spares a waiter here its next poll. */
  readonly finishedHere: EventEmitter = new EventEmitter();
  private opened: Queue<EncodedPayload> | undefined;

  constructor(
    readonly backend: Backend,
    readonly name: string,
  ) {}

  /** Does nothing while a job with that id exists. The id may not hold `:` or be an integer. */
  async add(id: string, payload: JobPayload<T>, { delay, awaited }: AddOptions = {}): Promise<void> {
    const options = { ...RETRIES, jobId: id, delay, removeOnComplete: !awaited, removeOnFail: !awaited };
    await this.call(this.bullQueue.add("job", encodePayload(payload), options));
  }

  /** The most of its jobs that run at once, over all workers. */
  async limitConcurrency(jobs: number): Promise<void> {
    await this.call(this.bullQueue.setGlobalConcurrency(jobs));
  }

  find(id: string): Promise<StoredJob | undefined> {
    return this.call(this.bullQueue.getJob(id));
  }

  /** Every job, finished or not. They are few: a sweep adds batches only as fast as they are done. */
  async all(): Promise<StoredJob[]> {
    return (await this.call(this.bullQueue.getJobs([...UNFINISHED, "completed", "failed"]))).filter(Boolean);
  }

  async isIdle(): Promise<boolean> {
    return (await this.call(this.bullQueue.getJobCountByTypes(...UNFINISHED))) === 0;
  }

  async countUnfinished(): Promise<Record<string, number>> {
    const counts = await this.call(this.bullQueue.getJobCounts(...UNFINISHED));
    return Object.fromEntries(UNFINISHED.map((state) => [state, counts[state] ?? 0]));
  }

  /** False if a worker is running the job. */
  async remove(id: string): Promise<boolean> {
    return (await this.call(this.bullQueue.remove(id))) === 1;
  }

  /** Removes finished jobs whose results nobody has collected. */
  async removeFinished(olderThan: number): Promise<void> {
    for (const state of ["completed", "failed"] as const) await this.call(this.bullQueue.clean(olderThan, 1000, state));
  }

  async hasWorkers(): Promise<boolean> {
    return (await this.call(this.bullQueue.getWorkersCount())) > 0;
  }

  /** Gives a call on one of this queue's jobs a deadline, and explains its failure. */
  call<R>(call: Promise<R>): Promise<R> {
    return withTimeout(this.backend, call);
  }

  async close(): Promise<void> {
    await this.opened?.close();
  }

  private get bullQueue(): Queue<EncodedPayload> {
    const { connection, factory } = this.backend;
    const options = { connection, streams: { events: { maxLen: 100 } } };
    // Each error also rejects the call that met it. Without a listener, BullMQ would print it as well.
    this.opened ??= new (bullmq.Queue as unknown as new (...args: unknown[]) => Queue<EncodedPayload>)(
      this.name,
      options,
      factory,
    ).on("error", () => {});
    return this.opened;
  }
}

/** Waits only briefly, since a queue that has stopped answering must not keep the process alive. */
export async function closeQueues(backend: Backend, queues: JobQueue<JobType>[]): Promise<void> {
  const waitBriefly = (work: Promise<unknown>): Promise<unknown> =>
    Promise.race([work, sleep(2000, undefined, { ref: false })]);
  // A queue that never connected fails to close, with the error that its callers have already had.
  const ignoreServerError = (error: unknown): void => {
    if (!(backend.explain(error) instanceof ColdthreadError)) throw error;
  };
  try {
    await waitBriefly(Promise.all(queues.map((queue) => queue.close().catch(ignoreServerError))));
  } finally {
    await waitBriefly(backend.close());
  }
}

export function encodePayload<T extends JobType>(payload: JobPayload<T>): EncodedPayload {
  return { json: JSON.stringify(payload) };
}

export function decodePayload<T extends JobType>({ data }: StoredJob): JobPayload<T> {
  return JSON.parse(data.json);
}

/** A hash that is valid in a queue's name or a job's id, whatever the value holds. */
export function shortHash(value: unknown): string {
  return createHash("sha256").update(JSON.stringify(value)).digest("hex").slice(0, 20);
}
