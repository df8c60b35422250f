// Hands a request to the workers, and waits for its report.

import { once } from "node:events";
import { fromProblem, RefusedError, toProblem, UnavailableError, UsageError } from "../src/base/errors.js";
import { readStoreIdentity, recogniseServer } from "../src/catalog/control.js";
import { dropJobDetails, type Job, type JobType, readJob, stopJob } from "../src/catalog/jobs.js";
import { catalogVersion } from "../src/catalog/migrate.js";
import type { Context } from "../src/core/context.js";
import { requireCatalog } from "../src/core/init.js";
import { type JobOrder, submitJob } from "../src/core/jobs.js";
import type { Watch } from "../src/core/outcomes.js";
import { refuseIfClone } from "../src/core/ownership.js";
import { schemaEntries } from "../src/core/select.js";
import { openQueues, type Queues } from "../src/queue/queues.js";
import { checkRestoreRequest, type RestoreReport, type RestoreRequest } from "../src/restore/restore.js";
import { requireFewIds } from "../src/settings/id-limits.js";
import { coversSeveral } from "../src/settings/patterns.js";
import { MINUTE, SECOND } from "../src/settings/units.js";
import { endSweepHere, MOST_THREAD_IDS, type SweepJob, startSweepHere, sweepOrder } from "../src/sweep/record.js";
import type { SweepReport } from "../src/sweep/report.js";
import { type ArchiveRequest, checkSweep, prepareSweep } from "../src/sweep/sweep.js";
import type { RestoreJob } from "./restore-job.js";

interface WaitOptions extends Watch {
  /** Gives up the wait, and leaves the job as it is. `signal` withdraws or stops the job instead. */
  abandon?: AbortSignal | undefined;
}

/** How long the catalog may be out of reach before a wait fails. */
const LONGEST_OUTAGE = 3 * MINUTE;

/** `archive`, done by the workers under the caller's schemas and rules. */
export async function archiveOnQueue(
  context: Context,
  request: ArchiveRequest = {},
  watch: Watch = {},
): Promise<SweepReport> {
  refuseLongList(request.threadIds);
  const queues = await recordingRefusal(context, request, async () => {
    await checkSweep(context, request);
    // The workers check the store. Only the first use of a database needs it here, to set the catalog up.
    const isSetUp = (await catalogVersion(context.db)) > 0 && (await readStoreIdentity(context.db));
    await (isSetUp ? refuseIfClone(context) : prepareSweep(context, request));
    return openQueues(context);
  });
  return runOnWorkers<SweepJob>(context, queues, sweepOrder(context.settings, request), watch).finally(() =>
    queues.close(),
  );
}

/** A sweep that `check` refuses never reaches the workers, and is a run all the same. */
export function recordingRefusal<R>(context: Context, request: ArchiveRequest, check: () => Promise<R>): Promise<R> {
  return check().catch(async (error: unknown) => {
    await endSweepHere(context, await startSweepHere(context, request).catch(() => undefined), request, { error });
    throw error;
  });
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
  const schemas = schemaEntries(context, request);
  const fullRequest = { ...request, schemas, schema: coversSeveral({ schemas }) ? undefined : schemas[0] };
  const queues = await openOwnQueues(context);
  const order: JobOrder = { kind: "restore", request: fullRequest };
  const report = await runOnWorkers<RestoreJob>(context, queues, order, watch).finally(() => queues.close());
  if (report.failures.some(({ code }) => code === "not-ready") && !watch.signal?.aborted)
    context.log.warn({}, "The job stays on the queue, and restores the rest once the thaw is over.");
  return report;
}

/** For a request that a clone may carry out itself. */
export async function openOwnQueues(context: Context): Promise<Queues> {
  await requireCatalog(context);
  if (!(await recogniseServer(context.db, context.db.route)).recognised) {
    throw new RefusedError("This database is a copy of another, and has no workers of its own", {
      hint: "Leave out --queue.",
    });
  }
  return openQueues(context);
}

/** Submits a job and waits for its result. Once it has ended, what names threads is dropped from its record. */
export async function runOnWorkers<T extends JobType>(
  context: Context,
  queues: Queues,
  order: JobOrder,
  watch: Watch = {},
): Promise<T["result"]> {
  const { db, log } = context;
  const id = await submitJob(context, { ...order, watched: watch.onProgress !== undefined }, queues);
  try {
    return await warningIfNoWorker(context, queues, () => waitForResult<T>(context, queues, id, watch));
  } finally {
    // A failure here must not replace the job's answer. The workers drop the details in time.
    await dropJobDetails(db, undefined, id).catch((error: unknown) =>
      log.warn({ error: toProblem(error).message }, "The job's details stay on record for now"),
    );
  }
}

/** Warns whenever the last worker is gone while `wait` runs. */
export function warningIfNoWorker<R>({ log }: Context, queues: Queues, wait: () => Promise<R>): Promise<R> {
  let present = true;
  const warnIfNoWorker = async (): Promise<void> => {
    const before = present;
    // A managed Redis may refuse to list its clients, which must not end the wait.
    present = await queues.hasWorkers().catch(() => before);
    const missing = `No worker is running on the queue at ${queues.backend.server}`;
    if (before && !present) log.warn({}, `${missing}. Waiting for one: start \`coldthread worker\`.`);
  };
  const timer = setInterval(warnIfNoWorker, SECOND);
  return wait().finally(() => clearInterval(timer));
}

/** Throws the job's problem if it ended with no result. */
export async function waitForResult<T extends JobType>(
  context: Context,
  queues: Queues,
  id: string,
  options: WaitOptions,
): Promise<T["result"]> {
  const { result, problem } = await waitForJob<T>(context, queues, id, options);
  if (result !== null) return result;
  throw problem ? fromProblem(problem) : new JobGoneError();
}

/** Returns once the job has ended, or has an early result. */
export async function waitForJob<T extends JobType>(
  { db }: Context,
  { endedHere, runningHere }: Queues,
  id: string,
  { onProgress, signal, abandon }: WaitOptions,
): Promise<Job<T>> {
  const started = performance.now();
  for (let answeredAt = started; ; ) {
    // Polls are frequent at first, so that polling adds about a hundredth to any wait.
    const wait = Math.min(Math.max((performance.now() - started) / 50, 50), SECOND);
    const timer = setTimeout(() => endedHere.emit(id), runningHere.has(id) && !onProgress ? SECOND : wait);
    await once(endedHere, id);
    clearTimeout(timer);
    abandon?.throwIfAborted();
    const job = await readJob<T>(db, id).catch((error: unknown) => {
      if (!toProblem(error).retryable || performance.now() - answeredAt > LONGEST_OUTAGE) throw error;
      return null;
    });
    if (job === null) continue;
    if (!job) throw new JobGoneError();
    answeredAt = performance.now();
    if (job.progress?.total) onProgress?.(job.progress);
    if (signal?.aborted && !job.finishedAt) await stopJob(db, job);
    else if (job.finishedAt || job.result !== null) return job;
  }
}

export class JobGoneError extends UnavailableError {
  constructor() {
    super("The job's result is no longer on record", { hint: "See `coldthread runs` and the workers' logs." });
  }
}

function refuseLongList(threadIds: string[] = []): void {
  const hint = "Split the list, or leave out --queue.";
  requireFewIds(threadIds.length, { what: "--queue", limit: MOST_THREAD_IDS, hint });
}
