// A replica that lagged, a restored backup and a clone all have a catalog that is behind its store, and that cannot
// know it. These checks ask the store what has become of one thread since. They only list, and change nothing.

import { NotFoundError, RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ArchiveRecord } from "../catalog/archives.js";
import { unknownKeys } from "../catalog/archives.js";
import { isRebuilding, readStoreIdentity, recogniseServer } from "../catalog/control.js";
import { readErasedThrough } from "../catalog/erasures.js";
import type { ThreadName } from "../catalog/journal.js";
import { journalShowsForgotten } from "../catalog/journal.js";
import type { Sql } from "../db/database.js";
import {
  ERASURES_PREFIX,
  forgottenKeyOf,
  hasOneSalt,
  parseThreadKey,
  readMarker,
  threadDigest,
  threadPrefix,
} from "../store/layout.js";
import type { Store } from "../store/store.js";
import type { Context } from "./context.js";
import { beingRebuilt, compareWithStore, requireOwnMarker, requireStoreIdentity } from "./ownership.js";
import type { ReadContext } from "./read-archive.js";
import { generationInKey } from "./read-archive.js";

const REBUILD_HINT = "After a failover or a restored backup, run `coldthread rebuild`.";

interface AllowedDifferences {
  /** The caller means this very generation, newest or not. */
  evenIfOlder?: boolean;
  evenIfForgotten?: boolean;
}

/** Before an archive and its parents are restored: throws if the store has a tombstone, a forgotten mark or a generation that the catalog lacks. */
export async function refuseIfCatalogBehind(
  context: Pick<ReadContext, "db" | "store">,
  archives: [ArchiveRecord, ...ArchiveRecord[]],
  { evenIfOlder, evenIfForgotten }: AllowedDifferences = {},
): Promise<void> {
  const { db } = context;
  const [archive] = archives;
  const store = await context.store();
  const digest = threadDigest((await requireStoreIdentity(context)).salt, archive.schema, archive.threadId);
  const [keys, erasures] = await Promise.all([keysUnder(store, threadPrefix(digest)), erasureKeys(store, digest)]);
  const thread = `Thread ${quoted(archive.threadId)}`;
  if (await hasUnknownTombstone(db, digest, erasures)) throw erasedInStore(archive);

  const generation = generationInKey(archive);
  const later = keys.filter((key) => (parseThreadKey(key)?.generation ?? 0) > generation);
  const laterArchives = await unknownKeys(
    db,
    later.filter((key) => !parseThreadKey(key)?.isMark),
  );
  const marks = [...archives.map(({ key }) => key), ...laterArchives].map(forgottenKeyOf);
  // A mark is no news if the journal shows the deletion: a process that may not write to the store leaves the mark
  // there when it restores a forgotten thread.
  if (!evenIfForgotten && marks.some((mark) => keys.includes(mark)) && !(await journalShowsForgotten(db, digest))) {
    throw new RefusedError(`${thread} was deleted by its user, which this database does not know`, {
      hint: REBUILD_HINT,
    });
  }
  for (const key of evenIfOlder ? [] : laterArchives) {
    // An upload that was never committed may have been removed, with its intent, since the listing.
    if (!(await store.inspect({ key }))) continue;
    const message = `${thread} has a newer generation in the store than this database knows`;
    if (!keys.includes(archive.key)) throw new RefusedError(message, { hint: REBUILD_HINT });
    throw new RefusedError(message, {
      hint: `${REBUILD_HINT} In a clone, an operator can restore the older one, generation ${archive.generation}.`,
      cliHint: `${REBUILD_HINT} In a clone, restore the older one with --generation ${archive.generation}.`,
    });
  }
}

/** Whether the catalog lacks nothing that the store has, so that many threads can be restored without a look at each. */
export async function catalogIsCurrent(context: Context): Promise<boolean> {
  const { db } = context;
  if (!(await recogniseServer(db, db.route)).continuous || (await isRebuilding(db))) return false;
  return !(await compareWithStore(db, await context.store())).catalogBehind;
}

/** Before a thread is read. Live threads need no store on a server that has not changed since it last owned it. */
export async function refuseIfErasedInStore(context: Context, thread: ThreadName): Promise<void> {
  await (await openErasureCheck(context))(thread);
}

/** `refuseIfErasedInStore` for many threads. The function that it returns asks Postgres only about erased ones. */
export async function openErasureCheck(context: Context): Promise<(thread: ThreadName) => Promise<void>> {
  const { db, settings } = context;
  const trusted = !settings.store || ((await recogniseServer(db, db.route)).unchanged && !(await isRebuilding(db)));
  const identity = trusted ? null : await readStoreIdentity(db);
  if (!identity) return async () => {};
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  return async (thread) => {
    const digest = threadDigest(identity.salt, thread.schema, thread.threadId);
    if (await hasUnknownTombstone(db, digest, await erasureKeys(store, digest))) throw erasedInStore(thread);
  };
}

/** For a thread with no rows that a catalog in mid-rebuild does not know: throws unless the store has no archive of it either. */
export async function requireNewThread(context: Context, { schema, threadId }: ThreadName): Promise<void> {
  const identity = await requireStoreIdentity(context);
  if (!hasOneSalt(identity)) throw beingRebuilt();
  const keys = await keysUnder(await context.store(), threadPrefix(threadDigest(identity.salt, schema, threadId)));
  if (keys.some((key) => parseThreadKey(key))) throw beingRebuilt();
}

function erasureKeys(store: Store, digest: string): Promise<string[]> {
  return keysUnder(store, `${ERASURES_PREFIX}${digest}/`);
}

async function hasUnknownTombstone(sql: Sql, digest: string, keys: string[]): Promise<boolean> {
  const erasedThrough = Math.max(0, ...keys.map((key) => Number(/\/(\d+)\.tombstone$/.exec(key)?.[1] ?? 0)));
  return erasedThrough > 0 && erasedThrough > (await readErasedThrough(sql, [digest]))(digest);
}

function erasedInStore({ threadId }: ThreadName): NotFoundError {
  return new NotFoundError(`Thread ${quoted(threadId)} has been erased, which this database does not know`, {
    hint: REBUILD_HINT,
  });
}

async function keysUnder(store: Store, prefix: string): Promise<string[]> {
  const keys: string[] = [];
  for await (const { key } of store.list(prefix)) keys.push(key);
  return keys;
}
