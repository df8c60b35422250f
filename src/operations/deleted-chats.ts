import pLimit from "p-limit";
import { readArchives } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { tryLockThreads } from "../catalog/locks.js";
import { readPause } from "../catalog/pause.js";
import { dropNotesOfDeleted } from "../catalog/savers.js";
import { hiddenThreadIds, setStatuses, startedAnew, unarchivedThreadIds } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/presence.js";
import { chunksOf, groupBy } from "../chunks.js";
import type { Context } from "./context.js";
import { eraseForgotten, forget, markForgotten } from "./forget.js";
import { newestOf } from "./reading/chain.js";
import { deletedByApplication } from "./reading/deleted.js";
import { waitingOnStore } from "./storage/timeouts.js";

// An application that is not wrapped deletes a chat with a plain DELETE. Where rows were left, that shows.

const PAGE = 1000;
/** So many at once are more likely a truncated table than users' wishes, so they are marked but not erased. */
const MOST_ERASED = 100;

/** Treats each such deletion as `forget`, and removes the rows that a pause had kept. Returns how many chats that was. */
export async function noticeDeletedChats(context: Context, layout: Layout, signal?: AbortSignal): Promise<number> {
  const { db, settings, log } = context;
  const { schema } = layout;
  const noticed: string[] = [];
  for (let after: string | undefined, more = true; more && !signal?.aborted; ) {
    const ids = await unarchivedThreadIds(db, schema, { after, limit: PAGE });
    [after, more] = [ids.at(-1), ids.length === PAGE];
    const suspects = await db.transaction((tx) => deletedByApplication(tx, layout, ids), { snapshot: true });
    for (const some of chunksOf([...suspects], settings.limits.batchThreads))
      noticed.push(...(await markDeleted(context, layout, some)));
  }
  if (settings.retention.onForget === "erase") {
    if (noticed.length > MOST_ERASED)
      log.warn(
        { threads: noticed.length },
        "Many threads have lost their rows at once. They are forgotten, and not erased",
      );
    else for (const threadId of noticed) await eraseForgotten(context, { schema, threadId }, { mayWait: true });
  }
  for (const threadId of (await readPause(db)) ? [] : await hiddenThreadIds(db, schema)) {
    const stillHidden = await db.transaction(
      async (tx) =>
        (await threadsWithRows(tx, layout, [threadId])).size > 0 && !(await startedAnew(tx, schema, threadId)),
    );
    if (stillHidden) await forget(context, threadId, schema, { hide: true });
  }
  await db.transaction((tx) => dropNotesOfDeleted(tx, layout));
  return noticed.length;
}

/** The store learns first, so that no crash leaves a chat forgotten in the catalog alone. */
function markDeleted(context: Context, layout: Layout, threadIds: string[]): Promise<string[]> {
  const { schema } = layout;
  return context.db.transaction(async (tx) => {
    const deleted = await deletedByApplication(tx, layout, [...(await tryLockThreads(tx, schema, threadIds))]);
    const all = groupBy(await readArchives(tx, schema, [...deleted]), ({ threadId }) => threadId);
    const newest = [...all.values()].flatMap((archives) => newestOf(archives) ?? []);
    await pLimit(16).map(newest, (archive) => markForgotten(context, archive));
    await setStatuses(
      tx,
      schema,
      newest.map(({ threadId, generation }) => ({ threadId, generation, status: "forgotten" })),
    );
    await appendJournal(
      tx,
      context.author,
      newest.map(({ threadId, generation }) => ({
        action: "forget",
        thread: { schema, threadId },
        details: { generation, noticed: true },
      })),
    );
    return newest.map(({ threadId }) => threadId);
  }, waitingOnStore(context.settings));
}
