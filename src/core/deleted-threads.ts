// Tells from the rows and the catalog whether the application has deleted a thread that has an archive.

import { type ArchiveRecord, readArchives, readCurrentArchives } from "../catalog/archives.js";
import { readThreads, startedAnew, type ThreadStatus } from "../catalog/threads.js";
import { readCheckpointLabels } from "../checkpoints/labels.js";
import { isShallow, type Layout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import { threadsWithHead, threadsWithRows } from "../checkpoints/scan.js";
import type { Sql } from "../db/database.js";
import { forgottenKeyOf } from "../store/layout.js";
import type { Store } from "../store/store.js";
import { getBytes } from "../store/store.js";

/** Those of the threads that had an archive and rows, and whose checkpoints are gone or are now a new conversation. */
export async function deletedByApplication(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = [
    ...(await currentArchivesWithStatus("live", sql, layout, threadIds)),
    ...(await currentArchivesWithStatus("trimmed", sql, layout, threadIds)),
  ];
  const intact = await threadsWithHead(sql, layout, archives);
  const withoutHead = archives.filter(({ threadId }) => !intact.has(threadId));
  if (withoutHead.length === 0) return new Set();
  const withRows = await threadsWithRows(sql, layout, threadIdsOf(withoutHead));
  const withCheckpoints = await threadsWithRows(sql, layout, [...withRows], ["checkpoints"]);
  const starts = await readCheckpointLabels(sql, layout, [...withCheckpoints], []);
  // With a checkpoint left, the application may only have pruned the thread.
  const isDeleted = ({ threadId, headCheckpointId: head }: ArchiveRecord): boolean =>
    head === null
      ? !withRows.has(threadId)
      : !withCheckpoints.has(threadId) || (starts.get(threadId)?.start ?? "") > head;
  return new Set(threadIdsOf(withoutHead.filter(isDeleted)));
}

/** Those that a sweep took for deleted, and whose archived rows are back, as after a reload of the tables. */
export async function reloadedThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = await currentArchivesWithStatus("forgotten", sql, layout, threadIds);
  if (archives.length === 0) return new Set();
  const recordOf = await readThreads(sql, layout.schema, threadIdsOf(archives));
  return threadsWithHead(
    sql,
    layout,
    archives.filter(({ threadId }) => recordOf(threadId).noticed),
  );
}

/** Those that are forgotten, and have no checkpoint but what belongs to the deleted conversation. */
export async function stillForgotten(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = await currentArchivesWithStatus("forgotten", sql, layout, threadIds);
  const forgotten = new Set(threadIdsOf(archives));
  if (forgotten.size === 0) return forgotten;
  const continuing = await threadsContinuingArchive(sql, layout, archives);
  const reloaded = await reloadedThreads(sql, layout, [...forgotten]);
  for (const id of await threadsWithRows(sql, layout, [...forgotten], ["checkpoints"])) {
    const continuesArchive = isShallow(layout.tables) || continuing.has(id);
    if (!continuesArchive || reloaded.has(id) || (await startedAnew(sql, layout.schema, id))) forgotten.delete(id);
  }
  return forgotten;
}

/**
 * Whether this archive is of a conversation that its user deleted. Once the id has a newer conversation, only the
 * forgotten mark in the store says so.
 */
export async function isOfDeletedThread(sql: Sql, store: Store, archive: ArchiveRecord): Promise<boolean> {
  const lineage = new Set<number | null>([archive.generation]);
  // Where the generations between have been superseded, only its beginning shows an archive to be of this conversation.
  const beginsAlike = ({ generation, firstActivity }: ArchiveRecord): boolean =>
    generation > archive.generation && firstActivity !== null && +firstActivity === archive.firstActivity?.getTime();
  for (const other of await readArchives(sql, archive.schema, [archive.threadId])) {
    const { generation, parent, key } = other;
    if (parent !== null && (lineage.has(parent) || beginsAlike(other))) lineage.add(generation);
    if (lineage.has(generation) && (await getBytes(store, { key: forgottenKeyOf(key) }, 0))) return true;
  }
  return false;
}

async function currentArchivesWithStatus(
  status: ThreadStatus,
  sql: Sql,
  { schema }: Layout,
  ids: string[],
): Promise<ArchiveRecord[]> {
  return [...(await readCurrentArchives(sql, schema, ids, status)).values()];
}

function threadIdsOf(archives: ArchiveRecord[]): string[] {
  return archives.map(({ threadId }) => threadId);
}
