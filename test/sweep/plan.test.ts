import { expect, test } from "vitest";
import type { Context, PlannedThread } from "../../src/index.js";
import { archive, init, list, type PlanRequest, pause, plan } from "../../src/index.js";
import { daysAgo, deleteHolds, forbidReadingHolds, insertHold, setSightingTimes } from "../support/catalog.js";
import { collect, DAY, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { dumpRows } from "../support/postgres.js";
import { readOnlyUrl } from "../support/read-only.js";

const inDays = (days: number, from = Date.now()) => new Date(from + days * DAY);
const daysTo = (time: Date | null) => Math.round((Number(time) - Date.now()) / DAY);

async function planned(context: Context, request: PlanRequest = {}) {
  const threads: PlannedThread[] = [];
  const summary = await plan(context, request, (page) => threads.push(...page));
  const going = threads.filter(({ action }) => action === "archive");
  return { summary, threads, going: going.map(({ schema, threadId }) => `${schema}/${threadId}`).sort() };
}

async function archivedIn(context: Context) {
  const archived = (await collect(list(context))).filter(({ status }) => status === "archived");
  return archived.map(({ schema, threadId }) => `${schema}/${threadId}`).sort();
}

test.each(CORPUS_NAMES)(
  "%s: nothing goes at 13 days, only finished threads at 15, none waiting at 400",
  async (name) => {
    const expected = expectedThreads(name);
    const context = testContext(await loadCorpus(name), {
      schemas: [...new Set(expected.map(({ schema }) => schema))],
    });
    const times = expected.flatMap(({ newest_ts }) => (newest_ts ? [Date.parse(newest_ts)] : []));
    const goingAt = async (days: number) => (await planned(context, { asOf: inDays(days, Math.max(...times)) })).going;
    const named = (threads: typeof expected) => threads.map(({ schema, thread_id }) => `${schema}/${thread_id}`).sort();

    expect(await goingAt(13)).toEqual([]);
    expect(await goingAt(15)).toEqual(named(expected.filter(({ status }) => status === "finished")));
    const waiting = named(expected.filter(({ status }) => status === "waiting_dynamic"));
    const late = await goingAt(400);
    expect(waiting).not.toEqual([]);
    expect(late.filter((id) => waiting.includes(id))).toEqual([]);
    expect(late).toEqual(expect.arrayContaining(named(expected.filter(({ status }) => status === "unfinished"))));
  },
);

test("plan and archive choose the same threads under rules, --where, policy.table and several schemas", async () => {
  const { db, agent } = await databaseWith();
  const agents = { public: agent, second: supportAgent(await openSaver(db, "second")) };
  for (const [schema, { say }] of Object.entries(agents)) {
    for (const id of ["due", "vip-1", "open", "unlisted", "foreign"]) await say(id, "hello");
    await say("asking", "a refund");
    // The JavaScript runtime, unlike Python's, does not save a run's metadata with its checkpoints.
    await db.query(`update ${schema}.checkpoints
      set metadata = metadata || jsonb_build_object('tenant', case thread_id when 'foreign' then 'other' else 'acme' end)`);
    await db.query(`create table ${schema}.meta as select id, case id when 'open' then 'open' else 'closed' end as status
      from unnest(array['due', 'vip-1', 'open', 'foreign', 'asking']) id`);
  }
  const context = testContext(db, {
    schemas: ["public", "second"],
    policy: {
      finished: "0s",
      rules: [{ match: { prefix: "vip-", schema: "second" }, finished: "30d" }],
      table: {
        name: "meta",
        id: "id",
        status: "status",
        states: { closed: "finished", open: "waiting" },
        unlisted: "keep",
      },
    },
  });
  const where = { tenant: "acme" };
  const { going, summary } = await planned(context, { where });
  expect(going).toEqual(["public/due", "public/vip-1", "second/due"]);
  expect(summary.causes).toMatchObject({ due: 3, filtered: 2, state: 2, table: 4, "too-recent": 1 });
  expect(summary).toMatchObject({
    states: { finished: { archive: 3, keep: 7 }, waiting: { archive: 0, keep: 2 } },
    rules: [{ name: "1", threads: 1 }],
    unseenKeys: [],
  });

  const report = await archive(context, { where });
  expect(await archivedIn(context)).toEqual(going);
  expect(report).toMatchObject({ archived: summary.objects, kept: summary.keep, rows: summary.rows });
  expect(summary.bytes / report.sourceBytes).toBeCloseTo(1, 0.7);
});

test("with a limit, it starts where the last sweep stopped", async () => {
  const { db } = await databaseWith("a", "b", "c", "d");
  const context = testContext(db);
  await init(context);
  await insertHold(db, "a");
  await archive(context, { ...EVERYTHING, limit: 1 });
  await deleteHolds(db);

  const { going, summary } = await planned(context, { ...EVERYTHING, limit: 1 });
  expect(going).toEqual(["public/c"]);
  expect(summary.causes).toMatchObject({ due: 1, limit: 2 });
  await archive(context, { ...EVERYTHING, limit: 1 });
  expect(await archivedIn(context)).toEqual(["public/b", "public/c"]);
});

test("a thread that the sweep will heal is planned to stay", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, { policy: { finished: "0s", stopped: "0s", unknown: "0s" } });
  await db.query("create table late as select * from checkpoint_writes");
  await archive(context);
  await db.query("insert into checkpoint_writes table late");
  expect((await planned(context)).threads).toMatchObject([{ action: "keep", cause: "resting" }]);
  expect(await archive(context)).toMatchObject({ healed: 1, archived: 0 });
});

test("a thread with no time ages from when a sweep, not a plan, first saw it", async () => {
  const { db } = await databaseWith("a");
  await db.query("truncate checkpoints, checkpoint_writes");
  const context = testContext(db);
  await init(context);
  const causeAt = async (days: number) => (await planned(context, { asOf: inDays(days) })).threads[0]?.cause;
  expect([await causeAt(400), await causeAt(400)]).toEqual(["no-time", "no-time"]);
  expect(await archive(context)).toMatchObject({ archived: 0 });
  expect([await causeAt(89), await causeAt(91)]).toEqual(["too-recent", "due"]);
  await setSightingTimes(db, daysAgo(91));
  expect(await archive(context)).toMatchObject({ archived: 1 });
});

test("a read-only role can plan before init, without access to the catalog, and with it", async () => {
  const { db } = await databaseWith("a", "b");
  const before = await dumpRows(db);
  const reader = testContext({ url: await readOnlyUrl(db, "public") }, { store: undefined });
  const request = { ...EVERYTHING, threadIds: ["a", "b", "typo"], limit: 5 };
  const absences = [{ threadId: "typo", reason: "there is no such thread" }];
  expect(await plan(reader, request)).toMatchObject({ catalog: "absent", archive: 2, absences });
  await expect(plan(reader, { threadIds: ["typo"] })).rejects.toMatchObject({ exitCode: 3 });

  await init(testContext(db));
  await insertHold(db, "a");
  expect(await plan(reader, request)).toMatchObject({ catalog: "denied", archive: 2, absences });
  await readOnlyUrl(db, "coldthread");
  expect(await plan(reader, request)).toMatchObject({ catalog: "readable", archive: 1, causes: { held: 1 } });
  await forbidReadingHolds(db);
  expect(await plan(reader, request)).toMatchObject({ catalog: "denied" });
  expect(await dumpRows(db)).toEqual(before);
});

test("it says what would make the sweep refuse", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await init(context);
  expect((await plan(context)).refusals).toEqual([]);
  await pause(context, "incident");
  await db.query("create rule keep_all as on delete to checkpoints do instead nothing");
  expect((await plan(context)).refusals).toEqual([expect.stringMatching(/paused/), expect.stringMatching(/keep_all/)]);
});

test("it works out when retention ends, by rule", async () => {
  const { db } = await databaseWith("a", "short");
  const context = testContext(db, { policy: { rules: [{ match: { prefix: "short" }, keep: "30d" }] } });
  const { retention } = await plan(context, { asOf: inDays(100) });
  expect([daysTo(retention.earliest), daysTo(retention.latest), retention.alreadyPast]).toEqual([30, 365, 1]);
  expect(retention.firstDestruction).toBeNull();
});

test("with thenDelete, the first destruction waits for both retention and the grace period", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, { retention: { keep: "100d", thenDelete: true, grace: "10d" } });
  const outlookAt = async (days: number) => {
    const { retention } = await plan(context, { asOf: inDays(days) });
    return [retention.alreadyPast, daysTo(retention.graceUntil), daysTo(retention.firstDestruction)];
  };
  expect(await outlookAt(20)).toEqual([0, 30, 100]);
  expect(await outlookAt(95)).toEqual([0, 105, 105]);
  expect(await outlookAt(200)).toEqual([1, 210, 210]);
});

test("it tells what is due now from what will be by the next sweep, and times both by earlier sweeps", async () => {
  const { db } = await databaseWith("timed", "now-1", "now-2", "soon", "trim-first", "late");
  const rules = [
    { match: { prefix: "soon" }, finished: "1h" },
    { match: { prefix: "trim" }, finished: "1h" },
    { match: { prefix: "late" }, finished: "30d" },
  ];
  const schedule = { cron: `0 ${inDays(0.5).getUTCHours()} * * *` };
  const context = testContext(db, { policy: { finished: "0s", rules }, schedule });
  expect(await plan(context)).toMatchObject({ archive: 3, duration: null, nextSweep: { archive: 5, duration: null } });

  await archive(context, { threadIds: ["timed"] });
  const { duration, nextSweep } = await plan(context);
  expect(duration.measured.threads).toBe(1);
  expect(duration.seconds / duration.measured.seconds).toBeCloseTo(2, 0);
  expect(nextSweep.duration.seconds / duration.measured.seconds).toBeCloseTo(4, 0);
  expect((await plan(context, { limit: 1 })).nextSweep).toBeNull();

  for (const trim of ["never", "0s", "2h"]) {
    const trimming = testContext(db, { policy: { finished: "0s", rules, trim }, schedule });
    const { duration: _, stopAfter: __, ...outlook } = (await plan(trimming)).nextSweep;
    expect(await plan(trimming, { asOf: outlook.asOf })).toMatchObject(outlook);
  }
  const slowed = testContext(db, { policy: { finished: "0s" }, limits: { bytesPerSecond: "1kB" } });
  const limited = await plan(slowed);
  expect(limited.duration.seconds).toBeGreaterThanOrEqual(limited.bytes / 1000);
});
