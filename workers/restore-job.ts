import { toProblem } from "../src/base/errors.js";
import { MAX_LISTED, type Progress } from "../src/core/outcomes.js";
import { recordFailedRestores } from "../src/restore/failed-restores.js";
import { type RestoreReport, type RestoreRequest, restore } from "../src/restore/restore.js";
import { DAY } from "../src/settings/units.js";
import { type JobRunner, tryAgain } from "./worker-context.js";

export interface RestoreJob {
  request: Omit<RestoreRequest, "toUrl">;
  state: RestoreState;
  result: RestoreReport;
}

interface RestoreState {
  /** The totals of the threads that earlier attempts finished. */
  earlier?: RestoreReport;
  /** The threads that are left, where they are known by name. */
  left?: { schema: string; threadIds: string[] };
  /** Threads that were restored, and that the next attempt will meet again and skip. */
  repeats?: number;
}

const RETRIES = 3;
/** The slowest thaw that AWS offers takes two days. */
const LONGEST_THAW = 3 * DAY;

/** Restores, tries again after a retryable failure, and waits for a thaw without occupying a worker. */
export const runRestoreJob: JobRunner<RestoreJob> = async (worker, job, asked, signal) => {
  const { context, record } = job;
  const { db, log, author } = context;
  const state = record.state ?? {};
  const period = { since: asked.since && new Date(asked.since), until: asked.until && new Date(asked.until) };
  // An erasure of the copy's id has emptied the request. What is left would be restored under its own id.
  const left = asked.threadIds?.length === 0 ? undefined : state.left;
  const request = { ...asked, ...period, ...(left && { ...left, all: undefined, where: undefined }) };
  const onProgress = (progress: Progress): void => void Object.assign(job.latest, { progress });
  const report = await restore(context, request, { signal, onProgress });
  const total = job.latest.progress?.total ?? (signal.aborted ? Infinity : 0);
  const triedAll = report.restored + report.skipped + report.failed >= total;
  const result = addEarlierAttempts(state, report);
  // With several schemas an id alone does not say which thread is left.
  const next = nextAttemptState(state, report, result, triedAll ? asked.schema : undefined);
  const codes = report.failures.filter(({ retryable }) => retryable).map(({ code }) => code);
  const retry = codes.some((code) => code !== "not-ready") && tryAgain(worker, job, RETRIES);
  if (!job.stopped.signal.aborted) {
    if (!triedAll && worker.closing.aborted) return { status: "waiting", later: 0, state: next };
    if (retry) {
      log.warn({ job: record.id, threads: codes.length }, "Part of a restore will be tried again");
      return { ...retry, state: next };
    }
    if (codes.includes("not-ready") && Date.now() - Number(record.startedAt) < LONGEST_THAW) {
      log.info({ job: record.id }, "A restore is waiting for a thaw");
      return { status: "waiting", later: worker.timing.thaw, failures: 0, state: next, result, problem: null };
    }
  }
  // The Retry of a failed thread restores its newest archive into its own place, so other restores are left out.
  if ((asked.as ?? asked.toSchema ?? asked.generation) === undefined) {
    await recordFailedRestores(db, author.actor, result.failures).catch((error: unknown) => {
      log.warn({ code: toProblem(error).code }, "A failed restore could not be recorded");
    });
  }
  const { restored, skipped, failed } = result;
  log[failed > 0 ? "error" : "info"]({ job: record.id, restored, skipped, failed }, "Restore finished");
  return { status: failed > 0 ? "failed" : triedAll ? "done" : "partial", result, problem: null };
};

/** A report lists only so many failures. Without a full list, the next attempt goes over the same threads again. */
function nextAttemptState(
  state: RestoreState,
  report: RestoreReport,
  sum: RestoreReport,
  schema?: string,
): RestoreState {
  if (schema === undefined || report.failures.length < report.failed) {
    const { skipped = 0, skips = [], failed = 0, failures = [] } = state.earlier ?? {};
    return {
      ...state,
      earlier: { ...sum, skipped, skips, failed, failures },
      repeats: (state.repeats ?? 0) + report.restored,
    };
  }
  const threadIds = report.failures.filter(({ retryable }) => retryable).map(({ threadId }) => threadId);
  const failures = sum.failures.filter(({ retryable }) => !retryable);
  return { earlier: { ...sum, failed: sum.failed - threadIds.length, failures }, left: { schema, threadIds } };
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
