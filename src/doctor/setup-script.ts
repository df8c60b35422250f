import { ColdthreadError, RefusedError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import type { LongTermStore } from "../compliance/long-term-store.js";
import { findLongTermStores } from "../compliance/long-term-store.js";
import { sweptSchemas } from "../core/find-threads.js";
import { Database } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { queueSchemaSql } from "../queue/postgres.js";
import { isPattern } from "../settings/patterns.js";
import type { Settings } from "../settings/settings.js";
import { ANSWER_TIMEOUT } from "./check.js";
import { setupSql } from "./privileges.js";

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
