// One sweep through the queue, with a store at a distance, while its workers grow from one to two and then to four.
// Usage: npm run bench:workers -- [--seconds 8] [--delay 30]
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import pg from "pg";
import { onCleanup, withCleanup } from "../test/support/cleanup.js";
import type { TestDatabase } from "../test/support/postgres.js";
import { temporaryFolder } from "../test/support/stores.js";
import { CLI, measure } from "./measure.js";
import { ARCHIVE_ALL, printTable, startRig, times, untilLogged } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const WORKERS = [1, 2, 4];
/** Seconds for the sweep to find the new workers, and for their code to be compiled. */
const SETTLE = 4;
/** More than two cores can archive, so that the sweep outlasts the measurement. */
const THREADS_PER_SECOND = 450;
/** Small batches commit often enough for a few seconds to show a rate. */
const LIMITS = { batchThreads: 50 };

const { values } = parseArgs({
  options: { seconds: { type: "string", default: "8" }, delay: { type: "string", default: "30" } },
});
const seconds = Number(values.seconds);
const rig = await startRig();

function start(args: string[], env: Record<string, string>): ChildProcess {
  const child = spawn(process.execPath, [CLI, ...args], { env, stdio: ["ignore", "ignore", "pipe"] });
  const exited = once(child, "exit");
  onCleanup(() => (child.kill("SIGKILL") ? exited : undefined));
  return child;
}

function coreTimes() {
  const all = cpus().map((core) => core.times);
  const sum = (of: (each: (typeof all)[number]) => number) => all.reduce((total, each) => total + of(each), 0);
  return { idle: sum(({ idle }) => idle), total: sum((each) => Object.values<number>(each).reduce((a, b) => a + b)) };
}

/** Threads are committed a batch at a time, so the rate is the slope of the line that best fits their count. */
async function measureRate(archived: () => Promise<number>) {
  const [began, before] = [performance.now(), coreTimes()];
  const points: [at: number, count: number][] = [];
  for (let at = 0; at < seconds; await sleep(200)) {
    at = (performance.now() - began) / 1000;
    points.push([at, await archived()]);
  }
  const after = coreTimes();
  const middle = points.reduce((sum, [at]) => sum + at, 0) / points.length;
  const rise = points.reduce((sum, [at, count]) => sum + (at - middle) * count, 0);
  const run = points.reduce((sum, [at]) => sum + (at - middle) ** 2, 0);
  return { perSecond: rise / run, busy: 1 - (after.idle - before.idle) / (after.total - before.total) };
}

async function growWorkers(db: TestDatabase, given: Record<string, string>) {
  const config = join(temporaryFolder(), "coldthread.yaml");
  writeFileSync(config, JSON.stringify({ limits: LIMITS }));
  await measure(CLI, ["init"], given);
  const proxy = await rig.delayedStore(Number(values.delay));
  onCleanup(proxy.stop);
  const env = { ...given, ...proxy.env, COLDTHREAD_CONFIG: config };
  const client = new pg.Client(db.adminUrl);
  await client.connect();
  onCleanup(() => client.end());
  const archived = async () => Number((await client.query("select count(*) from coldthread.threads")).rows[0].count);

  const rates = [];
  let sweep: ChildProcess | undefined;
  const requireRunning = (): void => {
    if (sweep?.exitCode !== null) throw new Error("The sweep ended too soon. Raise THREADS_PER_SECOND.");
  };
  for (const workers of WORKERS) {
    const added = Array.from({ length: workers - (rates.at(-1)?.workers ?? 0) }, () => start(["worker"], env));
    await Promise.all(added.map((worker) => untilLogged(worker, "Worker ready")));
    sweep ??= start([...ARCHIVE_ALL, "--queue"], env);
    while ((await archived()) === 0) await sleep(100).then(requireRunning);
    await sleep(1000 * SETTLE);
    rates.push({ workers, ...(await measureRate(archived)) });
    requireRunning();
  }
  return rates.map(({ workers, perSecond, busy }) => ({
    workers,
    "threads a second": perSecond.toFixed(0),
    "of one worker": times(perSecond / rates[0].perSecond),
    "cores busy": `${(100 * busy).toFixed(0)}%`,
  }));
}

await withCleanup(async () => {
  const threads = 100 * Math.ceil((THREADS_PER_SECOND * WORKERS.length * (SETTLE + seconds)) / 100);
  const db = await rig.databaseWith({ ...WORKLOADS.chat, threads });
  await db.admin("checkpoint");
  const rows = await withCleanup(() => growWorkers(db, rig.envFor(db)));
  console.log(`Node ${process.versions.node}, ${cpus().length} cores, chat threads, ${values.delay} ms of delay\n`);
  printTable(rows);
}).finally(() => rig.stop());
