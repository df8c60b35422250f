// The application's own tables that the settings name: `policy.table`, `labels.table` and `erasure.tables`.

import { UsageError } from "../base/errors.js";
import { asUuid, identifier, literal, qualified, type Sql, storableIds } from "../db/database.js";
import type { ApplicationTable, ThreadTable } from "../settings/settings.js";
import { type Layout, TABLE_NAMES } from "./layout.js";
import { latest } from "./lineage.js";

interface ColumnType {
  /** The setting that names the column, for messages. */
  setting: string;
  column: string;
  /** For a domain, its base type. */
  type: string;
}

/** One of the application's tables, once it has been found to be as the settings say. */
export interface CheckedTable {
  /** Quoted, with its schema. */
  name: string;
  /** The column of thread ids, quoted. */
  id: string;
  /** The SQL of a row's thread id, as `keyOf` spells it. */
  idText: string;
  /** The condition for the rows of the threads whose keys are in `$1`. It compares in the column's own type, for its index. */
  ofThreads: string;
  /** A thread id as the column spells it. Null where it cannot hold it. */
  keyOf(threadId: string): string | null;
  /** The same in SQL, for an expression of text. Its result can use the column's index. */
  keySql(threadId: string): string;
  /** Whether the settings give it a schema, so that it serves the threads of every schema. */
  shared: boolean;
  typeOf(setting: string, column: string): ColumnType;
}

const COLUMN_TYPES = `
  select coalesce((select json_object_agg(a.attname, coalesce(nullif(t.typbasetype, 0), t.oid)::regtype::text)
      from pg_attribute a join pg_type t on t.oid = a.atttypid
      where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped), '{}') as types
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where n.nspname = $1::text and c.relname = $2::text and c.relkind in ('r', 'p', 'v', 'm', 'f')`;

const TEXT_TYPE = /^(text|character|character varying|(.*\.)?citext)$/;
const UUID = "[0-9a-f]{4}(-?[0-9a-f]{4}){7}";
const INTEGER_TYPE = /^(smallint|integer|bigint)$/;

/** Throws if the table, or its column of ids, is not as the settings say. `section` is where they name it. */
export async function checkTable(
  sql: Sql,
  section: string,
  table: ThreadTable,
  threadSchema: string,
): Promise<CheckedTable> {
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
  const { parameter, keyOf, keySql } = idMatcher(id);
  const column = identifier(table.id);
  return {
    name,
    id: column,
    idText: `${column}::text`,
    ofThreads: `${column} = any(${parameter})`,
    keyOf,
    keySql,
    shared: table.schema !== undefined,
    typeOf,
  };
}

/**
 * Whether the table is absent, and may be: from a schema that has lost LangGraph's tables too, as in a database rebuilt
 * from the store, or from one that has restored copies of another's threads.
 */
export async function isAcceptablyMissing(
  sql: Sql,
  table: ThreadTable,
  { schema, layout }: { schema: string; layout: Layout | null },
): Promise<boolean> {
  if (await readColumnTypes(sql, table.schema ?? schema, table.name)) return false;
  if (!layout) return true;
  if (table.schema !== undefined || !(await readColumnTypes(sql, "coldthread", "copies"))) return false;
  const copies = await sql.query(
    `select from coldthread.copies where to_server is null and to_schema = $1 and schema_name <> $1
     union all select from coldthread.erasure_requests where schema_name = $1 and copy_of is not null limit 1`,
    [schema],
  );
  return copies.length > 0;
}

/** The columns' types by name. Null if there is no such table or view. */
async function readColumnTypes(sql: Sql, schema: string, name: string): Promise<Map<string, string> | null> {
  const [found] = await sql.query<{ types: Record<string, string> }>(COLUMN_TYPES, [schema, name]);
  return found ? new Map(Object.entries(found.types)) : null;
}

export function threadKeysFor(table: CheckedTable, threadIds: string[]): string[] {
  return storableIds(threadIds).flatMap((threadId) => table.keyOf(threadId) ?? []);
}

function wrongType({ setting, column, type }: ColumnType, wanted: string): UsageError {
  return new UsageError(`${setting}: the column ${identifier(column)} has the type ${type}`, {
    hint: `Name a ${wanted} column, or a view that casts this one.`,
  });
}

function idMatcher(id: ColumnType): Pick<CheckedTable, "keyOf" | "keySql"> & { parameter: string } {
  const castIf = (pattern: string, type: string) => (text: string) =>
    `case when ${text} ~* '^(${pattern})$' then ${text}::${type} end`;
  if (TEXT_TYPE.test(id.type))
    return { parameter: "$1", keyOf: (threadId) => threadId, keySql: (text) => `${text} collate "default"` };
  if (id.type === "uuid")
    return { parameter: "$1::uuid[]", keyOf: asUuid, keySql: castIf(`${UUID}|[{]${UUID}[}]`, "uuid") };
  if (!INTEGER_TYPE.test(id.type)) throw wrongType(id, "text, uuid or integer");
  const isBigint = (text: string): boolean =>
    /^-?\d{1,19}$/.test(text) && `${BigInt.asIntN(64, BigInt(text))}` === text;
  return {
    parameter: "$1::bigint[]",
    keyOf: (threadId) => (isBigint(threadId) ? threadId : null),
    keySql: (text) =>
      `case when (${castIf("0|-?[1-9][0-9]{0,18}", "numeric")(text)}) between ${-(2n ** 63n)} and ${2n ** 63n - 1n} then ${text}::bigint end`,
  };
}

/** `FROM` and `WHERE` for one thread's rows. */
export function threadRowsSql(table: CheckedTable, threadId: string): string {
  const keys = threadKeysFor(table, [threadId]).map((key) => `"${key.replace(/["\\]/g, "\\$&")}"`);
  return `from ${table.name} where ${table.ofThreads.replace(/\$1(?=(::\w+\[\])?\)$)/, () => literal(`{${keys.join()}}`))}`;
}

export async function countThreadRowsIn(sql: Sql, tables: CheckedTable[], threadId: string): Promise<number> {
  if (tables.length === 0) return 0;
  const counts = tables.map((table) => `(select count(*) ${threadRowsSql(table, threadId)})`);
  return (await sql.query<{ rows: number }>(`select (${counts.join(" + ")})::int as rows`))[0]?.rows ?? 0;
}

/**
 * The tables that may hold something of the schema's threads, other than LangGraph's three and those in `except`: each
 * with a column of thread ids, or a foreign key to or from one of those. Another schema that has LangGraph's tables has
 * threads of its own, so only a foreign key counts there.
 */
export async function findRelatedTables(
  sql: Sql,
  schema: string,
  except: string[],
  named: string[],
): Promise<string[]> {
  const rows = await sql.query<{ schema: string; name: string }>(
    `with own as (select c.oid from pg_class c join pg_namespace n on n.oid = relnamespace
         where nspname = $1::text and relname = any($2::name[])),
       covered as (table own union select to_regclass(name) from unnest($3::text[]) name)
     select nspname as schema, relname as name from pg_class c join pg_namespace n on n.oid = relnamespace
     where relkind in ('r', 'p', 'm', 'f') and not relispartition and relpersistence <> 't' and nspname <> 'coldthread'
       and not (nspname = 'repack' and relname ~ '^(table|log)_[0-9]+$')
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

/** What `policy.table` says of a thread. */
export interface PolicyTableRow {
  status: string | null;
  updatedAt: Date | null;
}

const NUMBER_TYPE = /^(smallint|integer|bigint|numeric|real|double precision)$/;

/** Seconds by which the last time zone, UTC-12, trails UTC. */
const LAST_TIME_ZONE_SECONDS = 12 * 3600;
const DAY_SECONDS = 24 * 3600;
/** The last millisecond of the year 9999. */
const LATEST_TIME = 253_402_300_799_999;

/** Most cautious first. A status that maps to no state comes before them all, since it keeps the thread. */
const MOST_CAUTIOUS_FIRST: (string | undefined)[] = ["waiting", "unknown", "stopped", "failed", "finished"];

/** What `policy.table` says of those threads that it lists. */
export async function readPolicyTable(
  sql: Sql,
  table: ApplicationTable,
  sweptSchema: string,
  threadIds: string[],
): Promise<Map<string, PolicyTableRow>> {
  const checked = await checkTable(sql, "policy.table", table, sweptSchema);
  const { typeOf } = checked;
  const status = table.status === undefined ? "null" : identifier(typeOf("status", table.status).column);
  const seconds = table.updatedAt === undefined ? "null" : epochSeconds(typeOf("updatedAt", table.updatedAt));
  const rows = await sql.query<{ key: string; status: string | null; seconds: number | null }>(
    `select ${checked.idText} as key, ${status}::text as status, (${seconds})::float8 as seconds
     from ${checked.name} where ${checked.ofThreads}`,
    [threadKeysFor(checked, threadIds)],
  );
  const byKey = new Map<string | null, PolicyTableRow>();
  for (const row of rows) {
    const policyRow = { status: row.status, updatedAt: toDate(row.seconds) };
    const other = byKey.get(row.key);
    byKey.set(row.key, other ? moreCautious(table, policyRow, other) : policyRow);
  }
  const byThread = new Map<string, PolicyTableRow>();
  for (const threadId of threadIds) {
    const policyRow = byKey.get(checked.keyOf(threadId));
    if (policyRow) byThread.set(threadId, policyRow);
  }
  return byThread;
}

/** A time with no zone is read as the latest instant that it could mean, and a number's unit from its size. */
function epochSeconds(updatedAt: ColumnType): string {
  const value = identifier(updatedAt.column);
  if (updatedAt.type === "timestamp with time zone") return `extract(epoch from ${value})`;
  if (updatedAt.type === "timestamp without time zone")
    return `extract(epoch from ${value}) + ${LAST_TIME_ZONE_SECONDS}`;
  if (updatedAt.type === "date") return `extract(epoch from ${value}) + ${DAY_SECONDS + LAST_TIME_ZONE_SECONDS}`;
  if (!NUMBER_TYPE.test(updatedAt.type)) throw wrongType(updatedAt, "timestamptz, timestamp, date or epoch number");
  return `${value} / case when ${value} < 1e11 then 1 when ${value} < 1e14 then 1e3 when ${value} < 1e17 then 1e6 else 1e9 end`;
}

/** `infinity` and NaN count as never old. */
function toDate(seconds: number | null): Date | null {
  if (seconds === null) return null;
  if (Number.isNaN(seconds)) return new Date(LATEST_TIME);
  return new Date(Math.min(Math.max(0, Math.round(seconds * 1000)), LATEST_TIME));
}

/** Of two rows for one thread, takes the status and the time that keep it longest. */
function moreCautious({ states }: ApplicationTable, one: PolicyTableRow, other: PolicyTableRow): PolicyTableRow {
  const rank = ({ status }: PolicyTableRow): number =>
    status === null ? -1 : MOST_CAUTIOUS_FIRST.indexOf(Object.hasOwn(states, status) ? states[status] : status);
  return {
    status: rank(one) <= rank(other) ? one.status : other.status,
    updatedAt: latest([one.updatedAt, other.updatedAt].filter((time) => time !== null)),
  };
}
