import type { Sql } from "../db/sql.js";
import type { ThreadStatus } from "./threads.js";

/** How a thread stands, as the read-through saver needs to know it. */
export interface ThreadCheck {
  /** `live` also where a new conversation has begun under an archived or forgotten id. */
  status: ThreadStatus;
  epoch: number;
  /** Whether the catalog knows its store's threads. It does not while it is new, or being rebuilt. */
  bound: boolean;
  /** For a trimmed thread, the oldest checkpoint that the namespace still has. */
  oldest: string | null;
}

/** One statement, outside any transaction. Null while the thread is being archived or restored. */
export async function checkThread(
  sql: Sql,
  schema: string,
  threadId: string,
  namespace: string,
): Promise<ThreadCheck | null> {
  const [row] = await sql.query<ThreadCheck>("call coldthread.check_thread($1, $2, $3)", [schema, threadId, namespace]);
  return row?.status ? row : null;
}

export async function announceSaver(sql: Sql, schema: string): Promise<void> {
  await sql.query("insert into coldthread.savers values ($1) on conflict (schema_name) do update set seen_at = now()", [
    schema,
  ]);
}

/** When a read-through saver last worked on the schema, to within ten minutes. Needs no catalog. */
export async function lastSaverSeen(sql: Sql, schema: string): Promise<Date | null> {
  const [table] = await sql.query("select from pg_tables where schemaname = 'coldthread' and tablename = 'savers'");
  if (!table) return null;
  const [row] = await sql.query<{ at: Date }>("select seen_at as at from coldthread.savers where schema_name = $1", [
    schema,
  ]);
  return row?.at ?? null;
}
