import { cpSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import {
  expire,
  forget,
  init,
  list,
  listJournal,
  pause,
  publishJournal,
  rebuild,
  restore,
  verifyJournal,
} from "../../src/index.js";
import { deleteEntry, standings, tamper } from "../support/catalog.js";
import { collect, testContext } from "../support/coldthread.js";
import { archiveOnly, rebuiltElsewhere } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { appendEntries, copyJournal, dropOldEntries, sealJournal } from "../support/internals.js";
import { actionsInTable, copyFiles, entriesOf, leaveToStore, note } from "../support/journal.js";
import { pathOf } from "../support/objects.js";
import { createDatabase } from "../support/postgres.js";
import { cloneOf, onStoreOf } from "../support/recovery.js";
import { temporaryFolder } from "../support/stores.js";

const batchOf = (action: string) => [1, 2, 3].map((n) => ({ action, details: { n } }));

/** Two copies, each of a batch of three and a hold. */
async function published() {
  const db = await createDatabase();
  const context = testContext(db);
  await init(context);
  for (const action of ["archive", "replay"]) {
    await appendEntries(context, batchOf(action));
    await note(context, "a", `after ${action}`);
    await publishJournal(context);
  }
  return { db, context };
}

async function expectSound(context: Context) {
  expect(await verifyJournal(context)).toMatchObject({ sound: true, faults: [] });
}

test("an empty database gets the whole journal and its pauses, and leaves old entries in the store", async () => {
  const { context } = await published();
  await pause(context, "an incident");
  await leaveToStore(context);
  const before = await collect(listJournal(context));
  const heir = await rebuiltElsewhere(context);
  expect(heir.report).toMatchObject({
    journal: { recovered: 1009, missing: 0 },
    notices: [expect.stringMatching(/^Pauses/)],
  });
  expect((await actionsInTable(heir.context)).slice(0, 4)).toEqual(["hold", "hold", "pause", "search"]);
  expect((await collect(listJournal(heir.context))).slice(0, 1009)).toEqual(before);
  await expectSound(heir.context);
  expect((await rebuild(context)).journal).toMatchObject({ recovered: 3, resealed: 0, missing: 0 });
});

test("an old backup learns of an expiry, and of a deleted chat's restore, from old entries", async () => {
  const { db } = await databaseWith("expired", "taken back");
  const context = testContext(db);
  const brief = () => onStoreOf(context, db, { retention: { keep: "1ms", grace: "1ms", thenDelete: true } });
  await archiveOnly(brief(), "expired");
  await forget(context, "taken back");
  const backup = onStoreOf(context, await cloneOf(db));
  const original = onStoreOf(context, db);
  expect(await expire(brief())).toMatchObject({ expired: 1 });
  await restore(original, { threadIds: ["taken back"], evenIfForgotten: true });
  await archiveOnly(original, "taken back");
  await restore(original, { threadIds: ["taken back"] });
  await leaveToStore(original);
  expect(await actionsInTable(original)).not.toContain("expire");
  expect((await actionsInTable(original)).filter((action) => action === "restore")).toHaveLength(2);

  expect(await rebuild(backup)).toMatchObject({ problems: [] });
  expect(new Set((await collect(list(backup))).map(({ threadId }) => threadId))).toEqual(new Set(["taken back"]));
  expect(await standings(backup)).not.toHaveProperty("expired");
  await expectSound(backup);
});

test("the store mends a removed hold and a forged index", async () => {
  const { db, context } = await published();
  await leaveToStore(context);
  await deleteEntry(db, 4);
  await tamper(db, "update journal_copies set terms = '{}' where first_seq = 5");
  expect((await rebuild(context)).journal).toMatchObject({ recovered: 1, resealed: 0, missing: 0 });
  await expectSound(context);
});

test("a store that went back in time has lost old entries for good, and that stays on record", async () => {
  const { context } = await published();
  const older = temporaryFolder();
  cpSync(pathOf(context, ""), older, { recursive: true });
  await appendEntries(context, batchOf("drill"));
  await note(context, "b", "kept in Postgres");
  await appendEntries(context, [{ action: "drill" }]);
  await leaveToStore(context);
  const { head } = await verifyJournal(context);
  rmSync(pathOf(context, ""), { recursive: true });
  cpSync(older, pathOf(context, ""), { recursive: true });

  await expect(entriesOf(context, "drill")).rejects.toMatchObject({ exitCode: 5 });
  expect(await rebuild(context)).toMatchObject({
    journal: { missing: 4, resealed: 0, recopied: 2 },
    problems: [{ exitCode: 5 }],
  });
  const { faults } = await verifyJournal(context, { expect: head });
  expect(faults.map(({ entry }) => entry).filter((entry) => entry > 13)).toEqual([]);
  expect(faults[0]).toMatchObject({ entry: 9, kind: "removed" });
  expect(await entriesOf(context, "archive", "replay")).toHaveLength(6);
  await init(context);

  const heir = await rebuiltElsewhere(context);
  expect(heir.report.journal).toMatchObject({ missing: 4 });
  expect((await entriesOf(heir.context, "hold")).at(-1)).toMatchObject({ seq: 12, note: "kept in Postgres" });
});

test("a rebuild saves what is left of a damaged copy, and the rest once it is put back", async () => {
  const { context } = await published();
  await leaveToStore(context);
  const [file] = copyFiles(context);
  const text = readFileSync(file, "utf8");
  writeFileSync(file, text.replace("tester", "nobody"));
  expect((await rebuild(context)).journal).toMatchObject({ missing: 1 });
  expect(await entriesOf(context, "archive")).toMatchObject([{ seq: 2 }, { seq: 3 }]);
  writeFileSync(file, text);
  expect((await rebuild(context)).journal).toMatchObject({ recovered: 1, missing: 0 });
  await expectSound(context);
});

test.each(["unsealed", "sealed otherwise"])("a batch that a backup has %s is in the journal once", async (how) => {
  const { db, context } = await published();
  await appendEntries(context, batchOf("drill"));
  const [backup, original] = [onStoreOf(context, await cloneOf(db)), onStoreOf(context, db)];
  await publishJournal(original);
  await note(original, "b", "after the backup");
  await publishJournal(original);
  await appendEntries(backup, batchOf("heal"));
  if (how !== "unsealed") await sealJournal(backup);
  expect((await rebuild(backup)).journal).toMatchObject({ recovered: 1, resealed: how === "unsealed" ? 0 : 3 });
  expect((await entriesOf(backup, "drill", "heal")).map(({ seq }) => seq)).toEqual([9, 10, 11, 13, 14, 15]);
  await expectSound(backup);
});

test("entries that were dropped from the shorter of two histories join the longer", async () => {
  const { db, context } = await published();
  const [rival, original] = [onStoreOf(context, await cloneOf(db)), onStoreOf(context, db)];
  await appendEntries(original, batchOf("drill"));
  await publishJournal(original);
  await note(original, "b", "the original's last");
  await publishJournal(original);
  await dropOldEntries(original, { keep: 1 });
  expect(await actionsInTable(original)).not.toContain("batch");
  await appendEntries(rival, [...batchOf("heal"), ...batchOf("heal")]);
  await copyJournal(rival);

  expect((await rebuild(original)).journal).toMatchObject({ recovered: 6, resealed: 4, missing: 0, strayCopies: 2 });
  expect(await entriesOf(original, "drill", "heal")).toHaveLength(9);
});
