// The step of a rebuild that applies the journal's `supersede` entries. Those alone destroy nothing: a superseded archive
// that is in the store is adopted like any other.

import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { DamagedError, KeyError, NotReadyError } from "../base/errors.js";
import { dropArchives } from "../catalog/archives.js";
import { cancelledIntents, dropIntents } from "../catalog/intents.js";
import type { Sql } from "../db/database.js";
import { headerOpenerOf } from "../format/age.js";
import { readArchive } from "../format/archive.js";
import { parseThreadKey } from "../store/layout.js";
import { readRecordedObjects } from "./catalog-queries.js";
import { ownEntryPages } from "./recover-journal.js";
import type { Rebuild } from "./report.js";

const KEYS_AT_ONCE = 16;
const KEYS_PER_PAGE = 200;

/** A superseded archive that is still there: as a record, for a clean-up, or in the store. */
interface Superseded {
  key: string;
  /** The keys of the archive that superseded it, of the one that superseded that, and so on. */
  successors: string[];
  /** One of those has expired, and so have its rows. */
  expired: boolean;
}

/**
 * An old backup lists archives that have been superseded since, and they would pass for lost. An old copy of the store
 * may have them and lack their successors, and then no clean-up may remove them. This comes before the archives.
 */
export async function dropSuperseded(rebuild: Rebuild): Promise<void> {
  const { context, store } = rebuild;
  const { db } = context;
  await dropLostFolds(rebuild);
  const newestSound = async (keys: string[]): Promise<string | undefined> => {
    for (const key of keys.toReversed()) if (await isStoredAndUndamaged(rebuild, key)) return key;
    return undefined;
  };
  const superseded = (await readSuperseded(rebuild)).filter(({ expired }) => !expired);
  await pLimit(KEYS_AT_ONCE).map(superseded, async ({ key, successors }) => {
    const successor = await newestSound(successors);
    if (!successor) return dropIntents(db, [key]);
    const record = (await readRecordedObjects(db, [key])).get(key);
    // A fold needs the generation of the archive that it replaced.
    const isReplaced = parseThreadKey(successor)?.generation === record?.generation;
    if (record && (isReplaced || !(await store.inspect({ key })))) await dropArchives(db, [record]);
  });
}

/**
 * An old copy of the store may lack a fold, and have the archives that it was made of. Nothing is lost then, so the
 * fold's record gives its generation back to the archive that it replaced.
 */
async function dropLostFolds(rebuild: Rebuild): Promise<void> {
  const { db } = rebuild.context;
  const sourcesByFold = await readFoldSources(rebuild);
  const soundAmong = async (keys: string[]): Promise<number> =>
    (await pLimit(1).map(keys, (key) => isStoredAndUndamaged(rebuild, key))).filter(Boolean).length;
  for (const keys of chunksOf([...sourcesByFold.keys()], KEYS_PER_PAGE)) {
    await pLimit(KEYS_AT_ONCE).map((await readRecordedObjects(db, keys)).values(), async (fold) => {
      const { replaced = [], earlier = [] } = sourcesByFold.get(fold.key) ?? {};
      if (replaced.length === 0 || (await rebuild.store.inspect({ key: fold.key }))) return;
      // Its sources would come back with their own, earlier dates.
      if (await wasExtended(db, fold.key)) return;
      if ((await soundAmong(replaced)) > 0 && (await soundAmong(earlier)) === earlier.length)
        await dropArchives(db, [fold]);
    });
  }
}

/** The keys of what an archive has superseded. A long chain is folded in rounds, each of which replaces the last. */
interface FoldSources {
  /** Of its own generation. Only a fold has any. */
  replaced: string[];
  earlier: string[];
}

/** By the key of each archive that has superseded others, and that nothing has superseded. */
async function readFoldSources(rebuild: Rebuild): Promise<Map<string, FoldSources>> {
  const sourcesByFold = new Map<string, FoldSources>();
  for await (const entries of ownEntryPages(rebuild, "supersede")) {
    for (const { details } of entries) {
      const [key, by] = [String(details.key), String(details.by)];
      const sources = sourcesByFold.get(by) ?? { replaced: [], earlier: [] };
      if (details.generation === details.byGeneration) {
        const { replaced = [], earlier = [] } = sourcesByFold.get(key) ?? {};
        sources.replaced.push(key, ...replaced);
        sources.earlier.push(...earlier);
      } else sources.earlier.push(key);
      sourcesByFold.set(by, sources).delete(key);
    }
  }
  return sourcesByFold;
}

async function wasExtended(sql: Sql, key: string): Promise<boolean> {
  const entries = await sql.query(
    "select from coldthread.journal where thread_digest = $1 and action = 'extend' and details->'keys' ? $2",
    [parseThreadKey(key)?.digest, key],
  );
  return entries.length > 0;
}

/** An object that is cold, or that no key opens, may well be sound. The step that adopts it reports that. */
async function isStoredAndUndamaged({ context, store }: Rebuild, key: string): Promise<boolean> {
  try {
    const download = await store.download({ key });
    if (download) await readArchive(download.body, {}, { openHeader: headerOpenerOf(context.settings) });
    return download !== null;
  } catch (error) {
    if (error instanceof DamagedError) return false;
    if (error instanceof NotReadyError || error instanceof KeyError) return true;
    throw error;
  }
}

/** Follows each one through the journal, where an archive is superseded or expires after it has superseded others. */
export async function readSuperseded(rebuild: Rebuild, isStored?: (key: string) => boolean): Promise<Superseded[]> {
  const { db } = rebuild.context;
  const found = new Map<string, Superseded>();
  const bySuccessor = new Map<string, Set<Superseded>>();
  for await (const entries of ownEntryPages(rebuild, "supersede")) {
    const links = entries.map(({ details }) => ({ key: String(details.key), by: String(details.by) }));
    const keys = links.map(({ key }) => key);
    const [recorded, markedForCleanup] = [await readRecordedObjects(db, keys), await cancelledIntents(db, keys)];
    for (const { key, by } of links) {
      if (!found.has(key) && (recorded.has(key) || markedForCleanup.has(key) || isStored?.(key)))
        found.set(key, { key, successors: [], expired: false });
      for (const superseded of [found.get(key) ?? [], ...(bySuccessor.get(key) ?? [])].flat()) {
        superseded.successors.push(by);
        bySuccessor.set(by, (bySuccessor.get(by) ?? new Set<Superseded>()).add(superseded));
      }
    }
  }
  for await (const entries of found.size > 0 ? ownEntryPages(rebuild, "expire") : []) {
    for (const { details } of entries) {
      // An older store may have put an archive back into use, and the thread's later archives then need it.
      const kept: unknown[] = Array.isArray(details.kept) ? details.kept : [];
      for (const superseded of bySuccessor.get(String(details.key)) ?? [])
        superseded.expired ||= !kept.includes(superseded.key);
    }
  }
  return [...found.values()];
}
