import pLimit from "p-limit";
import { z } from "zod";
import {
  dropHolds,
  type Hold,
  markMirrored,
  markStored,
  readThreadHolds,
  unmirroredThreads,
  unsyncedHolds,
} from "../../catalog/holds.js";
import { lockThread } from "../../catalog/locks.js";
import { NotFoundError } from "../../errors.js";
import { HOLDS_PREFIX, threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { publishJournal } from "../journal/publish.js";
import { storeIdentity } from "../storage/ownership.js";
import { readRecord, writeRecord } from "../storage/stored-records.js";
import { waitingOnStore } from "../storage/timeouts.js";

const OBJECTS_AT_ONCE = 16;

const storedHold = z.object({
  id: z.uuid(),
  schema: z.string(),
  threadId: z.string().nullable(),
  filter: z.record(z.string(), z.string()).nullable(),
  filterId: z.uuid().nullable(),
  case: z.string(),
  reason: z.string(),
  placedBy: z.string(),
  placedAt: z.coerce.date(),
});

/** Brings the store up to date with the catalog's holds. Any later call finishes what a killed one left. */
export async function publishHolds(context: Context): Promise<void> {
  const { db } = context;
  const { salt } = await storeIdentity(context);
  const store = await context.store();
  const limit = pLimit(OBJECTS_AT_ONCE);
  for (let holds = await unsyncedHolds(db); holds.length > 0; holds = await unsyncedHolds(db)) {
    const placed = holds.filter(({ released }) => !released);
    await limit.map(placed, (hold) => storeHold(context, salt, hold));
    await markStored(
      db,
      placed.map(({ id }) => id),
    );
    const released = holds.filter(({ released }) => released);
    if (released.length === 0) continue;
    // First, so that a rebuild can tell a released hold from one that an old backup alone knows of.
    await publishJournal(context);
    await limit.map(released, (hold) => store.destroy(holdKey(salt, hold)));
    await dropHolds(
      db,
      released.map(({ id }) => id),
    );
  }
  await mirrorHolds(context);
}

export function storeHold(context: Context, salt: string, hold: Hold): Promise<void> {
  return writeRecord(context, holdKey(salt, hold), storedHold, hold);
}

export function readStoredHold(context: Context, key: string): Promise<Hold | null> {
  return readRecord(context, key, storedHold);
}

/** Under the thread's digest, where its erasure will find it. */
export function holdsPrefix(digest: string): string {
  return `${HOLDS_PREFIX}${digest}/`;
}

export function holdKey(salt: string, { id, schema, threadId }: Hold): string {
  return `${holdsPrefix(threadId === null ? "filters" : threadDigest(salt, schema, threadId))}${id}.json`;
}

/** With Object Lock, the archives of a held thread have the store's own legal hold. */
async function mirrorHolds(context: Context): Promise<void> {
  const { db, settings } = context;
  const store = await context.store();
  const locking = settings.retention.objectLock !== "off";
  await pLimit(settings.limits.concurrency).map(await unmirroredThreads(db, locking), (thread) =>
    db.transaction(async (tx) => {
      // Otherwise a release could lift what a newer hold has just set.
      await lockThread(tx, thread.schema, thread.threadId);
      const held = (await readThreadHolds(tx, thread.schema, [thread.threadId])).length > 0;
      if (held && !locking) return;
      for (const object of await markMirrored(tx, thread, held)) {
        await store.setLegalHold(object, held).catch((error: unknown) => {
          // That it is lost is for `verify` to say. It must not stop every later hold and sweep.
          if (!(error instanceof NotFoundError)) throw error;
        });
      }
    }, waitingOnStore(settings)),
  );
}
