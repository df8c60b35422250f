import pLimit from "p-limit";
import { NotFoundError, RefusedError } from "../base/errors.js";
import {
  abandonedIntents,
  clearPendingObjectLocks,
  dropIntents,
  type IntentOutcomes,
  readPendingObjectLocks,
  resolveIntents,
} from "../catalog/intents.js";
import type { Context } from "./context.js";
import { requireOwnStore } from "./ownership.js";

const INTENTS_PER_PAGE = 200;

/**
 * Removes the objects and unfinished uploads of processes that died, and returns how many keys that was. It goes by
 * the intents alone, so it never touches an object that it cannot account for.
 */
export async function removeAbandonedUploads(context: Context): Promise<number> {
  let removed = 0;
  for (let after = ""; ; ) {
    const keys = [...(await abandonedIntents(context.db, after, INTENTS_PER_PAGE))];
    if (keys.length === 0) return removed;
    removed += await removeLeftovers(context, await resolveIntents(context.db, keys), { final: true });
    after = keys.at(-1) ?? "";
  }
}

/** Until it is `final`, an upload that timed out may yet land, so a doomed intent is kept for a second visit. */
export async function removeLeftovers(
  context: Context,
  { committed, doomed }: IntentOutcomes,
  { final }: { final: boolean },
): Promise<number> {
  await dropIntents(context.db, [...committed]);
  const store = await context.store();
  // A database that has taken the store over since this work began may have adopted these objects.
  if (doomed.size > 0) await requireOwnStore(context);
  const removed: string[] = [];
  let lastError: unknown;
  await pLimit(16).map(doomed, async (key) => {
    // A store that is down would otherwise cost a full round of retries for every key.
    if (lastError !== undefined && removed.length === 0) return;
    try {
      await store.remove(key);
      removed.push(key);
    } catch (error) {
      // Under Object Lock an upload cannot go before its intent has run out.
      if (!(error instanceof RefusedError)) lastError = error;
    }
  });
  if (final) await dropIntents(context.db, removed);
  if (lastError !== undefined) throw lastError;
  return removed.length;
}

// A lock cannot be taken back, and an upload may never be committed. So an upload is locked only for as long as its
// intent lasts. The commit records that the full lock is owed, and it is set right afterwards, or by the next sweep.
const LOCKS_PER_PAGE = 200;

/** Sets the locks that are owed on these keys, or on all. Throws if some could not be set; they stay owed. */
export async function setPendingLocks(context: Context, keys?: string[]): Promise<void> {
  let failure: { error: unknown } | undefined;
  for (let after = ""; ; ) {
    const owed = await readPendingObjectLocks(context.db, { keys, after, limit: LOCKS_PER_PAGE });
    if (owed.length === 0) break;
    const store = await context.store();
    const settled: string[] = [];
    await pLimit(16).map(owed, async ({ key, versionId, mode, until }) => {
      try {
        await store.extendLock({ key, versionId }, { mode, until });
        settled.push(key);
      } catch (error) {
        // It was erased meanwhile, or is lost, which is for `verify` to say.
        if (error instanceof NotFoundError) settled.push(key);
        else failure = { error };
      }
    });
    await clearPendingObjectLocks(context.db, settled);
    if (settled.length === 0 || owed.length < LOCKS_PER_PAGE) break;
    after = owed.at(-1)?.key ?? "";
  }
  if (failure) throw failure.error;
}
