// What decides whether this catalog may change its store: the store's identity, a rebuild or pause in progress, the
// server that the catalog runs on, and its claims.

import { RefusedError } from "../base/errors.js";
import { printable, quoted } from "../base/text.js";
import type { Route } from "../db/connection-settings.js";
import type { Sql } from "../db/database.js";
import type { StoreIdentity } from "../store/layout.js";

export async function readStoreIdentity(sql: Sql): Promise<StoreIdentity | null> {
  const [row] = await sql.query<StoreIdentity>(
    "select store_id as id, encode(salt, 'hex') as salt from coldthread.control where store_id is not null",
  );
  return row ?? null;
}

/**
 * Binds the catalog to a store. It also gives the deployment a new name, which a clone must not share with its
 * original.
 */
export async function writeStoreIdentity(sql: Sql, store: StoreIdentity): Promise<void> {
  await sql.query(
    "update coldthread.control set store_id = $1, salt = decode($2, 'hex'), deployment_id = gen_random_uuid()",
    [store.id, store.salt],
  );
}

/** Whether anything in the catalog points into the store, or is named with its salt and must outlast the database. */
export async function usesStore(sql: Sql): Promise<boolean> {
  const tests = ["archives", "intents", "holds", "tombstones"].map(
    (table) => `exists (select from coldthread.${table})`,
  );
  tests.push("exists (select from coldthread.journal_copies where terms is not null)");
  return (await sql.query(`select where ${tests.join(" or ")}`)).length > 0;
}

/** The store and the database that the catalog was bound to, as one name. */
export async function readDeploymentName(sql: Sql): Promise<string> {
  const [row] = await sql.query<{ name: string }>(
    "select concat(store_id, '/', deployment_id) as name from coldthread.control",
  );
  return row?.name ?? "";
}

/**
 * What a rebuild learns when it takes the store over. It is saved, since a rebuild that is run again could no longer
 * tell.
 */
export interface RebuildState {
  /** Since the catalog last used the store, someone has left a claim there that it does not know. */
  strangeClaims: boolean;
  /** Set once it is clear that this was another database, and no lost part of this one's own past. */
  fork: string | null;
  /** The time of this database's own last erasure: later ones are known only from the store. A new catalog has none. */
  erasedThrough?: string | undefined;
  /** When this database was found to be a backup, or a replica that lagged. */
  behindSince?: string | undefined;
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

/** While the catalog may lack threads, a wrapper must not take one that it does not know for a new thread. */
export async function setMayLackThreads(sql: Sql, may: boolean): Promise<void> {
  await sql.query("update coldthread.control set rebuilding = $1", [may]);
}

export interface Pause {
  id: number;
  since: Date;
  by: string;
  reason: string;
}

export class PausedError extends RefusedError {}

/** The pauses that stand, oldest first. */
export function readPauses(sql: Sql): Promise<Pause[]> {
  return sql.query<Pause>("select id, paused_at as since, paused_by as by, reason from coldthread.pauses order by id");
}

/** The oldest, for a caller that asks only whether deletion is paused. */
export async function readPause(sql: Sql): Promise<Pause | null> {
  return (await readPauses(sql))[0] ?? null;
}

/** For a message. No reason is cut short: its last sentence may be the one that matters. */
export function describePauses(pauses: Pause[]): string {
  const each = pauses.map(
    ({ id, by, since, reason }) =>
      `by ${quoted(by)} at ${since.toISOString()}: ${printable(JSON.stringify(reason))} (pause ${id})`,
  );
  return `Deletion was paused ${each.join(", and ")}`;
}

export async function refuseIfPaused(sql: Sql): Promise<void> {
  const pauses = await readPauses(sql);
  if (pauses.length === 0) return;
  const hint =
    pauses.length === 1
      ? "Run `coldthread resume` to allow it again."
      : "Run `coldthread resume NUMBER` for each to allow it again.";
  throw new PausedError(describePauses(pauses), { hint });
}

/** Returns its id. The same person's same reason is the same pause, so a command that is repeated adds none. */
export async function addPause(sql: Sql, by: string, reason: string, at?: string): Promise<number> {
  // The row lock keeps that pause from being lifted before this transaction ends.
  const [row] = await sql.query<{ id: number }>(
    `with same as (select id from coldthread.pauses where paused_by = $1 and reason = $2 limit 1 for share),
        added as (insert into coldthread.pauses (paused_by, reason, paused_at)
          select $1, $2, coalesce($3, now()) where not exists (table same) returning id)
      table same union all table added`,
    [by, reason, at ?? null],
  );
  if (!row) throw new Error("A pause was neither found nor added");
  return row.id;
}

/** Returns whether it still stood. */
export async function removePause(sql: Sql, id: number): Promise<boolean> {
  return (await sql.query("delete from coldthread.pauses where id = $1 returning id", [id])).length > 0;
}

// A clone and a promoted replica look alike from inside. What differs is the address that leads to them.
// docs/recovery.md has the rules, and what they cannot decide.

/** How the server at the end of a route compares with the one on which the catalog last owned its store. */
export interface ServerRecognition {
  /** When it started, to the microsecond. */
  startedAt: string;
  /** It is that server or has its address, so it is no clone. It may still be behind the store. */
  recognised: boolean;
  /** It is the same database, and has been through no crash, failover or restore since. */
  continuous: boolean;
  /** It is continuous, and has not even been restarted. */
  unchanged: boolean;
  /** The catalog has the route as it is now. */
  routeKnown: boolean;
}

/** A pooler that many databases share, such as Supabase's, chooses one by the name that logs in. */
const ADDRESS = "(case when $2::text = session_user then '' else $2 || '@' end || $1::text)";
const DATABASE_OID = "(select oid from pg_database where datname = current_database())";
const STARTED_AT = "extract(epoch from pg_postmaster_start_time())::numeric(20, 6)::text";

interface ServerFacts extends Pick<ServerRecognition, "startedAt" | "routeKnown"> {
  sameRun: boolean;
  sameOid: boolean;
  intact: boolean;
  hasServer: boolean;
  hasAddresses: boolean;
  usedHere: boolean;
  usedOnThisHost: boolean;
  machineSweeps: boolean;
}

export async function recogniseServer(sql: Sql, { address, user, machine, boot }: Route): Promise<ServerRecognition> {
  const used = `select from coldthread.addresses where address = ${ADDRESS}`;
  const [facts] = await sql.query<ServerFacts>(
    `select ${STARTED_AT} as "startedAt", coldthread.is_continuous() as intact,
        coalesce(server_started_at = pg_postmaster_start_time(), false) as "sameRun",
        coalesce(database_oid = ${DATABASE_OID}, false) as "sameOid",
        server_started_at is not null as "hasServer", exists (select from coldthread.addresses) as "hasAddresses",
        exists (${used} and machine = $3) as "usedHere",
        exists (${used} and boot = $4 and boot <> '') as "usedOnThisHost",
        exists (${used} and machine = $3 and boot = $4 and used_at > now() - interval '1 day') as "routeKnown",
        coalesce((select bool_or(machine = $3) from coldthread.addresses where sweeps), true) as "machineSweeps"
      from coldthread.control`,
    [address, user, machine, boot],
  );
  if (!facts) throw new Error("coldthread.control has no row");
  const { startedAt, routeKnown, sameRun, sameOid, intact, usedHere } = facts;
  // A person's tunnel leads to production on one day and to a clone on the next. So a server that has been through
  // recovery is recognised at a local address only from a machine that runs sweeps. A container that is made anew has
  // another name, on the same host.
  const atKnownAddress =
    machine === "" ? usedHere : intact ? usedHere || facts.usedOnThisHost : usedHere && facts.machineSweeps;
  const recognised =
    (sameRun && sameOid) ||
    (facts.hasAddresses ? atKnownAddress : (intact || !facts.hasServer) && (await isDatabaseOfVersion4(sql)));
  const continuous = recognised && intact && sameOid;
  return { startedAt, recognised, continuous, unchanged: continuous && sameRun, routeKnown };
}

/**
 * Whether this is the database that a catalog of version 4 recorded, which is only its cluster's identifier and its
 * OID. `pg_upgrade` changes the first, as a dump does, but it alone makes tables that are younger than their rows.
 */
async function isDatabaseOfVersion4(sql: Sql): Promise<boolean> {
  const readable = await sql.query("select where has_function_privilege('pg_control_system()', 'execute')");
  const cluster = readable.length > 0 ? "(select system_identifier from pg_control_system())" : "''";
  const same = await sql.query(
    `select from coldthread.control where store_id is null or deployment_id = concat(${cluster}, '/', ${DATABASE_OID})
      or split_part(deployment_id, '/', 2) = ${DATABASE_OID}::text and exists (
        select from coldthread.migrations m, pg_attribute a
        where version = 1 and attrelid = m.tableoid and attname = 'version' and age(m.xmin) > age(a.xmin))`,
  );
  return same.length > 0;
}

/** False after a restart or a failover, which a pool hides by connecting again. */
export async function isStillServer(sql: Sql, { startedAt }: ServerRecognition): Promise<boolean> {
  return (await sql.query(`select where ${STARTED_AT} = $1`, [startedAt])).length > 0;
}

/** Records the server and the route as the owner's. Does nothing if another server has taken its place since it was read. */
export async function recordServer(
  sql: Sql,
  route: Route,
  { startedAt, continuous }: ServerRecognition,
  sweeps = false,
): Promise<void> {
  await sql.query(
    `with server as (
        update coldthread.control set server_started_at = pg_postmaster_start_time(), database_oid = ${DATABASE_OID},
          continuous_since = case when $7 then continuous_since else now() end
        where ${STARTED_AT} = $5 returning 1),
      continuity as (
        insert into coldthread.continuity select from server on conflict (singleton) do update set written_by = default)
      insert into coldthread.addresses as a select ${ADDRESS}, $3, $4, $6 from server
      on conflict (address, machine) do update set boot = $4, sweeps = a.sweeps or $6, used_at = now()`,
    [route.address, route.user, route.machine, route.boot, startedAt, sweeps, continuous],
  );
}

/** An address that has been given up may be a clone's one day. Every pod adds a row too, for its own machine name. */
export async function dropUnusedAddresses(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.addresses where used_at < now() - interval '90 days'");
}

export async function dropAddresses(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.addresses");
}

// A claim is recorded here, then put in the store, and removed only by whoever has put a later one there.

export async function recordClaim(sql: Sql, token: string): Promise<void> {
  await sql.query(
    `insert into coldthread.claims (token, made_at)
      select $1, greatest(clock_timestamp(), max(made_at) + interval '1 microsecond') from coldthread.claims`,
    [token],
  );
}

export async function recordStoredClaim(sql: Sql, token: string): Promise<void> {
  await sql.query("update coldthread.claims set stored = true where token = $1", [token]);
}

export async function recordRemovedClaims(sql: Sql, tokens: string[]): Promise<void> {
  if (tokens.length > 0)
    await sql.query("update coldthread.claims set removed_at = clock_timestamp() where token = any($1)", [tokens]);
}

/** Records the claims that a rebuild finds in the store. */
export async function adoptClaims(sql: Sql, tokens: string[]): Promise<void> {
  await sql.query(
    `insert into coldthread.claims (token, made_at) select unnest($1::text[]), '-infinity'
      on conflict (token) do update set removed_at = null`,
    [tokens],
  );
}

/** Those of the tokens that the catalog knows, and whether each one's upload has ended. */
export async function knownClaims(sql: Sql, tokens: string[]): Promise<Map<string, boolean>> {
  const rows = await sql.query<{ token: string; stored: boolean }>(
    "select token, stored from coldthread.claims where token = any($1)",
    [tokens],
  );
  return new Map(rows.map(({ token, stored }) => [token, stored]));
}

export interface ClaimComparison {
  /** The store has a claim that the catalog never made. */
  strange: boolean;
  /** The store lacks the catalog's newest claim, or has one again that was removed. */
  outdated: boolean;
}

/** The catalog is asked both before and after the store, since other processes write claims meanwhile. */
export async function compareClaims(sql: Sql, list: () => Promise<string[]>): Promise<ClaimComparison> {
  const [before] = await sql.query<{ now: string; newest: string | null }>(
    "select to_json(clock_timestamp()) as now, to_json(max(made_at)) as newest from coldthread.claims where stored",
  );
  const tokens = await list();
  const [comparison] = await sql.query<ClaimComparison>(
    `select count(*) < cardinality($1::text[]) as strange, coalesce(bool_or(removed_at < $2), false)
        or ($3::timestamptz is not null and not coalesce(bool_or(made_at >= $3), false)) as outdated
      from coldthread.claims where token = any($1)`,
    [tokens, before?.now, before?.newest],
  );
  return comparison as ClaimComparison;
}

/** Whether the catalog has ever made a claim on its store. */
export async function hasClaims(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.claims limit 1")).length > 0;
}

export async function dropClaims(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.claims");
}
