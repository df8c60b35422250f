import { literal, type Sql } from "../db/sql.js";
import { idType, isShallow, type Layout, tableOf } from "./layout.js";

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

/** How far a replica has got with one of its two jobs: receiving the write-ahead log, and replaying it. */
export interface Progress {
  /** Tells it from the others for as long as the replica stays connected. */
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
 * Of those that replay the log, which `pg_receivewal` and backups do not. Postgres shows their positions only to members
 * of `pg_read_all_stats`. Neon's `walproposer` reports as replayed what has been uploaded, which is minutes behind by design.
 */
export async function readReplicas(sql: Sql): Promise<Progress[]> {
  const rows = await sql.query<{ id: string; name: string; lag: number; reached: string; written: string }>(
    `select concat(pid, ' ', job) as id, application_name as name, coalesce(1000 * date_part('epoch', lag), 0) as lag,
        reached - '0/0' as reached, pg_current_wal_flush_lsn() - '0/0' as written
      from pg_stat_replication,
        lateral (values ('receive', flush_lsn, flush_lag), ('replay', replay_lsn, replay_lag)) jobs(job, reached, lag)
      where replay_lsn is not null and reached is not null and (application_name, job) <> ('walproposer', 'replay')`,
  );
  return rows.map((row) => ({ ...row, reached: BigInt(row.reached), written: BigInt(row.written) }));
}
