// Opens the queues, and hands them the ids of jobs. All else about a job is in the catalog.
import { createHash } from "node:crypto";
import { EventEmitter } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import type { Queue } from "bullmq";
import { ColdthreadError, UsageError } from "../base/errors.js";
import { readDeploymentName } from "../catalog/control.js";
import type { Sql } from "../db/database.js";
import { type Backend, bullmq, CONNECT_TIMEOUT, type QueueSettings, withTimeout } from "./backend.js";

/** Several queues, so that a restore never waits behind a sweep, nor a batch behind its own sweep. */
export const QUEUE_NAMES = ["sweeps", "batches", "restores", "searches", "chores"] as const;
export type QueueName = (typeof QUEUE_NAMES)[number];

const QUEUE_OF = {
  sweep: "sweeps",
  batch: "batches",
  restore: "restores",
  search: "searches",
  heal: "chores",
  scrub: "chores",
  expire: "chores",
} satisfies Record<string, QueueName>;
export type JobKind = keyof typeof QUEUE_OF;

/** BullMQ tries again when the catalog could not be written to. A job that it gives up on is delivered anew. */
const DELIVERY = {
  attempts: 6,
  backoff: { type: "exponential", delay: 1000 },
  removeOnComplete: true,
  removeOnFail: true,
};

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
export async function checkQueue(
  settings: QueueSettings,
): Promise<Pick<Backend, "kind" | "server"> & { warnings: string[] }> {
  const backend = await openBackend(settings);
  const { kind, server } = backend;
  try {
    return { kind, server, warnings: await withTimeout(backend, backend.check(), 2 * CONNECT_TIMEOUT) };
  } finally {
    await backend.close();
  }
}

/**
 * What the queues' names start with. It depends on both the store and the database, so that neither another deployment
 * nor a clone of this one shares its jobs.
 */
export async function readQueuePrefix(sql: Sql): Promise<string> {
  const hash = createHash("sha256").update(JSON.stringify(await readDeploymentName(sql)));
  return `coldthread-${hash.digest("hex").slice(0, 20)}`;
}

/** Needs a catalog that has recorded its store. */
export async function openQueues({ db, settings }: { db: Sql; settings: QueueSettings }): Promise<Queues> {
  const backend = await openBackend(settings);
  const [prefix] = await Promise.all([readQueuePrefix(db), backend.prepare()]);
  return new Queues(backend, prefix);
}

export class Queues {
  /** Emits the id of each job that this process ends, which spares a waiter here its next poll. */
  readonly endedHere: EventEmitter = new EventEmitter().setMaxListeners(0);
  /** The jobs that this process is running, for which a waiter here hardly needs to poll. */
  readonly runningHere: Set<string> = new Set();
  private readonly opened = new Map<string, Queue>();

  constructor(
    readonly backend: Backend,
    readonly prefix: string,
  ) {}

  /** Does nothing while the queue has that job. */
  async deliver(kind: JobKind, id: string, delay: number): Promise<void> {
    await this.use(QUEUE_OF[kind], (queue) => queue.add(kind, {}, { ...DELIVERY, jobId: id, delay }));
  }

  async hasWorkers(): Promise<boolean> {
    return (await this.use("restores", (queue) => queue.getWorkersCount())) > 0;
  }

  /** Gives a call on one queue a deadline, and explains its failure. */
  use<R>(name: string, call: (queue: Queue) => Promise<R>): Promise<R> {
    const { connection, factory } = this.backend;
    const options = { connection, streams: { events: { maxLen: 100 } } };
    const BullQueue = bullmq.Queue as unknown as new (...args: unknown[]) => Queue;
    // Each error also rejects the call that met it. Without a listener, BullMQ would print it as well.
    const queue =
      this.opened.get(name) ?? new BullQueue(`${this.prefix}-${name}`, options, factory).on("error", () => {});
    this.opened.set(name, queue);
    return withTimeout(this.backend, call(queue));
  }

  /** Waits only briefly, since a queue that has stopped answering must not keep the process alive. */
  async close(): Promise<void> {
    const waitBriefly = (work: Promise<unknown>): Promise<unknown> =>
      Promise.race([work, sleep(2000, undefined, { ref: false })]);
    // A queue that never connected fails to close, with the error that its callers have already had.
    const ignoreServerError = (error: unknown): void => {
      if (!(this.backend.explain(error) instanceof ColdthreadError)) throw error;
    };
    try {
      await waitBriefly(Promise.all([...this.opened.values()].map((queue) => queue.close().catch(ignoreServerError))));
    } finally {
      await waitBriefly(this.backend.close());
    }
  }
}
