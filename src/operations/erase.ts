import pLimit from "p-limit";
import {
  dropErasureRequest,
  type ErasureRequest,
  readErasureRequests,
  type Tombstone,
  unfinishedTombstones,
} from "../catalog/erasures.js";
import { appendJournal } from "../catalog/journal.js";
import { withErasedNotes } from "../catalog/journal-copies.js";
import { chunksOf } from "../chunks.js";
import { databaseTime } from "../db/clock.js";
import { NotFoundError, toProblem, UnavailableError } from "../errors.js";
import { threadDigest } from "../store/object-names.js";
import { quoted } from "../text.js";
import type { Context } from "./context.js";
import { eraseThread, finishErasure } from "./erasing/erase-thread.js";
import type { Erasing } from "./erasing/erasing.js";
import type { Receipt } from "./erasing/receipt.js";
import { requestsPrefix } from "./erasing/stored.js";
import { init, requireCatalog } from "./init.js";
import { requireGrounds } from "./journal/grounds.js";
import { publishJournal } from "./journal/publish.js";
import { chooseThreads, requireSelection, type Selection } from "./reading/selected-threads.js";
import { openSource } from "./reading/source.js";
import { storeIdentity } from "./storage/ownership.js";

export interface EraseRequest extends Selection {
  reason: string;
  /** Erases inside the retention period. Nothing overrides a hold or a lock. */
  overrideRetention?: boolean | undefined;
  dryRun?: boolean | undefined;
}

export interface PendingErasures {
  /** Not begun: the thread is whole. */
  waiting: ErasureRequest[];
  /** Begun: only objects in the store are left. */
  unfinished: Tombstone[];
}

const PAGE = 50;

/** Destroys threads everywhere that coldthread can reach. Each receipt comes once the store has a record of it. */
export async function* erase(context: Context, request: EraseRequest, signal?: AbortSignal): AsyncGenerator<Receipt> {
  const { db, author, settings } = context;
  const { schema = settings.schema, reason, overrideRetention = false, dryRun = false } = request;
  requireGrounds({ "--reason": reason });
  requireSelection(request);
  const erasing = await prepare(context, dryRun);
  // A filter no longer finds the threads that an earlier run got half-way through.
  const begun = request.where ? (await unfinishedTombstones(db)).filter(({ lockedUntil }) => !lockedUntil) : [];
  const threadIds = await chooseThreads(context, await openSource(context, schema), request);
  const grounds = { schema, reason, overrideRetention, requestedBy: author.actor, case: author.case ?? null };
  const requestedAt = await databaseTime(db);
  const one = (threadId: string): Promise<Receipt[]> =>
    eraseThread(context, { ...grounds, threadId, requestedAt }, erasing);
  yield* inPages(context, erasing, begun, (tombstone) => finishErasure(context, tombstone, erasing), signal);
  yield* inPages(context, erasing, threadIds, one, signal);
}

/** Tries again every erasure that a hold, a lock or a failure has left pending. */
export async function* erasePending(context: Context, dryRun = false, signal?: AbortSignal): AsyncGenerator<Receipt> {
  const { waiting, unfinished } = await pendingErasures(context);
  if (waiting.length + unfinished.length === 0) return;
  const erasing = { ...(await prepare(context, dryRun)), waiting: true };
  yield* inPages(context, erasing, unfinished, (tombstone) => finishErasure(context, tombstone, erasing), signal);
  yield* inPages(context, erasing, waiting, (request) => eraseThread(context, request, erasing), signal);
}

export async function pendingErasures(context: Context): Promise<PendingErasures> {
  await requireCatalog(context);
  return { waiting: await readErasureRequests(context.db), unfinished: await unfinishedTombstones(context.db) };
}

/** Withdraws an erasure that is waiting. One that has begun cannot be undone. */
export async function cancelErasure(
  context: Context,
  { schema = context.settings.schema, threadId, reason }: { schema?: string; threadId: string; reason: string },
): Promise<{ schema: string; threadId: string; cancelled: true }> {
  requireGrounds({ "--reason": reason });
  const digest = threadDigest((await prepare(context, false)).salt, schema, threadId);
  const cancelled = await context.db.transaction(async (tx) => {
    if (threadId.includes("\0") || !(await dropErasureRequest(tx, schema, threadId))) return false;
    await appendJournal(tx, context.author, [{ action: "erase-cancelled", thread: { digest }, note: reason }]);
    return true;
  });
  await publishJournal(context);
  await (await context.store()).destroy(requestsPrefix(digest));
  if (cancelled) return { schema, threadId, cancelled };
  throw new NotFoundError(`No erasure of thread ${quoted(threadId)} is waiting`, {
    hint: "Run `coldthread erase --pending --dry-run` to see those that are.",
  });
}

async function prepare(context: Context, dryRun: boolean): Promise<Erasing> {
  await (dryRun ? requireCatalog(context) : init(context));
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
