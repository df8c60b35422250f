import { ColdthreadError, type Problem, toProblem } from "../src/base/errors.js";
import type { FailedRestore } from "../src/catalog/failed-restores.js";
import type { Run } from "../src/catalog/runs.js";
import type { Progress, Shortfall } from "../src/core/outcomes.js";
import { type SealedJob, unseal } from "../src/queue/job-queue.js";
import type { Rehydrating, Sweeping } from "./jobs.js";

/** A job on the queue, or a failure that the catalog remembers. */
export interface JobView {
  id: string;
  kind: "restore" | "sweep";
  status: "waiting" | "running" | "thawing" | "done" | "failed";
  actor: string;
  schema: string | null;
  threadId: string | null;
  createdAt: Date;
  finishedAt: Date | null;
  progress: Progress | null;
  result: ({ threads: number } & Omit<Shortfall, "skips">) | null;
  problem: Problem | null;
}

export function describeJob(kind: JobView["kind"], job: SealedJob): JobView {
  const { order, state, answer, early } = unseal<Sweeping | Rehydrating>(job);
  const report = answer && "result" in answer ? answer.result : null;
  const abandoned = job.finishedOn && (!answer || early) ? failure(`The workers gave up: ${job.failedReason}`) : null;
  const problem =
    abandoned ??
    (answer && "problem" in answer ? answer.problem : null) ??
    (report && "error" in report ? report.error : null) ??
    report?.failures[0] ??
    null;
  const { threadIds = [] } = order.request;
  const unfinished = early ? "thawing" : job.processedOn ? "running" : "waiting";
  return {
    id: job.id ?? "",
    kind,
    status: job.finishedOn ? (problem ? "failed" : "done") : unfinished,
    actor: order.author.actor,
    schema: "schema" in order.request ? (order.request.schema ?? null) : null,
    threadId: kind === "restore" && threadIds.length === 1 ? (threadIds[0] ?? null) : null,
    createdAt: new Date(job.timestamp),
    finishedAt: job.finishedOn ? new Date(job.finishedOn) : null,
    progress: state?.progress ?? null,
    result: report && {
      threads: "restored" in report ? report.restored : report.archived,
      ...{ skipped: report.skipped, failed: report.failed, failures: report.failures },
    },
    problem,
  };
}

export function describeFailedRestore({ id, failedAt, ...failed }: FailedRestore): JobView {
  return { ...ended(failedAt, failedAt), ...failed, id: `failed-restore-${id}`, kind: "restore" };
}

export function describeFailedRun({ id, actor, startedAt, finishedAt, error }: Run): JobView {
  return {
    ...ended(startedAt, finishedAt ?? startedAt),
    ...{ id: `failed-run-${id}`, kind: "sweep", actor, schema: null, threadId: null },
    problem: failure(error ?? "Its process ended before it did"),
  };
}

function ended(
  createdAt: Date,
  finishedAt: Date,
): Pick<JobView, "status" | "createdAt" | "finishedAt" | "progress" | "result"> {
  return { status: "failed", createdAt, finishedAt, progress: null, result: null };
}

function failure(message: string): Problem {
  return toProblem(new ColdthreadError(message));
}
