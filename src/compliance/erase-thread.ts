// Erases one thread. erase.ts turns a request into calls of `eraseThread`.

import { createHmac } from "node:crypto";
import { RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { escapeRegExp, quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import {
  type ErasureRequest,
  journalHasTraces,
  readCopyRequests,
  readErasedThreads,
  readTombstones,
  recordErasureRequest,
  recordTombstone,
  reopenTombstones,
  type Tombstone,
  type UnreachedCopy,
} from "../catalog/erasures.js";
import { extractsWithThread } from "../catalog/extracts.js";
import { cancelIntentsUnder, intentsUnder } from "../catalog/intents.js";
import { appendJournal, countEntries, eraseNotes, readForgottenThrough } from "../catalog/journal.js";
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
import { eraseFromJobs } from "../core/erase-from-jobs.js";
import { noSuchThread } from "../core/read-archive.js";
import type { Sql } from "../db/database.js";
import { parseThreadKey, threadDigest, threadPrefix } from "../store/layout.js";
import {
  checkErasure,
  type ErasureBlocker,
  type ErasureCheck,
  type ErasureOptions,
  MayBeHeldError,
  NoLongerWantedError,
  requireStillWanted,
} from "./erase-checks.js";
import { type DestroyOptions, destroyStoredObjects, writeRequestObject } from "./erase-objects.js";
import { fillFromJournal, NOTHING_DESTROYED, newReceipt, type Receipt } from "./receipts.js";

/** One thread's erasure in progress. Its steps fill in `receipt` and `restoredCopies`. */
interface ThreadErasure {
  request: ErasureRequest;
  options: ErasureOptions;
  receipt: Receipt;
  /** Requests to erase the copies that were restored from the thread into this database. */
  restoredCopies: ErasureRequest[];
}

interface Deletion {
  /** The digests that now have a tombstone. */
  digests: string[];
  /** Restored copies in this database, whose erasure is now on record. */
  copies: ErasureRequest[];
}

/**
 * Erases a thread, then its restored copies, and never throws. Returns the thread's receipt and then the copies', or
 * none if the erasure is no longer wanted.
 */
export async function eraseThread(
  context: Context,
  request: ErasureRequest,
  options: ErasureOptions,
): Promise<Receipt[]> {
  const { schema, threadId } = request;
  const digest = threadDigest(options.salt, schema, threadId);
  // A copy may have been restored back over its original, which is already being erased.
  if (options.copyOf?.includes(digest)) return [];
  const receipt = { ...newReceipt(context, digest, options), schema, threadId, case: request.case };
  const erasure: ThreadErasure = { request, options, receipt, restoredCopies: [] };
  try {
    await runErasureSteps(context, erasure);
  } catch (error) {
    if (error instanceof NoLongerWantedError) return [];
    recordError(receipt, error);
  }
  return [receipt, ...(await eraseRestoredCopies(context, erasure))];
}

async function runErasureSteps(context: Context, erasure: ThreadErasure): Promise<void> {
  const { db } = context;
  const { request, options, receipt } = erasure;

  // 1. Find what there is of the thread, and stop if retention, a hold or a pause protects it.
  const { check, exists } = await findThread(context, erasure);
  if (exists && check.blocker) return stopAtBlocker(context, erasure, check.blocker);
  await refuseIfPaused(db);
  await addCopiesLeftByEarlierErasure(db, erasure);
  // A dry run ends here. For a thread that is already erased it goes on, and only fills in the receipt.
  if (exists && options.dryRun) return previewErasure(context, erasure, check);

  // 2. Check again under its lock, delete its rows and catalog records, and leave a tombstone. This cannot be undone.
  const deletion = exists ? await deleteFromDatabase(context, erasure) : { digests: [receipt.digest], copies: [] };
  if ("blocker" in deletion) return stopAtBlocker(context, erasure, deletion.blocker);
  erasure.restoredCopies.push(...deletion.copies);
  if (!exists && !options.dryRun) await db.transaction((tx) => eraseFromJobs(tx, request));

  // 3. Destroy every version of its objects in the store. The tombstone lets a later call finish this step.
  const tombstones = [...(await readTombstones(db, deletion.digests)).values()];
  await destroyObjectsAndFillReceipt(context, tombstones, receipt, { isNew: exists, uploads: options.uploads });
}

/** Repeats step 3 for a thread whose rows are already deleted. Never throws. */
export async function finishErasure(context: Context, tombstone: Tombstone, options: ErasureOptions): Promise<Receipt> {
  const receipt = newReceipt(context, tombstone.digest, options);
  await destroyObjectsAndFillReceipt(context, [tombstone], receipt, { isNew: false, uploads: options.uploads }).catch(
    (error: unknown) => recordError(receipt, error),
  );
  return receipt;
}

/** `exists` is false if an earlier erasure has already deleted the thread from the database. */
async function findThread(
  { db, settings }: Context,
  { request, options, receipt: { digest } }: ThreadErasure,
): Promise<{ check: ErasureCheck; exists: boolean }> {
  const { schema, threadId } = request;
  if (threadId.includes("\0")) throw noSuchThread(schema, threadId);
  const check = await db.transaction((tx) => checkErasure(tx, settings, request, options), { snapshot: true });
  const tombstone = (await readTombstones(db, [digest])).get(digest);
  const exists =
    check.rows + check.tableRows > 0 ||
    (await catalogNamesThread(db, schema, threadId)) ||
    (!tombstone && (options.evenIfGone || (await journalHasTraces(db, digest)))) ||
    (await newestUncataloguedGeneration(db, digest)) > (tombstone?.throughGeneration ?? 0);
  if (!exists && !tombstone) throw noSuchThread(schema, threadId);
  return { check, exists };
}

/** Puts the blocker on the receipt. If only a hold blocks it, or it was already pending, the request is kept. */
async function stopAtBlocker(
  context: Context,
  { request, options, receipt }: ThreadErasure,
  { error, waitsForRelease }: ErasureBlocker,
): Promise<void> {
  const waits = waitsForRelease || options.alreadyRecorded;
  if (options.lateWrites && !options.dryRun) await reopenTombstones(context.db, [receipt.digest]);
  else if (waits && !options.dryRun) await recordWaitingErasure(context, request, receipt.digest, options);
  if (error instanceof MayBeHeldError) receipt.mayBelongTo = error.cases;
  Object.assign(receipt, { outcome: waits ? "pending" : "refused", problem: toProblem(error) });
}

/** Puts the request in the catalog and the store, so that `erasePending` carries it out later. Safe to repeat. */
export async function recordWaitingErasure(
  context: Context,
  request: ErasureRequest,
  digest: string,
  options: ErasureOptions,
): Promise<void> {
  await context.db.transaction(async (tx) => {
    await requireStillWanted(tx, request, options);
    if (!(await recordErasureRequest(tx, request))) return;
    const details = { overrideRetention: request.overrideRetention };
    await appendJournal(tx, context.author, [
      { action: "erase-pending", thread: { digest }, details, note: request.reason },
    ]);
  });
  await writeRequestObject(context, digest, request);
}

/** Adds the restored copies that an earlier erasure of the thread had to leave. */
async function addCopiesLeftByEarlierErasure(
  sql: Sql,
  { request, receipt, restoredCopies }: ThreadErasure,
): Promise<void> {
  for (const copy of await readCopyRequests(sql, receipt.digest)) {
    restoredCopies.push({ ...copy, overrideRetention: copy.overrideRetention || request.overrideRetention });
  }
}

/** For a dry run: fills in what steps 2 and 3 would destroy, and what they would leave. */
async function previewErasure(
  { db }: Context,
  { request, receipt, restoredCopies }: ThreadErasure,
  check: ErasureCheck,
): Promise<void> {
  const { copies, unreachedCopies } = await db.transaction((tx) => findRestoredCopies(tx, request, check.archives));
  Object.assign(receipt.destroyed, { rows: check.rows, archives: check.archives.length, tableRows: check.tableRows });
  receipt.remains.copies = unreachedCopies;
  receipt.remains.exportedBundles = await countEntries(db, receipt.digest, "export");
  receipt.remains.extracts = await extractsWithThread(db, receipt.digest);
  restoredCopies.push(...copies);
}

/** Step 2, in one transaction. It changes nothing if it returns a blocker. */
function deleteFromDatabase(
  context: Context,
  { request, options, receipt: { digest } }: ThreadErasure,
): Promise<Deletion | { blocker: ErasureBlocker }> {
  const { db, settings, author } = context;
  const { schema, threadId, overrideRetention } = request;
  return db.transaction(
    async (tx) => {
      await shareGlobalLock(tx);
      await lockThread(tx, schema, threadId);
      await requireStillWanted(tx, request, options);
      await refuseIfPaused(tx);
      const check = await checkErasure(tx, settings, request, options);
      if (options.lateWrites && !(await hasOnlyLateWrites(tx, check.layout, threadId))) throw new NoLongerWantedError();
      if (check.blocker) return { blocker: check.blocker };
      const { archives, lastActivity, now, watchUntil } = check;
      const { copies, unreachedCopies } = await findRestoredCopies(tx, request, archives);
      const { rows, tableRows } = await deleteRows(tx, check, threadId, settings.allowTriggers);
      await dropThreadFromCatalog(tx, schema, threadId);
      for (const copy of copies) await recordErasureRequest(tx, copy, options.copyOf?.[0] ?? digest);

      const facts = { lastActivity, watchUntil, erasedAt: now, unreachedCopies };
      const { digests, uploads } = await recordTombstones(tx, digest, archives, facts);
      if (!options.lateWrites) for (const each of digests) await eraseNotes(tx, each);
      await eraseFromJobs(tx, request);
      const counts = Object.fromEntries(Object.entries({ uploads, tableRows }).filter(([, count]) => count > 0));
      const details = {
        rows,
        archives: archives.length,
        ...counts,
        overrideRetention,
        requestedBy: request.requestedBy,
        late: options.lateWrites,
        unrelatedTo: request.unrelatedTo ?? undefined,
      };
      const note = redactThreadId(request.reason, threadId);
      const entry = { action: "erase", thread: { digest }, details, note, noteSalt: noteSaltOf(note, options) };
      await appendJournal(tx, { ...author, case: request.case ?? undefined }, [entry]);
      return { digests, copies };
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
}

/** Each text has its own salt, so that a note which stays confirms no guess at one that has been erased. */
function noteSaltOf(note: string, { noteSecret }: ErasureOptions): string | undefined {
  return noteSecret && createHmac("sha256", noteSecret).update(note).digest("hex").slice(0, 32);
}

/** Returns the digests that got a tombstone, and how many unfinished uploads under them were cancelled. */
async function recordTombstones(
  tx: Sql,
  digest: string,
  archives: ErasureCheck["archives"],
  { unreachedCopies, ...times }: Pick<Tombstone, "erasedAt" | "lastActivity" | "watchUntil" | "unreachedCopies">,
): Promise<{ digests: string[]; uploads: number }> {
  // If the store's salt was ever replaced, the thread's older archives are under another digest.
  const digests = [...new Set([digest, ...archives.flatMap(({ key }) => parseThreadKey(key)?.digest ?? [])])];
  const earlierTombstones = await readTombstones(tx, digests);
  const forgottenThrough = await readForgottenThrough(tx, digests);
  let uploads = 0;
  for (const objectDigest of digests) {
    const earlier = earlierTombstones.get(objectDigest);
    // The tombstone covers the next generation too: a batch that has already read the thread may be uploading it.
    const next =
      Math.max(earlier?.throughGeneration ?? 0, forgottenThrough(objectDigest), archives.at(-1)?.generation ?? 0) + 1;
    await recordTombstone(tx, {
      ...times,
      digest: objectDigest,
      finishedAt: null,
      throughGeneration: Math.max(next, await newestUncataloguedGeneration(tx, objectDigest)),
      unreachedCopies: [...(earlier?.unreachedCopies ?? []), ...(objectDigest === digest ? unreachedCopies : [])],
    });
    uploads += await cancelIntentsUnder(tx, threadPrefix(objectDigest));
  }
  return { digests, uploads };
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
  const deletedBefore = tables.length > 0 ? await countDeleted(sql, tables) : 0;
  const deleted = await deleteThreadEverywhere(sql, layout, tables, threadId);
  if (!deleted) {
    throw new UnavailableError(`Thread ${quoted(threadId)} keeps being written to`, {
      hint: "Erase it again once its run has ended.",
    });
  }
  // A foreign key or a trigger of the application's tables can reach other threads, which may be held.
  if (tables.length > 0 && (await countDeleted(sql, tables)) - deletedBefore > deleted.rows + deleted.tableRows) {
    throw new RefusedError(
      `Deleting thread ${quoted(threadId)} from erasure.tables would delete other threads' rows too`,
      {
        hint: "Nothing was erased. Erase those threads first, or change the foreign key or trigger that leads to them.",
      },
    );
  }
  return deleted;
}

async function destroyObjectsAndFillReceipt(
  context: Context,
  tombstones: Tombstone[],
  receipt: Receipt,
  options: DestroyOptions,
): Promise<void> {
  try {
    for (const tombstone of receipt.dryRun ? [] : tombstones) {
      const { remaining, error } = await destroyStoredObjects(context, tombstone, options);
      receipt.remains.objectVersions.push(...remaining);
      if (!error) continue;
      Object.assign(receipt, {
        outcome: error instanceof RefusedError ? "pending" : "failed",
        problem: toProblem(error),
      });
    }
  } finally {
    // The rows have gone even if the store fails, and the receipt must say so.
    await fillFromJournal(context.db, receipt, tombstones);
    if (receipt.dryRun) receipt.destroyed = { ...NOTHING_DESTROYED };
  }
}

async function eraseRestoredCopies(
  context: Context,
  { options, receipt, restoredCopies }: ThreadErasure,
): Promise<Receipt[]> {
  const copyOptions = { ...options, alreadyRecorded: true, copyOf: [...(options.copyOf ?? []), receipt.digest] };
  const receipts: Receipt[] = [];
  for (const copy of restoredCopies) receipts.push(...(await eraseThread(context, copy, copyOptions)));
  return receipts;
}

/**
 * Divides the thread's restored copies into those to erase and those to report as unreached. Only a copy that still
 * has the same conversation is erased, since its id may have been used again.
 */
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
    const content = server === null ? await classifyRestoreTarget(sql, copy, archives) : "unknown";
    if (content === "copy") copies.push({ ...request, schema, threadId, reason, owner: null, whileForgotten: null });
    if (content === "unknown")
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
  target: RestoredCopy,
  originals: ArchiveRecord[],
): Promise<"nothing" | "copy" | "unknown"> {
  const { schema, threadId } = target;
  const layout = await findLayout(sql, schema);
  const live = layout ? await readThreadStates(sql, layout, [threadId]) : [];
  const parts = [...(await readArchives(sql, schema, [threadId])), ...live];
  // What a trim left of a copy ends where the copy's own archive does. The original that ended there may be superseded.
  const isCopy = (part: (typeof parts)[number], index: number): boolean =>
    [...originals, ...parts.slice(0, index)].some(
      ({ headCheckpointId, firstActivity }) =>
        (headCheckpointId !== null && headCheckpointId === part.headCheckpointId) ||
        (firstActivity !== null && firstActivity.getTime() === part.firstActivity?.getTime()),
    );
  if (parts.length === 0) return "nothing";
  return parts.every(isCopy) ? "copy" : "unknown";
}

function recordError(receipt: Receipt, error: unknown): void {
  Object.assign(receipt, { outcome: error instanceof RefusedError ? "refused" : "failed", problem: toProblem(error) });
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

/** Removes the id from text that outlives the erased thread, such as the reason, where people often put it. */
export function redactThreadId(text: string, threadId: string, placeholder = "[thread]"): string {
  const id = escapeRegExp(threadId);
  // A short id, such as 7, is also part of many unrelated words.
  const pattern = threadId.length < 8 ? `(?<![\\p{L}\\p{N}])${id}(?![\\p{L}\\p{N}])` : id;
  return threadId ? text.replace(new RegExp(pattern, "giu"), placeholder) : text;
}
