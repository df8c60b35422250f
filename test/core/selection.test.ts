import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import {
  eraseAll,
  expire,
  exportBundle,
  listHolds,
  listJournal,
  openFolderSink,
  restore,
  setGuard,
  show,
} from "../../src/index.js";
import { collect } from "../support/coldthread.js";
import { hold, release } from "../support/compliance.js";
import { ALICE, BOB, names, site, sweep, thread } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";
import { startServer } from "../support/serving.js";
import { temporaryFolder } from "../support/stores.js";

const ERASE = { reason: "asked", overrideRetention: true };

test("hold, export, restore and erase cover every schema, and a pattern covers future ones", async () => {
  const { context, app } = await site({ schemas: ["public", "tenant_*"] });
  const apps = [await app(), await app("tenant_a"), await app("other")];
  for (const { say } of apps)
    for (const [id, labels] of [
      ["1", ALICE],
      ["2", BOB],
    ] as const)
      await say(id, "hello", labels);
  await sweep(context);
  const hers = ["1", "tenant_a/1"];
  expect(await names(context, { where: ALICE })).toEqual(hers);
  expect(await hold(context, { where: ALICE })).toMatchObject({ held: 2 });
  await (await app("tenant_b")).say("new", "hello", ALICE);
  expect(await names(context, { held: true })).toEqual([...hers, "tenant_b/new"]);
  expect(await collect(listHolds(context, { threadIds: ["new"] }))).toMatchObject([
    { schema: "tenant_b", threadId: "new", case: "LIT-1" },
  ]);

  const out = temporaryFolder();
  await exportBundle(context, { where: ALICE }, await openFolderSink(out));
  expect(JSON.parse(readFileSync(join(out, "manifest.json"), "utf8"))).toMatchObject({
    selection: { where: ALICE, schemas: ["public", "tenant_a", "tenant_b"] },
    unlabelled: 0,
    threads: [{ schema: "public" }, { schema: "tenant_a" }, { schema: "tenant_b" }],
  });
  expect(await restore(context, { where: BOB })).toMatchObject({ restored: 2 });
  await expect(eraseAll(context, { ...ERASE, threadIds: ["2"] })).rejects.toThrow(/"public" and "tenant_a" each have/);
  expect(await release(context, { where: ALICE })).toMatchObject({ released: 2 });
  expect(await eraseAll(context, { ...ERASE, where: ALICE })).toMatchObject({
    outcome: "erased",
    threads: { length: 3 },
  });
  expect(await names(context)).toEqual(["2", "tenant_a/2"]);
  expect(await apps[2]?.transcript("1")).toHaveLength(2);
});

test("a restored thread is chosen by what it is now, by the library and by the API", async () => {
  const { context, app } = await site();
  const { say } = await app();
  for (const id of ["back", "away"]) await say(id, "hello", ALICE);
  await sweep(context);
  const since = new Date();
  await say("back", "a refund, please", BOB);
  const { admin } = await startServer(context, { workers: false });
  const cases = [
    [{ since }, `since=${since.toISOString()}`, ["back"]],
    [{ until: since }, `until=${since.toISOString()}`, ["away", "back"]],
    [{ states: ["waiting"] }, "state=waiting", ["back"]],
    [{ states: ["finished"] }, "state=finished", ["away"]],
    [{ where: BOB }, "where=user_id%3D+bob", ["back"]],
  ] as const;
  for (const [selection, query, expected] of cases) {
    expect(await names(context, selection)).toEqual(expected);
    expect((await admin.get(`/api/v1/threads?${query}`)).body.items.map(({ threadId }) => threadId).sort()).toEqual(
      expected,
    );
  }
  for (const query of ["where=user_id%3D", "where=nobody%3D1", "since=2026-02-01&until=2026-01-01"]) {
    expect((await admin.get(`/api/v1/threads?${query}`)).status).toBe(400);
  }
});

test("under a filter hold an unlabelled thread does not expire, and its erasure needs the case named", async () => {
  const { context, app } = await site({ retention: { keep: "0s", thenDelete: true, grace: "0s" } });
  const { say } = await app();
  await say("hers", "hello", ALICE);
  await say("his", "hello", BOB);
  for (const id of ["unknown", "other"]) await say(id, "hello");
  await sweep(context);
  expect(await hold(context, { where: ALICE })).toMatchObject({ held: 1, unlabelled: 2 });
  expect(await expire(context)).toMatchObject({ expired: 1, kept: { held: 3 }, unlabelled: 2 });

  const erase = async (unrelatedTo?: string[]) =>
    (await eraseAll(context, { ...ERASE, threadIds: ["unknown"], unrelatedTo })).threads[0];
  for (const cases of [undefined, ["another"]]) {
    expect(await erase(cases)).toMatchObject({ outcome: "refused", mayBelongTo: ["LIT-1"], problem: { exitCode: 4 } });
  }
  expect(await erase(["LIT-1"])).toMatchObject({ outcome: "erased" });
  await release(context, { where: ALICE });
  expect(await expire(context)).toMatchObject({ expired: 2 });
});

test("a thread that comes to match a hold is held at once, and behind the guard no DELETE takes its rows", async () => {
  const { db, context, app } = await site();
  const { say, answer, saver } = await app();
  await db.query(`grant trigger on all tables in schema public to ${new URL(db.url).username}`);
  await setGuard(context, "on");
  for (const id of ["named", "joined", "free"]) await say(id, "hello", BOB);
  await say("hers", "hello", ALICE);
  await hold(context, "named");
  await hold(context, { where: ALICE });
  await say("joined", "me too", ALICE);
  await say("unlabelled", "hello");
  await say("answered", "a refund, please");
  await answer("answered", "yes", BOB);
  expect(await thread(context, "joined")).toMatchObject({ held: true });

  const before = await dumpRows(db);
  for (const id of ["named", "joined", "hers", "unlabelled", "answered"]) {
    await expect(saver.deleteThread(id)).rejects.toMatchObject({
      code: "CT004",
      message: expect.not.stringMatching(/hold|LIT/),
    });
  }
  await expect(db.query("delete from checkpoint_writes")).rejects.toMatchObject({ code: "CT004" });
  expect(await dumpRows(db)).toEqual(before);
  await saver.deleteThread("free");
  expect(await names(context)).toEqual(["answered", "hers", "joined", "named", "unlabelled"]);
  expect(await sweep(context)).toMatchObject({ archived: 2, failed: 0 });
});

test("one sweep takes in what each of several filters has come to match", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("carol's", "hello", { user_id: "carol" });
  await hold(context, { where: ALICE }, "A");
  await hold(context, { where: BOB }, "B");
  await say("hers", "hello", ALICE);
  for (const labels of [BOB, ALICE]) await say("both", "hello", labels);
  expect(await sweep(context)).toMatchObject({ archived: 1, heldCopies: 2 });
  const holds = (await collect(listHolds(context))).flatMap((each) => (each.threadId ? each.case + each.threadId : []));
  expect(holds.sort()).toEqual(["Aboth", "Ahers", "Bboth"]);
});

test("an idle sweep adds no entry and reads no archive for a held thread, until it changes", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("held", "hello", ALICE);
  await hold(context, { where: ALICE });
  await sweep(context);
  const entries = await collect(listJournal(context));
  const download = vi.spyOn(await context.store(), "download");
  expect(await sweep(context)).toMatchObject({ heldCopies: 0 });
  const archivesRead = () => download.mock.calls.filter(([{ key }]) => key.startsWith("threads/"));
  expect(archivesRead()).toEqual([]);
  expect(await collect(listJournal(context))).toEqual(entries);

  await say("held", "more", ALICE);
  expect(await sweep(context)).toMatchObject({ heldCopies: 1 });
  expect(archivesRead()).not.toEqual([]);
  expect(await show(context, "held")).toMatchObject({ generation: 2, held: true });
});
