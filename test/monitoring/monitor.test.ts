import { renameSync, rmSync } from "node:fs";
import pg from "pg";
import { expect, test } from "vitest";
import { archive, pause, restore, show, verify } from "../../src/index.js";
import { CachedSource } from "../../src/monitoring/monitor.js";
import { LiveReadSampler } from "../../src/monitoring/process-metrics.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold } from "../support/compliance.js";
import { beforeReadBack } from "../support/interference.js";
import { startRedis } from "../support/launch/redis.js";
import { pathOf } from "../support/objects.js";
import type { TestDatabase } from "../support/postgres.js";
import { hasServer } from "../support/servers.js";
import { BACKENDS, deployment, queuesOf, recording, sibling } from "../workers/support.js";
import { metricsOf, monitoring, samples } from "./support.js";

const DAY = 86_400;

async function lockTables(db: TestDatabase, tables: string) {
  const client = new pg.Client(db.adminUrl);
  await client.connect();
  onCleanup(() => client.end());
  await client.query(`begin; lock ${tables}`);
  return () => client.query("rollback");
}

test("a process that did none of the work reports the deployment's facts, and no thread id", async () => {
  const { context } = await deployment("postgres", ["ann@example.com", "bob@example.com", "cy@example.com"]);
  const report = await archive(context, EVERYTHING);
  await restore(context, { threadIds: ["cy@example.com"] });
  rmSync(pathOf(context, (await show(context, "bob@example.com")).key));
  await verify(context);
  await hold(context, "ann@example.com");
  await eraseNow(context, "ann@example.com");
  await pause(context, "looking into it");

  const text = await metricsOf(sibling(context));
  const facts = samples(text);
  expect(facts).toMatchObject({
    ...{ archives: 3, damaged_archives: 1, holds: 1, pending_erasures: 1, paused: 1, rebuilding: 0 },
    ...{ last_sweep_failed: 0, last_sweep_cut_short: 0, backlog_threads: 0, sweeps_running: 0 },
    'cold_threads{status="archived"}': 2,
    'archive_bytes{kind="source"}': report.sourceBytes,
    'archive_bytes{kind="stored"}': report.storedBytes,
    'last_sweep_threads{result="archived"}': 3,
    'restores_total{result="restored"}': 0,
  });
  expect(facts['table_bytes{table="checkpoints"}']).toBeGreaterThan(0);
  expect(facts.oldest_pending_erasure_timestamp_seconds).toBeGreaterThan(facts.last_sweep_timestamp_seconds ?? NaN);
  expect(text).not.toContain("example.com");
});

test("only a full sweep with no failure counts as the last successful one", async () => {
  const { db, context, agent } = await deployment("postgres", ["a", "b", "c"]);
  const scrape = async (of = context) => samples(await metricsOf(of));
  await archiveOnly(context, "a");
  await archive(context, { ...EVERYTHING, mode: "copy", limit: 1 });
  const never = await scrape();
  expect(never.last_successful_sweep_timestamp_seconds).toBe(0);
  expect(never).not.toHaveProperty("backlog_threads");
  expect(never.sweep_due_timestamp_seconds).toBeCloseTo(Date.now() / 1000 + DAY, -3);

  await archive(context, { ...EVERYTHING, limit: 1 });
  await db.admin("update coldthread.jobs set started_at = '2026-03-03T02:30:01Z', finished_at = '2026-03-03T03:00Z'");
  const success = Date.parse("2026-03-03T03:00Z") / 1000;
  expect(await scrape()).toMatchObject({ last_successful_sweep_timestamp_seconds: success, last_sweep_cut_short: 1 });

  await agent.say("d", "hello");
  await beforeReadBack(context, async (key) => rmSync(pathOf(context, key)));
  const { failed } = await archive(context, EVERYTHING);
  expect(failed).toBeGreaterThan(0);
  const schedule = { cron: "30 2 * * 0", timezone: "UTC" };
  expect(await scrape(testContext(db, { store: context.settings.store, schedule }))).toMatchObject({
    last_successful_sweep_timestamp_seconds: success,
    sweep_due_timestamp_seconds: Date.parse("2026-03-08T02:30Z") / 1000,
    last_sweep_failed: 1,
    backlog_threads: failed,
  });
});

test("restores are counted by result, and timed if they restored", async () => {
  const { context } = await deployment("postgres", ["a", "b"]);
  await archive(context, EVERYTHING);
  rmSync(pathOf(context, (await show(context, "b")).key));
  const { monitor, scrape } = monitoring(context);
  await restore(monitor.context, { threadIds: ["a", "b", "unknown"] });
  monitor.context.log.error({}, "Trouble");
  const counts = await scrape();
  expect(counts).toMatchObject({
    'restores_total{result="restored"}': 1,
    'restores_total{result="damaged"}': 1,
    'restores_total{result="skipped"}': 1,
    'restores_total{result="failed"}': 0,
    'log_lines_total{level="error"}': 1,
    restore_duration_seconds_count: 1,
  });
  expect(counts.restore_duration_seconds_sum).toBeGreaterThan(0);
});

test.each(BACKENDS)("jobs that wait in %s are counted", async (backend) => {
  const { context } = await deployment(backend, []);
  const { queues } = await queuesOf(context);
  await queues.deliver("restore", "now", 0);
  await queues.deliver("restore", "later", 600_000);
  expect(samples(await metricsOf(context))).toMatchObject({
    'queue_jobs{queue="restores",state="waiting"}': 1,
    'queue_jobs{queue="restores",state="delayed"}': 1,
    'queue_jobs{queue="sweeps",state="waiting"}': 0,
  });
});

test("locked checkpoint tables show as slow reads, and leave the catalog's facts and readiness alone", async () => {
  const { db, context } = await deployment("postgres", ["a"]);
  await queuesOf(context);
  await lockTables(db, "checkpoints, checkpoint_blobs, checkpoint_writes");
  const { monitor, scrape } = monitoring(context);
  expect(await scrape()).toMatchObject({ 'up{part="database"}': 1, archives: 0, paused: 0 });
  expect(await monitor.readiness()).toMatchObject({ ready: true });
  await expect.poll(scrape, { timeout: 30_000 }).toMatchObject({
    'live_read_duration_seconds_bucket{le="0.08"}': 0,
    live_read_duration_seconds_sum: expect.toSatisfy((sum) => sum >= 2),
  });
});

test.each(["text", "uuid"])("live reads go round the threads, with %s ids", async (type) => {
  const ids = ["00000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-000000000002"];
  const { db, context } = await deployment("postgres", ids);
  for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]) {
    await db.query(`alter table ${table} alter thread_id type ${type} using thread_id::${type}`);
  }
  const seconds: number[] = [];
  const reads = new LiveReadSampler(context, (sample) => seconds.push(sample));
  const places = [];
  for (let count = 0; count < 5; count++) {
    await reads.sample();
    places.push(Reflect.get(reads, "nextThreadIds").get("public"));
  }
  expect(places.slice(1)).toEqual([...ids, places[0], ids[0]]);
  expect(seconds.filter((sample) => sample > 0)).toHaveLength(5);
});

test("a store or database that goes away is reported, logged once, and seen to come back", async () => {
  const { db, context } = await deployment("postgres", []);
  await queuesOf(context);
  const { context: recorded, logged } = recording(context);
  const { monitor, scrape } = monitoring(recorded);
  const marker = pathOf(context, "coldthread.json");
  renameSync(marker, `${marker}.away`);
  expect(await monitor.readiness()).toEqual({ ready: false, parts: { database: true, store: false, queue: true } });
  expect(await scrape()).toMatchObject({ 'up{part="store"}': 0, paused: 0 });
  expect(logged("Cannot read the store")).toHaveLength(1);
  renameSync(`${marker}.away`, marker);
  expect(await monitor.readiness()).toMatchObject({ ready: true });
  expect(logged("Can read the store again")).toHaveLength(1);

  await db.drop();
  const blind = await scrape();
  expect(blind).toMatchObject({ 'up{part="database"}': 0, 'up{part="queue"}': 0, 'up{part="store"}': 1 });
  expect(blind).not.toHaveProperty("damaged_archives");
});

test.skipIf(!hasServer("redis"))("so is a Redis", async () => {
  const redis = await startRedis();
  onCleanup(() => redis.destroy());
  const { context } = await deployment("postgres", [], { queueUrl: redis.url });
  await archive(context);
  const { monitor } = monitoring(context, { timeout: 500 });
  const parts = async () => (await monitor.readiness()).parts;
  await expect.poll(parts, { timeout: 30_000 }).toMatchObject({ queue: true });
  await redis.stop();
  await expect.poll(parts, { timeout: 30_000 }).toEqual({ database: true, store: true, queue: false });
  await redis.start();
  await expect.poll(parts, { timeout: 30_000 }).toMatchObject({ queue: true });
});

test("callers share a reading that hangs, a good one is kept, and a failed one is not", async () => {
  const readings: { resolve(value: string): void; reject(error: Error): void }[] = [];
  const read = () => new Promise<string>((resolve, reject) => readings.push({ resolve, reject }));
  const source = new CachedSource("the part", read, { timeout: 5, keepFor: () => 600_000 });
  for (let count = 0; count < 3; count++) await expect(source.get()).rejects.toThrow("No answer from the part");
  expect(readings).toHaveLength(1);
  const failing = source.get();
  readings[0]?.reject(new Error("down"));
  await expect(failing).rejects.toThrow("down");
  const second = source.get();
  readings[1]?.resolve("up");
  expect([await second, await source.get(), readings.length]).toEqual(["up", "up", 2]);
});
