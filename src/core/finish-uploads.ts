// Finishes uploads after their commit, or their failure: removes unused objects, and locks committed ones in full.

import pLimit from "p-limit";
import { NotFoundError, RefusedError, toProblem } from "../base/errors.js";
import { readPause } from "../catalog/control.js";
import {
  abandonedIntents,
  clearPendingObjectLocks,
  dropIntents,
  INTENT_HOURS,
  type IntentOutcomes,
  readPendingObjectLocks,
  resolveIntents,
} from "../catalog/intents.js";
import { vacuumCatalog } from "../catalog/vacuum.js";
import type { Database } from "../db/database.js";
import { HOUR } from "../settings/units.js";
import type { Context } from "./context.js";
import { publishJournal } from "./journal.js";
import { requireOwnStore } from "./ownership.js";

const REQUESTS_AT_ONCE = 16;
const INTENTS_PER_PAGE = 200;
const LOCKS_PER_PAGE = 200;
const INTENTS_PER_VACUUM = 200;

const droppedSinceVacuum = new WeakMap<Database, number>();

/**
 * Removes the objects and unfinished uploads of processes that died, and returns how many keys that was. It removes an
 * object only by its intent, so it never touches one that it cannot account for.
 */
export async function removeAbandonedUploads(context: Context): Promise<number> {
  await (await context.store()).removeUnfinished?.(new Date(Date.now() - INTENT_HOURS * HOUR));
  let removed = 0;
  for (let after = ""; ; ) {
    const keys = [...(await abandonedIntents(context.db, after, INTENTS_PER_PAGE))];
    // Among them are archives that have been superseded or have expired. A rebuild must learn why those are gone.
    if (keys.length === 0 || (await readPause(context.db))) return removed;
    if (after === "") await publishJournal(context);
    removed += await removeLeftovers(context, await resolveIntents(context.db, keys), { final: true });
    after = keys.at(-1) ?? "";
  }
}

/**
 * Removes the objects of intents that were not committed, and returns how many. An upload that timed out may still
 * appear, so unless this is `final` those intents are kept for a later clean-up.
 */
export async function removeLeftovers(
  context: Context,
  { committed, doomed }: IntentOutcomes,
  { final }: { final: boolean },
): Promise<number> {
  await dropIntents(context.db, [...committed]);
  await vacuumIntents(context, committed.size);
  const store = await context.store();
  // A database that has taken the store over since this work began may have adopted these objects.
  if (doomed.size > 0) await requireOwnStore(context);
  const removed: string[] = [];
  let lastError: unknown;
  await pLimit(REQUESTS_AT_ONCE).map(doomed, async (key) => {
    // A store that is down would otherwise cost a full round of retries for every key.
    if (lastError !== undefined && removed.length === 0) return;
    try {
      await store.remove(key);
      removed.push(key);
    } catch (error) {
      // Under Object Lock an upload cannot be removed before its intent has run out.
      if (!(error instanceof RefusedError)) lastError = error;
    }
  });
  if (final) await dropIntents(context.db, removed);
  if (lastError !== undefined) throw lastError;
  return removed.length;
}

/** Lets the next batches' intents take the room of those that were dropped. */
async function vacuumIntents({ db, log }: Context, dropped: number): Promise<void> {
  const dead = (droppedSinceVacuum.get(db) ?? 0) + dropped;
  droppedSinceVacuum.set(db, dead < INTENTS_PER_VACUUM ? dead : 0);
  if (dead < INTENTS_PER_VACUUM) return;
  await vacuumCatalog(db, ["intents"]).catch((error: unknown) => {
    log.warn({ error: toProblem(error).message }, "The catalog was not vacuumed");
  });
}

/**
 * Extends the Object Lock of these committed archives, or of all that need it, to their full retention. A lock cannot
 * be taken back, so an upload is locked only until its intent ends, and the commit records the full lock as pending.
 * Throws if some could not be set; they stay pending for the next sweep.
 */
export async function setPendingLocks(context: Context, keys?: string[]): Promise<void> {
  let failure: { error: unknown } | undefined;
  for (let after = ""; ; ) {
    const pending = await readPendingObjectLocks(context.db, { keys, after, limit: LOCKS_PER_PAGE });
    if (pending.length === 0) break;
    const store = await context.store();
    const finished: string[] = [];
    await pLimit(REQUESTS_AT_ONCE).map(pending, async ({ key, versionId, mode, until }) => {
      try {
        await store.extendLock({ key, versionId }, { mode, until });
        finished.push(key);
      } catch (error) {
        // It was erased meanwhile, or is lost, which is for `verify` to say.
        if (error instanceof NotFoundError) finished.push(key);
        else failure = { error };
      }
    });
    await clearPendingObjectLocks(context.db, finished);
    if (finished.length === 0 || pending.length < LOCKS_PER_PAGE) break;
    after = pending.at(-1)?.key ?? "";
  }
  if (failure) throw failure.error;
}
