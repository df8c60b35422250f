import { likePrefix, type Sql } from "../db/sql.js";
import { type Layout, tableOf } from "./layout.js";

/** Of threads that have a checkpoint, in the database's order. Only a column with the C collation spares it a full pass. */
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
