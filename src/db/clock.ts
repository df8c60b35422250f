import type { Sql } from "./sql.js";

/** Every age is measured on the database's clock, so that workers cannot disagree. */
export async function databaseTime(sql: Sql): Promise<Date> {
  const [row] = await sql.query<{ now: Date }>("select statement_timestamp() as now");
  return row?.now ?? new Date();
}
