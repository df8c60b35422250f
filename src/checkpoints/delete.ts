// Deletes threads' rows without ever making the application wait, and finds what would make a delete unsafe.

import { RefusedError } from "../base/errors.js";
import type { Sql } from "../db/database.js";
import { type CheckedTable, threadRowsSql } from "./application-tables.js";
import { type Fingerprint, fingerprintColumns, queryFingerprints, sameFingerprint } from "./copy-out.js";
import { type Layout, rowsOf, TABLE_NAMES, tableOf, totalOf } from "./layout.js";
import { REPACK_TRIGGER_FUNCTION } from "./repack.js";
import { threadsWithRows } from "./scan.js";

/**
 * Deletes rows of the threads, and returns each thread's fingerprint as it found it, or none for a thread whose delete
 * must be undone.
 */
export type RemoveRows = (sql: Sql, layout: Layout, threadIds: string[]) => Promise<Map<string, Fingerprint>>;

/** Each round is a subtransaction, and Postgres slows down for everyone past 64 of those. */
const MAX_ROUNDS = 8;
/** Milliseconds. Far below `deadlock_timeout`, so that in a deadlock it is coldthread that gives way. */
const ROW_LOCK_TIMEOUT = 20;

/** Holds off `ALTER TABLE`, new triggers and new foreign keys, but no reader or writer. */
export async function lockTableDefinitions(sql: Sql, layout: Layout): Promise<void> {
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
  remove: RemoveRows,
): Promise<string[]> {
  let threadIds = await lockRows(sql, layout, expected);
  await sql.query(`set local lock_timeout = ${ROW_LOCK_TIMEOUT}; savepoint untouched`);
  for (let round = 0; round < MAX_ROUNDS && threadIds.length > 0; round++) {
    const found = await remove(sql, layout, threadIds);
    const unchanged = threadIds.filter((id) => sameFingerprint(found.get(id), expected.get(id)));
    if (unchanged.length === threadIds.length) return threadIds;
    await sql.query("rollback to savepoint untouched");
    threadIds = unchanged;
  }
  return [];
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

export const deleteThreads: RemoveRows = async (sql, layout, threadIds) => {
  const deletes = TABLE_NAMES.map(
    (table) =>
      `deleted_${table} as (delete ${rowsOf(layout, table, threadIds)} returning ${fingerprintColumns(layout, table)})`,
  );
  const deleted = await queryFingerprints(sql, (table) => `deleted_${table}`, `with ${deletes.join(", ")}`);
  // Rows committed while the delete ran are invisible to it, and would be left as half a thread.
  for (const id of await threadsWithRows(sql, layout, threadIds)) deleted.delete(id);
  return deleted;
};

/**
 * Deletes whatever a thread has, in LangGraph's tables and in the application's, and returns how many rows that was.
 * Null if rows keep arriving. One statement deletes from all, so that no foreign key between them is in the way.
 */
export async function deleteThreadEverywhere(
  sql: Sql,
  layout: Layout | null,
  tables: CheckedTable[],
  threadId: string,
): Promise<{ rows: number; tableRows: number } | null> {
  const checkpointRows = layout ? TABLE_NAMES.map((table) => rowsOf(layout, table, [threadId])) : [];
  const allRows = [...checkpointRows, ...tables.map((table) => threadRowsSql(table, threadId))];
  const deleted = { rows: 0, tableRows: 0 };
  for (let round = 0; round < MAX_ROUNDS && allRows.length > 0; round++) {
    const [counted] = await sql.query<{ counts: number[] }>(
      `with ${allRows.map((rows, at) => `gone_${at} as (delete ${rows} returning 1)`).join()}
       select array[${allRows.map((_, at) => `(select count(*)::int from gone_${at})`).join()}] as counts`,
    );
    for (const [at, count] of (counted?.counts ?? []).entries())
      deleted[at < checkpointRows.length ? "rows" : "tableRows"] += count;
    if (!layout || (await threadsWithRows(sql, layout, [threadId])).size === 0) return deleted;
  }
  return allRows.length > 0 ? null : deleted;
}

/** How many rows this transaction has deleted from the tables, in whatever way, and from LangGraph's in any schema. */
export async function countDeleted(sql: Sql, tables: CheckedTable[]): Promise<number> {
  const [row] = await sql.query<{ rows: number; counting: boolean }>(
    `select coalesce(sum(pg_stat_get_xact_tuples_deleted(part)), 0)::float8 as rows,
       current_setting('track_counts')::boolean as counting from (
       select distinct part from pg_class c, lateral (select c.oid::regclass as part union select relid from pg_partition_tree(c.oid)) parts
       where relkind in ('r', 'p') and (relname = any($1::name[]) or c.oid = any($2::regclass[]))) family`,
    [TABLE_NAMES, tables.map(({ name }) => name)],
  );
  if (row?.counting) return row.rows;
  throw new RefusedError("Postgres does not count deleted rows, so a cascade from erasure.tables could not be seen", {
    hint: "Nothing was erased. Turn track_counts on, as it is by default.",
  });
}

type UnsafeDeleteKind = "foreign key" | "trigger" | "rule" | "child table";

/** A cascade, trigger or the like, by which a delete would destroy or change more than was archived. */
interface UnsafeDelete {
  kind: UnsafeDeleteKind;
  message: string;
  hint: string;
}

const DELETE_TRIGGER_BIT = 8;

const UNSAFE_DELETES = `
  with recursive family(oid) as (
    select unnest($1::regclass[])::oid
    union select inhrelid from pg_inherits join family on inhparent = family.oid)
  select 'foreign key' as kind, conname as name, conrelid::regclass::text as owner from pg_constraint
    where contype = 'f' and confdeltype in ('c', 'n', 'd') and confrelid in (table family)
    and conrelid <> all($3::regclass[])
  union all select 'trigger', tgname, tgrelid::regclass::text from pg_trigger
    where tgrelid in (table family) and not tgisinternal and tgenabled <> 'D'
      and tgtype & ${DELETE_TRIGGER_BIT} > 0 and tgname <> all($2::name[])
    and tgfoid not in (select p.oid from pg_proc p join pg_namespace n on n.oid = pronamespace where nspname = 'coldthread')
    and tgfoid not in (${REPACK_TRIGGER_FUNCTION})
  union all select 'rule', rulename, ev_class::regclass::text from pg_rewrite
    where ev_class in (table family) and ev_type = '4'
  union all select 'child table', relname, inhparent::regclass::text from pg_inherits join pg_class c on c.oid = inhrelid
    where inhparent in (table family) and not relispartition`;

const EXPLANATIONS: Record<UnsafeDeleteKind, (name: string, owner: string) => Omit<UnsafeDelete, "kind">> = {
  "foreign key": (name, owner) => ({
    message: `Deleting a thread would change rows of ${owner}, which are not archived, through its foreign key ${name}`,
    hint: "Drop that key, or make it ON DELETE NO ACTION so that the threads it points at stay.",
  }),
  trigger: (name, owner) => ({
    message: `The trigger ${name} on ${owner} runs on delete, and what it does is unknown`,
    hint: "If it destroys nothing, list it under allowTriggers in the settings; otherwise disable it.",
  }),
  rule: (name, owner) => ({ message: `The rule ${name} rewrites deletes on ${owner}`, hint: "Drop the rule." }),
  "child table": (name, owner) => ({
    message: `${name} inherits from ${owner} and may have columns that an archive would miss`,
    hint: "Use declarative partitions instead.",
  }),
};

/** A foreign key of a table in `deletedToo` is safe. */
export async function findUnsafeDeletes(
  sql: Sql,
  layout: Layout,
  allowTriggers: string[],
  deletedToo: string[] = [],
): Promise<UnsafeDelete[]> {
  const tables = TABLE_NAMES.map((table) => tableOf(layout, table));
  const found = await sql.query<{ kind: UnsafeDeleteKind; name: string; owner: string }>(UNSAFE_DELETES, [
    tables,
    allowTriggers,
    deletedToo,
  ]);
  return found.map(({ kind, name, owner }) => ({ kind, ...EXPLANATIONS[kind](name, owner) }));
}

export async function refuseUnsafeDeletes(
  sql: Sql,
  layout: Layout,
  allowTriggers: string[],
  deletedToo?: string[],
): Promise<void> {
  const [unsafe] = await findUnsafeDeletes(sql, layout, allowTriggers, deletedToo);
  if (unsafe) throw new RefusedError(unsafe.message, { hint: unsafe.hint });
}
