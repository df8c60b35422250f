// Earlier releases kept whole jobs, thread ids and all, in queues of other names.
import { ColdthreadError } from "../src/base/errors.js";
import type { Author } from "../src/catalog/journal.js";
import { takeAdoptLock } from "../src/catalog/locks.js";
import type { Context } from "../src/core/context.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { withoutErasedThreads } from "../src/core/erase-from-jobs.js";
import { submitJob } from "../src/core/jobs.js";
import type { Sql } from "../src/db/database.js";
import { type ArchiveRequest, endSweepHere, startSweepHere } from "../src/sweep/record.js";
import type { WorkerContext } from "./worker-context.js";

interface EarlierOrder {
  author: Author;
  /** A restore's is passed on as it is. */
  request: ArchiveRequest & { schema?: string };
  /** Set for a scheduled job, whose time is still due. */
  turn?: object;
  schemas?: string[];
}

/** Workers that start together take turns, or each would record the same sweep. */
export function adoptEarlierJobs(worker: WorkerContext): Promise<void> {
  const inTurn = (tx: Sql): Promise<void> => takeAdoptLock(tx).then(() => emptyEarlierQueues(worker));
  return worker.context.db.transaction(inTurn, { lockTimeout: 0, statementTimeout: 0 });
}

/**
 * Submits their unfinished restores and heals again, and then removes those queues. A sweep becomes a failed run that
 * can be retried: part of its limit may be spent, and what a sweep removes has changed since it was asked for.
 */
async function emptyEarlierQueues({ context, queues }: WorkerContext): Promise<void> {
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

/** An erasure since the upgrade has not reached these queues. */
async function withoutErasedIds({ db, settings }: Context, request: EarlierOrder["request"]): Promise<ArchiveRequest> {
  let { threadIds } = request;
  if (!threadIds) return request;
  for (const schema of request.schemas ?? [request.schema ?? settings.schema]) {
    const named: { schema: string; threadIds: string[] } = { schema, threadIds };
    ({ threadIds } = await db.transaction((tx) => withoutErasedThreads(tx, named)));
  }
  return { ...request, threadIds };
}
