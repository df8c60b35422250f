import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { hasErasureRequest, readTombstones } from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { digestsWithErasedNotes } from "../catalog/journal-chain.js";
import { catalogNamesThread, readRestoredCopies } from "../catalog/threads.js";
import { countThreadRowsIn } from "../checkpoints/application-tables.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { describeThreads } from "../core/describe-threads.js";
import { idsBySchema, openSource, threadNameKey } from "../core/find-threads.js";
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
import { threadDigest } from "../store/object-names.js";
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
import {
  buildRequestReceipt,
  dropErasureRecord,
  type ErasureReceipt,
  type ErasureRecord,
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

const THREADS_PER_JOURNAL_COPY = 50;

/**
 * Destroys threads everywhere that coldthread can reach; by label, those that the person owns, and their part of the
 * long-term store. Each thread's receipt comes once the store has a record of it, and the whole request's is the result.
 */
export async function* erase(
  context: Context,
  request: EraseRequest,
  signal?: AbortSignal,
): AsyncGenerator<Receipt, ErasureReceipt> {
  const { db, author } = context;
  const { reason, overrideRetention = false, dryRun = false, unrelatedTo } = request;
  requireReason({ reason });
  requireSelection(request);
  const selection = checkSelection(request);
  const erasing = await prepareErasure(context, dryRun);
  const { record, threads, longTermPlan: plan, isRetry } = await planErasure(context, selection, erasing.salt);
  if (request.preview !== undefined && request.preview !== record.preview) {
    throw new RefusedError("The request would now take more than its preview showed, or something else", {
      hint: "Nothing was erased. Preview it again.",
    });
  }
  // On record first: after a crash the labels no longer lead to the threads that are half gone.
  if (!dryRun) await saveErasureRecord(context, record, { publish: false });

  const grounds = {
    reason,
    overrideRetention,
    unrelatedTo,
    owner: selection.where,
    requestedBy: author.actor,
    case: author.case ?? null,
    requestedAt: await databaseTime(db),
  };
  const chosen = new Set(threads.map(threadNameKey));
  const one = (thread: ErasureRecord["threads"][number]): Promise<Receipt[]> =>
    chosen.has(threadNameKey(thread)) && !thread.copy
      ? eraseThread(context, { ...grounds, schema: thread.schema, threadId: thread.threadId }, erasing)
      : resumeThreadErasure(context, record, thread, erasing);
  const receipts = new Map<string, Receipt>();
  for await (const each of eraseInPages(context, erasing, record.threads, one, signal)) {
    const receipt = withRequestFields(each, record);
    if (!receipts.has(receipt.digest)) yield receipt;
    receipts.set(receipt.digest, receipt);
  }
  if (signal?.aborted)
    return dryRun ? buildRequestReceipt(record, [...receipts.values()], true) : readCurrentReceipt(context, record);
  return conclude(context, record, [...receipts.values()], { plan, dryRun, isRetry });
}

/** Runs `erase` to its end. */
export async function eraseAll(context: Context, request: EraseRequest): Promise<ErasureReceipt> {
  const erasing = erase(context, request);
  for (;;) {
    const step = await erasing.next();
    if (step.done) return step.value;
  }
}

/** For a thread of an earlier try that is not chosen now. Its id may be someone else's by now, so only its remains go. */
async function resumeThreadErasure(
  context: Context,
  record: ErasureRecord,
  thread: ErasureRecord["threads"][number],
  erasing: ErasureOptions,
): Promise<Receipt[]> {
  const { schema, threadId, copy } = thread;
  const [late] = await findLateWrittenThreads(context, [schema], [threadId]);
  if (late) return eraseLateWrites(context, late, erasing);
  const digest = threadDigest(erasing.salt, schema, threadId);
  const tombstone = (await readTombstones(context.db, [digest])).get(digest);
  if (!tombstone || (await hasErasureRequest(context.db, thread))) {
    return (await readCurrentReceipt(context, { ...record, threads: [thread] })).threads;
  }
  return [{ ...(await finishErasure(context, tombstone, erasing)), schema, threadId, copy }];
}

/** Takes the person's part of the long-term store, last, since a run in flight may have added to it; and stores the receipt. */
export async function conclude(
  context: Context,
  record: ErasureRecord,
  threads: Receipt[],
  { plan, dryRun, isRetry }: { plan: LongTermStorePlan | null; dryRun: boolean; isRetry: boolean },
): Promise<ErasureReceipt> {
  const before = dryRun ? { items: 0, vectors: 0 } : record.longTermStore;
  const now = plan
    ? await eraseLongTermItems(context, record.selection, threads, { plan, dryRun, isRetry })
    : { ...record.longTermStore, items: 0, vectors: 0 };
  const longTermStore = { ...now, items: before.items + now.items, vectors: before.vectors + now.vectors };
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
  // An id that names nothing will not come up again.
  const open = buildRequestReceipt(
    { ...record, longTermStore },
    threads.filter(({ problem }) => problem?.code !== "not-found"),
    false,
  ).outcome;
  const settledAt = open === "erased" ? await databaseTime(context.db) : undefined;
  await saveErasureRecord(
    context,
    { ...record, longTermStore, outcome: open, settledAt, threads: toRecordedThreads(threads) },
    { publish: open !== "failed" },
  );
  if (now.items + now.vectors > 0) await publishJournal(context);
  return receipt;
}

export function toRecordedThreads(receipts: Receipt[]): ErasureRecord["threads"] {
  return receipts.flatMap(({ schema, threadId, outcome, problem, copy }) =>
    schema === null || threadId === null ? [] : { schema, threadId, outcome, problem, copy },
  );
}

export async function prepareErasure(context: Context, dryRun: boolean): Promise<ErasureOptions> {
  await (dryRun ? requireCatalog(context) : claimStore(context));
  return { salt: (await requireStoreIdentity(context)).salt, dryRun };
}

export async function* eraseInPages<T>(
  context: Context,
  { dryRun }: ErasureOptions,
  items: T[],
  work: (item: T) => Promise<Receipt | Receipt[]>,
  signal: AbortSignal | undefined,
): AsyncGenerator<Receipt> {
  for (const page of chunksOf(items, THREADS_PER_JOURNAL_COPY)) {
    if (signal?.aborted) return;
    const receipts = await pLimit(context.settings.limits.concurrency).map(page, work);
    // Without its receipts the caller would not know what has gone, so they come even if this fails.
    const published = dryRun ? Promise.resolve() : publishJournal(context);
    await published.catch(() => {});
    yield* dryRun ? receipts.flat() : await failIfNotesRemain(context, receipts.flat());
    await published;
  }
}

/** A reason may name the person. If the catalog cannot say that the store's copies have gone, they count as left. */
async function failIfNotesRemain({ db }: Context, receipts: Receipt[]): Promise<Receipt[]> {
  const digests = receipts.map(({ digest }) => digest);
  const left = await digestsWithErasedNotes(db, digests).catch(() => new Set(digests));
  const problem = toProblem(
    new UnavailableError("Its content is gone, but the store may still have the reasons in its journal entries", {
      hint: "Erase it again; the next sweep also removes them.",
    }),
  );
  return receipts.map((receipt) =>
    !receipt.problem && left.has(receipt.digest) ? { ...receipt, outcome: "failed", problem } : receipt,
  );
}

export interface ErasurePlan {
  /** Has these threads, and those of the earlier try that it carries on. */
  record: ErasureRecord;
  threads: ThreadName[];
  longTermPlan: LongTermStorePlan;
  isRetry: boolean;
}

const THREADS_PER_DESCRIPTION = 500;
const INTERRUPTED = toProblem(new UnavailableError("Its erasure was interrupted", { hint: "Ask for it again." }));

/** Chooses what a request takes. It carries on the last one like it if that is unfinished, or if nothing is new since. */
export async function planErasure(context: Context, asked: Selection, salt: string): Promise<ErasurePlan> {
  const { db, author, settings } = context;
  // Whoever finishes it may have other settings, so the record has the schemas and the namespaces.
  const selection = { ...asked, schemas: schemaEntries(context, asked) };
  const namespaces = settings.erasure.store;
  const { records, nextId } = await findErasureRecords(db, salt, selection);
  const { threads, participated, unlabelled } = await chooseOwnedThreads(context, selection, records.length > 0);
  const plan = await planLongTermErasure(context, selection, namespaces);
  const items = await db.transaction((tx) => countOrDeleteItems(tx, plan), { snapshot: true });

  const last = records.findLast((record) => isDeepStrictEqual(asJson(record.selection), asJson(selection)));
  const settled = last?.outcome === "erased" && items.items === 0 && !(await hasAnythingToErase(context, threads));
  const earlier = last && (settled || isUnfinished(last)) ? last : undefined;
  const known = new Set(earlier?.threads.map(threadNameKey));
  const added = threads
    .filter((thread) => !known.has(threadNameKey(thread)))
    .map((thread) => ({ ...thread, outcome: "failed" as const, problem: INTERRUPTED, copy: false }));
  // A retry of a confirmed request repeats its code, though the threads have gone since.
  const preview = earlier && added.length === 0 ? earlier.preview : await previewCode(context, threads, [plan, items]);
  const tables: ErasureRecord["tables"] = [];
  for (const source of await openSources(context, selection))
    tables.push([source.schema, await tablesNotErased(context, source)]);
  const record: ErasureRecord = {
    ...{ id: nextId, at: await databaseTime(db), actor: author.actor, case: author.case ?? null, selection },
    longTermStore: { outcome: coversNothing(plan) ? "left" : "failed", items: 0, vectors: 0, notes: plan.notes },
    ...earlier,
    // What the request leaves may have changed since it was first made.
    ...{ participated, unlabelled, tables, namespaces, erasesStore: !coversNothing(plan) },
    ...{ preview, outcome: "failed", threads: [...(earlier?.threads ?? []), ...added] },
  };
  return { record, threads, longTermPlan: plan, isRetry: earlier !== undefined };
}

/** Changes with a new thread, turn, restored copy or store item. A sweep or a restore in between does not change it. */
async function previewCode(context: Context, threads: ThreadName[], storeItems: unknown): Promise<string> {
  const lines = threads.map(threadNameKey);
  for (const [schema, threadIds] of idsBySchema(threads)) {
    const source = await openSource(context, schema);
    for (const some of chunksOf(storableIds(threadIds), THREADS_PER_DESCRIPTION)) {
      for (const { summary } of await describeThreads(context, source, some)) {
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

/** With labels, only the threads that the person owns. */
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
  // The erasure may have taken the last thread that had the key.
  const parts = await openSelection(context, selection, { anyKey: erasedBefore });
  const { threads, unlabelled } = await selectThreads(context, parts);
  const owned = threads.filter((thread) => isOwnedBy(thread, where)).map(name);
  const selected = new Set(threads.map(threadNameKey));
  const participated = threads.filter((thread) => !isOwnedBy(thread, where)).map(name);
  const chosen = { threads: owned, participated, unlabelled };
  for (const [at, { source }] of (isNarrowed(selection) ? [] : parts).entries()) {
    const traces = await findLeftoverThreads(context, source, where, at === 0);
    for (const thread of traces.threads) if (!selected.has(threadNameKey(thread))) owned.push(thread);
    chosen.unlabelled += traces.unlabelled;
  }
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
