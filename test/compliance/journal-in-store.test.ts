import { randomBytes } from "node:crypto";
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import {
  archive,
  init,
  listJournal,
  pause,
  publishJournal,
  replay,
  report,
  restore,
  resume,
  verifyJournal,
} from "../../src/index.js";
import { newKey } from "../support/age.js";
import { deleteEntry, forgeActor, tamper } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, idleSweep, testContext } from "../support/coldthread.js";
import { eraseNow, hold, release, wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { beforeEachQuery } from "../support/interference.js";
import {
  appendEntries,
  copyAsService,
  copyJournalAfter,
  dropOldEntries,
  ENTRIES_KEPT,
  eraseNotesOf,
  journalPage,
  renderReport,
} from "../support/internals.js";
import { actionsInTable, appendNewer, copyFiles, leaveToStore, note, storeText } from "../support/journal.js";
import { createDatabase, type TestDatabase } from "../support/postgres.js";
import { readOnlyUrl } from "../support/read-only.js";
import { cloneOf, onStoreOf } from "../support/recovery.js";
import { folderTarget, s3Target, temporaryFolder } from "../support/stores.js";

const on = (threadId: string, action = "replay") => ({ action, thread: { schema: "public", threadId } });

async function emptyJournal(overrides = {}) {
  const db = await createDatabase();
  const context = testContext(db, overrides);
  await init(context);
  return { db, context };
}

/** The same context, and the keys of the journal's copies that it downloads or lists. */
function countingReads(context: Context) {
  const reads: string[] = [];
  async function store() {
    const real = await context.store();
    const download: typeof real.download = (object) => {
      if (object.key.startsWith("journal/chain/")) reads.push(object.key);
      return real.download(object);
    };
    async function* list(prefix: string) {
      for await (const object of real.list(prefix)) {
        if (prefix.startsWith("journal/")) reads.push(object.key);
        yield object;
      }
    }
    return Object.assign(Object.create(real), { download, list });
  }
  return { reads, counted: { ...context, store } };
}

/** A Date has no microseconds, so it must share its millisecond with no entry. */
async function timeBetweenEntries(db: TestDatabase): Promise<Date> {
  await db.query("select pg_sleep(0.002)");
  return (await db.query("select statement_timestamp() as now, pg_sleep(0.002)"))[0].now;
}

test("a sweep drops old entries, and lists, reports, bundles and erasures are as they were", async () => {
  const { db } = await databaseWith("a", "b", "secret-id");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await replay(context, "a");
  await restore(context, { threadIds: ["b"] });
  await hold(context, "secret-id");
  await release(context, "secret-id");
  await appendNewer(context);
  const [entries, { sections }] = [await collect(listJournal(context)), await report(context)];

  await idleSweep(context);
  expect(await actionsInTable(context)).toEqual(["policy", "hold", "release", "batch", "batch", "policy"]);
  expect((await collect(listJournal(context))).slice(0, -1)).toEqual(entries);
  expect((await report(context)).sections).toMatchObject({ archived: sections.archived, read: sections.read });
  expect(await verifyJournal(context, { expect: entries[2] })).toMatchObject({ sound: true, entries: 1009 });

  const out = join(temporaryFolder(), "bundle");
  expect(await runCli(["export", "a", "--out", out], envOf(context))).toMatchObject({ code: 0 });
  const lines = readFileSync(join(out, "threads/0001-a/journal.jsonl"), "utf8").trim().split("\n");
  expect(lines.map((line) => JSON.parse(line).action)).toEqual(["archive", "replay", "export"]);

  await eraseNow(context, "secret-id");
  expect(storeText(context) + (await wholeDump(db))).not.toMatch(/secret-id|court order/);
  const archived = await collect(listJournal(context, { actions: ["archive"] }));
  expect(archived.map(({ threadId }) => threadId).sort()).toEqual(["a", "b", null]);
  expect((await verifyJournal(context)).sound).toBe(true);
});

test("a batch's entries take under 120 bytes each in Postgres, dead rows and indexes included", async () => {
  const { db, context } = await emptyJournal();
  const room = async () =>
    Number((await db.admin("select pg_total_relation_size('coldthread.journal') as bytes"))[0].bytes);
  const hex = (bytes: number) => randomBytes(bytes).toString("hex");
  const archived = (digest: string) => ({
    action: "archive",
    thread: { digest },
    details: { generation: 1, key: `threads/${digest}/000001-${hex(8)}.tar.zst`, sha256: hex(32) },
  });
  const addBatch = async () => {
    await appendEntries(
      context,
      Array.from({ length: 200 }, () => archived(hex(32))),
    );
    await publishJournal(context);
  };
  await addBatch();
  const before = await room();
  for (let batch = 0; batch < 10; batch++) await addBatch();
  expect(((await room()) - before) / 2000).toBeLessThan(120);
});

test("a service drops them too, but not during a pause, and a clone never", async () => {
  const { db, context } = await emptyJournal();
  await appendEntries(context, [on("a")]);
  await pause(context, "the store is in doubt");
  await leaveToStore(context);
  expect(await actionsInTable(context)).toContain("replay");
  await resume(context);
  await publishJournal(context);

  const clone = onStoreOf(context, await cloneOf(db));
  await dropOldEntries(clone);
  expect(await actionsInTable(clone)).toContain("replay");

  const service = onStoreOf(context, db);
  copyJournalAfter(service, 1);
  onCleanup(copyAsService(service));
  await appendEntries(service, [{ action: "search" }]);
  await expect.poll(() => actionsInTable(service), { timeout: 20_000 }).not.toContain("replay");
});

test("any filter and paging gives what it gave before the entries were dropped", async () => {
  const { context } = await emptyJournal();
  let seed = 18;
  const below = (limit: number) => {
    seed = (seed * 48_271) % 2_147_483_647;
    return seed % limit;
  };
  const pick = <T>(...items: T[]) => items[below(items.length)];
  for (let round = 0; round < 110; round++) {
    const author = { actor: pick("ann", "bo"), case: pick(undefined, undefined, "C-1") };
    const actions = pick(["archive", "trim"], ["replay"], ["restore", "hold"]);
    const entries = Array.from({ length: pick(1, 1, 2, 9) }, () => on(`t${below(40)}`, pick(...actions)));
    await appendEntries({ ...context, author }, entries);
    if (round % 3 > 0) await publishJournal(context);
  }
  const all = await collect(listJournal(context));
  await dropOldEntries(context, { keep: 30 });
  expect(new Set((await actionsInTable(context)).slice(0, -30))).toEqual(new Set(["hold"]));

  const seqs = (entries) => entries.map(({ seq }) => seq);
  expect(await collect(listJournal(context, {}, { newestFirst: true }))).toEqual(all.toReversed());
  for (let round = 0; round < 40; round++) {
    const maybe = <T>(value: T) => (below(4) === 0 ? value : undefined);
    const time = () => maybe(new Date(pick(...all).at));
    const digests = maybe(Array.from({ length: pick(1, 12) }, () => pick(...all).thread.slice(0, pick(3, 8, 64))));
    const [actor, name, actions, since, until] = [maybe("bo"), maybe("C-1"), maybe(["trim", "hold"]), time(), time()];
    const paging = { after: pick(undefined, below(all.length)), limit: pick(1, 7, 50), newestFirst: below(2) === 0 };
    const wanted = (paging.newestFirst ? all.toReversed() : all).filter(
      (entry) =>
        (paging.after === undefined || (paging.newestFirst ? entry.seq < paging.after : entry.seq > paging.after)) &&
        (!digests || digests.some((start) => entry.thread.startsWith(start))) &&
        (!actor || entry.actor === actor) &&
        (!name || entry.case === name) &&
        (!actions || actions.includes(entry.action)) &&
        !(new Date(entry.at) < since || new Date(entry.at) >= until),
    );
    const listed = await collect(listJournal(context, { digests, actor, case: name, actions, since, until }, paging));
    expect(seqs(listed), `round ${round}`).toEqual(seqs(wanted.slice(0, paging.limit)));
  }
  // Pages that end within a batch, or within a copy.
  for (const newestFirst of [false, true]) {
    const paged = [];
    for (let after: number | null | undefined; after !== null; ) {
      const page = await journalPage(context, { actor: "ann" }, { after, limit: 13, newestFirst });
      paged.push(...page.entries);
      after = page.next;
    }
    expect(newestFirst ? paged.toReversed() : paged).toEqual(all.filter(({ actor }) => actor === "ann"));
  }
});

test("entries that are dropped in the middle of a list or a check are neither missed nor repeated", async () => {
  const { db, context } = await emptyJournal();
  for (const read of ["list", "verify"]) {
    await appendEntries(context, [on("a"), on("b")]);
    await appendNewer(context);
    const expected = await collect(listJournal(context));
    const reader = onStoreOf(context, db);
    beforeEachQuery(reader, /journal_copies[^$]*\$1.*terms is not null/s, () => dropOldEntries(context));
    if (read === "list") expect(await collect(listJournal(reader))).toEqual(expected);
    else expect(await verifyJournal(reader)).toMatchObject({ sound: true, entries: expected.length });
  }
});

test.each<[string, (file: string, db: TestDatabase) => unknown]>([
  ["its copy is gone", (file) => rmSync(file)],
  ["its copy was edited", (file) => writeFileSync(file, readFileSync(file, "utf8").replace("tester", "nobody"))],
  ["its copy has text added", (file) => writeFileSync(file, "\n", { flag: "a" })],
  ["its row was edited", (_, db) => forgeActor(db, 1)],
  ["its neighbour was removed", (_, db) => deleteEntry(db, 2)],
])("an entry stays in Postgres if %s, and later ones still leave", async (_, spoil) => {
  const { db, context } = await emptyJournal();
  for (const action of ["replay", "heal"]) await appendEntries(context, [on("a", action)]);
  await publishJournal(context);
  await appendEntries(context, [on("a", "drill")]);
  await appendNewer(context);
  await spoil(copyFiles(context)[0], db);
  await dropOldEntries(context);
  expect(await actionsInTable(context)).toContain("replay");
  expect(await actionsInTable(context)).not.toContain("drill");
  expect((await verifyJournal(context)).faults).not.toEqual([]);
  await expect(db.admin("delete from coldthread.journal where seq = 1")).rejects.toThrow(/append-only/);
});

test("a slow process does not overwrite a copy whose entries another has dropped meanwhile", async () => {
  const [db, { url, env }] = [await createDatabase(), s3Target()];
  const [slow, other] = [testContext(db, { store: url }, env), testContext(db, { store: url }, env)];
  await init(slow);
  await appendEntries(slow, [on("a"), on("b")]);
  await note(slow, "a", "a reason");
  let dropped: Promise<void> | undefined;
  beforeEachQuery(slow, /from coldthread.journal where seq between/, () => (dropped ??= leaveToStore(other)));

  await publishJournal(slow);
  expect(await actionsInTable(other)).toEqual(["hold", "batch", "batch"]);
  expect(await verifyJournal(other)).toMatchObject({ sound: true, entries: 3 + ENTRIES_KEPT });
});

describe("with old entries in the store alone", () => {
  let db: TestDatabase;
  let context: Context;
  let copies: { path: string; bytes: Buffer }[];
  const days: Date[] = [];

  // Each of 20 days has a copy of five entries: three in a batch, a hold with its note, and a replay.
  beforeAll(async () => {
    ({ db, context } = await emptyJournal());
    for (let day = 0; day < 20; day++) {
      days.push(await timeBetweenEntries(db));
      await appendEntries(
        context,
        ["a", "b", "c"].map((id) => on(`${id}${day}`, "archive")),
      );
      await note(context, `a${day}`, "a reason");
      await appendEntries(context, [on(`b${day}`)]);
      await publishJournal(context);
    }
    days.push(await timeBetweenEntries(db));
    await leaveToStore(context);
    await db.admin(
      "create table entries as table coldthread.journal; create table copies as table coldthread.journal_copies",
    );
    copies = copyFiles(context).map((path) => ({ path, bytes: readFileSync(path) }));
  });

  afterEach(async () => {
    await tamper(
      db,
      `delete from journal; insert into journal overriding system value table public.entries;
        delete from journal_copies; insert into journal_copies table public.copies`,
    );
    for (const { path, bytes } of copies) writeFileSync(path, bytes);
  });

  const dayTen = () => ({ since: days[10], until: days[11] });
  const sql = (text: string) => () => tamper(db, text);
  const editCopy = (edit: (text: string) => string) => () =>
    writeFileSync(copies[10].path, edit(copies[10].bytes.toString()));
  const lostCopies: [string, () => unknown, number, string][] = [
    ["a removed copy", () => rmSync(copies[10].path), 51, "lost"],
    ["an altered copy", editCopy((text) => text.replace(/tester(?=.*"seq":52)/, "nobody")), 52, "lost"],
    ["a truncated copy", editCopy((text) => text.slice(0, -9)), 55, "lost"],
  ];

  test.each<[string, () => unknown, number, string]>([
    ...lostCopies,
    ["a removed hold", sql("delete from journal where seq = 54"), 54, "removed"],
    ["an edited hold", sql("update journal set actor = 'x' where seq = 54"), 54, "edited"],
    ["a hold made to count as many", sql("update journal set entries = 50 where seq = 54"), 54, "edited"],
    [
      "a release made to count as none",
      sql(`insert into journal (actor, action, details, entries, batch, seq, prev, hash)
        values ('x', 'release', '{}', -5000, '', 52, '', '')`),
      52,
      "reordered",
    ],
    ["a removed note", sql("update journal set note = null where seq = 54"), 54, "note-removed"],
    ["a copy struck from the record", sql("delete from journal_copies where first_seq = 51"), 51, "removed"],
    ["an emptied index", sql("update journal_copies set terms = '{}' where first_seq = 51"), 51, "misindexed"],
    [
      "a copy dated out of its day",
      sql("update journal_copies set first_at = '2001-01-01', last_at = '2001-01-01' where first_seq = 51"),
      51,
      "misindexed",
    ],
  ])("%s is found by the whole check, and by its day's report", async (_, change, entry, kind) => {
    await change();
    expect((await verifyJournal(context)).faults).toContainEqual(expect.objectContaining({ entry, kind }));
    const { journal } = await report(context, dayTen());
    expect(journal.faults).toContainEqual(expect.objectContaining({ entry, kind }));
  });

  test.each([
    ["edited", "update journal set actor = 'x' where seq = 600"],
    ["edited", "update journal set batch = 'rubbish' where seq = 600"],
    ["edited", "update journal set action = 'release' where seq = 600"],
    ["edited", "update journal set thread_digest = repeat('0', 64) where seq = 600"],
    ["edited", `update journal set details = '{"hold": 1}' where seq = 600`],
    ["removed", "delete from journal where seq = 600"],
  ])("a batch in the table is found %s after: %s", async (kind, statement) => {
    await tamper(db, statement);
    expect((await verifyJournal(context)).faults).toContainEqual(expect.objectContaining({ kind }));
  });

  test.each(["update coldthread.journal set batch = ''", "delete from coldthread.journal where seq = 54"])(
    "the trigger refuses: %s",
    (statement) => expect(db.admin(statement)).rejects.toThrow(/append-only/),
  );

  test.each(lostCopies)("%s fails the lists that need it, and no others", async (_, change) => {
    await change();
    for (const filter of [{}, { threadIds: ["b10"] }, dayTen()]) {
      await expect(collect(listJournal(context, filter))).rejects.toMatchObject({ exitCode: 5, message: /51 to 55/ });
    }
    expect(await collect(listJournal(context, { threadIds: ["b9"] }))).toHaveLength(2);
  });

  test("a report for one day reads that day's copy and its neighbours, and says so", async () => {
    const { reads, counted } = countingReads(context);
    const day = await report(counted, dayTen());
    expect(day).toMatchObject({ archived: 3, held: 1, read: 1, journalPart: { first: 46, last: 60 } });
    expect(day.journal).toMatchObject({ sound: true, entries: 15, copies: 3 });
    // The newest is listed, to see that the store ends where the catalog does.
    expect([...new Set(reads)].map((key) => Number(key.slice(14, 26))).sort((a, b) => a - b)).toEqual([
      46, 51, 56, 101,
    ]);
    expect(renderReport(day, null)).toContain("entries 46 to 60 were checked, and no others");
    expect(await report(context)).toMatchObject({ archived: 60, journalPart: null, journal: { entries: 1100 } });
    for (const period of [{ until: days[0] }, { since: new Date(4e12) }]) {
      expect(await report(context, period)).toMatchObject({ archived: 0, read: 0, journal: { sound: true } });
    }
  });

  test("a report for a day after the catalog's last entry finds that the store goes on", async () => {
    await tamper(db, "delete from journal where seq > 99; delete from journal_copies where first_seq > 100");
    expect((await report(context, { since: days[20] })).journal.faults).toContainEqual(
      expect.objectContaining({ entry: 101, kind: "cut" }),
    );
  });

  test("a list reads only the copies that have what it wants", async () => {
    const readsOf = async (filter: object, paging = {}) => {
      const { reads, counted } = countingReads(context);
      return [(await collect(listJournal(counted, filter, paging))).length, reads.length];
    };
    expect(await readsOf({}, { newestFirst: true, limit: ENTRIES_KEPT })).toEqual([ENTRIES_KEPT, 0]);
    expect(await readsOf({ actions: ["hold"] })).toEqual([20, 0]);
    expect(await readsOf({ actor: "nobody" })).toEqual([0, 0]);
    expect(await readsOf({ case: "none" })).toEqual([0, 0]);
    expect(await readsOf({ threadIds: ["b7"] })).toEqual([2, 1]);
    expect(await readsOf(dayTen())).toEqual([5, 1]);
  });

  test("a role that may only read, and a clone, list and check them", async () => {
    const auditor = onStoreOf(context, { url: await readOnlyUrl(db, "coldthread") });
    expect(await verifyJournal(auditor)).toMatchObject({ sound: true, entries: 1100 });
    for (const reader of [auditor, onStoreOf(context, await cloneOf(db))]) {
      expect(await collect(listJournal(reader, { actions: ["archive"] }))).toHaveLength(60);
    }
  });
});

test("without the key or the store, old entries are refused, never left out", async () => {
  const { db, context } = await emptyJournal({ ageIdentityFile: (await newKey()).file });
  await appendEntries(context, [on("a")]);
  await leaveToStore(context);
  const elsewhere = testContext(db, { store: folderTarget().url });
  const storeless = { ...context, store: () => Promise.reject(new Error("down")) };
  const refusals: [Context, RegExp][] = [
    [onStoreOf(context, db), /Cannot open/],
    [elsewhere, /is not the store/],
    [storeless, /down/],
  ];
  for (const [reader, message] of refusals) {
    await expect(collect(listJournal(reader, { threadIds: ["a"] }))).rejects.toThrow(message);
    expect((await journalPage(reader, {}, { newestFirst: true })).entries).toHaveLength(100);
  }
  // Those entries would stay behind.
  await expect(init(elsewhere)).rejects.toThrow("is not the store");
  expect(await collect(listJournal(context, { threadIds: ["a"] }))).toHaveLength(1);
});

test("erasures with one reason share its object, until the last of them loses its note", async () => {
  const { context } = await emptyJournal();
  const erasure = (id: string) => ({ ...on(id, "erase"), note: "a shared reason", noteSalt: "ab".repeat(16) });
  await appendEntries(context, ["a", "b"].map(erasure));
  await publishJournal(context);
  const copiesOfReason = () => storeText(context).split("a shared reason").length - 1;
  expect(copiesOfReason()).toBe(1);
  for (const [id, left] of [
    ["a", 1],
    ["b", 0],
  ] as const) {
    await eraseNotesOf(context, id);
    await publishJournal(context);
    expect(copiesOfReason()).toBe(left);
  }
});
