import { cpSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { describe, expect, test } from "vitest";
import { expire, rebuild, restore, verify } from "../../src/index.js";
import { ageIntents, daysAgo, reopenIntents, STATEMENT, setArchiveTimes, standings } from "../support/catalog.js";
import { idleSweep } from "../support/coldthread.js";
import { rebuiltElsewhere } from "../support/compliance.js";
import { beforeStatement, THREAD_KEY } from "../support/interference.js";
import { archiveKeys, pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { cloneOf, copyOfStore, onStoreOf } from "../support/recovery.js";
import { returningUser } from "../support/returning.js";

const NOTHING_LOST = { damaged: 0, failed: 0, problems: [], inService: true };

/** As if the process died before it could remove any object. Returns the function that ends this. */
async function leaveObjects(context) {
  const store = await context.store();
  const { remove, destroy } = store;
  const dying =
    (real) =>
    (key, ...rest) =>
      THREAD_KEY.test(key) ? Promise.reject(new Error("killed")) : real.call(store, key, ...rest);
  Object.assign(store, { remove: dying(remove), destroy: dying(destroy) });
  return () => Object.assign(store, { remove, destroy });
}

describe.each(["archive", "trim"] as const)("after each %s has superseded the one before", (how) => {
  test("an old backup calls nothing lost, before a rebuild or in it, and gets every row", async () => {
    const { db, context, whole, visit, generations, restored } = await returningUser(how);
    await visit();
    const backup = onStoreOf(context, await cloneOf(db));
    await visit();
    await visit();
    const { damaged, failures } = await verify(backup);
    expect([damaged, failures[0].message]).toEqual([0, expect.stringMatching(/coldthread rebuild/)]);
    expect(await rebuild(backup)).toMatchObject(NOTHING_LOST);
    expect([await generations(backup), await restored(backup)]).toEqual([[3], whole]);
  });

  test("an old copy of the store keeps the archives that were to be removed", async () => {
    const { db, context, whole, visit, generations, restored } = await returningUser(how);
    await visit();
    const [copy, first] = [copyOfStore(context), structuredClone(whole)];
    await leaveObjects(context);
    await visit();
    const onCopy = onStoreOf(context, db, { store: copy });
    expect(await rebuild(onCopy)).toMatchObject({ adopted: 1, damaged: 1 });
    await idleSweep(onCopy);
    expect([await generations(onCopy), await restored(onCopy, { generation: 1 })]).toEqual([[1, 2], first]);
  });

  test("a store that still has them is rebuilt whole, and the database that took it over destroys none of them", async () => {
    const { context, whole, visit, generations, restored } = await returningUser(how);
    await visit();
    await leaveObjects(context);
    await visit();
    const rebuilt = await rebuiltElsewhere(context);
    expect(rebuilt.report).toMatchObject({ ...NOTHING_LOST, notices: [] });
    await restore(rebuilt.context, { all: true });
    expect(await dumpRows(rebuilt.db)).toEqual(whole);
    await ageIntents(rebuilt.context);
    await idleSweep(rebuilt.context);
    expect([await generations(rebuilt.context), (await archiveKeys(context)).length]).toEqual([[1, 2], 2]);
    expect(await restored(rebuilt.context)).toEqual(whole);
  });
});

test("an archive whose successor has expired comes back neither from a backup nor from a copy of the store", async () => {
  const { db, context, visit, generations } = await returningUser("archive");
  await visit();
  const [backup, copy] = [onStoreOf(context, await cloneOf(db)), copyOfStore(context, "threads")];
  await visit();
  await setArchiveTimes(db, { retainUntil: daysAgo(1) });
  await expire(onStoreOf(context, db, { retention: { thenDelete: true, grace: "0s" } }));
  expect(await rebuild(backup)).toMatchObject(NOTHING_LOST);
  expect([await generations(backup), await standings(backup)]).toEqual([[], {}]);

  await idleSweep(backup);
  cpSync(fileURLToPath(copy), pathOf(context, ""), { recursive: true });
  expect(await rebuild(backup)).toMatchObject(NOTHING_LOST);
  expect([await generations(backup), await standings(backup)]).toEqual([[], {}]);
});

test("a backup whose archive's successor is damaged is kept, and both are reported", async () => {
  const { db, context, visit, generations } = await returningUser("archive");
  await visit();
  const backup = onStoreOf(context, await cloneOf(db));
  await visit();
  for (const key of await archiveKeys(context)) RUINS["a truncated object"](pathOf(context, key));
  expect(await rebuild(backup)).toMatchObject({ damaged: 2 });
  expect(await generations(backup)).toContain(1);
});

test("a fold that was never committed is a leftover to a rebuild, and a backup from then takes a later one", async () => {
  const { db, context, whole, say, visit, sweep, generations, restored } = await returningUser("trim");
  await visit();
  await say();
  const revive = await leaveObjects(context);
  beforeStatement(STATEMENT.dropArchives, () => Promise.reject(new Error("killed")));
  await sweep();
  revive();
  await reopenIntents(context);
  expect([await generations(), (await archiveKeys(context)).length]).toEqual([[1, 2], 3]);
  expect(await rebuild(context)).toMatchObject({ ...NOTHING_LOST, adopted: 0, leftovers: 1 });

  const backup = onStoreOf(context, await cloneOf(db));
  await sweep();
  expect(await generations()).toEqual([2]);
  expect(await rebuild(backup)).toMatchObject({ ...NOTHING_LOST, notices: [] });
  expect([await standings(backup), await restored(backup)]).toEqual([{ a: "trimmed@2" }, whole]);
});
