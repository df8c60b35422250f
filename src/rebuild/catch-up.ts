// The step of a rebuild that merges archives into live rows which are older, as after restoring a backup.
import pLimit from "p-limit";
import { DamagedError, RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, isPlaceholder, readArchives, readStatusTimes } from "../catalog/archives.js";
import type { RebuildState } from "../catalog/control.js";
import { archivePages, type ListedArchive } from "../catalog/listing.js";
import { lockThread } from "../catalog/locks.js";
import { readThread, setStatuses, startedAnew } from "../catalog/threads.js";
import { findLayout, isShallow, readLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { stopsEveryThread } from "../core/outcomes.js";
import { inOrderOfWriting } from "../core/read-archive.js";
import type { Sql } from "../db/database.js";
import { ForkedThreadError, IdTakenError } from "../restore/load.js";
import { restoreThread } from "../restore/restore-thread.js";
import { hasDeletedRows } from "./forget-again.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

/** A thread that counts as archived or forgotten, and has rows. */
type ThreadWithRows = ListedArchive & { shallow: boolean };

interface ThreadsBehind {
  withRows: ThreadWithRows[];
  /** They should have rows, and have none. */
  lost: ListedArchive[];
}

interface MergeResult {
  /** The last generation that was merged. */
  reached?: number;
  rows: number;
  forked: boolean;
}

/** Gives each thread that a backup brought back the rows that were archived after it. A live row always stays. */
export async function catchUp(rebuild: Rebuild): Promise<void> {
  const { context, report, watch } = rebuild;
  const limit = pLimit(2 * context.settings.limits.concurrency);
  let done = 0;
  async function forEach<T extends ListedArchive>(
    threads: T[],
    work: (rebuild: Rebuild, thread: T) => Promise<void>,
  ): Promise<void> {
    const workOn = async (thread: T): Promise<void> => {
      if (watch.signal?.aborted) return;
      await work(rebuild, thread).catch(async (error: unknown) => {
        if (await stopsEveryThread(context, error)) throw error;
        addProblem(report, { ...toProblem(error), schema: thread.schema, threadId: thread.threadId });
      });
      done++;
      watch.onProgress?.({ done, total: null, bytes: 0 });
    };
    await limit.map(threads, workOn).finally(limit.clearQueue);
  }
  for await (const page of archivePages(context.db, { current: true, statuses: ["archived", "forgotten"] })) {
    const { withRows, lost } = await context.db.transaction((tx) => findThreadsBehind(tx, page, rebuild.state));
    await forEach(withRows, catchUpThread);
    await forEach(lost, restoreLostThread);
    if (watch.signal?.aborted) return;
  }
}

async function findThreadsBehind(sql: Sql, page: ListedArchive[], state: RebuildState): Promise<ThreadsBehind> {
  const found: ThreadsBehind = { withRows: [], lost: [] };
  for (const schema of new Set(page.map((archive) => archive.schema))) {
    const layout = await findLayout(sql, schema);
    if (!layout) continue;
    const archives = page.filter((archive) => archive.schema === schema);
    const threadIds = archives.map(({ threadId }) => threadId);
    const present = await threadsWithRows(sql, layout, threadIds);
    const shallow = isShallow(layout.tables);
    const lost = await findLostThreads(
      sql,
      schema,
      archives.filter(({ threadId }) => !present.has(threadId)),
      state,
    );
    for (const archive of archives) {
      if (present.has(archive.threadId)) found.withRows.push({ ...archive, shallow });
      else if (lost.has(archive.threadId)) found.lost.push(archive);
    }
  }
  return found;
}

/**
 * Of threads with no rows, those that were trimmed or copied after the backup. Their rows were meant to stay, since
 * their application may have no wrapper.
 */
async function findLostThreads(
  sql: Sql,
  schema: string,
  archives: ListedArchive[],
  { behindSince, fork }: RebuildState,
): Promise<Set<string>> {
  const leftRows = archives.filter(({ kind, status }) => status === "archived" && (kind === "trim" || kind === "copy"));
  if (!behindSince || fork || leftRows.length === 0) return new Set();
  const changed = await readStatusTimes(
    sql,
    schema,
    leftRows.map(({ threadId }) => threadId),
  );
  return new Set([...changed].flatMap(([threadId, at]) => (at >= new Date(behindSince) ? threadId : [])));
}

async function restoreLostThread({ context, report }: Rebuild, { schema, threadId }: ListedArchive): Promise<void> {
  try {
    const { result } = await restoreThread(context, { schema, threadId, cause: "returning" });
    report.merged += Number(result === "restored");
  } catch (error) {
    // Only an unfinished rebuild still knows that the thread should have rows.
    if (toProblem(error).retryable) report.failed++;
    throw error;
  }
}

async function catchUpThread(rebuild: Rebuild, thread: ThreadWithRows): Promise<void> {
  const { context, report } = rebuild;
  const { schema, threadId, shallow } = thread;
  const name = `${quoted(threadId)} in schema ${quoted(schema)}`;
  if (!shallow && (await context.db.transaction((tx) => startedAnew(tx, schema, threadId)))) return;
  if (thread.status === "forgotten") {
    rebuild.forgottenWithRows.push({ schema, threadId });
    return;
  }
  const { reached, rows, forked } = await mergeNewest(rebuild, thread);
  if (reached === thread.generation) {
    report.merged += Number(rows > 0);
    return;
  }
  if (!shallow) await keepLive(rebuild, thread, reached ?? (forked ? null : thread.generation));
  const isDeleted = async (tx: Sql): Promise<boolean> => hasDeletedRows(tx, await readLayout(tx, schema), threadId);
  if (await context.db.transaction(isDeleted, { snapshot: true })) return;
  const hint = `Restore that beside them, with --generation ${thread.generation} and --as NEW_ID.`;
  if (forked) {
    report.forked++;
    throw new RefusedError(
      `Thread ${name} has forked: its rows and its newest archive each have turns that the other lacks, so both are kept`,
      { hint },
    );
  }
  if (isPlaceholder(thread))
    return addNotice(report, `Thread ${name} stays live, and may lack what its damaged archive holds.`);
  throw new RefusedError(`The rows of thread ${name} cannot be merged with its newest archive, so both are kept`, {
    hint,
  });
}

/** After trims, the newest archive may share no checkpoint with the rows. The generations between lead up to it. */
async function mergeNewest({ context, archivesSetAside }: Rebuild, thread: ThreadWithRows): Promise<MergeResult> {
  const { schema, threadId } = thread;
  const merged: MergeResult = { rows: 0, forked: false };
  const merge = async (archive: ArchiveRecord): Promise<boolean> => {
    const { generation } = archive;
    try {
      const outcome = await restoreThread(context, { schema, threadId, generation, cause: "heal" });
      merged.rows += outcome.result === "restored" ? outcome.rows : 0;
      merged.reached = generation;
      return true;
    } catch (error) {
      merged.forked ||= error instanceof ForkedThreadError;
      if (error instanceof IdTakenError || (error instanceof DamagedError && isPlaceholder(archive))) return false;
      throw error;
    }
  };
  if (await merge(thread)) return merged;
  const all = await readArchives(context.db, schema, [threadId]);
  const archives = inOrderOfWriting(all.filter(({ key }) => !archivesSetAside.has(key)));
  if (archives.length > 1) for (const archive of archives) await merge(archive);
  return merged;
}

/** Marks a thread that could not be merged as live. Left as archived, it could be neither restored nor written to. */
function keepLive(
  { context }: Rebuild,
  { schema, threadId }: ThreadWithRows,
  generation: number | null,
): Promise<void> {
  return context.db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    const layout = await findLayout(tx, schema);
    if (!layout || (await threadsWithRows(tx, layout, [threadId])).size === 0) return;
    if ((await readThread(tx, schema, threadId)).status !== "archived") return;
    await setStatuses(tx, schema, [{ threadId, status: "live", generation }]);
  });
}
