import type { Sql } from "../db/sql.js";
import { type Fingerprint, fingerprintsOf, marks, sameFingerprint } from "./fingerprint.js";
import { type Layout, rowsOf, tableOf } from "./layout.js";
import { threadsWithRows } from "./presence.js";
import { TABLE_NAMES, totalOf } from "./tables.js";

/** Deletes rows of the threads, and returns each thread as it was found, or nothing for one that must be undone. */
export type Removal = (sql: Sql, layout: Layout, threadIds: string[]) => Promise<Map<string, Fingerprint>>;

/** Each round is a subtransaction, and Postgres slows down for everyone past 64 of those. */
const MAX_ROUNDS = 8;
/** Milliseconds. Far below `deadlock_timeout`, so that in a deadlock it is coldthread that gives way. */
const ROW_WAIT = 20;

/** Holds off `ALTER TABLE`, new triggers and new foreign keys, but no reader or writer. */
export async function lockDefinitions(sql: Sql, layout: Layout): Promise<void> {
  await sql.query(`lock table ${TABLE_NAMES.map((table) => tableOf(layout, table)).join(", ")} in row exclusive mode`);
}

/**
 * Applies `remove` to each thread that is still exactly as its fingerprint says, and returns their ids.
 * Every other thread is left whole. Needs a READ COMMITTED transaction.
 */
export async function removeUnchanged(
  sql: Sql,
  layout: Layout,
  expected: Map<string, Fingerprint>,
  remove: Removal,
): Promise<string[]> {
  let threadIds = await lockRows(sql, layout, expected);
  await sql.query(`set local lock_timeout = ${ROW_WAIT}; savepoint untouched`);
  for (let round = 0; round < MAX_ROUNDS && threadIds.length > 0; round++) {
    const found = await remove(sql, layout, threadIds);
    const unchanged = threadIds.filter((id) => sameFingerprint(found.get(id), expected.get(id)));
    if (unchanged.length === threadIds.length) return threadIds;
    await sql.query("rollback to savepoint untouched");
    threadIds = unchanged;
  }
  return [];
}

export const deleteThreads: Removal = async (sql, layout, threadIds) => {
  const deletes = TABLE_NAMES.map(
    (table) => `deleted_${table} as (delete ${rowsOf(layout, table, threadIds)} returning ${marks(layout, table)})`,
  );
  const deleted = await fingerprintsOf(sql, (table) => `deleted_${table}`, `with ${deletes.join(", ")}`);
  // Rows committed while the delete ran are invisible to it, and would be left as half a thread.
  for (const id of await threadsWithRows(sql, layout, threadIds)) deleted.delete(id);
  return deleted;
};

/** Deletes whatever a thread has, and returns how many rows that was. Null if rows keep arriving. */
export async function purgeThread(sql: Sql, layout: Layout, threadId: string): Promise<number | null> {
  const deletes = TABLE_NAMES.map(
    (table) => `${table}_gone as (delete ${rowsOf(layout, table, [threadId])} returning 1)`,
  );
  const counts = TABLE_NAMES.map((table) => `(select count(*) from ${table}_gone)`);
  let rows = 0;
  for (let round = 0; round < MAX_ROUNDS; round++) {
    const [gone] = await sql.query<{ rows: number }>(
      `with ${deletes.join()} select (${counts.join("+")})::int as rows`,
    );
    rows += gone?.rows ?? 0;
    if ((await threadsWithRows(sql, layout, [threadId])).size === 0) return rows;
  }
  return null;
}

/**
 * Returns the threads whose rows could all be locked without waiting. Never waiting for the application is what
 * keeps it from becoming a deadlock's victim.
 */
async function lockRows(sql: Sql, layout: Layout, expected: Map<string, Fingerprint>): Promise<string[]> {
  const threadIds = [...expected.keys()];
  if (!(await mayLockRows(sql, layout))) return threadIds;
  const selects = TABLE_NAMES.map(
    (table) => `select * from (select thread_id::text ${rowsOf(layout, table, threadIds)} for update skip locked) rows`,
  );
  const counts = await sql.query<{ id: string; locked: number }>(
    `select thread_id as id, count(*)::int as locked from (${selects.join(" union all ")}) locked group by 1`,
  );
  return counts
    .filter(({ id, locked }) => {
      const fingerprint = expected.get(id);
      return fingerprint && locked === totalOf(fingerprint.rows);
    })
    .map(({ id }) => id);
}

/** `FOR UPDATE` needs the UPDATE privilege. A role without it yields through the short lock timeout alone. */
async function mayLockRows(sql: Sql, layout: Layout): Promise<boolean> {
  const [access] = await sql.query<{ granted: boolean }>(
    `select bool_and(has_any_column_privilege(name, 'update')) as granted from unnest($1::text[]) name`,
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
  return access?.granted === true;
}
