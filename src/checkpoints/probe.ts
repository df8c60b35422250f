import { literal, type Sql } from "../db/sql.js";
import { idType, type Layout, tableOf } from "./layout.js";
import { isShallow } from "./tables.js";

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

/** The next id in the index, or undefined after the last. */
export async function threadAfter(sql: Sql, layout: Layout, after: string): Promise<string | undefined> {
  const [row] = await sql.query<{ id: string }>(
    `select thread_id::text as id from ${tableOf(layout, "checkpoints")} where thread_id > $1 order by thread_id limit 1`,
    [after],
  );
  return row?.id;
}

export interface Replica {
  /** Its `application_name`. */
  name: string;
  /** Milliseconds, as Postgres last measured it. It is measured only when the replica answers. */
  lag: number;
  /** Positions in the write-ahead log: the replica's, and the primary's. */
  replayed: bigint;
  written: bigint;
}

/**
 * Those that replay the log, which `pg_receivewal` and backups do not. Postgres shows their positions only to members
 * of `pg_read_all_stats`.
 */
export async function readReplicas(sql: Sql): Promise<Replica[]> {
  const rows = await sql.query<{ name: string; lag: number; replayed: string; written: string }>(
    `select application_name as name, coalesce(1000 * date_part('epoch', replay_lag), 0) as lag,
        replay_lsn - '0/0' as replayed, pg_current_wal_flush_lsn() - '0/0' as written
      from pg_stat_replication where replay_lsn is not null`,
  );
  return rows.map((row) => ({ ...row, replayed: BigInt(row.replayed), written: BigInt(row.written) }));
}
