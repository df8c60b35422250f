import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { archive, archiveOnQueue, RefusedError, restoreOnQueue, runs, UnavailableError } from "../../src/index.js";
import { afterNextRead } from "../langgraph/support.js";
import { archivedIds, CATALOG_SQL } from "../support/catalog.js";
import { EVERYTHING } from "../support/coldthread.js";
import { hold } from "../support/compliance.js";
import { ANY_KEY, aroundStore, connect } from "../support/interference.js";
import { loadThreadFromFile } from "../support/internals.js";
import { withRedis } from "../support/launch/redis.js";
import { pathOf } from "../support/objects.js";
import { temporaryFolder } from "../support/stores.js";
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

describe.each(BACKENDS)("on %s", (backend) => {
  it("shares a sweep between workers, under one limit on batches", async () => {
    const limits = { concurrency: 2, batchThreads: 1 };
    const { context } = await deployment(backend, ids(6), { limits });
    const { queues, delivered } = await queuesOf(context);
    const [first, second] = [gate(), gate()];
    await onDownload(context, first.pass);
    await startWorker(context);
    // Two batches of another sweep fill the first worker, so that it can lead the next sweep but run none of it.
    const filler = archiveOnQueue(context, { ...EVERYTHING, threadIds: ["t00", "t01"] });
    await until(() => first.waiting === 2);
    // That worker keeps its two places, and the next sweep allows four in all.
    context.settings.limits.concurrency = 4;
    const report = archiveOnQueue(context, { ...EVERYTHING, threadIds: ids(6).slice(2) });
    await until(async () => (await delivered("batches")).length === 6);
    const helpers = [sibling(context), sibling(context)];
    await onDownload(helpers, second.pass);
    for (const helper of helpers) await startWorker(helper);
    await until(() => second.waiting >= 2);
    const counts = await queues.use("batches", (queue) => queue.getJobCounts("active", "waiting"));
    expect(counts).toMatchObject({ active: 4, waiting: 2 });
    for (const job of [...(await delivered("batches")), ...(await delivered("sweeps"))]) expect(job.data).toEqual({});
    second.open();
    expect(await report).toMatchObject({ archived: 4, failed: 0 });
    expect([first.waiting, second.waiting]).toEqual([2, 4]);
    first.open();
    await filler;
  });

  it.each([
    ["four batches at once for each worker", {}, 8],
    ["no more batches at once than a limit that was set", { concurrency: 4 }, 4],
  ])("runs %s", async (_, limit, most) => {
    const { context } = await deployment(backend, ids(9), { limits: { ...limit, batchThreads: 1 } });
    const { queues } = await queuesOf(context);
    const workers = [context, sibling(context)];
    const held = gate();
    await onDownload(workers, held.pass);
    for (const worker of workers) await startWorker(worker);
    await until(async () => (await queues.use("batches", (queue) => queue.getWorkersCount())) === 2);
    const report = archiveOnQueue(context, EVERYTHING);
    await until(() => held.waiting >= most);
    expect(await queues.use("batches", (queue) => queue.getGlobalConcurrency())).toBe(most);
    held.open();
    expect(await report).toMatchObject({ archived: 9, failed: 0 });
  });

  it("restores while a sweep fills every place for batches", async () => {
    const { context } = await deployment(backend, ids(4), { limits: { concurrency: 1, batchThreads: 1 } });
    await archive(context, { ...EVERYTHING, threadIds: ["t00"] });
    const held = gate();
    await onDownload(context, () => held.waiting === 0 && held.pass());
    await startWorker(context);
    const report = archiveOnQueue(context, EVERYTHING);
    await until(() => held.waiting);
    expect(await restoreOnQueue(context, { threadIds: ["t00"] })).toMatchObject({ restored: 1 });
    held.open();
    expect(await report).toMatchObject({ archived: 3 });
  });

  it("retries only the threads that can recover, waiting longer each time, and gives up in the end", async () => {
    const { context } = await deployment(backend, ["fine", "flaky", "down", "refused"]);
    const tries: Record<string, number[]> = { fine: [], flaky: [], down: [], refused: [] };
    await onDownload(context, async (key) => {
      const { threadId: id } = await loadThreadFromFile(pathOf(context, key));
      const count = tries[id].push(Date.now());
      if (id === "refused") throw new RefusedError("No");
      if (id === "down" || (id === "flaky" && count === 1)) throw new UnavailableError("Down");
    });
    await startWorker(context, { retry: 25 });
    expect(await archiveOnQueue(context, EVERYTHING)).toMatchObject({ archived: 2, failed: 2 });
    expect(Object.values(tries).map(({ length }) => length)).toEqual([1, 2, 4, 1]);
    for (const [index, least] of [25, 100, 400].entries()) {
      expect(tries.down[index + 1] - tries.down[index]).toBeGreaterThanOrEqual(least);
    }
  });

  it("outlasts an outage of the store that is longer than a batch's tries", async () => {
    const { context } = await deployment(backend, ids(2));
    const workerContext = sibling(context);
    const worker = await startWorker(workerContext, { retry: 2 });

    let began = false;
    await aroundStore(workerContext, "download", ANY_KEY, async (run, key) => {
      began ||= key.endsWith(".tar.zst");
      if (began && worker.logged("The sweep will be tried again").length === 0) throw new UnavailableError("Down");
      return run();
    });
    expect(await archiveOnQueue(context, EVERYTHING)).toMatchObject({ archived: 2, failed: 0, error: null });
    expect(worker.logged("The sweep will be tried again")).toHaveLength(1);
  });

  it.each(["SIGTERM", "SIGKILL"] as const)("hands a sweep on after %s, with its totals whole", async (signal) => {
    const { context, db, env } = await deployment(backend, ids(3), { limits: { concurrency: 1, batchThreads: 1 } });
    const config = join(temporaryFolder(), "coldthread.yaml");
    writeFileSync(config, "limits: { concurrency: 1, batchThreads: 1, lockTimeout: 1min }");
    const lock = { COLDTHREAD_WORKER_LOCK: signal === "SIGKILL" ? "1s" : undefined };
    const worker = await spawnWorker({ ...env, ...lock }, ["--config", config]);
    const blocker = await connect(db.adminUrl);
    await blocker.query(`begin; ${CATALOG_SQL.blockCommits}`);
    const report = archiveOnQueue(context, EVERYTHING);

    await until(async () => (await blocker.query(CATALOG_SQL.blockedCommits)).rowCount);
    worker.signal(signal);
    await (signal === "SIGTERM" ? worker.waitForOutput("Stopping after the jobs in hand") : worker.exited);
    await blocker.query("commit");
    expect((await worker.exited).code).toBe(signal === "SIGTERM" ? 0 : null);
    expect(await archivedIds(db)).toEqual(signal === "SIGTERM" ? ["t00"] : []);
    await startWorker(context, signal === "SIGKILL" ? { lock: 1000 } : {});
    expect(await report).toMatchObject({ archived: 3, skipped: 0, failed: 0, stopped: null });
    expect(await runs(context)).toMatchObject([{ status: "done", totals: { archived: 3 } }]);
  });

  it("heals, soon after a sweep, a run that was in flight during it", async () => {
    const { context, agent, saver } = await deployment(backend, ["a"]);
    const worker = await startWorker(context);
    const queues = await queuesOf(context);
    afterNextRead(saver, () => archiveOnQueue(context, EVERYTHING));
    await agent.say("a", "second");
    expect((await agent.state("a")).notes).toBeUndefined();
    const [soon, late] = (await queues.delivered("chores")).sort((a, b) => a.delay - b.delay);
    expect(soon.delay).toBeLessThanOrEqual(90_000);
    expect(late.delay).toBeGreaterThan(14 * 60_000);
    await soon.promote();
    await until(() => worker.logged("Heal finished").length);
    expect((await agent.state("a")).notes).toEqual({ first: "hello from a" });
  });
});

it.skipIf(!BACKENDS.includes("redis"))("loses no job with Redis, nor runs one twice", async () => {
  const { context } = await deployment("redis", ids(3), { limits: { concurrency: 1, batchThreads: 1 } });
  const { delivered } = await queuesOf(context);
  const flush = () => withRedis(context.settings.queueUrl, (redis) => redis.flushdb());
  const report = archiveOnQueue(context, { ...EVERYTHING, limit: 2 });
  await until(async () => (await delivered("sweeps")).length === 1);
  await flush();
  const held = gate();
  await onDownload(context, held.pass);
  const worker = await startWorker(context, { tick: 50 });
  await until(() => held.waiting);
  await flush();
  held.open();
  expect(await report).toMatchObject({ archived: 2, skipped: 0, stopped: "limit" });
  // Its lock has gone, which is no fault of Redis.
  await until(() => worker.logged("A job is no longer this worker's").length);
  expect(worker.logged("Cannot use Redis")).toEqual([]);
});

it("counts each thread once, from whichever of its places a sweep is carried on", async () => {
  const { context } = await deployment("postgres", ids(8), { limits: { concurrency: 2, batchThreads: 2 } });
  for (const id of ["t01", "t04", "t07"]) await hold(context, id);
  // Batches only report here, so that every attempt finds the same threads.
  const runBatch = async ({ threadIds }) => threadIds.map((id) => ({ result: "skipped", threadId: id, reason: "" }));
  const places = [];
  const onPlace = async (place) => void places.push(place);
  const whole = { kept: 3, skipped: 5 };
  expect(await archive(context, EVERYTHING, { runBatch, onPlace })).toMatchObject(whole);
  expect(places).toHaveLength(3);
  for (const resume of places) expect(await archive(context, EVERYTHING, { runBatch, resume })).toMatchObject(whole);
});
