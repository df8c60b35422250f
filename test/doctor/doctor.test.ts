import { once } from "node:events";
import { readdirSync, rmSync, statSync } from "node:fs";
import { createServer } from "node:net";
import { describe, expect, test } from "vitest";
import { archive, doctor, init, pause, setGuard, verify } from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { loseClaims, setWrapperWriteTimes } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { mustInject } from "../support/interference.js";
import { checkVersion, Database, freePort } from "../support/internals.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { dumpRows, throughPgbouncer } from "../support/postgres.js";
import { redisTarget } from "../support/redis.js";
import { failing, startStoreProxy } from "../support/store-proxy.js";
import { folderTarget, hasServer, s3Target } from "../support/stores.js";

/** Each finding as one line. Every one that is not ok must say how to mend it. */
async function findings(settings, env = process.env) {
  const report = await doctor(settings, env);
  for (const { status, hint } of report.checks) expect(Boolean(hint)).toBe(status !== "ok");
  expect(report.ok).toBe(report.failures === 0);
  return report.checks.map(({ status, name, message, hint }) => `${status} ${name}: ${message}. ${hint ?? ""}`);
}

const failuresIn = (lines: string[]) => lines.filter((line) => line.startsWith("failure"));
const like = (...patterns: RegExp[]) => patterns.map((pattern) => expect.stringMatching(pattern));
const including = (...patterns: RegExp[]) => expect.arrayContaining(like(...patterns));

test("before init it passes, warns of what is missing, and changes nothing", async () => {
  const { db } = await databaseWith("a");
  const store = folderTarget();
  const before = await dumpRows(db);
  const lines = await findings(testContext(db, { store: store.url }).settings);
  expect(lines.filter((line) => !line.startsWith("ok"))).toEqual(
    like(
      /^warning role.*pg_monitor/,
      /^warning returning users/,
      /^warning labels: .* 1 of 1 live thread.*Wrap the saver/,
    ),
  );
  expect(lines).toEqual(including(/ok pooler: A direct/, /ok catalog: There is none yet/, /ok ownership: .*unused/));
  expect(await dumpRows(db)).toEqual(before);
  expect(await db.admin("select nspname from pg_namespace where nspname !~ '^(pg_|information|public)'")).toEqual([]);
  const names = readdirSync(store.path, { recursive: true, encoding: "utf8" });
  expect(names.filter((name) => statSync(`${store.path}/${name}`).isFile())).toEqual([]);
});

test.each([
  ["python", /Python or current JS/],
  ["js-legacy", /up to 1\.0\.5/],
  ["python-shallow", /shallow/],
] as const)("it names the layout of %s", async (corpus, name) => {
  const lines = await findings(testContext(await loadCorpus(corpus)).settings);
  expect(lines.find((line) => line.startsWith("ok layout"))).toMatch(name);
  expect(failuresIn(lines)).toEqual([]);
});

test("it goes on past each failure, and tells of all of them", async () => {
  const { db } = await databaseWith();
  await db.admin(`revoke create on database ${db.name} from archiver; revoke temporary on database ${db.name} from public;
    alter role archiver in database ${db.name} set default_transaction_read_only = on`);
  await db.query(`revoke delete, insert on checkpoints from archiver; revoke select, update on checkpoint_writes from archiver;
    alter table checkpoint_blobs enable row level security;
    alter table checkpoint_writes drop constraint checkpoint_writes_pkey; drop index if exists checkpoint_writes_thread_id_idx;
    create index on checkpoint_writes (checkpoint_ns, thread_id);
    create table notes (a text, b text, c text, constraint gone foreign key (a, b, c) references checkpoints on delete cascade,
      constraint kept foreign key (a, b, c) references checkpoints);
    create table threads (id text primary key); alter table checkpoints add constraint parent foreign key (thread_id) references threads;
    create function stamp() returns trigger language plpgsql as 'begin return new; end';
    create trigger stamp before insert on checkpoints for each row execute function stamp()`);
  const { settings } = testContext(db, {
    schemas: ["Public", "public"],
    policy: { table: { name: "threads" } },
    retention: { objectLock: "compliance" },
  });
  const lines = await findings(settings);
  expect(failuresIn(lines)).toEqual(
    like(
      /primary: .*read-only/,
      /role: .*TEMPORARY/,
      /layout: .*"Public"."checkpoints" does not exist.*case-sensitive/,
      /privileges: No INSERT, DELETE on "public"."checkpoints"/,
      /privileges: No SELECT on "public"."checkpoint_writes"/,
      /row security: .*"checkpoint_blobs".*BYPASSRLS/,
      /hazards: .*foreign key gone/,
      /policy.table: .*no column "thread_id"/,
      /catalog: .*may not create.*--print-sql/,
      /object lock: .*folder, which has no Object Lock/,
    ),
  );
  expect(lines).toEqual(
    including(
      /^warning privileges: No UPDATE on "public"."checkpoint_writes",/,
      /^warning indexes: "public"."checkpoint_writes".*CREATE INDEX CONCURRENTLY/,
      /^warning hazards: .*foreign key kept/,
      /^warning hazards: .*foreign key parent/,
      /^warning hazards: The trigger stamp/,
      /^ok store/,
    ),
  );
});

test("it tells of a schema or a catalog that the role may not use", async () => {
  const { db } = await databaseWith();
  const context = testContext(db);
  await init(testContext({ url: db.adminUrl }, { store: context.settings.store }));
  await db.admin("revoke usage on schema public, coldthread from public, archiver");
  expect(failuresIn(await findings(context.settings))).toEqual(
    like(/privileges: No USAGE/, /catalog: .*lacks privileges on the schema coldthread.*--print-sql/),
  );
});

test("a pause is a warning, and a damaged archive a failure", async () => {
  const context = testContext((await databaseWith("a")).db);
  await archive(context, EVERYTHING);
  expect(await findings(context.settings)).toEqual(including(/^ok pause/, /^ok archives/, /^ok ownership: .*belongs/));
  await pause(context, "incident 7");
  rmSync(pathOf(context, (await archiveKeys(context))[0] ?? ""));
  await verify(context);
  expect(await findings(context.settings)).toEqual(
    including(/^warning pause: .*incident 7.*resume/, /^failure archives: 1 archive/),
  );
});

test("a store that is another's, or not the one with the archives, fails", async () => {
  const { db } = await databaseWith("a");
  const [mine, theirs] = [testContext(db), testContext((await databaseWith()).db)];
  await archive(mine, EVERYTHING);
  const failures = async (context, store) => failuresIn(await findings({ ...context.settings, store }));
  expect(await failures(theirs, mine.settings.store)).toEqual(like(/ownership: .*another catalog/));
  expect(await failures(mine, theirs.settings.store)).toEqual(like(/ownership: .*not the store that holds/));
  await loseClaims(db);
  expect(await failures(mine, mine.settings.store)).toEqual(like(/ownership: .*Another database has used/));
});

test("a recent wrapper, or the guard, protects a returning user", async () => {
  const { db, saver } = await databaseWith();
  const context = testContext({ url: db.ownerUrl });
  await init(context);
  expect(
    await findings(
      testContext({ url: db.ownerUrl }, { store: context.settings.store, policy: { remove: "auto" } }).settings,
    ),
  ).toEqual(including(/^ok returning users: .*newest state stays/));
  await supportAgent(wrap(saver, context)).say("a", "hello");
  expect(await findings(context.settings)).toEqual(including(/^ok returning users: A wrapped saver/));
  await setWrapperWriteTimes(db, new Date("2020-02-03T12:00Z"), ["a"]);
  expect(await findings(context.settings)).toEqual(including(/^warning returning users: .*since 2020-02-03/));
  await setGuard(context, "on");
  expect(await findings(context.settings)).toEqual(including(/^ok returning users: The guard/, /^ok hazards/));
  await db.query("alter table checkpoint_blobs disable trigger coldthread_guard");
  expect(await findings(context.settings)).toEqual(including(/^warning returning users: .*disabled.*guard on/));
});

describe("the queue", () => {
  const queueIn = async (db, overrides = {}) =>
    (await findings(testContext(db, overrides).settings)).filter((line) => /^\w+ queue:/.test(line));

  test("in Postgres needs a schema, which is a failure only where workers are wanted", async () => {
    const { db } = await databaseWith();
    expect(await queueIn(db)).toEqual(like(/^ok queue: .*in Postgres/));
    await db.admin(`revoke create on database ${db.name} from archiver; create schema coldthread_queue`);
    expect(await queueIn(db)).toEqual(like(/^warning queue: .*may not create.*Only `worker`/));
    const [line = ""] = await queueIn(db, { schedule: {} });
    expect(line).toMatch(/^failure queue/);
    await db.admin(line.replace(/.*DBA run: /, ""));
    expect(await queueIn(db, { schedule: {} })).toEqual(like(/^ok queue/));
    await db.admin("create table coldthread_queue.migration ()");
    expect(await queueIn(db, { schedule: {} })).toEqual(like(/^failure queue: .*belong to postgres.*one role/));
  });

  test("at an address of its own is the one that the hint names", async () => {
    const queueUrl = `postgres://me@127.0.0.1:${await freePort()}/none`;
    expect(await queueIn({ url: queueUrl }, { queueUrl })).toEqual(like(/^failure queue: .*COLDTHREAD_QUEUE_URL\.$/));
  });

  test.skipIf(!hasServer("pgbouncer"))("cannot go through a pooler in transaction mode", async () => {
    const { db } = await databaseWith();
    const url = throughPgbouncer(db.url);
    expect(
      await Promise.all([queueIn({ url }), queueIn(db, { queueUrl: url }), queueIn({ url }, { queueUrl: db.url })]),
    ).toEqual([
      like(/^warning queue: .*LISTEN.*COLDTHREAD_QUEUE_URL/),
      like(/^failure queue: .*LISTEN/),
      like(/^ok queue/),
    ]);
  });

  test.skipIf(!hasServer("redis"))("in Redis is checked even with the database away", async () => {
    const port = await freePort();
    const db = { url: `postgres://me@127.0.0.1:${port}/none` };
    expect(await queueIn(db)).toEqual([]);
    expect(await queueIn(db, { queueUrl: (await redisTarget()).url })).toEqual(like(/^ok queue: .*in Redis/));
    const lines = await queueIn(db, { queueUrl: `redis://:s3cret@127.0.0.1:${port}` });
    expect(lines).toEqual(like(/^failure queue: Cannot use Redis.*COLDTHREAD_QUEUE_URL/));
    expect(lines.join()).not.toContain("s3cret");
  });
});

test("Postgres 13 is the oldest, and 18 the newest that was tried", () => {
  expect(["9.6.24", "12.22", "13.0", "18beta1", "19.0"].map((version) => checkVersion({ version }).status)).toEqual([
    ...["failure", "failure", "ok", "ok", "warning"],
  ]);
});

describe("a database that is not there", () => {
  test("is one failure, and the store is still checked", async () => {
    const { settings } = testContext({ url: `postgres://me:s3cret@127.0.0.1:${await freePort()}/none` });
    const lines = await findings(settings);
    expect(lines).toEqual(including(/^failure database: Cannot reach Postgres/, /^ok store/));
    expect(lines.join()).not.toContain("s3cret");
    expect(await findings({ ...settings, databaseUrl: undefined, store: undefined })).toEqual(
      including(/^failure database: .*COLDTHREAD_DATABASE_URL/, /^failure store: .*COLDTHREAD_STORE/),
    );
  });

  test("is given up on when it accepts a connection and says nothing", async () => {
    const port = await freePort();
    const silent = createServer((socket) => socket.resume()).listen(port, "127.0.0.1");
    await once(silent, "listening");
    onCleanup(() => silent.close());
    const db = new Database(
      { databaseUrl: `postgres://me@127.0.0.1:${port}/none` },
      {
        lockTimeout: 0,
        statementTimeout: 0,
        connectTimeout: 50,
      },
    );
    await expect(db.query("select")).rejects.toMatchObject({
      code: "unavailable",
      message: expect.stringMatching(/no answer/),
    });
  });
});

describe.skipIf(!hasServer("seaweedfs"))("in a bucket", () => {
  async function probe(hook) {
    const target = s3Target();
    const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL ?? "", hook && mustInject(hook));
    onCleanup(() => proxy.close());
    const context = testContext({ url: "postgres://unused" }, { store: target.url }, target.env);
    const lines = await findings(
      { ...context.settings, databaseUrl: undefined },
      { ...target.env, AWS_ENDPOINT_URL: proxy.url },
    );
    const left = await collect((await context.store()).list(""));
    return { lines: lines.filter((line) => / store:/.test(line)), left: left.length };
  }
  const denied = { answer: { status: 403, code: "AccessDenied" } };
  const deleting = (fault) => (request) => (request.operation.startsWith("Delete") ? fault : undefined);

  test.each([
    ["all is well", undefined, /^ok store/, 0],
    ["a write is denied", failing("PutObject", denied), /^failure store/, 0],
    ["a write is lost", failing("PutObject", { drop: true }), /^failure store: .*did not give back/, 0],
    ["a read is corrupt", failing("GetObject", { corrupt: "response" }, 1), /^failure store/, 0],
    ["a listing is denied", failing("ListObjectsV2", denied), /^failure store/, 0],
    ["a delete is denied", deleting(denied), /^failure store: doctor-probe-\w+ was left behind/, 1],
  ])("the probe tells when %s", async (_name, hook, line, left) => {
    expect(await probe(hook)).toEqual({ lines: like(line), left });
  });
});
