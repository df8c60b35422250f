// Creates and upgrades the catalog, grants wrappers their one function, and tells whether this role can read the
// catalog.

import { RefusedError } from "../base/errors.js";
import type { Database, Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import {
  BUILD_JOURNAL_INDEXES,
  buildJournalIndexes,
  PUT_JOURNAL_BACK,
  SET_JOURNAL_ASIDE,
  STAND_IN_VERSIONS,
} from "./early-indexes.js";
import { TAKE_SETUP_LOCK, takeSetupLock } from "./locks.js";
import { EMPTY_OLD_ARCHIVES, IS_PACKED, PACKING_STEP, packedArchives } from "./migrations/014-packed-archives.js";
import { MIGRATIONS } from "./migrations/index.js";
import { lockInTurns } from "./migrations/locking.js";
import { readThreads } from "./threads.js";

export const CATALOG_VERSION: number = MIGRATIONS.length;

/** 0 where there is no catalog. Throws for one made by a later release, whose rules this one cannot know. */
export async function catalogVersion(sql: Sql): Promise<number> {
  // A query rather than to_regclass, whose cache can miss a table that another process has just made.
  const [found] = await sql.query("select from pg_tables where schemaname = 'coldthread' and tablename = 'migrations'");
  if (!found) return 0;
  const [row] = await sql.query<{ version: number | null }>(
    "select max(version) as version from coldthread.migrations",
  );
  const version = row?.version ?? 0;
  if (version > CATALOG_VERSION) {
    throw new RefusedError(`The catalog is at version ${version}, and this release knows only ${CATALOG_VERSION}`, {
      hint: "Upgrade coldthread.",
    });
  }
  return version;
}

const PACKED_VERSION = MIGRATIONS.indexOf(packedArchives) + 1;
const NO_TIMEOUTS = { lockTimeout: 0, statementTimeout: 0 };

const needsPacking = (version: number): boolean => version > 0 && version < PACKED_VERSION;
const needsStandIn = (version: number): boolean => version > 0 && version < STAND_IN_VERSIONS.first;

/**
 * Creates or upgrades the catalog. Returns how many migrations this call applied. The long work comes first, in steps
 * that leave the catalog at its old version and in use. One short transaction then applies every migration. Several
 * processes may do this at once, and share the steps.
 */
export async function migrate(db: Database): Promise<number> {
  const found = await catalogVersion(db);
  if (found === CATALOG_VERSION) return 0;
  while (await db.transaction(packNextRows, NO_TIMEOUTS));
  if (needsStandIn(found)) await buildJournalIndexes(db);
  return db.transaction(async (tx) => {
    await takeSetupLock(tx);
    const version = await catalogVersion(tx);
    if (version === CATALOG_VERSION) return 0;
    // IF NOT EXISTS would still ask for CREATE on the database, which a DBA may have kept back.
    const [schema] = await tx.query("select from pg_namespace where nspname = 'coldthread'");
    if (!schema) await tx.query("create schema coldthread");
    for (const statements of migrationsAfter(version)) await tx.query(statements);
    // A wrapper must not find its function before it may call it.
    if (await ownsSaverCall(tx)) await tx.query(GRANT_TO_WRITERS);
    return CATALOG_VERSION - version;
  }, NO_TIMEOUTS);
}

/** Returns whether another step is needed. */
async function packNextRows(tx: Sql): Promise<boolean> {
  await takeSetupLock(tx);
  if (!needsPacking(await catalogVersion(tx))) return false;
  return (await tx.query(`do $step$ begin ${PACKING_STEP} end $step$; select where not ${IS_PACKED}`)).length > 0;
}

/** The steps of `migrate` as a script for `psql`, which must run them outside any transaction. */
export function stepsBeforeMigrations(version: number): string[] {
  if (!needsPacking(version)) return [];
  return [
    `do $step$ begin loop
commit;
set transaction isolation level read committed;
set local jit = off;
execute '${TAKE_SETUP_LOCK}';
if (select max(version) from coldthread.migrations) >= ${PACKED_VERSION} then
  raise exception 'coldthread: the catalog has been upgraded since this script was printed. Run \`coldthread init\` next.';
end if;
${PACKING_STEP}
exit when ${IS_PACKED};
end loop; end $step$;`,
    ...(needsStandIn(version) ? BUILD_JOURNAL_INDEXES : []),
  ];
}

/**
 * Takes all that the migrations will lock, at once: a chat that holds one table and waits for another would otherwise
 * deadlock with them. Chats begin with these three, so most of them wait while they hold nothing.
 */
const LOCK_CATALOG = `do $$ ${lockInTurns(
  `array(select oid from pg_class where relnamespace = 'coldthread'::regnamespace and relkind in ('r', 'v')
    and relname <> 'migrations' order by array_position('{control,threads,archives}', relname), relname)`,
  "access exclusive",
)} $$;`;

/** The SQL that takes a catalog from `version` to the current one, in one transaction. */
export function migrationsAfter(version: number): string[] {
  if (version === CATALOG_VERSION) return [];
  const first =
    version === 0
      ? "create table coldthread.migrations (version int primary key, applied_at timestamptz default now());"
      : [`${TAKE_SETUP_LOCK};`, LOCK_CATALOG, ...(needsPacking(version) ? [EMPTY_OLD_ARCHIVES] : [])].join("\n");
  const steps = MIGRATIONS.map((sql, index) => `${sql}\ninsert into coldthread.migrations values (${index + 1});`);
  if (!needsStandIn(version)) return [first, ...steps.slice(version)];
  const { first: from, last } = STAND_IN_VERSIONS;
  const withStandIn = [SET_JOURNAL_ASIDE, ...steps.slice(from - 1, last), PUT_JOURNAL_BACK];
  return [first, ...steps.slice(version, from - 1), ...withStandIn, ...steps.slice(last)];
}

/** Grants `saver_call` to each role that may write checkpoints, and lacks it. Its owner must run this. */
export const GRANT_TO_WRITERS = `do $$
declare
  writer regrole;
begin
  for writer in select r.oid from pg_roles r where not rolsuper and rolname !~ '^pg_'
    and exists (select from pg_class c where relname = 'checkpoints' and relkind in ('r', 'p') and relpersistence <> 't'
      and has_table_privilege(r.oid, c.oid, 'insert'))
    and not (has_schema_privilege(r.oid, 'coldthread', 'usage')
      and has_function_privilege(r.oid, 'coldthread.saver_call(text, text, jsonb)', 'execute'))
  loop
    execute format('grant usage on schema coldthread to %1$s; grant execute on function coldthread.saver_call to %1$s', writer);
  end loop;
end $$;`;

/** Does nothing where an administrator owns the catalog: `init --print-sql` has the grant for them. */
export async function grantToWriters(db: Database): Promise<void> {
  if (!(await ownsSaverCall(db))) return;
  await db.transaction(
    async (tx) => {
      // Two grants on one object at once would conflict.
      await takeSetupLock(tx);
      await tx.query(GRANT_TO_WRITERS);
    },
    { lockTimeout: 0 },
  );
}

async function ownsSaverCall(sql: Sql): Promise<boolean> {
  const owned = await sql.query(
    "select from pg_proc where oid = 'coldthread.saver_call(text, text, jsonb)'::regprocedure and pg_has_role(proowner, 'usage')",
  );
  return owned.length > 0;
}

/** `absent`: `init` has not run. `denied`: this role may not read the catalog. `outdated`: it needs upgrading first. */
export type CatalogReadability = "readable" | "absent" | "denied" | "outdated";

/** For commands that must work with any role. Call it outside a transaction, which a refusal would abort. */
export async function checkCatalogReadable(sql: Sql): Promise<CatalogReadability> {
  const version = await unlessDenied(catalogVersion(sql));
  if (version === 0) return "absent";
  if (version !== undefined && version < CATALOG_VERSION) return "outdated";
  return version !== undefined && (await unlessDenied(readThreads(sql, "", []))) ? "readable" : "denied";
}

/** Undefined where the role lacks a privilege. */
export function unlessDenied<T>(query: Promise<T>): Promise<T | undefined> {
  return query.catch((error: unknown) => {
    if (sqlState(error) === "42501") return undefined;
    throw error;
  });
}
