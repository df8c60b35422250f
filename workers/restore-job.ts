import { toProblem } from "../src/base/errors.js";
import { MAX_LISTED, type Progress } from "../src/core/outcomes.js";
import type { ActiveJob, AttemptResult } from "../src/queue/consume.js";
import { recordFailedRestores } from "../src/restore/failed-restores.js";
import { type RestoreReport, type RestoreRequest, restore } from "../src/restore/restore.js";
import { DAY } from "../src/settings/duration.js";
import type { RestoreJobType } from "./queues.js";
import { contextOfAuthor, progressSaver, retryDelay, type WorkerContext, withAnySignal } from "./worker-context.js";

const RETRIES = 3;
/** The slowest thaw that AWS offers takes two days. */
const LONGEST_THAW = 3 * DAY;

type State = RestoreJobType["state"];

/** Restores, tries again what can recover, and waits out a thaw without holding a worker. */
export async function runRestoreJob(
  station: WorkerContext,
  task: ActiveJob<RestoreJobType>,
): Promise<AttemptResult<RestoreJobType>> {
  const { log } = station.context;
  const state: State = task.state ?? { startedAt: Date.now(), failures: 0 };
  const failures = state.failures + 1;
  const mayRetry = failures <= RETRIES;
  let attempt: Attempt;
  try {
    if (task.order.watched) await task.save(state);
    attempt = await restoreRemaining(station, task, state);
  } catch (error) {
    if (!toProblem(error).retryable || !mayRetry) throw error;
    return { later: retryDelay(station, failures), state: { ...state, failures } };
  }
  const { report, whole } = attempt;
  const result = addEarlierAttempts(state, report);
  const recoverable = report.failures.filter(({ retryable }) => retryable);
  // With several schemas an id alone does not say which thread is left.
  const next = nextAttemptState(state, { report, whole: whole && task.order.request.schema !== undefined }, result);
  if (task.stopped.aborted) return { result };
  if (!whole && station.closing.aborted) return { later: 0, state: next };
  if (recoverable.some(({ code }) => code !== "not-ready") && mayRetry) {
    log.warn({ job: task.id, threads: recoverable.length }, "Part of a restore will be tried again");
    return { later: retryDelay(station, failures), state: { ...next, failures } };
  }
  if (recoverable.some(({ code }) => code === "not-ready") && Date.now() - state.startedAt < LONGEST_THAW) {
    log.info({ job: task.id }, "A restore is waiting for a thaw");
    return { later: station.timing.thaw, state: { ...next, failures: 0 }, result };
  }
  await recordFailures(station, task.order, result);
  const { restored, skipped, failed } = result;
  log[failed > 0 ? "error" : "info"]({ job: task.id, restored, skipped, failed }, "Restore finished");
  return { result };
}

/** For the console's retry, which restores a thread as it stands into its own place. */
async function recordFailures(
  { context }: WorkerContext,
  { author, request }: RestoreJobType["order"],
  { failures }: RestoreReport,
): Promise<void> {
  if ((request.as ?? request.toSchema ?? request.generation) !== undefined) return;
  await recordFailedRestores(context.db, author.actor, failures).catch(() => {
    context.log.warn({}, "A failed restore could not be recorded");
  });
}

interface Attempt {
  report: RestoreReport;
  /** Every thread was tried. */
  whole: boolean;
}

async function restoreRemaining(
  station: WorkerContext,
  task: ActiveJob<RestoreJobType>,
  { left }: State,
): Promise<Attempt> {
  const context = contextOfAuthor(station, task.order);
  let request: RestoreRequest = task.order.request;

  if (left) request = { ...request, threadIds: left, all: undefined, where: undefined };
  const save = progressSaver(task);
  let total: number | null = null;
  const onProgress = (progress: Progress): void => {
    total = progress.total;
    save?.(progress);
  };
  return withAnySignal([station.closing, task.stopped, task.lost], async (signal) => {
    const report = await restore(context, request, { signal, onProgress });
    return {
      report,
      whole: report.restored + report.skipped + report.failed >= (total ?? (signal.aborted ? Infinity : 0)),
    };
  });
}

/** A report names only so many failures. Short of a full list, the next attempt goes over the same threads again. */
function nextAttemptState(state: State, { report, whole }: Attempt, sum: RestoreReport): State {
  if (!whole || report.failures.length < report.failed) {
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

function addEarlierAttempts({ earlier, repeats = 0 }: State, report: RestoreReport): RestoreReport {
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
