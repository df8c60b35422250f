import { storable } from "../db/sql.js";
import { canHoldId, idType, type Layout, tableOf } from "./layout.js";
import { TABLE_NAMES, type TableName } from "./tables.js";

/**
 * One row for each thread, from `$1` and `$2`. Lateral subqueries over it probe an index for each id, where
 * `thread_id = any(…)` reads the whole of a table that was never analysed.
 */
export const ASKED_THREADS = "unnest($1::text[], $2::uuid[]) as asked(as_text, as_uuid)";

/** The values of `$1` and `$2`. */
export function askedValues(layout: Layout, threadIds: string[]): [string[], (string | null)[]] {
  const ids = storable([...new Set(threadIds)]);
  const uuidTable = TABLE_NAMES.map((table) => layout.tables[table]).find((shape) => idType(shape) === "uuid");
  return [ids, uuidTable ? ids.map((id) => (canHoldId(uuidTable, id) ? id : null)) : []];
}

/** `FROM` and `WHERE` for one asked thread's rows, named `r`. */
export function askedRows(layout: Layout, table: TableName): string {
  return `from ${tableOf(layout, table)} r where r.thread_id = asked.as_${idType(layout.tables[table])}`;
}
