import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import { describe, expect, test, vi } from "vitest";
import { archive, doctor, init } from "../../src/index.js";
import { GentleSpeed, type ReadSample } from "../../src/sweep/pace.js";
import { afterNextRead } from "../langgraph/support.js";
import { STATEMENT } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { withClient } from "../support/cluster.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { on, ownServer, startCopy } from "../support/copies.js";
import { beforeReadBack, beforeStatement, connect, untilBlocked } from "../support/interference.js";
import { eachBatch, readReplicas } from "../support/internals.js";
import { mustFire } from "../support/must-fire.js";
import { pad } from "../support/padding.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { folderTarget, temporaryFolder } from "../support/stores.js";

vi.mock("node:timers/promises", { spy: true });

const ONE_BY_ONE = { concurrency: 1, batchThreads: 1, maxLiveRead: "1min" };

const until = (holds) => vi.waitUntil(holds, { timeout: 40_000, interval: 10 });

const liveThreads = async (db) =>
  (await db.admin("select distinct thread_id from checkpoints order by 1")).map((row) => row.thread_id);

function warningsOf(context) {
  const warnings: string[] = [];
  context.log = { ...context.log, warn: (_fields, message) => warnings.push(message) };
  return warnings;
}

/** Stops the clock, and lets each sleep move it on at once. Returns the time that has been slept. */
function virtualTime() {
  let now = 0;
  const hook = mustFire("a sleep");
  const clock = vi.spyOn(performance, "now").mockImplementation(() => now);
  vi.mocked(sleep).mockImplementation(async (milliseconds = 0) => {
    hook.fire();
    now += milliseconds;
  });
  onCleanup(() => {
    clock.mockRestore();
    vi.mocked(sleep).mockReset();
  });
  return () => now;
}

describe("limits", () => {
  test("no more batches run at once than limits.concurrency", async () => {
    const { db } = await databaseWith("a", "b", "c", "d", "e");
    const context = testContext(db, { limits: { ...ONE_BY_ONE, concurrency: 2 } });
    let [running, most] = [0, 0];
    const counting = eachBatch(context, async (run) => {
      most = Math.max(most, ++running);
      await until(() => most >= 2);
      return run().finally(() => running--);
    });
    expect(await archive(context, EVERYTHING, counting)).toMatchObject({ archived: 5 });
    expect(most).toBe(2);
  });

  test("bytesPerSecond holds for several processes together, for batches and for a streamed thread", async () => {
    const ids = ["a", "b", "c", "d", "e", "f"];
    const { db } = await databaseWith(...ids, "large");
    for (const id of ids) await pad(db, id, 1, 4000);
    await pad(db, "large", 20, 4000);
    const rate = 20_000;
    const settings = { store: folderTarget().url, limits: { bytesPerSecond: "20kB", maxLiveRead: "1min" } };
    const contexts = [0, 1, 2].map(() => testContext(db, settings));
    await init(contexts[0]);
    // Nobody waits, so each wait reaches to where all the reads before it would have ended.
    let lastTurn = 0;
    vi.mocked(sleep).mockImplementation(async (wait = 0) => {
      lastTurn = Math.max(lastTurn, performance.now() + wait);
    });
    onCleanup(() => vi.mocked(sleep).mockReset());
    const start = performance.now();
    const sizes: number[] = [];
    const reports = await Promise.all(
      [ids.slice(0, 3), ids.slice(3), ["large"]].map((threadIds, at) => {
        const noting = eachBatch(contexts[at], (run, job) => {
          if (job.threadIds.length > 1) sizes.push(job.bytes);
          return run();
        });
        return archive(contexts[at], { ...EVERYTHING, threadIds }, noting);
      }),
    );
    const took = performance.now() - start;
    expect(reports.map(({ archived }) => archived)).toEqual([3, 3, 1]);
    const seconds = reports.reduce((sum, { sourceBytes }) => sum + sourceBytes, 0) / rate;
    expect(lastTurn - start).toBeGreaterThan(1000 * (seconds - 1));
    expect(lastTurn - start).toBeLessThan(1000 * seconds + took);
    expect(sizes.length).toBeGreaterThan(0);
    expect(Math.max(...sizes)).toBeLessThanOrEqual(rate);
  });

  test("a long sweep heals a run that was in flight during one of its own batches", async () => {
    const { db, agent, saver } = await databaseWith("a", "b", "c");
    const context = testContext(db, { limits: ONE_BY_ONE });
    virtualTime();
    const slow = eachBatch(context, async (run, { threadIds }) => {
      await sleep(61_000);
      if (threadIds[0] !== "a") return run();

      let outcomes: unknown;
      afterNextRead(saver, async () => {
        outcomes = await run();
      });
      await agent.say("a", "second");
      return outcomes;
    });
    expect(await archive(context, EVERYTHING, slow)).toMatchObject({ archived: 3, healed: 1, damaged: 0 });
    expect((await agent.state("a")).notes).toEqual({ first: "hello from a" });
  });

  test.each([
    ["lockTimeout", /lock timeout.*limits.lockTimeout/],
    ["statementTimeout", /statement timeout.*limits.statementTimeout/],
  ])("a commit gives up at %s, and deletes nothing", async (limit, message) => {
    const { db } = await databaseWith("a");
    const before = await dumpRows(db);
    const context = testContext(db, { limits: { lockTimeout: "1h", statementTimeout: "1h" } });
    const migration = await connect(db.ownerUrl);
    await beforeReadBack(context, () => {
      // Only now, so that a slow machine cannot trip it earlier.
      Reflect.get(context.db, "limits")[limit] = 300;
      return migration.query("begin; lock table checkpoint_writes in share mode");
    });
    const report = await archive(context, EVERYTHING);
    expect(report).toMatchObject({
      archived: 0,
      failures: [{ retryable: true, message: expect.stringMatching(message) }],
    });
    expect(await dumpRows(db)).toEqual(before);
  });
});

describe("a gentle pace", () => {
  const gentleSpeed = (concurrency = 4) => new GentleSpeed(250, () => concurrency);
  const read = (onServer: number, waited = onServer + 1, elapsed = waited) => ({ onServer, waited, elapsed });

  /** Gives it a sample every 100 ms, and returns the average number of batches that it then allows. */
  function speedAfter(gentle: GentleSpeed, seconds: number, sample: (count: number) => ReadSample): number {
    for (let [now, count] = [0, 0]; now < 1000 * seconds; now += 100 + sample(count++).elapsed)
      gentle.note(sample(count));
    return (gentle.concurrency * 100) / (100 + gentle.restAfter(100));
  }

  test.each([
    ["near", () => read(1)],
    ["far away", () => read(1, 90)],
    ["near, while this process is busy with its own batch", (count) => read(1, 1, count % 2 ? 2 : 300)],
  ])("reaches half of limits.concurrency while reads are fast, and the server is %s", (_, sample) => {
    const gentle = gentleSpeed();
    expect(speedAfter(gentle, 6, sample)).toBe(1);
    expect(speedAfter(gentle, 600, sample)).toBe(2);
  });

  test("a slow read now and then costs the second batch, and no more", () => {
    const gentle = gentleSpeed();
    speedAfter(gentle, 60, () => read(1));
    expect(speedAfter(gentle, 60, (count) => read(count % 10 ? 1 : 40))).toBe(1);
  });

  test("a second batch that holds up one read in ten runs for a small part of the time", () => {
    const gentle = gentleSpeed();
    let withTwo = 0;
    for (let count = 0; count < 10_000; count++) {
      if (gentle.concurrency > 1) withTwo++;
      gentle.note(read(gentle.concurrency > 1 && count % 10 === 0 ? 40 : 1));
    }
    expect(withTwo).toBeGreaterThan(0);
    expect(withTwo).toBeLessThan(1500);
  });

  test.each([
    ["full", [["a", "b"]]],
    ["gentle", [["a"], ["b"]]],
  ] as const)("at %s pace, threads of 5 MB are batched as %j", async (pace, expected) => {
    const { db } = await databaseWith("a", "b");
    await db.query(
      "insert into checkpoint_blobs select id, '', 'file', '1', 'bytes', repeat('x', 5000000)::bytea from unnest('{a,b}'::text[]) id",
    );
    const context = testContext(db, { limits: { maxLiveRead: "1h" } });
    const jobs: object[] = [];
    const noting = eachBatch(context, (run, job) => {
      jobs.push(job);
      return run();
    });
    expect(await archive(context, { ...EVERYTHING, pace }, noting)).toMatchObject({ archived: 2 });
    expect(jobs).toMatchObject(expected.map((threadIds) => ({ threadIds, pace })));
  });

  test.each([
    ["are slow on the server", read(30)],
    ["wait for a processor", read(1, 30)],
    ["take half a second", read(500)],
  ])("is all but silent within seconds when reads %s, and comes back", (_, slow) => {
    const gentle = gentleSpeed(64);
    expect(speedAfter(gentle, 600, () => read(1))).toBe(32);
    expect(speedAfter(gentle, 1, () => slow)).toBeLessThanOrEqual(0.5);
    expect(speedAfter(gentle, 4, () => slow)).toBeCloseTo(0.01);
    expect(speedAfter(gentle, 8, () => read(1))).toBe(1);
  });

  test("a sweep rests longer once real live reads are held up", async () => {
    const { db } = await databaseWith("a", "b");
    // No read is slow but one that fails, and a lock makes it fail at once.
    const context = testContext(db, { limits: { ...ONE_BY_ONE, maxLiveRead: "1h" } });
    const warnings = warningsOf(context);
    const rests = vi.spyOn(GentleSpeed.prototype, "restAfter");
    const notes = vi.spyOn(GentleSpeed.prototype, "note");
    onCleanup(() => [rests, notes].map((spy) => spy.mockRestore()));
    const other = await connect(db.ownerUrl);
    const limits = Reflect.get(context.db, "limits");
    const locking = eachBatch(context, async (run) => {
      const outcomes = await run();
      limits.lockTimeout = 1;
      await other.query("begin; lock table checkpoints");
      await until(() => (notes.mock.contexts[0] as GentleSpeed).restAfter(1) > 90);
      limits.lockTimeout = 60_000;
      await other.query("commit");
      return outcomes;
    });
    const stop = new AbortController();
    const sweeping = archive(context, { ...EVERYTHING, pace: "gentle" }, { ...locking, signal: stop.signal });
    // The rest that follows the first batch would last for most of a minute. A stop cuts it short.
    await until(() => rests.mock.results.filter(({ value }) => value > 5000).length > 1);
    stop.abort();
    expect(await sweeping).toMatchObject({ archived: 1, stopped: "signal" });
    expect(warnings).toEqual(["A live read failed, so the sweep slows down"]);
  });
});

describe("backing off", () => {
  test.each([
    [/a live read took \d+ ms/, { maxLiveRead: "50ms", lockTimeout: "1min" }],
    [/a live read timed out/, { maxLiveRead: "1min", lockTimeout: "50ms" }],
  ])("no batch starts while %s", async (warning, limits) => {
    const { db } = await databaseWith("a");
    const context = testContext(db, { limits });
    const warnings = warningsOf(context);
    const other = await connect(db.ownerUrl);
    beforeStatement(STATEMENT.probeLiveRead, async () => {
      await other.query("begin; lock table checkpoints");
      const held = limits.lockTimeout === "1min" ? untilBlocked(db).then(() => sleep(60)) : until(() => warnings[0]);
      void held.finally(() => other.query("commit"));
    });
    const calm = eachBatch(context, (run) => {
      expect(warnings[0]).toMatch(warning);
      return run();
    });
    const report = await archive(context, EVERYTHING, calm);
    expect(report).toMatchObject({ archived: 1, failed: 0 });
    expect(report.backedOffSeconds).toBeGreaterThan(0);
  });

  async function withStandby(...settings: string[]) {
    const primary = await ownServer();
    const db = await createDatabase({ clusterUrl: primary.url });
    const agent = supportAgent(await openSaver(db));
    for (const id of ["a", "b", "c", "d", "e"]) await agent.say(id, "hello");
    await db.admin("grant pg_read_all_stats to archiver");
    const standby = await startCopy(primary.url, { standby: true, settings });
    const onStandby = (url: string) => on(standby, url);
    await until(async () => (await db.admin("select from pg_stat_replication where replay_lsn is not null"))[0]);
    const context = testContext(db, { limits: { ...ONE_BY_ONE, maxReplicaLag: "2s" } });
    return { primary, db, onStandby, context, warnings: warningsOf(context) };
  }

  test("a real standby that is delayed by an hour does not hold the sweep", async () => {
    const { db, context, warnings } = await withStandby("recovery_min_apply_delay=1h");
    // Each statement commits, as an application's would.
    const lagging = "create temp table t (); select from pg_stat_replication where replay_lag > '3s'";
    await until(async () => (await db.admin(lagging))[0]);
    const unhurried = eachBatch(context, (run) => sleep(700).then(run));
    expect(await archive(context, EVERYTHING, unhurried)).toMatchObject({ archived: 5 });
    expect(warnings).toContainEqual(expect.stringMatching(/"walreceiver" is \d+ ms behind of its own accord/));
  });

  test("of a replica called walproposer, as on Neon, only receiving counts", async () => {
    const { context } = await withStandby("cluster_name=walproposer");
    expect(await readReplicas(context.db)).toMatchObject([{ id: expect.stringMatching(/receive/) }]);
  });

  test("a real standby that falls behind during a sweep holds it, and a primary that stops ends it", async () => {
    const { primary, db, onStandby, context, warnings } = await withStandby();
    const replay = (verb) =>
      withClient(onStandby(primary.url), (client) => client.query(`select pg_wal_replay_${verb}()`));

    const { checks } = await doctor({ ...context.settings, databaseUrl: onStandby(db.url) });
    expect(checks).toContainEqual(expect.objectContaining({ status: "failure", message: "This server is a standby" }));

    await init(context);
    const caughtUp = "select from pg_stat_replication where replay_lsn = pg_current_wal_flush_lsn()";
    await until(async () => (await db.admin(caughtUp))[0]);
    let batches = 0;
    const fallingBehind = eachBatch(context, async (run) => {
      if (batches++ === 0) await replay("pause");
      return run().finally(() => sleep(1100));
    });
    const sweeping = archive(context, EVERYTHING, fallingBehind);
    await until(() => warnings.filter((text) => /the replica "walreceiver" is \d+ ms behind/.test(text)).length >= 3);
    expect(await liveThreads(db)).not.toEqual([]);
    await replay("resume");
    expect(await sweeping).toMatchObject({ archived: 5 });

    await supportAgent(await openSaver(db)).say("f", "hello");
    context.settings.limits.maxReplicaLag = 60_000;
    await beforeReadBack(context, () => primary.kill());
    const report = await archive(context, EVERYTHING);
    expect(report).toMatchObject({ archived: 0, failed: 1, stopped: "error", error: { code: "unavailable" } });
  });
});

describe("stopping early", () => {
  test("with --limit and --keep-rows, each run carries on, over several schemas and round again", async () => {
    const { db, agent } = await databaseWith("a", "b");
    await agent.say("c", "hello");
    const other = supportAgent(await openSaver(db, "other"));
    for (const id of ["a", "b"]) await other.say(id, "hello");
    const context = testContext(db, { schemas: ["public", "other"] });
    const taken: string[][] = [];
    const noting = eachBatch(
      context,
      (run, job) => taken.at(-1)?.push(...job.threadIds.map((id) => `${job.schema}.${id}`)) && run(),
    );
    for (let run = 0; run < 4; run++) {
      taken.push([]);
      expect(await archive(context, { ...EVERYTHING, mode: "copy", limit: 2 }, noting)).toMatchObject({
        archived: 2,
        stopped: "limit",
      });
    }
    expect(taken.map((run) => run.join(" "))).toEqual([
      "public.a public.b",
      "public.c other.a",
      "other.b public.a",
      "public.b public.c",
    ]);
  });

  test("threads that always fail do not use up every run's limit", async () => {
    const { db } = await databaseWith("a", "b", "c", "d");
    await db.query(`create table feedback as select thread_id, checkpoint_ns, checkpoint_id from checkpoints where thread_id < 'c';
      alter table feedback add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints`);
    const context = testContext(db);
    expect(await archive(context, { ...EVERYTHING, limit: 2 })).toMatchObject({ archived: 0, failed: 2 });
    expect(await archive(context, { ...EVERYTHING, limit: 2 })).toMatchObject({ archived: 2, failed: 0 });
    expect(await liveThreads(db)).toEqual(["a", "b"]);
  });

  test.each(["time", "signal"])(
    "at a stop by %s the batch in hand finishes, and the next run carries on",
    async (stopped) => {
      const { db } = await databaseWith("a", "b", "c");
      const context = testContext(db, { limits: ONE_BY_ONE });
      const timers = vi.spyOn(globalThis, "setTimeout");
      onCleanup(() => timers.mockRestore());
      const stopAfter = 3 * 3_600_000;
      const interrupt = new AbortController();
      const timeIsUp = () => timers.mock.calls.find(([, delay]) => delay === stopAfter)[0]();
      await beforeReadBack(context, async () => (stopped === "time" ? timeIsUp() : interrupt.abort()));
      const copy = { ...EVERYTHING, mode: "copy" } as const;
      expect(await archive(context, { ...copy, stopAfter }, { signal: interrupt.signal })).toMatchObject({
        archived: 1,
        stopped,
      });
      expect(await archive(context, { ...copy, limit: 2 })).toMatchObject({ archived: 2, reused: 0 });
    },
  );

  test("a store that goes down stops the sweep at the first batch that fails", async () => {
    const { db } = await databaseWith("a", "b", "c", "d");
    const folder = join(temporaryFolder(), "store");
    const context = testContext(db, { store: pathToFileURL(folder).href, limits: ONE_BY_ONE });
    const unmounting = eachBatch(context, (run, { threadIds }) => {
      if (threadIds[0] === "b") {
        renameSync(folder, `${folder}.away`);
        writeFileSync(folder, "");
      }
      return run();
    });
    expect(await archive(context, EVERYTHING, unmounting)).toMatchObject({ archived: 1, failed: 1, stopped: "error" });
    expect(await liveThreads(db)).toEqual(["b", "c", "d"]);
  });
});
