// A sweep as a job: what is recorded when it is asked for and when it ends, wherever it runs.
import { type Problem, toProblem } from "../base/errors.js";
import { PausedError } from "../catalog/control.js";
import { dropJobDetails, type Job, type JobChanges, takeJob } from "../catalog/jobs.js";
import type { Run } from "../catalog/runs.js";
import type { Context } from "../core/context.js";
import { type ArchiveMode, type ArchiveRules, rulesOf } from "../core/decide-threads.js";
import { ERASED } from "../core/erase-from-jobs.js";
import { requireCatalog } from "../core/init.js";
import { ActiveJob, type JobOrder, submitJob } from "../core/jobs.js";
import { notify } from "../core/webhook.js";
import type { PolicyOverrides } from "../policy/decide.js";
import type { Pace, Settings } from "../settings/settings.js";
import { describeCause, type SweepReport, type ThreadsOfCause, totalsOf } from "./report.js";
import type { ResumePoint } from "./run-batches.js";

/** Plain JSON, so that it can be recorded. What is left out comes from the settings. */
export interface ArchiveRequest extends PolicyOverrides {
  /** `archive` by default. */
  mode?: Exclude<ArchiveMode, "forget">;
  /** Narrows the choice to these threads. */
  threadIds?: string[];
  /** The most threads to take. */
  limit?: number;
  /** Milliseconds after which no further batch starts. */
  stopAfter?: number;
  /** `full` by default. */
  pace?: Pace;
  schemas?: string[];
  rules?: ArchiveRules;
}

export interface SweepJob {
  request: ArchiveRequest;
  state: ResumePoint;
  result: SweepReport;
}

/** A sweep has a report once it has started. */
export type SweepEnd = { report: SweepReport } | { error: unknown };

type EndChanges = JobChanges<SweepJob> & { status: "done" | "partial" | "paused" | "failed"; problem: Problem | null };

/** An erasure reads every request that may name its thread, so a longer list is not recorded. */
export const MOST_THREAD_IDS = 10_000;

/** The request gets the asker's schemas and rules, so that a worker or a retry does the same. */
export function sweepOrder(settings: Settings, request: ArchiveRequest): JobOrder {
  const { mode = "archive", schemas = settings.schemas, rules = rulesOf(settings) } = request;
  const { threadIds, limit, stopAfter, olderThan } = request;
  const labelled = Object.keys(request.where ?? {}).length > 0;
  const asked = { limit, stopAfter, olderThan, threads: threadIds?.length, labelled };
  return {
    kind: "sweep",
    request: (asked.threads ?? 0) > MOST_THREAD_IDS ? null : { ...request, schemas, rules },
    // A copy, a trim or a few named threads must not hide that the full sweeps have stopped.
    sweep: { mode, schemas, asked, full: mode === "archive" && !threadIds && !labelled },
  };
}

/** Records a sweep that no worker will get. */
export async function startSweepHere(context: Context, request: ArchiveRequest): Promise<ActiveJob<SweepJob>> {
  await requireCatalog(context);
  const record = await takeJob<SweepJob>(context.db, await submitJob(context, sweepOrder(context.settings, request)));
  if (!record) throw new Error("A sweep ended before it began");
  return new ActiveJob(context, record);
}

/** Never throws. The webhook hears of a sweep that could not be recorded too. */
export async function endSweepHere(
  context: Context,
  job: ActiveJob<SweepJob> | undefined,
  request: ArchiveRequest,
  end: SweepEnd,
): Promise<void> {
  const changes = changesAtEnd(request, end);
  await job
    ?.save(changes)
    .then(() => dropJobDetails(context.db, undefined, job.record.id))
    .catch((error: unknown) => context.log.warn({ error: toProblem(error).message }, "The run was not recorded"));
  await announceSweep(context, job, changes);
}

/** The `problem` names no thread. */
export function changesAtEnd({ threadIds = [] }: ArchiveRequest, end: SweepEnd): EndChanges {
  const anonymous = (problem: Problem): Problem => ({
    ...problem,
    message: describeCause(problem, threadIds),
    cliMessage: problem.cliMessage && describeCause({ ...problem, message: problem.cliMessage }, threadIds),
  });
  if ("error" in end) {
    const problem = anonymous(toProblem(end.error));
    const status = end.error instanceof PausedError ? "paused" : "failed";
    // No erasure would find an id that is no thread's, and no retry would help.
    return { status, problem, ...(problem.code === "not-found" && threadIds.length > 0 && { request: null }) };
  }
  const { report } = end;
  const { error, failed, causes, paused, stopped } = report;
  const [cause] = causes;
  const others = causes.length > 1 ? ` for ${causes.length} causes, ${cause?.count} of them this` : "";
  const message = `${failed} of its threads failed${others}: ${cause?.message}`;
  const ofThreads = cause ? { code: cause.code, exitCode: 1, retryable: cause.retryable, message } : null;
  const problem = error && !(paused && cause) ? anonymous(error) : ofThreads;
  const status = paused && !cause ? "paused" : problem ? "failed" : stopped ? "partial" : "done";
  return { status, problem, result: report, totals: totalsOf(report), ...(stopped === "signal" && { full: false }) };
}

/** The run's causes, each with those of its threads that are still on record. */
export function threadsByCause({ causes }: Run, { result, state }: Job<SweepJob>): ThreadsOfCause[] {
  return causes.map((cause) => {
    const { threads = [] } = (result ?? state?.report)?.causes.find(({ message }) => message === cause.message) ?? {};
    return { ...cause, threads: threads.filter(({ threadId }) => threadId !== ERASED) };
  });
}

export function announceSweep(
  context: Context,
  job: ActiveJob<SweepJob> | undefined,
  { status, problem, totals = job?.record.state ? totalsOf(job.record.state.report) : undefined, full }: EndChanges,
): Promise<void> {
  const { run = null, full: wasFull } = job?.record ?? {};
  const error = problem?.message ?? null;
  return notify(context, { event: "sweep", run, status, error, totals: totals ?? null, nightly: full ?? wasFull });
}
