// Finds which threads have rows in LangGraph's tables.

import type { Database } from "../db/database.js";
import { likePrefix, type Sql } from "../db/database.js";
import {
  canHoldId,
  idArray,
  idType,
  isShallow,
  type Layout,
  rowsOf,
  TABLE_NAMES,
  type TableName,
  tableOf,
} from "./layout.js";

export interface ScanOptions {
  /** An id from an earlier scan. It need not exist any more. */
  after?: string;
  /** The last id wanted. */
  through?: string;
  pageSize?: number;
}

/** Without statistics the planner expects few threads, and would read each whole table for each page. */
const FORCE_INDEX_SCANS = "set local enable_seqscan = off; set local enable_sort = off";

/** Every id that has a row in any table, once, in the database's order. No transaction is open between pages. */
export async function* scanThreadIds(
  db: Database,
  layout: Layout,
  options: ScanOptions = {},
): AsyncGenerator<string[]> {
  const { pageSize = 1000 } = options;
  const indexed = await idColumnsSortAlike(db, layout);
  let { after } = options;
  for (;;) {
    const bounds = Object.entries({ ">": after, "<=": options.through }).filter(([, id]) => id !== undefined);
    const query = pageQuery(
      layout,
      indexed,
      bounds.map(([operator]) => operator),
    );
    const values = [pageSize, ...bounds.map(([, id]) => id)];
    const page = await db.transaction(
      async (tx) => {
        if (indexed) await tx.query(FORCE_INDEX_SCANS);
        const ids: string[] = [];
        for await (const { id } of tx.stream<{ id: string }>(query, values)) ids.push(id);
        return ids;
      },
      { snapshot: true },
    );
    after = page.at(-1);
    const isLast = page.length < pageSize;
    if (after === undefined) return;
    yield page;
    if (isLast) return;
  }
}

/** Whether a scan comes to `id` later than to `other`. Neither need exist. */
export async function comesLaterInScan(sql: Sql, layout: Layout, id: string, other: string): Promise<boolean> {
  const column = (await idColumnsSortAlike(sql, layout)) ? "thread_id" : 'thread_id::text collate "C"';
  // The empty side of the union lends the id its column's type and collation.
  const [row] = await sql.query<{ later: boolean }>(
    `select id > $2 as later from (select ${column} as id from ${tableOf(layout, "checkpoints")} where false
      union all select $1) ids`,
    [id, other],
  );
  return row?.later === true;
}

/** Whether the three id columns share one order. A uuid column has collation 0. */
async function idColumnsSortAlike(sql: Sql, layout: Layout): Promise<boolean> {
  const collations = await sql.query(
    "select distinct attcollation from pg_attribute where attrelid = any($1::regclass[]) and attname = 'thread_id'",
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
  return collations.length === 1;
}

/**
 * Merges a range of each table's index. Indexes that disagree on the order cannot be merged, so then each page
 * sorts the tables' ids anew, by their bytes.
 */
function pageQuery(layout: Layout, indexed: boolean, bounds: string[]): string {
  const id = indexed ? "thread_id" : 'thread_id::text collate "C"';
  const within = ["true", ...bounds.map((operator, index) => `${id} ${operator} $${index + 2}`)].join(" and ");
  const ranges = TABLE_NAMES.map(
    (table) => `(select distinct ${id} as id from ${tableOf(layout, table)}
      where ${within} order by 1 limit $1)`,
  );
  return `select distinct id from (${ranges.join(" union all ")}) ids order by id limit $1`;
}

/**
 * The ids with this prefix that have a checkpoint, in the database's order. Only a column with the C collation spares
 * it a full pass.
 */
export async function threadIdsWithPrefix(
  sql: Sql,
  layout: Layout,
  prefix: string,
  { after, limit }: { after: string | undefined; limit: number },
): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    `select distinct thread_id as id from ${tableOf(layout, "checkpoints")}
      where thread_id::text like $1 ${after === undefined ? "" : "and thread_id > $3"} order by 1 limit $2`,
    [likePrefix(prefix), limit, ...(after === undefined ? [] : [after])],
  );
  return rows.map(({ id }) => id);
}

/** Those of the threads that have a row in any of the tables. */
export async function threadsWithRows(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  tables: readonly TableName[] = TABLE_NAMES,
): Promise<Set<string>> {
  const selects = tables.map(
    (table) => `select wanted.id::text from unnest(${idArray(layout.tables[table], threadIds)}) wanted(id),
      lateral (select from ${tableOf(layout, table)} where thread_id = wanted.id limit 1) found`,
  );
  return new Set((await sql.query<{ id: string }>(selects.join(" union "))).map((row) => row.id));
}

/** Those threads that still have the newest checkpoint of their archive. */
export async function threadsWithHead(
  sql: Sql,
  layout: Layout,
  archives: { threadId: string; headCheckpointId: string | null }[],
): Promise<Set<string>> {
  const { checkpoints } = layout.tables;
  const wanted = archives.filter(({ threadId }) => canHoldId(checkpoints, threadId));
  if (wanted.length === 0) return new Set();
  const id = isShallow(layout.tables) ? "checkpoint::jsonb->>'id'" : "checkpoint_id::text";
  const rows = await sql.query<{ id: string }>(
    `select wanted.id from unnest($1::text[], $2::text[]) wanted(id, head), lateral (select from ${tableOf(layout, "checkpoints")}
      where thread_id = wanted.id::${idType(checkpoints)} and ${id} = wanted.head limit 1) found`,
    [wanted.map(({ threadId }) => threadId), wanted.map(({ headCheckpointId }) => headCheckpointId)],
  );
  return new Set(rows.map((row) => row.id));
}

export async function countRows(sql: Sql, layout: Layout, threadIds: string[]): Promise<number> {
  const counts = TABLE_NAMES.map((table) => `(select count(*) ${rowsOf(layout, table, threadIds)})`);
  const [row] = await sql.query<{ rows: number }>(`select (${counts.join(" + ")})::int as rows`);
  return row?.rows ?? 0;
}

/** The next thread id in the index of `checkpoints`, or undefined after the last. */
export async function threadAfter(sql: Sql, layout: Layout, after: string): Promise<string | undefined> {
  const [row] = await sql.query<{ id: string }>(
    `select thread_id::text as id from ${tableOf(layout, "checkpoints")} where thread_id > $1 order by thread_id limit 1`,
    [after],
  );
  return row?.id;
}
