import { tryShareThreads } from "../../catalog/locks.js";
import { readThreads } from "../../catalog/threads.js";
import type { Layout } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { chunksOf } from "../../chunks.js";
import type { Database } from "../../db/database.js";
import type { Sql } from "../../db/sql.js";

// A sweep holds ids that it saw a while ago. It must not write one down again after its thread has been erased.

const LOCKS_AT_ONCE = 200;

/** Those that still have rows or an archive, in the order given. */
export async function notErased(sql: Sql, layout: Layout, threadIds: string[]): Promise<string[]> {
  const live = await threadsWithRows(sql, layout, threadIds);
  if (live.size === threadIds.length) return threadIds;
  const recordOf = await readThreads(sql, layout.schema, threadIds);
  return threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0);
}

/** Gives `write` the threads that have not been erased, and cannot be until it has committed. */
export async function unlessErased(
  db: Database,
  layout: Layout,
  threadIds: string[],
  write: (sql: Sql, threadIds: string[]) => Promise<void>,
): Promise<void> {
  for (const some of chunksOf(threadIds, LOCKS_AT_ONCE)) {
    await db.transaction(async (tx) => {
      const known = await notErased(tx, layout, await tryShareThreads(tx, layout.schema, some));
      if (known.length > 0) await write(tx, known);
    });
  }
}
