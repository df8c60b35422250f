// A sweep on the workers: one job chooses the threads, and adds a job for each batch.
import { randomUUID } from "node:crypto";
import { archiveBatch } from "../src/archive/archive-batch.js";
import type { ArchiveOutcome, Batch } from "../src/archive/batch.js";
import { fromProblem, toProblem } from "../src/base/errors.js";
import { isScheduledRunDue, markScheduledRunDone } from "../src/catalog/runs.js";
import type { Context } from "../src/core/context.js";
import { failed } from "../src/core/outcomes.js";
import { requireOwnStore } from "../src/core/ownership.js";
import type { ActiveJob, AttemptResult } from "../src/queue/consume.js";
import { shortHash } from "../src/queue/job-queue.js";
import { submitAndWait } from "../src/queue/submit.js";
import { describeSweepError, type SweepReport, totalsOf } from "../src/sweep/report.js";
import type { ResumePoint } from "../src/sweep/run-batches.js";
import { archive } from "../src/sweep/sweep.js";
import { scheduleHeals } from "./maintenance-job.js";
import type { BatchJobType, SweepJobType } from "./queues.js";
import { contextOfAuthor, progressSaver, retryDelay, type WorkerContext, withAnySignal } from "./worker-context.js";

/** Nobody waits for a scheduled sweep, so it retries through an outage of about an hour. */
const SWEEP_RETRIES = { asked: 3, scheduled: 8 };

const BATCH_ATTEMPTS = 4;
/**
 * Batches that start this soon after the store's owner was confirmed do not check again. A failed check is never
 * reused.
 */
const TRUST_STORE_FOR = 1000;

type SweepState = SweepJobType["state"];

/**
 * Runs a sweep with its batches on the queue. Its position is saved before each, so that any worker can carry it on.
 */
export async function runSweepJob(
  worker: WorkerContext,
  job: ActiveJob<SweepJobType>,
): Promise<AttemptResult<SweepJobType>> {
  const { db, log, settings } = worker.context;
  const { turn: occurrence } = job.order;
  const initial: SweepState = { name: randomUUID(), startedAt: Date.now(), failures: 0 };
  const state = (): SweepState => job.state ?? initial;
  const mayRetry = (): boolean =>
    !job.stopped.aborted && state().failures < SWEEP_RETRIES[occurrence ? "scheduled" : "asked"];
  const batches = new BatchJobs(worker, state().name, state().place);
  let report: SweepReport | undefined;
  try {
    if (occurrence && !(await isScheduledRunDue(db, occurrence.schedule, occurrence.slot))) return { result: null };
    log.info({ job: job.id, slot: occurrence?.slot }, job.state ? "Carrying on a sweep" : "Sweep started");
    await job.save(state());
    await worker.queues.batches.limitConcurrency(settings.limits.concurrency);
    report = await sweepWithQueuedBatches(worker, job, state, batches);
    job.lost.throwIfAborted();
    await scheduleHeals(worker, job.order, report);
    if (report.error?.retryable && mayRetry()) throw fromProblem(report.error);
  } catch (error) {
    job.lost.throwIfAborted();
    const { retryable, message } = toProblem(error);
    if (retryable && mayRetry()) {
      const failures = state().failures + 1;
      log.warn({ job: job.id, error: message }, "The sweep will be tried again");
      await batches.removeWhollyFailed();
      return { later: retryDelay(worker, failures), state: { ...state(), failures } };
    }
    if (occurrence) await markScheduledRunDone(db, occurrence.schedule, occurrence.slot);
    throw error;
  }
  if (report.stopped === "signal" && !job.stopped.aborted) {
    log.info({ job: job.id }, "The sweep is back on the queue");
    return { later: 0 };
  }
  report.seconds = (Date.now() - state().startedAt) / 1000;
  if (occurrence) await markScheduledRunDone(db, occurrence.schedule, occurrence.slot);
  // The report is saved before the batch jobs, whose outcomes it sums, are removed.
  await job.write({ answer: { result: report } });
  await batches.keepOnly([]);
  const problem = describeSweepError(report);
  log[problem ? "error" : "info"]({ job: job.id, ...totalsOf(report), error: problem ?? undefined }, "Sweep finished");
  return { result: report };
}

function sweepWithQueuedBatches(
  worker: WorkerContext,
  job: ActiveJob<SweepJobType>,
  state: () => SweepState,
  batches: BatchJobs,
): Promise<SweepReport> {
  const { author, request, turn: occurrence } = job.order;
  const stopAfter = request.stopAfter && Math.max(0, state().startedAt + request.stopAfter - Date.now());
  return withAnySignal([worker.closing, job.stopped, job.lost], (signal) =>
    archive(
      contextOfAuthor(worker, job.order),
      { ...request, stopAfter, slot: occurrence?.slot },
      {
        signal,
        resume: state().place,
        onProgress: progressSaver(worker, job),
        async onPlace(place) {
          await job.save({ ...state(), place });
          void batches.keepOnly(place.running);
        },
        runBatch: (batch) => batches.run({ author, batch }, job.lost),
      },
    ),
  );
}

/**
 * One sweep's batch jobs. A job's id follows from its threads, so a sweep that another worker carries on finds the
 * outcomes of the batches that it had started.
 */
class BatchJobs {
  private kept: string[];
  private readonly whollyFailed: string[] = [];

  constructor(
    private readonly worker: WorkerContext,
    private readonly sweepName: string,
    place: ResumePoint | undefined,
  ) {
    this.kept = (place?.running ?? []).map((batch) => this.idOf(batch));
  }

  async run(order: BatchJobType["order"], abandon: AbortSignal): Promise<ArchiveOutcome[]> {
    const id = this.idOf(order.batch);
    const outcomes = await submitAndWait(this.worker.queues.batches, id, order, { abandon, pollAfter: 150 });
    if (outcomes.every(isRetryableFailure)) this.whollyFailed.push(id);
    return outcomes;
  }

  /** Removes the batches whose every thread failed in an outage, so that the sweep's next attempt runs them again. */
  removeWhollyFailed(): Promise<void> {
    return this.remove(this.whollyFailed);
  }

  /** Removes the jobs of the batches that the sweep's saved position no longer lists as running. */
  keepOnly(batches: Batch[]): Promise<void> {
    const before = this.kept;
    this.kept = batches.map((batch) => this.idOf(batch));
    return this.remove(before.filter((id) => !this.kept.includes(id)));
  }

  private idOf({ schema, threadIds }: Batch): string {
    return `batch-${shortHash([this.sweepName, schema, threadIds])}`;
  }

  private async remove(ids: string[]): Promise<void> {
    const { context, queues } = this.worker;
    const warn = (error: unknown): void =>
      context.log.warn({ error: toProblem(error).message }, "A finished batch could not be removed from the queue yet");
    await Promise.all(ids.map((id) => queues.batches.remove(id).catch(warn)));
  }
}

/** Returns the handler that archives a batch. Later attempts take only the threads whose failure is retryable. */
export function batchProcessor(
  worker: WorkerContext,
): (job: ActiveJob<BatchJobType>) => Promise<AttemptResult<BatchJobType>> {
  const checkStore = ownershipChecker(worker.context);
  return async (job) => {
    const { batch } = job.order;
    const finished = job.state?.outcomes.filter((outcome) => !isRetryableFailure(outcome)) ?? [];
    const done = new Set(finished.map(({ threadId }) => threadId));
    const threadIds = batch.threadIds.filter((threadId) => !done.has(threadId));
    const attempted = await checkStore().then(
      () => archiveBatch(contextOfAuthor(worker, job.order), { ...batch, threadIds }),
      (error: unknown) => threadIds.map((threadId) => failed(threadId, error)),
    );
    const outcomes = [...finished, ...attempted];
    const attempts = (job.state?.attempts ?? 0) + 1;
    const threads = attempted.filter(isRetryableFailure).length;
    if (threads === 0 || attempts >= BATCH_ATTEMPTS) return { result: outcomes };
    worker.context.log.warn({ job: job.id, threads, attempts }, "Part of a batch will be tried again");
    return { later: retryDelay(worker, attempts), state: { attempts, outcomes } };
  };
}

function isRetryableFailure(outcome: ArchiveOutcome): boolean {
  return outcome.result === "failed" && outcome.problem.retryable;
}

/**
 * Another database may take the store over while a worker runs. The commit checks that too; checking first spares
 * uploads to a store that is no longer this database's.
 */
function ownershipChecker(context: Context): () => Promise<void> {
  let trustedUntil = 0;
  return async () => {
    if (performance.now() < trustedUntil) return;
    await requireOwnStore(context);
    trustedUntil = performance.now() + TRUST_STORE_FOR;
  };
}
