import { fileURLToPath } from "node:url";
import { describe, expect, it } from "vitest";
import { submitJob } from "../../src/core/jobs.js";
import { archive, runs, show } from "../../src/index.js";
import { judgeSweeps } from "../../src/monitoring/sweep-health.js";
import { sweepOrder } from "../../src/sweep/record.js";
import { archivedIds, daysAgo, missSchedules, setArchiveTimes } from "../support/catalog.js";
import { EVERYTHING, HOUR } from "../support/coldthread.js";
import { pathOf, RUINS } from "../support/objects.js";
import { createDatabase } from "../support/postgres.js";
import { folderTarget } from "../support/stores.js";
import {
  BACKENDS,
  deployment,
  gate,
  ids,
  onDownload,
  queuesOf,
  sibling,
  spawnWorker,
  startWorker,
  until,
} from "./support.js";

it("starts on an empty database with the compose file's settings, and sets itself up", async () => {
  const db = await createDatabase();
  const COLDTHREAD_CONFIG = fileURLToPath(new URL("../../config/support-bot.yaml", import.meta.url));
  const urls = { COLDTHREAD_DATABASE_URL: db.url, COLDTHREAD_QUEUE_URL: db.url, COLDTHREAD_STORE: folderTarget().url };
  const { code, stderr } = await (await spawnWorker({ ...urls, COLDTHREAD_CONFIG })).stop();
  expect(code).toBe(0);
  expect(stderr).toMatch(/"next":"[\d-]+T21:00:00.000Z","msg":"Sweeps are scheduled"/);
  expect(stderr).not.toMatch(/"level":"(warn|error)"/);
});

describe.each(BACKENDS)("on %s", (backend) => {
  const policy = { finished: "0s" };
  /** Half a day from now, so that no real slot comes during a test. */
  const nightly = () => `0 ${new Date(Date.now() + 12 * HOUR).getUTCHours()} * * *`;

  it("makes up missed nights with one sweep among all workers, which ends at stopAfter", async () => {
    const schedule = { cron: nightly(), stopAfter: "1h" };
    const limits = { concurrency: 1, batchThreads: 1 };
    const { context, db } = await deployment(backend, ids(3), { policy, schedule, limits });
    const held = gate();
    await onDownload(context, held.pass);
    const first = await startWorker(context, { tick: 50 });
    const queues = await queuesOf(context);
    expect(await queues.jobs()).toEqual([]);
    await missSchedules(db, 3);
    await until(() => held.waiting);

    // Its worker stops after one batch, and the hour runs out before another takes it up.
    const stopped = first.stop();
    await until(() => first.logged("Stopping").length);
    held.open();
    await stopped;
    expect(await queues.jobs("sweep")).toMatchObject([{ request: { pace: "gentle" } }]);
    await db.admin("update coldthread.jobs set started_at = started_at - interval '1 hour'");
    const workers = await Promise.all([0, 1].map(() => startWorker(sibling(context), { tick: 50 })));
    const finished = () => workers.flatMap(({ logged }) => logged("Sweep finished"));
    await until(async () => finished().length && (await queues.jobs()).length === 0);
    expect(finished()).toMatchObject([{ archived: 1, stopped: "time" }]);

    expect(await runs(context)).toMatchObject([{ status: "partial", totals: { archived: 1 } }]);
    expect(await judgeSweeps(context.db, context.settings)).toMatchObject({ state: "partial", severity: "warning" });

    // A worker that read the schedule just before the slot had its job submits one late.
    const [{ slot }] = await runs(context);
    const late = { ...sweepOrder(context.settings, {}), key: `sweep at ${schedule.cron} UTC`, slot };
    await submitJob(context, late, queues.queues);
    expect(await runs(context)).toHaveLength(1);
    expect(await archivedIds(db)).toEqual(["t00"]);

    await missSchedules(db, 3);
    await until(async () => finished().length === 2 && (await queues.jobs()).length === 0);
    expect(await archivedIds(db)).toEqual(ids(3));
    expect(workers.flatMap(({ logged }) => logged("Sweep started"))).toHaveLength(1);
    expect(await judgeSweeps(context.db, context.settings)).toMatchObject({ state: "late", run: { status: "done" } });
  });

  it("starts no scheduled sweep while the last is running", async () => {
    const { context } = await deployment(backend, ["a"], { policy, schedule: { cron: "* * * * * *" } });
    const held = gate();
    const workers = [context, sibling(context)];
    await onDownload(workers, held.pass);
    for (const worker of workers) await startWorker(worker);
    await until(() => held.waiting);
    const [{ slot }] = await runs(context, 9);
    await until(() => Date.now() > Number(slot) + 1500);
    const running = await runs(context, 9);
    held.open();
    expect(running).toHaveLength(1);
    await until(async () => (await runs(context, 9)).length > 1);
    expect(Number((await runs(context, 9))[0].slot)).toBeGreaterThan(Number(slot));
  });

  it("scrubs what has fallen due, longest unchecked first, and reports damage", async () => {
    const { context, db } = await deployment(backend, ids(4), { limits: { concurrency: 1 } });
    await archive(context, EVERYTHING);
    const keys = await Promise.all(ids(4).map(async (id) => (await show(context, id)).key));
    for (const [index, days] of [25, 40, 2, 29].entries()) {
      await setArchiveTimes(db, { checked: daysAgo(days) }, [ids(4)[index]]);
    }
    RUINS["a flipped byte"](pathOf(context, keys[3]));
    const read = new Set<string>();
    await onDownload(context, (key) => read.add(key));
    const worker = await startWorker(context, { tick: 50 });
    await missSchedules(db, 3);
    await until(() => worker.logged("Scrub finished").length);
    expect([...read]).toEqual([keys[1], keys[3], keys[0]]);
    expect(worker.logged("Scrub finished")[0]).toMatchObject({ checked: 3, damaged: 1 });
    expect(worker.logged("Run `coldthread verify`")[0]).toMatchObject({ level: "error" });
  });
});
