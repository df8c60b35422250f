// Finds the schemas that an operation covers and the thread ids in them, by scanning or by looking up given ids.

import { chunksOf, groupBy } from "../base/collections.js";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ThreadName } from "../catalog/journal.js";
import { tryShareThreads } from "../catalog/locks.js";
import { catalogVersion } from "../catalog/migrate.js";
import type { SweepCursor } from "../catalog/runs.js";
import { defaultThreadRecord, knownSchemas, readThreads, threadsHeldOrErased } from "../catalog/threads.js";
import { canHoldId, findLayout, idType, type Layout, readLayout, TABLE_NAMES } from "../checkpoints/layout.js";
import { comesLaterInScan, type ScanOptions, scanThreadIds, threadsWithRows } from "../checkpoints/scan.js";
import { asUuid, type Database, type Sql, storableIds } from "../db/database.js";
import { requireFewIds } from "../settings/id-limits.js";
import { isPattern, matchesPattern } from "../settings/patterns.js";
import type { Settings } from "../settings/settings.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";

const IDS_PER_PAGE = 1000;
const LOCKS_AT_ONCE = 200;
const IDS_PER_QUERY = 1000;

/** Where a schema's threads can be read from. Either part may be missing. */
export interface ThreadSource {
  schema: string;
  hasCatalog: boolean;
  layout: Layout | null;
}

type SchemaContext = { db: Sql; settings: Pick<Settings, "schemas"> };

/** Which threads to look at. */
export interface ScanScope {
  layouts: Layout[];
  /** Only these, in any of the schemas. */
  threadIds?: string[] | undefined;
  /** Start after this thread, go on to the end, and then from the beginning up to it. */
  cursor?: SweepCursor | undefined;
  /** Of that order, leave out everything up to and including this thread. */
  after?: SweepCursor | undefined;
}

interface ScanRange {
  layout: Layout;
  range?: ScanOptions;
}

/** The schemas that a sweep covers: those that are named, and those with LangGraph's tables that a pattern matches. */
export function sweptSchemas({ db, settings }: SchemaContext, entries = settings.schemas): Promise<string[]> {
  return expandPatterns(entries, () => schemasWithCheckpoints(db));
}

/** As `sweptSchemas`, but a pattern also matches a schema of which only archives are left. */
export function resolveSchemas({ db, settings }: SchemaContext, entries = settings.schemas): Promise<string[]> {
  return expandPatterns(entries, async () => [
    ...(await schemasWithCheckpoints(db)),
    ...((await catalogVersion(db)) > 0 ? await knownSchemas(db) : []),
  ]);
}

async function expandPatterns(entries: string[], candidates: () => Promise<string[]>): Promise<string[]> {
  const existing = entries.some(isPattern) ? (await candidates()).sort() : [];
  const schemas = entries.flatMap((entry) =>
    isPattern(entry) ? existing.filter((name) => matchesPattern(entry, name)) : entry,
  );
  if (schemas.length > 0 || entries.length === 0) return [...new Set(schemas)];
  throw new UsageError(`No schema with LangGraph's tables matches ${entries.map(quoted).join(" or ")}`, {
    hint: "Check `schemas` in the settings; names are case-sensitive.",
  });
}

export async function schemasWithCheckpoints(sql: Sql, { readable = false } = {}): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    `select nspname as name from pg_class c join pg_namespace n on n.oid = relnamespace
     where relname = 'checkpoints' and relkind in ('r', 'p', 'v', 'm', 'f') and relpersistence <> 't'
       and (not $1 or has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))`,
    [readable],
  );
  return rows.map(({ name }) => name);
}

/** Live threads can be read before `init`, and archives after LangGraph's tables are gone. */
export async function openSource(context: Context, schema: string): Promise<ThreadSource> {
  const hasCatalog = (await catalogVersion(context.db)) > 0;
  if (hasCatalog) await requireCatalog(context);
  return { schema, hasCatalog, layout: await (hasCatalog ? findLayout : readLayout)(context.db, schema) };
}

/** The ids in scope, a page at a time. Named ids are given whether or not they have rows. */
export async function* threadIdPages(
  db: Database,
  scope: ScanScope,
): AsyncGenerator<{ layout: Layout; ids: string[] }> {
  const named = scope.threadIds && [...new Set(scope.threadIds)];
  for (const { layout, range } of await remainingScanRanges(db, scope)) {
    if (!named)
      for await (const ids of scanThreadIds(db, layout, { ...range, pageSize: IDS_PER_PAGE })) yield { layout, ids };
    else {
      const first = range?.after === undefined ? 0 : named.indexOf(range.after) + 1;
      for (const ids of chunksOf(named.slice(first), IDS_PER_PAGE)) yield { layout, ids };
    }
  }
}

async function remainingScanRanges(db: Database, scope: ScanScope): Promise<ScanRange[]> {
  const { after } = scope;
  const all = scanRanges(scope);
  const [first, second] = all.filter(({ layout }) => layout.schema === after?.schema);
  if (!after || !first) return all;
  const wrappedAround = second && !(await comesLaterInScan(db, first.layout, after.threadId, first.range?.after ?? ""));
  const current = wrappedAround ? second : first;
  return [{ ...current, range: { ...current.range, after: after.threadId } }, ...all.slice(all.indexOf(current) + 1)];
}

function scanRanges({ layouts, cursor }: ScanScope): ScanRange[] {
  const whole = layouts.map((layout) => ({ layout }));
  const at = layouts.findIndex((layout) => layout.schema === cursor?.schema);
  const layout = layouts[at];
  if (!cursor || !layout || !canHoldId(layout.tables.checkpoints, cursor.threadId)) return whole;
  return [
    { layout, range: { after: cursor.threadId } },
    ...whole.slice(at + 1),
    ...whole.slice(0, at),
    { layout, range: { through: cursor.threadId } },
  ];
}

/** Those that still have rows or an archive, in the order given. */
export async function notErased(sql: Sql, layout: Layout, threadIds: string[]): Promise<string[]> {
  const live = await threadsWithRows(sql, layout, threadIds);
  if (live.size === threadIds.length) return threadIds;
  const recordOf = await readThreads(sql, layout.schema, threadIds);
  return threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0);
}

/**
 * Gives `write` the threads that have not been erased, and cannot be until it has committed. A sweep holds ids that it
 * saw a while ago, and must not write one to the catalog again after its thread has been erased.
 */
export async function writeUnlessErased(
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

/** The id as the schema's tables print it: in a `uuid` column every spelling is the same thread. */
export function canonicalId(layout: Layout | null, threadId: string): string {
  const isUuid = layout && TABLE_NAMES.some((table) => idType(layout.tables[table]) === "uuid");
  return (isUuid && asUuid(threadId)) || threadId;
}

/**
 * For each id, the threads that it names in the schemas; none if it is unknown. An id is also tried without the spaces
 * around it. A thread of which only a hold, a request or a tombstone is left counts where no other has the id.
 */
export async function locateIds(
  { db }: Context,
  sources: ThreadSource[],
  threadIds: string[],
): Promise<Map<string, ThreadName[]>> {
  requireFewIds(threadIds.length);
  const located = new Map<string, ThreadName[]>(threadIds.map((id) => [id, []]));
  for (const normalise of [(id: string) => id, (id: string) => id.trim()]) {
    for (const exists of [threadsWithContent, threadsWithCatalogTrace]) {
      const left = [...located].flatMap(([id, names]) => (names.length === 0 ? id : []));
      for (const source of sources) {
        // A uuid column may be gone with its tables, and leave archives under the usual spelling.
        const spellings = (id: string): string[] => [
          ...new Set(
            [canonicalId(source.layout, normalise(id)), (!source.layout && asUuid(normalise(id))) || []].flat(),
          ),
        ];
        for (const ids of chunksOf(left, IDS_PER_QUERY)) {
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

/** Those that have rows or an archive. */
export async function threadsWithContent(
  sql: Sql,
  { schema, hasCatalog, layout }: ThreadSource,
  threadIds: string[],
): Promise<Set<string>> {
  const live = layout ? await threadsWithRows(sql, layout, threadIds) : new Set<string>();
  const recordOf = hasCatalog ? await readThreads(sql, schema, threadIds) : defaultThreadRecord;
  return new Set(threadIds.filter((id) => live.has(id) || recordOf(id).newestGeneration > 0));
}

async function threadsWithCatalogTrace(
  sql: Sql,
  { schema, hasCatalog }: ThreadSource,
  threadIds: string[],
): Promise<Set<string>> {
  return new Set(hasCatalog ? await threadsHeldOrErased(sql, schema, threadIds) : []);
}

export function threadNameKey({ schema, threadId }: ThreadName): string {
  return `${schema}\0${threadId}`;
}

/** Thread ids by schema. */
export function idsBySchema(threads: ThreadName[]): [schema: string, threadIds: string[]][] {
  return [...groupBy(threads, ({ schema }) => schema)].map(([schema, names]) => [
    schema,
    names.map(({ threadId }) => threadId),
  ]);
}
