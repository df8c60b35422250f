import { identifier, type Sql } from "../db/sql.js";
import { ASKED_THREADS, askedRows, askedValues } from "./asked-threads.js";
import type { Layout } from "./layout.js";
import { type Column, type PerTable, perTable, TABLE_NAMES, type TableName, totalOf } from "./tables.js";

export interface ThreadSize {
  rows: PerTable<number>;
  /** Close to what binary `COPY` will send. A jsonb value counts as stored, so a compressed one counts low. */
  bytes: number;
  /** As stored, compressed, without indexes. */
  diskBytes: number;
}

type Totals = [rows: number, bytes: number, diskBytes: number];

const NO_ROWS: Totals = [0, 0, 0];
const COPY_ROW_HEADER = 2;
const COPY_FIELD_HEADER = 4;
/** The tuple's header and its line pointer. */
const DISK_ROW_HEADER = 28;

/** A size for every id given, zero where it has no row. No value is decompressed or fetched from TOAST. */
export async function measureThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, ThreadSize>> {
  const rows = await sql.query<{ id: string } & PerTable<Totals>>(
    `select asked.as_text as id, ${TABLE_NAMES.map((table) => totals(layout, table)).join(", ")} from ${ASKED_THREADS}`,
    askedValues(layout, threadIds),
  );
  const found = new Map(rows.map((row) => [row.id, row]));
  return new Map(threadIds.map((id) => [id, toSize(found.get(id) ?? perTable(() => NO_ROWS))]));
}

/** Likewise for some rows of each thread: those named `r` in what `from` gives for each table, after `prefix`. */
export async function measureRows(
  sql: Sql,
  layout: Layout,
  prefix: string,
  from: (table: TableName) => string,
): Promise<(threadId: string) => ThreadSize> {
  const selects = TABLE_NAMES.map(
    (table) =>
      `select '${table}' as "table", r.thread_id::text as id, ${sums(layout, table)} as totals from ${from(table)} group by r.thread_id`,
  );
  const rows = await sql.query<{ table: TableName; id: string; totals: Totals }>(
    `${prefix} ${selects.join(" union all ")}`,
  );
  const found = new Map(rows.map(({ table, id, totals }) => [`${table}/${id}`, totals]));
  return (threadId) => toSize(perTable((table) => found.get(`${table}/${threadId}`) ?? NO_ROWS));
}

function toSize(tables: PerTable<Totals>): ThreadSize {
  return {
    rows: perTable((table) => tables[table][0]),
    bytes: totalOf(perTable((table) => tables[table][1])),
    diskBytes: totalOf(perTable((table) => tables[table][2])),
  };
}

function totals(layout: Layout, table: TableName): string {
  return `(select ${sums(layout, table)} ${askedRows(layout, table)}) as ${table}`;
}

function sums(layout: Layout, table: TableName): string {
  const { columns } = layout.tables[table];
  const sum = (header: number, size: (column: Column) => string): string =>
    `coalesce(sum(${header} + ${columns.map((column) => `coalesce(${size(column)}, 0)`).join(" + ")}), 0)`;
  const bytes = sum(COPY_ROW_HEADER + COPY_FIELD_HEADER * columns.length, sentSize);
  const diskBytes = sum(DISK_ROW_HEADER, storedSize);
  return `to_json(array[count(*), ${bytes}, ${diskBytes}])`;
}

function sentSize(column: Column): string {
  const knowsItsLength = /^(bytea|text|character varying(\(\d+\))?)$/.test(column.type);
  return knowsItsLength ? `octet_length(r.${identifier(column.name)})` : storedSize(column);
}

function storedSize(column: Column): string {
  return `pg_column_size(r.${identifier(column.name)})`;
}
