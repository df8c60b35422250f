import {
  ColdthreadError,
  fromProblem,
  NotFoundError,
  type Problem,
  RefusedError,
  toProblem,
} from "../src/base/errors.js";
import { quoted } from "../src/base/text.js";
import { type Job, readJob, readUnfinishedJobs } from "../src/catalog/jobs.js";
import { type Run, readFailedRuns, readRun } from "../src/catalog/runs.js";
import { readThread } from "../src/catalog/threads.js";
import { findLayout } from "../src/checkpoints/layout.js";
import { threadsWithRows } from "../src/checkpoints/scan.js";
import { type Context, inSchema } from "../src/core/context.js";
import { resolveSchemas } from "../src/core/find-threads.js";
import { type JobOrder, submitJob } from "../src/core/jobs.js";
import { recordReason } from "../src/core/journal.js";
import type { Progress, UnfinishedThreads } from "../src/core/outcomes.js";
import { requireStoreIdentity } from "../src/core/ownership.js";
import { noSuchThread } from "../src/core/read-archive.js";
import { databaseTime, type Sql } from "../src/db/database.js";
import type { Queues } from "../src/queue/queues.js";
import { readFailedRestores } from "../src/restore/failed-restores.js";
import type { RestoreReport } from "../src/restore/restore.js";
import { threadForgotten } from "../src/restore/restore-thread.js";
import { threadDigest } from "../src/store/layout.js";
import { type SweepJob, sweepOrder, threadsByCause } from "../src/sweep/record.js";
import type { SweepReport, ThreadsOfCause } from "../src/sweep/report.js";
import { checkSweep } from "../src/sweep/sweep.js";
import { recordingRefusal, waitForJob } from "./requests.js";
import type { RestoreJob } from "./restore-job.js";

/** A sweep, a restore, or a thread whose restore failed. */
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
  result: ({ threads: number } & UnfinishedThreads) | null;
  problem: Problem | null;
  run: Run | null;
  causes: ThreadsOfCause[];
}

interface JobRequest {
  reason?: string | undefined;
  /** Returns once the job has ended. */
  wait?: boolean | undefined;
}

const KINDS = ["sweep", "restore"];

/** Submits and follows jobs for `serve`. It never waits for the store, and reads only the catalog. */
export class JobTracker {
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
    const since = await databaseTime(context.db);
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

    const { salt } = await requireStoreIdentity(context);
    const key = `restore ${threadDigest(salt, schema, threadId)} ${epoch} ${Boolean(evenIfForgotten)}`;
    const request = { schema, threadIds: [threadId], evenIfForgotten };
    const job = await this.submit(context, { kind: "restore", request, key, since }, wait);
    if (wait && job.problem) throw fromProblem(job.problem);
    return job;
  }

  /** Sweeps by the settings' policy. While a sweep that was asked for here is unfinished, it answers in its place. */
  async sweep(context: Context, { reason, wait }: JobRequest): Promise<JobView> {
    await recordingRefusal(context, {}, () => checkSweep(context, {}));
    await recordReason(context, "sweep", reason);
    return this.submit(context, { ...sweepOrder(context.settings, {}), key: "sweep by the policy" }, wait);
  }

  /** Unfinished jobs, and failures that nothing has made good. Newest first. */
  async list(context: Context): Promise<JobView[]> {
    const unfinished = await Promise.all(
      (await readUnfinishedJobs(context.db, KINDS)).map((job) => view(context.db, job)),
    );
    const failed = (await this.failures(context)).filter(
      ({ schema, threadId }) =>
        threadId === null || !unfinished.some((job) => job.threadId === threadId && job.schema === schema),
    );
    return [...unfinished, ...failed].sort((a, b) => b.createdAt.getTime() - a.createdAt.getTime());
  }

  async find(context: Context, id: string): Promise<JobView> {
    const job = id.includes("\0") ? undefined : await readJob(context.db, id);
    if (job && KINDS.includes(job.kind)) return view(context.db, job);
    const failure = (await failedRestores(context)).find((each) => each.id === id);
    if (failure) return failure;
    throw new NotFoundError(`There is no job ${quoted(id)}`, {
      hint: "A finished restore is kept for only a short time.",
    });
  }

  /** Submits the very request that the job had, in the caller's name. */
  async retry(context: Context, id: string): Promise<JobView> {
    const job = await this.find(context, id);
    if (job.status !== "failed" && job.run?.status !== "partial")
      throw new RefusedError("That job has not failed", { hint: "Look at it again." });
    const request = (await readJob<SweepJob>(context.db, id))?.request;
    if (!request && job.schema !== null && job.threadId !== null) {
      const again = await this.restore(inSchema(context, job.schema), job.threadId, {});
      return again ?? { ...job, status: "done", problem: null };
    }
    if (!request) throw new RefusedError("That job's request is no longer on record", { hint: "Ask for it anew." });
    if (job.run) await recordingRefusal(context, request, () => checkSweep(context, request));
    const order: JobOrder = job.run ? sweepOrder(context.settings, request) : { kind: "restore", request };
    return this.submit(context, { ...order, retryOf: id, key: `retry ${id}` });
  }

  async failures(context: Context): Promise<JobView[]> {
    const sweeps = (await readFailedRuns(context.db)).map(({ jobId }) => this.find(context, jobId));
    return [...(await Promise.all(sweeps)), ...(await failedRestores(context))];
  }

  hasWorkers(): Promise<boolean> {
    return this.queues.hasWorkers();
  }

  private async submit(context: Context, order: JobOrder, wait = false): Promise<JobView> {
    const id = await submitJob(context, { ...order, watched: true }, this.queues);
    if (!wait) return this.find(context, id);
    return view(context.db, await waitForJob(context, this.queues, id, { abandon: this.abandon }));
  }
}

async function hasLiveRows({ db, settings }: Context, threadId: string): Promise<boolean> {
  const layout = await findLayout(db, settings.schema);
  return layout !== null && (await db.transaction((tx) => threadsWithRows(tx, layout, [threadId]))).size > 0;
}

async function view(sql: Sql, job: Job): Promise<JobView> {
  const { id, status, author, createdAt, finishedAt, progress } = job;
  const run = (job.run !== null && (await readRun(sql, job.run))) || null;
  const { schema = null, threadIds = [] } = (!run && (job as Job<RestoreJob>).request) || {};
  // A sweep's totals outlast its report.
  const report = (job.result ?? (finishedAt && run?.totals)) as Partial<SweepReport & RestoreReport> | null;
  const { archived, restored, skipped = 0, failed = 0, skips = [], failures = [] } = report ?? {};
  const problem = job.problem ?? failures[0] ?? (run?.error ? toProblem(new ColdthreadError(run.error)) : null);
  const unfinished = report ? "thawing" : status === "running" ? "running" : "waiting";
  return {
    ...{ id, actor: author.actor, schema, createdAt, finishedAt, progress, problem, run },
    kind: run ? "sweep" : "restore",
    status: status === "waiting" || status === "running" ? unfinished : problem ? "failed" : "done",
    threadId: threadIds.length === 1 ? (threadIds[0] ?? null) : null,
    result: report ? { threads: archived ?? restored ?? 0, skipped, failed, skips, failures } : null,
    causes: run ? threadsByCause(run, job as Job<SweepJob>) : [],
  };
}

async function failedRestores(context: Context): Promise<JobView[]> {
  return (await readFailedRestores(context.db, await resolveSchemas(context))).map(({ id, failedAt, ...failed }) => ({
    ...{ ...failed, id: `failed-restore-${id}`, kind: "restore", status: "failed" },
    ...{ createdAt: failedAt, finishedAt: failedAt, progress: null, result: null, run: null, causes: [] },
  }));
}
