import { describe, expect, test } from "vitest";
import {
  archive,
  expire,
  forget,
  list,
  listHolds,
  pause,
  placeHold,
  rebuild,
  restore,
  verifyJournal,
} from "../../src/index.js";
import { clearArchiveLabels, insertHold, markAllDamaged, STATEMENT, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release, tag } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack, beforeStatement, failStore, untilBlocked } from "../support/interference.js";
import { dumpRows } from "../support/postgres.js";
import { cloneOf } from "../support/recovery.js";

const DESTROY_AT_ONCE = { retention: { keep: "0s", grace: "0s", thenDelete: true } };
const U1 = { where: { user: "u1" } };
const heldIds = async (context) => (await collect(listHolds(context))).map(({ threadId }) => threadId);

test("a held thread survives archive, trim, forget, erase and expire, and the loss of the database", async () => {
  const { db, agent, saver } = await databaseWith("live", "cold", "free");
  const context = testContext(db, DESTROY_AT_ONCE);
  await archiveOnly(context, "cold");
  expect(await hold(context, "live")).toMatchObject({ held: 1, copied: 1, failed: 0 });
  expect(await hold(context, "cold")).toMatchObject({ held: 1, copied: 0 });
  await agent.say("live", "a turn after the hold");
  const rows = await dumpRows(db, "public", "live");

  expect(await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["live"] })).toMatchObject({ archived: 0 });
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, kept: 1, heldCopies: 1 });
  await expect(forget(context, "live")).rejects.toThrow(/legal hold/);
  const attack = async (on) => {
    for (const id of ["live", "cold"]) {
      expect(await eraseNow(on, id)).toMatchObject([{ outcome: "pending", problem: { exitCode: 4 } }]);
    }
    expect(await expire(on)).toMatchObject({ kept: { held: 3 }, erasures: { done: 0, pending: 2 } });
  };
  await attack(context);
  expect(await dumpRows(db)).toEqual(rows);

  await saver.deleteThread("live");
  const rebuilt = await rebuiltElsewhere(context, DESTROY_AT_ONCE);
  expect(rebuilt.report).toMatchObject({ holds: 2, inService: true, problems: [], notices: [] });
  await attack(rebuilt.context);
  expect(await restore(rebuilt.context, { threadIds: ["live", "cold"] })).toMatchObject({ restored: 2 });
  expect(await dumpRows(rebuilt.db, "public", "live")).toEqual(rows);
});

test("each case holds by itself, and repeating or misspelling changes nothing", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  for (const name of ["one", "two", "two"]) await hold(context, "a", name);
  expect(await hold(context, "typo")).toMatchObject({ held: 0, failures: [{ exitCode: 3 }] });
  await expect(placeHold(context, { threadIds: ["a"], case: " ", reason: "r" })).rejects.toMatchObject({
    message: "A case is needed",
    cliMessage: "--case is needed",
  });
  expect(await collect(listHolds(context))).toHaveLength(2);
  expect(await collect(list(context))).toHaveLength(1);

  expect(await release(context, "a", "three")).toMatchObject({ released: 0, failures: [{ exitCode: 3 }] });
  expect(await release(context, "a", "one")).toMatchObject({ released: 1, stillHeld: 1 });
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, heldCopies: 0 });
  await release(context, "a", "two");
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, reused: 1 });
  expect(await collect((await context.store()).list("holds/"))).toEqual([]);
  expect(await verifyJournal(context)).toMatchObject({ faults: [] });
});

test("retention.archiveHeld allows archiving, and still no trim; a pause stops no hold", async () => {
  const { db, agent } = await databaseWith("a", "b");
  const context = testContext(db, { retention: { archiveHeld: true } });
  await agent.say("a", "again");
  await hold(context, "a");
  expect(await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["a"] })).toMatchObject({ archived: 0 });
  expect(await archiveOnly(context, "a")).toMatchObject({ archived: 1 });
  await pause(context, "incident");
  expect(await hold(context, "b")).toMatchObject({ held: 1, copied: 1 });
});

describe("a filter", () => {
  test("covers live, archived and future threads, even once their metadata changes", async () => {
    const { db, agent } = await databaseWith("live", "cold", "other");
    const context = testContext(db, DESTROY_AT_ONCE);
    for (const id of ["live", "cold"]) await tag(db, id, { user: "u1" });
    await tag(db, "other", { user: "u3" });
    await archiveOnly(context, "cold");
    expect(await hold(context, U1)).toMatchObject({ held: 2, copied: 1, failed: 0 });

    await agent.say("future", "hello");
    await tag(db, "future", { user: "u1" });
    await tag(db, "live", { user: "u2" });
    expect(await eraseNow(context, "future")).toMatchObject([{ outcome: "pending" }]);
    expect(await archiveOnly(context, "future", "live")).toMatchObject({ archived: 0, skipped: 2 });
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, heldCopies: 2 });
    expect(await heldIds(context)).toEqual([null, "cold", "future", "live"]);
    expect(await release(context, "cold")).toMatchObject({ released: 0, failures: [{ exitCode: 4 }] });

    const rebuilt = await rebuiltElsewhere(context, DESTROY_AT_ONCE);
    expect(await expire(rebuilt.context)).toMatchObject({ expired: 1, kept: { held: 4 } });
    expect(await release(rebuilt.context, U1)).toMatchObject({ released: 3, erasuresFreed: 1 });
    expect(await heldIds(rebuilt.context)).toEqual([]);
  });

  test("refuses to forget a thread that it has not yet been seen to match", async () => {
    const { db } = await databaseWith("cold", "live");
    const context = testContext(db);
    await tag(db, "cold", { user: "u2" });
    await archiveOnly(context, "cold");
    await hold(context, U1);
    await tag(db, "live", { user: "u1" });
    await clearArchiveLabels(db);
    for (const id of ["cold", "live"]) await expect(forget(context, id)).rejects.toMatchObject({ exitCode: 4 });
  });

  test("is refused for a schema that has neither tables nor archives", async () => {
    const context = testContext((await databaseWith()).db);
    await expect(hold(context, { ...U1, schema: "Public" })).rejects.toMatchObject({ exitCode: 2 });
    expect(await heldIds(context)).toEqual([]);
  });

  test("holds an archive whose index cannot rule it out", async () => {
    const { db } = await databaseWith("a");
    const context = testContext(db, DESTROY_AT_ONCE);
    await tag(db, "a", { user: "u2" });
    await archiveOnly(context, "a");
    await hold(context, U1);
    await clearArchiveLabels(db);
    await markAllDamaged(db);
    expect(await expire(context)).toMatchObject({ expired: 0, kept: { held: 1 } });
  });
});

describe("a hold that arrives meanwhile", () => {
  test.each([["a"], [U1]])("stops a sweep that has already uploaded: %j", async (threads) => {
    const { db } = await databaseWith("a");
    await tag(db, "a", { user: "u1" });
    const before = await dumpRows(db);
    const context = testContext(db);
    const officer = testContext(db, { store: context.settings.store });
    // Only the filter's own row is in the way: the sweep commits before the hold has looked for threads.
    const arrive = () => insertHold(db, U1);
    await beforeReadBack(context, () => (threads === "a" ? hold(officer, "a") : arrive()));
    expect(await archive(context, EVERYTHING)).toMatchObject({
      archived: 0,
      skips: [{ reason: expect.stringMatching(/legal hold/) }],
    });
    expect(await dumpRows(db)).toEqual(before);
  });

  test("stops an erasure that has already looked", async () => {
    const { db } = await databaseWith("a");
    const before = await dumpRows(db);
    const context = testContext(db);
    await archive(context, { ...EVERYTHING, mode: "copy" });
    const placed = beforeStatement(STATEMENT.lockThread, () => hold(context, "a"));
    expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "pending", destroyed: { rows: 0 } }]);
    expect(placed.fired).toBe(true);
    expect(await dumpRows(db)).toEqual(before);
  });

  test.each([["a"], [U1]])(
    "waits for an expiry that is committing, and does not claim its thread: %j",
    async (threads) => {
      const { db } = await databaseWith("a");
      await tag(db, "a", { user: "u1" });
      const context = testContext(db, { ...DESTROY_AT_ONCE, index: ["user"] });
      await archiveOnly(context, "a");
      let holding: Promise<unknown> | undefined;
      beforeStatement(STATEMENT.dropArchives, async () => {
        holding = hold(context, threads);
        await untilBlocked(db);
      });
      expect(await expire(context)).toMatchObject({ expired: 1 });
      expect(await holding).toMatchObject({ held: 0 });
    },
  );
});

test("a hold is in force, though not acknowledged, when the store fails; the next sweep stores it", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  const mend = await failStore(context, "upload", /^holds\//, new Error("down"));
  await expect(hold(context, "a")).rejects.toThrow("down");
  mend();
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, heldCopies: 1 });
  expect(await heldIds((await rebuiltElsewhere(context)).context)).toEqual(["a"]);
});

test("an old backup learns which holds came and went since", async () => {
  const { db } = await databaseWith("went", "came");
  const context = testContext(db);
  await hold(context, "went");
  const backup = testContext(await cloneOf(db), { store: context.settings.store });
  await release(context, "went");
  await hold(context, "came");
  await expect(eraseNow(backup, "came")).rejects.toThrow(/copy/);
  await rebuild(backup);
  expect(await heldIds(backup)).toEqual(["came"]);
  expect(await standings(backup)).toEqual({ went: "live@1", came: "live@1" });
});
