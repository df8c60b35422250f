// The steps of a rebuild that bring holds, erasures and changes of retention back into the catalog.
import pLimit from "p-limit";
import { toProblem } from "../base/errors.js";
import { dropArchives, readArchives } from "../catalog/archives.js";
import {
  type ErasureRequest,
  readErasureRequests,
  readStoredReceipt,
  readTombstones,
  recordErasureRequest,
  recordTombstone,
  writeStoredReceipt,
} from "../catalog/erasures.js";
import { adoptHolds } from "../catalog/holds.js";
import { lockThread } from "../catalog/locks.js";
import { dropThreadFromCatalog } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { readErasureObject, type StoredTombstone } from "../compliance/erase-objects.js";
import { readHoldObject } from "../compliance/held-threads.js";
import { readReceiptObject } from "../compliance/receipts.js";
import { threadNameKey } from "../core/find-threads.js";
import type { Database } from "../db/database.js";
import {
  ERASURES_PREFIX,
  HOLDS_PREFIX,
  parseSetAsideKey,
  parseThreadKey,
  threadDigest,
  threadPrefix,
} from "../store/layout.js";
import { archivesUnderPrefix, dropFinishedErasureRequests, releaseAsJournalled } from "./catalog-queries.js";
import { setAside } from "./fork.js";
import { addProblem, type Rebuild } from "./report.js";

const READS_AT_ONCE = 16;

/** Brings back holds and erasures. It comes before the archives, so that an erased thread's are never adopted. */
export async function adoptHoldsAndErasures(rebuild: Rebuild): Promise<void> {
  const { context, report } = rebuild;
  const { db } = context;
  const failedBefore = report.failed;
  await forEachObject(rebuild, HOLDS_PREFIX, async (key) => {
    const hold = await readHoldObject(context, key);
    if (!hold) return;
    await adoptHolds(db, [hold]);
    report.holds++;
  });
  rebuild.knowsHolds = report.failed === failedBefore;
  await releaseAsJournalled(db);
  await (rebuild.state.fork ? setAsideErasures(rebuild, rebuild.state.fork) : adoptErasures(rebuild));
}

/**
 * An older copy of the store has requests and pending receipts that have been finished since. They name people, so they
 * are destroyed.
 */
async function adoptErasures(rebuild: Rebuild): Promise<void> {
  const { context, store } = rebuild;
  const { db } = context;
  const requests = new Map<string, ErasureRequest>();
  await forEachObject(rebuild, ERASURES_PREFIX, async (key) => {
    const { tombstone, request } = await readErasureObject(context, key);
    if (tombstone) await adoptTombstone(db, tombstone);
    if (request) await recordErasureRequest(db, request);
    if (request) requests.set(key, request);
    const receipt = await readReceiptObject(context, key);
    if (!receipt) return;
    await writeStoredReceipt(db, receipt);
    if (receipt.pendingId && !(await readStoredReceipt(db, receipt.idDigest))?.pendingId) await store.destroy(key);
  });
  await dropFinishedErasureRequests(db);
  const waiting = await waitingRequests(db);
  for (const [key, request] of requests) if (!waiting.has(threadNameKey(request))) await store.destroy(key);
}

/** Records an erasure, and takes out of the catalog what an old backup still has of the thread. */
async function adoptTombstone(db: Database, tombstone: StoredTombstone): Promise<void> {
  const { digest, throughGeneration } = tombstone;
  await recordTombstone(db, { ...tombstone, finishedAt: tombstone.erasedAt });
  const archives = await archivesUnderPrefix(db, threadPrefix(digest));
  const erased = archives.filter(({ key }) => (parseThreadKey(key)?.generation ?? Infinity) <= throughGeneration);
  if (!erased[0]) return;
  const { schema, threadId } = erased[0];
  await db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    await dropArchives(tx, erased);
    if ((await readArchives(tx, schema, [threadId])).length > 0) return;
    // The rows are erased in a later step, which needs their labels to tell whether a hold covers them.
    const layout = await findLayout(tx, schema);
    const keepLabels = layout !== null && (await threadsWithRows(tx, layout, [threadId])).size > 0;
    await dropThreadFromCatalog(tx, schema, threadId, { keepLabels });
  });
}

/** Sets aside every object that would take an erasure further than this catalog has it. */
async function setAsideErasures(rebuild: Rebuild, fork: string): Promise<void> {
  const { context, report } = rebuild;
  const { db } = context;
  const waiting = await waitingRequests(db);
  const isKnown = async (key: string): Promise<boolean> => {
    const { tombstone, request } = await readErasureObject(context, key);
    if (tombstone) {
      const own = (await readTombstones(db, [tombstone.digest])).get(tombstone.digest);
      if (own && own.throughGeneration >= tombstone.throughGeneration) return true;
      rebuild.erasedElsewhere.add(tombstone.digest);
      return false;
    }
    if (request) {
      const own = waiting.get(threadNameKey(request));
      if (own && (own.overrideRetention || !request.overrideRetention)) return true;
      rebuild.erasedElsewhere.add(threadDigest(rebuild.identity.salt, request.schema, request.threadId));
      return false;
    }
    const receipt = await readReceiptObject(context, key);
    const own = receipt && (await readStoredReceipt(db, receipt.idDigest));
    return !receipt || (Boolean(own) && own?.pendingId === receipt.pendingId);
  };
  await forEachObject(rebuild, ERASURES_PREFIX, async (key) => {
    if (!(await isKnown(key))) await setAside(rebuild, key, fork);
  });
  if (report.fork) report.fork.erasures = rebuild.erasedElsewhere.size;
}

async function waitingRequests(db: Database): Promise<Map<string, ErasureRequest>> {
  return new Map((await readErasureRequests(db)).map((request) => [threadNameKey(request), request]));
}

/** An object that cannot be read keeps the catalog out of service: it may be the hold that stops an erasure. */
async function forEachObject(
  { store, report }: Rebuild,
  prefix: string,
  adopt: (key: string) => Promise<void>,
): Promise<void> {
  const keys: string[] = [];
  for await (const { key } of store.list(prefix)) if (!parseSetAsideKey(key)) keys.push(key);
  await pLimit(READS_AT_ONCE).map(keys, (key) =>
    adopt(key).catch((error: unknown) => {
      report.failed++;
      addProblem(report, { ...toProblem(error), key });
    }),
  );
}
