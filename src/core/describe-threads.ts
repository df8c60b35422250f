import { chunksOf, groupBy } from "../base/collections.js";
import { readArchives } from "../catalog/archives.js";
import { readFilterHolds } from "../catalog/holds.js";
import type { ThreadName } from "../catalog/journal.js";
import { archivedThreadIds } from "../catalog/listing.js";
import { defaultThreadRecord, readThreads, type ThreadStatus, threadsHeldOrErased } from "../catalog/threads.js";
import { idType, type Layout, TABLE_NAMES } from "../checkpoints/layout.js";
import { earliest, latest } from "../checkpoints/lineage.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { readThreadStates, type ThreadFacts } from "../checkpoints/state.js";
import { asUuid, type Sql, storableIds } from "../db/database.js";
import { matchHoldFilters } from "../policy/decide.js";
import { labelKeys, type ThreadLabels } from "../policy/labels.js";
import type { Context } from "./context.js";
import { keysOfFilters } from "./judge.js";
import { readLabels } from "./labels.js";
import type { Source } from "./source.js";

/** A thread as it is now. Live rows, where there are any, speak for its state. The last five are of its current archive. */
export interface ThreadSummary
  extends ThreadName,
    ThreadLabels,
    Pick<ThreadFacts, "state" | "firstActivity" | "lastActivity"> {
  status: ThreadStatus;
  /** Each key's newest value. */
  metadata: Record<string, string | null>;
  held: boolean;
  damaged: boolean;
  generation: number | null;
  sourceBytes: number | null;
  storedBytes: number | null;
  archivedAt: Date | null;
  retainUntil: Date | null;
}

interface Described {
  summary: ThreadSummary;
  /** Its archives and its live rows, each with the period that it covers. */
  parts: Pick<ThreadFacts, "firstActivity" | "lastActivity">[];
}

/** Those of the threads that have rows or an archive, in the order given. */
export async function describeThreads(
  { db, settings }: Context,
  source: Source,
  threadIds: string[],
  moreKeys: string[] = [],
): Promise<Described[]> {
  const { schema, hasCatalog, layout } = source;
  if (threadIds.length === 0) return [];
  return db.transaction(
    async (tx) => {
      const filters = hasCatalog ? await readFilterHolds(tx, schema) : [];
      const recordOf = hasCatalog ? await readThreads(tx, schema, threadIds) : defaultThreadRecord;
      const archives = hasCatalog ? await readArchives(tx, schema, threadIds) : [];
      const damaged = new Set(
        archives.length > 0
          ? await archivedThreadIds(tx, schema, { threadIds, damaged: true }, { limit: threadIds.length })
          : [],
      );
      const live = new Map(
        (layout ? await readThreadStates(tx, layout, threadIds) : []).map((facts) => [facts.threadId, facts]),
      );
      const keys = [...new Set([...labelKeys(settings), ...keysOfFilters(filters), ...moreKeys])];
      const labelsOf = await readLabels(tx, source, threadIds, {
        keys,
        sources: settings.labels,
        archives,
        withRecordedKeys: true,
      });
      const archivesOf = groupBy(archives, ({ threadId }) => threadId);

      return threadIds.flatMap((threadId) => {
        const [record, facts, own] = [recordOf(threadId), live.get(threadId), archivesOf.get(threadId) ?? []];
        const current = own.find(({ generation }) => generation === record.generation) ?? own.at(-1);
        const known = facts ?? current;
        if (!known) return [];
        const thread = labelsOf(threadId);
        const { labels, owners, unread } = thread;
        const parts = facts ? [...own, facts] : own;
        const {
          generation = null,
          sourceBytes = null,
          storedBytes = null,
          archivedAt = null,
          retainUntil = null,
        } = current ?? {};
        const summary: ThreadSummary = {
          ...{
            schema,
            threadId,
            status: statusOf(record.status, facts !== undefined, thread.startedAnew, layout),
            state: known.state,
          },
          firstActivity: earliest(parts.flatMap((part) => part.firstActivity ?? [])),
          lastActivity: latest(parts.flatMap((part) => part.lastActivity ?? [])),
          ...{ labels, owners, unread, metadata: facts ? thread.newest : (current?.metadata ?? {}) },
          held: record.held || matchHoldFilters(thread, filters).holding.length > 0,
          ...{ damaged: damaged.has(threadId), generation, sourceBytes, storedBytes, archivedAt, retainUntil },
        };
        return { summary, parts };
      });
    },
    { snapshot: true },
  );
}

/** The catalog's status may be behind what the application has done with the rows. */
function statusOf(recorded: ThreadStatus, hasRows: boolean, startedAnew: boolean, layout: Layout | null): ThreadStatus {
  if (hasRows) return startedAnew ? "live" : recorded;
  return layout && (recorded === "live" || recorded === "trimmed") ? "forgotten" : recorded;
}

/** The id as the schema's tables print it: in a `uuid` column every spelling is the same thread. */
export function spellId(layout: Layout | null, threadId: string): string {
  const isUuid = layout && TABLE_NAMES.some((table) => idType(layout.tables[table]) === "uuid");
  return (isUuid && asUuid(threadId)) || threadId;
}

/**
 * For each id, the threads that it names in the schemas; none if it is unknown. An id is also tried without the spaces
 * around it. A thread of which only a hold, a request or a tombstone is left counts where no other has the id.
 */
export async function locateIds(
  { db }: Context,
  sources: Source[],
  threadIds: string[],
): Promise<Map<string, ThreadName[]>> {
  const located = new Map<string, ThreadName[]>(threadIds.map((id) => [id, []]));
  for (const tidy of [(id: string) => id, (id: string) => id.trim()]) {
    for (const exists of [hasContent, hasTrace]) {
      const left = [...located].flatMap(([id, names]) => (names.length === 0 ? id : []));
      for (const source of sources) {
        // A uuid column may be gone with its tables, and leave archives under the usual spelling.
        const spellings = (id: string): string[] => [
          ...new Set([spellId(source.layout, tidy(id)), (!source.layout && asUuid(tidy(id))) || []].flat()),
        ];
        for (const ids of chunksOf(left, PAGE)) {
          const found = await db.transaction((tx) => exists(tx, source, storableIds(ids.flatMap(spellings))));
          for (const id of ids) {
            const threadId = spellings(id).find((each) => found.has(each));
            if (threadId !== undefined) located.get(id)?.push({ schema: source.schema, threadId });
          }
        }
      }
    }
  }
  return located;
}

const PAGE = 1000;

/** Those that have rows or an archive. */
export async function hasContent(
  sql: Sql,
  { schema, hasCatalog, layout }: Source,
  threadIds: string[],
): Promise<Set<string>> {
  const live = layout ? await threadsWithRows(sql, layout, threadIds) : new Set<string>();
  const recordOf = hasCatalog ? await readThreads(sql, schema, threadIds) : defaultThreadRecord;
  return new Set(threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0));
}

async function hasTrace(sql: Sql, { schema, hasCatalog }: Source, threadIds: string[]): Promise<Set<string>> {
  return new Set(hasCatalog ? await threadsHeldOrErased(sql, schema, threadIds) : []);
}

export function nameKey({ schema, threadId }: ThreadName): string {
  return `${schema}\0${threadId}`;
}

/** Thread ids by schema. */
export function bySchema(threads: ThreadName[]): [schema: string, threadIds: string[]][] {
  return [...groupBy(threads, ({ schema }) => schema)].map(([schema, names]) => [
    schema,
    names.map(({ threadId }) => threadId),
  ]);
}
