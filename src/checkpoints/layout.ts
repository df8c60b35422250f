import { UsageError } from "../base/errors.js";
import { literal, qualified, type Sql } from "../db/sql.js";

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

const SHAPES = `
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

/** By `relkind`. Their rows have no `xmin` of their own, so no delete could be checked against what was archived. */
const NOT_TABLES: Record<string, string> = { v: "a view", m: "a materialized view", f: "a foreign table" };

/** Those of the three tables that exist. */
export async function readShapes(sql: Sql, schema: string): Promise<Partial<PerTable<TableShape>>> {
  const rows = await sql.query<TableShape & { name: TableName; kind: string }>(SHAPES, [schema, TABLE_NAMES]);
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
