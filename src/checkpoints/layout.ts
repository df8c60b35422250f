// LangGraph's three tables: their shape in one schema, whether coldthread can work on them, and SQL for a thread's
// rows.

import { RefusedError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { literal, qualified, type Sql, storableIds } from "../db/database.js";

/** The tables that hold a thread, in the order in which they are archived and restored. */
export const TABLE_NAMES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"] as const;
export type TableName = (typeof TABLE_NAMES)[number];
export type PerTable<T> = Record<TableName, T>;

export interface Column {
  name: string;
  /** As `format_type` prints it. */
  type: string;
  notNull: boolean;
  /** The default's SQL expression. */
  default: string | null;
}

/** What it takes to read a table's rows and to create it again. */
export interface TableShape {
  /** In the table's order. Generated columns are left out, as `COPY` leaves them out. */
  columns: Column[];
  primaryKey: string[];
  /** Plain b-tree indexes on columns. */
  indexes: { name: string; columns: string[] }[];
}

/** LangGraph's tables as one schema has them now. */
export interface Layout {
  schema: string;
  tables: PerTable<TableShape>;
}

const REQUIRED_COLUMNS: PerTable<string[]> = {
  checkpoints: ["thread_id", "checkpoint_ns", "checkpoint", "metadata"],
  checkpoint_blobs: ["thread_id", "checkpoint_ns", "channel", "type", "blob"],
  checkpoint_writes: ["thread_id", "checkpoint_ns", "checkpoint_id", "task_id", "idx", "channel", "type", "blob"],
};

const INDEXED_COLUMNS = `(select json_agg(a.attname order by k.position)
  from unnest(i.indkey) with ordinality k(attnum, position)
  join pg_attribute a on a.attrelid = c.oid and a.attnum = k.attnum where k.position <= i.indnkeyatts)`;

const SHAPES_QUERY = `
  select c.relname as name, c.relkind as kind,
    (select json_agg(json_build_object('name', a.attname, 'type', format_type(a.atttypid, a.atttypmod),
        'notNull', a.attnotnull, 'default', case when a.attidentity = '' then pg_get_expr(d.adbin, d.adrelid) else 'identity' end) order by a.attnum)
      from pg_attribute a left join pg_attrdef d on d.adrelid = a.attrelid and d.adnum = a.attnum
      where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped and a.attgenerated = '') as columns,
    coalesce((select ${INDEXED_COLUMNS} from pg_index i where i.indrelid = c.oid and i.indisprimary), '[]')
      as "primaryKey",
    coalesce((select json_agg(json_build_object('name', x.relname, 'columns', ${INDEXED_COLUMNS}) order by x.relname)
      from pg_index i join pg_class x on x.oid = i.indexrelid join pg_am m on m.oid = x.relam
      where i.indrelid = c.oid and not i.indisunique and i.indexprs is null and i.indpred is null
        and m.amname = 'btree'), '[]') as indexes
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where n.nspname = $1::text and c.relname = any($2::name[]) and c.relkind in ('r', 'p', 'v', 'm', 'f')`;

/**
 * Relations that are refused, by `relkind`. Their rows have no `xmin` of their own, so no delete could be checked
 * against what was archived.
 */
const NOT_TABLES: Record<string, string> = { v: "a view", m: "a materialized view", f: "a foreign table" };

/** The shapes of those of the three tables that exist. */
export async function readShapes(sql: Sql, schema: string): Promise<Partial<PerTable<TableShape>>> {
  const rows = await sql.query<TableShape & { name: TableName; kind: string }>(SHAPES_QUERY, [schema, TABLE_NAMES]);
  const shapes: Partial<PerTable<TableShape>> = {};
  for (const { name, kind, ...shape } of rows) {
    if (NOT_TABLES[kind]) {
      throw new UsageError(`${qualified(schema, name)} is ${NOT_TABLES[kind]}, and coldthread works only on tables`, {
        hint: "Point it at the database and schema (COLDTHREAD_SCHEMA) that have the tables themselves, under LangGraph's names.",
      });
    }
    shapes[name] = { ...shape, columns: shape.columns ?? [] };
  }
  return shapes;
}

export async function readLayout(sql: Sql, schema: string): Promise<Layout> {
  return layoutOf(schema, await readShapes(sql, schema));
}

/** Null where the schema has none of the tables. */
export async function findLayout(sql: Sql, schema: string): Promise<Layout | null> {
  const shapes = await readShapes(sql, schema);
  return Object.keys(shapes).length === 0 ? null : layoutOf(schema, shapes);
}

export function layoutOf(schema: string, shapes: Partial<PerTable<TableShape>>): Layout {
  const hint = "Check COLDTHREAD_SCHEMA (it is case-sensitive) and the database name, or run the saver's setup().";
  const tables = perTable((table) => {
    const shape = shapes[table];
    const name = qualified(schema, table);
    if (!shape) throw new UsageError(`LangGraph's table ${name} does not exist`, { hint });
    const missing = REQUIRED_COLUMNS[table].find((column) => !hasColumn(shape, column));
    if (missing) throw new UsageError(`${name} has no column ${missing}, so it is not LangGraph's`, { hint });
    if (!/^(text|uuid|character varying(\(\d+\))?)$/.test(declaredIdType(shape))) {
      throw new UsageError(`${name}.thread_id has the type ${declaredIdType(shape)}`, {
        hint: "Only text, varchar and uuid ids are supported.",
      });
    }
    return shape;
  });
  return { schema, tables };
}

/** The saver's own record of its version. Null where it is missing or may not be read. */
export async function readSaverMigrations(sql: Sql, schema: string): Promise<number[] | null> {
  const table = qualified(schema, "checkpoint_migrations");
  const [access] = await sql.query<{ readable: boolean | null }>(
    "select has_table_privilege(to_regclass($1), 'select') as readable",
    [table],
  );
  if (!access?.readable) return null;
  return (await sql.query<{ v: number }>(`select v::int from ${table} order by v`)).map((row) => row.v);
}

/** The table's quoted name. */
export function tableOf(layout: Layout, table: TableName): string {
  return qualified(layout.schema, table);
}

/** The type to which a thread id is cast for this table. */
export function idType(shape: TableShape): "uuid" | "text" {
  return declaredIdType(shape) === "uuid" ? "uuid" : "text";
}

/** Whether the table could hold this id, spelled this way. Asking Postgres for any other would be an error. */
export function canHoldId(shape: TableShape, threadId: string): boolean {
  if (idType(shape) === "uuid") return /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/.test(threadId);
  const maxLength = /\d+/.exec(declaredIdType(shape))?.[0];
  return !threadId.includes("\0") && (!maxLength || [...threadId].length <= Number(maxLength));
}

/** The ids as an SQL array of the table's own id type, so that its index is used. */
export function idArray(shape: TableShape, threadIds: string[]): string {
  const possible = threadIds.filter((id) => canHoldId(shape, id));
  return `array[${possible.map((id) => literal(id)).join(",")}]::${idType(shape)}[]`;
}

/** `FROM` and `WHERE` for these threads' rows in one table. */
export function rowsOf(layout: Layout, table: TableName, threadIds: string[]): string {
  return `from ${tableOf(layout, table)} where thread_id = any(${idArray(layout.tables[table], threadIds)})`;
}

function declaredIdType(shape: TableShape): string {
  return shape.columns.find((column) => column.name === "thread_id")?.type ?? "";
}

export function perTable<T>(valueFor: (table: TableName) => T): PerTable<T> {
  return {
    checkpoints: valueFor("checkpoints"),
    checkpoint_blobs: valueFor("checkpoint_blobs"),
    checkpoint_writes: valueFor("checkpoint_writes"),
  };
}

export function totalOf(counts: PerTable<number>): number {
  return TABLE_NAMES.reduce((sum, table) => sum + counts[table], 0);
}

export function hasColumn(shape: TableShape, name: string): boolean {
  return shape.columns.some((column) => column.name === name);
}

/** The shallow saver keeps one checkpoint for each namespace, and overwrites it. */
export function isShallow(tables: PerTable<TableShape>): boolean {
  return !hasColumn(tables.checkpoints, "checkpoint_id");
}

const KEY_COLUMNS: PerTable<string[]> = {
  checkpoints: ["checkpoint_ns", "checkpoint_id"],
  checkpoint_blobs: ["checkpoint_ns", "channel", "version"],
  checkpoint_writes: ["checkpoint_ns", "checkpoint_id", "task_id", "idx"],
};

/** What tells a row from the others of its thread, whatever primary key the table was given. */
export function keyColumns(table: TableName, shape: TableShape): string[] {
  return KEY_COLUMNS[table].filter((name) => hasColumn(shape, name));
}

/**
 * One row for each thread, from `$1` and `$2`. Lateral subqueries over it probe an index for each id, where
 * `thread_id = any(…)` reads the whole of a table that was never analysed.
 */
export const ASKED_THREADS = "unnest($1::text[], $2::uuid[]) as asked(as_text, as_uuid)";

/** The values of `$1` and `$2` in `ASKED_THREADS`. */
export function askedValues(layout: Layout, threadIds: string[]): [string[], (string | null)[]] {
  const ids = storableIds([...new Set(threadIds)]);
  const uuidTable = TABLE_NAMES.map((table) => layout.tables[table]).find((shape) => idType(shape) === "uuid");
  return [ids, uuidTable ? ids.map((id) => (canHoldId(uuidTable, id) ? id : null)) : []];
}

/** `FROM` and `WHERE` for the rows of one thread of `ASKED_THREADS`, named `r`. */
export function askedRows(layout: Layout, table: TableName): string {
  return `from ${tableOf(layout, table)} r where r.thread_id = asked.as_${idType(layout.tables[table])}`;
}

/** A unique index of one of the three tables, or what it or one of its partitions is partitioned by. */
interface TableKey {
  table: TableName;
  /** Null for a partition key. */
  index: string | null;
  /** Whether it holds for every row of the table. */
  whole: boolean;
  /** The columns that it names, also through an expression or a generated column. */
  columns: { name: string; isTime: boolean; default: string | null }[];
}

/** Columns that the savers fill, beside those of their own keys. They differ between rows, never between tenants. */
const SAVER_COLUMNS = ["thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id", "task_path", "channel"];
/** The default of a surrogate key, or of a time that is kept as a number or text. */
const GENERATED_DEFAULT = /^identity$|nextval\(|uuid\w*\(|now\(\)|_timestamp\(\)|CURRENT_(DATE|TIME)|LOCALTIME/;

const TABLE_KEYS_QUERY = `
  with family as (
    select relname as name, c.oid as root, coalesce(relid, c.oid) as member
    from pg_class c join pg_namespace n on n.oid = relnamespace left join pg_partition_tree(c.oid) on true
    where nspname = $1::text and relname = any($2::name[])),
  keys as (
    select name, member, indexrelid::regclass::text as index, member = root and indpred is null and indisvalid as whole,
        (indkey::int2[])[:indnkeyatts - 1] as numbers, pg_get_expr(indexprs, member) as expressions
      from family join pg_index on indrelid = member where indisunique
    union all select name, member, null, false, partattrs::int2[], pg_get_expr(partexprs, member)
      from family join pg_partitioned_table on partrelid = member)
  select name as "table", index, whole, coalesce((
      select json_agg(json_build_object('name', attname, 'isTime', typcategory = 'D',
        'default', case when attidentity = '' then pg_get_expr(adbin, adrelid) else 'identity' end) order by attnum)
      from pg_attribute join pg_type t on t.oid = atttypid left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
      where attrelid = member and attnum > 0 and attgenerated = ''
        and (attnum = any(numbers) or quote_ident(attname) = any(words))), '[]') as columns
    from keys, lateral (select array(
      select (regexp_matches(concat_ws(' ', expressions, string_agg(pg_get_expr(adbin, adrelid), ' ')), '"[^"]*"|\\w+', 'g'))[1]
      from pg_attribute join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
      where attrelid = member and attnum = any(numbers) and attgenerated <> '') as words) read
    order by 1, 2`;

/**
 * A thread is told from others by its id alone. Where a column such as a tenant's is part of a row's identity, two
 * conversations can share an id, and would be classified, archived and erased as one.
 */
export async function refuseSharedIds(sql: Sql, layout: Layout): Promise<void> {
  const keys = await sql.query<TableKey>(TABLE_KEYS_QUERY, [layout.schema, TABLE_NAMES]);
  for (const table of TABLE_NAMES) {
    const saverKey = keyColumns(table, layout.tables[table]);
    const extraColumns = ({ columns }: TableKey): TableKey["columns"] =>
      columns.filter(({ name, isTime }) => !isTime && !saverKey.includes(name) && !SAVER_COLUMNS.includes(name));
    const tenantColumns = (key: TableKey): TableKey["columns"] =>
      extraColumns(key).filter((column) => !GENERATED_DEFAULT.test(column.default ?? ""));
    const has = ({ columns }: TableKey, names: string[]): boolean => columns.some(({ name }) => names.includes(name));
    const identities = keys.filter(
      (key) => key.table === table && (key.index === null || (has(key, ["thread_id"]) && has(key, saverKey))),
    );
    if (identities.some((key) => key.whole && extraColumns(key).length === 0)) continue;
    const shared = identities.find((key) => tenantColumns(key).length > 0);
    if (!shared) continue;
    const where = shared.index === null ? "partition key" : `unique index ${shared.index}`;
    const names = tenantColumns(shared)
      .map(({ name }) => quoted(name))
      .join(", ");
    throw new RefusedError(
      `${tableOf(layout, table)} has ${names} in its ${where}, so different conversations can share one thread id`,
      {
        hint:
          "coldthread tells threads apart by their id alone. Give each tenant a schema of its own; or, if no id is " +
          `shared, add a unique index on (${["thread_id", ...saverKey].join(", ")}).`,
      },
    );
  }
}
