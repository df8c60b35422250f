import { randomUUID } from "node:crypto";
import pLimit from "p-limit";
import { fromProblem, NotFoundError, RefusedError } from "../src/base/errors.js";
import { quoted } from "../src/base/text.js";
import { readFailedRestores } from "../src/catalog/failed-restores.js";
import { readUnmendedRuns } from "../src/catalog/runs.js";
import { readThread } from "../src/catalog/threads.js";
import { findLayout } from "../src/checkpoints/layout.js";
import { threadsWithRows } from "../src/checkpoints/scan.js";
import { type Context, inSchema, schemasOf } from "../src/core/context.js";
import { recordReason } from "../src/core/journal.js";
import { rulesOf } from "../src/core/judge.js";
import { noSuchThread } from "../src/core/read-archive.js";
import { ask } from "../src/queue/ask.js";
import type { JobType, Lane } from "../src/queue/job-queue.js";
import { digest } from "../src/queue/job-queue.js";
import { isForgotten } from "../src/restore/restore-thread.js";
import { prepareArchive } from "../src/sweep/sweep.js";
import { describeFailedRestore, describeFailedRun, describeJob, type JobView } from "./job-views.js";
import type { Queues } from "./queues.js";

export interface Asking {
  reason?: string | undefined;
  /** Returns once the job has ended, and throws if it could not run. */
  wait?: boolean | undefined;
}

/** On Redis, another id could name one of the queue's own keys. */
const QUEUED_ID = /^(scheduled|restore-[0-9a-f]{20}|(sweep-)?[0-9a-f-]{36})$/;

/** Adds and follows jobs for a process that serves many callers. A finished job stays until the workers clear it away. */
export class JobBoard {
  private readonly waits = new Map<string, Promise<JobView>>();
  private readonly inTurn = pLimit(1);

  constructor(
    private readonly queues: Queues,
    /** Ends every wait, and leaves the jobs as they are. */
    private readonly leave: AbortSignal,
  ) {}

  /** Null if the thread is live. Callers who find it at the same epoch share one job. */
  async restore(
    context: Context,
    threadId: string,
    { reason, wait, evenIfForgotten }: Asking & { evenIfForgotten?: boolean },
  ): Promise<JobView | null> {
    const { schema } = context.settings;
    const lane = this.queues.restores;
    // Before the catalog and after it, since the thread may be archived or restored in between.
    const hasRows = await hasLiveRows(context, threadId);
    const { status, epoch, newestGeneration } = await readThread(context.db, schema, threadId);
    if (status === "live" && (hasRows || (await hasLiveRows(context, threadId)))) return null;
    if (newestGeneration === 0) throw noSuchThread(schema, threadId);
    if (
      (status === "forgotten" || (status !== "archived" && !hasRows && (await findLayout(context.db, schema)))) &&
      !evenIfForgotten
    )
      throw isForgotten(threadId);
    await recordReason(context, "restore", reason, [{ schema, threadId }]);

    const id = `restore-${digest([schema, threadId, epoch])}`;
    const request = { schema, threadIds: [threadId], evenIfForgotten };
    const order = { author: context.author, request, watched: true };
    // One that has ended and left the thread where it was must not answer for this one.
    const ended = (await lane.find(id))?.finishedOn;
    if (ended && (await readThread(context.db, schema, threadId)).epoch === epoch) await lane.remove(id);
    const job = await this.add(lane, id, order, wait);
    if (!wait) return job;
    if (job.problem) throw fromProblem(job.problem);
    return job;
  }

  /** By the settings' policy. One that was asked for in this way and is unfinished stands for a new one. */
  async sweep(context: Context, { reason, wait }: Asking): Promise<JobView> {
    const { settings, author } = context;
    const lane = this.queues.sweeps;
    const request = { schemas: settings.schemas, rules: rulesOf(settings) };
    const order = { author, request, watched: true };
    await prepareArchive(context, request);
    await recordReason(context, "sweep", reason);
    const job = await this.inTurn(async () => {
      const unfinished = (await lane.all()).find(({ id, finishedOn }) => id?.startsWith("sweep-") && !finishedOn);
      return this.add(lane, unfinished?.id ?? `sweep-${randomUUID()}`, order, false);
    });
    return wait ? this.add(lane, job.id, order, true) : job;
  }

  /** Unfinished jobs, and failures that nothing has made good since. Newest first. */
  async list(context: Context): Promise<JobView[]> {
    const { sweeps, restores } = this.queues;
    const queued = [
      ...(await sweeps.all()).map((job) => describeJob("sweep", job)),
      ...(await restores.all()).map((job) => describeJob("restore", job)),
    ];
    const unfinished = queued.filter(({ finishedAt }) => !finishedAt);
    const underWay = new Set(unfinished.map(({ kind, schema, threadId }) => digest([kind, schema, threadId])));
    const failed = (await this.failures(context)).filter(
      ({ kind, schema, threadId }) => !underWay.has(digest([kind, schema, threadId])),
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

  /** From the catalog alone. */
  async failures({ db, settings }: Context): Promise<JobView[]> {
    return [
      ...(await readUnmendedRuns(db)).map(describeFailedRun),
      ...(await readFailedRestores(db, await schemasOf({ db, settings }))).map(describeFailedRestore),
    ];
  }

  hasWorkers(): Promise<boolean> {
    return this.queues.restores.hasWorkers();
  }

  private async add<T extends JobType>(lane: Lane<T>, id: string, order: T["order"], wait = false): Promise<JobView> {
    const described = async (): Promise<JobView> => {
      const job = await this.view(lane, id);
      // A rival has just removed its failed forerunner.
      return job ?? this.add(lane, id, order, false);
    };
    if (!wait) return lane.add(id, { order }, { awaited: true }).then(described);
    const waiting =
      this.waits.get(id) ??
      ask(lane, id, order, { leave: this.leave })
        .then(described)
        .finally(() => this.waits.delete(id));
    this.waits.set(id, waiting);
    return waiting;
  }

  private async view(lane: Lane<JobType>, id: string): Promise<JobView | undefined> {
    const job = await lane.find(id);
    return job && describeJob(lane === this.queues.sweeps ? "sweep" : "restore", job);
  }
}

async function hasLiveRows({ db, settings }: Context, threadId: string): Promise<boolean> {
  const layout = await findLayout(db, settings.schema);
  return layout !== null && (await db.transaction((tx) => threadsWithRows(tx, layout, [threadId]))).size > 0;
}
