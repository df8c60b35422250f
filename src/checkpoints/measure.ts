// Measures the database: the size of threads and tables, rows that nothing refers to, read latency and replica lag.

import { identifier, literal, type Sql } from "../db/database.js";
import {
  ASKED_THREADS,
  askedRows,
  askedValues,
  type Column,
  hasColumn,
  idType,
  isShallow,
  type Layout,
  type PerTable,
  perTable,
  TABLE_NAMES,
  type TableName,
  tableOf,
  totalOf,
} from "./layout.js";

export interface ThreadSize {
  rows: PerTable<number>;
  /** Close to what binary `COPY` will send. A jsonb value counts as stored, so a compressed one counts low. */
  bytes: number;
  /** As stored, compressed, without indexes. */
  diskBytes: number;
}

type SizeTotals = [rows: number, bytes: number, diskBytes: number];

const NO_ROWS: SizeTotals = [0, 0, 0];
const COPY_ROW_HEADER = 2;
const COPY_FIELD_HEADER = 4;
/** The tuple's header and its line pointer. */
const DISK_ROW_HEADER = 28;

/** A size for every id given, zero where it has no row. No value is decompressed or fetched from TOAST. */
export async function measureThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Map<string, ThreadSize>> {
  const rows = await sql.query<{ id: string } & PerTable<SizeTotals>>(
    `select asked.as_text as id, ${TABLE_NAMES.map((table) => threadTotalsSql(layout, table)).join(", ")} from ${ASKED_THREADS}`,
    askedValues(layout, threadIds),
  );
  const found = new Map(rows.map((row) => [row.id, row]));
  return new Map(threadIds.map((id) => [id, toSize(found.get(id) ?? perTable(() => NO_ROWS))]));
}

/**
 * The size of some rows of each thread: those named `r` in what `from` gives for each table, after the `WITH` clause
 * `prefix`.
 */
export async function measureRows(
  sql: Sql,
  layout: Layout,
  prefix: string,
  from: (table: TableName) => string,
): Promise<(threadId: string) => ThreadSize> {
  const selects = TABLE_NAMES.map(
    (table) =>
      `select '${table}' as "table", r.thread_id::text as id, ${sumSizesSql(layout, table)} as totals from ${from(table)} group by r.thread_id`,
  );
  const rows = await sql.query<{ table: TableName; id: string; totals: SizeTotals }>(
    `${prefix} ${selects.join(" union all ")}`,
  );
  const found = new Map(rows.map(({ table, id, totals }) => [`${table}/${id}`, totals]));
  return (threadId) => toSize(perTable((table) => found.get(`${table}/${threadId}`) ?? NO_ROWS));
}

function toSize(tables: PerTable<SizeTotals>): ThreadSize {
  return {
    rows: perTable((table) => tables[table][0]),
    bytes: totalOf(perTable((table) => tables[table][1])),
    diskBytes: totalOf(perTable((table) => tables[table][2])),
  };
}

function threadTotalsSql(layout: Layout, table: TableName): string {
  return `(select ${sumSizesSql(layout, table)} ${askedRows(layout, table)}) as ${table}`;
}

function sumSizesSql(layout: Layout, table: TableName): string {
  const { columns } = layout.tables[table];
  const sum = (header: number, size: (column: Column) => string): string =>
    `coalesce(sum(${header} + ${columns.map((column) => `coalesce(${size(column)}, 0)`).join(" + ")}), 0)`;
  const bytes = sum(COPY_ROW_HEADER + COPY_FIELD_HEADER * columns.length, copySizeSql);
  const diskBytes = sum(DISK_ROW_HEADER, storedSizeSql);
  return `to_json(array[count(*), ${bytes}, ${diskBytes}])`;
}

function copySizeSql(column: Column): string {
  const knowsItsLength = /^(bytea|text|character varying(\(\d+\))?)$/.test(column.type);
  return knowsItsLength ? `octet_length(r.${identifier(column.name)})` : storedSizeSql(column);
}

function storedSizeSql(column: Column): string {
  return `pg_column_size(r.${identifier(column.name)})`;
}

/** Rows that no checkpoint leads to, as a clean-up that deleted from `checkpoints` alone leaves them. */
export interface Orphans {
  blobs: number;
  writes: number;
}

export async function countOrphans(sql: Sql, layout: Layout, threadIds: string[]): Promise<Orphans> {
  const [orphans] = await sql.query<Orphans>(
    `select coalesce(sum((${orphanBlobsSql(layout)})), 0)::float8 as blobs, coalesce(sum((${orphanWritesSql(layout)})), 0)::float8 as writes
      from ${ASKED_THREADS}`,
    askedValues(layout, threadIds),
  );
  return orphans ?? { blobs: 0, writes: 0 };
}

function orphanBlobsSql(layout: Layout): string {
  const versioned = hasColumn(layout.tables.checkpoint_blobs, "version");
  return countUnreferencedSql(
    `select r.checkpoint_ns::text as ns, r.channel::text as name, ${versioned ? "r.version::text" : "''"} as version
      ${askedRows(layout, "checkpoint_blobs")}`,
    `select ns, key, ${versioned ? "value" : "''"}
      from (select r.checkpoint_ns::text as ns, r.checkpoint::jsonb->'channel_versions' as versions
        ${askedRows(layout, "checkpoints")} offset 0) c,
      jsonb_each_text(case when jsonb_typeof(versions) = 'object' then versions end)`,
  );
}

/** The shallow saver keeps the writes of a parent that it has overwritten, so there only the namespace must match. */
function orphanWritesSql(layout: Layout): string {
  const id = isShallow(layout.tables) ? "''" : "r.checkpoint_id::text";
  const key = `select r.checkpoint_ns::text as ns, ${id} as name, '' as version`;
  return countUnreferencedSql(
    `${key} ${askedRows(layout, "checkpoint_writes")}`,
    `${key} ${askedRows(layout, "checkpoints")}`,
  );
}

/** Grouping cannot turn quadratic on a long thread, as an anti-join planned for a short one would. */
function countUnreferencedSql(rows: string, references: string): string {
  return `select sum(held) from (
      select sum(own) as held from (select *, 1 as own from (${rows}) a union all select *, 0 from (${references}) b) keys
      group by ns collate "C", name collate "C", version collate "C" having min(own) = 1) groups`;
}

/** One table's size, with its partitions summed. Row counts are the statistics collector's estimates. */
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
      `select sum(${DISK_ROW_HEADER}::bigint + ${sizes.join(" + ")})::float8 as bytes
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

/** Milliseconds, on the server's clock, to fetch a thread's newest checkpoint as a resuming agent does. */
export async function timeLiveRead(sql: Sql, layout: Layout, near: string): Promise<number> {
  const table = tableOf(layout, "checkpoints");
  const thread = `select thread_id from ${table}
    where thread_id >= ${literal(near)}::${idType(layout.tables.checkpoints)} order by thread_id limit 1`;
  const newest = isShallow(layout.tables) ? "" : "order by checkpoint_id desc";
  // With no parameters this is one message, so the statement's start includes any wait for a lock.
  const [row] = await sql.query<{ elapsed: number }>(
    `with head as materialized (select count(checkpoint->'v') from (
        select checkpoint from ${table} where thread_id = (${thread}) and checkpoint_ns = '' ${newest} limit 1) c)
      select 1000 * date_part('epoch', clock_timestamp() - statement_timestamp()) as elapsed from head`,
  );
  return row?.elapsed ?? 0;
}

/** How far a replica has got with one of its two jobs: receiving the write-ahead log, and replaying it. */
export interface ReplicaProgress {
  /** Identifies the replica and the job, for as long as the replica stays connected. */
  id: string;
  /** The replica's `application_name`. */
  name: string;
  /** Milliseconds, as Postgres last measured it. It is measured only when the replica answers. */
  lag: number;
  /** Positions in the log: the replica's, and the primary's. */
  reached: bigint;
  written: bigint;
}

/**
 * The replicas that replay the log, which `pg_receivewal` and backups do not. Postgres shows their positions only to
 * members of `pg_read_all_stats`. Neon's `walproposer` reports as replayed what has been uploaded, which is minutes
 * behind by design.
 */
export async function readReplicas(sql: Sql): Promise<ReplicaProgress[]> {
  const rows = await sql.query<{ id: string; name: string; lag: number; reached: string; written: string }>(
    `select concat(pid, ' ', job) as id, application_name as name, coalesce(1000 * date_part('epoch', lag), 0) as lag,
        reached - '0/0' as reached, pg_current_wal_flush_lsn() - '0/0' as written
      from pg_stat_replication,
        lateral (values ('receive', flush_lsn, flush_lag), ('replay', replay_lsn, replay_lag)) jobs(job, reached, lag)
      where replay_lsn is not null and reached is not null and (application_name, job) <> ('walproposer', 'replay')`,
  );
  return rows.map((row) => ({ ...row, reached: BigInt(row.reached), written: BigInt(row.written) }));
}
