import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import { expect, test } from "vitest";
import { archive, forget, init, rebuild, restore, show, verify } from "../../src/index.js";
import { rehydrating } from "../../src/langgraph/index.js";
import { ageIntents, hasCatalog, STATEMENT, standings } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { beforeStatement, failStore } from "../support/interference.js";
import { archiveKeys, pathOf, RUINS, saltOf } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { abandonUpload, catalogOf, copyOfStore, onStoreOf } from "../support/recovery.js";
import { keepGenerations } from "../support/returning.js";

/** Threads that were archived by a database that is now lost, and an empty database on the same store. */
async function afterLoss(...threadIds: string[]) {
  const { db, agent, saver } = await databaseWith(...threadIds);
  const lost = testContext(db);
  await archive(lost, EVERYTHING);
  const empty = await createDatabase();
  return { db, agent, saver, lost, empty, context: onStoreOf(lost, { url: empty.ownerUrl }) };
}

test("with only the store left, an empty database gets the same catalog, and the runtime carries on", async () => {
  const { db, agent, lost, empty, context } = await afterLoss("a", "b");
  await restore(lost, { all: true });
  await agent.say("a", "a refund, please");
  const before = await dumpRows(db);
  await archive(lost, EVERYTHING);

  expect(await rebuild(context)).toMatchObject({ adopted: 2, tookOver: true, inService: true, problems: [] });
  expect(await catalogOf(context)).toEqual(await catalogOf(lost));
  expect(await rebuild(context)).toMatchObject({ archives: 2, adopted: 0, tookOver: false, problems: [] });
  expect(await restore(context, { all: true })).toMatchObject({ restored: 2 });
  expect(await dumpRows(empty)).toEqual(before);
  const revived = supportAgent(await openSaver(empty));
  await revived.answer("a", "yes");
  expect((await revived.transcript("a")).at(-1)).toBe("Done: a refund, please (approval: yes)");
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 2, failed: 0 });
});

test("a lost marker comes back from a claim, or from the catalog", async () => {
  const { lost, context } = await afterLoss("a");
  const marker = readFileSync(pathOf(lost, "coldthread.json"));
  rmSync(pathOf(lost, "coldthread.json"));
  expect(await rebuild(context)).toMatchObject({ adopted: 1, saltLost: false });
  expect(readFileSync(pathOf(lost, "coldthread.json"))).toEqual(marker);
  for (const key of ["coldthread.json", "claims"]) rmSync(pathOf(lost, key), { recursive: true });
  expect(await rebuild(context)).toMatchObject({ saltLost: false, problems: [] });
  expect(readFileSync(pathOf(lost, "coldthread.json"))).toEqual(marker);
});

test("with the archives alone the salt is new, and a thread under two digests survives a second loss", async () => {
  const { lost, empty } = await afterLoss("a", "b", "c");
  await forget(lost, "c");
  const context = testContext({ url: empty.ownerUrl }, { store: copyOfStore(lost, "threads") });
  expect(await rebuild(context)).toMatchObject({ adopted: 3, saltLost: true, problems: [] });
  expect(saltOf(context)).not.toBe(saltOf(lost));
  await restore(context, { threadIds: ["a"] });
  await supportAgent(await openSaver(empty)).say("a", "again");
  await archive(context, EVERYTHING);
  await forget(context, "b");

  const third = onStoreOf(context, await createDatabase());
  expect(await rebuild(third)).toMatchObject({ adopted: 4, saltLost: false, problems: [] });
  expect(await standings(third)).toEqual({ a: "archived@2", b: "forgotten@1", c: "forgotten@1" });
});

test("a store with nothing in it, or with none of the catalog's archives, is refused untouched", async () => {
  const { db, lost, empty } = await afterLoss("a");
  await expect(rebuild(testContext(empty))).rejects.toMatchObject({ exitCode: 2 });
  expect(await hasCatalog(empty)).toBe(false);
  const other = testContext(empty);
  await init(other);
  await expect(rebuild(onStoreOf(other, db))).rejects.toMatchObject({ exitCode: 4 });
  await init(other);
  await init(lost);
});

test("damaged and foreign objects are reported, stop nothing, and never let an older generation pass", async () => {
  const { agent, lost, context } = await afterLoss("sound", "newest", "swapped");
  await keepGenerations(lost);
  await restore(lost, { threadIds: ["newest"] });
  await agent.say("newest", "again");
  await archive(lost, EVERYTHING);
  const [newest, swapped, sound] = await Promise.all(["newest", "swapped", "sound"].map((id) => show(lost, id)));
  const intact = readFileSync(pathOf(lost, newest.key));
  writeFileSync(pathOf(lost, newest.key), "rubbish");
  RUINS["another thread's object"](pathOf(lost, swapped.key), pathOf(lost, sound.key));
  writeFileSync(pathOf(lost, "threads/.DS_Store"), "");

  const { code, stdout, stderr } = await runCli(["rebuild"], envOf(context));
  expect(code).toBe(5);
  expect(stdout).toMatch(/Found 4 archives in .*, and added 2 .*left alone: 1\.\nDamaged or missing: 2\./s);
  for (const { key } of [newest, swapped]) expect(stderr).toContain(key);
  expect(await standings(context)).toEqual({ sound: "archived@1", newest: "archived@2" });
  const restored = await restore(context, { all: true });
  expect(restored).toMatchObject({ restored: 1, failures: [{ threadId: "newest", exitCode: 5 }] });

  writeFileSync(pathOf(lost, newest.key), intact);
  rmSync(pathOf(lost, swapped.key));
  expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
  expect(await show(context, "newest")).toMatchObject({ sha256: newest.sha256, damage: null });
});

test("an archive that the catalog pins is reported when it is missing or rewritten, and keeps its digest", async () => {
  const { lost } = await afterLoss("missing", "rewritten");
  const [missing, rewritten] = await Promise.all(["missing", "rewritten"].map((id) => show(lost, id)));
  // The same thread id and generation under the same salt, with other content.
  const { db: elsewhere, agent } = await databaseWith();
  // Long enough that the two archives cannot be of one size by chance: only `verify` would then read the object.
  await agent.say("rewritten", `something else entirely: ${Array.from({ length: 1000 }, (_, n) => n * n)}`);
  const forger = testContext(elsewhere, { store: copyOfStore(lost, "coldthread.json") });
  await rebuild(forger);
  await archive(forger, EVERYTHING);
  cpSync(pathOf(forger, (await show(forger, "rewritten")).key), pathOf(lost, rewritten.key));
  rmSync(pathOf(lost, missing.key));

  expect(await rebuild(lost)).toMatchObject({ adopted: 0, damaged: 2, problems: [{ exitCode: 5 }, { exitCode: 5 }] });
  expect(await show(lost, "rewritten")).toMatchObject({ sha256: rewritten.sha256, damage: expect.any(String) });
});

test("of two objects that claim a generation, one is a leftover only if the other has its every row", async () => {
  const { db, agent, saver } = await databaseWith("grown", "replaced");
  const lost = testContext(db);
  await abandonUpload(lost, "grown");
  await abandonUpload(lost, "replaced");
  await agent.say("grown", "more");
  await saver.deleteThread("replaced");
  await agent.say("replaced", "another chat");
  const before = await dumpRows(db);
  await archive(lost, EVERYTHING);

  const empty = await createDatabase();
  const context = onStoreOf(lost, { url: empty.ownerUrl });
  const report = await rebuild(context);
  expect(report).toMatchObject({ archives: 4, adopted: 3, leftovers: 1, problems: [] });
  expect(report.notices).toEqual([expect.stringContaining("is now generation 2")]);
  await restore(context, { all: true });
  expect(await dumpRows(empty)).toEqual(before);
  await restore(context, { threadIds: ["replaced"], generation: 2, as: "earlier" });
  expect((await supportAgent(await openSaver(empty)).transcript("earlier"))[0]).toBe("hello from replaced");

  await ageIntents(context);
  expect(await idleSweep(context)).toMatchObject({ leftovers: 1 });
  expect(await verify(context)).toMatchObject({ checked: 3, damaged: 0 });
  expect(await archiveKeys(context)).toHaveLength(3);
});

test("until a stopped rebuild has been run again, sweeps are refused and no thread passes for new", async () => {
  const { empty, context } = await afterLoss("a");
  const saver = rehydrating(await openSaver(empty), {
    settings: { databaseUrl: empty.ownerUrl, store: context.settings.store },
  });
  onCleanup(() => saver.close());
  beforeStatement(STATEMENT.recordThreads, () => Promise.reject(new Error("killed")));
  await expect(rebuild(context)).rejects.toThrow("killed");
  await expect(archive(context, EVERYTHING)).rejects.toThrow("being rebuilt");
  await expect(supportAgent(saver).transcript("a")).rejects.toThrow("being rebuilt");

  expect(await rebuild(context)).toMatchObject({ adopted: 1, inService: true });
  expect((await supportAgent(saver).transcript("a"))[0]).toBe("hello from a");
});

test("an object that is out of reach keeps the catalog out of service, unless that is accepted", async () => {
  const { lost, context } = await afterLoss("a", "b");
  const { key } = await show(lost, "a");
  await failStore(context, "download", new RegExp(`^${key}$`));
  const report = await rebuild(context);
  expect(report).toMatchObject({ adopted: 1, failed: 1, inService: false, problems: [{ key, exitCode: 1 }] });
  expect(await rebuild(context, { partial: true })).toMatchObject({ failed: 1, inService: true });
});

test("over several pages, with two rebuilds at once, every archive is found and a missing one noticed", async () => {
  const { db, lost, context } = await afterLoss();
  await db.query(
    `insert into checkpoint_blobs select 't' || n, '', 'c', '1', 'json', '1' from generate_series(1, 210) n`,
  );
  await archive(lost, EVERYTHING);
  const keys = await archiveKeys(lost);
  const stray = pathOf(lost, "threads/00/notes.txt");
  mkdirSync(dirname(stray), { recursive: true });
  writeFileSync(stray, "");

  const reports = await Promise.all([rebuild(context), rebuild(context)]);
  expect(reports).toMatchObject([{ archives: 210, foreign: 1, problems: [] }, { problems: [] }]);
  expect(await catalogOf(context)).toEqual(await catalogOf(lost));
  for (const at of [0, 200, 209]) rmSync(pathOf(lost, keys[at]));
  expect(await rebuild(context)).toMatchObject({ archives: 207, damaged: 3 });
});
