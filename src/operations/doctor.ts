import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import type { Settings } from "../settings/settings.js";
import { openStore } from "../store/open.js";
import type { Store } from "../store/store.js";
import { quoted } from "../text.js";
import { type Context, createContext } from "./context.js";
import { checkCatalog, checkDamage, checkPause } from "./doctor/catalog.js";
import { type Check, check, failure, failureFrom, ok, PATIENCE, passed } from "./doctor/check.js";
import { checkEncryptedArchives, checkKeys, checkObjectLock, checkOwedLocks } from "./doctor/protection.js";
import { checkWorkQueue } from "./doctor/queue.js";
import { checkPrimary, checkRole, checkRoute, checkVersion, readServer, type Server } from "./doctor/server.js";
import { checkOwnership, probeStore } from "./doctor/store.js";
import { checkSchema } from "./doctor/tables.js";
import { sweptSchemas } from "./schemas.js";

export interface DoctorReport {
  /** True unless a check failed. */
  ok: boolean;
  warnings: number;
  failures: number;
  /** A check that depends on one that failed is left out. */
  checks: Check[];
}

/**
 * Checks everything that a sweep and a restore depend on, and never throws for what it finds. It takes settings rather
 * than a context, since a missing database is one of its findings, and it waits less for a server than a sweep would.
 */
export async function doctor(settings: Settings, env: NodeJS.ProcessEnv = process.env): Promise<DoctorReport> {
  const opened: { context?: Context; store?: Store } = {};
  try {
    const [general, database, store] = await Promise.all([
      check("settings", () => ok("Valid")),
      checkDatabase(() => (opened.context = createContext(settings, { connectTimeout: PATIENCE }))),
      check("store", async () => {
        if (!settings.store)
          return failure(
            "No store is set",
            "Set COLDTHREAD_STORE to s3://bucket/prefix, az://container/prefix or file:///folder.",
          );
        const requestTimeout = Math.min(settings.s3.requestTimeout, PATIENCE);
        opened.store = await openStore(settings.store, { ...settings.s3, requestTimeout, attempts: 2 }, env);
        return probeStore(opened.store);
      }),
    ]);
    const queue = settings.queueUrl || database.connected ? await check("queue", () => checkWorkQueue(settings)) : [];
    const checks = [...general, ...database.checks, ...queue, ...store];
    if (opened.context && opened.store && database.catalogReadable && passed(store)) {
      const { context, store } = opened;
      checks.push(...(await check("ownership", () => checkOwnership(context, store))));
    }
    checks.push(...(await checkProtection(settings, opened, passed(store), database.catalogCurrent)));
    const count = (status: Check["status"]): number => checks.filter((found) => found.status === status).length;
    return { ok: passed(checks), warnings: count("warning"), failures: count("failure"), checks };
  } finally {
    opened.store?.close();
    await opened.context?.close();
  }
}

async function checkProtection(
  settings: Settings,
  { context, store }: { context?: Context; store?: Store },
  storeWorks: boolean,
  catalogCurrent = false,
): Promise<Check[]> {
  const checks = await check("encryption", () => checkKeys(settings));
  if (!store || !storeWorks) return checks;
  if (context && catalogCurrent && passed(checks)) {
    checks.push(...(await check("encryption", () => checkEncryptedArchives({ ...context, store: async () => store }))));
  }
  checks.push(...(await check("object lock", () => checkObjectLock(settings, store))));
  if (context && catalogCurrent) checks.push(...(await check("object lock", () => checkOwedLocks(context))));
  return checks;
}

interface DatabaseChecks {
  checks: Check[];
  connected: boolean;
  catalogReadable: boolean;
  catalogCurrent?: boolean;
}

async function checkDatabase(open: () => Context): Promise<DatabaseChecks> {
  let context: Context;
  let server: Server;
  try {
    context = open();
    server = await context.db.transaction(readServer);
  } catch (error) {
    return { checks: await check("database", () => failureFrom(error)), connected: false, catalogReadable: false };
  }
  const { db } = context;
  const checks = [
    ...(await check("database", () => ok(`Connected to ${db.server} as ${quoted(server.role)}`))),
    ...(await check("version", () => checkVersion(server))),
    ...(await check("primary", () => checkPrimary(server))),
    ...(await check("pooler", () => checkRoute(context))),
    ...(await check("role", () => checkRole(server))),
  ];
  const schemas: string[] = [];
  try {
    schemas.push(...(await sweptSchemas(context)));
  } catch (error) {
    checks.push(...(await check("layout", () => failureFrom(error))));
  }
  for (const schema of schemas) checks.push(...(await checkSchema(context, schema)));
  checks.push(...(await check("catalog", () => db.transaction((tx) => checkCatalog(tx, server)))));
  const version = await db.transaction(catalogVersion).catch(() => null);
  if (version === CATALOG_VERSION) {
    checks.push(...(await check("pause", () => db.transaction(checkPause))));
    checks.push(...(await check("archives", () => db.transaction(checkDamage))));
  }
  return { checks, connected: true, catalogReadable: version !== null, catalogCurrent: version === CATALOG_VERSION };
}
