import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Sql } from "../db/sql.js";
import type { StoreIdentity } from "../store/marker.js";

export async function readBinding(sql: Sql): Promise<StoreIdentity | null> {
  const [row] = await sql.query<StoreIdentity>(
    "select store_id as id, encode(salt, 'hex') as salt from coldthread.control where store_id is not null",
  );
  return row ?? null;
}

/** It also gives the deployment a new name, which a copy must not share with its original. */
export async function writeBinding(sql: Sql, store: StoreIdentity): Promise<void> {
  await sql.query(
    "update coldthread.control set store_id = $1, salt = decode($2, 'hex'), database_id = gen_random_uuid()",
    [store.id, store.salt],
  );
}

/** Whether anything in the catalog points into the store, or is named with its salt and must outlast the database. */
export async function usesStore(sql: Sql): Promise<boolean> {
  const tests = ["archives", "intents", "holds", "tombstones"].map(
    (table) => `exists (select from coldthread.${table})`,
  );
  return (await sql.query(`select where ${tests.join(" or ")}`)).length > 0;
}

/** The store and the database that the catalog was bound to, as one name. */
export async function readDeployment(sql: Sql): Promise<string> {
  const [row] = await sql.query<{ name: string }>(
    "select concat(store_id, '/', database_id) as name from coldthread.control",
  );
  return row?.name ?? "";
}

/** What a rebuild learns when it takes the store over. A later run could no longer tell. */
export interface RebuildState {
  /** Since the catalog last used the store, someone has left a claim there that it does not know. */
  strangeClaims: boolean;
  /** Set once it is clear that this was another database, and no lost part of this one's own past. */
  fork: string | null;
}

/** Null while the catalog is in service. */
export async function readRebuildState(sql: Sql): Promise<RebuildState | null> {
  const [row] = await sql.query<{ rebuild: RebuildState | null }>(
    "select rebuild from coldthread.control where rebuilding or rebuild is not null",
  );
  return row ? (row.rebuild ?? { strangeClaims: false, fork: null }) : null;
}

export async function writeRebuildState(sql: Sql, state: RebuildState | null): Promise<void> {
  await sql.query("update coldthread.control set rebuild = $1", [state]);
}

export async function isRebuilding(sql: Sql): Promise<boolean> {
  return (await readRebuildState(sql)) !== null;
}

/** While it may, a wrapper cannot take a thread that the catalog does not know for a new one. */
export async function setMayLackThreads(sql: Sql, may: boolean): Promise<void> {
  await sql.query("update coldthread.control set rebuilding = $1", [may]);
}

export interface Pause {
  since: Date;
  by: string;
  reason: string;
}

export async function readPause(sql: Sql): Promise<Pause | null> {
  const [pause] = await sql.query<Pause>(
    "select paused_at as since, paused_by as by, pause_reason as reason from coldthread.control where paused_at is not null",
  );
  return pause ?? null;
}

export async function refuseIfPaused(sql: Sql): Promise<void> {
  const pause = await readPause(sql);
  if (!pause) return;
  const message = `Deletion was paused by ${quoted(pause.by)} at ${pause.since.toISOString()}: ${quoted(pause.reason)}`;
  throw new RefusedError(message, { hint: "Run `coldthread resume` to allow it again." });
}

export async function setPause(sql: Sql, by: string, reason: string): Promise<void> {
  await sql.query(
    "update coldthread.control set paused_at = coalesce(paused_at, now()), paused_by = $1, pause_reason = $2",
    [by, reason],
  );
}

/** Returns whether there was a pause to lift. */
export async function clearPause(sql: Sql): Promise<boolean> {
  const cleared = await sql.query(
    `update coldthread.control set paused_at = null, paused_by = null, pause_reason = null
      where paused_at is not null returning singleton`,
  );
  return cleared.length > 0;
}
