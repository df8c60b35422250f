import { RefusedError } from "../base/errors.js";
import type { Database } from "../db/database.js";
import type { Sql } from "../db/sql.js";
import { takeSetupLock } from "./locks.js";
import { MIGRATIONS } from "./migrations/index.js";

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

/** Creates or upgrades the catalog, all or nothing. Returns how many migrations this call applied. */
export async function migrate(db: Database): Promise<number> {
  if ((await catalogVersion(db)) === CATALOG_VERSION) return 0;
  return db.transaction(
    async (tx) => {
      await takeSetupLock(tx);
      const version = await catalogVersion(tx);
      // IF NOT EXISTS would still ask for CREATE on the database, which a DBA may have kept back.
      const [schema] = await tx.query("select from pg_namespace where nspname = 'coldthread'");
      if (!schema) await tx.query("create schema coldthread");
      for (const statements of migrationsAfter(version)) await tx.query(statements);
      return CATALOG_VERSION - version;
    },
    { lockTimeout: 0, statementTimeout: 0 },
  );
}

/** The SQL that takes a catalog from `version` to the current one. */
export function migrationsAfter(version: number): string[] {
  const ledger = "create table coldthread.migrations (version int primary key, applied_at timestamptz default now());";
  const steps = MIGRATIONS.map((sql, index) => `${sql}\ninsert into coldthread.migrations values (${index + 1});`);
  return version === 0 ? [ledger, ...steps] : steps.slice(version);
}
