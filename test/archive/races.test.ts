import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, test, vi } from "vitest";
import { archive, init, pause, restore, resume, verify } from "../../src/index.js";
import { take } from "../langgraph/support.js";
import { CATALOG_SQL, doomIntents, expireIntents, insertHold, loseIntents, STATEMENT } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import {
  aroundStatement,
  beforeEachQuery,
  beforeReadBack,
  beforeStatement,
  connect,
  untilBlocked,
} from "../support/interference.js";
import { eachBatch } from "../support/internals.js";
import { archiveKeys } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";

const NEW_WRITE = "insert into checkpoint_writes values ('a', '', 'late', 'task', 0, 'channel', 'json', '1')";

/** Thread `a` is the one that is interfered with. Its neighbour in the batch shows that only `a` is spared. */
async function setUp(overrides = {}) {
  const { db, agent, saver } = await databaseWith("a", "b");
  const context = testContext(db, overrides);
  const rowsOfA = () => dumpRows(db, "public", "a");
  const before = await rowsOfA();
  const expectOnlyASpared = async (reason: RegExp, rows = () => before) => {
    const report = await archive(context, EVERYTHING);
    expect(report).toMatchObject({ archived: 1, skipped: 1, failed: 0 });
    expect(report.skips).toEqual([{ schema: "public", threadId: "a", reason: expect.stringMatching(reason) }]);
    expect(await dumpRows(db)).toEqual(rows());
    expect(await archiveKeys(context)).toHaveLength(1);
  };
  return { db, agent, saver, context, before, rowsOfA, expectOnlyASpared };
}

describe("a thread that changes between snapshot and delete stays whole", () => {
  test.each([
    ["a row updated in place", "update checkpoint_writes set blob = '\"new\"' where thread_id = 'a' and idx = 0"],
    ["a new row", NEW_WRITE],
    ["a row removed", "delete from checkpoint_blobs where thread_id = 'a' and channel = 'notes'"],
  ])("%s", async (_name, change) => {
    const { db, context, rowsOfA, expectOnlyASpared } = await setUp();
    let changed: unknown;
    await beforeReadBack(context, async () => {
      await db.query(change);
      changed = await rowsOfA();
    });
    await expectOnlyASpared(/changed/, () => changed);
  });

  test("a row committed after the others were locked", async () => {
    const { db, rowsOfA, expectOnlyASpared } = await setUp();
    let changed: unknown;
    beforeStatement(STATEMENT.deleteRows, async () => {
      await db.query(NEW_WRITE);
      changed = await rowsOfA();
    });
    await expectOnlyASpared(/changed/, () => changed);
  });

  test("a row committed while the delete ran", async () => {
    const { db, rowsOfA, expectOnlyASpared } = await setUp();
    let changed: unknown;
    aroundStatement(STATEMENT.deleteRows, async (run) => {
      const result = await run();
      await db.query(NEW_WRITE);
      changed = await rowsOfA();
      return result;
    });
    await expectOnlyASpared(/changed/, () => changed);
  });

  test("a column added with a default, which changes no xmin", async () => {
    const { db, context } = await setUp();
    await beforeReadBack(context, () => db.query("alter table checkpoints add column tier text default 'gold'"));
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, skipped: 2, failed: 0 });
    expect(await db.query("select distinct thread_id from checkpoints")).toHaveLength(2);
  });

  test("a column cannot be added between that check and the delete", async () => {
    const { db, context } = await setUp();
    let refusal: unknown;
    beforeStatement(STATEMENT.checkPrivileges, async () => {
      refusal = await db
        .query("set lock_timeout = 50; alter table checkpoints add tier text default 'gold'")
        .catch(String);
    });
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2 });
    expect(refusal).toMatch(/lock timeout/);
  });

  test("a thread that wakes between the scan and its batch is not even copied", async () => {
    const { agent, context } = await setUp({ policy: { finished: "0s" } });
    const report = await archive(
      context,
      {},
      eachBatch(context, (run) => agent.say("a", "a refund, please").then(run)),
    );
    expect(report).toMatchObject({ archived: 1, skips: [{ threadId: "a", reason: expect.stringMatching(/waiting/) }] });
    await agent.answer("a", "yes");
    expect(await agent.transcript("a")).toHaveLength(4);
  });

  test("rows written during the copy are not in the snapshot", async () => {
    const { db, rowsOfA, expectOnlyASpared } = await setUp();
    let changed: unknown;
    beforeStatement(STATEMENT.readSaverVersion, async () => {
      await db.query(NEW_WRITE);
      changed = await rowsOfA();
    });
    await expectOnlyASpared(/changed/, () => changed);
  });
});

describe("locks", () => {
  test("a row that the application has locked is left to it", async () => {
    const { db, expectOnlyASpared } = await setUp();
    const application = await connect(db.ownerUrl);
    await application.query("begin; delete from checkpoint_writes where thread_id = 'a'");
    await expectOnlyASpared(/changed/);
  });

  test("a role that may not lock rows gives way too", async () => {
    const { db, context, before } = await setUp();
    await db.query(`revoke update on all tables in schema public from ${new URL(db.url).username}`);
    const application = await connect(db.ownerUrl);
    await application.query("begin; delete from checkpoint_writes where thread_id = 'a'");
    let waitLimit: unknown;
    aroundStatement(STATEMENT.deleteRows, async (run, client) => {
      waitLimit = (await client.query("show lock_timeout")).rows[0].lock_timeout;
      return run();
    });
    expect(await archive(context, EVERYTHING)).toMatchObject({
      archived: 1,
      failures: [{ threadId: "a", retryable: true }],
    });
    expect(waitLimit).toBe("20ms");
    expect(await dumpRows(db)).toEqual(before);
  });

  test("a thread whose lock is taken is skipped", async () => {
    const { db, context, expectOnlyASpared } = await setUp();
    await init(context);
    const reader = await connect(db.url);
    await reader.query(`begin; ${CATALOG_SQL.shareThreadLock("a")}`);
    await expectOnlyASpared(/in use/);
  });

  test("the server ends a transaction that a frozen process leaves open", async () => {
    const { context } = await setUp();
    const [setting] = await context.db.transaction((tx) => tx.query("show idle_in_transaction_session_timeout"));
    expect(setting).toEqual({ idle_in_transaction_session_timeout: "30s" });
    const frozen = context.db.transaction((tx) => sleep(300).then(() => tx.query("select")), { idleTimeout: 50 });
    await expect(frozen).rejects.toMatchObject({ code: "unavailable" });
  });

  test("a hold placed after the commit began is seen, even where the default is REPEATABLE READ", async () => {
    const { db, expectOnlyASpared } = await setUp();
    await db.admin(`alter database ${db.name} set default_transaction_isolation = 'repeatable read'`);
    beforeStatement(STATEMENT.tryThreadLocks, () => insertHold(db, "a"));
    await expectOnlyASpared(/legal hold/);
  });

  test("a thread that another process has archived and restored meanwhile is left to it", async () => {
    const { db, context, before } = await setUp();
    const other = testContext(db, { store: context.settings.store });
    await beforeReadBack(context, () => archive(other, { ...EVERYTHING, mode: "copy", threadIds: ["a"] }));
    const report = await archive(context, EVERYTHING);
    expect(report).toMatchObject({
      archived: 1,
      failed: 0,
      skips: [{ reason: "another process dealt with it first" }],
    });
    expect(await dumpRows(db)).toEqual(before);
  });

  test("sweeps that overlap archive each thread once", async () => {
    const { db } = await databaseWith(..."abcdefgh");
    const before = await dumpRows(db);
    const first = testContext(db, { limits: { batchThreads: 2 } });
    const others = [3, 5].map((batchThreads) =>
      testContext(db, { store: first.settings.store, limits: { batchThreads } }),
    );
    const reports = await Promise.all([first, ...others].map((context) => archive(context, EVERYTHING)));
    reports.push(await archive(first, EVERYTHING));
    expect(reports.flatMap(({ failures }) => failures)).toEqual([]);
    expect(reports.reduce((sum, { archived }) => sum + archived, 0)).toBe(8);
    expect(await archiveKeys(first)).toHaveLength(8);
    await restore(first, { all: true });
    expect(await dumpRows(db)).toEqual(before);
  });
});

describe("pause", () => {
  test("keeps a batch that has yet to start from uploading", async () => {
    const { context } = await setUp();
    await init(context);
    await pause(context, "incident");
    const upload = vi.spyOn(await context.store(), "upload");
    expect([await take(context, ["a", "b"]), upload.mock.calls]).toEqual([0, []]);
  });

  test("stops a batch that is already uploading, and the sweep with it", async () => {
    const { db, context } = await setUp();
    const all = await dumpRows(db);
    await beforeReadBack(context, () => pause(context, "incident"));
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, stopped: "error", error: { exitCode: 4 } });
    expect(await dumpRows(db)).toEqual(all);
    await expect(archive(context, EVERYTHING)).rejects.toThrow(/paused by "tester".*incident/);
    expect(await archive(context, { ...EVERYTHING, mode: "copy" })).toMatchObject({ archived: 2 });

    await resume(context);
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2 });
  });

  test("does not return while a commit that has already looked is in progress", async () => {
    const { db, context } = await setUp();
    let rowsWhenPaused: unknown;
    beforeStatement(STATEMENT.deleteRows, async () => {
      rowsWhenPaused = pause(context, "incident").then(() => dumpRows(db));
      await Promise.race([rowsWhenPaused, untilBlocked(db).catch(() => {})]);
    });
    await archive(context, EVERYTHING);
    expect(await rowsWhenPaused).toEqual(await dumpRows(db));
  });
});

describe("intents", () => {
  test.each([
    ["lost in a failover", loseIntents],
    ["doomed by a clean-up", doomIntents],
    ["expired", expireIntents],
  ])("one that was %s cannot be committed", async (_name, change) => {
    const { db, context } = await setUp();
    const all = await dumpRows(db);
    await beforeReadBack(context, () => change(db));
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, skipped: 2 });
    expect(await dumpRows(db)).toEqual(all);
  });

  test("one is on record, with its snapshot still open, before anything is uploaded", async () => {
    const { db, context } = await setUp();
    const snapshotsOpen = [];
    beforeEachQuery(context, STATEMENT.recordIntents, async () => {
      expect(await archiveKeys(context)).toEqual([]);
      const idle =
        "select from pg_stat_activity where datname = current_database() and backend_xmin is not null and state ~ '^idle'";
      snapshotsOpen.push((await db.admin(idle)).length);
    });
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2 });
    expect(snapshotsOpen).toEqual([1]);
  });

  test("a COMMIT whose answer is lost is looked up, and its archives are kept", async () => {
    const { db, context } = await setUp();
    const all = await dumpRows(db);
    const lost = aroundStatement(
      STATEMENT.commit,
      (run) => run().then(() => Promise.reject(new Error("Connection terminated"))),
      STATEMENT.deleteRows,
    );
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2, skipped: 0, failed: 0 });
    expect(lost.fired).toBe(true);
    expect(await verify(context)).toMatchObject({ checked: 2, damaged: 0 });
    await restore(context, { all: true });
    expect(await dumpRows(db)).toEqual(all);
  });

  test("a connection that dies before COMMIT deletes nothing, and the commit is tried again", async () => {
    const { db, context } = await setUp();
    const kill = "select pg_terminate_backend($1, 5000)";
    aroundStatement(
      STATEMENT.commit,
      (run, client) => db.admin(kill, [client.processID]).then(run),
      STATEMENT.deleteRows,
    );
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2, failed: 0 });
    expect(await verify(context)).toMatchObject({ checked: 2, damaged: 0 });
  });
});
