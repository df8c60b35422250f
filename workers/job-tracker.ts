import { randomUUID } from "node:crypto";
import pLimit from "p-limit";
import {
  ColdthreadError,
  fromProblem,
  NotFoundError,
  type Problem,
  RefusedError,
  toProblem,
} from "../src/base/errors.js";
import { quoted } from "../src/base/text.js";
import { type Run, readFailuresSinceLastSuccess } from "../src/catalog/runs.js";
import { readThread } from "../src/catalog/threads.js";
import { findLayout } from "../src/checkpoints/layout.js";
import { threadsWithRows } from "../src/checkpoints/scan.js";
import { type Context, inSchema } from "../src/core/context.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { resolveSchemas } from "../src/core/find-threads.js";
import { recordReason } from "../src/core/journal.js";
import type { Progress, UnfinishedThreads } from "../src/core/outcomes.js";
import { noSuchThread } from "../src/core/read-archive.js";
import { decodePayload, type JobQueue, type JobType, type StoredJob, shortHash } from "../src/queue/job-queue.js";
import { submitAndWait } from "../src/queue/submit.js";
import { type FailedRestore, readFailedRestores } from "../src/restore/failed-restores.js";
import { threadForgotten } from "../src/restore/restore-thread.js";
import { prepareSweep } from "../src/sweep/sweep.js";
import type { Queues, RestoreJobType, SweepJobType } from "./queues.js";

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
  result: ({ threads: number } & Omit<UnfinishedThreads, "skips">) | null;
  problem: Problem | null;
}

interface JobRequest {
  reason?: string | undefined;
  /** Returns once the job has ended, and throws if it could not run. */
  wait?: boolean | undefined;
}

/** The ids that jobs have. On Redis, any other id could name one of the queue's own keys. */
const QUEUED_ID = /^(scheduled|restore-[0-9a-f]{20}|(sweep-)?[0-9a-f-]{36})$/;

/** Adds and follows jobs for `serve`, which has many callers. A finished job stays until the workers remove it. */
export class JobTracker {
  private readonly waits = new Map<string, Promise<JobView>>();
  private readonly oneAtATime = pLimit(1);

  constructor(
    private readonly queues: Queues,
    /** Ends every wait, and leaves the jobs as they are. */
    private readonly abandon: AbortSignal,
  ) {}

  /** Null if the thread is live. Callers who find it at the same epoch share one job. */
  async restore(
    context: Context,
    threadId: string,
    { reason, wait, evenIfForgotten }: JobRequest & { evenIfForgotten?: boolean },
  ): Promise<JobView | null> {
    const { schema } = context.settings;
    const queue = this.queues.restores;
    // Rows are looked for before the catalog is read and after, since the thread may be archived or restored in
    // between.
    const hasRows = await hasLiveRows(context, threadId);
    const { status, epoch, newestGeneration } = await readThread(context.db, schema, threadId);
    if (status === "live" && (hasRows || (await hasLiveRows(context, threadId)))) return null;
    if (newestGeneration === 0) throw noSuchThread(schema, threadId);
    if (
      (status === "forgotten" || (status !== "archived" && !hasRows && (await findLayout(context.db, schema)))) &&
      !evenIfForgotten
    )
      throw threadForgotten(threadId);
    await recordReason(context, "restore", reason, [{ schema, threadId }]);

    const id = `restore-${shortHash([schema, threadId, epoch])}`;
    const request = { schema, threadIds: [threadId], evenIfForgotten };
    const order = { author: context.author, request, watched: true };
    // An earlier job with this id that ended without restoring the thread must not answer for this request.
    const finishedOn = (await queue.find(id))?.finishedOn;
    if (finishedOn && (await readThread(context.db, schema, threadId)).epoch === epoch) await queue.remove(id);
    const job = await this.add(queue, id, order, wait);
    if (!wait) return job;
    if (job.problem) throw fromProblem(job.problem);
    return job;
  }

  /**
   * Sweeps by the settings' policy. While a sweep that was added here is unfinished, it is returned in place of a new
   * one.
   */
  async sweep(context: Context, { reason, wait }: JobRequest): Promise<JobView> {
    const { settings, author } = context;
    const queue = this.queues.sweeps;
    const request = { schemas: settings.schemas, rules: rulesOf(settings) };
    const order = { author, request, watched: true };
    await prepareSweep(context, request);
    await recordReason(context, "sweep", reason);
    const job = await this.oneAtATime(async () => {
      const unfinished = (await queue.all()).find(({ id, finishedOn }) => id?.startsWith("sweep-") && !finishedOn);
      return this.add(queue, unfinished?.id ?? `sweep-${randomUUID()}`, order, false);
    });
    return wait ? this.add(queue, job.id, order, true) : job;
  }

  /** Unfinished jobs, and failures that no later success has made good. Newest first. */
  async list(context: Context): Promise<JobView[]> {
    const { sweeps, restores } = this.queues;
    const queued = [
      ...(await sweeps.all()).map((job) => describeJob("sweep", job)),
      ...(await restores.all()).map((job) => describeJob("restore", job)),
    ];
    const unfinished = queued.filter(({ finishedAt }) => !finishedAt);
    const unfinishedKeys = new Set(unfinished.map(({ kind, schema, threadId }) => shortHash([kind, schema, threadId])));
    const failed = (await this.failures(context)).filter(
      ({ kind, schema, threadId }) => !unfinishedKeys.has(shortHash([kind, schema, threadId])),
    );
    return [...unfinished, ...failed].sort((a, b) => b.createdAt.getTime() - a.createdAt.getTime());
  }

  async find(context: Context, id: string): Promise<JobView> {
    const { sweeps, restores } = this.queues;
    const job = QUEUED_ID.test(id)
      ? ((await this.view(restores, id)) ?? (await this.view(sweeps, id)))
      : (await this.failures(context)).find((failure) => failure.id === id);
    if (job) return job;
    throw new NotFoundError(`There is no job ${quoted(id)}`, { hint: "A finished job is kept for only a short time." });
  }

  async retry(context: Context, id: string): Promise<JobView> {
    const job = await this.find(context, id);
    if (job.status !== "failed") throw new RefusedError("That job has not failed", { hint: "Look at it again." });
    if (job.kind === "sweep") return this.sweep(context, {});
    if (job.schema === null || job.threadId === null) {
      throw new RefusedError("That job is not the restore of one thread", { hint: "Retry each of its failures." });
    }
    const again = await this.restore(inSchema(context, job.schema), job.threadId, {});
    return again ?? { ...job, status: "done", problem: null };
  }

  /** Reads only the catalog, so it works while the queue is down. */
  async failures({ db, settings }: Context): Promise<JobView[]> {
    return [
      ...(await readFailuresSinceLastSuccess(db)).map(describeFailedRun),
      ...(await readFailedRestores(db, await resolveSchemas({ db, settings }))).map(describeFailedRestore),
    ];
  }

  hasWorkers(): Promise<boolean> {
    return this.queues.restores.hasWorkers();
  }

  private async add<T extends JobType>(
    queue: JobQueue<T>,
    id: string,
    order: T["order"],
    wait = false,
  ): Promise<JobView> {
    const describeAdded = async (): Promise<JobView> => {
      const job = await this.view(queue, id);
      // Another request for the same thread may have just removed the failed job with this id, which `add` took for
      // ours.
      return job ?? this.add(queue, id, order, false);
    };
    if (!wait) return queue.add(id, { order }, { awaited: true }).then(describeAdded);
    const waiting =
      this.waits.get(id) ??
      submitAndWait(queue, id, order, { abandon: this.abandon })
        .then(describeAdded)
        .finally(() => this.waits.delete(id));
    this.waits.set(id, waiting);
    return waiting;
  }

  private async view(queue: JobQueue<JobType>, id: string): Promise<JobView | undefined> {
    const job = await queue.find(id);
    return job && describeJob(queue === this.queues.sweeps ? "sweep" : "restore", job);
  }
}

async function hasLiveRows({ db, settings }: Context, threadId: string): Promise<boolean> {
  const layout = await findLayout(db, settings.schema);
  return layout !== null && (await db.transaction((tx) => threadsWithRows(tx, layout, [threadId]))).size > 0;
}

function describeJob(kind: JobView["kind"], job: StoredJob): JobView {
  const { order, state, answer, early } = decodePayload<SweepJobType | RestoreJobType>(job);
  const report = answer && "result" in answer ? answer.result : null;
  const abandoned =
    job.finishedOn && (!answer || early) ? problemWithMessage(`The workers gave up: ${job.failedReason}`) : null;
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

function describeFailedRestore({ id, failedAt, ...failed }: FailedRestore): JobView {
  return { ...failedJobFields(failedAt, failedAt), ...failed, id: `failed-restore-${id}`, kind: "restore" };
}

function describeFailedRun({ id, actor, startedAt, finishedAt, error }: Run): JobView {
  return {
    ...failedJobFields(startedAt, finishedAt ?? startedAt),
    ...{ id: `failed-run-${id}`, kind: "sweep", actor, schema: null, threadId: null },
    problem: problemWithMessage(error ?? "Its process ended before it did"),
  };
}

function failedJobFields(
  createdAt: Date,
  finishedAt: Date,
): Pick<JobView, "status" | "createdAt" | "finishedAt" | "progress" | "result"> {
  return { status: "failed", createdAt, finishedAt, progress: null, result: null };
}

function problemWithMessage(message: string): Problem {
  return toProblem(new ColdthreadError(message));
}
