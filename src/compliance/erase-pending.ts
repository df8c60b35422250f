import { ColdthreadError, NotFoundError, RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  dropErasureRequest,
  type ErasureRequest,
  pendingReceiptIds,
  readErasureRequests,
  type Tombstone,
  unfinishedTombstones,
} from "../catalog/erasures.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import { resolveSchemas } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import { publishJournal, requireReason } from "../core/journal.js";
import { checkSelection, requireSelection, resolveThread } from "../core/select.js";
import type { Where } from "../settings/where.js";
import { threadDigest } from "../store/object-names.js";
import { conclude, eraseInPages, prepareErasure, toRecordedThreads } from "./erase.js";
import { eraseLateWrites, findLateWrittenThreads } from "./erase-late-writes.js";
import { planLongTermErasure } from "./erase-long-term-store.js";
import { requestsPrefix } from "./erase-objects.js";
import { eraseThread, finishErasure } from "./erase-thread.js";
import {
  findErasureRecords,
  isUnfinished,
  type LongTermStoreErasure,
  newReceipt,
  type Receipt,
  readCurrentReceipt,
  saveErasureRecord,
  unfinishedRecords,
  withRequestFields,
} from "./receipts.js";

export interface PendingErasures {
  /** Not begun: the thread is whole. */
  waiting: ErasureRequest[];
  /** Begun: only objects in the store are left. */
  unfinished: Tombstone[];
  /** People whose items in the long-term store have yet to go. */
  storeItems: { where: Where; requestedBy: string; case: string | null; requestedAt: Date }[];
}

/** Tries again every erasure that a hold, a lock, a run or a failure has left pending, and destroys what was written back. */
export async function* erasePending(context: Context, dryRun = false, signal?: AbortSignal): AsyncGenerator<Receipt> {
  const { db } = context;
  const { waiting, unfinished } = await pendingErasures(context);
  const receiptIds = await pendingReceiptIds(db);
  const late = await findLateWrittenThreads(context, await resolveSchemas(context));
  if (waiting.length + unfinished.length + receiptIds.length + late.length === 0) return;
  const erasing = { ...(await prepareErasure(context, dryRun)), waiting: true };
  const writtenBack = new Set(late.map(({ schema, threadId }) => threadDigest(erasing.salt, schema, threadId)));
  const rest = unfinished.filter(({ digest }) => !writtenBack.has(digest));
  const told = new Set<string>();
  for (const receipts of [
    eraseInPages(context, erasing, late, (thread) => eraseLateWrites(context, thread, erasing), signal),
    eraseInPages(context, erasing, rest, (tombstone) => finishErasure(context, tombstone, erasing), signal),
    eraseInPages(context, erasing, waiting, (request) => eraseThread(context, request, erasing), signal),
  ]) {
    for await (const receipt of receipts) {
      told.add(receipt.digest);
      yield receipt;
    }
  }
  for await (const record of unfinishedRecords(db)) {
    if (signal?.aborted) return;
    const { threads } = await readCurrentReceipt(context, record);
    // Once the person's items have gone, any that they have are new.
    const plan =
      record.longTermStore.outcome === "erased"
        ? null
        : await planLongTermErasure(context, record.selection, record.namespaces);
    const { longTermStore } = await conclude(context, record, threads, { plan, dryRun, isRetry: true });
    yield* threads.filter((thread) => wasInterrupted(thread) && !told.has(thread.digest));
    const { outcome, notes, items } = longTermStore;
    const line = { ...withRequestFields(newReceipt(context, "", erasing), record), receiptId: record.id };
    if ((outcome === "pending" || outcome === "failed") && threads.every(({ problem }) => !problem)) {
      const problem = toProblem(new (outcome === "failed" ? ColdthreadError : RefusedError)(notes[0] ?? ""));
      yield { ...line, outcome, problem };
    } else if (plan && items > 0) yield line;
  }
}

/** Only its request has the reason and the override, so it has to be asked for again. */
export function wasInterrupted({ outcome, problem }: Pick<Receipt, "outcome" | "problem">): boolean {
  return outcome === "failed" && problem?.code !== "not-found";
}

export async function pendingErasures(context: Context): Promise<PendingErasures> {
  const { db } = context;
  await requireCatalog(context);
  const storeItems: PendingErasures["storeItems"] = [];
  for await (const { selection, longTermStore, actor, at, ...record } of unfinishedRecords(db)) {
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
  requireReason({ reason: request.reason });
  const { salt } = await prepareErasure(context, false);
  const thread = await resolveThread(context, request.threadId, request.schema);
  if ((await cancelWaitingThreads(context, salt, [thread], request.reason)) > 0) return { ...thread, cancelled: true };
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
  requireReason({ reason });
  requireSelection({ where });
  const { salt } = await prepareErasure(context, false);
  const pending = (await findErasureRecords(context.db, salt, checkSelection({ where }))).records.filter(isUnfinished);
  if (pending.length === 0)
    throw new NotFoundError("No erasure by those labels is waiting", {
      hint: "Look up the receipts for the same labels.",
      cliHint: "Run `coldthread receipt` with the same --where.",
    });
  const cancelled = await cancelWaitingThreads(
    context,
    salt,
    pending.flatMap(({ threads }) => threads),
    reason,
  );
  await appendJournal(context.db, context.author, [
    { action: "erase-cancelled", details: { requests: pending.length } },
  ]);
  for (const record of pending) {
    const longTermStore: LongTermStoreErasure = isUnfinished(record.longTermStore)
      ? { ...record.longTermStore, outcome: "refused", notes: ["The request was cancelled."] }
      : record.longTermStore;
    const { threads } = await readCurrentReceipt(context, record);
    await saveErasureRecord(
      context,
      { ...record, longTermStore, outcome: "refused", threads: toRecordedThreads(threads) },
      { publish: true },
    );
  }
  return { cancelled };
}

export async function cancelWaitingThreads(
  context: Context,
  salt: string,
  threads: ThreadName[],
  reason: string,
): Promise<number> {
  const interrupted = new Set<string>();
  for await (const record of unfinishedRecords(context.db)) {
    const { threads } = await readCurrentReceipt(context, {
      ...record,
      threads: record.threads.filter(wasInterrupted),
    });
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
