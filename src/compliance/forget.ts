// What happens when the application deletes a thread, or is about to remove some of its rows.

import pLimit from "p-limit";
import { archiveBatch } from "../archive/archive-batch.js";
import { checkBeforeArchiving } from "../archive/commit.js";
import { fromProblem, RefusedError, UnavailableError } from "../base/errors.js";
import { type Backoff, sleep, waitAfter } from "../base/retry.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { readPause, refuseIfPaused } from "../catalog/control.js";
import type { ErasureRequest } from "../catalog/erasures.js";
import { dropIntents } from "../catalog/intents.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { lockThread, shareGlobalLock } from "../catalog/locks.js";
import { catalogNamesThread, readThread, setStatuses } from "../catalog/threads.js";
import { fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { type Layout, readLayout } from "../checkpoints/layout.js";
import { measureThreads } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { rulesOf } from "../core/decide-threads.js";
import { readHoldCoverage } from "../core/hold-coverage.js";
import { claimStore } from "../core/init.js";
import { publishJournal } from "../core/journal.js";
import { requireOwnStore, requireStoreIdentity } from "../core/ownership.js";
import { newestOf, noSuchThread } from "../core/read-archive.js";
import { resolveThread } from "../core/select.js";
import { type Database, databaseTime, type Sql } from "../db/database.js";
import type { Settings } from "../settings/settings.js";
import { forgottenKeyOf, threadDigest } from "../store/layout.js";
import { getBytes, putBytes } from "../store/store.js";
import { eraseThread, recordWaitingErasure } from "./erase-thread.js";
import { copyLiveThreads, publishHolds } from "./held-threads.js";

export interface Forgotten {
  schema: string;
  threadId: string;
  /** The archive that an auditor can still replay. Null if the settings had it erased. */
  generation: number | null;
  /** A pause keeps its rows in Postgres. Wrappers hide them, and the first sweep after the pause removes them. */
  hidden?: true;
}

export interface ForgetOptions {
  /** For an end user, who must not learn of a hold or a pause: the thread is kept as those require, and hidden. */
  hide?: boolean | undefined;
}

type ForgetResult = Pick<Forgotten, "generation" | "hidden">;

const ATTEMPTS = 5;
const MARKS_AT_ONCE = 16;
const BACKOFF: Backoff = { first: 200, longest: 800 };
const ERASURE_REASON = "The user deleted this chat.";

/** The pools whose process has claimed the store. */
const poolsThatClaimedStore = new WeakSet<Database>();

/** For a thread that its user deleted: archives it now, and marks it so that nothing restores it unasked. */
export async function forget(
  context: Context,
  id: string,
  inSchema?: string,
  { hide = false }: ForgetOptions = {},
): Promise<Forgotten> {
  // This comes even before calling a thread unknown: a catalog that is behind its store may lack a thread that a
  // rebuild would bring back.
  await claimStoreOnce(context);
  const thread = await resolveThread(context, id, inSchema);
  const { schema, threadId } = thread;
  if (threadId.includes("\0")) throw noSuchThread(schema, threadId);
  const layout = await readLayout(context.db, schema);
  const erases = context.settings.retention.onForget === "erase";
  if (erases && !(hide && (await mayBeHeldOrPaused(context, layout, threadId)))) {
    await eraseForgotten(context, thread, { mayWait: false });
    return { ...thread, generation: null };
  }

  const outcome = await forgetWithoutErasing(context, layout, threadId, hide);
  if (erases) await eraseForgotten(context, thread, { mayWait: true });
  if (hide && (await readThread(context.db, schema, threadId)).held) await publishHolds(context);
  await publishJournal(context);
  return { ...thread, ...outcome };
}

/** An application forgets threads all day, so only its first call writes a claim. Later calls only check the store. */
export async function claimStoreOnce(context: Context): Promise<void> {
  if (!poolsThatClaimedStore.has(context.db)) {
    await claimStore(context);
    poolsThatClaimedStore.add(context.db);
    return;
  }
  await requireOwnStore(context);
}

/** `forget` as `retention.onForget: archive` has it, for a caller that has claimed the store. */
export async function forgetWithoutErasing(
  context: Context,
  layout: Layout,
  threadId: string,
  hide: boolean,
): Promise<ForgetResult> {
  const outcome = await archiveAndMark(context, layout, threadId, hide);
  const archive = newestOf(await readArchives(context.db, layout.schema, [threadId]));
  if (archive) await writeForgottenMarks(context, context.db, [archive]);
  return outcome;
}

async function archiveAndMark(
  context: Context,
  layout: Layout,
  threadId: string,
  hide: boolean,
): Promise<ForgetResult> {
  const { db, settings } = context;
  const { schema } = layout;
  for (let attempt = 1; ; attempt++) {
    const result = await markIfArchived(context, layout, threadId, hide);
    if (result) return result;
    if (attempt > ATTEMPTS) {
      throw new UnavailableError(`Thread ${quoted(threadId)} keeps changing, and could not be forgotten`, {
        hint: "Try again once its run has ended.",
      });
    }
    // A user is waiting, so the first retry comes at once.
    if (attempt > 2) await sleep(waitAfter(attempt - 2, BACKOFF));

    const mode = hide && (await readPause(db)) ? "copy" : "forget";
    await checkBeforeArchiving(context, [schema], mode);
    const sizes = await db.transaction((tx) => measureThreads(tx, layout, [threadId]));
    const [outcome] = await archiveBatch(context, {
      ...{ mode, schema, threadIds: [threadId], bytes: sizes.get(threadId)?.bytes ?? 0, evenIfHeld: hide },
      ...{ choice: { olderThan: 0, include: "all" }, rules: rulesOf(settings) },
    });
    if (!outcome) throw new Error("A batch returned no outcome");
    if (outcome.result === "archived" && mode === "forget") return { generation: outcome.generation };
    if (outcome.result === "failed") throw fromProblem(outcome.problem);
  }
}

/** Marks the thread forgotten if it has no rows, or if a pause keeps rows that its archive has too. Else null. */
function markIfArchived(
  { db, author, settings }: Context,
  layout: Layout,
  threadId: string,
  hide: boolean,
): Promise<ForgetResult | null> {
  const { schema } = layout;
  return db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await lockThread(tx, schema, threadId);
    const thread = await readThread(tx, schema, threadId);
    const rows = (await fingerprintThreads(tx, layout, [threadId])).get(threadId);
    const generation = thread.newestGeneration;
    if (!rows && generation === 0) throw noSuchThread(schema, threadId);
    const copied = rows && fingerprintText(rows);
    const hidden = hide && copied === thread.copiedFingerprint && (await readPause(tx)) !== null;
    const result: ForgetResult = { generation, ...(hidden && { hidden }) };
    if ((!rows || hidden) && thread.status === "forgotten") return result;
    if (!hide) await refuseIfPaused(tx);
    if (!hide) await refuseIfHeld(tx, settings, layout, threadId);
    if (rows && !hidden) return null;
    await setStatuses(tx, schema, [{ threadId, status: "forgotten", generation, copied }]);
    await appendJournal(tx, author, [{ action: "forget", thread: { schema, threadId }, details: { generation } }]);
    return result;
  });
}

async function refuseIfHeld(sql: Sql, settings: Settings, layout: Layout, threadId: string): Promise<void> {
  const holdCoverageOf = await readHoldCoverage(sql, settings, { schema: layout.schema, layout, hasCatalog: true }, [
    threadId,
  ]);
  if (holdCoverageOf(threadId).holds.length === 0) return;
  throw new RefusedError(`Thread ${quoted(threadId)} is under a legal hold`, {
    hint: "Hide it in the application until the hold is released.",
  });
}

function mayBeHeldOrPaused({ db, settings }: Context, layout: Layout, threadId: string): Promise<boolean> {
  return db.transaction(async (tx) => {
    const { holds, undecided } = (
      await readHoldCoverage(tx, settings, { schema: layout.schema, layout, hasCatalog: true }, [threadId])
    )(threadId);
    return holds.length + undecided.length > 0 || (await readPause(tx)) !== null;
  });
}

/** Marks archives as forgotten in the store, so that `rebuild` does not give their threads back to their users. */
export async function writeForgottenMarks(context: Context, sql: Sql, archives: ArchiveRecord[]): Promise<void> {
  const store = await context.store();
  const keys = archives.map(({ key }) => forgottenKeyOf(key));
  // An expired archive of the same generation may have left the key marked for clean-up.
  await dropIntents(sql, keys);
  await pLimit(MARKS_AT_ONCE).map(keys, (key) =>
    putBytes(store, key, Buffer.alloc(0)).catch(async (error: unknown) => {
      // A folder store refuses to write a key twice, which is no failure if the mark is there.
      if (!(await getBytes(store, { key }, 0))) throw error;
    }),
  );
}

/** For `retention.onForget: erase`. Once the thread is out of reach, objects left in the store are no failure. */
export async function eraseForgotten(
  context: Context,
  thread: ThreadName,
  { mayWait }: { mayWait: boolean },
): Promise<void> {
  const { db } = context;
  const request = await (mayWait ? requestErasureOfForgotten(context, thread) : newErasureRequest(context, thread));
  const options = { salt: (await requireStoreIdentity(context)).salt, dryRun: false };
  const [receipt] = await eraseThread(context, request, { ...options, alreadyRecorded: mayWait });
  await publishJournal(context);
  if (!receipt?.problem || mayWait) return;
  const stillThere = await db.transaction((tx) => catalogNamesThread(tx, thread.schema, thread.threadId));
  if (receipt.outcome !== "pending" || stillThere) throw fromProblem(receipt.problem);
}

/** Records an erasure that is carried out only if the thread is still forgotten then. Safe to repeat. */
export async function requestErasureOfForgotten(context: Context, thread: ThreadName): Promise<ErasureRequest> {
  const request = { ...(await newErasureRequest(context, thread)), whileForgotten: true };
  const { salt } = await requireStoreIdentity(context);
  await recordWaitingErasure(context, request, threadDigest(salt, thread.schema, thread.threadId), {
    salt,
    dryRun: false,
  });
  return request;
}

async function newErasureRequest({ db, author }: Context, thread: ThreadName): Promise<ErasureRequest> {
  const requestFields = {
    reason: ERASURE_REASON,
    overrideRetention: true,
    requestedBy: author.actor,
    case: author.case ?? null,
  };
  return { ...thread, ...requestFields, requestedAt: await databaseTime(db) };
}

/**
 * For a wrapper whose saver is about to remove some of a thread's rows: archives them all, and removes none.
 * Returns whether the saver may go on, which it may not under a hold or a pause.
 */
export async function archiveBeforeRewrite(context: Context, threadId: string): Promise<boolean> {
  const { db, settings } = context;
  const { schema } = settings;
  await claimStoreOnce(context);
  const layout = await readLayout(db, schema);
  const mustStay = await db.transaction(async (tx) => {
    const holdCoverageOf = await readHoldCoverage(tx, settings, { schema, layout, hasCatalog: true }, [threadId]);
    return holdCoverageOf(threadId).holds.length > 0 || (await readPause(tx)) !== null;
  });
  if (mustStay) return false;
  for (const outcome of await copyLiveThreads(context, layout, [threadId])) {
    if (outcome.result === "failed") throw fromProblem(outcome.problem);
  }
  return true;
}
