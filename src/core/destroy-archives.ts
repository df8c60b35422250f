// Destroys archives that are no longer wanted: first in the catalog, which must never point at a missing object, and
// after the commit in the store.

import pLimit from "p-limit";
import { groupBy } from "../base/collections.js";
import { type ArchiveRecord, dropArchives } from "../catalog/archives.js";
import { dropIntents, markForCleanup } from "../catalog/intents.js";
import { labelFilesOf } from "../catalog/labels.js";
import type { Sql } from "../db/database.js";
import { THREADS_PREFIX } from "../store/layout.js";
import type { Context } from "./context.js";

const THREADS_AT_ONCE = 16;

/**
 * Takes archives out of the catalog, and returns the keys to destroy: theirs, their label files' and `otherKeys`. If the
 * caller dies, a sweep's clean-up destroys those. The caller has each thread's lock.
 */
export async function retireArchives(tx: Sql, archives: ArchiveRecord[], otherKeys: string[] = []): Promise<string[]> {
  const archiveKeys = archives.map(({ key }) => key);
  const keys = [...archiveKeys, ...(await labelFilesOf(tx, archiveKeys)), ...otherKeys];
  await dropArchives(tx, archives);
  await markForCleanup(tx, keys);
  return keys;
}

/**
 * Destroys every version of these keys, with two listings for each thread. Returns the error for each that stays, which
 * a sweep's clean-up tries again. Call `publishJournal` first: it checks that the store is this catalog's, and tells a
 * rebuild from an old backup why the objects are gone.
 */
export async function destroyRetired(context: Context, keys: string[]): Promise<Map<string, unknown>> {
  const errors = new Map<string, unknown>();
  if (keys.length === 0) return errors;
  const store = await context.store();
  const uploads = listThreadUploads(context);
  const folders = groupBy(keys, (key) => key.slice(0, key.lastIndexOf("/") + 1));
  await pLimit(THREADS_AT_ONCE).map(folders, async ([folder, retired]) => {
    try {
      // By exact key, since a new conversation under the id may have been archived beside these by now.
      const { remaining } = await store.destroy(folder, {
        only: (key) => retired.includes(key),
        uploads: await uploads,
      });
      // `remove` says why an object stays, or finds that only the provider's own soft delete keeps it.
      for (const key of new Set(remaining.map(({ key }) => key)))
        await store.remove(key).catch((error: unknown) => errors.set(key, error));
    } catch (error) {
      for (const key of retired) errors.set(key, error);
    }
  });
  await dropIntents(
    context.db,
    keys.filter((key) => !errors.has(key)),
  );
  return errors;
}

/** The keys of all threads that have an unfinished upload. There are few, so one request serves a whole command. */
export async function listThreadUploads(context: Context): Promise<string[]> {
  return (await (await context.store()).listUploads?.(THREADS_PREFIX)) ?? [];
}
