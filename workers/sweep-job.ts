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

/** Nobody waits for a scheduled sweep, so it can sit out an outage of about an hour. */
const SWEEP_RETRIES = { asked: 3, scheduled: 8 };

type State = SweepJobType["state"];

/** Runs a sweep with its batches on the queue. Its place is saved before each, so that any worker can carry it on. */
export async function runSweepJob(
  station: WorkerContext,
  task: ActiveJob<SweepJobType>,
): Promise<AttemptResult<SweepJobType>> {
  const { db, log, settings } = station.context;
  const { turn } = task.order;
  const fresh: State = { name: randomUUID(), startedAt: Date.now(), failures: 0 };
  const state = (): State => task.state ?? fresh;
  const mayRetry = (): boolean =>
    !task.stopped.aborted && state().failures < SWEEP_RETRIES[turn ? "scheduled" : "asked"];
  const batches = new BatchJobs(station, state().name, state().place);
  let report: SweepReport | undefined;
  try {
    if (turn && !(await isScheduledRunDue(db, turn.schedule, turn.slot))) return { result: null };
    log.info({ job: task.id, slot: turn?.slot }, task.state ? "Carrying on a sweep" : "Sweep started");
    await task.save(state());
    await station.queues.batches.limitConcurrency(settings.limits.concurrency);
    report = await sweepWithQueuedBatches(station, task, state, batches);
    task.lost.throwIfAborted();
    await scheduleHeals(station, task.order, report);
    if (report.error?.retryable && mayRetry()) throw fromProblem(report.error);
  } catch (error) {
    task.lost.throwIfAborted();
    const { retryable, message } = toProblem(error);
    if (retryable && mayRetry()) {
      const failures = state().failures + 1;
      log.warn({ job: task.id, error: message }, "The sweep will be tried again");
      await batches.removeWhollyFailed();
      return { later: retryDelay(station, failures), state: { ...state(), failures } };
    }
    if (turn) await markScheduledRunDone(db, turn.schedule, turn.slot);
    throw error;
  }
  if (report.stopped === "signal" && !task.stopped.aborted) {
    log.info({ job: task.id }, "The sweep is back on the queue");
    return { later: 0 };
  }
  report.seconds = (Date.now() - state().startedAt) / 1000;
  if (turn) await markScheduledRunDone(db, turn.schedule, turn.slot);
  // The answer is made safe before the outcomes that it was summed from are removed.
  await task.write({ answer: { result: report } });
  await batches.keepOnly([]);
  const trouble = describeSweepError(report);
  log[trouble ? "error" : "info"]({ job: task.id, ...totalsOf(report), error: trouble ?? undefined }, "Sweep finished");
  return { result: report };
}

function sweepWithQueuedBatches(
  station: WorkerContext,
  task: ActiveJob<SweepJobType>,
  state: () => State,
  batches: BatchJobs,
): Promise<SweepReport> {
  const { author, request, turn } = task.order;
  const stopAfter = request.stopAfter && Math.max(0, state().startedAt + request.stopAfter - Date.now());
  return withAnySignal([station.closing, task.stopped, task.lost], (signal) =>
    archive(
      contextOfAuthor(station, task.order),
      { ...request, stopAfter, slot: turn?.slot },
      {
        signal,
        resume: state().place,
        onProgress: progressSaver(task),
        async onPlace(place) {
          await task.save({ ...state(), place });
          void batches.keepOnly(place.running);
        },
        runBatch: (batch) => batches.run({ author, batch }, task.lost),
      },
    ),
  );
}

/** A batch's id follows from its threads, so a sweep that is carried on finds the outcomes of those it had started. */
class BatchJobs {
  private kept: string[];
  private readonly whollyFailed: string[] = [];

  constructor(
    private readonly station: WorkerContext,
    private readonly sweep: string,
    place: ResumePoint | undefined,
  ) {
    this.kept = (place?.running ?? []).map((batch) => this.idOf(batch));
  }

  async run(order: BatchJobType["order"], leave: AbortSignal): Promise<ArchiveOutcome[]> {
    const id = this.idOf(order.batch);
    const outcomes = await submitAndWait(this.station.queues.batches, id, order, { abandon: leave, pollAfter: 150 });
    if (outcomes.every(isRetryableFailure)) this.whollyFailed.push(id);
    return outcomes;
  }

  /** So that the sweep's next attempt runs the batches that an outage defeated, and does not find their old failures. */
  removeWhollyFailed(): Promise<void> {
    return this.remove(this.whollyFailed);
  }

  keepOnly(batches: Batch[]): Promise<void> {
    const before = this.kept;
    this.kept = batches.map((batch) => this.idOf(batch));
    return this.remove(before.filter((id) => !this.kept.includes(id)));
  }

  private idOf({ schema, threadIds }: Batch): string {
    return `batch-${shortHash([this.sweep, schema, threadIds])}`;
  }

  private async remove(ids: string[]): Promise<void> {
    await Promise.allSettled(ids.map((id) => this.station.queues.batches.remove(id)));
  }
}

const BATCH_ATTEMPTS = 4;
/** Batches that start this soon after a good look at the store do not look again. A failed look is never reused. */
const TRUST_STORE_FOR = 1000;

/** Archives a batch. Later attempts take only the threads whose failure can pass. */
export function batchProcessor(
  station: WorkerContext,
): (task: ActiveJob<BatchJobType>) => Promise<AttemptResult<BatchJobType>> {
  const checkStore = ownershipChecker(station.context);
  return async (task) => {
    const { batch } = task.order;
    const settled = task.state?.outcomes.filter((outcome) => !isRetryableFailure(outcome)) ?? [];
    const done = new Set(settled.map(({ threadId }) => threadId));
    const threadIds = batch.threadIds.filter((threadId) => !done.has(threadId));
    const fresh = await checkStore().then(
      () => archiveBatch(contextOfAuthor(station, task.order), { ...batch, threadIds }),
      (error: unknown) => threadIds.map((threadId) => failed(threadId, error)),
    );
    const outcomes = [...settled, ...fresh];
    const attempts = (task.state?.attempts ?? 0) + 1;
    const threads = fresh.filter(isRetryableFailure).length;
    if (threads === 0 || attempts >= BATCH_ATTEMPTS) return { result: outcomes };
    station.context.log.warn({ job: task.id, threads, attempts }, "Part of a batch will be tried again");
    return { later: retryDelay(station, attempts), state: { attempts, outcomes } };
  };
}

function isRetryableFailure(outcome: ArchiveOutcome): boolean {
  return outcome.result === "failed" && outcome.problem.retryable;
}

/** A worker outlives its claim. The commit checks again; this spares the uploads to a store that is no longer its own. */
function ownershipChecker(context: Context): () => Promise<void> {
  let trustedUntil = 0;
  return async () => {
    if (performance.now() < trustedUntil) return;
    await requireOwnStore(context);
    trustedUntil = performance.now() + TRUST_STORE_FOR;
  };
}
