import pLimit from "p-limit";
import { readArchives } from "../../catalog/archives.js";
import { recordErasureRequest } from "../../catalog/erasures.js";
import { adoptHolds } from "../../catalog/holds.js";
import { lockThreads } from "../../catalog/locks.js";
import {
  dropSettledRequests,
  expiredAsJournalled,
  extendAsJournalled,
  releaseAsJournalled,
} from "../../catalog/obligations.js";
import { readThreads } from "../../catalog/threads.js";
import type { Database } from "../../db/database.js";
import { toProblem } from "../../errors.js";
import { ERASURES_PREFIX, HOLDS_PREFIX } from "../../store/object-names.js";
import { adoptReceipt } from "../erasing/records.js";
import { readStoredErasure } from "../erasing/stored.js";
import { retire } from "../expiring/retire.js";
import { readStoredHold } from "../holding/stored.js";
import { adoptTombstone } from "./erased.js";
import { addProblem, type Rebuild } from "./report.js";

const READS_AT_ONCE = 16;

/** Brings back holds and erasures. It comes before the archives, so that an erased thread's are never adopted. */
export async function adoptObligations(rebuild: Rebuild): Promise<void> {
  const { context, report } = rebuild;
  const { db } = context;
  await eachObject(rebuild, HOLDS_PREFIX, async (key) => {
    const hold = await readStoredHold(context, key);
    if (!hold) return;
    await adoptHolds(db, [hold]);
    report.holds++;
  });
  await releaseAsJournalled(db);
  await eachObject(rebuild, ERASURES_PREFIX, async (key) => {
    const { tombstone, request } = await readStoredErasure(context, key);
    if (tombstone) await adoptTombstone(db, tombstone);
    if (request) await recordErasureRequest(db, request);
    await adoptReceipt(context, key);
  });
  await dropSettledRequests(db);
  await dropExpired(db);
}

/** For the archives that have just been adopted: their headers know of no extension and no expiry. */
export async function followJournal({ context }: Rebuild): Promise<void> {
  await dropExpired(context.db);
  await extendAsJournalled(context.db);
}

/** One that cannot be read keeps the catalog out of service: it may be the hold that stops an erasure. */
async function eachObject(
  { store, report }: Rebuild,
  prefix: string,
  adopt: (key: string) => Promise<void>,
): Promise<void> {
  const keys: string[] = [];
  for await (const { key } of store.list(prefix)) keys.push(key);
  await pLimit(READS_AT_ONCE).map(keys, (key) =>
    adopt(key).catch((error: unknown) => {
      report.failed++;
      addProblem(report, { ...toProblem(error), key });
    }),
  );
}

/** An old backup still lists them, and they would pass for lost. */
async function dropExpired(db: Database): Promise<void> {
  for (let page = await expiredAsJournalled(db); page[0]; page = await expiredAsJournalled(db)) {
    const { schema } = page[0];
    const keys = new Set(page.map(({ key }) => key));
    const threadIds = [...new Set(page.filter((archive) => archive.schema === schema).map(({ threadId }) => threadId))];
    await db.transaction(async (tx) => {
      await lockThreads(tx, schema, threadIds);
      const recordOf = await readThreads(tx, schema, threadIds);
      const archives = await readArchives(tx, schema, threadIds);
      const retirements = threadIds.map((threadId) => {
        const own = archives.filter((archive) => archive.threadId === threadId);
        const going = own.filter(({ key }) => keys.has(key));
        return { record: recordOf(threadId), going, staying: own.filter((archive) => !going.includes(archive)) };
      });
      await retire(tx, schema, retirements);
    });
  }
}
