// One round's deployment, on servers of its own: Postgres, a pooler, a store and a queue.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { generateX25519Identity } from "age-encryption";
import pLimit from "p-limit";
import pg from "pg";
import { freePort } from "../src/cli/demo/throwaway-server.js";
import type { Context, SettingsInput } from "../src/index.js";
import { startPython } from "../test/python/support.js";
import { onCleanup } from "../test/support/cleanup.js";
import { ARCHIVER, OWNER } from "../test/support/cluster.js";
import { startMinio } from "../test/support/launch/minio.js";
import { startPgbouncer } from "../test/support/launch/pgbouncer.js";
import { type PostgresServer, startPostgres } from "../test/support/launch/postgres.js";
import { startRedis } from "../test/support/launch/redis.js";
import { s3Client } from "../test/support/launch/s3.js";
import { s3Environment } from "../test/support/launch/s3-address.js";
import type { ServerProcess } from "../test/support/launch/server-process.js";
import { createDatabase, type TestDatabase } from "../test/support/postgres.js";
import { findTool } from "../test/support/tools.js";
import { loadProduct, type Product } from "./breakage.js";
import { Findings } from "./check/findings.js";
import { DELETE_TRIGGER, installLedger, readColumnTypes } from "./check/ledger.js";
import { bucketObjects, folderObjects, type Objects } from "./check/objects.js";
import { RunRecord } from "./check/record.js";
import { StoreReader } from "./check/store.js";
import { createDisk, type Disk } from "./disk.js";

export const SCHEMAS = ["public", "guarded", "python"];
/** Milliseconds for which a worker holds a job without renewing it. */
export const JOB_LOCK = 1500;
/** A replica needs the same. The buffers are few, so that a server starts quickly. */
export const POSTGRES_SETTINGS = { max_connections: 150, shared_buffers: "24MB", jit: "off" };
const DISK_MEGABYTES = 128;

/** As a site would have them, but for threads whose id makes them expire within the round. */
const CALM: SettingsInput = {
  schemas: SCHEMAS,
  policy: { rules: [{ match: { prefix: "brief-" }, keep: "1s" }] },
  retention: { thenDelete: true, grace: "0s" },
  labels: { idPattern: "*:{user_id}" },
  allowTriggers: [DELETE_TRIGGER],
  limits: { maxLiveRead: "10s" },
};
/** Small batches and short patience, so that a round meets many commits and sits out few waits. */
const HURRIED: SettingsInput = {
  ...CALM,
  limits: { ...CALM.limits, batchThreads: 3, concurrency: 3 },
  s3: { requestTimeout: "1500ms", attempts: 3 },
};
const WORKER_TIMING = {
  COLDTHREAD_WORKER_LOCK: `${JOB_LOCK}ms`,
  COLDTHREAD_WORKER_RETRY: "50ms",
  COLDTHREAD_WORKER_HEAL: "2s",
  COLDTHREAD_WORKER_TICK: "3s",
};

export type Environment = Record<string, string | undefined>;
type Server = ServerProcess & { url: string; port: number };

interface Storage {
  objects: Objects;
  env: Environment;
  redis?: Server;
  disk?: Disk;
}

export interface SiteOptions {
  /** A bucket has its queue in Redis, and a folder in Postgres. */
  store: "bucket" | "folder";
  /** The folder with the copy of the build. */
  build: string;
  /** An empty one, for coldthread.yaml, calm.yaml for when the faults are over, and the keys. */
  folder: string;
  log(text: string): void;
}

interface Parts extends SiteOptions, Storage {
  product: Product;
  postgres: PostgresServer;
  pooler: Server;
  db: TestDatabase;
  /** The superuser's, for the check. */
  admin: pg.Pool;
  /** The application's, through the pooler. */
  app: pg.Pool;
  python(order: object): ReturnType<ReturnType<typeof startPython>>;
  serve: { port: number; token: string };
}

export type Site = Parts & Deployment;

/** What changes while a round runs. Nothing here goes through a proxy. */
class Deployment {
  readonly record = new RunRecord();
  readonly findings = new Findings();
  readonly identities: string[] = [];
  /** A disaster's own `rebuild` must be the one that finds it. */
  readonly oneRebuildAtATime = pLimit(1);
  /** Until when a worker may rightly refuse to go on, because the store or its key has changed under it. */
  unsettledUntil = 0;
  context!: Context;
  reader!: StoreReader;

  constructor(private readonly parts: Pick<Parts, "product" | "folder" | "env">) {}

  /** Closed when the round ends. */
  connect(given: Environment = {}, actor = "chaos"): Context {
    const { product, folder } = this.parts;
    const env = { ...this.parts.env, ...given };
    const context = product.createContext(product.loadSettings({ env, cwd: folder }), { actor, env });
    onCleanup(() => context.close());
    return context;
  }

  /** Retires the current key. Processes that start from now on use the new one. */
  async addKey(): Promise<void> {
    const { folder, env } = this.parts;
    const { identities } = this;
    const fileOf = (name: string, keys: string[]): string => {
      const file = join(folder, `${name}-${identities.length}.txt`);
      writeFileSync(file, `${keys.join("\n")}\n`, { mode: 0o600 });
      return file;
    };
    const identity = await generateX25519Identity();
    if (identities.length > 0) env.COLDTHREAD_AGE_OLD_IDENTITY_FILE = fileOf("old-keys", identities);
    env.COLDTHREAD_AGE_IDENTITY_FILE = fileOf("key", [identity]);
    identities.push(identity);
    this.context = this.connect();
  }
}

export async function createSite(options: SiteOptions): Promise<Site> {
  const { folder } = options;
  const [postgres, storage, product] = await Promise.all([
    startPostgres({ settings: POSTGRES_SETTINGS }).then(destroyedLater),
    options.store === "bucket" ? startBucket() : startFolder(folder),
    loadProduct(options.build),
  ]);
  const [db, pooler] = await Promise.all([
    createDatabase({ clusterUrl: postgres.url }),
    startPgbouncer(postgres.url, [OWNER, ARCHIVER]).then(destroyedLater),
  ]);
  writeFileSync(join(folder, "coldthread.yaml"), JSON.stringify(HURRIED));
  writeFileSync(join(folder, "calm.yaml"), JSON.stringify(CALM));
  const env = { COLDTHREAD_DATABASE_URL: db.url, COLDTHREAD_QUEUE_URL: db.url, ...WORKER_TIMING, ...storage.env };
  const deployment = new Deployment({ product, folder, env });
  // A folder starts plain, so that its first rotation turns encryption on.
  if (options.store === "bucket") await deployment.addKey();
  else deployment.context = deployment.connect();

  const [admin, app] = [openPool(db.adminUrl), openPool(onPort(pooler.port, db.ownerUrl))];
  for (const schema of ["public", "guarded"]) await new PostgresSaver(app, undefined, { schema }).setup();
  await app.query("create schema python");
  await product.init(deployment.context);
  const { token } = await product.addToken(deployment.context, { name: "python", roles: ["application"] });
  const serve = { port: await freePort(), token };
  const python = startPython(new URL("application.py", import.meta.url), {
    ...{ databaseUrl: db.ownerUrl, schema: "python" },
    serve: { url: `http://127.0.0.1:${serve.port}`, token, timeout: 10 },
  });
  await python({ do: "setup" });

  const parts: Parts = {
    ...options,
    ...storage,
    product,
    postgres,
    pooler,
    db,
    folder,
    env,
    admin,
    app,
    python,
    serve,
  };
  const site = Object.assign(deployment, parts);
  await prepareTables(site);
  return site;
}

async function prepareTables(site: Site): Promise<void> {
  const { admin, product, context } = site;
  if (findTool("pg_repack")) await admin.query("create extension pg_repack");
  // Rows that were deleted before the round began, so that the first `reclaim` has room to return.
  await admin.query(`insert into checkpoint_blobs select 'gone', '', 'gone', n, 'bytes', sha512(n::text::bytea)
    from generate_series(1, 4000) n; delete from checkpoint_blobs; analyze checkpoint_blobs`);
  await installLedger(admin, SCHEMAS);
  await admin.query(`grant trigger on all tables in schema guarded to ${ARCHIVER.name}`);
  await product.init(context);
  await product.setGuard(context, "on", { schema: "guarded" });
  site.reader = new StoreReader(site.objects, await readColumnTypes(admin, SCHEMAS), site.identities, site.folder);
}

async function startBucket(): Promise<Storage> {
  const [{ address }, redis] = await Promise.all([
    startMinio().then(destroyedLater),
    startRedis({ durable: true }).then(destroyedLater),
  ]);
  const client = s3Client(address);
  onCleanup(() => client.destroy());
  const env = { COLDTHREAD_STORE: `s3://${address.bucket}/chaos`, COLDTHREAD_QUEUE_URL: redis.url };
  return {
    objects: bucketObjects(client, address.bucket, "chaos/"),
    env: { ...s3Environment(address), ...env },
    redis,
  };
}

function startFolder(scratch: string): Storage {
  const disk = createDisk(scratch, DISK_MEGABYTES);
  const folder = join(disk.folder, "store");
  return { objects: folderObjects(folder), env: { COLDTHREAD_STORE: pathToFileURL(folder).href }, disk };
}

/** The same role and database, at another port. */
export function onPort(port: number, url: string): string {
  return Object.assign(new URL(url), { port }).href;
}

function openPool(connectionString: string): pg.Pool {
  const pool = new pg.Pool({ connectionString });
  // Postgres is restarted under it, and whoever is using a connection hears of that from the query.
  pool.on("error", () => {}).on("connect", (client) => client.on("error", () => {}));
  onCleanup(() => pool.end());
  return pool;
}

function destroyedLater<Started extends ServerProcess>(server: Started): Started {
  onCleanup(() => server.destroy());
  return server;
}
