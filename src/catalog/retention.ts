import type { Sql } from "../db/sql.js";

const PAGE = 100;

/** The threads that have an archive past its date, in pages. */
export async function* threadsPastRetention(sql: Sql, schema: string): AsyncGenerator<string[]> {
  for (let after: string | null = null; ; ) {
    const rows: { id: string }[] = await sql.query(
      `select distinct thread_id as id from coldthread.archives
        where schema_name = $1 and retain_until < now() and ($2::text is null or thread_id > $2) order by 1 limit ${PAGE}`,
      [schema, after],
    );
    if (rows.length > 0) yield rows.map(({ id }) => id);
    if (rows.length < PAGE) return;
    after = rows.at(-1)?.id ?? null;
  }
}

/** When each thread's status last changed. */
export async function readStatusTimes(sql: Sql, schema: string, threadIds: string[]): Promise<Map<string, Date>> {
  const rows = await sql.query<{ id: string; at: Date }>(
    "select thread_id as id, changed_at as at from coldthread.threads where schema_name = $1 and thread_id = any($2)",
    [schema, threadIds],
  );
  return new Map(rows.map(({ id, at }) => [id, at]));
}

/** Never shortens. */
export async function extendRetention(sql: Sql, schema: string, threadId: string, until: Date): Promise<void> {
  await sql.query(
    "update coldthread.archives set retain_until = $3 where schema_name = $1 and thread_id = $2 and retain_until < $3",
    [schema, threadId, until],
  );
}
