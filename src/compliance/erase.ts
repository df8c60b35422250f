// Carries out a request to erase: chooses its threads, erases each with erase-thread.ts, and keeps its receipt.

import { createHash, randomBytes } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { hasErasureRequest, readTombstones } from "../catalog/erasures.js";
import { deleteUnfinishedSearches } from "../catalog/jobs.js";
import type { ThreadName } from "../catalog/journal.js";
import { digestsWithErasedNotes } from "../catalog/journal-copies.js";
import { catalogNamesThread, readRestoredCopies } from "../catalog/threads.js";
import { countThreadRowsIn } from "../checkpoints/application-tables.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { describeThreads } from "../core/describe-threads.js";
import { listThreadUploads } from "../core/destroy-archives.js";
import { idsBySchema, openSource, threadNameKey } from "../core/find-threads.js";
import { removeAbandonedUploads } from "../core/finish-uploads.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal, requireReason } from "../core/journal.js";
import { requireStoreIdentity } from "../core/ownership.js";
import {
  checkSelection,
  isNarrowed,
  openSelection,
  openSources,
  requireSelection,
  resolveThreads,
  type Selection,
  schemaEntries,
  selectThreads,
  type UnlabelledCount,
} from "../core/select.js";
import { databaseTime, storableIds } from "../db/database.js";
import { isOwnedBy } from "../policy/labels.js";
import {
  MAX_IDS_IN_ONE_RECORD,
  MAX_THREADS_IN_ONE_RECORD,
  requireFewIds,
  requireFewThreads,
} from "../settings/id-limits.js";
import { threadDigest } from "../store/layout.js";
import type { ErasureOptions } from "./erase-checks.js";
import { eraseLateWrites, findLateWrittenThreads } from "./erase-late-writes.js";
import {
  countOrDeleteItems,
  coversNothing,
  eraseLongTermItems,
  type LongTermStorePlan,
  planLongTermErasure,
} from "./erase-long-term-store.js";
import { findLeftoverThreads, openErasureTables, tablesNotErased } from "./erase-tables.js";
import { eraseThread, finishErasure } from "./erase-thread.js";
import { findThreadsInUploads } from "./erase-uploads.js";
import {
  buildRequestReceipt,
  dropErasureRecord,
  type ErasureReceipt,
  type ErasureRequestRecord,
  findErasureRecords,
  isUnfinished,
  type Receipt,
  readCurrentReceipt,
  saveErasureRecord,
  withRequestFields,
} from "./receipts.js";

export interface EraseRequest extends Selection {
  reason: string;
  /** Erases inside the retention period. Nothing overrides a hold or a lock. */
  overrideRetention?: boolean | undefined;
  dryRun?: boolean | undefined;
  /** Cases with a filter hold that the unlabelled threads among these are no part of. */
  unrelatedTo?: string[] | undefined;
  /** From a dry run. The request is refused if it would now take anything else. */
  preview?: string | undefined;
}

interface ErasurePlan {
  /** Lists `threads`, and also the threads of the earlier attempt that this one resumes. */
  record: ErasureRequestRecord;
  /** The threads that the selection chooses now. */
  threads: ThreadName[];
  /** The labels that were asked for, which a thread's owner must still have when it is erased. */
  owner: Selection["where"];
  longTermPlan: LongTermStorePlan;
  isRetry: boolean;
}

const THREADS_PER_JOURNAL_COPY = 50;
const THREADS_PER_DESCRIPTION = 500;
/** Each thread is recorded with this problem at first, so that a crash leaves a true receipt. */
const INTERRUPTED = toProblem(new UnavailableError("Its erasure was interrupted", { hint: "Ask for it again." }));

/**
 * Destroys threads everywhere that coldthread can reach. By label, it takes the threads that the person owns, and their
 * part of the long-term store. Yields each thread's receipt once the store has a record of it, and returns the
 * request's.
 */
export async function* erase(
  context: Context,
  request: EraseRequest,
  signal?: AbortSignal,
): AsyncGenerator<Receipt, ErasureReceipt> {
  const { reason, dryRun = false } = request;
  requireReason({ reason });
  requireSelection(request);
  requireFewIds(request.threadIds?.length, { what: "An erasure", limit: MAX_IDS_IN_ONE_RECORD });
  const selection = checkSelection(request);
  const options = await prepareErasure(context, dryRun);

  // 1. Choose the threads and the long-term store's items, and check them against the caller's preview.
  const plan = await planErasure(context, selection, options.salt);
  const { record, longTermPlan, isRetry } = plan;
  if (request.preview !== undefined && request.preview !== record.preview) {
    throw new RefusedError("The request would now take more than its preview showed, or something else", {
      hint: "Nothing was erased. Preview it again.",
    });
  }

  // 2. Record the request. After a crash, labels would no longer lead to the threads that are half erased.
  if (!dryRun) {
    await saveErasureRecord(context, record, { publish: false });
    await deleteUnfinishedSearches(context.db);
  }

  // 3. Erase each thread, and give out its receipt.
  const receipts = yield* erasePlannedThreads(context, request, plan, options, signal);
  if (signal?.aborted)
    return dryRun ? buildRequestReceipt(record, receipts, true) : readCurrentReceipt(context, record);

  // An archive that has expired has no labels any more, so one that still waits for its clean-up may be the person's.
  if (!dryRun && selection.where) await removeAbandonedUploads(context);

  // 4. Erase the person's items in the long-term store, and store the whole request's receipt.
  return finishRequest(context, record, receipts, { plan: longTermPlan, dryRun, isRetry });
}

/** Runs `erase` to its end. */
export async function eraseAll(context: Context, request: EraseRequest): Promise<ErasureReceipt> {
  const receipts = erase(context, request);
  for (;;) {
    const step = await receipts.next();
    if (step.done) return step.value;
  }
}

/** Checks that this database may change the store, unless it is a dry run, and reads what all threads need. */
export async function prepareErasure(context: Context, dryRun: boolean): Promise<ErasureOptions> {
  await (dryRun ? requireCatalog(context) : claimStore(context));
  const { salt } = await requireStoreIdentity(context);
  return { salt, dryRun, uploads: dryRun ? undefined : await listThreadUploads(context), noteSecret: randomBytes(16) };
}

/**
 * Chooses what a request erases. It resumes the last request with the same selection if that is unfinished, or if
 * nothing is new since.
 */
export async function planErasure(context: Context, requested: Selection, salt: string): Promise<ErasurePlan> {
  const { db, author, settings } = context;
  // The process that finishes the request may have other settings, so the record keeps the schemas and namespaces.
  const selection = { ...requested, schemas: schemaEntries(context, requested) };
  const namespaces = settings.erasure.store;
  const { records, nextId } = await findErasureRecords(db, salt, selection);
  const { threads, participated, unlabelled } = await chooseOwnedThreads(context, selection, records.length > 0);
  requireFewThreads(threads.length, "An erasure", MAX_THREADS_IN_ONE_RECORD);
  const longTermPlan = await planLongTermErasure(context, selection, namespaces);
  const items = await db.transaction((tx) => countOrDeleteItems(tx, longTermPlan), { snapshot: true });

  const last = records.findLast((record) => isDeepStrictEqual(asJson(record.selection), asJson(selection)));
  const nothingIsNew = last?.outcome === "erased" && items.items === 0 && !(await hasAnythingToErase(context, threads));
  const earlier = last && (nothingIsNew || isUnfinished(last)) ? last : undefined;
  const recorded = new Set(earlier?.threads.map(threadNameKey));
  const added = threads
    .filter((thread) => !recorded.has(threadNameKey(thread)))
    .map((thread) => ({ ...thread, outcome: "failed" as const, problem: INTERRUPTED, copy: false }));
  // A retry of a confirmed request repeats its preview code, though the threads have gone since.
  const preview =
    earlier && added.length === 0 ? earlier.preview : await previewCode(context, threads, [longTermPlan, items]);
  const tables: ErasureRequestRecord["tables"] = [];
  for (const source of await openSources(context, selection))
    tables.push([source.schema, await tablesNotErased(context, source)]);
  const record: ErasureRequestRecord = {
    ...{ id: nextId, at: await databaseTime(db), actor: author.actor, case: author.case ?? null, selection },
    longTermStore: {
      outcome: coversNothing(longTermPlan) ? "left" : "failed",
      items: 0,
      vectors: 0,
      notes: longTermPlan.notes,
    },
    ...earlier,
    // What the request leaves may have changed since it was first made.
    ...{ participated, unlabelled, tables, namespaces, erasesStore: !coversNothing(longTermPlan) },
    ...{ preview, outcome: "failed", threads: [...(earlier?.threads ?? []), ...added] },
  };
  return { record, threads, owner: selection.where, longTermPlan, isRetry: earlier !== undefined };
}

/**
 * The threads that were named or, by label, those that the person owns. Those that they only took part in are listed.
 */
async function chooseOwnedThreads(
  context: Context,
  selection: Selection,
  erasedBefore: boolean,
): Promise<UnlabelledCount & { threads: ThreadName[]; participated: ThreadName[] }> {
  const { where } = selection;
  const name = ({ schema, threadId }: ThreadName): ThreadName => ({ schema, threadId });
  if (!where) {
    const { threads, unknown } = await resolveThreads(context, selection);
    const order = new Map(selection.threadIds?.map((id, at) => [id, at]));
    const all = [...threads, ...unknown]
      .map(name)
      .sort((a, b) => (order.get(a.threadId) ?? 0) - (order.get(b.threadId) ?? 0));
    return { threads: all, participated: [], unlabelled: 0 };
  }
  // An earlier erasure may have taken the last thread that had the label's key, so an unknown key is then no mistake.
  const parts = await openSelection(context, selection, { anyKey: erasedBefore });
  const { threads, unlabelled } = await selectThreads(context, parts);
  const owned = threads.filter((thread) => isOwnedBy(thread, where)).map(name);
  const selected = new Set(threads.map(threadNameKey));
  const participated = threads.filter((thread) => !isOwnedBy(thread, where)).map(name);
  const chosen = { threads: owned, participated, unlabelled };
  if (isNarrowed(selection)) return chosen;
  const addLeftovers = (leftovers: UnlabelledCount & { threads: ThreadName[] }): void => {
    for (const thread of leftovers.threads) {
      if (!selected.has(threadNameKey(thread))) owned.push(thread);
      selected.add(threadNameKey(thread));
    }
    chosen.unlabelled += leftovers.unlabelled;
  };
  const sources = parts.map(({ source }) => source);
  for (const [at, source] of sources.entries())
    addLeftovers(await findLeftoverThreads(context, source, where, at === 0));
  addLeftovers(await findThreadsInUploads(context, sources, where, (thread) => selected.has(threadNameKey(thread))));
  return chosen;
}

async function hasAnythingToErase({ db, settings }: Context, threads: ThreadName[]): Promise<boolean> {
  for (const [schema, ids] of idsBySchema(threads)) {
    const [layout, threadIds] = [await findLayout(db, schema), storableIds(ids)];
    const found = await db.transaction(async (tx) => {
      if (layout && (await threadsWithRows(tx, layout, threadIds)).size > 0) return true;
      const tables = await openErasureTables(tx, settings, { schema, layout });
      for (const id of threadIds)
        if ((await catalogNamesThread(tx, schema, id)) || (await countThreadRowsIn(tx, tables, id)) > 0) return true;
      return false;
    });
    if (found) return true;
  }
  return false;
}

/**
 * A hash of what was chosen. A new thread, turn, restored copy or store item changes it; a sweep or restore does not.
 */
async function previewCode(context: Context, threads: ThreadName[], storeItems: unknown): Promise<string> {
  const lines = threads.map(threadNameKey);
  for (const [schema, threadIds] of idsBySchema(threads)) {
    const source = await openSource(context, schema);
    for (const page of chunksOf(storableIds(threadIds), THREADS_PER_DESCRIPTION)) {
      for (const { summary } of await describeThreads(context, source, page)) {
        const copies = await readRestoredCopies(context.db, schema, summary.threadId);
        lines.push(...[summary.lastActivity, ...copies].map((part) => JSON.stringify([threadNameKey(summary), part])));
      }
    }
  }
  return createHash("sha256")
    .update(JSON.stringify([lines.sort(), storeItems]))
    .digest("hex")
    .slice(0, 16);
}

function asJson(selection: Selection): unknown {
  return JSON.parse(JSON.stringify(selection));
}

/** Yields each thread's first receipt, and returns each thread's last: a restored copy may come up twice. */
async function* erasePlannedThreads(
  context: Context,
  { reason, overrideRetention = false, unrelatedTo }: EraseRequest,
  { record, threads, owner }: ErasurePlan,
  options: ErasureOptions,
  signal: AbortSignal | undefined,
): AsyncGenerator<Receipt, Receipt[]> {
  const { db, author } = context;
  const requestFields = {
    reason,
    overrideRetention,
    unrelatedTo,
    owner,
    requestedBy: author.actor,
    case: author.case ?? null,
    requestedAt: await databaseTime(db),
  };
  const chosen = new Set(threads.map(threadNameKey));
  const eraseOrResume = (thread: ErasureRequestRecord["threads"][number]): Promise<Receipt[]> => {
    const eraseById = (given: ErasureOptions): Promise<Receipt[]> =>
      eraseThread(context, { ...requestFields, schema: thread.schema, threadId: thread.threadId }, given);
    if (chosen.has(threadNameKey(thread)) && !thread.copy)
      return eraseById({ ...options, evenIfGone: owner !== undefined });
    return resumeThreadErasure(context, record, thread, options, eraseById);
  };
  const receipts = new Map<string, Receipt>();
  for await (const threadReceipt of eraseInPages(context, options, record.threads, eraseOrResume, signal)) {
    const receipt = withRequestFields(threadReceipt, record);
    if (!receipts.has(receipt.digest)) yield receipt;
    receipts.set(receipt.digest, receipt);
  }
  return [...receipts.values()];
}

/**
 * For a thread of an earlier attempt that is not chosen now. Its id may be someone else's by now, so only its late
 * writes and stored objects are destroyed.
 */
async function resumeThreadErasure(
  context: Context,
  record: ErasureRequestRecord,
  thread: ErasureRequestRecord["threads"][number],
  options: ErasureOptions,
  eraseById: (options: ErasureOptions) => Promise<Receipt[]>,
): Promise<Receipt[]> {
  const { schema, threadId, copy } = thread;
  const [late] = await findLateWrittenThreads(context, [schema], [threadId]);
  if (late) return eraseLateWrites(context, late, options);
  const digest = threadDigest(options.salt, schema, threadId);
  const tombstone = (await readTombstones(context.db, [digest])).get(digest);
  if (tombstone && !(await hasErasureRequest(context.db, thread)))
    return [{ ...(await finishErasure(context, tombstone, options)), schema, threadId, copy }];
  const { threads: recorded } = await readCurrentReceipt(context, { ...record, threads: [thread] });
  const wasLeft = recorded[0]?.outcome === "failed" || recorded[0]?.outcome === "refused";
  if (!wasLeft || (await hasAnythingToErase(context, [thread]))) return recorded;
  // It has expired or been deleted since, so no label leads to it. Its receipt still needs a tombstone and an entry.
  return eraseById({ ...options, evenIfGone: true });
}

/**
 * Erases the person's items in the long-term store, and stores the receipt. The items come after the threads, since a
 * run in flight may have added to them.
 */
export async function finishRequest(
  context: Context,
  record: ErasureRequestRecord,
  threads: Receipt[],
  { plan, dryRun, isRetry }: { plan: LongTermStorePlan | null; dryRun: boolean; isRetry: boolean },
): Promise<ErasureReceipt> {
  const earlierAttempts = dryRun ? { items: 0, vectors: 0 } : record.longTermStore;
  const began = await databaseTime(context.db);
  const thisAttempt = plan
    ? await eraseLongTermItems(context, record.selection, threads, { plan, dryRun, isRetry })
    : { ...record.longTermStore, items: 0, vectors: 0 };
  const longTermStore = {
    ...thisAttempt,
    items: earlierAttempts.items + thisAttempt.items,
    vectors: earlierAttempts.vectors + thisAttempt.vectors,
  };
  const receipt = buildRequestReceipt({ ...record, longTermStore }, threads, dryRun);
  if (dryRun) return receipt;
  const didNothing =
    threads.every(({ outcome, problem }) => outcome === "refused" || problem?.code === "not-found") &&
    longTermStore.outcome !== "pending" &&
    longTermStore.outcome !== "failed" &&
    longTermStore.items === 0;
  if (didNothing && !isRetry) {
    await dropErasureRecord(context.db, record);
    return { ...receipt, id: null };
  }
  // An id that names no thread must not keep the request pending, since no retry could erase it.
  const recordedOutcome = buildRequestReceipt(
    { ...record, longTermStore },
    threads.filter(({ problem }) => problem?.code !== "not-found"),
    false,
  ).outcome;
  const settledAt = recordedOutcome === "erased" ? await databaseTime(context.db) : undefined;
  const itemsErasedAt = plan && thisAttempt.outcome === "erased" ? began : record.itemsErasedAt;
  await saveErasureRecord(
    context,
    {
      ...record,
      longTermStore,
      outcome: recordedOutcome,
      itemsErasedAt,
      settledAt,
      threads: toRecordedThreads(threads),
    },
    { publish: recordedOutcome !== "failed" },
  );
  if (thisAttempt.items + thisAttempt.vectors > 0) await publishJournal(context);
  return receipt;
}

export function toRecordedThreads(receipts: Receipt[]): ErasureRequestRecord["threads"] {
  return receipts.flatMap(({ schema, threadId, outcome, problem, copy }) =>
    schema === null || threadId === null ? [] : { schema, threadId, outcome, problem, copy },
  );
}

/**
 * Runs `eraseItem` on a page of items at a time, and copies the journal to the store before it yields their receipts.
 */
export async function* eraseInPages<T>(
  context: Context,
  { dryRun }: ErasureOptions,
  items: T[],
  eraseItem: (item: T) => Promise<Receipt | Receipt[]>,
  signal: AbortSignal | undefined,
): AsyncGenerator<Receipt> {
  for (const page of chunksOf(items, THREADS_PER_JOURNAL_COPY)) {
    if (signal?.aborted) return;
    const receipts = await pLimit(context.settings.limits.concurrency).map(page, eraseItem);
    try {
      if (!dryRun) await publishJournal(context);
    } finally {
      // The caller needs the receipts to know what was destroyed, so they come before any error.
      yield* dryRun ? receipts.flat() : await failIfNotesRemain(context, receipts.flat());
    }
  }
}

/** A journal note may name the person, so a thread is not erased until the store's copies of its notes are gone. */
async function failIfNotesRemain({ db, log }: Context, receipts: Receipt[]): Promise<Receipt[]> {
  const digests = receipts.map(({ digest }) => digest);
  const withNotes = await digestsWithErasedNotes(db, digests).catch((error: unknown) => {
    log.warn({ error: toProblem(error).message }, "Could not check that the store's journal notes were erased");
    return new Set(digests);
  });
  const problem = toProblem(
    new UnavailableError("Its content is gone, but the store may still have the reasons in its journal entries", {
      hint: "Erase it again; the next sweep also removes them.",
    }),
  );
  return receipts.map((receipt) =>
    !receipt.problem && withNotes.has(receipt.digest) ? { ...receipt, outcome: "failed", problem } : receipt,
  );
}
