// An intent records an archive's key before its upload. It leaves `pending` once: for `committed`, or for `doomed` when
// it is cancelled. Its row lock decides between a commit and a clean-up, so an object is never both kept and removed.

import type { Sql } from "../db/database.js";
import type { Lock } from "../store/store.js";
import { keyIs } from "./archive-keys.js";

/** The longest that a batch may take from its snapshot to its commit. */
const LIFETIME_HOURS = 12;
/** How long after that an upload might still be landing. */
const GRACE_HOURS = 12;
/** After this long, an upload is an archive or may be removed. */
export const INTENT_HOURS: number = LIFETIME_HOURS + GRACE_HOURS;

export async function recordIntents(sql: Sql, keys: string[]): Promise<void> {
  await sql.query(
    `insert into coldthread.intents (key, expires_at) select unnest($1::text[]), now() + interval '${LIFETIME_HOURS} hours'`,
    [keys],
  );
}

/** Locks and returns the intents that may still be committed. */
export async function lockOpenIntents(sql: Sql, keys: string[]): Promise<Set<string>> {
  return queryKeys(
    sql,
    "select key from coldthread.intents where key = any($1) and state = 'pending' and expires_at > now() for update",
    [keys],
  );
}

export async function commitIntents(sql: Sql, keys: string[]): Promise<void> {
  await sql.query("update coldthread.intents set state = 'committed' where key = any($1)", [keys]);
}

const UNDER_PREFIX = "key > $1 and key < $1 || '~'";

export function intentsUnder(sql: Sql, prefix: string): Promise<Set<string>> {
  return queryKeys(sql, `select key from coldthread.intents where ${UNDER_PREFIX}`, [prefix]);
}

/** The keys of uploads that are under way, or were given up and may still be in the store. No retired archive is one. */
export function uncommittedUploads(sql: Sql): Promise<Set<string>> {
  return queryKeys(sql, "select key from coldthread.intents where state <> 'committed' and isfinite(expires_at)", []);
}

/** Keeps every upload under a prefix from being committed or locked for longer, and returns how many were under way. */
export async function cancelIntentsUnder(sql: Sql, prefix: string): Promise<number> {
  const cancel = `update coldthread.intents set state = 'doomed', lock_mode = null where ${UNDER_PREFIX}`;
  await sql.query(`${cancel} and lock_mode is not null`, [prefix]);
  return (await queryKeys(sql, `${cancel} and state = 'pending' returning key`, [prefix])).size;
}

/** Has the next clean-up remove objects that are no longer archives, in case the caller dies before it removes them. */
export async function markForCleanup(sql: Sql, keys: string[]): Promise<void> {
  await sql.query(
    `insert into coldthread.intents select distinct unnest($1::text[]), 'doomed', '-infinity'::timestamptz
      on conflict (key) do update set state = excluded.state, expires_at = excluded.expires_at`,
    [keys],
  );
}

export interface IntentOutcomes {
  committed: Set<string>;
  doomed: Set<string>;
}

/**
 * Cancels the intents that are still pending, after waiting for any commit that holds them, and says how each ended. An
 * object that has a row in `archives` counts as committed, whatever its intent says.
 */
export async function resolveIntents(sql: Sql, keys: string[]): Promise<IntentOutcomes> {
  await sql.query("update coldthread.intents set state = 'doomed' where key = any($1) and state = 'pending'", [keys]);
  const outcomes = await sql.query<{ key: string; kept: boolean }>(
    `select key, state = 'committed' or exists (select from coldthread.archives where ${keyIs("i.key")}) as kept
      from coldthread.intents i where key = any($1) and state <> 'pending'`,
    [keys],
  );
  const keysWhere = (kept: boolean): Set<string> =>
    new Set(outcomes.filter((outcome) => outcome.kept === kept).map(({ key }) => key));
  return { committed: keysWhere(true), doomed: keysWhere(false) };
}

/** Keeps pending intents from being committed, and from a clean-up for the grace period, while a rebuild reads their objects. */
export async function suspendIntents(sql: Sql, keys: string[]): Promise<void> {
  await sql.query("update coldthread.intents set expires_at = now() where key = any($1) and state = 'pending'", [keys]);
}

/**
 * For objects that a rebuild has found. An intent that a backup holds as pending may have been committed since, so it
 * is withdrawn: nothing can then commit or remove its object. Returns the keys of those.
 */
export function withdrawIntents(sql: Sql, keys: string[]): Promise<Set<string>> {
  return queryKeys(sql, "delete from coldthread.intents where key = any($1) and state = 'pending' returning key", [
    keys,
  ]);
}

/** Those of the keys whose objects are marked for clean-up. */
export function cancelledIntents(sql: Sql, keys: string[]): Promise<Set<string>> {
  return queryKeys(sql, "select key from coldthread.intents where key = any($1) and state = 'doomed'", [keys]);
}

/** Has a clean-up remove the objects once the grace period is over. An object that has an intent keeps it. */
export async function markForLaterCleanup(sql: Sql, keys: string[]): Promise<void> {
  await sql.query("insert into coldthread.intents select unnest($1::text[]), 'doomed', now() on conflict do nothing", [
    keys,
  ]);
}

/** Intents that no process can still be working on. */
export function abandonedIntents(sql: Sql, after: string, limit: number): Promise<Set<string>> {
  return queryKeys(
    sql,
    `select key from coldthread.intents where key > $1 and expires_at < now() - interval '${GRACE_HOURS} hours' order by key limit $2`,
    [after, limit],
  );
}

/** Drops intents whose object is an archive, or is known to be gone. One with a pending Object Lock stays. */
export async function dropIntents(sql: Sql, keys: string[]): Promise<void> {
  if (keys.length > 0)
    await sql.query("delete from coldthread.intents where key = any($1) and lock_mode is null", [keys]);
}

/** Uploads under a prefix that were cancelled, and may land all the same. */
export async function cancelledUploadsUnder(sql: Sql, prefix: string): Promise<{ key: string; until: Date }[]> {
  return sql.query(
    `select key, expires_at as until from coldthread.intents where ${UNDER_PREFIX} and state = 'doomed' and expires_at > now()`,
    [prefix],
  );
}

/** Records that cancelled uploads are over: they have landed, or never will. */
export async function markUploadsEnded(sql: Sql, keys: string[]): Promise<void> {
  if (keys.length > 0)
    await sql.query(
      "update coldthread.intents set expires_at = least(expires_at, now()) where key = any($1) and state = 'doomed'",
      [keys],
    );
}

/** An Object Lock that has yet to be put on an archive. It waits in the intent of that archive. */
export interface PendingObjectLock extends Lock {
  key: string;
  versionId: string | null;
}

/** For committed archives only. */
export async function recordPendingObjectLocks(sql: Sql, locks: PendingObjectLock[]): Promise<void> {
  if (locks.length === 0) return;
  await sql.query(
    `insert into coldthread.intents (key, state, expires_at, lock_mode, lock_until, version_id)
      select key, 'committed', now(), mode, until, "versionId"
      from json_to_recordset($1) l(key text, "versionId" text, mode text, until timestamptz) where until > now()
      on conflict (key) do update
      set lock_mode = excluded.lock_mode, lock_until = excluded.lock_until, version_id = excluded.version_id`,
    [JSON.stringify(locks)],
  );
}

export function readPendingObjectLocks(
  sql: Sql,
  { keys, after, limit }: { keys?: string[] | undefined; after: string; limit: number },
): Promise<PendingObjectLock[]> {
  return sql.query<PendingObjectLock>(
    `select key, version_id as "versionId", lock_mode as mode, lock_until as until from coldthread.intents
      where lock_mode is not null and ($1::text[] is null or key = any($1)) and key > $2 order by key limit $3`,
    [keys ?? null, after, limit],
  );
}

export async function countPendingObjectLocks(sql: Sql): Promise<number> {
  const [row] = await sql.query<{ owed: number }>("select count(lock_mode)::int as owed from coldthread.intents");
  return row?.owed ?? 0;
}

export async function clearPendingObjectLocks(sql: Sql, keys: string[]): Promise<void> {
  if (keys.length > 0) await sql.query("delete from coldthread.intents where key = any($1)", [keys]);
}

async function queryKeys(sql: Sql, text: string, values: unknown[]): Promise<Set<string>> {
  return new Set((await sql.query<{ key: string }>(text, values)).map((row) => row.key));
}
