import { emptyCheckpoint } from "@langchain/langgraph-checkpoint";
import { describe, expect, test } from "vitest";
import { archive, erasePending, forget, pause, restore, resume, show } from "../../src/index.js";
import { versionedTarget } from "../store/helpers.js";
import { daysAgo, STATEMENT, setWrapperWriteTimes, wrapperNotes } from "../support/catalog.js";
import { collect, EVERYTHING } from "../support/coldthread.js";
import { hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { aroundStatement, beforeStatement, connect } from "../support/interference.js";
import { heal } from "../support/internals.js";
import { archiveKeys } from "../support/objects.js";
import { ALICE, names, site, sweep, thread } from "../support/people.js";
import { dumpRows, type TestDatabase } from "../support/postgres.js";
import { keepGenerations } from "../support/returning.js";
import { hasServer } from "../support/stores.js";

const TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"];
const ERASING = { retention: { onForget: "erase" } } as const;

/** What applications run to keep each thread's newest checkpoint alone. */
const prune = (db: TestDatabase) =>
  db.query(`delete from checkpoints c where checkpoint_id <
    (select max(checkpoint_id) from checkpoints where thread_id = c.thread_id)`);

/** Empties the tables as a reload does, and returns its second half. */
async function unload(db: TestDatabase) {
  for (const table of TABLES) await db.query(`create table saved_${table} as table ${table}; truncate ${table}`);
  return () => db.query(TABLES.map((table) => `insert into ${table} table saved_${table}`).join(";"));
}

describe("a restore does not bring back a chat that is deleted", () => {
  async function trimmedChat() {
    const { db, context, app } = await site();
    const { bare } = await app();
    for (const text of ["one", "two"]) await bare.say("t", text);
    await sweep(context);
    return { db, context, restoreIt: () => restore(context, { threadIds: ["t"] }) };
  }

  test.for([
    ["during the download", /^copy .* from stdin|^create temporary table/],
    ["just before the commit", /commit$/],
  ] as const)("%s", async ([, statement]) => {
    const { db, restoreIt } = await trimmedChat();
    const deleteIt = () => db.query(TABLES.map((table) => `delete from ${table}`).join(";"));
    beforeStatement(statement, deleteIt, /^create temporary table/);

    expect((await restoreIt()).failures).toMatchObject([{ message: expect.stringContaining("deleted by its user") }]);
    expect(Object.values(await dumpRows(db)).flat()).toEqual([]);
  });

  test.for(["checkpoints", "checkpoint_blobs"])("by a transaction that has begun with %s", async (first) => {
    const { db, restoreIt } = await trimmedChat();
    const application = await connect(db.ownerUrl);
    await application.query(`begin; delete from ${first}`);

    expect((await restoreIt()).failures).toMatchObject([{ retryable: true }]);
    for (const table of TABLES.filter((table) => table !== first)) await application.query(`delete from ${table}`);
    await application.query("commit");
    expect(Object.values(await dumpRows(db)).flat()).toEqual([]);
  });
});

test("a restore does not take the row locks of a foreign key for a deletion", async () => {
  const { db, context, app } = await site();
  const { bare } = await app();
  for (const text of ["one", "two"]) await bare.say("t", text);
  await db.query(
    "alter table checkpoint_writes add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints",
  );
  const rows = await dumpRows(db);
  await sweep(context);

  expect(await restore(context, { threadIds: ["t"] })).toMatchObject({ restored: 1 });
  expect(await dumpRows(db)).toEqual(rows);
});

describe("a live chat is not taken for a deleted one", () => {
  test("when a sweep meets the tables in the middle of a reload", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare, say, transcript, graph, config } = await app();
    for (const id of ["a", "b"]) await bare.say(id, "one");
    await sweep(context);
    const reload = await unload(db);
    expect(await sweep(context)).toMatchObject({ forgotten: 2, skips: { length: 2 } });
    await reload();

    await say("a", "two");
    expect(await transcript("a")).toHaveLength(4);
    expect(await archive(context)).toMatchObject({ healed: 2, error: null });
    await sweep(context);
    expect(await bare.transcript("b")).toHaveLength(2);
    expect(await collect(graph.getStateHistory(config("b")))).toHaveLength(4);
    expect(await thread((await rebuiltElsewhere(context)).context, "b")).toMatchObject({ status: "archived" });
  });

  test("when its rows are back by the time that the sweep has its lock", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare } = await app();
    await bare.say("t", "one");
    await sweep(context);
    const reload = await unload(db);
    const race = aroundStatement(STATEMENT.tryAnyLock, (run) => reload().then(run));
    expect(await archive(context)).toMatchObject({ forgotten: 0, healed: 0 });
    expect([race.fired, await archiveKeys(context)]).toMatchObject([true, { length: 1 }]);
  });

  test("when its rows come back while its erasure waits for a hold", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare } = await app();
    await bare.say("t", "one");
    await hold(context, "t");
    const reload = await unload(db);
    expect(await archive(context)).toMatchObject({ forgotten: 1 });
    await reload();
    await release(context, "t");
    expect(await collect(erasePending(context))).toMatchObject([{ outcome: "refused" }]);
    expect(await bare.transcript("t")).toHaveLength(2);
  });

  test("by a sweep that sees only part of a loss, since it names threads or is stopped", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare } = await app();
    await bare.say("t", "one");
    await sweep(context);
    await unload(db);
    expect(await sweep(context, "t")).toMatchObject({ forgotten: 0 });
    const stop = new AbortController();
    const race = beforeStatement(STATEMENT.findKeptHeads, async () => stop.abort());
    expect([await archive(context, {}, { signal: stop.signal }), race.fired]).toMatchObject([{ forgotten: 0 }, true]);
  });

  test("when it has the id of a chat that was hidden under a pause", async () => {
    const { context, app } = await site();
    const { bare, wrapped, saver } = await app();
    await bare.say("t", "secret");
    await pause(context, "incident");
    await wrapped.deleteThread("t");
    await saver.deleteThread("t");
    await bare.say("t", "new");
    await resume(context);
    await archive(context);
    expect(await bare.transcript("t")).toHaveLength(2);
  });

  test("when its writes have landed before its first checkpoint, under a deleted chat's id", async () => {
    const { context, app } = await site();
    const { bare, wrapped, saver } = await app();
    await bare.say("t", "secret");
    await wrapped.deleteThread("t");
    const checkpoint = emptyCheckpoint();
    const configurable = { thread_id: "t", checkpoint_ns: "" };
    await saver.putWrites(
      { configurable: { ...configurable, checkpoint_id: checkpoint.id } },
      [["notes", "new"]],
      "task",
    );
    await archive(context, { ...EVERYTHING, remove: "whole" });
    await saver.put({ configurable }, checkpoint, { source: "input", step: -1, parents: {} }, {});
    await sweep(context);
    expect(await saver.getTuple({ configurable })).toBeDefined();
  });

  test("when the application prunes it, and healing does not undo that", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare } = await app();
    await bare.say("t", "one");
    await sweep(context);
    await bare.say("t", "two");
    await prune(db);
    const rows = await dumpRows(db);
    expect(await archive(context)).toMatchObject({ forgotten: 0, healed: 0, unhealed: 0 });
    expect([await dumpRows(db), await archiveKeys(context)]).toEqual([rows, [expect.any(String)]]);
  });

  test("when it has the id of a deleted chat, and its beginning has been pruned", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare, wrapped } = await app();
    await bare.say("t", "secret");
    await hold(context, "t");
    await wrapped.deleteThread("t");
    await release(context, "t");
    await bare.say("t", "new");
    await prune(db);
    expect(await collect(erasePending(context))).toMatchObject([{ outcome: "refused" }]);
    expect(await sweep(context)).toMatchObject({ trimmed: 1 });
    expect(await bare.transcript("t")).toHaveLength(2);
  });
});

test("a chat that was forgotten on request stays so when a backup brings its rows back", async () => {
  const { db, context, app } = await site();
  const { bare, transcript } = await app();
  for (const id of ["read", "swept"]) await bare.say(id, "secret");
  await sweep(context);
  const reload = await unload(db);
  for (const id of ["read", "swept"]) await forget(context, id);
  await reload();
  expect(await transcript("read")).toEqual([]);
  expect(await sweep(context)).toMatchObject({ healed: 0, trimmed: 0 });
  expect((await dumpRows(db)).checkpoints).toEqual([]);
});

test("a day after a thread's rows have gone, so have the labels that a wrapper noted", async () => {
  const { db, context, app } = await site();
  const { say, saver } = await app();
  for (const id of ["gone", "just-gone", "live", "racing"]) await say(id, "one", ALICE);
  for (const id of ["gone", "just-gone", "racing"]) await saver.deleteThread(id);
  await setWrapperWriteTimes(db, daysAgo(2), ["gone", "live", "racing"]);
  const race = beforeStatement(STATEMENT.dropLiveLabels, () => say("racing", "new", ALICE));
  await archive(context);
  expect(race.fired).toBe(true);
  expect((await wrapperNotes(db)).map((row) => row.thread_id)).toEqual(["just-gone", "live", "racing"]);
});

describe("a chat that the application deleted", () => {
  test("is not mixed into a new one under its id that has been pruned", async () => {
    const { db, context, app } = await site();
    const { bare, saver, graph, config } = await app();
    await bare.say("t", "secret");
    await sweep(context);
    await saver.deleteThread("t");
    await bare.say("t", "new");
    await prune(db);
    await sweep(context);
    expect(JSON.stringify(await collect(graph.getStateHistory(config("t"))))).not.toContain("secret");
  });

  test("from `checkpoints` alone stays deleted", async () => {
    const { db, context, app } = await site();
    const { bare, transcript } = await app();
    await bare.say("t", "secret");
    await sweep(context);
    await db.query("delete from checkpoints");
    expect(await restore(context, { all: true })).toMatchObject({ restored: 0 });
    expect(await sweep(context)).toMatchObject({ forgotten: 1 });
    expect(await transcript("t")).toEqual([]);
  });

  test("under a run in flight is not healed", async () => {
    const { context, app } = await site();
    const { bare, saver, config } = await app();
    await bare.say("t", "secret");
    await sweep(context);
    const head = await saver.getTuple(config("t"));
    await saver.deleteThread("t");
    await saver.putWrites(head.config, [["notes", "late"]], "task");
    await bare.say("t", "new");
    expect(await heal(context)).toMatchObject({ healed: 0, unhealed: 0 });
  });

  test.each([
    ["names it", { threadIds: ["t"] }],
    ["only copies", { mode: "copy" }],
  ] as const)("is noticed by a sweep that %s, and needs the flag once its id has a newer chat", async (_, request) => {
    const { db, context, app } = await site();
    const { bare, saver } = await app();
    await keepGenerations(context);
    for (const text of ["secret", "more"]) {
      await bare.say("t", text);
      await sweep(context);
    }
    await saver.deleteThread("t");
    await bare.say("t", "new");
    expect(await archive(context, { ...EVERYTHING, ...request })).toMatchObject({ forgotten: 1, archived: 1 });
    await archive(context, { ...EVERYTHING, remove: "whole" });

    for (const generation of [1, 2]) {
      const { failures } = await restore(context, { threadIds: ["t"], generation });
      expect([failures, (await dumpRows(db)).checkpoints]).toMatchObject([[{ exitCode: 4 }], []]);
    }
    expect(await restore(context, { threadIds: ["t"], generation: 3, as: "new" })).toMatchObject({ restored: 1 });
    expect(await restore(context, { threadIds: ["t"], generation: 2, evenIfForgotten: true })).toMatchObject({
      restored: 1,
    });
  });
});

describe("with onForget: erase", () => {
  async function oneOfTwoDeleted() {
    const { context, app } = await site(ERASING);
    const { bare, saver } = await app();
    for (const id of ["kept", "t"]) await bare.say(id, "secret");
    await sweep(context);
    await saver.deleteThread("t");
    return context;
  }

  test("a sweep that only copies leaves the erasure waiting", async () => {
    const context = await oneOfTwoDeleted();
    await archive(context, { mode: "copy" });
    expect(await archiveKeys(context)).toHaveLength(2);
    expect(await collect(erasePending(context))).toMatchObject([{ threadId: "t", outcome: "erased" }]);
  });

  test("so does one that is cut off after it has marked the chat", async () => {
    const context = await oneOfTwoDeleted();
    const cut = aroundStatement(
      STATEMENT.commit,
      (run) => run().then(() => Promise.reject(new Error("cut off"))),
      STATEMENT.recordThreads,
    );
    expect([(await archive(context)).error, cut.fired]).toMatchObject([{}, true]);
    await collect(erasePending(context));
    expect([await names(context), await archiveKeys(context)]).toMatchObject([["kept"], { length: 1 }]);
  });

  test("more than 100 at once are not erased, though others are left", async () => {
    const { db, context, app } = await site(ERASING);
    const { bare } = await app();
    const ids = Array.from({ length: 102 }, (_, at) => `t${at}`);
    await Promise.all(ids.map((id) => bare.graph.updateState(bare.config(id), { notes: id }, "approve")));
    await sweep(context);
    for (const table of TABLES) await db.query(`delete from ${table} where thread_id <> 't0'`);
    expect(await archive(context)).toMatchObject({ forgotten: 101, skipped: 101 });
    expect([await collect(erasePending(context)), await archiveKeys(context)]).toMatchObject([[], { length: 102 }]);
  });
});

test.skipIf(!hasServer("minio"))("a held chat that its user deletes has the store's own hold at once", async () => {
  const target = await versionedTarget("minio", true);
  const settings = { store: target.url, retention: { objectLock: "governance", keep: "1d" } } as const;
  const { context, app } = await site(settings, target.env);
  const { say, wrapped } = await app();
  await say("t", "one");
  await hold(context, "t");
  await say("t", "two");
  await wrapped.deleteThread("t");
  expect(await (await context.store()).protectionOf(await show(context, "t"))).toMatchObject({ legalHold: true });
});
