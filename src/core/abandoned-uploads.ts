import pLimit from "p-limit";
import { RefusedError } from "../base/errors.js";
import { abandonedIntents, dropIntents, type IntentOutcomes, resolveIntents } from "../catalog/intents.js";
import type { Context } from "./context.js";
import { requireOwnStore } from "./ownership.js";

const PAGE = 200;

/**
 * Removes the objects and unfinished uploads of processes that died, and returns how many keys that was. It goes by
 * the intents alone, so it never touches an object that it cannot account for.
 */
export async function cleanUp(context: Context): Promise<number> {
  let removed = 0;
  for (let after = ""; ; ) {
    const keys = [...(await abandonedIntents(context.db, after, PAGE))];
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
