import { clearPause, setPause } from "../catalog/control.js";
import { appendJournal } from "../catalog/journal.js";
import { waitForCommits } from "../catalog/locks.js";
import { migrate } from "../catalog/migrate.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";

/** Once this returns, no process deletes a row until `resume`. It needs no store, since a broken store may be the reason. */
export async function pause({ db, author }: Context, reason: string): Promise<{ paused: true }> {
  await migrate(db);
  await db.transaction(async (tx) => {
    await setPause(tx, author.actor, reason);
    await appendJournal(tx, author, [{ action: "pause", note: reason }]);
  });
  // Commits that start from now on see the flag. This waits for those that had already looked.
  await waitForCommits(db);
  return { paused: true };
}

export async function resume(context: Context): Promise<{ paused: false; wasPaused: boolean }> {
  await requireCatalog(context);
  return context.db.transaction(async (tx) => {
    const wasPaused = await clearPause(tx);
    if (wasPaused) await appendJournal(tx, context.author, [{ action: "resume" }]);
    return { paused: false, wasPaused };
  });
}
