import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { describe, expect, test } from "vitest";
import { archive, pause, runs } from "../../src/index.js";
import { forbidRecordingRuns, recordKilledRun } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { describeSweep, isRepackWorthwhile } from "../support/internals.js";
import { pad } from "../support/padding.js";

const HOLD_ON = (threadId: string) => `
  create table feedback as select thread_id, checkpoint_ns, checkpoint_id from checkpoints where thread_id = '${threadId}';
  alter table feedback add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints`;

describe("the disk", () => {
  async function padded(...threadIds: string[]) {
    const { db } = await databaseWith(...threadIds);
    await db.query("alter table checkpoint_blobs set (autovacuum_enabled = off)");
    for (const id of threadIds) await pad(db, id, 50, 32_000);
    const vacuums = async () =>
      Number((await db.admin("select pg_stat_get_vacuum_count('checkpoint_blobs'::regclass) as n"))[0]?.n);
    return { db, vacuums };
  }

  test("the owner vacuums, and the report separates what was archived from what came back", async () => {
    const { db, vacuums } = await padded("a", "b");
    const context = testContext({ url: db.ownerUrl }, { afterSweep: { vacuum: true } });
    const report = await archive(context, { ...EVERYTHING, threadIds: ["a"] });
    expect(report.disk).toMatchObject({ vacuum: "done", repackWorthwhile: false });
    // The rows of "b" lie behind the hole, so the file cannot shrink.
    expect(report.disk?.returnedBytes).toBeLessThan(report.sourceBytes / 10);
    expect(report.disk?.reusableBytes).toBeGreaterThan(report.sourceBytes);
    await expect.poll(vacuums, { timeout: 30_000 }).toBe(1);
  });

  test.each([
    [true, "not permitted", /this role may not vacuum/],
    [false, "off", /once autovacuum has run\.$/],
  ])("with vacuum %s, a role that owns nothing still gets the report", async (vacuum, outcome, wording) => {
    const { db, vacuums } = await padded("a");
    const report = await archive(testContext(db, { afterSweep: { vacuum } }), EVERYTHING);
    expect(report).toMatchObject({ archived: 1, error: null, disk: { vacuum: outcome, returnedBytes: 0 } });
    expect(describeSweep(report).at(-1)).toMatch(wording);
    expect(await vacuums()).toBe(0);
  });

  test("a vacuum that fails costs neither the sweep nor the report", async () => {
    const { db } = await databaseWith("a", "b");
    // ANALYZE evaluates the expressions of indexes.
    await db.query(`create function fussy(text) returns text immutable language sql as 'select $1';
      create index on checkpoints (fussy(thread_id));
      create or replace function fussy(text) returns text immutable language plpgsql as $$ begin raise 'no'; end $$`);
    const context = testContext({ url: db.ownerUrl }, { afterSweep: { vacuum: true } });
    expect(await archive(context, { ...EVERYTHING, limit: 1 })).toMatchObject({
      error: null,
      disk: { vacuum: "failed" },
    });
  });

  test("the room adds up over sweeps, and is close to what a rewrite gives back", async () => {
    const { db } = await padded("a", "b", "c", "d");
    const context = testContext(db);
    await archive(context, { ...EVERYTHING, limit: 2 });
    const { disk } = await archive(context, { ...EVERYTHING, limit: 1 });
    const size = async () => Number((await db.query("select pg_table_size('checkpoint_blobs') as n"))[0]?.n);
    const before = await size();
    await db.query("create table rewritten as table checkpoint_blobs");
    await db.query("alter table checkpoint_blobs rename to bloated; alter table rewritten rename to checkpoint_blobs");
    expect((disk?.reusableBytes ?? 0) / (before - (await size()))).toBeCloseTo(1.05, 0.5);
  });

  test("pg_repack is advised for over a gigabyte that is over half of the tables", () => {
    const cases = [
      [6e9, 10e9],
      [4e9, 10e9],
      [0.9e9, 1e9],
    ] as const;
    expect(cases.map(([room, size]) => isRepackWorthwhile(room, size))).toEqual([true, false, false]);
  });
});

test("the history has each run, its outcome and its totals, and names no thread", async () => {
  const { db } = await databaseWith("ann@example.com", "bob@example.com");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, mode: "copy" });
  await db.query(HOLD_ON("ann@example.com"));
  await archive(context, EVERYTHING);
  await recordKilledRun(db, "trim");
  const history = await runs(context, 10);
  expect(history).toMatchObject([
    { mode: "trim", outcome: "killed", status: "failed" },
    {
      mode: "archive",
      outcome: "failed",
      error: expect.stringMatching(/^1 of its threads failed: .*"feedback"/),
      totals: { archived: 1, failed: 1 },
    },
    { mode: "copy", actor: "tester", outcome: "done", totals: { archived: 2 } },
  ]);
  expect(JSON.stringify(history)).not.toContain("example.com");
});

describe("the heartbeat and the webhook", () => {
  const THREAD = "ann@example.com";

  async function monitored(db, status = 200) {
    const requests: { url?: string; authorization?: string; body: string }[] = [];
    const server = createServer(async (request, response) => {
      requests.push({ url: request.url, authorization: request.headers.authorization, body: await text(request) });
      response.writeHead(status, { location: "/elsewhere", connection: "close" }).end();
    }).listen(0, "127.0.0.1");
    await once(server, "listening");
    onCleanup(() => server.close());
    const host = `127.0.0.1:${Reflect.get(Object(server.address()), "port")}`;
    const afterSweep = { heartbeatUrl: `http://${host}/beat/s3cret`, webhookUrl: `http://u:s3cret%25@${host}/hook` };
    const logged: string[] = [];
    const note = (fields, message) => void logged.push(`${message} ${JSON.stringify(fields)}`);
    return {
      ...{ server, requests, logged },
      context: {
        ...testContext(db, { afterSweep, limits: { maxLiveRead: "1min" } }),
        log: { info: note, warn: note, error: note },
      },
      beats: () => requests.filter(({ url }) => url === "/beat/s3cret").length,
      hooks: () => requests.filter(({ url }) => url === "/hook").map(({ body }) => JSON.parse(body)),
    };
  }

  test("a healthy sweep tells both, also when it finds nothing to do", async () => {
    const { context, requests, beats, hooks } = await monitored((await databaseWith(THREAD)).db);
    await archive(context);
    await archive(context, EVERYTHING);
    expect(beats()).toBe(2);
    expect(hooks()).toMatchObject(
      [0, 1].map((archived) => ({ event: "sweep", ok: true, error: null, totals: { archived } })),
    );
    expect(requests.find(({ url }) => url === "/hook")?.authorization).toBe(`Basic ${btoa("u:s3cret%")}`);
  });

  test("a copy, a trim, a narrowed sweep and an interrupted one do not pass for the nightly sweep", async () => {
    const { context, beats, hooks } = await monitored((await databaseWith(THREAD)).db);
    for (const request of [
      { mode: "copy" },
      { mode: "trim" },
      { threadIds: [THREAD] },
      { where: { source: "x" } },
    ] as const) {
      await archive(context, structuredClone(request) as object);
    }
    await archive(context, {}, { signal: AbortSignal.abort() });
    expect([beats(), hooks().length]).toEqual([0, 5]);
  });

  test("a sweep that fails, or cannot start, tells only the webhook, with no thread id or secret", async () => {
    const { db } = await databaseWith(THREAD);
    const { context, beats, hooks, logged } = await monitored(db);
    await db.query(HOLD_ON(THREAD));
    await archive(context, EVERYTHING);
    await expect(archive(context, { threadIds: ["bob@example.com"] })).rejects.toMatchObject({ exitCode: 3 });
    await forbidRecordingRuns(db);
    await expect(archive(context)).rejects.toThrow(/permission denied/);
    await pause(context, "<!channel>");
    await expect(archive(context)).rejects.toMatchObject({ exitCode: 4 });
    const { db: refusing } = testContext({ url: db.url.replace("archiver-password", "wrong-s3cret") });
    await expect(archive({ ...context, db: refusing })).rejects.toMatchObject({ exitCode: 2 });

    const causes = [
      /1 of its threads failed/,
      /There is no thread \[thread\]/,
      /permission denied/,
      /paused.*‹!channel›/,
      /refused the connection/,
    ];
    expect(hooks()).toMatchObject(causes.map((cause) => ({ ok: false, text: expect.stringMatching(cause) })));
    expect(beats()).toBe(0);
    expect(JSON.stringify([hooks(), logged])).not.toMatch(/example\.com|s3cret|archiver-password/);
  });

  test("a monitor that redirects or is down costs a warning that does not show its URL", async () => {
    const { context, server, requests, logged } = await monitored((await databaseWith(THREAD)).db, 302);
    expect(await archive(context)).toMatchObject({ error: null });
    expect(requests).toHaveLength(2);
    await once(server.close(), "close");
    expect(await archive(context)).toMatchObject({ error: null });
    expect(logged.map((line) => /answered 302|could not be reached/.exec(line)?.[0])).toEqual([
      ...["answered 302", "answered 302", "could not be reached", "could not be reached"],
    ]);
    expect(logged.join()).not.toMatch(/s3cret|127\.0\.0\.1/);
  });
});
