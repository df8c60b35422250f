// Takes one queue's jobs in this process.
import { setTimeout as sleep } from "node:timers/promises";
import type { IQueueBackend, Job, JobProgress } from "bullmq";
import { UnavailableError } from "../base/errors.js";
import { bullmq, withTimeout } from "./backend.js";
import type { QueueName, Queues } from "./queues.js";

interface ConsumeOptions {
  concurrency: number;
  /** A dead worker's job is taken over within twice this. */
  lockDuration: number;
  onError(error: unknown): void;
}

interface Consumer {
  ready: Promise<void>;
  /** Takes no further job, and returns when those in progress are done. */
  close(): Promise<void>;
}

const CLOSE_WITHIN = 5000;

const LOST_JOB = /could not renew lock|Lock mismatch|Missing (lock|key) for job|is not in the active state/;

/** BullMQ asks again at once after most errors, which would hammer a Postgres that is starting up. */
class SlowRetryWorker extends bullmq.Worker<object, void, string, IQueueBackend, JobProgress, object> {
  protected override async moveToActive(token: string, name?: string): Promise<Job<object>> {
    try {
      return await super.moveToActive(token, name);
    } catch (error) {
      await sleep(1000);
      throw error;
    }
  }
}

/** `handle` is given a job's id. If it returns a number, the job is delivered again after so many milliseconds. */
export function consume(
  { backend, prefix }: Queues,
  name: QueueName,
  handle: (id: string) => Promise<number | undefined>,
  { concurrency, lockDuration, onError }: ConsumeOptions,
): Consumer {
  const inProgress = new Set<Promise<void>>();

  async function run(job: Job<object>): Promise<void> {
    const later = await handle(job.id ?? "");
    if (later === undefined) return;
    await withTimeout(backend, job.moveToDelayed(Date.now() + later, job.token));
    throw new bullmq.DelayedError();
  }

  const worker = new SlowRetryWorker(
    `${prefix}-${name}`,
    (job) => {
      const running = run(job).finally(() => inProgress.delete(running));
      inProgress.add(running);
      return running;
    },
    {
      ...{ connection: backend.connection, concurrency, lockDuration, runRetryDelay: 1000 },
      // The catalog counts a job's crashes.
      ...{ stalledInterval: Math.ceil(lockDuration / 3), maxStalledCount: 1000 },
    },
    backend.factory,
  );
  worker.on("error", (error) => onError(asLostJob(error) ?? backend.explain(error)));

  return {
    ready: withTimeout(backend, worker.waitUntilReady()),
    async close() {
      const closed = worker.close();
      // BullMQ awaits the same promises, and handles their errors.
      while (inProgress.size > 0) await Promise.allSettled(inProgress);
      // While Redis is down, BullMQ would wait for it to come back.
      await Promise.race([closed, sleep(CLOSE_WITHIN, undefined, { ref: false })]);
      await Promise.allSettled(inProgress);
    },
  };
}

/** BullMQ has several messages for a job that this worker has lost. None of them means that the queue is at fault. */
function asLostJob(error: Error): UnavailableError | undefined {
  if (!LOST_JOB.test(`${error.message} ${error.cause}`)) return undefined;
  return new UnavailableError("A job is no longer this worker's: its lock ran out, or the queue lost it", {
    hint: "It will be run again. If this repeats, give the worker more CPU or raise COLDTHREAD_WORKER_LOCK.",
    cause: error,
  });
}
