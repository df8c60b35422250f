// Lists, retries and cancels the erasures that could not be finished when they were asked for.

import { ColdthreadError, NotFoundError, RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  dropErasureRequest,
  type ErasureRequest,
  erasedSinceLastSweep,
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
import { threadDigest } from "../store/layout.js";
import { eraseInPages, finishRequest, prepareErasure, toRecordedThreads } from "./erase.js";
import { eraseLateWrites, findLateWrittenThreads } from "./erase-late-writes.js";
import { planLongTermErasure } from "./erase-long-term-store.js";
import { destroyRequestObjects } from "./erase-objects.js";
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

/**
 * Retries every erasure that a hold, a lock, a run or a failure has left pending, and erases late writes. Finding those
 * takes a pass over all live ids, which `trustSweeps` leaves to the sweeps unless an erasure is recent or unfinished.
 */
export async function* erasePending(
  context: Context,
  dryRun = false,
  signal?: AbortSignal,
  { trustSweeps = false } = {},
): AsyncGenerator<Receipt> {
  const { db, settings } = context;
  const { waiting, unfinished } = await pendingErasures(context);
  const receiptIds = await pendingReceiptIds(db);
  const looks = !trustSweeps || unfinished.length > 0 || (await erasedSinceLastSweep(db, settings.schemas));
  const lateWritten = looks ? await findLateWrittenThreads(context, await resolveSchemas(context)) : [];
  if (waiting.length + unfinished.length + receiptIds.length + lateWritten.length === 0) return;
  const options = { ...(await prepareErasure(context, dryRun)), alreadyRecorded: true };
  const lateWrittenDigests = new Set(
    lateWritten.map(({ schema, threadId }) => threadDigest(options.salt, schema, threadId)),
  );
  const otherTombstones = unfinished.filter(({ digest }) => !lateWrittenDigests.has(digest));
  const reported = new Set<string>();
  for (const receipts of [
    eraseInPages(context, options, lateWritten, (thread) => eraseLateWrites(context, thread, options), signal),
    eraseInPages(context, options, otherTombstones, (tombstone) => finishErasure(context, tombstone, options), signal),
    eraseInPages(context, options, waiting, (request) => eraseThread(context, request, options), signal),
  ]) {
    for await (const receipt of receipts) {
      reported.add(receipt.digest);
      yield receipt;
    }
  }
  for await (const record of unfinishedRecords(db)) {
    if (signal?.aborted) return;
    const { threads } = await readCurrentReceipt(context, record);
    // Once a request has erased the person's items, any that they have now are new, and no part of it.
    const plan =
      record.longTermStore.outcome === "erased"
        ? null
        : await planLongTermErasure(context, record.selection, record.namespaces);
    const { longTermStore } = await finishRequest(context, record, threads, { plan, dryRun, isRetry: true });
    yield* threads.filter((thread) => wasInterrupted(thread) && !reported.has(thread.digest));
    const { outcome, notes, items } = longTermStore;
    const longTermReceipt = { ...withRequestFields(newReceipt(context, "", options), record), receiptId: record.id };
    if ((outcome === "pending" || outcome === "failed") && threads.every(({ problem }) => !problem)) {
      const problem = toProblem(new (outcome === "failed" ? ColdthreadError : RefusedError)(notes[0] ?? ""));
      yield { ...longTermReceipt, outcome, problem };
    } else if (plan && items > 0) yield longTermReceipt;
  }
}

/** Such an erasure has to be asked for again, since its reason and its override of retention were never recorded. */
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

/** Cancels a thread's erasure that is waiting. One that has begun cannot be undone. */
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

/** Cancels all that is still waiting of the requests for these labels. Returns how many threads that keeps. */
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

/** Returns how many had an erasure that was waiting, or was interrupted before it destroyed anything. */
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
    await destroyRequestObjects(await context.store(), digest);
  }
  return cancelled;
}
