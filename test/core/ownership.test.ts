import { expect, test } from "vitest";
import { archive, forget, init, rebuild, restore, verify } from "../../src/index.js";
import { ageIntents } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack } from "../support/interference.js";
import { removeAbandonedUploads } from "../support/internals.js";
import { createDatabase } from "../support/postgres.js";
import { abandonUpload, cloneOf, onStoreOf } from "../support/recovery.js";
import { folderTarget } from "../support/stores.js";

const REFUSED = { exitCode: 4, hint: expect.stringContaining("coldthread rebuild") };

test("a clone reads the store and changes nothing in it, until a rebuild turns the tables", async () => {
  const { db } = await databaseWith("forgotten", "live");
  const production = testContext(db);
  await forget(production, "forgotten");
  await abandonUpload(production, "live");
  await ageIntents(production);
  const staging = onStoreOf(production, await cloneOf(db));
  const objects = async () => collect((await production.store()).list(""));
  const before = await objects();

  await expect(archive(staging, EVERYTHING)).rejects.toThrow("is a copy of");
  await expect(forget(staging, "live")).rejects.toMatchObject(REFUSED);
  await expect(removeAbandonedUploads(staging)).rejects.toMatchObject(REFUSED);
  expect(await restore(staging, { threadIds: ["forgotten"], evenIfForgotten: true })).toMatchObject({ restored: 1 });
  expect(await objects()).toEqual(before);

  expect(await rebuild(staging)).toMatchObject({ tookOver: true });
  await init(staging);
  await expect(archive(production, EVERYTHING)).rejects.toMatchObject(REFUSED);
  expect(await rebuild(production)).toMatchObject({ tookOver: true, problems: [] });
  await init(production);
  await expect(init(staging)).rejects.toMatchObject(REFUSED);
});

test("an owner that loses the store in mid-batch does not remove what the new owner has adopted", async () => {
  const { db, agent } = await databaseWith("a");
  const former = testContext(db);
  const heir = onStoreOf(former, await createDatabase());
  await beforeReadBack(former, async () => {
    await rebuild(heir);
    await agent.say("a", "so that the commit is skipped");
  });
  expect(await archive(former, EVERYTHING)).toMatchObject({ archived: 0 });
  expect(await verify(heir)).toMatchObject({ checked: 1, damaged: 0 });
});

test("another catalog's store is refused", async () => {
  const owner = testContext(await createDatabase());
  await init(owner);
  await expect(init(onStoreOf(owner, await createDatabase()))).rejects.toThrow("belongs to another catalog");
});

test("six connection pools that run init at once make one catalog and one marker", async () => {
  const db = await createDatabase();
  const store = folderTarget().url;
  const contexts = Array.from({ length: 6 }, () => testContext(db, { store }));
  const reports = await Promise.all(contexts.map((context) => init(context)));
  expect(new Set(reports.map(({ storeId }) => storeId)).size).toBe(1);
  const alone = await init(testContext(await createDatabase()));
  expect(alone.migrationsApplied).toBeGreaterThan(0);
  expect(reports.reduce((sum, { migrationsApplied }) => sum + migrationsApplied, 0)).toBe(alone.migrationsApplied);
  await Promise.all(contexts.map((context) => init(context)));
});
