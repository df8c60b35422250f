import type { Sql } from "../db/sql.js";
import { asUuid, identifier, literal, qualified, storable } from "../db/sql.js";
import { UsageError } from "../errors.js";
import type { ThreadTable } from "../settings/settings.js";
import { TABLE_NAMES } from "./tables.js";

export interface ColumnType {
  /** The setting that names the column, for messages. */
  setting: string;
  column: string;
  /** A domain's is its base type's. */
  type: string;
}

/** One of the application's tables, as the database has it. */
export interface OpenTable {
  /** Quoted, with its schema. */
  name: string;
  /** The SQL of a row's thread id, as `keyOf` spells it. */
  idText: string;
  /** The condition for the rows of the threads whose keys are in `$1`. It compares in the column's own type, for its index. */
  ofThreads: string;
  /** A thread id as the column spells it. Null where it cannot hold it. */
  keyOf(threadId: string): string | null;
  idType: string;
  typeOf(setting: string, column: string): ColumnType;
}

const COLUMN_TYPES = `
  select coalesce((select json_object_agg(a.attname, coalesce(nullif(t.typbasetype, 0), t.oid)::regtype::text)
      from pg_attribute a join pg_type t on t.oid = a.atttypid
      where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped), '{}') as types
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where n.nspname = $1::text and c.relname = $2::text and c.relkind in ('r', 'p', 'v', 'm', 'f')`;

const TEXT = /^(text|character|character varying|(.*\.)?citext)$/;
const INTEGER = /^(smallint|integer|bigint)$/;

/** The columns' types by name. Null if there is no such table or view. */
export async function readColumnTypes(sql: Sql, schema: string, name: string): Promise<Map<string, string> | null> {
  const [found] = await sql.query<{ types: Record<string, string> }>(COLUMN_TYPES, [schema, name]);
  return found ? new Map(Object.entries(found.types)) : null;
}

/** `section` is where the settings name the table. Throws if the table, or its column of ids, is not as they say. */
export async function openTable(
  sql: Sql,
  section: string,
  table: ThreadTable,
  threadSchema: string,
): Promise<OpenTable> {
  const schema = table.schema ?? threadSchema;
  const name = qualified(schema, table.name);
  const types = await readColumnTypes(sql, schema, table.name);
  if (!types) {
    throw new UsageError(`${section}.name: the table ${name} does not exist`, {
      hint: `Names are case-sensitive. For a table in another schema, set ${section}.schema.`,
    });
  }
  const typeOf = (setting: string, column: string): ColumnType => {
    const type = types.get(column);
    if (type !== undefined) return { setting: `${section}.${setting}`, column, type };
    throw new UsageError(`${section}.${setting}: ${name} has no column ${identifier(column)}`, {
      hint: `Name one of ${[...types.keys()].join(", ")}.`,
    });
  };
  const id = typeOf("id", table.id);
  const { parameter, keyOf } = idMatcher(id);
  const column = identifier(table.id);
  return {
    name,
    idText: `${column}::text`,
    ofThreads: `${column} = any(${parameter})`,
    keyOf,
    idType: id.type,
    typeOf,
  };
}

export function keysIn(table: OpenTable, threadIds: string[]): string[] {
  return storable(threadIds).flatMap((threadId) => table.keyOf(threadId) ?? []);
}

export function wrongType({ setting, column, type }: ColumnType, wanted: string): UsageError {
  return new UsageError(`${setting}: the column ${identifier(column)} has the type ${type}`, {
    hint: `Name a ${wanted} column, or a view that casts this one.`,
  });
}

function idMatcher(id: ColumnType): { parameter: string; keyOf: OpenTable["keyOf"] } {
  if (TEXT.test(id.type)) return { parameter: "$1", keyOf: (threadId) => threadId };
  if (id.type === "uuid") return { parameter: "$1::uuid[]", keyOf: asUuid };
  if (!INTEGER.test(id.type)) throw wrongType(id, "text, uuid or integer");
  const isBigint = (text: string): boolean =>
    /^-?\d{1,19}$/.test(text) && `${BigInt.asIntN(64, BigInt(text))}` === text;
  return { parameter: "$1::bigint[]", keyOf: (threadId) => (isBigint(threadId) ? threadId : null) };
}

/** `FROM` and `WHERE` for one thread's rows. */
export function rowsIn(table: OpenTable, threadId: string): string {
  const keys = keysIn(table, [threadId]).map((key) => `"${key.replace(/["\\]/g, "\\$&")}"`);
  return `from ${table.name} where ${table.ofThreads.replace(/\$1(?=(::\w+\[\])?\)$)/, () => literal(`{${keys.join()}}`))}`;
}

export async function countRowsIn(sql: Sql, tables: OpenTable[], threadId: string): Promise<number> {
  if (tables.length === 0) return 0;
  const counts = tables.map((table) => `(select count(*) ${rowsIn(table, threadId)})`);
  return (await sql.query<{ rows: number }>(`select (${counts.join(" + ")})::int as rows`))[0]?.rows ?? 0;
}

/**
 * The tables that may hold something of the schema's threads, other than LangGraph's three and those in `except`: each
 * with a column of thread ids, or a foreign key to or from one of those. Another schema that has LangGraph's tables has
 * threads of its own, so only a foreign key counts there.
 */
export async function relatedTables(sql: Sql, schema: string, except: string[], named: string[]): Promise<string[]> {
  const rows = await sql.query<{ schema: string; name: string }>(
    `with own as (select c.oid from pg_class c join pg_namespace n on n.oid = relnamespace
         where nspname = $1::text and relname = any($2::name[])),
       covered as (table own union select to_regclass(name) from unnest($3::text[]) name)
     select nspname as schema, relname as name from pg_class c join pg_namespace n on n.oid = relnamespace
     where relkind in ('r', 'p', 'm', 'f') and not relispartition and relpersistence <> 't' and nspname <> 'coldthread'
       and not exists (select from covered where oid = c.oid)
       and (c.oid in (select to_regclass(name) from unnest($4::text[]) name)
         or exists (select from pg_constraint where contype = 'f' and (conrelid = c.oid and confrelid in (table covered)
           or confrelid = c.oid and conrelid in (table own)))
         or exists (select from pg_attribute where attrelid = c.oid and not attisdropped and attname ~* 'thread_?id$')
           and (nspname = $1::text or not exists (select from pg_class where relnamespace = n.oid and relname = 'checkpoints')))
     order by 1, 2`,
    [schema, TABLE_NAMES, except, named],
  );
  return rows.map((table) => `${table.schema}.${table.name}`);
}
