import type { Sql } from "../db/sql.js";
import { idArray, type Layout, rowsOf, tableOf } from "./layout.js";
import { TABLE_NAMES } from "./tables.js";

/** Those of the threads that have a row in any of the three tables. */
export async function threadsWithRows(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const selects = TABLE_NAMES.map(
    (table) => `select wanted.id::text from unnest(${idArray(layout.tables[table], threadIds)}) wanted(id),
      lateral (select from ${tableOf(layout, table)} where thread_id = wanted.id limit 1) found`,
  );
  return new Set((await sql.query<{ id: string }>(selects.join(" union "))).map((row) => row.id));
}

export async function countRows(sql: Sql, layout: Layout, threadIds: string[]): Promise<number> {
  const counts = TABLE_NAMES.map((table) => `(select count(*) ${rowsOf(layout, table, threadIds)})`);
  const [row] = await sql.query<{ rows: number }>(`select (${counts.join(" + ")})::int as rows`);
  return row?.rows ?? 0;
}
