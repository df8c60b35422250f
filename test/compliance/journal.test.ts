import { createHash } from "node:crypto";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import {
  archive,
  init,
  listJournal,
  pause,
  publishJournal,
  replay,
  restore,
  resume,
  search,
  verifyJournal,
} from "../../src/index.js";
import { journalText, tamper } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { appendEntries, eraseNotesOf, journalPage, rechained, sealJournal } from "../support/internals.js";
import { beforeUpload, note, storeText } from "../support/journal.js";
import { pathOf } from "../support/objects.js";
import { createDatabase, dumpRows, type TestDatabase } from "../support/postgres.js";
import { readOnlyUrl } from "../support/read-only.js";
import { onStoreOf } from "../support/recovery.js";
import { s3Target } from "../support/stores.js";

async function emptyJournal(overrides = {}) {
  const db = await createDatabase();
  const context = testContext(db, overrides);
  await init(context);
  return { db, context };
}

describe("tampering", () => {
  let db: TestDatabase;
  let context: Context;
  /** Its checks cannot copy the last two entries. */
  let auditor: Context;
  let copies: { path: string; bytes: Buffer }[];

  // Copies hold entries 1-4 and 5-8. Entries 9 and 10 are only sealed.
  beforeAll(async () => {
    ({ db, context } = await emptyJournal());
    for (let entry = 1; entry <= 10; entry++) {
      await note(context, `t${entry}`, `reason ${entry}`);
      // Too old for a check to wait until someone copies it.
      await tamper(db, "update journal set at = at - interval '1 minute' where seq is null");
      if (entry % 4 === 0) await publishJournal(context);
    }
    await sealJournal(context);
    auditor = onStoreOf(context, { url: await readOnlyUrl(db, "coldthread") });
    await db.admin("create table public.sound as table coldthread.journal");
    const paths = readdirSync(pathOf(context, "journal/chain")).map((name) => pathOf(context, `journal/chain/${name}`));
    copies = paths.sort().map((path) => ({ path, bytes: readFileSync(path) }));
  });

  afterEach(async () => {
    await tamper(db, "delete from journal; insert into journal overriding system value table public.sound");
    for (const { path, bytes } of copies) writeFileSync(path, bytes);
  });

  async function recompute() {
    const updates = (await rechained(context)).map(
      ({ was, seq, prev, hash }) =>
        `update journal set seq = ${seq}, prev = '\\x${prev}', hash = '\\x${hash}' where seq = ${was}`,
    );
    await tamper(db, updates.join(";"));
  }
  const sql = (text: string) => () => tamper(db, text);
  const editCopy = (at: number, edit: (text: string) => string) => () =>
    writeFileSync(copies[at].path, edit(copies[at].bytes.toString()));
  const swap = (a: number, b: number) =>
    sql(
      `update journal set seq = -seq where seq in (${a}, ${b}); update journal set seq = ${a + b} + seq where seq < 0`,
    );

  test("an untouched journal has no fault, and is not sound until all of it is copied", async () => {
    const verdict = { sound: false, faults: [], entries: 10, copies: 2, copiedThrough: 8, uncopied: 2 };
    expect(await verifyJournal(auditor)).toMatchObject(verdict);
  });

  test.each<[string, () => unknown, number, string]>([
    ...[
      "actor = 'other'",
      "case_name = 'other'",
      "action = 'other'",
      "at = at + '1 microsecond'",
      "thread_digest = null",
      `details = '{"x": 1}'`,
      "note = null, note_hash = null",
    ].map((change) => [change, sql(`update journal set ${change} where seq = 9`), 9, "edited"] as never),
    ["an edited entry that was copied", sql("update journal set actor = 'x' where seq = 3"), 3, "edited"],
    ["the first entry removed", sql("delete from journal where seq = 1"), 1, "removed"],
    ["an uncopied entry removed", sql("delete from journal where seq = 9"), 9, "removed"],
    ["copied entries reordered", swap(2, 6), 2, "reordered"],
    ["uncopied entries reordered", swap(9, 10), 9, "reordered"],
    ["a cut tail", sql("delete from journal where seq > 6"), 7, "cut"],
    ["an emptied table", sql("truncate journal"), 1, "cut"],
    ["a recomputed chain", () => sql("update journal set actor = 'x' where seq = 6")().then(recompute), 6, "rewritten"],
    ["a gap closed up", () => sql("delete from journal where seq = 2")().then(recompute), 2, "rewritten"],
    ["an edited note", sql("update journal set note = 'other' where seq = 5"), 5, "note-edited"],
    ["a removed note", sql("update journal set note = null, note_salt = null where seq = 5"), 5, "note-removed"],
    ["the first copy removed", () => rmSync(copies[0].path), 1, "copy-removed"],
    ["the last copy removed", () => rmSync(copies[1].path), 5, "copy-removed"],
    ["an edited copy", editCopy(1, (text) => text.replace(/tester(?=.*"seq":7)/, "nobody")), 7, "copy-edited"],
    ["a shortened copy", editCopy(1, (text) => text.replace(/.*\n$/, "")), 8, "copy-edited"],
    ["a copy with text added", editCopy(0, (text) => `${text}\n`), 1, "copy-edited"],
  ])("%s is found", async (_, change, entry, kind) => {
    await change();
    const verdict = await verifyJournal(auditor);
    expect(verdict).toMatchObject({ sound: false, firstBadEntry: entry });
    expect(verdict.faults[0]).toMatchObject({ entry, kind });
  });

  test("past the last copy, only a head that was noted shows a cut", async () => {
    const { head } = await verifyJournal(auditor);
    expect((await verifyJournal(auditor, { expect: head })).faults).toEqual([]);
    await tamper(db, "delete from journal where seq = 10");
    expect((await verifyJournal(auditor)).faults).toEqual([]);
    expect((await verifyJournal(auditor, { expect: head })).firstBadEntry).toBe(10);
  });

  test("the command exits with 5 and names the entry", async () => {
    await tamper(db, "update journal set actor = 'x' where seq = 3");
    const result = await runCli(["journal", "verify"], envOf(auditor));
    expect(result).toMatchObject({ code: 5, stderr: "coldthread: Journal entry 3 was edited.\n" });
  });

  test.each([
    "update coldthread.journal set actor = 'x'",
    "update coldthread.journal set note = 'x'",
    "update coldthread.journal set seq = null",
    "delete from coldthread.journal",
    "truncate coldthread.journal",
  ])("the trigger refuses: %s", async (statement) => {
    await expect(db.admin(statement)).rejects.toThrow(/append-only/);
  });

  test("a copy can be checked from the manual alone", () => {
    let prev = "0".repeat(64);
    const lines = copies.flatMap(({ bytes }) => bytes.toString().trimEnd().split("\n"));
    for (const line of lines) {
      const entry = JSON.parse(line);
      const hashed = line.replace(`"hash":"${entry.hash}",`, "");
      expect(entry).toMatchObject({ prev, hash: createHash("sha256").update(hashed).digest("hex") });
      prev = entry.hash;
    }
    expect(lines).toHaveLength(8);
    expect(lines.join()).not.toContain("reason");
  });

  test("pages follow one another in either direction, and filters narrow them", async () => {
    const seqs = async (filter, paging?) => {
      const { entries, next } = await journalPage(context, filter, paging);
      return [entries.map(({ seq }) => seq), next];
    };
    expect(await seqs({}, { limit: 5 })).toEqual([[1, 2, 3, 4, 5], 5]);
    expect(await seqs({}, { limit: 5, after: 5 })).toEqual([[6, 7, 8, 9, 10], null]);
    expect(await seqs({}, { limit: 2, after: 9, newestFirst: true })).toEqual([[8, 7], 7]);
    expect(await seqs({ threadIds: ["t3", "t7", "unknown"] })).toEqual([[3, 7], null]);
    const [, second] = (await journalPage(context)).entries;
    expect(await seqs({ digests: [second.thread.slice(0, 12)] })).toEqual([[2], null]);
    const none = [{ actor: "x" }, { case: "x" }, { actions: ["x"] }, { since: new Date(4e12) }, { until: new Date(0) }];
    for (const filter of none) expect(await seqs(filter)).toEqual([[], null]);
  });
});

test("an entry that commits late is chained late, and holds nobody up meanwhile", async () => {
  const { context } = await emptyJournal();
  await context.db.transaction(async (tx) => {
    await appendEntries(context, [{ action: "slow" }], tx);
    await appendEntries(context, [{ action: "quick" }]);
    await publishJournal(context);
  });
  await publishJournal(context);
  expect((await collect(listJournal(context))).map(({ action }) => action)).toEqual(["quick", "slow"]);
  expect(await verifyJournal(context)).toMatchObject({ sound: true, copiedThrough: 2 });
});

test.each(["folder", "bucket"])("publishers that overlap make one chain in a %s", async (kind) => {
  const { db, context } = await emptyJournal(kind === "bucket" ? { store: s3Target().url } : {});
  const publishers = [1, 2, 3, 4].map(() => testContext(db, { store: context.settings.store }));
  await appendEntries(context, Array(5001).fill({ action: "bulk" }));
  await Promise.all(
    publishers.map(async (publisher, number) => {
      for (let round = 0; round < 3; round++) {
        await note(publisher, `t${number}`, `round ${round}`);
        await publishJournal(publisher);
      }
    }),
  );
  expect(await verifyJournal(context)).toMatchObject({ sound: true, entries: 5013, copiedThrough: 5013, unsealed: 0 });
});

test("a copy that failed is written by the next publisher", async () => {
  const { context } = await emptyJournal();
  await pause(context, "incident");
  const broken = beforeUpload(context, "journal/chain/", () => Promise.reject(new Error("down")));
  await expect(publishJournal(broken)).rejects.toThrow("down");
  await resume(context);
  expect(await collect((await context.store()).list("journal/chain/"))).toEqual([]);
  await publishJournal(context);
  expect(await collect((await context.store()).list("journal/chain/"))).toHaveLength(2);
  expect(await verifyJournal(context)).toMatchObject({ sound: true, copies: 2, copiedThrough: 2 });
});

test("an erased note leaves the database and the store, even one that was on its way there", async () => {
  const { db, context } = await emptyJournal();

  await note(context, "gone", "secret one");
  await note(context, "kept", "harmless");
  await publishJournal(context);
  expect(storeText(context)).toContain("secret one");

  await note(context, "gone", "secret two");
  await publishJournal(
    beforeUpload(context, "threads/", async () => {
      await eraseNotesOf(context, "gone");
      await publishJournal(context);
    }),
  );
  const everything = storeText(context) + (await journalText(db));
  expect(everything).not.toContain("secret");
  expect(storeText(context)).toContain("harmless");
  expect((await verifyJournal(context)).sound).toBe(true);

  // The erasure excuses only the notes that came before it.
  await note(context, "gone", "a later one");
  await sealJournal(context);
  await tamper(db, "update journal set note = null where note = 'a later one'");
  expect((await verifyJournal(context)).faults).toMatchObject([{ entry: 5, kind: "note-removed" }]);
});

test("nothing is archived while the store's journal is ahead of the catalog", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await note(context, "b", "a hold that the backup lacks");
  await publishJournal(context);
  await agent.say("b", "hello");
  const before = await dumpRows(db);
  for (const loss of ["delete from journal where action = 'hold'", "delete from journal_copies where first_seq > 1"]) {
    await tamper(db, loss);
    await expect(archive(context, EVERYTHING)).rejects.toMatchObject({ exitCode: 4, message: /lacks/ });
    await expect(publishJournal(context)).rejects.toMatchObject({ exitCode: 4 });
  }
  expect(await dumpRows(db)).toEqual(before);
});

test("every change and reading is on record with its actor and case, and a policy only when it is new", async () => {
  const { db } = await databaseWith("a");
  const context = { ...testContext(db), author: { actor: "dana", case: "C-1" } };
  await archive(context, EVERYTHING);
  await archive(context, EVERYTHING);
  await replay(context, "a");
  await search(context, "hello", {}, { onHit() {} });
  await restore(context, { threadIds: ["a"] });
  await pause(context, "incident");
  await resume(context);
  const { retention } = context.settings;
  await archive({ ...context, settings: { ...context.settings, retention: { ...retention, keep: 1000 } } });

  const entries = await collect(listJournal(context, { actor: "dana", case: "C-1" }));
  expect(entries.map(({ action }) => action).join(" ")).toBe(
    "policy archive replay search search-hit restore pause resume policy",
  );
  expect(entries[0].details).toMatchObject({ olderThan: 0, include: "all", retention });
  expect(entries[8].details).toMatchObject({ retention: { keep: 1000 }, policy: { waiting: "never" } });
  expect(await verifyJournal(context)).toMatchObject({ sound: true, copiedThrough: 9 });
  const listed = await runCli(["journal", "list", "a", "--action", "Replay,restore", "--json"], envOf(context));
  expect(listed.lines()).toMatchObject([{ action: "replay", threadId: "a" }, { action: "restore" }]);
});
