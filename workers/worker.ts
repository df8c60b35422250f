import { once, setMaxListeners } from "node:events";
import { RefusedError, toProblem } from "../src/base/errors.js";
import { attempts, sleep } from "../src/base/retry.js";
import type { Context } from "../src/core/context.js";
import { requireEncryptionAndLock } from "../src/core/decide-threads.js";
import { claimStore } from "../src/core/init.js";
import { Database } from "../src/db/database.js";
import { type ConsumeOptions, consume } from "../src/queue/consume.js";
import { checkQueue, readQueuePrefix } from "../src/queue/job-queue.js";
import { DAY, SECOND } from "../src/settings/units.js";
import { runMaintenanceJob } from "./maintenance-job.js";
import { openQueues, type Queues } from "./queues.js";
import { runRestoreJob } from "./restore-job.js";
import { Scheduler } from "./schedule.js";
import { batchProcessor, runSweepJob } from "./sweep-job.js";
import { DEFAULT_TIMING, type Timing, type WorkerContext } from "./worker-context.js";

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
  await retryUntilUp(context, timing, options.signal, () => requireEncryptionAndLock(context));
  const queues = await retryUntilUp(context, timing, options.signal, () => connect(context));
  if (!queues) return;
  const closing = new AbortController();
  setMaxListeners(0, closing.signal);
  const worker: WorkerContext = { context, queues, timing, closing: closing.signal };
  // Restores have connections of their own, so that they never wait for a sweep's.
  const db = new Database(settings, settings.limits, 2 * settings.limits.concurrency);
  const restoreWorker: WorkerContext = { ...worker, context: { ...context, db } };
  const onError = errorLogger(context);
  const consumeOptions = (concurrency: number, mostCrashes: number): ConsumeOptions => ({
    concurrency,
    mostCrashes,
    lockDuration: timing.lock,
    onError,
  });
  const scheduler = new Scheduler(worker);
  await retryUntilUp(context, timing, options.signal, () => scheduler.registerSchedules());

  const batches = consume(queues.batches, batchProcessor(worker), consumeOptions(settings.limits.concurrency, 20));
  const others = [
    consume(queues.sweeps, (job) => runSweepJob(worker, job), consumeOptions(4, 1000)),
    consume(queues.restores, (job) => runRestoreJob(restoreWorker, job), consumeOptions(8, 20)),
    consume(queues.maintenance, (job) => runMaintenanceJob(worker, job), consumeOptions(2, 20)),
  ];
  const stopWatching = context.copier.watch();
  try {
    await Promise.all([batches, ...others].map(({ ready }) => ready.catch(onError)));
    log.info({ queue: queues.backend.kind, server: queues.backend.server, name: queues.prefix }, "Worker ready");
    options.onReady?.();
    await Promise.race([
      runScheduler(worker, scheduler, onError),
      options.signal.aborted || once(options.signal, "abort"),
    ]);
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

async function connect(context: Context): Promise<Queues> {
  for (const warning of (await checkQueue(context.settings)).warnings) context.log.warn({}, warning);
  await claimStore(context, { sweeps: true });
  return openQueues(context);
}

/** Repeats `work` while its failure is retryable. Undefined if `signal` aborts first. */
async function retryUntilUp<T>(
  { log }: Context,
  timing: Timing,
  signal: AbortSignal,
  work: () => Promise<T>,
): Promise<T | undefined> {
  for await (const _ of attempts({ first: timing.retry, longest: 15 * timing.retry, signal })) {
    try {
      return await work();
    } catch (error) {
      const { retryable, message } = toProblem(error);
      if (!retryable) throw error;
      log.warn({ error: message }, "Waiting to start");
    }
  }
  return undefined;
}

/** Adds the jobs that are due, and removes finished ones, until the worker stops. */
async function runScheduler(
  worker: WorkerContext,
  scheduler: Scheduler,
  onError: (error: unknown) => void,
): Promise<void> {
  const { context, queues, timing, closing } = worker;
  while (!closing.aborted) {
    let wait = timing.tick;
    try {
      if ((await readQueuePrefix(context.db)) !== queues.prefix) {
        throw new RefusedError("The catalog was bound anew while this worker ran", { hint: "Start the worker again." });
      }
      wait = Math.min(wait, await scheduler.addDueJobs());
      // Finished jobs hold thread ids, so they are removed. A batch's outcomes may have to wait for its sweep's next
      // worker.
      await queues.sweeps.removeFinished(timing.collect);
      await queues.restores.removeFinished(timing.collect);
      await queues.batches.removeFinished((await queues.sweeps.isIdle()) ? timing.collect : DAY);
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
