// `archive --queue` and `restore --queue`: hand a request to the workers, and wait for its report.
import { randomUUID } from "node:crypto";
import { ColdthreadError, RefusedError, toProblem, UsageError } from "../src/base/errors.js";
import { recogniseServer } from "../src/catalog/control.js";
import type { Context } from "../src/core/context.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { requireCatalog } from "../src/core/init.js";
import type { Watch } from "../src/core/outcomes.js";
import { schemaEntries } from "../src/core/select.js";
import type { JobQueue } from "../src/queue/job-queue.js";
import { submitAndWait } from "../src/queue/submit.js";
import { checkRestoreRequest, type RestoreReport, type RestoreRequest } from "../src/restore/restore.js";
import { coversSeveral } from "../src/settings/patterns.js";
import type { SweepReport } from "../src/sweep/report.js";
import { type ArchiveRequest, prepareSweep } from "../src/sweep/sweep.js";
import type { RestoreJobType, SweepJobType } from "./queues.js";
import { openQueues, type Queues } from "./queues.js";

/** A job's payload, with all its thread ids, is written again whenever the job makes progress. */
const MOST_THREAD_IDS = 10_000;

interface SubmitOptions<Result> extends Watch {
  failIfLost?: boolean;
  /** Whether the job has more to do after this answer. */
  carriesOn?: (result: Result) => boolean;
}

/** `archive`, done by the workers under the caller's schemas and rules. */
export async function archiveOnQueue(
  context: Context,
  request: ArchiveRequest = {},
  watch: Watch = {},
): Promise<SweepReport> {
  const { settings } = context;
  refuseLongList(request.threadIds);
  const fullRequest = {
    ...request,
    schemas: request.schemas ?? settings.schemas,
    rules: request.rules ?? rulesOf(settings),
  };
  await prepareSweep(context, fullRequest);
  // A sweep that is added again cannot know how much of its limit is spent.
  const failIfLost = request.limit !== undefined;
  const report = await withQueues(context, ({ sweeps }) =>
    submitRequest(context, sweeps, fullRequest, { ...watch, failIfLost }),
  );
  if (!report) throw new ColdthreadError("The workers did not run the sweep", { hint: "See their logs." });
  return report;
}

/** `restore`, done by the workers. It returns while an archive is thawing, and the job carries on. */
export async function restoreOnQueue(
  context: Context,
  request: RestoreRequest,
  watch: Watch = {},
): Promise<RestoreReport> {
  checkRestoreRequest(request);
  refuseLongList(request.threadIds);
  if (request.toUrl !== undefined) {
    throw new UsageError("--to-url cannot be combined with --queue, which would store its password in the job", {
      hint: "Leave out --queue.",
    });
  }
  await requireCatalog(context);
  if (!(await recogniseServer(context.db, context.db.route)).recognised) {
    throw new RefusedError("This database is a copy of another, and has no workers of its own", {
      hint: "Leave out --queue.",
    });
  }
  const schemas = schemaEntries(context, request);
  const fullRequest = { ...request, schemas, schema: coversSeveral({ schemas }) ? undefined : schemas[0] };
  const carriesOn = ({ failures }: RestoreReport): boolean =>
    failures.some(({ code }) => code === "not-ready") && !watch.signal?.aborted;
  const report = await withQueues(context, ({ restores }) =>
    submitRequest(context, restores, fullRequest, { ...watch, carriesOn }),
  );
  if (carriesOn(report))
    context.log.warn({}, "The job stays on the queue, and restores the rest once the thaw is over.");
  return report;
}

/** Waits for the job's answer, and then removes the job, since it names threads. */
async function submitRequest<T extends SweepJobType | RestoreJobType>(
  { author, log }: Context,
  queue: JobQueue<T>,
  request: T["order"]["request"],
  { onProgress, signal, failIfLost, carriesOn }: SubmitOptions<T["result"]>,
): Promise<T["result"]> {
  const id = randomUUID();
  const warnNotRemoved = (error: unknown): void =>
    log.warn({ error: toProblem(error).message }, "The job could not be removed from the queue");
  let keep: boolean | undefined;
  try {
    const result = await submitAndWait(
      queue,
      id,
      { author, request, watched: onProgress !== undefined },
      {
        failIfLost,
        stop: signal,
        onState: ({ progress }) => progress && onProgress?.(progress),
        warn: (message) => log.warn({}, message),
      },
    );
    keep = carriesOn?.(result);
    return result;
  } finally {
    // A failure here must not replace the job's answer. The workers remove a finished job in time.
    if (!keep) await queue.remove(id).catch(warnNotRemoved);
  }
}

async function withQueues<R>(context: Context, work: (queues: Queues) => Promise<R>): Promise<R> {
  const queues = await openQueues(context);
  try {
    return await work(queues);
  } finally {
    await queues.close();
  }
}

function refuseLongList(threadIds: string[] = []): void {
  if (threadIds.length <= MOST_THREAD_IDS) return;
  throw new UsageError(`--queue takes at most ${MOST_THREAD_IDS.toLocaleString("en-US")} thread ids`, {
    hint: "Split the list, or leave out --queue.",
  });
}
