import { expect, test } from "vitest";
import { archive, expire, extend, forget, list, pause, rebuild, restore } from "../../src/index.js";
import { CATALOG_SQL, daysAgo, STATEMENT, setArchiveTimes, setStatusTimes, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, rebuiltElsewhere } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { beforeStatement, connect, failStore, THREAD_KEY } from "../support/interference.js";
import { archiveKeys } from "../support/objects.js";
import { cloneOf } from "../support/recovery.js";
import { keepGenerations } from "../support/returning.js";

const AT_ONCE = { keep: "0s", grace: "0s", thenDelete: true };
const LATER = new Date("2099-01-01");

async function setUp(...threadIds: string[]) {
  const made = await databaseWith(...threadIds);
  const context = testContext(made.db, { retention: AT_ONCE });
  const withRetention = (retention: object) =>
    testContext(made.db, { store: context.settings.store, retention: { ...AT_ONCE, ...retention } });
  return { ...made, context, withRetention };
}

test("it takes only what is past its own date, and only when everything allows it", async () => {
  const { db, context, withRetention } = await setUp("old", "kept");
  await archiveOnly(context, "old");
  await archiveOnly(withRetention({ keep: "1d" }), "kept");
  expect(await expire(withRetention({ thenDelete: false }))).toMatchObject({ due: 1, expired: 0 });
  expect(await expire(withRetention({ grace: "1h" }))).toMatchObject({ due: 0, kept: { grace: 1 } });
  expect(await expire(context, { dryRun: true })).toMatchObject({ due: 1, expired: 0 });
  const busy = await connect(db.url);
  await busy.query(`begin; ${CATALOG_SQL.lockThread("old")}`);
  expect(await expire(context)).toMatchObject({ expired: 0, skipped: 1 });
  await busy.query("commit");
  expect(await archiveKeys(context)).toHaveLength(2);

  expect(await expire(context)).toMatchObject({ due: 1, expired: 1, failed: 0 });
  expect(await standings(context)).toEqual({ kept: "archived@1" });
  expect(await archiveKeys(context)).toHaveLength(1);
});

test("a pause that arrives meanwhile stops it", async () => {
  const { context } = await setUp("a");
  await archiveOnly(context, "a");
  beforeStatement(STATEMENT.shareGlobalLock, () => pause(context, "incident"));
  await expect(expire(context)).rejects.toThrow(/paused/);
  expect(await archiveKeys(context)).toHaveLength(1);
});

test("the grace period starts again when an old copy's rows leave Postgres", async () => {
  const { db, context, withRetention } = await setUp("a");
  await archive(context, { ...EVERYTHING, mode: "copy" });
  await setArchiveTimes(db, { archived: daysAgo(2) });
  await setStatusTimes(db, daysAgo(2));
  expect(await archiveOnly(context, "a")).toMatchObject({ reused: 1 });
  expect(await expire(withRetention({ grace: "1d" }))).toMatchObject({ expired: 0, kept: { grace: 1 } });
});

test("a generation stays as long as a newer or live one continues it", async () => {
  const { agent, context, withRetention } = await setUp("trimmed", "restored", "newer", "replaced");
  await agent.say("trimmed", "again");
  await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed"] });
  await archiveOnly(context, "restored", "newer");
  await forget(context, "replaced");
  await restore(context, { threadIds: ["restored", "newer"] });
  for (const id of ["newer", "replaced"]) await agent.say(id, "again");
  const longer = withRetention({ keep: "1d" });
  await keepGenerations(longer);
  await archiveOnly(longer, "newer");

  expect(await expire(context)).toMatchObject({ expired: 1, kept: { continued: 3 } });
  expect(await standings(context)).toEqual({ trimmed: "trimmed@1", restored: "live@1", newer: "archived@2" });
  expect(await collect((await context.store()).list("threads/"))).toHaveLength(4);
  expect(await agent.transcript("replaced")).toContain("again");
});

test.each(["linked", "shallow"])("it stays under rows that came after its delete: %s", async (layout) => {
  const db = layout === "shallow" ? await loadCorpus("python-shallow") : (await databaseWith("a")).db;
  const context = testContext(db, { retention: AT_ONCE });
  await db.query("create table late as select * from checkpoint_writes order by thread_id limit 1");
  const [{ thread_id }] = await db.query("table late");
  await archiveOnly(context, thread_id);
  await db.query("insert into checkpoint_writes table late");
  await setArchiveTimes(db, { retainUntil: daysAgo(1) });
  expect(await expire(context)).toMatchObject({ expired: 0, kept: { continued: 1 } });
});

test("an older generation that outlasts the newest is not given to a returning user", async () => {
  const { agent, context } = await setUp("a");
  await archiveOnly(context, "a");
  await extend(context, { all: true, until: LATER, reason: "contract" });
  await restore(context, { all: true });
  await agent.say("a", "again");
  await archiveOnly(context, "a");
  expect(await expire(context)).toMatchObject({ expired: 1 });
  expect(await standings(context)).toEqual({ a: "forgotten@1" });
  expect(await standings((await rebuiltElsewhere(context)).context)).toEqual({ a: "forgotten@1" });
});

test("an object that could not be removed is removed by the next sweep", async () => {
  const { context } = await setUp("a");
  await archiveOnly(context, "a");
  const mend = await failStore(context, "destroy", THREAD_KEY);
  expect(await expire(context)).toMatchObject({ expired: 0, failed: 1 });
  mend();
  await archive(context, EVERYTHING);
  expect(await archiveKeys(context)).toEqual([]);
});

test("extend only lengthens, and an old backup learns of it and of an expiry", async () => {
  const { db, context } = await setUp("kept", "gone");
  await archive(context, EVERYTHING);
  const backup = testContext(await cloneOf(db), { store: context.settings.store, retention: AT_ONCE });
  const request = { threadIds: ["kept"], until: LATER, reason: "contract" };
  expect(await extend(context, request)).toMatchObject({ extended: 1 });
  expect(await extend(context, { ...request, until: new Date("2098-01-01") })).toMatchObject({
    extended: 0,
    skipped: 1,
  });
  expect(await extend(context, { ...request, threadIds: ["typo"] })).toMatchObject({ failures: [{ exitCode: 3 }] });
  expect(await expire(context)).toMatchObject({ expired: 1 });

  expect(await rebuild(backup)).toMatchObject({ damaged: 0, problems: [] });
  expect(await collect(list(backup))).toMatchObject([{ threadId: "kept", retainUntil: LATER }]);
  expect(await collect(list((await rebuiltElsewhere(context)).context))).toMatchObject([{ retainUntil: LATER }]);
});
