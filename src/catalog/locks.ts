// Advisory transaction locks. Take them in this order: global, threads, erased objects, setup, jobs. Check what one
// protects in a later statement than the one that takes it: a statement's snapshot is older than any lock that it waits
// for.

import type { Database, Sql } from "../db/database.js";

/** "cold" in ASCII. Locks with two keys never collide with the threads' single ones. */
const NAMESPACE = 0x636f6c64;
const GLOBAL = `${NAMESPACE}, 1`;
const SETUP = `${NAMESPACE}, 2`;
const JOURNAL = `${NAMESPACE}, 20`;
const JOBS = `${NAMESPACE}, 30`;
const SUBMIT = `${NAMESPACE}, 31`;
const ADOPT = `${NAMESPACE}, 32`;
/** The keys of the one lock that a session holds, for as long as `reclaim` runs. It is only ever tried. */
export const RECLAIM_LOCK: string = `${NAMESPACE}, 40`;

/** Held by every commit. */
export async function shareGlobalLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock_shared(${GLOBAL})`);
}

/** Returns once no commit is in progress. */
export async function takeGlobalLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock(${GLOBAL})`);
}

/** Waits, however long it takes, for the commits that began before this call. */
export function waitForCommits(db: Database): Promise<void> {
  return db.transaction(takeGlobalLock, { lockTimeout: 0, statementTimeout: 0 });
}

export const TAKE_SETUP_LOCK = `select pg_advisory_xact_lock(${SETUP})`;

/** For creating tables. It needs no catalog. */
export async function takeSetupLock(sql: Sql): Promise<void> {
  await sql.query(TAKE_SETUP_LOCK);
}

/** For extending the journal's chain. Appending an entry does not need it. */
export async function takeJournalLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock(${JOURNAL})`);
}

/** Held by whoever writes thread ids to a job's record. */
export async function shareJobsLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock_shared(${JOBS})`);
}

/** For an erasure: until it commits, no job writes a thread id. */
export async function takeJobsLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock(${JOBS})`);
}

/** For submitting a job that has a key or a run's number. */
export async function takeSubmitLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock(${SUBMIT})`);
}

/** For taking over the jobs that an earlier release queued. Its transaction takes no other lock. */
export async function takeAdoptLock(sql: Sql): Promise<void> {
  await sql.query(`select pg_advisory_xact_lock(${ADOPT})`);
}

export async function lockThread(sql: Sql, schema: string, threadId: string): Promise<void> {
  await sql.query("select pg_advisory_xact_lock(coldthread.thread_lock_key($1, $2))", [schema, threadId]);
}

/** In order of lock key, so that two callers cannot deadlock. */
export async function lockThreads(sql: Sql, schema: string, threadIds: string[]): Promise<void> {
  await sql.query(
    `select pg_advisory_xact_lock(key)
      from (select coldthread.thread_lock_key($1, id) as key from unnest($2::text[]) id order by 1) keys`,
    [schema, threadIds],
  );
}

/**
 * Locks the objects that an erasure has still to destroy in the store. It goes by digest, since the thread's id is gone
 * by then.
 */
export async function lockErasedObjects(sql: Sql, digests: string[]): Promise<void> {
  await sql.query(
    `select pg_advisory_xact_lock(${NAMESPACE + 1}, key)
      from (select hashtext(digest) as key from unnest($1::text[]) digest order by 1) keys`,
    [digests],
  );
}

/** Returns the threads that nobody else was working on. */
export async function tryLockThreads(sql: Sql, schema: string, threadIds: string[]): Promise<Set<string>> {
  return new Set(await tryEach(sql, "pg_try_advisory_xact_lock", schema, threadIds));
}

/**
 * Like `tryLockThreads`, but it keeps out only coldthread's operations, and none of the application's reads and writes.
 */
export function tryShareThreads(sql: Sql, schema: string, threadIds: string[]): Promise<string[]> {
  return tryEach(sql, "pg_try_advisory_xact_lock_shared", schema, threadIds);
}

async function tryEach(sql: Sql, lockFunction: string, schema: string, threadIds: string[]): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    `select id from unnest($2::text[]) id where ${lockFunction}(coldthread.thread_lock_key($1, id))`,
    [schema, threadIds],
  );
  return rows.map((row) => row.id);
}

/** Returns whether no other run has the extract's folder. `key` is a hash of its place or its id. */
export async function tryLockExtract(sql: Sql, key: bigint): Promise<boolean> {
  // A statement with parameters would leave its portal open, and so hold vacuum back for as long as the run takes.
  const [high, low] = [NAMESPACE + 0x100 + Number(BigInt.asUintN(8, key >> 32n)), BigInt.asIntN(32, key)];
  return (await sql.query(`select where pg_try_advisory_xact_lock(${high}, '${low}'::int)`)).length > 0;
}

/** Lets this transaction write to archived threads, and delete held ones' rows, which the guard would refuse. */
export async function bypassGuard(tx: Sql): Promise<void> {
  await tx.query("set local coldthread.restoring = on");
}
