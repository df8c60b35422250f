import { type ChildProcess, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { s3Environment } from "../test/support/launch/s3-address.js";
import { startSeaweedfs } from "../test/support/launch/seaweedfs.js";
import { createDatabase, type TestDatabase } from "../test/support/postgres.js";
import { CLI } from "./measure.js";
import { dependencyProse } from "./prose.js";
import { type Workload, writeWorkload } from "./workloads.js";

export const ARCHIVE_ALL = ["archive", "--older-than", "0s", "--json"];

/** A Postgres that syncs its WAL, and a SeaweedFS, both on loopback. */
export async function startRig(proseFile?: string) {
  const [postgres, seaweedfs] = await Promise.all([startPostgres({ durable: true }), startSeaweedfs()]);
  const prose = proseFile ? readFileSync(proseFile, "utf8") : dependencyProse();
  const { bucket } = seaweedfs.address;
  const aws = s3Environment(seaweedfs.address);
  const emptyDatabase = () => createDatabase({ clusterUrl: postgres.url });
  return {
    aws,
    bucket,
    prose,
    emptyDatabase,

    async databaseWith(workload: Workload): Promise<TestDatabase> {
      const db = await emptyDatabase();
      await writeWorkload(db, workload, prose);
      return db;
    },

    /** Runs `work` on a fresh copy of the database, with nothing left for Postgres to flush, and a store of its own. */
    async onCopy<T>(source: TestDatabase, work: (db: TestDatabase, env: Record<string, string>) => Promise<T>) {
      const db = await emptyDatabase();
      await db.drop();
      await source.admin(`create database ${db.name} template ${source.name} owner ${new URL(db.ownerUrl).username}`);
      await db.admin(`grant create on database ${db.name} to ${new URL(db.url).username}; checkpoint`);
      return work(db, this.envFor(db)).finally(() => db.drop());
    },

    /** A proxy that adds so many milliseconds to each request to the store, and the variable that leads to it. */
    async delayedStore(delay: number) {
      const script = fileURLToPath(new URL("delay-proxy.mjs", import.meta.url));
      const args = [script, String(seaweedfs.address.port), String(delay)];
      const proxy = spawn(process.execPath, args, { stdio: ["ignore", "pipe", "inherit"] });
      const port = Number(await once(proxy.stdout, "data"));
      return { env: { AWS_ENDPOINT_URL: `http://127.0.0.1:${port}` }, stop: () => void proxy.kill() };
    },

    envFor: (db: TestDatabase) => ({
      ...aws,
      DATABASE_URL: db.url,
      COLDTHREAD_REMOVE: "whole",
      COLDTHREAD_STORE: `s3://${bucket}/${randomUUID()}`,
    }),
    stop: () => Promise.all([postgres.destroy(), seaweedfs.destroy()]),
  };
}

export async function countRows(db: TestDatabase): Promise<number> {
  const counts = TABLE_NAMES.map((table) => `(select count(*) from ${table})`);
  return Number((await db.query(`select ${counts.join(" + ")} as rows`))[0].rows);
}

export async function expectRows(db: TestDatabase, rows: number): Promise<void> {
  if ((await countRows(db)) !== rows) throw new Error(`The tables should have ${rows} rows`);
}

/** Runs `work` while a worker is up. `logged` resolves when the worker next logs that text. */
export async function withWorker<T>(
  env: Record<string, string>,
  work: (logged: (text: string) => Promise<void>) => Promise<T>,
): Promise<T> {
  const worker = spawn(process.execPath, [CLI, "worker"], { env, stdio: ["ignore", "ignore", "pipe"] });
  const exited = once(worker, "exit");
  try {
    await untilLogged(worker, "Worker ready");
    return await work((text) => untilLogged(worker, text));
  } finally {
    worker.kill();
    await exited;
  }
}

export function untilLogged(worker: ChildProcess, text: string): Promise<void> {
  return new Promise((resolve, reject) => {
    worker.stderr?.on("data", (chunk) => String(chunk).includes(text) && resolve());
    worker.on("exit", () => reject(new Error(`The worker ended before it logged "${text}"`)));
  });
}

export function printTable(rows: Record<string, string | number>[]): void {
  const columns = Object.keys(rows[0]);
  const line = (cells: unknown[]) => console.log(`| ${cells.join(" | ")} |`);
  line(columns);
  line(columns.map((_, index) => (index === 0 ? "---" : "--:")));
  for (const row of rows) line(Object.values(row));
  console.log();
}

export const times = (ratio: number) => `${ratio.toFixed(2)}×`;
