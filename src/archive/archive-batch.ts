import pLimit from "p-limit";
import { DamagedError, RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, recordOf } from "../catalog/archives.js";
import { markUploadsEnded, resolveIntents } from "../catalog/intents.js";
import { type Layout, readLayout, totalOf } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { requireProtection } from "../core/decide-threads.js";
import { removeLeftovers, setPendingLocks } from "../core/finish-uploads.js";
import { failed, skipped } from "../core/outcomes.js";
import { requireOwnStore, requireStoreIdentity } from "../core/ownership.js";
import { damageOf, readVerified } from "../core/read-archive.js";
import { keyringOf } from "../format/age.js";
import type { Archived, ArchiveOutcome, BatchJob } from "./batch.js";
import { commit, type VerifiedThread } from "./commit.js";
import { type PackedThread, type ThreadSnapshot, takeSnapshot } from "./snapshot.js";

const UPLOADS_AT_ONCE = 16;

/**
 * Snapshot, pack and upload, read back, commit. Never throws: each thread gets an outcome.
 * The caller has made sure that the context's store is this catalog's.
 */
export function archiveBatch(context: Context, job: BatchJob): Promise<ArchiveOutcome[]> {
  return requireProtection(context, job.rules).then(
    (rules) => context.batchSlots(() => runBatch(context, { ...job, rules })),
    (error: unknown) => job.threadIds.map((id) => failed(id, error)),
  );
}

async function runBatch(context: Context, job: BatchJob): Promise<ArchiveOutcome[]> {
  const outcomes = new Map<string, ArchiveOutcome>();
  const intents: string[] = [];
  const verified: VerifiedThread[] = [];
  const unanswered: string[] = [];
  const note = (outcome: ArchiveOutcome): void => void outcomes.set(outcome.threadId, outcome);
  try {
    const { salt } = await requireStoreIdentity(context);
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
    for (const id of job.threadIds) (await runBatch(context, { ...job, threadIds: [id] })).forEach(note);
    return [...outcomes.values()];
  }
  // A COMMIT whose answer was lost may have happened. The intents know.
  const committed = await settle(context, intents, unanswered);
  if (job.rules.retention.objectLock !== "off") {
    await setPendingLocks(context, intents).catch((error: unknown) => {
      context.log.warn({ error: toProblem(error).message }, "Some archives have only their first day's lock so far");
    });
  }
  for (const thread of verified) if (committed.has(thread.snapshot.key)) note(archived(thread));
  return [...outcomes.values()];
}

/** A read-back shows that some store has the archives. Since the sweep began, another may have taken this catalog's place. */
async function commitIfInOwnStore(
  context: Context,
  job: BatchJob,
  layout: Layout,
  all: VerifiedThread[],
): Promise<ArchiveOutcome[]> {
  if (all.length === 0) return [];
  return requireOwnStore(context).then(
    () => commitOrIsolate(context, job, layout, all),
    (error: unknown) => all.map(({ snapshot: subject }) => failed(subject.threadId, error)),
  );
}

async function commitOrIsolate(
  context: Context,
  job: BatchJob,
  layout: Layout,
  all: VerifiedThread[],
): Promise<ArchiveOutcome[]> {
  const threadIds = all.map(({ snapshot: subject }) => subject.threadId);
  try {
    const skips = new Map((await commit(context, job, layout, all)).map((skip) => [skip.threadId, skip]));
    return all.map((thread) => skips.get(thread.snapshot.threadId) ?? archived(thread));
  } catch (error) {
    if (!(await mayBeOneThread(context, { ...job, threadIds }, error))) return threadIds.map((id) => undone(id, error));
    const outcomes: ArchiveOutcome[] = [];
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
    const settlement = await resolveIntents(context.db, intents);
    committed = settlement.committed;
    await markUploadsEnded(
      context.db,
      [...settlement.doomed].filter((key) => !unanswered.includes(key)),
    );
    await removeLeftovers(context, settlement, { final: false });
  } catch (error) {
    context.log.warn({ error: toProblem(error).message }, "Left unused uploads for a later clean-up");
  }
  return committed;
}

function undone(threadId: string, error: unknown): ArchiveOutcome {
  return error instanceof RefusedError ? skipped(threadId, error.message) : failed(threadId, error);
}

function archived({ snapshot: { removal, trimmedBytes }, archive, reused }: VerifiedThread): Archived {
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

async function storeAndReadBack(
  context: Context,
  { snapshot: subject, upload, summary }: PackedThread,
): Promise<VerifiedThread> {
  const { reusable } = subject;
  if (reusable?.contentDigest === summary.contentDigest && (await canReuse(context, subject, reusable))) {
    await upload.abort();
    return { snapshot: subject, archive: reusable, reused: true };
  }
  try {
    const archive = recordOf(subject.header, summary, await upload.finish());
    await readVerified(context, archive);
    return { snapshot: subject, archive, reused: false };
  } catch (error) {
    await upload.abort();
    if (!(error instanceof DamagedError)) throw error;
    // Not damage in the catalog's sense: nothing depends on the object, and another upload may well succeed.
    throw new UnavailableError(`The upload of ${quoted(subject.threadId)} failed its read-back: ${damageOf(error)}`, {
      hint: "No row was deleted. Run it again, and `coldthread doctor` if it repeats.",
    });
  }
}

/** An earlier archive that is damaged, frozen, out of reach or under a retired key is simply not reused. */
async function canReuse(context: Context, subject: ThreadSnapshot, archive: ArchiveRecord): Promise<boolean> {
  try {
    await readVerified(context, archive, {}, (await keyringOf(context.settings)).openWithCurrent);
    return await lockReusedArchive(context, subject, archive);
  } catch {
    return false;
  }
}

/** An earlier archive is committed already, so it is locked in full at once. Says whether it is now safe to rely on. */
async function lockReusedArchive(context: Context, { lock }: ThreadSnapshot, archive: ArchiveRecord): Promise<boolean> {
  if (!lock || archive.retainUntil.getTime() <= Date.now()) return true;
  const store = await context.store();
  const running = (await store.protectionOf(archive)).lock;
  if (running?.mode === "governance" && lock.mode === "compliance") return false;
  await store.extendLock(archive, { mode: lock.mode, until: archive.retainUntil });
  return true;
}
