// The step of a rebuild that applies the journal's expiries. It comes before the archives: a new chat under an id may start
// again at generation 1, so an expired archive that was adopted could pass for its newest.

import { chunksOf, groupBy } from "../base/collections.js";
import { readArchives } from "../catalog/archives.js";
import { markForCleanup } from "../catalog/intents.js";
import { lockThreads } from "../catalog/locks.js";
import { readThreads } from "../catalog/threads.js";
import { expireInCatalog } from "../compliance/expire.js";
import type { Database } from "../db/database.js";
import { archiveOfLabelFile, forgottenKeyOf, THREADS_PREFIX } from "../store/layout.js";
import { readRecordedObjects } from "./catalog-queries.js";
import { readSuperseded } from "./drop-superseded.js";
import { ownEntryPages } from "./recover-journal.js";
import type { Rebuild } from "./report.js";

/** A page's threads are locked together. */
const KEYS_PER_PAGE = 200;
/** The journal's keys are held in memory while the store is listed. */
const KEYS_PER_LISTING = 500_000;

/** By an archive's key, the objects that go with it: itself, its forgotten mark and its label files. */
type StoredObjects = Map<string, string[]>;

/** An old backup still lists such archives, and they would pass for lost. An old copy of the store still has them. */
export async function dropExpired(rebuild: Rebuild): Promise<void> {
  const { db } = rebuild.context;
  const discard = async (keys: string[], stored: StoredObjects): Promise<void> => {
    for (const page of chunksOf(keys, KEYS_PER_PAGE)) {
      await dropRecords(db, page);
      const objects = page.flatMap((key) => stored.get(key) ?? []);
      if (objects.length > 0) await markForCleanup(db, objects);
    }
  };
  for await (const keys of keysInJournal(rebuild, "expire")) await discard(keys, await findStored(rebuild, keys));

  // The rows of a superseded archive have expired with its successor.
  const stored: StoredObjects = new Map();
  for await (const keys of keysInJournal(rebuild, "supersede"))
    for (const [key, objects] of await findStored(rebuild, keys)) stored.set(key, objects);
  const superseded = await readSuperseded(rebuild, (key) => stored.has(key));
  await discard(
    superseded.flatMap(({ key, expired }) => (expired ? key : [])),
    stored,
  );
}

async function* keysInJournal(rebuild: Rebuild, action: string): AsyncGenerator<string[]> {
  const keys: string[] = [];
  for await (const entries of ownEntryPages(rebuild, action)) {
    keys.push(...entries.map(({ details }) => String(details.key)));
    if (keys.length >= KEYS_PER_LISTING) yield keys.splice(0);
  }
  if (keys.length > 0) yield keys;
}

async function findStored({ store }: Rebuild, keys: string[]): Promise<StoredObjects> {
  const wanted = new Set(keys);
  const found: StoredObjects = new Map();
  for await (const { key } of store.list(THREADS_PREFIX)) {
    const archive = archiveOfLabelFile(key) ?? key;
    if (wanted.has(archive)) found.set(archive, [...(found.get(archive) ?? [forgottenKeyOf(archive)]), key]);
  }
  return found;
}

async function dropRecords(db: Database, expiredKeys: string[]): Promise<void> {
  const recorded = await readRecordedObjects(db, expiredKeys);
  for (const [schema, page] of groupBy(recorded.values(), (archive) => archive.schema)) {
    const keys = new Set(page.map(({ key }) => key));
    const threadIds = [...new Set(page.map(({ threadId }) => threadId))];
    await db.transaction(async (tx) => {
      await lockThreads(tx, schema, threadIds);
      const recordOf = await readThreads(tx, schema, threadIds);
      const archives = await readArchives(tx, schema, threadIds);
      const expiries = threadIds.map((threadId) => {
        const own = archives.filter((archive) => archive.threadId === threadId);
        const expiring = own.filter(({ key }) => keys.has(key));
        return { record: recordOf(threadId), expiring, kept: own.filter((archive) => !expiring.includes(archive)) };
      });
      await expireInCatalog(tx, schema, expiries);
    });
  }
}
