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

/** Done, or to be taken up again after `later` milliseconds; a result beside that is an early answer. */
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
  /** Takes no further job, and returns when those in hand are done. */
  close(): Promise<void>;
}

const REFRESH_EVERY = 1000;
const CLOSE_WITHIN = 5000;

const LOST_JOB = /could not renew lock|Lock mismatch|Missing (lock|key) for job|is not in the active state/;

/** BullMQ has several ways to say it, none of which is the queue's fault. */
function asLostJob(error: Error): UnavailableError | undefined {
  if (!LOST_JOB.test(`${error.message} ${error.cause}`)) return undefined;
  return new UnavailableError("A job is no longer this worker's: its lock ran out, or the queue lost it", {
    hint: "It will be run again. If this repeats, give the worker more CPU or raise COLDTHREAD_WORKER_LOCK.",
    cause: error,
  });
}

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

/** Runs the lane's jobs. What `handle` throws is the job's answer. */
export function consume<T extends JobType>(
  lane: JobQueue<T>,
  handle: (task: ActiveJob<T>) => Promise<AttemptResult<T>>,
  options: ConsumeOptions,
): Consumer {
  const { concurrency, lockDuration, mostCrashes, onError } = options;
  const { connection, factory } = lane.backend;
  const inHand = new Set<Promise<void>>();

  async function run(job: StoredJob): Promise<void> {
    const task = new ActiveJob(lane, job, lockDuration);
    if (task.hasFinalAnswer) return;
    const refresh = setInterval(() => task.refresh().catch(() => {}), REFRESH_EVERY);
    const verdict = await handle(task)
      .catch((error: unknown) => {
        onError(error);
        return { problem: toProblem(error) };
      })
      .finally(() => clearInterval(refresh));
    if (!("later" in verdict)) return task.write({ answer: verdict, early: false });
    const { later, state = task.state, result } = verdict;
    await task.write({ state, ...(result !== undefined && { answer: { result }, early: true }) });
    await lane.call(job.moveToDelayed(Date.now() + later, job.token));
    throw new bullmq.DelayedError();
  }

  const worker = new SlowRetryWorker(
    lane.name,
    (job) => {
      const running = run(job).finally(() => inHand.delete(running));
      inHand.add(running);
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
  worker.on("error", (error) => onError(asLostJob(error) ?? lane.backend.explain(error)));
  worker.on("completed", (job) => lane.finishedHere.emit(job.id ?? ""));

  return {
    ready: lane.call(worker.waitUntilReady()),
    async close() {
      const closed = worker.close();
      while (inHand.size > 0) await Promise.allSettled(inHand);
      // With Redis away, BullMQ would wait for it to come back.
      await Promise.race([closed, sleep(CLOSE_WITHIN, undefined, { ref: false })]);
      await Promise.allSettled(inHand);
    },
  };
}

/** A job in the hands of this process. */
export class ActiveJob<T extends JobType> {
  readonly id: string;
  readonly order: T["order"];
  /** Aborts when whoever waits for the job asks it to stop. */
  readonly stopped: AbortSignal;
  /** Aborts when the job has passed to another worker, or has vanished. */
  readonly lost: AbortSignal;
  private readonly stop = new AbortController();
  private readonly lose = new AbortController();
  private readonly oneAtATime = pLimit(1);
  private payload: JobPayload<T>;

  constructor(
    private readonly lane: JobQueue<T>,
    private readonly job: StoredJob,
    private readonly lockDuration: number,
  ) {
    this.id = job.id ?? "";
    this.payload = decodePayload(job);
    this.order = this.payload.order;
    this.stopped = this.stop.signal;
    this.lost = this.lose.signal;
    if (job.progress === STOP) this.stop.abort();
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
    const sealed = encodePayload(this.payload);
    return this.oneAtATime(async () => {
      await this.extendLock();
      await this.lane.call(this.job.updateData(sealed));
    });
  }

  /** Learns whether the job was asked to stop, or was lost. */
  async refresh(): Promise<void> {
    if ((await this.lane.find(this.id))?.progress === STOP) this.stop.abort();
    await this.extendLock();
  }

  private async extendLock(): Promise<void> {
    if (!(await this.lane.call(this.job.extendLock(this.job.token ?? "", this.lockDuration)))) {
      this.lose.abort(new ColdthreadError("The job is no longer this worker's"));
    }
    this.lost.throwIfAborted();
  }
}
