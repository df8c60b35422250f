// Reads many threads, live, trimmed and archived, for search and extract: in bounded memory, with a few queries for
// each group of threads, and with a journal entry for each thread of which anything is handed out.

import pLimit from "p-limit";
import { chunksOf, groupBy } from "../base/collections.js";
import { DamagedError, RefusedError, SupersededError } from "../base/errors.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { bufferThreads, type TableRows } from "../checkpoints/copy-out.js";
import { measureThreads } from "../checkpoints/measure.js";
import { openErasureCheck } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import { type Failed, failed, stopsEveryThread } from "../core/outcomes.js";
import type { Sql } from "../db/database.js";
import { readArchivedRows, readThreadRows } from "./read-thread.js";
import type { ThreadRows } from "./thread-rows.js";

const THREADS_PER_QUERY = 250;
/** What the rows of one group may add up to. A larger thread is a group of its own, and is streamed. */
const GROUP_BYTES = 32 << 20;
/** Compressed jsonb measures low, and a thread may have grown since it was measured. */
const BUFFER_SLACK = 2;
const READS_AT_ONCE = 16;

export interface ReadEachOptions<T> {
  /** Takes what is wanted from one thread, whose rows are then dropped. If it throws, that thread has failed. */
  take(rows: ThreadRows, threadId: string): T;
  /** The journal's entry for a thread, or null if the caller hands out nothing of it. */
  entry(value: T): Pick<JournalEntry, "action" | "details"> | null;
  /** Once it aborts, no further thread is begun. */
  signal?: AbortSignal | undefined;
}

export type ThreadOutcome<T> =
  | { result: "read"; threadId: string; value: T }
  /** It has neither rows nor an archive: it was erased, or expired, after it was selected. */
  | { result: "gone"; threadId: string }
  /** `fatal`: the cause is the settings, the database or the store, so the caller should try no further thread. */
  | (Failed & { fatal: boolean });

/** Where one thread's rows were, at one moment. */
interface LocatedThread {
  threadId: string;
  archives: ArchiveRecord[];
  liveBytes: number;
}

/**
 * The outcome for each thread, in the order given, a group at a time and only once the group is in the journal. After
 * a fatal failure or an abort it ends early, and the threads that it has not begun have no outcome.
 */
export async function* readEachThread<T>(
  context: Context,
  source: ThreadSource,
  threadIds: string[],
  { take, entry, signal }: ReadEachOptions<T>,
): AsyncGenerator<ThreadOutcome<T>[]> {
  const { schema, hasCatalog } = source;
  let fatal = false;
  for (const ids of chunksOf(threadIds, THREADS_PER_QUERY)) {
    const refuseIfErased = hasCatalog ? await openErasureCheck(context) : undefined;
    for (const group of groupsBySize(await locateThreads(context, source, ids))) {
      if (fatal || signal?.aborted) return;
      const rowsOf = await openGroup(context, source, group);
      const read = async (thread: LocatedThread): Promise<ThreadOutcome<T>[]> => {
        const { threadId } = thread;
        if (fatal || signal?.aborted) return [];
        try {
          await refuseIfErased?.({ schema, threadId });
          const rows = await rowsOf(thread);
          if (rows.generations.size === 0) return [{ result: "gone", threadId }];
          return [{ result: "read", threadId, value: take(rows, threadId) }];
        } catch (error) {
          // A thread that is refused as too large says nothing about the others.
          const stops = !(error instanceof RefusedError) && (await stopsEveryThread(context, error));
          fatal ||= stops;
          return [{ ...failed(threadId, error), fatal: stops }];
        }
      };
      const outcomes = (await pLimit(READS_AT_ONCE).map(group, read)).flat();
      const entries = outcomes.flatMap((outcome) => {
        const found = outcome.result === "read" && entry(outcome.value);
        return found ? { ...found, thread: { schema, threadId: outcome.threadId } } : [];
      });
      if (hasCatalog) await appendJournal(context.db, context.author, entries);
      yield outcomes;
    }
  }
}

/** In one snapshot, since rows that a sweep moved between two queries would be in neither place. */
function locateThreads({ db }: Context, source: ThreadSource, threadIds: string[]): Promise<LocatedThread[]> {
  return db.transaction(
    async (tx) => {
      const archives = await archivesByThread(tx, source, threadIds);
      const sizes = source.layout && (await measureThreads(tx, source.layout, threadIds));
      return threadIds.map((threadId) => ({
        threadId,
        archives: archives.get(threadId) ?? [],
        liveBytes: sizes?.get(threadId)?.bytes ?? 0,
      }));
    },
    { snapshot: true, byIndex: true },
  );
}

async function archivesByThread(
  sql: Sql,
  { schema, hasCatalog }: ThreadSource,
  threadIds: string[],
): Promise<Map<string, ArchiveRecord[]>> {
  return groupBy(hasCatalog ? await readArchives(sql, schema, threadIds) : [], ({ threadId }) => threadId);
}

function* groupsBySize(threads: LocatedThread[]): Generator<LocatedThread[]> {
  let [group, bytes]: [LocatedThread[], number] = [[], 0];
  for (const thread of threads) {
    const size = thread.archives.reduce((sum, { sourceBytes }) => sum + sourceBytes, thread.liveBytes);
    if (group.length > 0 && bytes + size > GROUP_BYTES) {
      yield group;
      [group, bytes] = [[], 0];
    }
    group.push(thread);
    bytes += size;
  }
  if (group.length > 0) yield group;
}

/** Fetches the group's live rows. Returns a function that adds a thread's archives to them; call it once for each. */
async function openGroup(
  context: Context,
  source: ThreadSource,
  group: LocatedThread[],
): Promise<(thread: LocatedThread) => Promise<ThreadRows>> {
  const { layout } = source;
  const live = await bufferLiveThreads(context, source, group);
  return async (thread) => {
    const { threadId } = thread;
    const found = thread.liveBytes > 0 ? live.get(threadId) : { archives: thread.archives, chunks: [] };
    if (!found) return readThreadRows(context, source, threadId);
    live.delete(threadId);
    try {
      const rows = await readArchivedRows(context, found.archives);
      for (const { table, rows: chunk } of found.chunks) {
        if (layout) for (const row of chunk) rows.add("live", table, layout.tables[table], row);
      }
      return rows;
    } catch (error) {
      // An archive that was erased or expired since the snapshot looks like a lost one. The catalog tells them apart.
      if (error instanceof DamagedError || error instanceof SupersededError)
        return readThreadRows(context, source, threadId);
      throw error;
    }
  };
}

/** Each live thread's rows, with its archives as of the same snapshot. A thread that is left out must be streamed. */
async function bufferLiveThreads(
  { db }: Context,
  source: ThreadSource,
  group: LocatedThread[],
): Promise<Map<string, { archives: ArchiveRecord[]; chunks: TableRows[] }>> {
  const { layout } = source;
  const ids = group.flatMap(({ threadId, liveBytes }) => (liveBytes > 0 && liveBytes <= GROUP_BYTES ? threadId : []));
  if (!layout || ids.length === 0) return new Map();
  const buffering = db.transaction(
    async (tx) => {
      const archives = await archivesByThread(tx, source, ids);
      const chunks = await bufferThreads(tx, layout, ids, BUFFER_SLACK * GROUP_BYTES);
      return new Map(ids.map((id) => [id, { archives: archives.get(id) ?? [], chunks: chunks.get(id) ?? [] }]));
    },
    { snapshot: true, byIndex: true },
  );
  // The rows may have outgrown the buffer. Any other cause comes up again when each thread is read by itself.
  return buffering.catch(() => new Map());
}
