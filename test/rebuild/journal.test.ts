import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { init, listJournal, pause, publishJournal, rebuild, resume, verifyJournal } from "../../src/index.js";
import { newKey } from "../support/age.js";
import { CATALOG_SQL, deleteEntry, forgeActor } from "../support/catalog.js";
import { collect, testContext } from "../support/coldthread.js";
import { copyJournal, eraseNotesOf, sealJournal } from "../support/internals.js";
import { filesUnder, note, storeText } from "../support/journal.js";
import { pathOf } from "../support/objects.js";
import { createDatabase } from "../support/postgres.js";
import { cloneOf } from "../support/recovery.js";

/** Three copies, each of one entry with a note. */
async function published(overrides = {}) {
  const db = await createDatabase();
  const context = testContext(db, overrides);
  await init(context);
  for (const name of ["one", "two", "three"]) {
    await note(context, name, `reason ${name}`);
    await publishJournal(context);
  }
  const on = (other, settings = overrides) => testContext(other, { ...settings, store: context.settings.store });
  return { db, context, on, copies: filesUnder(pathOf(context, "journal/chain")).sort() };
}

const told = async (context) => (await collect(listJournal(context))).map(({ note, action }) => note ?? action);
const OF_A_REBUILD = ["take over", "journal-recovered", "rebuild"];

test("an empty database gets the same chain and its reasons from an encrypted store, and carries it on", async () => {
  const { context, on } = await published({ ageIdentityFile: (await newKey()).file });
  await pause(context, "an incident");
  await publishJournal(context);
  const before = await collect(listJournal(context));
  expect(storeText(context)).not.toMatch(/reason|incident|tester/);

  const empty = await createDatabase();
  expect(await rebuild(on(empty, {}))).toMatchObject({ journal: null, inService: false, problems: [{ code: "key" }] });
  const heir = on(empty);
  expect(await rebuild(heir)).toMatchObject({
    journal: { recovered: 4 },
    foreign: 0,
    problems: [],
    notices: [expect.stringMatching(/^Pauses/)],
  });
  expect((await collect(listJournal(heir))).slice(0, 4)).toEqual(before);
  expect(await verifyJournal(heir)).toMatchObject({ sound: true, entries: 8, copiedThrough: 8 });
  expect((await rebuild(heir)).journal).toMatchObject({ recovered: 0, resealed: 0 });
  await init(heir);
});

test("the pauses that were never lifted stand again after each loss of the database", async () => {
  const { context, on } = await published();
  await resume(context, await pause(context, "over"));
  await pause(context, "db slow");
  const { pauses } = await pause(context, "Legal: preserve everything");
  await publishJournal(context);

  const heir = on(await createDatabase());
  await rebuild(heir);
  const [slow, legal] = pauses.map(({ by, reason }) => ({ by, reason }));
  // The new numbers start at 1 again, which was once another pause's.
  expect(await resume(heir, { pauseId: 1 })).toMatchObject({ lifted: slow, pauses: [legal] });
  await publishJournal(heir);

  const next = on(await createDatabase());
  await rebuild(next);
  expect(await resume(next)).toMatchObject({ lifted: legal, paused: false });
});

test("an old backup keeps its own entries, gains the store's, repeats none, and obeys a later erasure", async () => {
  const { db, context, on } = await published();
  await note(context, "four", "unsealed in the backup");
  const backup = on(await cloneOf(db));

  const original = on(db);
  await eraseNotesOf(original, "two");
  await note(original, "five", "after the backup");
  await publishJournal(original);
  for (const text of ["own 1", "own 2", "own 3"]) await note(backup, "six", text);
  await sealJournal(backup);

  expect((await rebuild(backup)).journal).toMatchObject({ recovered: 2, resealed: 3, lostNotes: 0 });
  expect(await told(backup)).toEqual([
    ...["reason one", "hold", "reason three", "unsealed in the backup", "notes-erased", "after the backup"],
    ...["own 1", "own 2", "own 3", ...OF_A_REBUILD],
  ]);
  expect(await verifyJournal(backup)).toMatchObject({ sound: true, copiedThrough: 12 });
  expect(storeText(backup)).not.toContain("reason two");
  await expect(backup.db.query(CATALOG_SQL.emptyJournal)).rejects.toThrow(/append-only/);
});

test("an entry that the backup caught unsealed takes its place in the store's chain", async () => {
  const { db, context, on } = await published();
  await note(context, "four", "once");
  const backup = on(await cloneOf(db));
  await publishJournal(on(db));
  await rebuild(backup);
  expect((await told(backup)).slice(3)).toEqual(["once", "take over", "rebuild"]);
  expect((await verifyJournal(backup)).sound).toBe(true);
});

test("each side mends what the other has lost, on the record", async () => {
  const { db, context, copies } = await published();
  await deleteEntry(db, 3);
  await forgeActor(db, 1, "forged");
  rmSync(copies[1]);
  expect((await rebuild(context)).journal).toMatchObject({ recovered: 2, resealed: 1, recopied: 1, missing: 0 });
  expect((await verifyJournal(context)).sound).toBe(true);
  expect(await collect(listJournal(context, { actor: "forged" }))).toMatchObject([{ seq: 4 }]);
});

test("what both sides have lost is reported, and stops neither the rebuild nor later sweeps", async () => {
  const { context, on, copies } = await published();
  writeFileSync(copies[2], "rubbish");
  const noteFile = filesUnder(pathOf(context, "threads")).find((path) => readFileSync(path).includes("reason one"));
  writeFileSync(noteFile, readFileSync(noteFile, "utf8").replace("reason one", "forged"));
  const heir = on(await createDatabase());
  expect(await rebuild(heir)).toMatchObject({
    inService: true,
    journal: { missing: 1, lostNotes: 1 },
    problems: [{ exitCode: 5 }],
  });
  expect((await told(heir)).slice(0, 2)).toEqual(["hold", "reason two"]);
  expect((await verifyJournal(heir)).faults).toMatchObject([{ entry: 3, kind: "removed" }]);
  await init(heir);
});

test("of two histories in one store, the longer is taken and the other is reported", async () => {
  const { db, on } = await published();
  const [rival, original] = [on(await cloneOf(db)), on(db)];
  await note(rival, "x", "rival");
  await copyJournal(rival);
  await note(original, "x", "first");
  await copyJournal(original);
  await note(original, "x", "second");
  await copyJournal(original);
  const heir = on(await createDatabase());
  expect((await rebuild(heir)).journal).toMatchObject({ recovered: 5, strayCopies: 1 });
  expect((await told(heir)).slice(3, 5)).toEqual(["first", "second"]);
  expect((await verifyJournal(heir)).firstBadEntry).toBe(4);
  await init(heir);
});
