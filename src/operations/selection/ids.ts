import type { ThreadName } from "../../catalog/journal-names.js";
import { threadsWithTrace } from "../../catalog/removal.js";
import { readThreads, unrecorded } from "../../catalog/threads.js";
import type { Layout } from "../../checkpoints/layout.js";
import { idType } from "../../checkpoints/layout.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { TABLE_NAMES } from "../../checkpoints/tables.js";
import { chunksOf, groupBy } from "../../chunks.js";
import type { Sql } from "../../db/sql.js";
import { asUuid, storable } from "../../db/sql.js";
import type { Context } from "../context.js";
import type { Source } from "../reading/gather-rows.js";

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
          const found = await db.transaction((tx) => exists(tx, source, storable(ids.flatMap(spellings))));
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
  const recordOf = hasCatalog ? await readThreads(sql, schema, threadIds) : unrecorded;
  return new Set(threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0));
}

async function hasTrace(sql: Sql, { schema, hasCatalog }: Source, threadIds: string[]): Promise<Set<string>> {
  return new Set(hasCatalog ? await threadsWithTrace(sql, schema, threadIds) : []);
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
