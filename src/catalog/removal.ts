import type { Sql } from "../db/sql.js";
import type { ArchiveId } from "./archives.js";
import { threadDigestSql } from "./journal.js";

export interface RestoredCopy {
  /** Null for this database. */
  server: string | null;
  schema: string;
  threadId: string;
}

export function readCopies(sql: Sql, schema: string, threadId: string): Promise<RestoredCopy[]> {
  return sql.query<RestoredCopy>(
    `select distinct to_server as server, to_schema as schema, to_thread_id as "threadId" from coldthread.copies
      where schema_name = $1 and thread_id = $2`,
    [schema, threadId],
  );
}

export async function dropArchives(sql: Sql, archives: ArchiveId[]): Promise<void> {
  await sql.query(
    `delete from coldthread.archives a using json_to_recordset($1) gone(schema text, "threadId" text, generation int)
      where (a.schema_name, a.thread_id, a.generation) = (gone.schema, gone."threadId", gone.generation)`,
    [JSON.stringify(archives.map(({ schema, threadId, generation }) => ({ schema, threadId, generation })))],
  );
}

/** Removes the threads' status. Where they were restored to is kept, for an erasure to find. */
export async function dropStatuses(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query("delete from coldthread.threads where schema_name = $1 and thread_id = any($2)", [schema, threadIds]);
}

const OWN = "schema_name = $1 and thread_id = $2";

/** Every row that names a thread, but for holds in force. */
const MENTIONS = Object.entries({
  archives: OWN,
  threads: OWN,
  live_threads: OWN,
  sightings: OWN,
  cursors: OWN,
  erasure_requests: OWN,
  journal_names: "thread_digest = coldthread.thread_digest($1, $2)",
  holds: `${OWN} and released_at is not null`,
  copies: `(${OWN}) or (to_server is null and to_schema = $1 and to_thread_id = $2)`,
});

export async function isMentioned(sql: Sql, schema: string, threadId: string): Promise<boolean> {
  const tests = MENTIONS.map(([table, rows]) => `exists (select from coldthread.${table} where ${rows})`);
  return (await sql.query(`select where ${tests.join(" or ")}`, [schema, threadId])).length > 0;
}

/** The caller has the thread's lock. */
export async function dropThread(sql: Sql, schema: string, threadId: string): Promise<void> {
  const deletes = MENTIONS.map(([table, rows]) => `${table} as (delete from coldthread.${table} where ${rows})`);
  await sql.query(`with ${deletes.join(", ")} select`, [schema, threadId]);
}

/** Those of the threads that a hold, a request for erasure or a tombstone speaks of. */
export async function threadsWithTrace(sql: Sql, schema: string, threadIds: string[]): Promise<string[]> {
  const own = "schema_name = $1 and thread_id = wanted";
  const rows = await sql.query<{ id: string }>(
    `select wanted as id from unnest($2::text[]) wanted, coldthread.control
     where exists (select from coldthread.holds where ${own}) or exists (select from coldthread.erasure_requests where ${own})
       or exists (select from coldthread.tombstones where thread_digest = ${threadDigestSql("$1", "wanted")})`,
    [schema, threadIds],
  );
  return rows.map(({ id }) => id);
}
