import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { archive, list, restore, show, verify } from "../../src/index.js";
import { daysAgo, setArchiveTimes } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { ARCHIVE_KEY, aroundStore, beforeReadBack } from "../support/interference.js";
import { readVerified, scrub, withOneConnection } from "../support/internals.js";
import { archiveKeys, pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { keepGenerations } from "../support/returning.js";

async function archived(...threadIds: string[]) {
  const { db, agent } = await databaseWith(...threadIds);
  const context = testContext(db);
  const before = await dumpRows(db);
  await archive(context, EVERYTHING);
  const path = async (threadId: string) => pathOf(context, (await show(context, threadId)).key);
  return { db, agent, context, before, path };
}

describe.each(Object.entries(RUINS))("%s", (_name, ruin) => {
  test("is caught at read-back, and no row is deleted", async () => {
    const { db, agent, context, path } = await archived("other");
    await agent.say("a", "hello");
    const before = await dumpRows(db);
    const other = await path("other");
    await beforeReadBack(context, async (key) => ruin(pathOf(context, key), other));
    const report = await archive(context, EVERYTHING);
    expect(report).toMatchObject({ archived: 0, failures: [{ message: expect.stringMatching(/read-back/) }] });
    expect(await dumpRows(db)).toEqual(before);
    expect(await archiveKeys(context)).toHaveLength(1);
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1 });
  });

  test("is caught by verify, and by restore, which writes nothing", async () => {
    const { db, context, path } = await archived("a", "other");
    ruin(await path("a"), await path("other"));
    expect(await verify(context)).toMatchObject({ checked: 2, damaged: 1, damages: [{ threadId: "a" }] });
    expect((await show(context, "a")).damage).toEqual(expect.any(String));

    expect(await restore(context, { all: true })).toMatchObject({
      restored: 1,
      failures: [{ threadId: "a", exitCode: 5 }],
    });
    expect(await dumpRows(db)).toEqual(await dumpRows(db, "public", "other"));
  });
});

test("a sound archive of the same thread, but not the one that was written, is damage", async () => {
  const { agent, context, path } = await archived("a");
  const first = await path("a");
  await keepGenerations(context);
  await restore(context, { all: true });
  await agent.say("a", "more");
  await archive(context, EVERYTHING);
  copyFileSync(first, await path("a"));
  expect(await verify(context)).toMatchObject({ checked: 2, damages: [{ generation: 2 }] });
  expect(await restore(context, { all: true })).toMatchObject({ restored: 0, failures: [{ exitCode: 5 }] });
});

test("an archive is not reused for rows that changed, though their times did not", async () => {
  const { db, context } = await archived("a");
  await restore(context, { all: true });
  await db.query(`update checkpoint_writes set blob = '"edited"'`);
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, reused: 0 });
});

test("another thread's object is named as such, and a longer one is not read to its end", async () => {
  const { context, path } = await archived("a");

  const a = await show(context, "a");
  await expect(readVerified(context, { ...a, threadId: "b" })).rejects.toThrow(/another thread's/);
  const bytes = readFileSync(await path("a"));
  async function* body() {
    for (let at = 0; at < bytes.length; at += 64) yield bytes.subarray(at, at + 64);
  }
  await aroundStore(context, "download", ARCHIVE_KEY, async () => ({ body: body(), versionId: null }));
  await expect(readVerified(context, { ...a, storedBytes: 100 })).rejects.toThrow(/larger than/);
});

test("a damaged archive is not reused for the same rows", async () => {
  const { db, context, before, path } = await archived("a");
  await restore(context, { all: true });
  RUINS["a flipped byte"](await path("a"));
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, reused: 0 });
  await restore(context, { all: true });
  expect(await dumpRows(db)).toEqual(before);
});

test("the wrong store is not mistaken for damage", async () => {
  const { db } = await archived("a", "b");
  const elsewhere = testContext(db);
  expect(await verify(elsewhere)).toMatchObject({
    damaged: 0,
    failures: expect.arrayContaining([expect.objectContaining({ exitCode: 2 })]),
  });
  expect((await collect(list(elsewhere))).map(({ damage }) => damage)).toEqual([null, null]);
});

test("a sample checks its share, rounded up", async () => {
  const { context } = await archived(..."abcde");
  expect(await verify(context, { sample: 0.05 })).toMatchObject({ checked: 1 });
  expect(await verify(context, { sample: 0.6 })).toMatchObject({ checked: 3 });
});

test("a scrub reads what is due, oldest check first, and reports damage until it is mended", async () => {
  const { db, context, path } = await archived("a", "b", "c");
  for (const [id, days] of Object.entries({ a: 25, b: 40, c: 5 }))
    await setArchiveTimes(db, { checked: daysAgo(days) }, [id]);
  const [damaged, sound] = [await path("a"), readFileSync(await path("a"))];
  RUINS["a flipped byte"](damaged);
  const errors: string[] = [];
  const logged = { ...context, log: { ...context.log, error: (_fields, message) => errors.push(message) } };
  let first: unknown;
  await beforeReadBack(context, async (key) => (first = key));

  expect(await scrub(logged)).toMatchObject({ checked: 2, damages: [{ threadId: "a" }] });
  expect(first).toBe((await show(context, "b")).key);
  expect(await scrub(logged)).toMatchObject({ checked: 0 });
  expect(errors.filter((message) => message.includes("1 archives are damaged"))).toHaveLength(2);

  writeFileSync(damaged, sound);
  await verify(context, { threadIds: ["a"] });
  errors.length = 0;
  await scrub(logged);
  expect(errors).toEqual([]);
});

test("restores of a lost archive fail, even when they have every connection of the pool", async () => {
  const { context, path } = await archived("a");
  RUINS["a missing object"](await path("a"));

  expect(await restore(withOneConnection(context), { threadIds: ["a"] })).toMatchObject({
    failures: [{ exitCode: 5 }],
  });
});
