// A sweep on the workers: one job chooses the threads, and submits a job for each batch.
import { archiveBatch } from "../src/archive/archive-batch.js";
import type { ArchiveOutcome, BatchJob } from "../src/archive/batch.js";
import { deleteJobs } from "../src/catalog/jobs.js";
import { ERASED } from "../src/core/erase-from-jobs.js";
import { type ActiveJob, submitJob } from "../src/core/jobs.js";
import { failed } from "../src/core/outcomes.js";
import { requireOwnStore } from "../src/core/ownership.js";
import { announceSweep, changesAtEnd, type SweepEnd, type SweepJob } from "../src/sweep/record.js";
import type { SweepReport } from "../src/sweep/report.js";
import { type ArchiveRequest, prepareSweep, runSweep } from "../src/sweep/sweep.js";
import { submitHeals } from "./maintenance-job.js";
import { waitForResult } from "./requests.js";
import { type JobRunner, tryAgain, type WorkerContext } from "./worker-context.js";

interface BatchJobType {
  request: BatchJob;
  /** The outcomes that no retry would change. */
  state: BatchJobType["result"];
  result: { schema: string; outcomes: ArchiveOutcome[] };
}

/** Nobody waits for a scheduled sweep, so it retries through an outage of about an hour. */
const RETRIES = { asked: 3, scheduled: 8, batch: 3 };
/** Batches that start this soon after the store's owner was confirmed do not check again. */
const TRUST_STORE_FOR = 10_000;
/** Milliseconds. A sweep takes workers that start meanwhile into use this soon. */
const COUNT_WORKERS_EVERY = 2000;
/** Each batch locks its threads at its commit. By default Postgres has room for 6,400 locks: 32 full batches. */
const MOST_BATCHES_BY_DEFAULT = 16;
const trustedUntil = new WeakMap<WorkerContext, number>();

export const runSweepJob: JobRunner<SweepJob> = async (worker, job, request, signal) => {
  const { context, record } = job;
  const { run, slot } = record;
  context.log.info({ run, slot }, record.attempt > 1 ? "Carrying on a sweep" : "Sweep started");
  const end: SweepEnd = await sweepInBatchJobs(worker, job, request, signal).then(
    (report) => ({ report }),
    (error: unknown) => ({ error }),
  );
  job.lost.signal.throwIfAborted();
  const changes = changesAtEnd(request, end);
  const { status, problem, totals } = changes;
  const report = "report" in end ? end.report : undefined;
  if (report?.stopped === "signal" && !job.stopped.signal.aborted) {
    context.log.info({ run }, "The sweep is back on the queue");
    return { status: "waiting", later: 0 };
  }
  const retry =
    (report ? report.error : problem)?.retryable && tryAgain(worker, job, RETRIES[slot ? "scheduled" : "asked"]);
  const fields = { run, status, ...totals, error: problem?.message };
  if (retry) context.log.warn(fields, "The sweep will be tried again");
  else context.log[status === "failed" ? "error" : status === "done" ? "info" : "warn"](fields, "Sweep finished");
  // The webhook hears of the first failure and of the end, each once it is on record.
  job.afterSave = () => (retry && retry.failures > 1 ? undefined : announceSweep(context, job, changes));
  return retry ? { ...retry, problem } : changes;
};

/** Its position is saved before each batch, so that any worker can carry it on, and finds the batches' outcomes. */
async function sweepInBatchJobs(
  worker: WorkerContext,
  job: ActiveJob<SweepJob>,
  request: ArchiveRequest,
  signal: AbortSignal,
): Promise<SweepReport> {
  const { context, record } = job;
  const { queues } = worker;
  const prepared = await prepareSweep(context, request);
  trustedUntil.set(worker, performance.now() + TRUST_STORE_FOR);
  let concurrency = await limitBatches(worker);
  let countedAt = performance.now();
  await job.save({ problem: null });
  const elapsed = (): number => Date.now() - Number(record.startedAt);
  const stopAfter = request.stopAfter && Math.max(0, request.stopAfter - elapsed());
  const { state } = record;
  const lostPlace = [state?.cursor, state?.after].some((thread) => thread?.threadId === ERASED);
  const [ended, whollyFailed] = [new Map<number, string>(), [] as string[]];
  const report = await runSweep(job, { ...request, stopAfter }, prepared, {
    signal,
    resume: state ? { ...state, ...(lostPlace && { cursor: undefined, after: undefined }) } : undefined,
    onProgress: record.progress ? (progress) => Object.assign(job.latest, { progress }) : undefined,
    concurrency: () => concurrency,
    async onPlace(place) {
      if (!context.settings.concurrencyIsNamed && performance.now() - countedAt > COUNT_WORKERS_EVERY) {
        // If the queue is away, the last count stands. Its outage is met, and reported, by the batches.
        concurrency = await limitBatches(worker).catch(() => concurrency);
        countedAt = performance.now();
      }
      await job.save({ state: place });
      const counted = [...ended].filter(([number]) => !place.running.some((batch) => batch.number === number));
      for (const [number] of counted) ended.delete(number);
      await deleteJobs(
        context.db,
        counted.map(([, id]) => id),
      );
    },
    async runBatch(batch, number) {
      const id = await submitJob(context, { kind: "batch", request: batch, batch: { of: record.id, number } }, queues);
      const { outcomes } = await waitForResult<BatchJobType>(context, queues, id, { abandon: job.lost.signal });
      ended.set(number, id);
      if (outcomes.every(isRetryableFailure)) whollyFailed.push(id);
      return outcomes;
    },
  });
  // After an outage, the next attempt runs these again.
  if (report.error) await deleteJobs(context.db, whollyFailed);
  if (report.archived > 0 && report.mode !== "copy") await submitHeals(worker, context, request.schemas);
  return { ...report, seconds: elapsed() / 1000 };
}

/** Tells the queue how many batches may run at once, in all workers and sweeps together, and returns that number. */
function limitBatches({ context: { settings }, queues }: WorkerContext): Promise<number> {
  return queues.use("batches", async (queue) => {
    let { concurrency } = settings.limits;
    if (!settings.concurrencyIsNamed)
      concurrency = Math.min(concurrency * Math.max(1, await queue.getWorkersCount()), MOST_BATCHES_BY_DEFAULT);
    await queue.setGlobalConcurrency(concurrency);
    return concurrency;
  });
}

/** Later attempts take only the threads whose failure is retryable. */
export const runBatchJob: JobRunner<BatchJobType> = async (worker, job, batch) => {
  const { context, record } = job;
  const earlier = record.state?.outcomes ?? [];
  const threadIds = batch.threadIds.filter((id) => !earlier.some(({ threadId }) => threadId === id));
  const attempted = await checkStore(worker).then(
    () => (threadIds.length > 0 ? archiveBatch(context, { ...batch, threadIds }) : []),
    (error: unknown) => threadIds.map((threadId) => failed(threadId, error)),
  );
  const { schema } = batch;
  const outcomes = [...earlier, ...attempted];
  const threads = attempted.filter(isRetryableFailure).length;
  const retry = threads > 0 && tryAgain(worker, job, RETRIES.batch);
  if (!retry) return { status: "done", result: { schema, outcomes } };
  context.log.warn({ job: record.id, threads, attempts: retry.failures }, "Part of a batch will be tried again");
  return { ...retry, state: { schema, outcomes: outcomes.filter((outcome) => !isRetryableFailure(outcome)) } };
};

function isRetryableFailure(outcome: ArchiveOutcome): boolean {
  return outcome.result === "failed" && outcome.problem.retryable;
}

/**
 * Another database may take the store over while a worker runs. The commit checks that too; checking first spares
 * uploads to a store that is no longer this database's.
 */
async function checkStore(worker: WorkerContext): Promise<void> {
  if (performance.now() < (trustedUntil.get(worker) ?? 0)) return;
  await requireOwnStore(worker.context);
  trustedUntil.set(worker, performance.now() + TRUST_STORE_FOR);
}
