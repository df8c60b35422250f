import type { Sql } from "../db/sql.js";

/** The last thread that a sweep dealt with before it stopped early. */
export interface Cursor {
  schema: string;
  threadId: string;
}

/** The newest among these schemas. */
export async function readCursor(sql: Sql, mode: string, schemas: string[]): Promise<Cursor | undefined> {
  const [cursor] = await sql.query<Cursor>(
    `select schema_name as schema, thread_id as "threadId" from coldthread.cursors
      where mode = $1 and schema_name = any($2) order by stopped_at desc limit 1`,
    [mode, schemas],
  );
  return cursor;
}

export async function saveCursor(sql: Sql, mode: string, cursor: Cursor): Promise<void> {
  await sql.query(
    `insert into coldthread.cursors values ($1, $2, $3)
      on conflict (schema_name, mode) do update set thread_id = excluded.thread_id, stopped_at = now()`,
    [cursor.schema, mode, cursor.threadId],
  );
}

export async function clearCursors(sql: Sql, mode: string, schemas: string[]): Promise<void> {
  await sql.query("delete from coldthread.cursors where mode = $1 and schema_name = any($2)", [mode, schemas]);
}
