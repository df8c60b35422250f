// Earlier releases kept whole jobs, thread ids and all, in queues of other names.
import { ColdthreadError, toProblem } from "../src/base/errors.js";
import type { Author } from "../src/catalog/journal.js";
import { takeAdoptLock } from "../src/catalog/locks.js";
import type { Context } from "../src/core/context.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { withoutErasedThreads } from "../src/core/erase-from-jobs.js";
import { submitJob } from "../src/core/jobs.js";
import type { Sql } from "../src/db/database.js";
import { QUEUE_SCHEMA } from "../src/queue/postgres.js";
import { openQueues, type Queues } from "../src/queue/queues.js";
import { type ArchiveRequest, endSweepHere, startSweepHere } from "../src/sweep/record.js";

/** A restore's is passed on as it is. */
type EarlierRequest = ArchiveRequest & { schema?: string; toSchema?: string; as?: string | undefined };

interface EarlierOrder {
  author: Author;
  request: EarlierRequest;
  /** Set for a scheduled job, whose time is still due. */
  turn?: object;
  schemas?: string[];
}

/**
 * For `init`, since an erasure reaches only the jobs that are in the catalog, and a worker may not start for days. A
 * queue that cannot be used does not undo the upgrade, so that is a warning.
 */
export async function adoptEarlierJobsAtUpgrade(context: Context): Promise<void> {
  if (!(await mayHaveEarlierJobs(context))) return;
  try {
    const queues = await openQueues(context);
    await adoptEarlierJobs(context, queues).finally(() => queues.close());
  } catch (error) {
    context.log.warn(
      { error: toProblem(error).message },
      "The earlier release's queue may still name threads, and no erasure reaches it. Run `coldthread init` again, or start a worker",
    );
  }
}

/** Not if the catalog has had its table of jobs from the start, nor if no queue was ever made. */
async function mayHaveEarlierJobs({ db, settings }: Context): Promise<boolean> {
  const rows = await db.query(
    `select from coldthread.migrations first, coldthread.migrations jobs
      where first.version = 1 and jobs.version = 12 and jobs.applied_at > first.applied_at
        and ($1 or exists (select from pg_tables where schemaname = $2))`,
    [Boolean(settings.queueUrl), QUEUE_SCHEMA],
  );
  return rows.length > 0;
}

/** Workers that start together take turns, or each would record the same sweep. */
export function adoptEarlierJobs(context: Context, queues: Queues): Promise<void> {
  const inTurn = (tx: Sql): Promise<void> => takeAdoptLock(tx).then(() => emptyEarlierQueues(context, queues));
  return context.db.transaction(inTurn, { lockTimeout: 0, statementTimeout: 0 });
}

/**
 * Submits their unfinished restores and heals again, and then removes those queues. A sweep becomes a failed run that
 * can be retried: part of its limit may be spent, and what a sweep removes has changed since it was asked for.
 */
async function emptyEarlierQueues(context: Context, queues: Queues): Promise<void> {
  for (const name of ["rehydrate", "chore", "sweep", "batch"]) {
    for (const job of await queues.use(name, (queue) => queue.getJobs(["waiting", "delayed", "active"]))) {
      if (!job?.data.json || name === "batch") continue;
      const { author, request: queued, turn, schemas }: EarlierOrder = JSON.parse(job.data.json).order;
      if (turn) continue;
      const request = queued && (await withoutErasedIds(context, queued));
      const asker = { ...context, author };
      const key = `earlier ${job.timestamp} ${name} ${job.id}`;
      if (name === "rehydrate") await submitJob(asker, { kind: "restore", request, key }, queues);
      else if (name === "chore") await submitJob(asker, { kind: "heal", request: { schemas }, key }, queues);
      else {
        const own = rulesOf(context.settings);
        const asked = {
          ...request,
          rules: { ...own, ...request.rules, policy: { ...own.policy, ...request.rules?.policy } },
        };
        const error = new ColdthreadError("It was still queued at the upgrade", { hint: "Retry it, or run it again." });
        const run = await startSweepHere(asker, asked);
        await endSweepHere(asker, run, asked, { error });
        context.log.warn({ run: run.record.run }, "A sweep that was queued before the upgrade is now a failed run");
      }
    }
    await queues.use(name, (queue) => queue.obliterate({ force: true }));
  }
}

/** An erasure since the upgrade has not reached these queues. A restore under an erased id is left with nothing to do. */
async function withoutErasedIds({ db, settings }: Context, request: EarlierRequest): Promise<EarlierRequest> {
  const notErased = async (schema: string, threadIds: string[]): Promise<string[]> =>
    (await db.transaction((tx) => withoutErasedThreads(tx, { schema, threadIds }))).threadIds;
  const { schema = settings.schema, schemas = [schema], toSchema = schema, as } = request;
  if (as !== undefined && (await notErased(toSchema, [as])).length === 0) {
    return { ...request, as: undefined, threadIds: [] };
  }
  let { threadIds } = request;
  if (!threadIds) return request;
  for (const each of schemas) threadIds = await notErased(each, threadIds);
  return { ...request, threadIds };
}
