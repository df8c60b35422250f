// The guard's triggers on LangGraph's tables. Their function, `coldthread.guard`, is part of the catalog.

import { literal, type Sql } from "../db/database.js";
import { hasColumn, type Layout, TABLE_NAMES, type TableName, tableOf } from "./layout.js";

/** The SQLSTATE with which the guard refuses a write to an archived thread. */
export const THREAD_IS_ARCHIVED = "CT001";

/** The SQLSTATE with which the guard refuses a late write to an erased thread. */
export const THREAD_WAS_ERASED = "CT003";

const DELETE_BIT = 8;
const TRIGGER = "coldthread_guard";

export interface GuardedTable {
  table: TableName;
  /** The trigger exists, though it may be disabled. */
  present: boolean;
  /** It fires, on every partition too. */
  active: boolean;
  owner: string;
  mayCreate: boolean;
  mayDrop: boolean;
}

const GUARDED_TABLES = `
  select c.relname as table, pg_get_userbyid(c.relowner) as owner,
    has_table_privilege(c.oid, 'trigger') as "mayCreate", pg_has_role(c.relowner, 'usage') as "mayDrop",
    exists (select from pg_trigger where tgrelid = c.oid and tgname = $3) as present,
    not exists (select from (select c.oid union select relid from pg_partition_tree(c.oid)) member
      where not exists (select from pg_trigger where tgrelid = member.oid and tgname = $3 and tgenabled in ('O', 'A')
        -- A renamed schema leaves the trigger asking about the old name.
        and position(convert_to($1, current_setting('server_encoding')) || decode('00', 'hex') in tgargs) = 1
        and tgtype & ${DELETE_BIT} > 0)) as active
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where n.nspname = $1::text and c.relname = any($2::name[]) order by array_position($2, c.relname)`;

export function readGuard(sql: Sql, layout: Layout): Promise<GuardedTable[]> {
  return sql.query<GuardedTable>(GUARDED_TABLES, [layout.schema, TABLE_NAMES, TRIGGER]);
}

/** Whether the guard fires on all three tables. Needs no catalog. */
export async function guardIsOn(sql: Sql, layout: Layout): Promise<boolean> {
  return (await readGuard(sql, layout)).filter(({ active }) => active).length === TABLE_NAMES.length;
}

export function createGuardSql(layout: Layout, table: TableName): string {
  const parentColumn = {
    checkpoints: "parent_checkpoint_id",
    checkpoint_writes: "checkpoint_id",
    checkpoint_blobs: "",
  }[table];
  const triggerArguments = [
    layout.schema,
    ...(hasColumn(layout.tables[table], parentColumn) ? [parentColumn] : []),
  ].map((text) => literal(text));
  return `create trigger ${TRIGGER} before insert or update or delete on ${tableOf(layout, table)}
  for each row execute function coldthread.guard(${triggerArguments.join(", ")});`;
}

export function dropGuardSql(layout: Layout, table: TableName): string {
  return `drop trigger if exists ${TRIGGER} on ${tableOf(layout, table)};`;
}

/** The isolation level that the role's sessions start with, as far as this session can tell. */
export async function defaultIsolation(sql: Sql, role: string): Promise<string> {
  const [row] = await sql.query<{ level: string }>(
    `select lower(coalesce((
        select split_part(setting, '=', 2) from pg_db_role_setting, unnest(setconfig) setting
        where setting like 'default_transaction_isolation=%'
          and setrole in (0, (select oid from pg_roles where rolname = $1))
          and setdatabase in (0, (select oid from pg_database where datname = current_database()))
        order by setrole desc, setdatabase desc limit 1),
      current_setting('default_transaction_isolation'))) as level`,
    [role],
  );
  return row?.level ?? "read committed";
}
