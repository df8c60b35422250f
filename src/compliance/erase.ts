import pLimit from "p-limit";
import { chunksOf } from "../base/chunks.js";
import { ColdthreadError, NotFoundError, RefusedError, toProblem, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  dropErasureRequest,
  type ErasureRequest,
  isWaiting,
  pendingReceiptIds,
  readErasureRequests,
  readTombstones,
  type Tombstone,
  unfinishedTombstones,
} from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { appendJournal } from "../catalog/journal.js";
import { withErasedNotes } from "../catalog/journal-chain.js";
import { chooseThread } from "../core/choose.js";
import type { Context } from "../core/context.js";
import { schemasOf } from "../core/context.js";
import { nameKey } from "../core/describe-threads.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal, requireGrounds } from "../core/journal.js";
import { storeIdentity } from "../core/ownership.js";
import type { Selection } from "../core/select.js";
import { checkSelection, requireSelection } from "../core/select.js";
import { databaseTime } from "../db/sql.js";
import type { Where } from "../settings/where.js";
import { threadDigest } from "../store/object-names.js";
import type { Erasing } from "./erase-checks.js";
import { eraseLateWrites, threadsWrittenBack } from "./erase-late-writes.js";
import type { StorePlan } from "./erase-memories.js";
import { eraseStoreItems, planStoreErasure } from "./erase-memories.js";
import { requestsPrefix } from "./erase-objects.js";
import { planErasure } from "./erase-plan.js";
import { eraseThread, finishErasure } from "./erase-thread.js";
import type { ErasureReceipt, Receipt, StoreErasure } from "./receipt.js";
import { blankReceipt } from "./receipt.js";
import type { ErasureRecord } from "./receipts.js";
import {
  dropRecord,
  findRecords,
  isOpen,
  openRecords,
  receiptOf,
  saveRecord,
  summaryOf,
  withRequest,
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

export interface PendingErasures {
  /** Not begun: the thread is whole. */
  waiting: ErasureRequest[];
  /** Begun: only objects in the store are left. */
  unfinished: Tombstone[];
  /** People whose items in the long-term store have yet to go. */
  storeItems: { where: Where; requestedBy: string; case: string | null; requestedAt: Date }[];
}

const PAGE = 50;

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
  requireGrounds({ reason });
  requireSelection(request);
  const selection = checkSelection(request);
  const erasing = await prepare(context, dryRun);
  const { record, threads, plan, isRetry } = await planErasure(context, selection, erasing.salt);
  if (request.preview !== undefined && request.preview !== record.preview) {
    throw new RefusedError("The request would now take more than its preview showed, or something else", {
      hint: "Nothing was erased. Preview it again.",
    });
  }
  // On record first: after a crash the labels no longer lead to the threads that are half gone.
  if (!dryRun) await saveRecord(context, record, { publish: false });

  const grounds = {
    reason,
    overrideRetention,
    unrelatedTo,
    owner: selection.where,
    requestedBy: author.actor,
    case: author.case ?? null,
    requestedAt: await databaseTime(db),
  };
  const chosen = new Set(threads.map(nameKey));
  const one = (thread: ErasureRecord["threads"][number]): Promise<Receipt[]> =>
    chosen.has(nameKey(thread)) && !thread.copy
      ? eraseThread(context, { ...grounds, schema: thread.schema, threadId: thread.threadId }, erasing)
      : carryOn(context, record, thread, erasing);
  const receipts = new Map<string, Receipt>();
  for await (const each of inPages(context, erasing, record.threads, one, signal)) {
    const receipt = withRequest(each, record);
    if (!receipts.has(receipt.digest)) yield receipt;
    receipts.set(receipt.digest, receipt);
  }
  if (signal?.aborted) return dryRun ? summaryOf(record, [...receipts.values()], true) : receiptOf(context, record);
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

/** Tries again every erasure that a hold, a lock, a run or a failure has left pending, and destroys what was written back. */
export async function* erasePending(context: Context, dryRun = false, signal?: AbortSignal): AsyncGenerator<Receipt> {
  const { db } = context;
  const { waiting, unfinished } = await pendingErasures(context);
  const receiptIds = await pendingReceiptIds(db);
  const late = await threadsWrittenBack(context, await schemasOf(context));
  if (waiting.length + unfinished.length + receiptIds.length + late.length === 0) return;
  const erasing = { ...(await prepare(context, dryRun)), waiting: true };
  const writtenBack = new Set(late.map(({ schema, threadId }) => threadDigest(erasing.salt, schema, threadId)));
  const rest = unfinished.filter(({ digest }) => !writtenBack.has(digest));
  const told = new Set<string>();
  for (const receipts of [
    inPages(context, erasing, late, (thread) => eraseLateWrites(context, thread, erasing), signal),
    inPages(context, erasing, rest, (tombstone) => finishErasure(context, tombstone, erasing), signal),
    inPages(context, erasing, waiting, (request) => eraseThread(context, request, erasing), signal),
  ]) {
    for await (const receipt of receipts) {
      told.add(receipt.digest);
      yield receipt;
    }
  }
  for await (const record of openRecords(db)) {
    if (signal?.aborted) return;
    const { threads } = await receiptOf(context, record);
    // Once the person's items have gone, any that they have are new.
    const plan =
      record.longTermStore.outcome === "erased"
        ? null
        : await planStoreErasure(context, record.selection, record.namespaces);
    const { longTermStore } = await conclude(context, record, threads, { plan, dryRun, isRetry: true });
    yield* threads.filter((thread) => wasInterrupted(thread) && !told.has(thread.digest));
    const { outcome, notes, items } = longTermStore;
    const line = { ...withRequest(blankReceipt(context, "", erasing), record), receiptId: record.id };
    if ((outcome === "pending" || outcome === "failed") && threads.every(({ problem }) => !problem)) {
      const problem = toProblem(new (outcome === "failed" ? ColdthreadError : RefusedError)(notes[0] ?? ""));
      yield { ...line, outcome, problem };
    } else if (plan && items > 0) yield line;
  }
}

/** Only its request has the reason and the override, so it has to be asked for again. */
function wasInterrupted({ outcome, problem }: Pick<Receipt, "outcome" | "problem">): boolean {
  return outcome === "failed" && problem?.code !== "not-found";
}

export async function pendingErasures(context: Context): Promise<PendingErasures> {
  const { db } = context;
  await requireCatalog(context);
  const storeItems: PendingErasures["storeItems"] = [];
  for await (const { selection, longTermStore, actor, at, ...record } of openRecords(db)) {
    if (selection.where && ["pending", "failed"].includes(longTermStore.outcome))
      storeItems.push({ where: selection.where, requestedBy: actor, case: record.case, requestedAt: at });
  }
  return { waiting: await readErasureRequests(db), unfinished: await unfinishedTombstones(db), storeItems };
}

/** Withdraws a thread's erasure that is waiting. One that has begun cannot be undone. */
export async function cancelErasure(
  context: Context,
  request: { schema?: string | undefined; threadId: string; reason: string },
): Promise<{ schema: string; threadId: string; cancelled: true }> {
  requireGrounds({ reason: request.reason });
  const { salt } = await prepare(context, false);
  const thread = await chooseThread(context, request.threadId, request.schema);
  if ((await withdraw(context, salt, [thread], request.reason)) > 0) return { ...thread, cancelled: true };
  throw new NotFoundError(`No erasure of thread ${quoted(thread.threadId)} is waiting`, {
    hint: "Check the id against the pending erasures.",
    cliHint: "Run `coldthread erase --pending --dry-run` to see those that are.",
  });
}

/** Withdraws all that is still waiting of the requests for these labels. Returns how many threads that spares. */
export async function cancelErasures(
  context: Context,
  { where, reason }: { where: Where; reason: string },
): Promise<{ cancelled: number }> {
  requireGrounds({ reason });
  requireSelection({ where });
  const { salt } = await prepare(context, false);
  const pending = (await findRecords(context.db, salt, checkSelection({ where }))).records.filter(isOpen);
  if (pending.length === 0)
    throw new NotFoundError("No erasure by those labels is waiting", {
      hint: "Look up the receipts for the same labels.",
      cliHint: "Run `coldthread receipt` with the same --where.",
    });
  const cancelled = await withdraw(
    context,
    salt,
    pending.flatMap(({ threads }) => threads),
    reason,
  );
  await appendJournal(context.db, context.author, [
    { action: "erase-cancelled", details: { requests: pending.length } },
  ]);
  for (const record of pending) {
    const longTermStore: StoreErasure = isOpen(record.longTermStore)
      ? { ...record.longTermStore, outcome: "refused", notes: ["The request was cancelled."] }
      : record.longTermStore;
    const { threads } = await receiptOf(context, record);
    await saveRecord(
      context,
      { ...record, longTermStore, outcome: "refused", threads: outcomesOf(threads) },
      { publish: true },
    );
  }
  return { cancelled };
}

async function withdraw(context: Context, salt: string, threads: ThreadName[], reason: string): Promise<number> {
  const interrupted = new Set<string>();
  for await (const record of openRecords(context.db)) {
    const { threads } = await receiptOf(context, { ...record, threads: record.threads.filter(wasInterrupted) });
    for (const { digest, destroyed } of threads.filter(wasInterrupted))
      if (Object.values(destroyed).every((count) => count === 0)) interrupted.add(digest);
  }
  let cancelled = 0;
  for (const { schema, threadId } of threads) {
    const digest = threadDigest(salt, schema, threadId);
    await context.db.transaction(async (tx) => {
      if (threadId.includes("\0") || !((await dropErasureRequest(tx, schema, threadId)) || interrupted.has(digest)))
        return;
      await appendJournal(tx, context.author, [{ action: "erase-cancelled", thread: { digest }, note: reason }]);
      cancelled++;
    });
    await publishJournal(context);
    await (await context.store()).destroy(requestsPrefix(digest));
  }
  return cancelled;
}

/** For a thread of an earlier try that is not chosen now. Its id may be someone else's by now, so only its remains go. */
async function carryOn(
  context: Context,
  record: ErasureRecord,
  thread: ErasureRecord["threads"][number],
  erasing: Erasing,
): Promise<Receipt[]> {
  const { schema, threadId, copy } = thread;
  const [late] = await threadsWrittenBack(context, [schema], [threadId]);
  if (late) return eraseLateWrites(context, late, erasing);
  const digest = threadDigest(erasing.salt, schema, threadId);
  const tombstone = (await readTombstones(context.db, [digest])).get(digest);
  if (!tombstone || (await isWaiting(context.db, thread))) {
    return (await receiptOf(context, { ...record, threads: [thread] })).threads;
  }
  return [{ ...(await finishErasure(context, tombstone, erasing)), schema, threadId, copy }];
}

/** Takes the person's part of the long-term store, last, since a run in flight may have added to it; and stores the receipt. */
async function conclude(
  context: Context,
  record: ErasureRecord,
  threads: Receipt[],
  { plan, dryRun, isRetry }: { plan: StorePlan | null; dryRun: boolean; isRetry: boolean },
): Promise<ErasureReceipt> {
  const before = dryRun ? { items: 0, vectors: 0 } : record.longTermStore;
  const now = plan
    ? await eraseStoreItems(context, record.selection, threads, { plan, dryRun, isRetry })
    : { ...record.longTermStore, items: 0, vectors: 0 };
  const longTermStore = { ...now, items: before.items + now.items, vectors: before.vectors + now.vectors };
  const receipt = summaryOf({ ...record, longTermStore }, threads, dryRun);
  if (dryRun) return receipt;
  const didNothing =
    threads.every(({ outcome, problem }) => outcome === "refused" || problem?.code === "not-found") &&
    longTermStore.outcome !== "pending" &&
    longTermStore.outcome !== "failed" &&
    longTermStore.items === 0;
  if (didNothing && !isRetry) {
    await dropRecord(context.db, record);
    return { ...receipt, id: null };
  }
  // An id that names nothing will not come up again.
  const open = summaryOf(
    { ...record, longTermStore },
    threads.filter(({ problem }) => problem?.code !== "not-found"),
    false,
  ).outcome;
  const settledAt = open === "erased" ? await databaseTime(context.db) : undefined;
  await saveRecord(
    context,
    { ...record, longTermStore, outcome: open, settledAt, threads: outcomesOf(threads) },
    { publish: open !== "failed" },
  );
  if (now.items + now.vectors > 0) await publishJournal(context);
  return receipt;
}

function outcomesOf(receipts: Receipt[]): ErasureRecord["threads"] {
  return receipts.flatMap(({ schema, threadId, outcome, problem, copy }) =>
    schema === null || threadId === null ? [] : { schema, threadId, outcome, problem, copy },
  );
}

async function prepare(context: Context, dryRun: boolean): Promise<Erasing> {
  await (dryRun ? requireCatalog(context) : claimStore(context));
  return { salt: (await storeIdentity(context)).salt, dryRun };
}

async function* inPages<T>(
  context: Context,
  { dryRun }: Erasing,
  items: T[],
  work: (item: T) => Promise<Receipt | Receipt[]>,
  signal: AbortSignal | undefined,
): AsyncGenerator<Receipt> {
  for (const page of chunksOf(items, PAGE)) {
    if (signal?.aborted) return;
    const receipts = await pLimit(context.settings.limits.concurrency).map(page, work);
    // Without its receipts the caller would not know what has gone, so they come even if this fails.
    const published = dryRun ? Promise.resolve() : publishJournal(context);
    await published.catch(() => {});
    yield* dryRun ? receipts.flat() : await mindingNotes(context, receipts.flat());
    await published;
  }
}

/** A reason may name the person. If the catalog cannot say that the store's copies have gone, they count as left. */
async function mindingNotes({ db }: Context, receipts: Receipt[]): Promise<Receipt[]> {
  const digests = receipts.map(({ digest }) => digest);
  const left = await withErasedNotes(db, digests).catch(() => new Set(digests));
  const problem = toProblem(
    new UnavailableError("Its content is gone, but the store may still have the reasons in its journal entries", {
      hint: "Erase it again; the next sweep also removes them.",
    }),
  );
  return receipts.map((receipt) =>
    !receipt.problem && left.has(receipt.digest) ? { ...receipt, outcome: "failed", problem } : receipt,
  );
}
