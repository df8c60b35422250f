import { readPause } from "../catalog/pause.js";
import { readLayout } from "../checkpoints/layout.js";
import { fromProblem } from "../errors.js";
import type { Context } from "./context.js";
import { claimStoreOnce } from "./forget.js";
import { copyLiveThreads } from "./holding/copies.js";
import { readCover } from "./holding/coverage.js";

/**
 * For a wrapper whose saver is about to remove some of a thread's rows: archives them all, and removes none.
 * Returns whether the saver may go on, which it may not under a hold or a pause.
 */
export async function preserve(context: Context, threadId: string): Promise<boolean> {
  const { db, settings } = context;
  const { schema } = settings;
  await claimStoreOnce(context);
  const layout = await readLayout(db, schema);
  const mustStay = await db.transaction(async (tx) => {
    const coverOf = await readCover(tx, settings, { schema, layout, hasCatalog: true }, [threadId]);
    return coverOf(threadId).holds.length > 0 || (await readPause(tx)) !== null;
  });
  if (mustStay) return false;
  for (const outcome of await copyLiveThreads(context, layout, [threadId])) {
    if (outcome.result === "failed") throw fromProblem(outcome.problem);
  }
  return true;
}
