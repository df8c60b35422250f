import type { Context } from "../../src/index.js";
import type { TestDatabase } from "./postgres.js";

// All that the tests know of the catalog's tables and of coldthread's SQL. It is for what no public call can do or
// show: racing a statement, moving the clock, tampering, and looking for what must not be left behind.

type Database = Pick<TestDatabase, "admin">;

/** The statements that race hooks wait for. */
export const STATEMENT = {
  shareGlobalLock: /^select pg_advisory_xact_lock_shared/,
  lockThread: /^select pg_advisory_xact_lock\(coldthread/,
  tryThreadLocks: /^select id from .*pg_try_advisory_xact_lock/,
  tryAnyLock: /pg_try_advisory_xact_lock\(/,
  lockGlobally: /select pg_advisory_xact_lock\(1668246628, 20\)/,
  lockTables: /^lock table/,
  readClock: /^select statement_timestamp/,
  probeLiveRead: /with head as materialized/,
  surveyThreads: /as "threadId", head.id/,
  findKeptHeads: /wanted.head limit 1/,
  readSaverVersion: /checkpoint_migrations" order by v/,
  checkPrivileges: /has_any_column_privilege/,
  deleteRows: /deleted_checkpoints as/,
  eraseRows: /^with gone_0/,
  beginLoading: /^set local coldthread.restoring/,
  countRestoredRows: /^select \(\(select count/,
  recordIntents: /^insert into coldthread.intents/,
  recordArchives: /insert into coldthread.packed_archives/,
  recordThreads: /insert into coldthread.threads/,
  dropArchives: /^delete from coldthread.archives/,
  dropLiveLabels: /delete from coldthread.live_threads/,
  recordTombstone: /coldthread.tombstones as/,
  recordLockedObjects: /^update coldthread.tombstones set locked/,
  appendJournal: /^insert into coldthread.journal/,
  saveJournalNames: /into coldthread.journal_names/,
  commit: /^commit$/,
};

// Looking

const column = async (db: Database, sql: string) => (await db.admin(sql)).map((row) => Object.values(row)[0]);

export async function hasCatalog(db: Database) {
  return (await db.admin("select from pg_namespace where nspname = 'coldthread'")).length > 0;
}

/** `status@generation`, by thread. */
export async function standings(context: Context) {
  const rows = await context.db.query<{ id: string; standing: string }>(
    "select thread_id as id, concat(status, '@', generation) as standing from coldthread.threads",
  );
  return Object.fromEntries(rows.map(({ id, standing }) => [id, standing]));
}

/** Every row that says what has become of a thread, as text. */
export function threadRecords(db: Database) {
  const tables = ["threads", "archives", "copies", "tombstones", "erasure_requests"];
  return column(db, `${tables.map((table) => `select t::text from coldthread.${table} t`).join(" union ")} order by 1`);
}

/** The thread of each archive. */
export const archivedIds = (db: Database) => column(db, "select thread_id from coldthread.archives order by 1");

export const intendedKeys = (db: Database) => column(db, "select key from coldthread.intents");

/** The threads at which sweeps have stopped. */
export const cursorIds = (db: Database) => column(db, "select thread_id from coldthread.cursors");

/** The threads without a time that a sweep has seen. */
export const sightedIds = (db: Database) => column(db, "select thread_id from coldthread.sightings");

/** What wrappers have noted of live threads. */
export const wrapperNotes = (db: Database) => db.admin("select * from coldthread.live_threads order by thread_id");

/** The journal's rows as text, for searching. */
export const journalText = async (db: Database) => JSON.stringify(await db.admin("table coldthread.journal"));

/** Listing the journal would seal them. */
export const unsealedEntries = (db: Database) => db.admin("select from coldthread.journal where seq is null");

// Moving the clock

type ArchiveTime = "archived" | "checked" | "retainUntil" | "firstActivity" | "lastActivity";

const ARCHIVE_TIMES: Record<ArchiveTime, string> = {
  archived: "archived_at",
  checked: "checked_at",
  retainUntil: "retain_until",
  firstActivity: "first_activity",
  lastActivity: "last_activity",
};

export const daysAgo = (days: number) => new Date(Date.now() - days * 86_400_000);

/** Sets times of those threads' archives, or of all. */
export function setArchiveTimes(db: Database, times: Partial<Record<ArchiveTime, Date | null>>, threadIds?: string[]) {
  const changes = Object.keys(times).map((name, at) => `${ARCHIVE_TIMES[name]} = $${at + 2}`);
  return db.admin(`update coldthread.archives set ${changes} where $1::text[] is null or thread_id = any($1)`, [
    threadIds ?? null,
    ...Object.values(times),
  ]);
}

/** Sets when each thread's status last changed. */
export function setStatusTimes(db: Database, time: Date) {
  return db.admin("update coldthread.threads set changed_at = $1", [time]);
}

/** Makes the last check of every archive, warm or cold, that much older. */
export function ageChecks(db: Database, days: number) {
  const age = `interval '${days} days'`;
  return db.admin(
    `update coldthread.archives set checked_at = checked_at - ${age}, seen_cold_at = seen_cold_at - ${age}`,
  );
}

/** Makes every intent old enough for a clean-up. */
export function ageIntents(context: Context) {
  return context.db.query("update coldthread.intents set expires_at = now() - interval '2 days'");
}

export function setSightingTimes(db: Database, time: Date) {
  return db.admin("update coldthread.sightings set first_seen_at = $1", [time]);
}

/** Sets when a wrapper last wrote those threads. */
export function setWrapperWriteTimes(db: Database, time: Date, threadIds: string[]) {
  return db.admin("update coldthread.live_threads set written_at = $1 where thread_id = any($2)", [time, threadIds]);
}

/** As if no worker had run for so many days: of one schedule, or of all. */
export function missSchedules(db: Database, days: number, name?: string) {
  const sql = "update coldthread.schedules set settled_through = $1 where $2::text is null or name = $2";
  return db.admin(sql, [daysAgo(days), name ?? null]);
}

/** As if every sweep that archived had ended so many days ago, and left tables of that size. */
export function backdateSweeps(db: Database, days: number, bytesAfter: number) {
  return db.admin(`update coldthread.jobs set finished_at = now() - interval '${24 * days} hours',
    totals = jsonb_set(totals, '{disk,bytesAfter}', '${bytesAfter}') where mode = 'archive'`);
}

// Faults

export const dropCatalog = (db: Database) => db.admin("drop schema coldthread cascade");

export const loseClaims = (db: Database) => db.admin("delete from coldthread.claims");

export const loseIntents = (db: Database) => db.admin("delete from coldthread.intents");

export const expireIntents = (db: Database) => db.admin("update coldthread.intents set expires_at = now()");

export const doomIntents = (db: Database) => db.admin("update coldthread.intents set state = 'doomed'");

/** As a killed process leaves them. */
export const reopenIntents = ({ db }: Context) => db.query("update coldthread.intents set state = 'pending'");

/** The run of a sweep whose process died an hour ago. */
export function recordKilledRun(db: Database, mode: string) {
  const sql = `insert into coldthread.jobs (id, kind, run, mode, actor, status, seen_at)
    select 'killed', 'sweep', coalesce(max(run), 0) + 1, $1, 'gone', 'running', now() - interval '1 hour' from coldthread.jobs`;
  return db.admin(sql, [mode]);
}

export const forbidRecordingRuns = (db: Database) => db.admin("revoke insert on coldthread.jobs from archiver");

export const forbidReadingHolds = (db: Database) => db.admin("revoke select on coldthread.holds from reader");

/** A hold that has got as far as its row: nothing is copied, journalled or stored for it. */
export function insertHold(db: Database, on: string | { where: object }) {
  return db.admin(
    `insert into coldthread.holds (schema_name, thread_id, filter, case_name, reason, placed_by)
     select 'public', $1::text, $2::jsonb, 'c', 'r', 'p' from pg_advisory_xact_lock(coldthread.thread_lock_key('public', $1::text))`,
    typeof on === "string" ? [on, null] : [null, on.where],
  );
}

export const deleteHolds = (db: Database) => db.admin("delete from coldthread.holds");

/** As if no archive had been read for any label. */
export const clearArchiveLabels = (db: Database) =>
  db.admin("update coldthread.packed_archives set metadata = coalesce(metadata, owners), labels = null, owners = '{}'");

export const clearArchiveMetadata = (db: Database) => db.admin("update coldthread.packed_archives set metadata = '{}'");

export const markAllDamaged = (db: Database) => db.admin("update coldthread.archives set damage = 'it cannot be read'");

export function miscountCheckpoints(db: Database, threadId: string) {
  const sql = "update coldthread.packed_archives set checkpoint_rows = 99 where thread_id = $1";
  return db.admin(sql, [threadId]);
}

/** Repeats the only archive of each thread, up to that generation. The store gets no objects for them. */
export function addGenerations(db: Database, threadIds: string[], last: number) {
  return db.admin(
    `insert into coldthread.packed_archives
     select (jsonb_populate_record(a, jsonb_build_object('generation', n))).*
       from coldthread.packed_archives a, generate_series(2, $2::int) n where thread_id = any($1)`,
    [threadIds, last],
  );
}

/** Runs SQL on the journal's tables as a superuser can: past the triggers. */
export function tamper(db: Database, sql: string) {
  return db.admin(`set session_replication_role = replica; set search_path = coldthread; ${sql}`);
}

export const deleteEntries = (db: Database, action: string) =>
  tamper(db, `delete from journal where action = '${action}'`);

export const deleteEntry = (db: Database, seq: number) => tamper(db, `delete from journal where seq = ${seq}`);

export function forgeActor(db: Database, seq: number, actor = "x") {
  return tamper(db, `update journal set actor = '${actor}' where seq = ${seq}`);
}

/** Has the catalog say that the journal is copied far beyond its end. */
export const forgeJournalCopy = (db: Database) =>
  tamper(db, "insert into journal_copies values (1000, 1000, '', false)");

// SQL for a connection or a role of the test's own

export const CATALOG_SQL = {
  readThreads: "table coldthread.threads",
  emptyJournal: "delete from coldthread.journal",
  dropJournal: "drop table coldthread.journal",
  emptyMigrations: "delete from coldthread.migrations",
  lockThread: (id: string) => `select pg_advisory_xact_lock(coldthread.thread_lock_key('public', '${id}'))`,
  shareThreadLock: (id: string) => `select pg_advisory_xact_lock_shared(coldthread.thread_lock_key('public', '${id}'))`,
  blockCommits: "lock coldthread.packed_archives in exclusive mode",
  blockedCommits: "select from pg_locks where relation = 'coldthread.packed_archives'::regclass and not granted",
  addManyThreads: `insert into coldthread.threads (schema_name, thread_id, status)
    select 'public', n, 'archived' from generate_series(1, 5000) n; analyze coldthread.threads`,
  scansOfThreads: "select seq_scan::int, idx_scan::int from pg_stat_xact_user_tables where relname = 'threads'",
  keylessTables: `select relname from pg_class c where relnamespace = 'coldthread'::regnamespace and relkind = 'r'
    and relreplident = 'd' and not exists (select from pg_index where indrelid = c.oid and indisprimary)`,
  /** For a catalog of the first release: as if it had been made in this database of that cluster. */
  setBirthplace: (cluster: string) => `update coldthread.control
    set database_id = concat(${cluster}, '/', (select oid from pg_database where datname = current_database()))`,
};
