// An application with no wrapper deletes a thread with a plain DELETE. A sweep notices that in a thread that has an
// archive and should have rows. A table that is being reloaded looks the same, so the forgotten mark is taken back if
// the rows return, and a large loss is not erased.

import pLimit from "p-limit";
import { chunksOf, groupBy } from "../base/collections.js";
import { readArchives, readCurrentArchives } from "../catalog/archives.js";
import { appendJournal, dropSavedNames, savedNamesAfter } from "../catalog/journal.js";
import { dropNotedThreads, idleNotedThreadIds } from "../catalog/labels.js";
import { tryLockThreads } from "../catalog/locks.js";
import { forgottenThreadsWithRows, setStatuses, threadsToCheckForDeletion } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import { isShallow } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { eraseForgotten, forget, requestErasureOfForgotten, writeForgottenMarks } from "../compliance/forget.js";
import type { Context } from "../core/context.js";
import { storeWaitTimeouts } from "../core/context.js";
import { deletedByApplication, reloadedThreads, stillForgotten } from "../core/deleted-threads.js";
import { addUnfinishedThread, failed, skipped } from "../core/outcomes.js";
import { newestOf } from "../core/read-archive.js";
import { forgottenKeyOf } from "../store/layout.js";
import type { SweepReport } from "./report.js";

const IDS_PER_PAGE = 1000;
const MAX_ERASED_UNASKED = 100;
const NOT_ERASED_REASON = "too many lost their rows at once to be erased unasked; `coldthread forget` erases it";

interface Deletions {
  deleted: string[];
  reloaded: string[];
  /** How many threads should have had rows. */
  expected: number;
}

/** Treats each such deletion as `forget`, and removes the rows that a pause had kept. In `copy` mode it only marks. */
export async function noticeDeletedThreads(
  context: Context,
  layout: Layout,
  named: string[] | undefined,
  report: SweepReport,
  signal: AbortSignal,
): Promise<void> {
  const { retention, limits } = context.settings;
  const { schema } = layout;
  const { deleted, reloaded, expected } = await findDeletions(context, layout, named, signal);
  // A search that was cut short could make a large loss look like a small one.
  if (signal.aborted) return;
  for (const some of chunksOf(reloaded, limits.batchThreads))
    report.healed += await unmarkReloaded(context, layout, some);

  const looksTruncated = deleted.length > MAX_ERASED_UNASKED || (deleted.length > 1 && deleted.length === expected);
  const erases = retention.onForget === "erase" && !looksTruncated;
  for (const some of chunksOf(deleted, limits.batchThreads)) {
    for (const threadId of await markDeleted(context, layout, some, erases)) {
      report.forgotten++;
      if (retention.onForget === "erase" && !erases)
        addUnfinishedThread(report, schema, skipped(threadId, NOT_ERASED_REASON));
      if (erases && report.mode !== "copy") await eraseForgotten(context, { schema, threadId }, { mayWait: true });
    }
  }
  if (named || report.mode === "copy") return;
  await removeHiddenRows(context, layout, report);
  await dropWrapperRecordsOfDeleted(context, layout);
  await dropSavedNamesOfDeleted(context, layout);
}

/**
 * Of named threads it checks only those with rows, which the sweep may archive. Only a whole sweep can tell how large a
 * loss is.
 */
async function findDeletions(
  { db }: Context,
  layout: Layout,
  named: string[] | undefined,
  signal: AbortSignal,
): Promise<Deletions> {
  const found: Deletions = { deleted: [], reloaded: [], expected: 0 };
  const checkThreads = (ids: string[]): Promise<void> =>
    db.transaction(
      async (tx) => {
        const wanted = named ? [...(await threadsWithRows(tx, layout, ids))] : ids;
        found.deleted.push(...(await deletedByApplication(tx, layout, wanted)));
        found.reloaded.push(...(await reloadedThreads(tx, layout, wanted)));
      },
      { snapshot: true },
    );
  for (const ids of chunksOf(named ?? [], IDS_PER_PAGE)) await checkThreads(ids);
  for (let after: string | undefined, more = !named; more && !signal.aborted; ) {
    const page = await threadsToCheckForDeletion(db, layout.schema, { after, limit: IDS_PER_PAGE });
    [after, more] = [page.at(-1)?.id, page.length === IDS_PER_PAGE];
    found.expected += page.filter(({ status }) => status !== "forgotten").length;
    await checkThreads(page.map(({ id }) => id));
  }
  return found;
}

/**
 * Writes the store's mark and the request to erase before the catalog's status: once that says `forgotten`, no sweep
 * looks at the thread again.
 */
function markDeleted(context: Context, layout: Layout, threadIds: string[], erases: boolean): Promise<string[]> {
  const { schema } = layout;
  return context.db.transaction(async (tx) => {
    const deleted = await deletedByApplication(tx, layout, [...(await tryLockThreads(tx, schema, threadIds))]);
    const all = groupBy(await readArchives(tx, schema, [...deleted]), ({ threadId }) => threadId);
    const newest = [...all.values()].flatMap((archives) => newestOf(archives) ?? []);
    await writeForgottenMarks(context, tx, newest);
    for (const { threadId } of erases ? newest : []) await requestErasureOfForgotten(context, { schema, threadId });
    await setStatuses(
      tx,
      schema,
      newest.map(({ threadId, generation }) => ({ threadId, generation, status: "forgotten", noticed: true })),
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
  }, storeWaitTimeouts(context.settings));
}

/**
 * Takes the forgotten mark off threads whose rows are back, and returns how many. They count as trimmed, since only a
 * restore can show that all of their rows are there.
 */
function unmarkReloaded(context: Context, layout: Layout, threadIds: string[]): Promise<number> {
  const { schema } = layout;
  const status = isShallow(layout.tables) ? "live" : "trimmed";
  return context.db.transaction(async (tx) => {
    const reloaded = await reloadedThreads(tx, layout, [...(await tryLockThreads(tx, schema, threadIds))]);
    const archives = [...(await readCurrentArchives(tx, schema, [...reloaded])).values()];
    const store = await context.store();
    await pLimit(16).map(archives, ({ key }) => store.remove(forgottenKeyOf(key)));
    await setStatuses(
      tx,
      schema,
      archives.map(({ threadId, generation }) => ({ threadId, generation, status })),
    );
    await appendJournal(
      tx,
      context.author,
      archives.map(({ threadId, generation }) => ({
        action: "heal",
        thread: { schema, threadId },
        details: { generation, reloaded: true },
      })),
    );
    return archives.length;
  }, storeWaitTimeouts(context.settings));
}

/** Removes the rows of threads that were forgotten during a pause, and so were only hidden. */
async function removeHiddenRows(context: Context, layout: Layout, report: SweepReport): Promise<void> {
  const { db } = context;
  const { schema } = layout;
  for (const threadId of await forgottenThreadsWithRows(db, schema)) {
    const hidden = await db.transaction(async (tx) =>
      threadsWithRows(tx, layout, [...(await stillForgotten(tx, layout, [threadId]))]),
    );
    if (hidden.size === 0) continue;
    await forget(context, threadId, schema, { hide: true }).catch((error: unknown) =>
      addUnfinishedThread(report, schema, failed(threadId, error)),
    );
  }
}

/** Removes what wrappers noted of threads that the application has deleted, and that never had an archive. */
async function dropWrapperRecordsOfDeleted({ db }: Context, layout: Layout): Promise<void> {
  for (let after: string | undefined, more = true; more; ) {
    const ids = await idleNotedThreadIds(db, layout.schema, { after, limit: IDS_PER_PAGE });
    [after, more] = [ids.at(-1), ids.length === IDS_PER_PAGE];
    await db.transaction(async (tx) => {
      const present = await threadsWithRows(tx, layout, ids);
      await dropNotedThreads(
        tx,
        layout.schema,
        ids.filter((id) => !present.has(id)),
      );
    });
  }
}

/** Removes the ids that the journal saved of threads that were read while live, and have been deleted since. */
async function dropSavedNamesOfDeleted({ db }: Context, layout: Layout): Promise<void> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const names = await savedNamesAfter(db, layout.schema, after, IDS_PER_PAGE);
    if (names.length === 0) return;
    await db.transaction(async (tx) => {
      const present = await threadsWithRows(
        tx,
        layout,
        names.map(({ threadId }) => threadId),
      );
      await dropSavedNames(
        tx,
        names.filter(({ threadId }) => !present.has(threadId)).map(({ digest }) => digest),
      );
    });
    after = names[IDS_PER_PAGE - 1]?.digest;
  }
}
