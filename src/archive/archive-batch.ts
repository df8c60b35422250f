import { DamagedError, KeyError, NotReadyError, RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, recordOf } from "../catalog/archives.js";
import { markUploadsEnded, resolveIntents } from "../catalog/intents.js";
import { type Layout, readLayout, totalOf } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { requireEncryptionAndLock } from "../core/decide-threads.js";
import { removeLeftovers, setPendingLocks } from "../core/finish-uploads.js";
import { errorCodes, failed, skipped } from "../core/outcomes.js";
import { requireOwnStore } from "../core/ownership.js";
import { damageOf, readVerified } from "../core/read-archive.js";
import { keyringOf } from "../format/age.js";
import type { Archived, ArchiveOutcome, BatchJob } from "./batch.js";
import { commit, type VerifiedThread } from "./commit.js";
import { type PackedThread, type ThreadSnapshot, takeSnapshot } from "./snapshot.js";
import { supersedeAfterBatch } from "./supersede.js";
import { uploadInTurns } from "./upload-turns.js";

/**
 * Archives one batch of threads. Never throws: each thread gets an outcome.
 * The caller has made sure that the context's store is this catalog's.
 */
export function archiveBatch(context: Context, job: BatchJob): Promise<ArchiveOutcome[]> {
  return requireEncryptionAndLock(context, job.rules).then(
    (rules) =>
      context.batchSlots(async () => {
        const outcomes = await runBatch(context, { ...job, rules });
        await supersedeAfterBatch(context, { ...job, rules }, outcomes);
        return outcomes;
      }),
    (error: unknown) => job.threadIds.map((id) => failed(id, error)),
  );
}

/** The five steps. No row leaves Postgres before the last, and only a row that was read back from the store. */
async function runSteps(context: Context, job: BatchJob, batch: BatchState): Promise<void> {
  // 1. Scan. The caller has done this, and `job.threadIds` are the threads that it chose.

  // 2. Snapshot. One transaction decides on each thread again, records its intent, and copies its rows.
  const { layout, skips, threads } = await takeSnapshot(context, job, batch.intentKeys);
  batch.outcomes.push(...skips);

  await uploadInTurns(threads, job.pace ?? "full", async ({ snapshot, pack }) => {
    try {
      // 3. Upload, under a key that has never been used.
      const uploaded = await uploadArchive(context, await pack());
      // 4. Read back the whole object, and compare it with the snapshot.
      batch.verified.push(await readBack(context, uploaded));
    } catch (error) {
      batch.failedUploadKeys.push(snapshot.key);
      batch.outcomes.push(failed(snapshot.threadId, error));
    }
  });

  // 5. Commit. One transaction deletes the rows that are unchanged, and writes the catalog and the journal.
  batch.outcomes.push(...(await commitIfInOwnStore(context, job, layout, batch.verified)));
}

/** How far the steps got. They fill it in as they go, since unused uploads must be removed even if they throw. */
interface BatchState {
  intentKeys: string[];
  /** Uploads that failed, and whose object may still appear in the store. */
  failedUploadKeys: string[];
  verified: VerifiedThread[];
  /** A later outcome replaces an earlier one of the same thread. */
  outcomes: ArchiveOutcome[];
}

/** Runs the steps, and then removes the unused uploads, whether or not they succeeded. */
async function runBatch(context: Context, job: BatchJob): Promise<ArchiveOutcome[]> {
  const batch: BatchState = { intentKeys: [], failedUploadKeys: [], verified: [], outcomes: [] };
  try {
    await runSteps(context, job, batch);
  } catch (error) {
    await resolveUploads(context, batch);
    if (!(await shouldRetrySingly(context, job, error))) return job.threadIds.map((id) => skippedOrFailed(id, error));
    for (const id of job.threadIds) batch.outcomes.push(...(await runBatch(context, { ...job, threadIds: [id] })));
    return finalOutcomes(batch);
  }
  // A COMMIT whose answer was lost may have happened all the same. The intents say whether it did.
  const committed = await resolveUploads(context, batch);
  if (job.rules.retention.objectLock !== "off") {
    await setPendingLocks(context, batch.intentKeys).catch((error: unknown) => {
      context.log.warn(
        { error: toProblem(error).message },
        "Some archives are not yet locked for their full retention. The next sweep tries again",
      );
    });
  }
  batch.outcomes.push(...batch.verified.filter(({ snapshot }) => committed.has(snapshot.key)).map(archived));
  return finalOutcomes(batch);
}

interface UploadedThread extends PackedThread {
  archive: ArchiveRecord;
  /** `archive` is an earlier one with the same rows, and has just been read back. Nothing new was stored. */
  reused: boolean;
}

async function uploadArchive(context: Context, packed: PackedThread): Promise<UploadedThread> {
  const { snapshot, upload, summary } = packed;
  const { reusable } = snapshot;
  if (reusable?.contentDigest === summary.contentDigest && (await readBackForReuse(context, snapshot, reusable))) {
    await upload.abort();
    return { ...packed, archive: reusable, reused: true };
  }
  try {
    return { ...packed, archive: recordOf(snapshot.header, summary, await upload.finish()), reused: false };
  } catch (error) {
    return abortUpload(packed, error);
  }
}

async function readBack(context: Context, uploaded: UploadedThread): Promise<VerifiedThread> {
  const { snapshot, archive, reused } = uploaded;
  if (!reused) await readVerified(context, archive).catch((error: unknown) => abortUpload(uploaded, error));
  return { snapshot, archive, reused };
}

async function abortUpload({ snapshot, upload }: PackedThread, error: unknown): Promise<never> {
  await upload.abort();
  if (!(error instanceof DamagedError)) throw error;
  // Not damage in the catalog's sense: nothing depends on the object, and another upload may well succeed.
  throw new UnavailableError(`The upload of ${quoted(snapshot.threadId)} failed its read-back: ${damageOf(error)}`, {
    hint: "No row was deleted. Run it again, and `coldthread doctor` if it repeats.",
  });
}

/** Whether an earlier archive can stand for the new one. If it cannot be read back or locked, the new one is stored. */
async function readBackForReuse(context: Context, snapshot: ThreadSnapshot, archive: ArchiveRecord): Promise<boolean> {
  try {
    await readVerified(context, archive, {}, (await keyringOf(context.settings)).openWithCurrent);
    return await lockReusedArchive(context, snapshot, archive);
  } catch (error) {
    // An archive under a retired key, or in cold storage, is no fault.
    if (!(error instanceof KeyError || error instanceof NotReadyError))
      context.log.warn(errorCodes(error), "An earlier archive could not be reused, so a new one is stored");
    return false;
  }
}

/** Extends a reused archive's Object Lock to its full retention now, since it is already committed. Says whether it is now safe to rely on. */
async function lockReusedArchive(context: Context, { lock }: ThreadSnapshot, archive: ArchiveRecord): Promise<boolean> {
  if (!lock || archive.retainUntil.getTime() <= Date.now()) return true;
  const store = await context.store();
  const currentLock = (await store.protectionOf(archive)).lock;
  if (currentLock?.mode === "governance" && lock.mode === "compliance") return false;
  await store.extendLock(archive, { mode: lock.mode, until: archive.retainUntil });
  return true;
}

/**
 * A read-back shows only that some store has the archives. Since the sweep began, the store may have been swapped, or
 * another database may have taken it over.
 */
async function commitIfInOwnStore(
  context: Context,
  job: BatchJob,
  layout: Layout,
  verified: VerifiedThread[],
): Promise<ArchiveOutcome[]> {
  if (verified.length === 0) return [];
  return requireOwnStore(context).then(
    () => commitOrRetrySingly(context, job, layout, verified),
    (error: unknown) => verified.map(({ snapshot }) => failed(snapshot.threadId, error)),
  );
}

async function commitOrRetrySingly(
  context: Context,
  job: BatchJob,
  layout: Layout,
  verified: VerifiedThread[],
): Promise<ArchiveOutcome[]> {
  const threadIds = verified.map(({ snapshot }) => snapshot.threadId);
  try {
    const skips = new Map((await commit(context, job, layout, verified)).map((skip) => [skip.threadId, skip]));
    return verified.map((thread) => skips.get(thread.snapshot.threadId) ?? archived(thread));
  } catch (error) {
    if (!(await shouldRetrySingly(context, { ...job, threadIds }, error)))
      return threadIds.map((id) => skippedOrFailed(id, error));
    const outcomes: ArchiveOutcome[] = [];
    for (const thread of verified) outcomes.push(...(await commitOrRetrySingly(context, job, layout, [thread])));
    return outcomes;
  }
}

/** Whether to try each thread alone, so that a bad one does not fail its batch. Not if the tables cannot be read at all. */
async function shouldRetrySingly({ db, log }: Context, job: BatchJob, error: unknown): Promise<boolean> {
  if (job.threadIds.length === 1 || error instanceof RefusedError) return false;
  try {
    await db.transaction(async (tx) => threadsWithRows(tx, await readLayout(tx, job.schema), []));
  } catch (cause) {
    log.warn({ error: toProblem(cause).message }, "A batch failed, and the checkpoint tables cannot be read");
    return false;
  }
  log.warn(errorCodes(error), "A batch failed, so its threads are archived one at a time");
  return true;
}

/** Removes the uploads that were not committed, and returns the keys that were. A later sweep finishes what this cannot. */
async function resolveUploads(context: Context, { intentKeys, failedUploadKeys }: BatchState): Promise<Set<string>> {
  if (intentKeys.length === 0) return new Set();
  let committed = new Set<string>();
  try {
    const intents = await resolveIntents(context.db, intentKeys);
    committed = intents.committed;
    await markUploadsEnded(
      context.db,
      [...intents.doomed].filter((key) => !failedUploadKeys.includes(key)),
    );
    await removeLeftovers(context, intents, { final: false });
  } catch (error) {
    context.log.warn({ error: toProblem(error).message }, "Left unused uploads for a later clean-up");
  }
  return committed;
}

function finalOutcomes({ outcomes }: BatchState): ArchiveOutcome[] {
  return [...new Map(outcomes.map((outcome) => [outcome.threadId, outcome])).values()];
}

function skippedOrFailed(threadId: string, error: unknown): ArchiveOutcome {
  return error instanceof RefusedError
    ? { ...skipped(threadId, error.message), leftDue: true }
    : failed(threadId, error);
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
