// Runs a queue's jobs in this process, and saves their state and results.
import { setTimeout as sleep } from "node:timers/promises";
import type { IQueueBackend, JobProgress } from "bullmq";
import pLimit from "p-limit";
import { ColdthreadError, toProblem, UnavailableError } from "../base/errors.js";
import { bullmq } from "./backend.js";
import {
  decodePayload,
  type EncodedPayload,
  encodePayload,
  type JobPayload,
  type JobQueue,
  type JobType,
  STOP,
  type StoredJob,
} from "./job-queue.js";

/** The job is done, or is to run again after `later` milliseconds. A result beside `later` is an early answer. */
export type AttemptResult<T extends JobType> =
  { result: T["result"] } | { later: number; state?: T["state"]; result?: T["result"] };

export interface ConsumeOptions {
  concurrency: number;
  /** A dead worker's job is taken over within twice this. */
  lockDuration: number;
  /** How many of its workers may die before a job is given up. */
  mostCrashes: number;
  onError(error: unknown): void;
}

interface Consumer {
  ready: Promise<void>;
  /** Takes no further job, and returns when those in progress are done. */
  close(): Promise<void>;
}

const REFRESH_EVERY = 1000;
const CLOSE_WITHIN = 5000;

const LOST_JOB = /could not renew lock|Lock mismatch|Missing (lock|key) for job|is not in the active state/;

/** BullMQ asks again at once after most errors, which would hammer a Postgres that is starting up. */
class SlowRetryWorker extends bullmq.Worker<EncodedPayload, void, string, IQueueBackend, JobProgress, object> {
  protected override async moveToActive(token: string, name?: string): Promise<StoredJob> {
    try {
      return await super.moveToActive(token, name);
    } catch (error) {
      await sleep(1000);
      throw error;
    }
  }
}

/** Runs the queue's jobs with `handle`. What `handle` throws becomes the job's answer. */
export function consume<T extends JobType>(
  queue: JobQueue<T>,
  handle: (job: ActiveJob<T>) => Promise<AttemptResult<T>>,
  options: ConsumeOptions,
): Consumer {
  const { concurrency, lockDuration, mostCrashes, onError } = options;
  const { connection, factory } = queue.backend;
  const inProgress = new Set<Promise<void>>();

  async function run(stored: StoredJob): Promise<void> {
    const job = new ActiveJob(queue, stored, lockDuration);
    if (job.hasFinalAnswer) return;
    const onRefreshError = (error: unknown): void => {
      // The handler learns of a lost job through `job.lost`.
      if (!job.lost.aborted) onError(error);
    };
    const refresh = setInterval(() => job.refresh().catch(onRefreshError), REFRESH_EVERY);
    const attempt = await handle(job)
      .catch((error: unknown) => {
        onError(error);
        return { problem: toProblem(error) };
      })
      .finally(() => clearInterval(refresh));
    if (!("later" in attempt)) return job.write({ answer: attempt, early: false });
    const { later, state = job.state, result } = attempt;
    await job.write({ state, ...(result !== undefined && { answer: { result }, early: true }) });
    await queue.call(stored.moveToDelayed(Date.now() + later, stored.token));
    throw new bullmq.DelayedError();
  }

  const worker = new SlowRetryWorker(
    queue.name,
    (stored) => {
      const running = run(stored).finally(() => inProgress.delete(running));
      inProgress.add(running);
      return running;
    },
    {
      connection,
      concurrency,
      lockDuration,
      stalledInterval: Math.ceil(lockDuration / 3),
      maxStalledCount: mostCrashes,
      runRetryDelay: 1000,
    },
    factory,
  );
  worker.on("error", (error) => onError(asLostJob(error) ?? queue.backend.explain(error)));
  worker.on("completed", (stored) => queue.finishedHere.emit(stored.id ?? ""));

  return {
    ready: queue.call(worker.waitUntilReady()),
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

/** A job that this process is running. */
export class ActiveJob<T extends JobType> {
  readonly id: string;
  readonly order: T["order"];
  /** Aborts when whoever waits for the job asks it to stop. */
  readonly stopped: AbortSignal;
  /** Aborts when the job has passed to another worker, or has vanished. */
  readonly lost: AbortSignal;
  private readonly stopController = new AbortController();
  private readonly lostController = new AbortController();
  private readonly oneAtATime = pLimit(1);
  private payload: JobPayload<T>;

  constructor(
    private readonly queue: JobQueue<T>,
    private readonly stored: StoredJob,
    private readonly lockDuration: number,
  ) {
    this.id = stored.id ?? "";
    this.payload = decodePayload(stored);
    this.order = this.payload.order;
    this.stopped = this.stopController.signal;
    this.lost = this.lostController.signal;
    if (stored.progress === STOP) this.stopController.abort();
  }

  /** As last saved, by this attempt or an earlier one. */
  get state(): T["state"] | undefined {
    return this.payload.state;
  }

  get hasFinalAnswer(): boolean {
    return this.payload.answer !== undefined && !this.payload.early;
  }

  /** Throws if the job is no longer this worker's. */
  save(state: T["state"]): Promise<void> {
    return this.write({ state });
  }

  write(change: Partial<JobPayload<T>>): Promise<void> {
    this.payload = { ...this.payload, ...change };
    const encoded = encodePayload(this.payload);
    return this.oneAtATime(async () => {
      await this.extendLock();
      await this.queue.call(this.stored.updateData(encoded));
    });
  }

  /** Aborts `stopped` if the job was asked to stop, and `lost` if it was lost. */
  async refresh(): Promise<void> {
    if ((await this.queue.find(this.id))?.progress === STOP) this.stopController.abort();
    await this.extendLock();
  }

  private async extendLock(): Promise<void> {
    if (!(await this.queue.call(this.stored.extendLock(this.stored.token ?? "", this.lockDuration)))) {
      this.lostController.abort(new ColdthreadError("The job is no longer this worker's"));
    }
    this.lost.throwIfAborted();
  }
}

/** BullMQ has several messages for a job that this worker has lost. None of them means that the queue is at fault. */
function asLostJob(error: Error): UnavailableError | undefined {
  if (!LOST_JOB.test(`${error.message} ${error.cause}`)) return undefined;
  return new UnavailableError("A job is no longer this worker's: its lock ran out, or the queue lost it", {
    hint: "It will be run again. If this repeats, give the worker more CPU or raise COLDTHREAD_WORKER_LOCK.",
    cause: error,
  });
}
