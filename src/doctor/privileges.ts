// The SQL that gives a role what coldthread needs, and what the current role lacks on the catalog.
import { ColdthreadError, RefusedError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  CATALOG_VERSION,
  catalogVersion,
  GRANT_TO_WRITERS,
  migrationsAfter,
  stepsBeforeMigrations,
} from "../catalog/migrate.js";
import { TABLE_NAMES } from "../checkpoints/layout.js";
import { findLongTermStores, type LongTermStore } from "../compliance/long-term-store.js";
import { sweptSchemas } from "../core/find-threads.js";
import { Database, identifier, literal, qualified, type Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { queueSchemaSql } from "../queue/postgres.js";
import { isPattern } from "../settings/patterns.js";
import type { Settings, ThreadTable } from "../settings/settings.js";
import { ANSWER_TIMEOUT } from "./check.js";

export interface SetupScript {
  role: string;
  sql: string;
  /** What had to be assumed about the catalog, if anything. */
  caveat: string | null;
}

interface DatabaseFacts {
  role: string;
  version: number;
  schemas?: string[];
  stores?: LongTermStore[];
  caveat: string | null;
}

interface SetupInputs extends Pick<Settings, "schemas" | "policy" | "labels" | "erasure"> {
  stores: LongTermStore[];
  role: string;
  /** The version that the catalog is at: 0 for none. */
  version: number;
  /** What a queue in this database needs. */
  queue: string[];
}

interface CatalogPrivileges {
  usable: boolean;
  /** The tables on which the role lacks something that `setupSql` grants. */
  denied: string[];
  /** Whether it may create tables there, and alter those that exist. */
  mayMigrate: boolean;
}

/** The statements and grants that `init` needs an administrator for. Changes nothing. */
export async function buildSetupScript(settings: Settings, role?: string): Promise<SetupScript> {
  if (role !== undefined) requireRoleName(role);
  const found = await readDatabaseFacts(settings).catch((error: unknown): DatabaseFacts => {
    if (role === undefined || !(error instanceof ColdthreadError) || error instanceof RefusedError) throw error;
    return { role, version: 0, caveat: `${error.message}, so this SQL assumes that there is no catalog yet.` };
  });
  const grantee = role ?? found.role;
  const schemas = found.schemas ?? settings.schemas.filter((entry) => !isPattern(entry));
  const queue = /^redis/i.test(settings.queueUrl ?? "") ? [] : queueSchemaSql(grantee);
  const sql = setupSql({
    role: grantee,
    version: found.version,
    queue,
    schemas,
    policy: settings.policy,
    labels: settings.labels,
    erasure: settings.erasure,
    stores: found.stores ?? [],
  });
  return { role: grantee, sql, caveat: found.caveat };
}

async function readDatabaseFacts(settings: Settings): Promise<DatabaseFacts> {
  if (!settings.databaseUrl) {
    throw new UsageError("No database is set", {
      hint: "Name coldthread's role with --role, or set COLDTHREAD_DATABASE_URL.",
    });
  }
  const db = new Database(settings, { ...settings.limits, connectTimeout: ANSWER_TIMEOUT });
  try {
    const [{ role } = { role: "" }] = await db.query<{ role: string }>("select current_user as role");
    const found = { role, schemas: await sweptSchemas({ db, settings }), stores: await findLongTermStores(db) };
    try {
      return { ...found, version: await catalogVersion(db), caveat: null };
    } catch (error) {
      if (sqlState(error) !== "42501") throw error;
      const caveat = `${quoted(role)} may not read the catalog, so this SQL assumes that it needs no upgrade.`;
      return { ...found, version: CATALOG_VERSION, caveat };
    }
  } finally {
    await db.close();
  }
}

function requireRoleName(role: string): void {
  // Even in quotes, `public` would grant everything to everyone.
  if (role !== "" && role !== "public" && !role.includes("\0") && Buffer.byteLength(role) <= 63) return;
  throw new UsageError(`--role cannot be ${quoted(role)}`, {
    hint: "Give the exact name of the role that coldthread connects as, without SQL quotes.",
  });
}

/** A script for an administrator, after which the role can work without owning any of these tables. */
export function setupSql({ role, version, queue, schemas, policy, labels, erasure, stores }: SetupInputs): string {
  const to = `to ${identifier(role)};`;
  const migrations = migrationsAfter(version).map((statements) => statements.trim());
  const steps = stepsBeforeMigrations(version);
  const grantOn = (setting: string, privileges: string, tables: (Omit<ThreadTable, "id"> | undefined)[]): string[] => {
    const grants = tables.flatMap((table) =>
      (table ? schemas : []).flatMap((own) => [
        `grant usage on schema ${identifier(table?.schema ?? own)} ${to}`,
        `grant ${privileges} on ${qualified(table?.schema ?? own, table?.name ?? "")} ${to}`,
      ]),
    );
    return grants.length > 0 ? [`-- ${setting}`, ...new Set(grants)] : [];
  };
  const storeTables = stores.flatMap(({ schema, hasVectors }) =>
    ["store", ...(hasVectors ? ["store_vectors"] : [])].map((name) => ({ schema, name })),
  );
  const sections = [
    ["-- Run this as an administrator, in the database that holds the checkpoints.", "set client_encoding = 'UTF8';"],
    steps.length > 0
      ? [
          "-- This commits as it goes, so use psql without --single-transaction. If it is cut off, run it again.",
          "\\set ON_ERROR_STOP on",
          "set statement_timeout = 0;",
          "set lock_timeout = 0;",
          ...steps,
        ]
      : [],
    ["begin isolation level read committed;"],
    migrations.length > 0 ? ["-- The catalog.", "create schema if not exists coldthread;", ...migrations] : [],
    [
      "-- The role uses the catalog, and cannot change its definition.",
      `grant usage on schema coldthread ${to}`,
      `grant select, insert, update, delete on all tables in schema coldthread ${to}`,
      `revoke insert, update, delete on coldthread.migrations from ${identifier(role)};`,
      `grant execute on all routines in schema coldthread ${to}`,
    ],
    [
      "-- LangGraph's tables. No row is ever updated: Postgres asks for UPDATE to lock one.",
      ...schemas.flatMap((schema) => [
        `grant usage on schema ${identifier(schema)} ${to}`,
        `grant select, insert, update, delete on ${TABLE_NAMES.map((name) => qualified(schema, name)).join(", ")} ${to}`,
      ]),
    ],
    grantOn("policy.table", "select", [policy.table]),
    grantOn("labels.table", "select", [labels.table]),
    grantOn("erasure.tables", "select, delete", erasure.tables),
    grantOn("erasure.store", "select, delete", erasure.store.length > 0 ? storeTables : []),
    ["-- Wrapped savers call one function, on the application's own connection.", GRANT_TO_WRITERS],
    queue.length > 0 ? ["-- The first worker makes the queue's tables here.", ...queue] : [],
    ["-- A restore merges archived and live rows in temporary tables.", grantOnDatabase("connect, temporary", role)],
    ["commit;"],
    [
      "-- Optional, so outside the transaction: to archive the saver's version, and to back off for replica lag.",
      ...schemas.map((schema) => `grant select on ${qualified(schema, "checkpoint_migrations")} ${to}`),
      `grant pg_read_all_stats ${to}`,
    ],
  ];
  return sections
    .filter((lines) => lines.length > 0)
    .map((lines) => lines.join("\n"))
    .join("\n\n");
}

/** GRANT wants the database's name, which a pooler's URL may not give. */
function grantOnDatabase(privileges: string, role: string): string {
  const body = `begin execute format('grant ${privileges} on database %I to %I', current_database(), ${literal(role)}); end`;
  return `do ${body.includes("$") ? literal(body) : `$$ ${body} $$`};`;
}

/** Null where the catalog's schema does not exist. Needs no privilege. */
export async function readCatalogPrivileges(sql: Sql): Promise<CatalogPrivileges | null> {
  const [access] = await sql.query<CatalogPrivileges>(
    `select has_schema_privilege(n.oid, 'usage') as usable,
        array(select distinct relname::text from pg_class c, unnest('{select,insert,update,delete}'::text[]) p
          where relnamespace = n.oid and relkind in ('r', 'v') and (relname <> 'migrations' or p = 'select')
            and not (has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, p)) order by 1) as denied,
        has_schema_privilege(n.oid, 'usage') and has_schema_privilege(n.oid, 'create') and not exists (
          select from pg_class where relnamespace = n.oid and not pg_has_role(relowner, 'usage')) as "mayMigrate"
      from pg_namespace n where nspname = 'coldthread'`,
  );
  return access ?? null;
}
