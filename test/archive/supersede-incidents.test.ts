import { cpSync, rmSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { archive, expire, extend, forget, pause, rebuild, replay, restore, resume, verify } from "../../src/index.js";
import { daysAgo, STATEMENT, standings } from "../support/catalog.js";
import { EVERYTHING, idleSweep } from "../support/coldthread.js";
import { eraseNow } from "../support/compliance.js";
import { ARCHIVE_KEY, aroundStatement, aroundStore, THREAD_KEY } from "../support/interference.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { cloneOf, copyOfStore, onStoreOf } from "../support/recovery.js";
import { keepGenerations, returningUser } from "../support/returning.js";

const NOTHING_LOST = { damaged: 0, failed: 0, problems: [], inService: true };

/** A user whose every visit has left an archive that the next sweep will supersede. */
async function withGenerations(how: "archive" | "trim", count: number) {
  const user = await returningUser(how);
  const warm = await keepGenerations(user.context);
  for (let visits = 0; visits < count; visits++) await user.visit();
  warm();
  return user;
}

/** The next superseding commits, and its process never learns of it. */
function loseAnswerToSuperseding() {
  const lose = (run) => run().then(() => Promise.reject(new Error("The connection was lost")));
  aroundStatement(STATEMENT.commit, lose, STATEMENT.dropArchives);
}

test("a fold that was given up does not keep an erasure pending", async () => {
  const { db, context } = await withGenerations("trim", 2);
  const [keys, operator] = [await archiveKeys(context), onStoreOf(context, db)];
  const takeOff = await aroundStore(context, "download", ARCHIVE_KEY, async (run, key) => {
    if (!keys.includes(key)) await pause(operator, "incident");
    return run();
  });
  await archive(context, { ...EVERYTHING, mode: "trim" });
  takeOff();
  await resume(operator);
  expect(await archiveKeys(context)).toEqual(keys);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
});

test("a clean-up removes a superseded archive only once the store's journal says why", async () => {
  const { db, context, whole, visit, restored } = await returningUser("archive");
  await visit();
  const backup = onStoreOf(context, await cloneOf(db));
  loseAnswerToSuperseding();
  let storeAtCrash = "";
  await aroundStore(context, "remove", THREAD_KEY, async (run) => {
    await run();
    storeAtCrash = copyOfStore(context);
  });
  await visit();
  const recovered = onStoreOf(context, { url: backup.settings.databaseUrl }, { store: storeAtCrash });
  expect(await rebuild(recovered)).toMatchObject(NOTHING_LOST);
  expect(await restored(recovered)).toEqual(whole);
});

test("a copy during a pause leaves the superseded archives that are still in the store", async () => {
  const { db, context } = await withGenerations("archive", 2);
  const [keys, operator] = [await archiveKeys(context), onStoreOf(context, db)];
  const pauseAndDie = async (run) => {
    await run();
    await pause(operator, "incident");
    throw new Error("The connection was lost");
  };
  aroundStatement(STATEMENT.commit, pauseAndDie, STATEMENT.dropArchives);
  await idleSweep(context);
  await archive(context, { ...EVERYTHING, mode: "copy" });
  expect(await archiveKeys(context)).toEqual(keys);
  await resume(operator);
  await idleSweep(context);
  expect(await archiveKeys(context)).toEqual(keys.slice(1));
});

test("an older store that has a chain of trims, and not their fold, has lost nothing", async () => {
  // More than one fold takes, so that the lost fold replaced another.
  const count = 5;
  const { db, context, whole, visit, generations, restored } = await withGenerations("trim", count);
  const older = onStoreOf(context, db, { store: copyOfStore(context) });
  await idleSweep(context);
  expect(await generations()).toEqual([count]);
  expect(await rebuild(older)).toMatchObject({ damaged: 0, failed: 0, adopted: count, inService: true });
  expect([await standings(older), await restored(older)]).toEqual([{ a: `trimmed@${count}` }, whole]);
  await visit(older);
  expect([await restored(older), (await verify(older)).damaged]).toEqual([whole, 0]);
});

test.each(["a parent is gone too", "it was extended"])("a lost fold stays damaged if %s", async (cause) => {
  const { db, context } = await withGenerations("trim", 2);
  const [first] = await archiveKeys(context);
  const older = onStoreOf(context, db, { store: copyOfStore(context) });
  await idleSweep(context);
  if (cause === "a parent is gone too") rmSync(pathOf(older, first));
  else await extend(context, { threadIds: ["a"], until: daysAgo(-9000), reason: "audit" });
  expect(await rebuild(older)).toMatchObject({ damaged: 1 });
});

test("an archive that an older store put back into use outlasts its lost successor, in every rebuild", async () => {
  const { db, context, agent, visit, generations, restored } = await returningUser("archive");
  await visit();
  const store = copyOfStore(context);
  await visit();
  const older = onStoreOf(context, db, { store, retention: { thenDelete: true, grace: "0s" } });
  expect(await rebuild(older)).toMatchObject({ adopted: 1, damaged: 1 });
  await restore(older, { threadIds: ["a"], generation: 1 });
  await agent.say("a", "Back again");
  await archive(older, { ...EVERYTHING, mode: "trim" });
  await db.admin("update coldthread.archives set retain_until = $1 where generation < 3", [daysAgo(1)]);
  expect(await expire(older)).toMatchObject({ expired: 1, kept: { continued: 1 } });
  const rows = await restored(older, { generation: 1 });
  await rebuild(older);
  expect(await generations(older)).toEqual([1, 3]);
  expect(await restored(older, { generation: 1 })).toEqual(rows);
});

test("a generation that a copy of the store brings back, across a gap, is of the same conversation", async () => {
  const { context, agent, visit, sweep } = await returningUser("trim");
  await visit();
  const copy = copyOfStore(context, "threads");
  await visit();
  await visit();
  const { steps } = await replay(context, "a");
  cpSync(fileURLToPath(copy), pathOf(context, ""), { recursive: true });
  expect(await rebuild(context)).toMatchObject({ ...NOTHING_LOST, adopted: 1 });
  expect((await replay(context, "a")).steps).toHaveLength(steps.length);

  await forget(context, "a");
  await agent.say("a", "A new chat");
  await sweep();
  const { failures } = await restore(context, { threadIds: ["a"], generation: 1, as: "b" });
  expect(failures).toMatchObject([{ message: expect.stringMatching(/deleted by its user/) }]);
});

test("an erasure reaches a trimmed copy of a generation that has been superseded since", async () => {
  const { context, visit } = await returningUser("trim");
  await visit();
  await restore(context, { threadIds: ["a"], as: "copy" });
  await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["copy"] });
  await visit();
  const receipts = await eraseNow(context, "a");
  expect(receipts).toMatchObject([{ remains: { copies: [] } }, { threadId: "copy", outcome: "erased" }]);
});
