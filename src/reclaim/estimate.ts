// Estimates, from a sample of their pages, how small LangGraph's tables and the catalog's would be without empty room.

import { TABLE_NAMES } from "../checkpoints/layout.js";
import { type Database, identifier, type Sql } from "../db/database.js";

/** A table, or one partition of it. Sizes include TOAST data and indexes. */
export interface TableEstimate {
  oid: number;
  /** Qualified, and quoted where SQL needs it. */
  name: string;
  bytes: number;
  /** What a rewrite would leave. */
  compactBytes: number;
}

interface StoredTable extends Omit<TableEstimate, "compactBytes"> {
  pages: number;
  columns: string[];
  /** An index on an expression has null among its columns. */
  indexes: { bytes: number; columns: (string | null)[] }[];
}

/** Enough for a figure to show. `reclaim` itself reads more. */
const SAMPLE_PAGES = 300;
/** A rewrite that would return less than both of these is not worth its locks and its WAL. */
const LEAST_ROOM = 128 * 1024;
const LEAST_SHARE = 0.1;

const PAGE = 8192;
/** A row's header and line pointer, and an index entry's, each with the average padding. */
const ROW_OVERHEAD = 32;
const INDEX_ENTRY_OVERHEAD = 16;
const EXPRESSION_WIDTH = 16;
/** Pages are never quite full, and TOAST adds a header and an index entry to each 2 kB. */
const ROW_FILL = 0.93;
const INDEX_FILL = 0.9;

/**
 * Three of the catalog's tables are left out. `migrations` and `continuity` prove by their rows' `xmin` which database
 * this is, and a rewrite would change it. `copies` has no key.
 */
const STORED_TABLES = `
  with roots as (
    select c.oid from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and (nspname = any($1::name[]) and relname = any($2::name[])
      or nspname = 'coldthread' and relpersistence = 'p' and relname not in ('migrations', 'continuity', 'copies')))
  select c.oid, format('%I.%I', nspname, relname) as name, pg_total_relation_size(c.oid)::float8 as bytes,
    (pg_relation_size(c.oid) / current_setting('block_size')::int)::float8 as pages,
    (select json_agg(attname) from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped) as columns,
    (select coalesce(json_agg(json_build_object('bytes', pg_relation_size(indexrelid), 'columns', (
        select json_agg(attname) from unnest(indkey) k left join pg_attribute on (attrelid, attnum) = (c.oid, k)))), '[]')
      from pg_index where indrelid = c.oid) as indexes
  from pg_class c join pg_namespace n on n.oid = relnamespace
  where relkind = 'r' and c.oid in (table roots union select relid from roots, pg_partition_tree(roots.oid))
    and ($3 or has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))
  order by name`;

/** About how many bytes `reclaim` would return now, of the tables that this role may read. It needs no pg_repack. */
export async function estimateReclaim(db: Database, schemas: string[]): Promise<number> {
  const tables = await estimateTables(db, schemas, { samplePages: SAMPLE_PAGES, evenUnreadable: false });
  return tables.filter(isWorthReclaiming).reduce((sum, { bytes, compactBytes }) => sum + bytes - compactBytes, 0);
}

export function isWorthReclaiming({ bytes, compactBytes }: TableEstimate): boolean {
  return bytes - compactBytes >= Math.max(LEAST_ROOM, LEAST_SHARE * bytes);
}

/** With `evenUnreadable`, a table that the role may not read is an error. Without, it is left out. */
export async function estimateTables(
  db: Database,
  schemas: string[],
  { samplePages, evenUnreadable }: { samplePages: number; evenUnreadable: boolean },
): Promise<TableEstimate[]> {
  const stored = await db.transaction((tx) =>
    tx.query<StoredTable>(STORED_TABLES, [schemas, TABLE_NAMES, evenUnreadable]),
  );
  const estimates: TableEstimate[] = [];
  for (const table of stored) {
    const { oid, name, bytes } = table;
    const compact = bytes > LEAST_ROOM ? await db.transaction((tx) => compactSize(tx, table, samplePages)) : bytes;
    estimates.push({ oid, name, bytes, compactBytes: Math.min(bytes, compact) });
  }
  return estimates;
}

/** No value is fetched from TOAST. */
async function compactSize(sql: Sql, table: StoredTable, samplePages: number): Promise<number> {
  const share = Math.min(1, samplePages / (table.pages || 1));
  const sums = table.columns.map((name) => `coalesce(sum(pg_column_size(${identifier(name)})), 0)`);
  const [sample] = await sql.query<{ rows: number; widths: number[] }>(
    `select count(*)::float8 as rows, to_json(array[${sums.join(", ")}]) as widths
      from only ${table.name} tablesample system ($1) repeatable (0)`,
    [100 * share],
  );
  const rows = (sample?.rows ?? 0) / share;
  const bytesOf = (columns: (string | null)[]): number =>
    columns.reduce(
      (sum, name) =>
        sum + (name === null ? rows * EXPRESSION_WIDTH : (sample?.widths[table.columns.indexOf(name)] ?? 0) / share),
      0,
    );
  // An index that holds a repeated key once is smaller than this, so its present size is the limit.
  const indexes = table.indexes.map(({ bytes, columns }) =>
    Math.min(bytes, 2 * PAGE + (rows * INDEX_ENTRY_OVERHEAD + bytesOf(columns)) / INDEX_FILL),
  );
  const data = (rows * ROW_OVERHEAD + bytesOf(table.columns)) / ROW_FILL;
  return Math.round(indexes.reduce((sum, bytes) => sum + bytes, data + PAGE));
}
