import type { Database } from "../db/database.js";
import type { Sql } from "../db/sql.js";
import { type Layout, tableOf } from "./layout.js";
import { TABLE_NAMES } from "./tables.js";

export interface ScanOptions {
  /** An id from an earlier scan. It need not exist any more. */
  after?: string;
  /** The last id wanted. */
  through?: string;
  pageSize?: number;
}

/** Without statistics the planner expects few threads, and would read each whole table for each page. */
const WALK_INDEXES = "set local enable_seqscan = off; set local enable_sort = off";

/** Every id that has a row in any table, once, in the database's order. No transaction is open between pages. */
export async function* scanThreadIds(
  db: Database,
  layout: Layout,
  options: ScanOptions = {},
): AsyncGenerator<string[]> {
  const { pageSize = 1000 } = options;
  const indexed = await sortAlike(db, layout);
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
        if (indexed) await tx.query(WALK_INDEXES);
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
export async function scansLater(sql: Sql, layout: Layout, id: string, other: string): Promise<boolean> {
  const column = (await sortAlike(sql, layout)) ? "thread_id" : 'thread_id::text collate "C"';
  // The empty side of the union lends the id its column's type and collation.
  const [row] = await sql.query<{ later: boolean }>(
    `select id > $2 as later from (select ${column} as id from ${tableOf(layout, "checkpoints")} where false
      union all select $1) ids`,
    [id, other],
  );
  return row?.later === true;
}

/** Whether the three id columns share one order. A uuid column has collation 0. */
async function sortAlike(sql: Sql, layout: Layout): Promise<boolean> {
  const collations = await sql.query(
    "select distinct attcollation from pg_attribute where attrelid = any($1::regclass[]) and attname = 'thread_id'",
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
  return collations.length === 1;
}

/**
 * Merges a stretch of each table's index. Indexes that disagree on the order cannot be merged, so then each page
 * sorts the tables' ids anew, by their bytes.
 */
function pageQuery(layout: Layout, indexed: boolean, bounds: string[]): string {
  const id = indexed ? "thread_id" : 'thread_id::text collate "C"';
  const within = ["true", ...bounds.map((operator, index) => `${id} ${operator} $${index + 2}`)].join(" and ");
  const stretches = TABLE_NAMES.map(
    (table) => `(select distinct ${id} as id from ${tableOf(layout, table)}
      where ${within} order by 1 limit $1)`,
  );
  return `select distinct id from (${stretches.join(" union all ")}) ids order by id limit $1`;
}
