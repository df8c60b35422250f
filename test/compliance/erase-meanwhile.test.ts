import { writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import {
  archive,
  cancelErasure,
  eraseAll,
  erasePending,
  expire,
  extend,
  pause,
  pendingErasures,
  rebuild,
  restore,
} from "../../src/index.js";
import { cursorIds, STATEMENT, sightedIds, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import {
  ANY_KEY,
  aroundStatement,
  beforeReadBack,
  beforeStatement,
  failStore,
  THREAD_KEY,
  untilBlocked,
} from "../support/interference.js";
import { eachBatch } from "../support/internals.js";
import { mustFire } from "../support/must-fire.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { ALICE, BOB, site } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";
import { abandonUpload, cloneOf, onStoreOf } from "../support/recovery.js";
import { keepGenerations } from "../support/returning.js";

const AT_ONCE = { retention: { keep: "0s", grace: "0s", thenDelete: true } };

const failToDestroy = (context) => failStore(context, "destroy", THREAD_KEY);

test.each(["free", "held"])("a cancellation stands against a run that had listed the erasure: %s", async (state) => {
  const { db } = await databaseWith("a");
  const before = await dumpRows(db);
  const context = testContext(db);
  await hold(context, "a");
  await eraseNow(context, "a");
  if (state === "free") await release(context, "a");
  const lastMoment = state === "free" ? STATEMENT.shareGlobalLock : STATEMENT.readClock;
  beforeStatement(lastMoment, () => cancelErasure(context, { threadId: "a", reason: "withdrawn" }));
  expect(await collect(erasePending(context))).toEqual([]);
  expect(await dumpRows(db)).toEqual(before);
  expect(await pendingErasures(context)).toMatchObject({ waiting: [] });
});

test("a restored copy that is inside its own retention needs the override too", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, AT_ONCE);
  await archiveOnly(context, "a");
  await restore(context, { threadIds: ["a"], as: "copy" });
  await archiveOnly(context, "copy");
  await extend(context, { threadIds: ["copy"], until: new Date("2099-01-01"), reason: "contract" });
  const receipts = [
    { threadId: "a", outcome: "erased" },
    { threadId: "copy", outcome: "pending" },
  ];
  expect(await eraseNow(context, "a", { overrideRetention: false })).toMatchObject(receipts);
  expect(await archiveKeys(context)).toHaveLength(1);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }, { outcome: "erased", copy: true }]);
  expect(await archiveKeys(context)).toEqual([]);
});

test("running it again comes back to a restored copy that was left", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  await restore(context, { threadIds: ["a"], as: "copy" });
  await hold(context, "copy");
  await eraseNow(context, "a");
  await release(context, "copy");
  expect(await eraseNow(context, "a")).toMatchObject([{ threadId: "a" }, { threadId: "copy", outcome: "erased" }]);
  expect((await dumpRows(db)).checkpoints).toEqual([]);
});

test("it takes the objects that an expiry could not remove", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, AT_ONCE);
  await keepGenerations(context);
  await archiveOnly(context, "a");
  await restore(context, { all: true });
  await agent.say("a", "again");
  await archiveOnly(context, "a");
  const mend = await failToDestroy(context);
  expect(await expire(context)).toMatchObject({ expired: 0, due: 2 });
  mend();
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased", destroyed: { objectVersions: 2 } }]);
  expect(await archiveKeys(context)).toEqual([]);
});

test("so does an erasure by person, though the expired archive no longer says whose it is", async () => {
  const { db } = await databaseWith("alice:1", "bob:1");
  const context = testContext(db, { ...AT_ONCE, labels: { idPattern: "{user_id}:*" } });
  await archiveOnly(context, "alice:1");
  const mend = await failToDestroy(context);
  expect(await expire(context)).toMatchObject({ expired: 0, due: 1 });
  mend();
  await eraseNow(context, { where: { user_id: "alice" } });
  expect(await archiveKeys(context)).toEqual([]);
});

test("it takes an abandoned upload of a thread that the application has deleted since", async () => {
  const { db, saver } = await databaseWith("a");
  const context = testContext(db);
  await abandonUpload(context, "a");
  await saver.deleteThread("a");
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
  expect(await archiveKeys(context)).toEqual([]);
});

test("by person too, though only the upload says whose it is, and it counts one that does not", async () => {
  const { db, saver } = await databaseWith("hers:alice", "his:bob", "nobody's", "live", "ruined:carol", "kept:dave");
  const context = testContext(db, { labels: { idPattern: "*:{user_id}" } });
  await abandonUpload(context, "ruined:carol");
  writeFileSync(pathOf(context, (await archiveKeys(context))[0]), "rubbish");
  for (const id of ["his:bob", "nobody's", "live"]) await abandonUpload(context, id);
  const others = await archiveKeys(context);
  await abandonUpload(context, "hers:alice");
  for (const id of ["hers:alice", "his:bob", "nobody's", "ruined:carol"]) await saver.deleteThread(id);

  const request = { where: { user_id: "alice" }, reason: "asked" };
  expect(await eraseAll(context, request)).toMatchObject({
    ...{ outcome: "erased", threads: [{ threadId: "hers:alice" }] },
    unlabelled: 3,
  });
  expect(await archiveKeys(context)).toEqual(others);
});

test("but only counts her upload if someone else has its id by now", async () => {
  const { context, app } = await site();
  const { say, saver } = await app();
  await say("a", "my secret", ALICE);
  await abandonUpload(context, "a");
  await saver.deleteThread("a");
  await say("a", "hello", BOB);

  expect(await eraseAll(context, { where: ALICE, reason: "asked" })).toMatchObject({ threads: [], unlabelled: 1 });
});

test("a thread is not called erased while the store has a reason that was given for it", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await hold(context, "a");
  await release(context, "a");
  const mend = await failStore(context, "remove", THREAD_KEY);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "failed", problem: { retryable: true } }]);
  mend();
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
});

test("a pause that comes after the rows have gone keeps the objects, and the erasure is pending", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  beforeStatement(STATEMENT.shareGlobalLock, () => pause(context, "incident"), STATEMENT.recordTombstone);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "pending", destroyed: { archives: 1 } }]);
  expect(await archiveKeys(context)).toHaveLength(1);
});

test("a rebuild that has already read an archive does not bring it back after an erasure", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  const officer = onStoreOf(context, db);
  await abandonUpload(context, "a");
  await failStore(officer, "destroy", ANY_KEY);
  await beforeReadBack(context, () => eraseNow(officer, "a"));
  expect(await rebuild(context)).toMatchObject({ adopted: 0 });
  expect(await standings(context)).toEqual({});
});

test("a rebuild does not adopt what has expired, only to destroy it under a later hold", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, AT_ONCE);
  await archiveOnly(context, "a");
  await failToDestroy(context);
  await expire(context);
  const rebuilt = (await rebuiltElsewhere(context)).context;
  expect(await hold(rebuilt, "a")).toMatchObject({ held: 0, failures: [{ exitCode: 3 }] });
});

test("a rebuild finds an erased copy that a backup brought back in a schema that no sweep covers", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  await restore(context, { threadIds: ["a"], toSchema: "audit" });
  const backup = await cloneOf(db);
  await eraseNow(context, "a");
  expect(await rebuild(onStoreOf(context, backup))).toMatchObject({ erasedAgain: 1 });
  expect((await dumpRows(backup, "audit")).checkpoints).toEqual([]);
});

test("a row that is committed while the others are being deleted goes too", async () => {
  const { db } = await databaseWith("a");
  const late = "insert into checkpoint_writes values ('a', '', 'late', 'task', 0, 'channel', 'json', '1')";
  const seen = aroundStatement(STATEMENT.eraseRows, (run) => run().finally(() => db.query(late)));
  expect(await eraseNow(testContext(db), "a")).toMatchObject([{ outcome: "erased" }]);
  expect([seen.fired, (await dumpRows(db)).checkpoint_writes]).toEqual([true, []]);
});

test.each([
  ["a pause", "rows", STATEMENT.eraseRows, (context) => pause(context, "incident")],
  ["a hold", "rows", STATEMENT.eraseRows, (context) => hold(context, "a")],
  ["a pause", "objects", STATEMENT.recordLockedObjects, (context) => pause(context, "incident")],
  ["a hold", "objects", STATEMENT.recordLockedObjects, (context) => hold(context, "a")],
])("%s does not return while the %s are being destroyed", async (_who, _what, statement, arrive) => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  let arriving: Promise<unknown> | undefined;
  let waited = false;
  beforeStatement(statement, async () => {
    arriving = arrive(context);
    waited = await Promise.race([untilBlocked(db).then(() => true), arriving.then(() => false)]);
  });
  await eraseNow(context, "a");
  await arriving;
  expect(waited).toBe(true);
});

test.each([{}, { as: "copy" }])("it waits for a restore, and takes what that brought back: %j", async (to) => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  let erasing: Promise<unknown> | undefined;
  beforeStatement(STATEMENT.appendJournal, async () => {
    erasing = eraseNow(context, "a");
    await Promise.race([untilBlocked(db), erasing]);
  });
  expect(await restore(context, { threadIds: ["a"], ...to })).toMatchObject({ restored: 1 });
  await erasing;
  expect([(await dumpRows(db)).checkpoints, await standings(context)]).toEqual([[], {}]);
});

test("a sweep that stops at a thread does not note its id down once it has been erased", async () => {
  const { db } = await databaseWith("a", "b");
  const context = testContext(db);
  const erasing = eachBatch(context, (run) => run().finally(() => eraseNow(context, "a")));
  expect(await archive(context, { ...EVERYTHING, limit: 1 }, erasing)).toMatchObject({ stopped: "limit" });
  expect(await cursorIds(db)).toEqual([]);
});

test("nor does it note when it first saw a thread that was erased after the scan", async () => {
  const { db } = await databaseWith("a", "b");
  await db.admin("delete from checkpoints; delete from checkpoint_writes");
  const context = testContext(db);
  aroundStatement(STATEMENT.surveyThreads, (run) => run().finally(() => eraseNow(context, "a")));
  await archive(context);
  expect(await sightedIds(db)).toEqual(["b"]);
});

test("nor does it save, or hand to a worker, a thread that was erased while it waited its turn", async () => {
  const { db } = await databaseWith("a", "erased", "z");
  const context = testContext(db, { limits: { concurrency: 1, batchThreads: 1 } });
  const written = [];
  const { runBatch } = eachBatch(context, async (run, job) => {
    if (job.threadIds[0] === "a") await eraseNow(context, "erased");
    written.push(job);
    return run();
  });
  const saved = mustFire("the sweep to save its place");
  const onPlace = async (place) => {
    saved.fire();
    written.push(place);
  };
  expect(await archive(context, EVERYTHING, { runBatch, onPlace })).toMatchObject({ archived: 2, skipped: 1 });
  expect(JSON.stringify(written)).not.toContain("erased");
});
