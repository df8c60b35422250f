import { RefusedError } from "../base/errors.js";
import { counted, quoted } from "../base/text.js";
import { refuseIfPaused } from "../catalog/control.js";
import { countDamaged } from "../catalog/listing.js";
import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import type { Context } from "../core/context.js";
import { createContext } from "../core/create-context.js";
import { sweptSchemas } from "../core/find-threads.js";
import { detectConnectionKind } from "../db/connector.js";
import type { Sql } from "../db/database.js";
import { checkQueue } from "../queue/queues.js";
import type { Settings } from "../settings/settings.js";
import { STORE_FORMS } from "../settings/wording.js";
import { openStore } from "../store/open.js";
import type { Store } from "../store/store.js";
import {
  ANSWER_TIMEOUT,
  ASK_FOR_GRANTS,
  type Check,
  type CheckResult,
  failure,
  failureFrom,
  ok,
  passed,
  problemsOrOk,
  runCheck,
  warning,
} from "./check.js";
import { readCatalogPrivileges } from "./privileges.js";
import {
  checkEncryptedArchives,
  checkKeys,
  checkObjectLock,
  checkOwnership,
  checkPendingLocks,
  probeStore,
} from "./store.js";
import { checkSchema } from "./tables.js";

export interface DoctorReport {
  /** True unless a check failed. */
  ok: boolean;
  warnings: number;
  failures: number;
  /** A check that depends on one that failed is left out. */
  checks: Check[];
}

interface DatabaseChecks {
  checks: Check[];
  connected: boolean;
  catalogReadable: boolean;
  catalogCurrent?: boolean;
}

export interface ServerFacts {
  /** Such as `15.4`. */
  version: string;
  role: string;
  standby: boolean;
  readOnly: boolean;
  mayCreate: boolean;
  mayUseTemp: boolean;
  seesReplicas: boolean;
}

/** The oldest that BullMQ accepts. */
const OLDEST_MAJOR = 13;
const NEWEST_MAJOR = 18;

/**
 * Checks everything that a sweep and a restore depend on, and never throws for what it finds. It takes settings rather
 * than a context, since it must report a missing database, and it waits less for a server than a sweep would.
 */
export async function doctor(settings: Settings, env: NodeJS.ProcessEnv = process.env): Promise<DoctorReport> {
  const opened: { context?: Context; store?: Store } = {};
  try {
    const [general, database, store] = await Promise.all([
      runCheck("settings", () => ok("Valid")),
      checkDatabase(() => (opened.context = createContext(settings, { connectTimeout: ANSWER_TIMEOUT }))),
      runCheck("store", async () => {
        if (!settings.store) return failure("No store is set", `Set COLDTHREAD_STORE to ${STORE_FORMS}.`);
        const requestTimeout = Math.min(settings.s3.requestTimeout, ANSWER_TIMEOUT);
        opened.store = await openStore(settings.store, { ...settings.s3, requestTimeout, attempts: 2 }, env);
        return probeStore(opened.store);
      }),
    ]);
    const queue =
      settings.queueUrl || database.connected ? await runCheck("queue", () => checkWorkQueue(settings)) : [];
    const checks = [...general, ...database.checks, ...queue, ...store];
    if (opened.context && opened.store && database.catalogReadable && passed(store)) {
      const { context, store } = opened;
      checks.push(...(await runCheck("ownership", () => checkOwnership(context, store))));
    }
    checks.push(...(await checkEncryptionAndLocks(settings, opened, passed(store), database.catalogCurrent)));
    const count = (status: Check["status"]): number => checks.filter((found) => found.status === status).length;
    return { ok: passed(checks), warnings: count("warning"), failures: count("failure"), checks };
  } finally {
    opened.store?.close();
    await opened.context?.close();
  }
}

async function checkDatabase(open: () => Context): Promise<DatabaseChecks> {
  let context: Context;
  let server: ServerFacts;
  try {
    context = open();
    server = await context.db.transaction(readServerFacts);
  } catch (error) {
    return { checks: await runCheck("database", () => failureFrom(error)), connected: false, catalogReadable: false };
  }
  const { db } = context;
  const checks = [
    ...(await runCheck("database", () => ok(`Connected to ${db.server} as ${quoted(server.role)}`))),
    ...(await runCheck("version", () => checkVersion(server))),
    ...(await runCheck("primary", () => checkPrimary(server))),
    ...(await runCheck("pooler", () => checkRoute(context))),
    ...(await runCheck("role", () => checkRole(server))),
  ];
  const schemas: string[] = [];
  try {
    schemas.push(...(await sweptSchemas(context)));
  } catch (error) {
    checks.push(...(await runCheck("layout", () => failureFrom(error))));
  }
  for (const schema of schemas) checks.push(...(await checkSchema(context, schema)));
  const catalog = await runCheck("catalog", () => db.transaction((tx) => checkCatalog(tx, server)));
  checks.push(...catalog);
  const version = await db.transaction(catalogVersion).catch(async (error: unknown) => {
    // If the catalog's check has failed, it has already said why the catalog cannot be read.
    if (passed(catalog)) checks.push(...(await runCheck("catalog", () => failureFrom(error))));
    return null;
  });
  if (version === CATALOG_VERSION) {
    checks.push(...(await runCheck("pause", () => db.transaction(checkPause))));
    checks.push(...(await runCheck("archives", () => db.transaction(checkDamage))));
  }
  return { checks, connected: true, catalogReadable: version !== null, catalogCurrent: version === CATALOG_VERSION };
}

export async function readServerFacts(sql: Sql): Promise<ServerFacts> {
  const [server] = await sql.query<ServerFacts>(
    `select split_part(current_setting('server_version'), ' ', 1) as version, current_user as role,
      pg_is_in_recovery() as standby, current_setting('transaction_read_only')::boolean as "readOnly",
      has_database_privilege(current_database(), 'create') as "mayCreate",
      has_database_privilege(current_database(), 'temporary') as "mayUseTemp",
      exists (select from pg_roles where rolname = 'pg_read_all_stats' and pg_has_role(oid, 'usage')) as "seesReplicas"`,
  );
  if (!server) throw new Error("Postgres gave no row about itself");
  return server;
}

export function checkVersion({ version }: Pick<ServerFacts, "version">): CheckResult {
  const major = Number.parseInt(version, 10);
  const supported = `coldthread supports ${OLDEST_MAJOR} to ${NEWEST_MAJOR}`;
  if (major < OLDEST_MAJOR) return failure(`Postgres ${version} is too old: ${supported}`, "Upgrade Postgres.");
  if (major <= NEWEST_MAJOR) return ok(`Postgres ${version} (${supported})`);
  return warning(
    `Postgres ${version} has not been tried: ${supported}`,
    "Before deleting, run `coldthread archive --keep-rows` and `coldthread drill`.",
  );
}

export function checkPrimary({ standby, readOnly, role }: ServerFacts): CheckResult {
  if (standby) return failure("This server is a standby", "Point COLDTHREAD_DATABASE_URL at the primary.");
  if (!readOnly) return ok("This server accepts writes");
  return failure(`Transactions of ${quoted(role)} are read-only`, "Turn default_transaction_read_only off for it.");
}

export function checkRole({ role, mayUseTemp, seesReplicas }: ServerFacts): CheckResult[] {
  const results: CheckResult[] = [];
  if (!mayUseTemp) {
    const message = `${quoted(role)} lacks TEMPORARY on the database, so it cannot restore into a thread that has live rows`;
    results.push(failure(message, ASK_FOR_GRANTS));
  }
  if (!seesReplicas) {
    const message = `${quoted(role)} cannot see replica lag, so a sweep will not back off for it`;
    results.push(warning(message, "If there are replicas, grant it pg_read_all_stats or pg_monitor."));
  }
  return problemsOrOk(results, `${quoted(role)} may use temporary tables and can see replica lag`);
}

export async function checkRoute({ settings }: Context): Promise<CheckResult> {
  const { tls, pooler } = await detectConnectionKind(settings, ANSWER_TIMEOUT);
  const tlsWords = {
    off: "without TLS",
    unverified: "with TLS, certificate not verified",
    verified: "with verified TLS",
  };
  const routeWords = {
    none: "A direct connection",
    session: "Through a proxy, or a pooler in session mode",
    transaction: "Through a pooler in transaction mode",
  };
  return ok(`${routeWords[pooler]}, ${tlsWords[tls]}`);
}

export async function checkCatalog(sql: Sql, { role, mayCreate }: ServerFacts): Promise<CheckResult> {
  const access = await readCatalogPrivileges(sql);
  if (access && access.denied.length > 0) {
    const what = access.usable ? `coldthread.${access.denied.join(", coldthread.")}` : "the schema coldthread";
    return failure(`${quoted(role)} lacks privileges on ${what}`, ASK_FOR_GRANTS);
  }
  const version = await catalogVersion(sql);
  if (version === CATALOG_VERSION) return ok(`At version ${version}`);
  const [state, verb] = version === 0 ? ["There is none yet", "create"] : [`At the old version ${version}`, "upgrade"];
  return (access?.mayMigrate ?? mayCreate)
    ? ok(`${state}; \`coldthread init\` or the first sweep will ${verb} it`)
    : failure(`${state}, and ${quoted(role)} may not ${verb} it`, ASK_FOR_GRANTS);
}

export async function checkPause(sql: Sql): Promise<CheckResult> {
  try {
    await refuseIfPaused(sql);
    return ok("Deletion is not paused");
  } catch (error) {
    if (!(error instanceof RefusedError)) throw error;
    return warning(error.message, error.hint ?? "");
  }
}

export async function checkDamage(sql: Sql): Promise<CheckResult> {
  const damaged = await countDamaged(sql);
  if (damaged === 0) return ok("None was damaged when it was last read");
  return failure(
    `${counted(damaged, "archive")} failed the last check`,
    "Run `coldthread verify` to see which, put their objects back from a backup of the store, and verify again.",
  );
}

/** Only workers use the queue, so a broken one is a failure only where the settings ask for a queue or a schedule. */
export async function checkWorkQueue(settings: Settings): Promise<CheckResult[]> {
  try {
    const { kind, server, warnings } = await checkQueue(settings);
    const results = warnings.map((message) => warning(message, "Change it before you start a worker."));
    return problemsOrOk(
      results,
      `Workers can keep their jobs in ${kind === "redis" ? "Redis" : "Postgres"} at ${server}`,
    );
  } catch (error) {
    const found = failureFrom(error);
    if (settings.queueUrl || settings.schedule) return [found];
    return [warning(found.message, `${found.hint} Only \`worker\` and --queue need it.`)];
  }
}

async function checkEncryptionAndLocks(
  settings: Settings,
  { context, store }: { context?: Context; store?: Store },
  storeWorks: boolean,
  catalogCurrent = false,
): Promise<Check[]> {
  const checks = await runCheck("encryption", () => checkKeys(settings));
  if (!store || !storeWorks) return checks;
  if (context && catalogCurrent && passed(checks)) {
    checks.push(
      ...(await runCheck("encryption", () => checkEncryptedArchives({ ...context, store: async () => store }))),
    );
  }
  checks.push(...(await runCheck("object lock", () => checkObjectLock(settings, store))));
  if (context && catalogCurrent) checks.push(...(await runCheck("object lock", () => checkPendingLocks(context))));
  return checks;
}
