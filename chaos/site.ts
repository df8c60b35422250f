import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import { type Context, createContext, init, loadSettings, type SettingsInput } from "../src/index.js";
import { setGuard } from "../src/maintenance/guard.js";
import { onCleanup } from "../test/support/cleanup.js";
import type { PostgresServer } from "../test/support/launch/postgres.js";
import type { ServerProcess } from "../test/support/launch/server-process.js";
import { createDatabase } from "../test/support/postgres.js";
import { installLedger } from "./check/ledger.js";
import type { Objects } from "./check/objects.js";
import type { Disk } from "./disk.js";

export const SCHEMAS = ["public", "guarded"];
/** Milliseconds for which a worker holds a job without renewing it. */
export const JOB_LOCK = 1500;

/** Small batches and short patience, so that a run meets many commits and sits out few waits. */
const SETTINGS: SettingsInput = {
  schemas: SCHEMAS,
  limits: { batchThreads: 3, concurrency: 3, maxLiveRead: "10s" },
  s3: { requestTimeout: "2s", attempts: 3 },
};
const WORKER_TIMING = {
  COLDTHREAD_WORKER_LOCK: `${JOB_LOCK}ms`,
  COLDTHREAD_WORKER_RETRY: "20ms",
  COLDTHREAD_WORKER_HEAL: "2s",
};

/** One deployment: a database, a store and a queue. Nothing here goes through a proxy. */
export interface Site {
  name: "bucket" | "folder";
  world: World;
  /** Holds coldthread.yaml, and calm.yaml for when the faults are over. */
  folder: string;
  env: Record<string, string | undefined>;
  /** The superuser's, for the check. */
  admin: pg.Pool;
  /** The application's. */
  app: pg.Pool;
  context: Context;
  objects: Objects;
  /** Anything here fails the run. */
  problems: string[];
  log(text: string): void;
}

export async function createSite(
  world: World,
  name: Site["name"],
  objects: Objects,
  given: Site["env"],
): Promise<Site> {
  const db = await createDatabase({ clusterUrl: world.postgres.url });
  const folder = join(world.scratch, name);
  mkdirSync(folder);
  writeFileSync(join(folder, "coldthread.yaml"), JSON.stringify(SETTINGS));
  writeFileSync(join(folder, "calm.yaml"), JSON.stringify({ schemas: SCHEMAS, limits: { maxLiveRead: "10s" } }));
  const env = {
    COLDTHREAD_DATABASE_URL: db.url,
    COLDTHREAD_QUEUE_URL: db.url,
    COLDTHREAD_REMOVE: "whole",
    ...WORKER_TIMING,
    ...given,
  };
  const context = createContext(loadSettings({ env, cwd: folder }), { actor: "chaos", env });
  onCleanup(() => context.close());
  const [admin, app] = [openPool(db.adminUrl), openPool(db.ownerUrl)];
  for (const schema of SCHEMAS) await new PostgresSaver(app, undefined, { schema }).setup();
  await installLedger(admin, SCHEMAS);
  await init(context);
  await admin.query(`grant trigger on all tables in schema guarded to ${new URL(db.url).username}`);
  await setGuard(context, "on", { schema: "guarded" });
  return {
    ...{ name, world, folder, env, admin, app, context, objects, problems: [] },
    log: (text) => world.log(`${name}: ${text.trimEnd()}`),
  };
}

function openPool(connectionString: string): pg.Pool {
  const pool = new pg.Pool({ connectionString });
  // Postgres is restarted under it, and whoever is using a connection hears of that from the query.
  pool.on("error", () => {}).on("connect", (client) => client.on("error", () => {}));
  onCleanup(() => pool.end());
  return pool;
}

/** The servers, all this run's own. */
export interface World {
  postgres: PostgresServer;
  redis: ServerProcess & { url: string };
  disk: Disk;
  scratch: string;
  /** The command line's script. */
  main: string;
  log(text: string): void;
}
