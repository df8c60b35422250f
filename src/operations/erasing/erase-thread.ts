import {
  type ErasureRequest,
  readCopyRequests,
  readTombstones,
  recordErasureRequest,
  reopenTombstones,
  type Tombstone,
} from "../../catalog/erasures.js";
import { appendJournal, countEntries } from "../../catalog/journal.js";
import { refuseIfPaused } from "../../catalog/pause.js";
import { isMentioned } from "../../catalog/removal.js";
import { RefusedError, toProblem, UnavailableError } from "../../errors.js";
import { eraseFromQueue } from "../../queue/erase.js";
import { sleep } from "../../sleep.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { noSuchThread } from "../reading/chain.js";
import { type Assessment, assess, MayBeHeld, type Obstacle } from "./assess.js";
import { sortCopies } from "./copies.js";
import { type Erasing, NoLongerWaiting, requireStillWanted } from "./erasing.js";
import { newestLeftover, purge } from "./purge.js";
import { blankReceipt, fillFromJournal, NOTHING_DESTROYED, type Receipt } from "./receipt.js";
import { destroyRemains } from "./remains.js";
import { storeRequest } from "./stored.js";

/** Never throws. The first receipt is the thread's, and any others are its restored copies'. None if it is no longer wanted. */
export async function eraseThread(context: Context, request: ErasureRequest, erasing: Erasing): Promise<Receipt[]> {
  const { schema, threadId } = request;
  const digest = threadDigest(erasing.salt, schema, threadId);
  if (erasing.copyOf?.includes(digest)) return [];
  const receipt = { ...blankReceipt(context, digest, erasing), schema, threadId, case: request.case };
  const copies: ErasureRequest[] = [];
  if (!(await filling(receipt, () => eraseInto(context, request, erasing, receipt, copies)))) return [];
  const receipts: Receipt[] = [receipt];
  const asCopy = { ...erasing, waiting: true, copyOf: [...(erasing.copyOf ?? []), digest] };
  for (const copy of copies) receipts.push(...(await eraseThread(context, copy, asCopy)));
  return receipts;
}

/** Carries on with an erasure that has passed its point of no return. Never throws. */
export async function finishErasure(context: Context, tombstone: Tombstone, erasing: Erasing): Promise<Receipt> {
  const receipt = blankReceipt(context, tombstone.digest, erasing);
  await filling(receipt, () => finishInto(context, [tombstone], receipt));
  return receipt;
}

async function eraseInto(
  context: Context,
  request: ErasureRequest,
  erasing: Erasing,
  receipt: Receipt,
  copies: ErasureRequest[],
): Promise<void> {
  const { db, settings } = context;
  const { schema, threadId } = request;
  const { digest } = receipt;
  const { dryRun, waiting } = erasing;
  if (threadId.includes("\0")) throw noSuchThread(schema, threadId);
  const stop = async ({ error, waits }: Obstacle): Promise<void> => {
    if (erasing.late && !dryRun) await reopenTombstones(db, [digest]);
    else if ((waits || waiting) && !dryRun) await keepPending(context, request, digest, erasing);
    if (error instanceof MayBeHeld) receipt.mayBelongTo = error.cases;
    Object.assign(receipt, { outcome: waits || waiting ? "pending" : "refused", problem: toProblem(error) });
  };
  const found = await db.transaction((tx) => assess(tx, settings, request, erasing), { snapshot: true });
  const earlier = (await readTombstones(db, [digest])).get(digest);
  const exists =
    found.rows + found.tableRows > 0 ||
    (await isMentioned(db, schema, threadId)) ||
    (await newestLeftover(db, digest)) > (earlier?.throughGeneration ?? 0);
  if (!exists && !earlier) throw noSuchThread(schema, threadId);
  if (exists && found.obstacle) return stop(found.obstacle);
  await refuseIfPaused(db);
  for (const left of await readCopyRequests(db, digest)) {
    copies.push({ ...left, overrideRetention: left.overrideRetention || request.overrideRetention });
  }
  if (exists && dryRun) return void copies.push(...(await foresee(context, request, found, receipt)));

  // Before the purge, so that a queue that is out of reach stops the erasure while the thread can still be found.
  const inHand = !dryRun && (await eraseFromQueue(context, request)).busy > 0;
  let digests = [digest];
  if (exists) {
    const purged = await purge(context, request, digest, erasing);
    if (purged.obstacle) return stop(purged.obstacle);
    copies.push(...purged.copies);
    digests = purged.digests;
  }
  await finishInto(context, [...(await readTombstones(db, digests)).values()], receipt);
  if (inHand) await outwaitJobs(context, request);
}

async function outwaitJobs(context: Context, request: ErasureRequest): Promise<void> {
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
async function foresee(
  { db }: Context,
  request: ErasureRequest,
  found: Assessment,
  receipt: Receipt,
): Promise<ErasureRequest[]> {
  const { copies, unreachedCopies } = await db.transaction((tx) => sortCopies(tx, request, found.archives));
  Object.assign(receipt.destroyed, { rows: found.rows, archives: found.archives.length, tableRows: found.tableRows });
  receipt.remains.copies = unreachedCopies;
  receipt.remains.exportedBundles = await countEntries(db, receipt.digest, "export");
  return copies;
}

async function finishInto(context: Context, tombstones: Tombstone[], receipt: Receipt): Promise<void> {
  try {
    for (const tombstone of receipt.dryRun ? [] : tombstones) {
      const { remaining, obstacle } = await destroyRemains(context, tombstone);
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

export async function keepPending(
  context: Context,
  request: ErasureRequest,
  digest: string,
  erasing: Erasing,
): Promise<void> {
  await context.db.transaction(async (tx) => {
    await requireStillWanted(tx, request, erasing);
    if (!(await recordErasureRequest(tx, request))) return;
    const details = { overrideRetention: request.overrideRetention };
    await appendJournal(tx, context.author, [
      { action: "erase-pending", thread: { digest }, details, note: request.reason },
    ]);
  });
  await storeRequest(context, digest, request);
}

/** Returns whether there is anything to give a receipt for. */
async function filling(receipt: Receipt, work: () => Promise<void>): Promise<boolean> {
  try {
    await work();
  } catch (error) {
    if (error instanceof NoLongerWaiting) return false;
    Object.assign(receipt, {
      outcome: error instanceof RefusedError ? "refused" : "failed",
      problem: toProblem(error),
    });
  }
  return true;
}
