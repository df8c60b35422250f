import { once, setMaxListeners } from "node:events";
import { ColdthreadError, forLog, RefusedError, toProblem } from "../src/base/errors.js";
import { sleep, waitAfter } from "../src/base/retry.js";
import {
  dropJobDetails,
  HEARTBEAT_INTERVAL,
  type JobChanges,
  type JobType,
  OUTDATED_BY_REBUILD,
  readJobsToDeliver,
  takeJob,
  updateJob,
} from "../src/catalog/jobs.js";
import type { Context } from "../src/core/context.js";
import { requireEncryptionAndLock } from "../src/core/decide-threads.js";
import { claimStore, startWithoutStore } from "../src/core/init.js";
import { ActiveJob } from "../src/core/jobs.js";
import { Database } from "../src/db/database.js";
import { consume } from "../src/queue/consume.js";
import {
  checkQueue,
  type JobKind,
  openQueues,
  type QueueName,
  type Queues,
  readQueuePrefix,
} from "../src/queue/queues.js";
import { SECOND } from "../src/settings/units.js";
import { adoptEarlierJobs } from "./earlier-jobs.js";
import { runMaintenanceJob } from "./maintenance-job.js";
import { runRestoreJob } from "./restore-job.js";
import { registerSchedules, submitDueJobs } from "./schedule.js";
import { runSearchJob, SEARCH_RETRIES } from "./search-job.js";
import { runBatchJob, runSweepJob } from "./sweep-job.js";
import { DEFAULT_TIMING, type JobRunner, type Timing, tryAgain, type WorkerContext } from "./worker-context.js";

/** `retries` follow a retryable error that `run` throws. A job is given up once `crashes` workers have died with it. */
const KINDS: Record<JobKind, { run: unknown; retries: number; crashes?: number }> = {
  sweep: { run: runSweepJob, retries: 3, crashes: 1000 },
  batch: { run: runBatchJob, retries: 3 },
  restore: { run: runRestoreJob, retries: 3 },
  search: { run: runSearchJob, retries: SEARCH_RETRIES, crashes: 3 },
  heal: { run: runMaintenanceJob, retries: 5 },
  scrub: { run: runMaintenanceJob, retries: 5 },
  expire: { run: runMaintenanceJob, retries: 5 },
};

export interface WorkerOptions {
  /** Stops the worker once the jobs in progress are done. A sweep goes back on the queue. */
  signal: AbortSignal;
  timing?: Partial<Timing>;
  onReady?: () => void;
}

/** Runs jobs and the schedule until `signal` aborts. Waits for a server that is down, and throws for wrong settings. */
export async function runWorker(context: Context, options: WorkerOptions): Promise<void> {
  const { settings, log } = context;
  const timing = { ...DEFAULT_TIMING, ...options.timing };
  const queues = await retryUntilUp(context, timing, options.signal, () => connect(context));
  if (!queues) return;
  const closing = new AbortController();
  setMaxListeners(0, closing.signal);
  const worker: WorkerContext = { context, queues, timing, closing: closing.signal };
  // Restores have connections of their own, so that they never wait for a sweep's.
  const db = new Database(settings, settings.limits, 2 * settings.limits.concurrency);
  const restoreWorker: WorkerContext = { ...worker, context: { ...context, db } };
  const onError = errorLogger(context);
  await retryUntilUp(context, timing, options.signal, () => adoptEarlierJobs(context, queues));
  await retryUntilUp(context, timing, options.signal, () => registerSchedules(worker));

  const take = (name: QueueName, concurrency: number, by = worker): ReturnType<typeof consume> =>
    consume(queues, name, (id) => runJob(by, id), { concurrency, lockDuration: timing.lock, onError });
  const batches = take("batches", settings.limits.concurrency);
  const others = [take("sweeps", 4), take("restores", 8, restoreWorker), take("searches", 2), take("chores", 2)];
  const stopWatching = context.copier.watch();
  try {
    await Promise.all([batches, ...others].map(({ ready }) => ready.catch(onError)));
    log.info({ queue: queues.backend.kind, server: queues.backend.server, name: queues.prefix }, "Worker ready");
    options.onReady?.();
    await Promise.race([runScheduler(worker, onError), options.signal.aborted || once(options.signal, "abort")]);
  } finally {
    log.info({}, "Stopping after the jobs in hand");
    closing.abort();
    await Promise.all(others.map((consumer) => consumer.close()));
    // Batches close last, since a sweep that is stopping waits for its batches.
    await batches.close();
    stopWatching();
    await Promise.all([queues.close(), db.close()]);
    log.info({}, "Worker stopped");
  }
}

/** One attempt. Returns the milliseconds until the next, if there is to be one. */
async function runJob(worker: WorkerContext, id: string): Promise<number | undefined> {
  const { context, queues, timing, closing } = worker;
  const record = await takeJob(context.db, id);
  if (!record) return undefined;
  const job = new ActiveJob({ ...context, author: record.author }, record);
  const { run, retries, crashes = 20 } = KINDS[record.kind as JobKind];
  // `AbortSignal.any` would leak memory through a signal that lasts as long as the worker does.
  const ending = new AbortController();
  const signals = [closing, job.stopped.signal, job.lost.signal];
  const abort = (): void => ending.abort();
  for (const signal of signals) signal.aborted ? abort() : signal.addEventListener("abort", abort);
  const attempt = async (): Promise<JobChanges> => {
    if (record.crashes <= crashes) return (run as JobRunner<JobType>)(worker, job, record.request, ending.signal);
    throw new ColdthreadError(`${crashes} workers have died while running the job`, { hint: "See their logs." });
  };
  // A heartbeat also saves progress and hears of a stop, and a batch has neither.
  const heartbeat = Math.min(record.kind === "batch" ? HEARTBEAT_INTERVAL : SECOND / 2, timing.lock / 3);
  try {
    queues.runningHere.add(id);
    const changes = await job.withHeartbeat(heartbeat, attempt).catch((error: unknown): JobChanges => {
      job.lost.signal.throwIfAborted();
      const problem = toProblem(error);
      const retry = problem.retryable && tryAgain(worker, job, retries);
      const fields = { job: id, error: forLog(error) };
      context.log[retry ? "warn" : "error"](fields, `The ${record.kind} ${retry ? "will be tried again" : "failed"}`);
      return retry ? { ...retry, problem } : { status: "failed", problem, result: null };
    });
    // What a batch has done would be counted as skipped by a second attempt, so its record waits for the database.
    await retryUntilUp(context, timing, closing, () => job.save(changes), "Waiting to record a job");
    queues.runningHere.delete(id);
    queues.endedHere.emit(id);
    await job.afterSave?.();
    return changes.later;
  } catch (error) {
    if (!job.lost.signal.aborted) throw error;
    context.log.warn({ job: id }, toProblem(job.lost.signal.reason).message);
    return undefined;
  } finally {
    queues.runningHere.delete(id);
    closing.removeEventListener("abort", abort);
  }
}

/** A store that has answered before may be down: each job checks it, and a sweep that cannot start is then a run. */
async function connect(context: Context): Promise<Queues> {
  for (const warning of (await checkQueue(context.settings)).warnings) context.log.warn({}, warning);
  try {
    await requireEncryptionAndLock(context);
    await claimStore(context, { sweeps: true });
  } catch (error) {
    await startWithoutStore(context, error);
  }
  return openQueues(context);
}

/** Repeats `work` while its failure is retryable. Undefined if `signal` aborts first, though it has one attempt. */
async function retryUntilUp<T>(
  { log }: Context,
  timing: Timing,
  signal: AbortSignal,
  work: () => Promise<T>,
  waiting = "Waiting to start",
): Promise<T | undefined> {
  for (let attempt = 1; attempt === 1 || !signal.aborted; attempt++) {
    try {
      return await work();
    } catch (error) {
      const { retryable, message } = toProblem(error);
      if (!retryable) throw error;
      log.warn({ error: message }, waiting);
      await sleep(waitAfter(attempt, { first: timing.retry, longest: 15 * timing.retry }), signal);
    }
  }
  return undefined;
}

/** Submits the jobs that are due, and delivers those that the queue may have lost, until the worker stops. */
async function runScheduler(worker: WorkerContext, onError: (error: unknown) => void): Promise<void> {
  const { context, queues, timing, closing } = worker;
  const { db } = context;
  while (!closing.aborted) {
    let wait = timing.tick;
    try {
      const jobs = await readJobsToDeliver(db, timing.lock);
      if ((await readQueuePrefix(db)) !== queues.prefix) {
        throw new RefusedError("The catalog was bound anew while this worker ran", { hint: "Start the worker again." });
      }
      wait = Math.min(wait, await submitDueJobs(worker));
      await dropJobDetails(db, timing.collect);
      for (const job of jobs) {
        // A restored backup has jobs that were carried out, or withdrawn, after it was taken.
        if (job.queue !== queues.prefix)
          await updateJob(db, job, { status: "failed", problem: OUTDATED_BY_REBUILD, result: null });
        else await queues.deliver(job.kind as JobKind, job.id, job.delay);
      }
    } catch (error) {
      if (error instanceof RefusedError) throw error;
      if (!closing.aborted) onError(error);
    }
    await sleep(wait, closing);
  }
}

/** Logs a repeated error once in ten seconds: in an outage, every queue reports the same one every second. */
function errorLogger({ log }: Context): (error: unknown) => void {
  let last = { message: "", at: 0 };
  return (error) => {
    const { message, retryable } = toProblem(error);
    if (message === last.message && performance.now() - last.at < 10 * SECOND) return;
    last = { message, at: performance.now() };
    log[retryable ? "warn" : "error"]({}, message);
  };
}
