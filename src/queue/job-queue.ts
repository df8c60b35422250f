import { createHash } from "node:crypto";
import { EventEmitter } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import type { Job, Queue } from "bullmq";
import { type Problem, UsageError } from "../base/errors.js";
import { readDeploymentName } from "../catalog/control.js";
import type { Sql } from "../db/database.js";
import { type Backend, bullmq, CONNECT_TIMEOUT, type QueueSettings, withTimeout } from "./backend.js";

interface AddOptions {
  delay?: number;
  /** Keep it once it has finished, until its result is collected. */
  awaited?: boolean;
}

/** For a job that throws, as when the queue could not be written to. Jobs retry their own work by `later`. */
const RETRIES = { attempts: 6, backoff: { type: "exponential", delay: 1000 } };

const UNFINISHED = ["waiting", "delayed", "active"] as const;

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
  async add(id: string, envelope: JobPayload<T>, { delay, awaited }: AddOptions = {}): Promise<void> {
    const options = { ...RETRIES, jobId: id, delay, removeOnComplete: !awaited, removeOnFail: !awaited };
    await this.call(this.bullQueue.add("job", encodePayload(envelope), options));
  }

  /** The most of its jobs that run at once, over all workers. */
  async limitConcurrency(jobs: number): Promise<void> {
    await this.call(this.bullQueue.setGlobalConcurrency(jobs));
  }

  find(id: string): Promise<StoredJob | undefined> {
    return this.call(this.bullQueue.getJob(id));
  }

  /** Finished or not. They are few: a sweep adds batches only as fast as they are done. */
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

  /** False if a worker has it. */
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

  call<R>(call: Promise<R>): Promise<R> {
    return withTimeout(this.backend, call);
  }

  async close(): Promise<void> {
    await this.opened?.close();
  }

  private get bullQueue(): Queue<EncodedPayload> {
    const { connection, factory } = this.backend;
    const options = { connection, streams: { events: { maxLen: 100 } } };
    // Errors reach whoever made the call; unheard, the event would be printed as well.
    this.opened ??= new (bullmq.Queue as unknown as new (...args: unknown[]) => Queue<EncodedPayload>)(
      this.name,
      options,
      factory,
    ).on("error", () => {});
    return this.opened;
  }
}

/** A queue that has stopped answering must not keep the process. */
export async function closeQueues(backend: Backend, lanes: JobQueue<JobType>[]): Promise<void> {
  const briefly = (work: Promise<unknown>): Promise<unknown> =>
    Promise.race([work, sleep(2000, undefined, { ref: false })]);
  await briefly(Promise.allSettled(lanes.map((lane) => lane.close())));
  await briefly(backend.close());
}

/** What one kind of job is given, keeps between attempts, and ends with. All plain JSON. */
export interface JobType {
  order: unknown;
  state: unknown;
  result: unknown;
}

/** The result is kept here and not returned, since BullMQ copies return values into events that outlive the job. */
export interface JobPayload<T extends JobType> {
  order: T["order"];
  state?: T["state"];
  answer?: { result: T["result"] } | { problem: Problem };
  /** The job carries on after this answer. */
  early?: boolean;
}

/** JSON inside a string, since Postgres's jsonb refuses NUL and lone surrogates. */
export interface EncodedPayload {
  json: string;
}

export type StoredJob = Job<EncodedPayload>;

/** Set by whoever waits for a job, in a field that its worker never writes. */
export const STOP = "stop";

export function encodePayload<T extends JobType>(envelope: JobPayload<T>): EncodedPayload {
  return { json: JSON.stringify(envelope) };
}

export function decodePayload<T extends JobType>({ data }: StoredJob): JobPayload<T> {
  return JSON.parse(data.json);
}

/** Fit for a queue's name or a job's id, whatever the value holds. */
export function shortHash(value: unknown): string {
  return createHash("sha256").update(JSON.stringify(value)).digest("hex").slice(0, 20);
}

/** After the store and the database both, so that neither another deployment nor a copy of this one shares its jobs. */
export async function readQueuePrefix(sql: Sql): Promise<string> {
  return `coldthread-${shortHash(await readDeploymentName(sql))}`;
}

export function queueNames(name: string): Record<"sweeps" | "batches" | "restores" | "chores", string> {
  return { sweeps: `${name}-sweep`, batches: `${name}-batch`, restores: `${name}-rehydrate`, chores: `${name}-chore` };
}

interface QueueCheck extends Pick<Backend, "kind" | "server"> {
  warnings: string[];
}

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
