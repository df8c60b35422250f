import { toProblem } from "../src/base/errors.js";
import { MAX_LISTED, type Progress } from "../src/core/outcomes.js";
import type { ActiveJob, AttemptResult } from "../src/queue/consume.js";
import { recordFailedRestores } from "../src/restore/failed-restores.js";
import { type RestoreReport, type RestoreRequest, restore } from "../src/restore/restore.js";
import { DAY } from "../src/settings/units.js";
import type { RestoreJobType } from "./queues.js";
import { contextOfAuthor, progressSaver, retryDelay, type WorkerContext, withAnySignal } from "./worker-context.js";

const RETRIES = 3;
/** The slowest thaw that AWS offers takes two days. */
const LONGEST_THAW = 3 * DAY;

type RestoreState = RestoreJobType["state"];

interface Attempt {
  report: RestoreReport;
  /** False if the attempt was stopped before its last thread. */
  triedAll: boolean;
}

/** Restores, tries again after a retryable failure, and waits for a thaw without occupying a worker. */
export async function runRestoreJob(
  worker: WorkerContext,
  job: ActiveJob<RestoreJobType>,
): Promise<AttemptResult<RestoreJobType>> {
  const { log } = worker.context;
  const state: RestoreState = job.state ?? { startedAt: Date.now(), failures: 0 };
  const failures = state.failures + 1;
  const mayRetry = failures <= RETRIES;
  let attempt: Attempt;
  try {
    if (job.order.watched) await job.save(state);
    attempt = await restoreRemaining(worker, job, state);
  } catch (error) {
    if (!toProblem(error).retryable || !mayRetry) throw error;
    return { later: retryDelay(worker, failures), state: { ...state, failures } };
  }
  const { report, triedAll } = attempt;
  const result = addEarlierAttempts(state, report);
  const retryableFailures = report.failures.filter(({ retryable }) => retryable);
  // With several schemas an id alone does not say which thread is left.
  const next = nextAttemptState(
    state,
    { report, triedAll: triedAll && job.order.request.schema !== undefined },
    result,
  );
  if (job.stopped.aborted) return { result };
  if (!triedAll && worker.closing.aborted) return { later: 0, state: next };
  if (retryableFailures.some(({ code }) => code !== "not-ready") && mayRetry) {
    log.warn({ job: job.id, threads: retryableFailures.length }, "Part of a restore will be tried again");
    return { later: retryDelay(worker, failures), state: { ...next, failures } };
  }
  if (retryableFailures.some(({ code }) => code === "not-ready") && Date.now() - state.startedAt < LONGEST_THAW) {
    log.info({ job: job.id }, "A restore is waiting for a thaw");
    return { later: worker.timing.thaw, state: { ...next, failures: 0 }, result };
  }
  await recordFailures(worker, job.order, result);
  const { restored, skipped, failed } = result;
  log[failed > 0 ? "error" : "info"]({ job: job.id, restored, skipped, failed }, "Restore finished");
  return { result };
}

/**
 * Records failures for the console's Retry. That restores a thread's newest archive into its own place, so other kinds
 * of restore are left out.
 */
async function recordFailures(
  { context }: WorkerContext,
  { author, request }: RestoreJobType["order"],
  { failures }: RestoreReport,
): Promise<void> {
  if ((request.as ?? request.toSchema ?? request.generation) !== undefined) return;
  await recordFailedRestores(context.db, author.actor, failures).catch((error: unknown) => {
    context.log.warn({ code: toProblem(error).code }, "A failed restore could not be recorded");
  });
}

async function restoreRemaining(
  worker: WorkerContext,
  job: ActiveJob<RestoreJobType>,
  { left }: RestoreState,
): Promise<Attempt> {
  const context = contextOfAuthor(worker, job.order);
  let request: RestoreRequest = job.order.request;

  if (left) request = { ...request, threadIds: left, all: undefined, where: undefined };
  const save = progressSaver(worker, job);
  let total: number | null = null;
  const onProgress = (progress: Progress): void => {
    total = progress.total;
    save?.(progress);
  };
  return withAnySignal([worker.closing, job.stopped, job.lost], async (signal) => {
    const report = await restore(context, request, { signal, onProgress });
    return {
      report,
      triedAll: report.restored + report.skipped + report.failed >= (total ?? (signal.aborted ? Infinity : 0)),
    };
  });
}

/** A report lists only so many failures. Without a full list, the next attempt goes over the same threads again. */
function nextAttemptState(state: RestoreState, { report, triedAll }: Attempt, sum: RestoreReport): RestoreState {
  if (!triedAll || report.failures.length < report.failed) {
    const { skipped = 0, skips = [], failed = 0, failures = [] } = state.earlier ?? {};
    return {
      ...state,
      earlier: { ...sum, skipped, skips, failed, failures },
      repeats: (state.repeats ?? 0) + report.restored,
    };
  }
  const left = report.failures.filter(({ retryable }) => retryable).map(({ threadId }) => threadId);
  const failures = sum.failures.filter(({ retryable }) => !retryable);
  return { ...state, earlier: { ...sum, failed: sum.failed - left.length, failures }, left, repeats: 0 };
}

function addEarlierAttempts({ earlier, repeats = 0 }: RestoreState, report: RestoreReport): RestoreReport {
  if (!earlier) return report;
  const skipped = Math.max(0, report.skipped - repeats);
  return {
    ...report,
    unlabelled: earlier.unlabelled,
    restored: earlier.restored + report.restored,
    skipped: earlier.skipped + skipped,
    failed: earlier.failed + report.failed,
    skips: [
      ...earlier.skips,
      ...report.skips.slice(report.skips.length - Math.min(skipped, report.skips.length)),
    ].slice(0, MAX_LISTED),
    failures: [...earlier.failures, ...report.failures],
    damaged: earlier.damaged + report.damaged,
    rows: earlier.rows + report.rows,
    sourceBytes: earlier.sourceBytes + report.sourceBytes,
  };
}
