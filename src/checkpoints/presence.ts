import type { Sql } from "../db/sql.js";
import { canHoldId, idArray, idType, type Layout, rowsOf, tableOf } from "./layout.js";
import { isShallow, TABLE_NAMES, type TableName } from "./tables.js";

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

/** Those that still have the newest checkpoint of their archive. */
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
