import { RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { escapeRegExp, quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import {
  type ErasureRequest,
  readCopyRequests,
  readErasedThreads,
  readTombstones,
  recordErasureRequest,
  recordTombstone,
  reopenTombstones,
  type Tombstone,
  type UnreachedCopy,
} from "../catalog/erasures.js";
import { cancelIntentsUnder, intentsUnder } from "../catalog/intents.js";
import { appendJournal, countEntries, eraseNotes } from "../catalog/journal.js";
import { bypassGuard, lockThread, shareGlobalLock } from "../catalog/locks.js";
import {
  catalogNamesThread,
  dropThreadFromCatalog,
  type RestoredCopy,
  readRestoredCopies,
} from "../catalog/threads.js";
import {
  countDeleted,
  deleteThreadEverywhere,
  lockTableDefinitions,
  refuseUnsafeDeletes,
} from "../checkpoints/delete.js";
import { findLayout, type Layout } from "../checkpoints/layout.js";
import { findLateWrites } from "../checkpoints/lineage.js";
import { readThreadStates } from "../checkpoints/state.js";
import type { Context } from "../core/context.js";
import { noSuchThread } from "../core/read-archive.js";
import type { Sql } from "../db/database.js";
import { eraseFromQueue } from "../queue/erase.js";
import { parseThreadKey, threadDigest, threadPrefix } from "../store/object-names.js";
import {
  checkErasure,
  type ErasureBlocker,
  type ErasureCheck,
  type ErasureOptions,
  MayBeHeldError,
  NoLongerWantedError,
  requireStillWanted,
} from "./erase-checks.js";
import { destroyStoredObjects, writeRequestObject } from "./erase-objects.js";
import { fillFromJournal, NOTHING_DESTROYED, newReceipt, type Receipt } from "./receipts.js";

/** Never throws. The first receipt is the thread's, and any others are its restored copies'. None if it is no longer wanted. */
export async function eraseThread(
  context: Context,
  request: ErasureRequest,
  erasing: ErasureOptions,
): Promise<Receipt[]> {
  const { schema, threadId } = request;
  const digest = threadDigest(erasing.salt, schema, threadId);
  if (erasing.copyOf?.includes(digest)) return [];
  const receipt = { ...newReceipt(context, digest, erasing), schema, threadId, case: request.case };
  const copies: ErasureRequest[] = [];
  if (!(await filling(receipt, () => eraseInto(context, request, erasing, receipt, copies)))) return [];
  const receipts: Receipt[] = [receipt];
  const asCopy = { ...erasing, waiting: true, copyOf: [...(erasing.copyOf ?? []), digest] };
  for (const copy of copies) receipts.push(...(await eraseThread(context, copy, asCopy)));
  return receipts;
}

/** Carries on with an erasure that has passed its point of no return. Never throws. */
export async function finishErasure(context: Context, tombstone: Tombstone, erasing: ErasureOptions): Promise<Receipt> {
  const receipt = newReceipt(context, tombstone.digest, erasing);
  await filling(receipt, () => finishInto(context, [tombstone], receipt));
  return receipt;
}

async function eraseInto(
  context: Context,
  request: ErasureRequest,
  erasing: ErasureOptions,
  receipt: Receipt,
  copies: ErasureRequest[],
): Promise<void> {
  const { db, settings } = context;
  const { schema, threadId } = request;
  const { digest } = receipt;
  const { dryRun, waiting } = erasing;
  if (threadId.includes("\0")) throw noSuchThread(schema, threadId);
  const stop = async ({ error, waitsForRelease: waits }: ErasureBlocker): Promise<void> => {
    if (erasing.lateWrites && !dryRun) await reopenTombstones(db, [digest]);
    else if ((waits || waiting) && !dryRun) await recordWaitingErasure(context, request, digest, erasing);
    if (error instanceof MayBeHeldError) receipt.mayBelongTo = error.cases;
    Object.assign(receipt, { outcome: waits || waiting ? "pending" : "refused", problem: toProblem(error) });
  };
  const found = await db.transaction((tx) => checkErasure(tx, settings, request, erasing), { snapshot: true });
  const earlier = (await readTombstones(db, [digest])).get(digest);
  const exists =
    found.rows + found.tableRows > 0 ||
    (await catalogNamesThread(db, schema, threadId)) ||
    (await newestUncataloguedGeneration(db, digest)) > (earlier?.throughGeneration ?? 0);
  if (!exists && !earlier) throw noSuchThread(schema, threadId);
  if (exists && found.blocker) return stop(found.blocker);
  await refuseIfPaused(db);
  for (const left of await readCopyRequests(db, digest)) {
    copies.push({ ...left, overrideRetention: left.overrideRetention || request.overrideRetention });
  }
  if (exists && dryRun) return void copies.push(...(await previewErasure(context, request, found, receipt)));

  // Before the purge, so that a queue that is out of reach stops the erasure while the thread can still be found.
  const inHand = !dryRun && (await eraseFromQueue(context, request)).busy > 0;
  let digests = [digest];
  if (exists) {
    const purged = await purge(context, request, digest, erasing);
    if (purged.blocker) return stop(purged.blocker);
    copies.push(...purged.copies);
    digests = purged.digests;
  }
  await finishInto(context, [...(await readTombstones(db, digests)).values()], receipt);
  if (inHand) await waitForRunningJobs(context, request);
}

async function waitForRunningJobs(context: Context, request: ErasureRequest): Promise<void> {
  for (let wait = 250; (await eraseFromQueue(context, request)).busy > 0; wait *= 2) {
    if (wait > 4000) {
      throw new UnavailableError("Its content is gone, but a job that a worker has in hand still has its id", {
        hint: "Erase it again, by its id, once that job has ended.",
      });
    }
    await sleep(wait);
  }
}

/** Returns the copies that would go too. */
async function previewErasure(
  { db }: Context,
  request: ErasureRequest,
  found: ErasureCheck,
  receipt: Receipt,
): Promise<ErasureRequest[]> {
  const { copies, unreachedCopies } = await db.transaction((tx) => findRestoredCopies(tx, request, found.archives));
  Object.assign(receipt.destroyed, { rows: found.rows, archives: found.archives.length, tableRows: found.tableRows });
  receipt.remains.copies = unreachedCopies;
  receipt.remains.exportedBundles = await countEntries(db, receipt.digest, "export");
  return copies;
}

async function finishInto(context: Context, tombstones: Tombstone[], receipt: Receipt): Promise<void> {
  try {
    for (const tombstone of receipt.dryRun ? [] : tombstones) {
      const { remaining, error: obstacle } = await destroyStoredObjects(context, tombstone);
      receipt.remains.objectVersions.push(...remaining);
      if (obstacle)
        Object.assign(receipt, {
          outcome: obstacle instanceof RefusedError ? "pending" : "failed",
          problem: toProblem(obstacle),
        });
    }
  } finally {
    // The rows have gone even if the store fails, and the receipt must say so.
    await fillFromJournal(context.db, receipt, tombstones);
    if (receipt.dryRun) receipt.destroyed = { ...NOTHING_DESTROYED };
  }
}

export async function recordWaitingErasure(
  context: Context,
  request: ErasureRequest,
  digest: string,
  erasing: ErasureOptions,
): Promise<void> {
  await context.db.transaction(async (tx) => {
    await requireStillWanted(tx, request, erasing);
    if (!(await recordErasureRequest(tx, request))) return;
    const details = { overrideRetention: request.overrideRetention };
    await appendJournal(tx, context.author, [
      { action: "erase-pending", thread: { digest }, details, note: request.reason },
    ]);
  });
  await writeRequestObject(context, digest, request);
}

/** Returns whether there is anything to give a receipt for. */
async function filling(receipt: Receipt, work: () => Promise<void>): Promise<boolean> {
  try {
    await work();
  } catch (error) {
    if (error instanceof NoLongerWantedError) return false;
    Object.assign(receipt, {
      outcome: error instanceof RefusedError ? "refused" : "failed",
      problem: toProblem(error),
    });
  }
  return true;
}

interface Purge extends ErasureCheck {
  /** Of its tombstones. */
  digests: string[];

  /** Restored copies in this database, whose erasure has been asked for. */
  copies: ErasureRequest[];
}

/**
 * The point of no return, in one transaction: deletes the thread's rows and all that the catalog has of it, and leaves
 * a tombstone. It does none of that if the assessment that it returns has an obstacle.
 */
function purge(context: Context, request: ErasureRequest, digest: string, erasing: ErasureOptions): Promise<Purge> {
  const { db, settings, author } = context;
  const { schema, threadId, overrideRetention } = request;
  return db.transaction(
    async (tx) => {
      await shareGlobalLock(tx);
      await lockThread(tx, schema, threadId);
      await requireStillWanted(tx, request, erasing);
      await refuseIfPaused(tx);
      const found = await checkErasure(tx, settings, request, erasing);
      if (erasing.lateWrites && !(await hasOnlyLateWrites(tx, found.layout, threadId))) throw new NoLongerWantedError();
      if (found.blocker) return { ...found, digests: [], copies: [] };
      const { archives, lastActivity, now, watchUntil } = found;
      const { copies, unreachedCopies } = await findRestoredCopies(tx, request, archives);
      const { rows, tableRows } = await deleteRows(tx, found, threadId, settings.allowTriggers);
      await dropThreadFromCatalog(tx, schema, threadId);
      for (const copy of copies) await recordErasureRequest(tx, copy, erasing.copyOf?.[0] ?? digest);

      // A store that once lost its salt has the thread's older objects under another digest.
      const digests = [...new Set([digest, ...archives.flatMap(({ key }) => parseThreadKey(key)?.digest ?? [])])];
      const earlier = await readTombstones(tx, digests);
      let uploads = 0;
      for (const each of digests) {
        const before = earlier.get(each);
        // One more than there is: a batch that has already read the thread is writing that one.
        const next = Math.max(before?.throughGeneration ?? 0, archives.at(-1)?.generation ?? 0) + 1;
        await recordTombstone(tx, {
          ...{ digest: each, erasedAt: now, lastActivity, watchUntil, finishedAt: null },
          throughGeneration: Math.max(next, await newestUncataloguedGeneration(tx, each)),
          unreachedCopies: [...(before?.unreachedCopies ?? []), ...(each === digest ? unreachedCopies : [])],
        });
        uploads += await cancelIntentsUnder(tx, threadPrefix(each));
        if (!erasing.lateWrites) await eraseNotes(tx, each);
      }
      const counts = Object.fromEntries(Object.entries({ uploads, tableRows }).filter(([, count]) => count > 0));
      const details = {
        ...{ rows, archives: archives.length, ...counts, overrideRetention, requestedBy: request.requestedBy },
        ...{ late: erasing.lateWrites, unrelatedTo: request.unrelatedTo ?? undefined },
      };
      const entry = { action: "erase", thread: { digest }, details, note: redactThreadId(request.reason, threadId) };
      await appendJournal(tx, { ...author, case: request.case ?? undefined }, [entry]);
      return { ...found, digests, copies };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

/** The newest generation that may be in the store without being an archive: never committed, or expired. 0 for none. */
async function newestUncataloguedGeneration(sql: Sql, digest: string): Promise<number> {
  const keys = [...(await intentsUnder(sql, threadPrefix(digest)))];
  return Math.max(0, ...keys.map((key) => parseThreadKey(key)?.generation ?? 0));
}

async function hasOnlyLateWrites(sql: Sql, layout: Layout | null, threadId: string): Promise<boolean> {
  const late = layout && (await findLateWrites(sql, layout, await readErasedThreads(sql, layout.schema, [threadId])));
  return late?.get(threadId) === "late";
}

async function deleteRows(
  sql: Sql,
  { layout, tables }: ErasureCheck,
  threadId: string,
  allowTriggers: string[],
): Promise<{ rows: number; tableRows: number }> {
  if (layout) {
    await lockTableDefinitions(sql, layout);
    await refuseUnsafeDeletes(
      sql,
      layout,
      allowTriggers,
      tables.map(({ name }) => name),
    );
  }
  await bypassGuard(sql);
  const before = tables.length > 0 ? await countDeleted(sql, tables) : 0;
  const gone = await deleteThreadEverywhere(sql, layout, tables, threadId);
  if (!gone) {
    throw new UnavailableError(`Thread ${quoted(threadId)} keeps being written to`, {
      hint: "Erase it again once its run has ended.",
    });
  }
  // A foreign key or a trigger of the application's tables can reach other threads, which may be held.
  if (tables.length > 0 && (await countDeleted(sql, tables)) - before > gone.rows + gone.tableRows) {
    throw new RefusedError(
      `Deleting thread ${quoted(threadId)} from erasure.tables would delete other threads' rows too`,
      {
        hint: "Nothing was erased. Erase those threads first, or change the foreign key or trigger that leads to them.",
      },
    );
  }
  return gone;
}

/** Only a place that still holds the same conversation is erased: its id may have been used again since. */
async function findRestoredCopies(
  sql: Sql,
  request: ErasureRequest,
  archives: ArchiveRecord[],
): Promise<{ copies: ErasureRequest[]; unreachedCopies: UnreachedCopy[] }> {
  const copies: ErasureRequest[] = [];
  const reason = redactThreadId(request.reason, request.threadId);
  const unreachedCopies: UnreachedCopy[] = [];
  for (const copy of await readRestoredCopies(sql, request.schema, request.threadId)) {
    const { server, schema, threadId } = copy;
    const found = server === null ? await classifyRestoreTarget(sql, copy, archives) : "unknown";
    if (found === "copy") copies.push({ ...request, schema, threadId, reason, owner: null, whileForgotten: null });
    if (found === "unknown")
      unreachedCopies.push({
        server,
        schema,
        as: threadId === request.threadId ? null : redactThreadId(threadId, request.threadId),
      });
  }
  return { copies, unreachedCopies };
}

async function classifyRestoreTarget(
  sql: Sql,
  place: RestoredCopy,
  originals: ArchiveRecord[],
): Promise<"nothing" | "copy" | "unknown"> {
  const { schema, threadId } = place;
  const layout = await findLayout(sql, schema);
  const live = layout ? await readThreadStates(sql, layout, [threadId]) : [];
  const parts = [...live, ...(await readArchives(sql, schema, [threadId]))];
  const isCopy = (part: (typeof parts)[number]): boolean =>
    originals.some(
      ({ headCheckpointId, firstActivity }) =>
        (headCheckpointId !== null && headCheckpointId === part.headCheckpointId) ||
        (firstActivity !== null && firstActivity.getTime() === part.firstActivity?.getTime()),
    );
  if (parts.length === 0) return "nothing";
  return parts.every(isCopy) ? "copy" : "unknown";
}

/** For text that outlives an erased thread, such as the reason: people put the id in it. */
export function redactThreadId(text: string, threadId: string): string {
  const id = escapeRegExp(threadId);
  // A short id, such as 7, is also part of many innocent words.
  const pattern = threadId.length < 8 ? `(?<![\\p{L}\\p{N}])${id}(?![\\p{L}\\p{N}])` : id;
  return threadId ? text.replace(new RegExp(pattern, "giu"), "[thread]") : text;
}
