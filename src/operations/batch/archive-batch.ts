import pLimit from "p-limit";
import { endUploads, settleIntents } from "../../catalog/intents.js";
import { type Layout, readLayout } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { totalOf } from "../../checkpoints/tables.js";
import { RefusedError, toProblem } from "../../errors.js";
import type { Context } from "../context.js";
import { failed, skipped } from "../results/outcomes.js";
import { requireProtection } from "../rules/protection.js";
import { requireOwnStore, storeIdentity } from "../storage/ownership.js";
import { removeLeftovers } from "../upkeep/clean-up.js";
import { commit } from "./commit.js";
import type { Archived, BatchJob, Outcome } from "./job.js";
import { setOwedLocks } from "./locking.js";
import { takeSnapshot } from "./snapshot.js";
import { storeAndReadBack, type Verified } from "./upload.js";

const UPLOADS_AT_ONCE = 16;

/**
 * Snapshot, pack and upload, read back, commit. Never throws: each thread gets an outcome.
 * The caller has made sure that the context's store is this catalog's.
 */
export function archiveBatch(context: Context, job: BatchJob): Promise<Outcome[]> {
  return requireProtection(context, job.rules).then(
    (rules) => context.batchSlots(() => together(context, { ...job, rules })),
    (error: unknown) => job.threadIds.map((id) => failed(id, error)),
  );
}

async function together(context: Context, job: BatchJob): Promise<Outcome[]> {
  const outcomes = new Map<string, Outcome>();
  const intents: string[] = [];
  const verified: Verified[] = [];
  const unanswered: string[] = [];
  const note = (outcome: Outcome): void => void outcomes.set(outcome.threadId, outcome);
  try {
    const { salt } = await storeIdentity(context);
    const { layout, skips, threads } = await takeSnapshot(context, job, salt, intents);
    skips.forEach(note);
    await pLimit(UPLOADS_AT_ONCE).map(threads, async ({ subject, pack }) => {
      try {
        verified.push(await storeAndReadBack(context, await pack()));
      } catch (error) {
        unanswered.push(subject.key);
        note(failed(subject.threadId, error));
      }
    });
    (await commitIfInOwnStore(context, job, layout, verified)).forEach(note);
  } catch (error) {
    await settle(context, intents, unanswered);
    if (!(await mayBeOneThread(context, job, error))) return job.threadIds.map((id) => undone(id, error));
    for (const id of job.threadIds) (await together(context, { ...job, threadIds: [id] })).forEach(note);
    return [...outcomes.values()];
  }
  // A COMMIT whose answer was lost may have happened. The intents know.
  const committed = await settle(context, intents, unanswered);
  if (job.rules.retention.objectLock !== "off") {
    await setOwedLocks(context, intents).catch((error: unknown) => {
      context.log.warn({ error: toProblem(error).message }, "Some archives have only their first day's lock so far");
    });
  }
  for (const thread of verified) if (committed.has(thread.subject.key)) note(archived(thread));
  return [...outcomes.values()];
}

/** A read-back shows that some store has the archives. Since the sweep began, another may have taken this catalog's place. */
async function commitIfInOwnStore(
  context: Context,
  job: BatchJob,
  layout: Layout,
  all: Verified[],
): Promise<Outcome[]> {
  if (all.length === 0) return [];
  return requireOwnStore(context).then(
    () => commitOrIsolate(context, job, layout, all),
    (error: unknown) => all.map(({ subject }) => failed(subject.threadId, error)),
  );
}

async function commitOrIsolate(context: Context, job: BatchJob, layout: Layout, all: Verified[]): Promise<Outcome[]> {
  const threadIds = all.map(({ subject }) => subject.threadId);
  try {
    const skips = new Map((await commit(context, job, layout, all)).map((skip) => [skip.threadId, skip]));
    return all.map((thread) => skips.get(thread.subject.threadId) ?? archived(thread));
  } catch (error) {
    if (!(await mayBeOneThread(context, { ...job, threadIds }, error))) return threadIds.map((id) => undone(id, error));
    const outcomes: Outcome[] = [];
    for (const thread of all) outcomes.push(...(await commitOrIsolate(context, job, layout, [thread])));
    return outcomes;
  }
}

/** Whether to try each thread alone, so that a bad one does not take its batch with it. Not if nothing works. */
async function mayBeOneThread({ db }: Context, job: BatchJob, error: unknown): Promise<boolean> {
  if (job.threadIds.length === 1 || error instanceof RefusedError) return false;
  return db
    .transaction(async (tx) => threadsWithRows(tx, await readLayout(tx, job.schema), []))
    .then(
      () => true,
      () => false,
    );
}

/** Removes what was uploaded in vain, and returns the keys that were committed. Clean-up finishes what this cannot. */
async function settle(context: Context, intents: string[], unanswered: string[]): Promise<Set<string>> {
  if (intents.length === 0) return new Set();
  let committed = new Set<string>();
  try {
    const settlement = await settleIntents(context.db, intents);
    committed = settlement.committed;
    await endUploads(
      context.db,
      [...settlement.doomed].filter((key) => !unanswered.includes(key)),
    );
    await removeLeftovers(context, settlement, { final: false });
  } catch (error) {
    context.log.warn({ error: toProblem(error).message }, "Left unused uploads for a later clean-up");
  }
  return committed;
}

function undone(threadId: string, error: unknown): Outcome {
  return error instanceof RefusedError ? skipped(threadId, error.message) : failed(threadId, error);
}

function archived({ subject: { removal, trimmedBytes }, archive, reused }: Verified): Archived {
  const { threadId, generation, sourceBytes, storedBytes } = archive;
  const freed = {
    trimmed: removal === "history",
    freedBytes: removal === "whole" ? sourceBytes : Math.min(trimmedBytes, sourceBytes),
  };
  return {
    result: "archived",
    threadId,
    generation,
    rows: totalOf(archive.rows),
    sourceBytes,
    storedBytes,
    reused,
    ...freed,
  };
}
