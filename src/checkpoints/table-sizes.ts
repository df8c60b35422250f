import { identifier, type Sql } from "../db/sql.js";
import { type Layout, tableOf } from "./layout.js";
import { TABLE_NAMES, type TableName } from "./tables.js";

/** Partitions are summed. Row counts are the statistics collector's estimates. */
export interface TableSize {
  schema: string;
  table: TableName;
  /** Rows and their TOAST data. */
  tableBytes: number;
  indexBytes: number;
  liveRows: number;
  deadRows: number;
  /** Only a table's owner may vacuum it, or from Postgres 17 a role with MAINTAIN. */
  mayVacuum: boolean;
}

const SAMPLE_PAGES = 2000;
/** The tuple's header and its line pointer. */
const ROW_HEADER = 28;

export async function readTableSizes(sql: Sql, layout: Layout): Promise<TableSize[]> {
  return sql.query<TableSize>(
    `select $1 as schema, t.name as "table",
        sum(pg_table_size(part))::float8 as "tableBytes", sum(pg_indexes_size(part))::float8 as "indexBytes",
        sum(pg_stat_get_live_tuples(part))::float8 as "liveRows", sum(pg_stat_get_dead_tuples(part))::float8 as "deadRows",
        bool_and(pg_has_role(c.relowner, 'usage') or pg_has_role(d.datdba, 'usage') or case
          when current_setting('server_version_num')::int >= 170000 then has_table_privilege(part, 'maintain')
          else false end) as "mayVacuum"
      from unnest($2::text[], $3::regclass[]) with ordinality t(name, root, place),
        lateral (select root as part union select relid from pg_partition_tree(root)) parts
        join pg_class c on c.oid = part join pg_database d on d.datname = current_database()
      group by t.name, t.place order by t.place`,
    [layout.schema, TABLE_NAMES, TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
}

/**
 * Bytes that the live rows take, TOAST data included and indexes not. Of a large table it reads a random sample of
 * pages. No value is fetched from TOAST.
 */
export async function estimateLiveBytes(sql: Sql, layout: Layout, samplePages = SAMPLE_PAGES): Promise<number> {
  let total = 0;
  for (const table of TABLE_NAMES) {
    const name = tableOf(layout, table);
    const [heap] = await sql.query<{ pages: number }>(
      `select sum(pg_relation_size(part))::float8 / current_setting('block_size')::int as pages
        from (select $1::regclass as part union select relid from pg_partition_tree($1::regclass)) parts`,
      [name],
    );
    const share = Math.min(1, samplePages / (heap?.pages || 1));
    const sizes = layout.tables[table].columns.map(
      (column) => `coalesce(pg_column_size(${identifier(column.name)}), 0)`,
    );
    const [sample] = await sql.query<{ bytes: number | null }>(
      `select sum(${ROW_HEADER}::bigint + ${sizes.join(" + ")})::float8 as bytes
        from ${name} tablesample system ($1) repeatable (0)`,
      [100 * share],
    );
    total += (sample?.bytes ?? 0) / share;
  }
  return Math.round(total);
}

export function bytesOnDisk(sizes: TableSize[]): number {
  return sizes.reduce((sum, size) => sum + size.tableBytes + size.indexBytes, 0);
}
