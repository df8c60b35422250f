import { expect, test, vi } from "vitest";
import { type Context, expire, init, listJournal, reindex, replay, report } from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, envOf, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, rebuiltElsewhere, wholeDump } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { beforeEachQuery } from "../support/interference.js";
import { nameEntries, sealJournal, threadDigest } from "../support/internals.js";
import { leaveToStore } from "../support/journal.js";
import { saltOf } from "../support/objects.js";
import { readOnlyUrl } from "../support/read-only.js";
import { onStoreOf } from "../support/recovery.js";
import { startServer } from "../support/serving.js";

const names = (entries) => entries.map(({ schema, threadId }) => threadId && `${schema}/${threadId}`);
const readings = async (context: Context) => names(await collect(listJournal(context, { actions: ["replay"] })));

async function setUp(threadIds: string[], overrides = {}) {
  const made = await databaseWith(...threadIds);
  const context = testContext(made.db, overrides);
  await init(context);
  return { ...made, context };
}

test("the list, the API and the report name live and archived threads with their schema, and no others", async () => {
  const { db, saver, context } = await setUp(["same", "archived", "erased", "deleted"]);
  await supportAgent(await openSaver(db, "tenant")).say("same", "hello");
  await archiveOnly(context, "archived");
  await replay(onStoreOf(context, db, { schema: "tenant" }), "same");
  for (const id of ["same", "archived", "erased", "deleted"]) await replay(context, id);
  await eraseNow(context, "erased");
  await saver.deleteThread("deleted");

  const expected = ["tenant/same", "public/same", "public/archived", null, null];
  const listed = await runCli(["journal", "list", "--action", "replay", "--json"], envOf(context));
  expect(names(listed.lines())).toEqual(expected);
  expect((await runCli(["journal", "list"], envOf(context))).stdout).toMatch(/replay .* tenant +same /);
  const { admin } = await startServer(context, { workers: false });
  expect(names((await admin.get("/api/v1/journal?action=replay")).body.items).reverse()).toEqual(expected);
  expect(names((await report(context)).sections.read.lines)).toEqual(expected);
  const auditor = onStoreOf(context, { url: await readOnlyUrl(db, "coldthread") });
  expect((await readings(auditor)).slice(0, 4)).toEqual(expected.slice(0, 4));
});

test("a page names a live thread without looking through the others", async () => {
  const { db, context } = await setUp(["z-last"]);
  await db.query(`insert into checkpoints (thread_id, checkpoint_id, checkpoint)
    select 'filler-' || n, '1', '{}' from generate_series(1, 6000) n`);
  await replay(context, "z-last");
  expect(await readings(context)).toEqual(["public/z-last"]);
});

test("entries that a rebuild brought back are named too", async () => {
  const { context } = await setUp(["live", "old"]);
  await replay(context, "live");
  await archiveOnly(context, "old");
  const heir = await rebuiltElsewhere(context, { schemas: ["pub*"] });
  await supportAgent(await openSaver(heir.db)).say("live", "hello");
  expect(await readings(heir.context)).toEqual(["public/live"]);
});

test("after a rebuild, reindex saves the name of a live thread whose entries are in the store alone", async () => {
  const { context } = await setUp(["z-last"]);
  await replay(context, "z-last");
  await leaveToStore(context);
  const heir = await rebuiltElsewhere(context);
  await supportAgent(await openSaver(heir.db)).say("z-last", "hello");
  await heir.db.query(`insert into checkpoints (thread_id, checkpoint_id, checkpoint)
    select 'filler-' || n, '1', '{}' from generate_series(1, 5000) n`);
  expect(await readings(heir.context)).toEqual([null]);
  await reindex(heir.context);
  expect(await readings(heir.context)).toEqual(["public/z-last"]);
});

test("a long report looks through the live ids once for threads that are gone, and again for one that is there", async () => {
  const { context } = await setUp(["live"]);
  const digest = threadDigest(saltOf(context), "public", "live");
  const entryOn = (thread: string) => [{ seq: 1, at: "2026-01-01T00:00:00Z", action: "replay", thread }];
  const scan = { maxPages: Infinity };
  expect((await nameEntries(context, entryOn("0".repeat(64)), scan)).size).toBe(0);
  const transactions = vi.spyOn(context.db, "transaction");
  expect((await nameEntries(context, entryOn("f".repeat(64)), scan)).size).toBe(0);
  expect(transactions).not.toHaveBeenCalled();
  expect((await nameEntries(context, entryOn(digest), scan)).get(1)).toEqual({ schema: "public", threadId: "live" });
  expect(transactions).toHaveBeenCalled();
});

test("an erased thread's entries do not lead to a new conversation under its id", async () => {
  const { agent, context } = await setUp(["again"]);
  await replay(context, "again");
  await eraseNow(context, "again");
  await agent.say("again", "a new start");
  await replay(context, "again");
  expect(await readings(context)).toEqual([null, "public/again"]);
  await archiveOnly(context, "again");
  expect(names(await collect(listJournal(context, { actions: ["erase"] })))).toEqual([null]);
  expect(names((await report(context)).sections.read.lines)).toEqual([null, "public/again"]);
});

test("no id outlasts an erasure or an expiry, even one that a reading saved as it was erased", async () => {
  const ids = ["id-erased", "id-deleted", "id-raced", "id-expired"];
  const { db, saver, context } = await setUp(ids, { retention: { keep: "1ms", grace: "1ms", thenDelete: true } });
  for (const id of ["id-erased", "id-deleted", "id-expired"]) await replay(context, id);
  await saver.deleteThread("id-deleted");
  for (const id of ["id-erased", "id-deleted"]) expect(await eraseNow(context, id)).toMatchObject([{ problem: null }]);

  const erasures = [];
  const reader = onStoreOf(context, db);
  beforeEachQuery(reader, STATEMENT.saveJournalNames, async () =>
    erasures.push(...(await eraseNow(context, "id-raced"))),
  );
  await replay(reader, "id-raced");
  expect(erasures).toMatchObject([{ outcome: "erased" }]);
  await sealJournal(context);

  await archiveOnly(context, "id-expired");
  expect(await expire(context)).toMatchObject({ expired: 1 });
  expect(await wholeDump(db)).not.toMatch(/id-(erased|deleted|raced|expired)/);
});
