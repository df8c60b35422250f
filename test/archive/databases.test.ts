import { beforeAll, describe, expect, test, vi } from "vitest";
import { archive, doctor, pause, restore, resume, verify } from "../../src/index.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { ownServer } from "../support/copies.js";
import { toProblem } from "../support/internals.js";
import { createDatabase, dumpRows, type TestDatabase, throughPgbouncer } from "../support/postgres.js";
import { hasServer } from "../support/stores.js";

const TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"];
const KEYS = {
  checkpoints: "thread_id, checkpoint_ns, checkpoint_id",
  checkpoint_blobs: "thread_id, checkpoint_ns, channel, version",
  checkpoint_writes: "thread_id, checkpoint_ns, checkpoint_id, task_id, idx",
};
const IDS = ["0b0e2f6a-1111-4222-8333-000000000001", "fb0e2f6a-1111-4222-8333-000000000002"];

const onEachTable = (db: TestDatabase, sql: (table: string) => string) => db.query(TABLES.map(sql).join(";"));

/** Trims, archives, verifies and restores every thread, in place and into a new schema. Returns what doctor found. */
async function roundTrip(db: TestDatabase, { url = db.url, schema = "public", sameCopy = true } = {}) {
  const context = testContext({ url }, { schema, afterSweep: { vacuum: true } });
  const before = await dumpRows(db, schema);
  const { checks } = await doctor(context.settings);
  expect(checks.filter(({ status }) => status === "failure")).toEqual([]);
  const whole = { failures: [], skips: [] };
  const restoreAll = async () => {
    expect(await verify(context)).toMatchObject({ damaged: 0, failed: 0 });
    expect(await restore(context, { all: true })).toMatchObject({ restored: 2, ...whole });
    expect(await dumpRows(db, schema)).toEqual(before);
  };

  expect(await archive(context, { ...EVERYTHING, mode: "trim" })).toMatchObject({ archived: 2, error: null, ...whole });
  expect((await dumpRows(db, schema)).checkpoints).toHaveLength(2);
  await restoreAll();

  const report = await archive(context, EVERYTHING);
  expect(report).toMatchObject({ archived: 2, error: null, disk: { vacuum: "not permitted" }, ...whole });
  expect(Object.values(await dumpRows(db, schema)).flat()).toEqual([]);
  expect(await restore(context, { all: true, toSchema: "copy" })).toMatchObject({ restored: 2, ...whole });
  if (sameCopy) expect(await dumpRows(db, "copy")).toEqual(before);
  await restoreAll();
  return (name: string) => checks.find((check) => check.name === name)?.message;
}

/** Moves the rows into partitioned tables. */
const partition = (db: TestDatabase, by: string, bounds: string[], extraKey = "") =>
  onEachTable(
    db,
    (table) => `alter table ${table} rename to old;
      create table ${table} (like old including defaults) partition by ${by};
      ${bounds.map((bound, n) => `create table ${table}_${n} partition of ${table} ${bound};`).join("")}
      insert into ${table} table old; drop table old; alter table ${table} add primary key (${KEYS[table]}${extraKey})`,
  );

test("tables partitioned by a hash of the thread id", async () => {
  const { db, agent } = await databaseWith("a", "b");
  await partition(
    db,
    "hash (thread_id)",
    [0, 1, 2].map((n) => `for values with (modulus 3, remainder ${n})`),
  );
  expect((await roundTrip(db))("layout")).toMatch(/partitioned/);
  await agent.say("a", "again");
  expect(await agent.transcript("a")).toHaveLength(4);
});

test("tables partitioned by a created_at that is in the primary key", async () => {
  const { db } = await databaseWith("a", "b");
  await onEachTable(
    db,
    (table) => `alter table ${table} add created_at timestamptz not null default now();
      update ${table} set created_at = '2024-01-01' where (ctid::text::point)[1]::int % 2 = 0`,
  );
  await partition(
    db,
    "range (created_at)",
    ["for values from (minvalue) to ('2025-01-01')", "default"],
    ", created_at",
  );
  // With this key the saver's ON CONFLICT no longer keeps a blob from being written twice.
  await db.query(`insert into checkpoint_blobs select thread_id, checkpoint_ns, channel, version, type, blob, '2023-01-01'
    from checkpoint_blobs`);
  await roundTrip(db);
});

test("added columns of odd types, and dropped ones", async () => {
  const { db } = await databaseWith("a", "b");
  await db.query(
    "create type mood as enum ('calm', 'it''s bad'); create domain score as numeric(5, 2) check (value > 0)",
  );
  await onEachTable(
    db,
    (table) => `alter table ${table} add gone int default 1, add tags text[] default '{"a,b",NULL}',
        add moods mood[] default '{calm}', add mood mood not null default 'it''s bad', add score score default 1.5,
        add "Odd ""name""" json default '{"a":  1.0}', add span tstzrange default '[2024-01-01,)', add spot point default '(0.1,2)',
        add id bigint generated always as identity, add serial serial,
        add size int generated always as (length(thread_id)) stored;
      alter table ${table} drop gone`,
  );
  // A new table gets no generated column.
  await roundTrip(db, { sameCopy: false });
});

test("uuid id columns", async () => {
  const { db } = await databaseWith(...IDS);
  await onEachTable(db, (table) => `alter table ${table} alter thread_id type uuid using thread_id::uuid`);
  await db.query(`alter table checkpoints alter checkpoint_id type uuid using checkpoint_id::uuid,
      alter parent_checkpoint_id type uuid using parent_checkpoint_id::uuid;
    alter table checkpoint_writes alter checkpoint_id type uuid using checkpoint_id::uuid, alter task_id type uuid using task_id::uuid`);
  expect((await roundTrip(db))("layout")).toMatch(/uuid ids/);
});

test("a schema with quotes, spaces and capitals in its name", async () => {
  const { db } = await databaseWith("a", "b");
  await db.query(
    `alter schema public rename to "Tenant ""A"".it's \\ $1"; grant usage on schema "Tenant ""A"".it's \\ $1" to archiver`,
  );
  await roundTrip(db, { schema: `Tenant "A".it's \\ $1` });
});

test("a LATIN1 database", async () => {
  const db = await createDatabase();
  const elsewhere = Object.assign(new URL(db.adminUrl), { pathname: "/postgres" }).href;
  await db.drop();
  const { db: cluster } = testContext({ url: elsewhere });
  await cluster.query(`create database ${db.name} template template0 encoding 'LATIN1' locale 'C' owner app`);
  await db.admin(`grant create on database ${db.name} to archiver`);
  const agent = supportAgent(await openSaver(db));
  await db.query("grant select, insert, update, delete on all tables in schema public to archiver");
  for (const id of ["zoë", "ÿ"]) await agent.say(id, "déjà vu", { tenant: "Müller" });
  await roundTrip(db);
  const refusal = await pause(testContext(db), "日本").catch(toProblem);
  expect(refusal).toMatchObject({ message: expect.stringMatching(/encoding cannot hold.*UTF8 database/) });
});

describe.skipIf(!hasServer("pgbouncer"))("pgbouncer in transaction mode", () => {
  test("carries everything but the queue", async () => {
    const { db } = await databaseWith("a", "b");
    const url = throughPgbouncer(db.url);
    expect((await roundTrip(db, { url }))("pooler")).toMatch(/transaction mode/);
    const context = testContext({ url });
    await pause(context, "incident");
    expect(await resume(context)).toMatchObject({ wasPaused: true });
  });

  test("a wrong password is a mistake in the settings", async () => {
    const url = throughPgbouncer((await createDatabase()).url).replace("archiver-password", "wrong");
    await expect(testContext({ url }).db.query("select")).rejects.toMatchObject({ exitCode: 2 });
  });
});

describe("TLS", () => {
  let server: Awaited<ReturnType<typeof ownServer>>;
  beforeAll(async () => {
    server = await ownServer({ tls: true });
  });

  test.each([
    ["require", false, /certificate not verified/],
    ["verify-full", true, /with verified TLS/],
  ])("sslmode=%s, with no warning from the driver", async (mode, withRoot, route) => {
    const db = await createDatabase({ clusterUrl: server.url });
    const agent = supportAgent(await openSaver(db));
    for (const id of ["a", "b"]) await agent.say(id, "hello");
    const warned = vi.spyOn(process, "emitWarning");
    const url = `${db.url}?sslmode=${mode}${withRoot ? `&sslrootcert=${server.certificateFile}` : ""}`;
    const found = await roundTrip(db, { url });
    expect([found("pooler"), found("queue")]).toEqual(
      [route, /^Workers can/].map((line) => expect.stringMatching(line)),
    );
    expect(warned).not.toHaveBeenCalled();
  });

  test.each(["sslmode=verify-full", "sslmode=verify-ca", "sslmode=require&sslrootcert=system"])(
    "an unknown authority is one clear line with %s",
    async (query) => {
      const problem = await testContext({ url: `${server.url}?${query}` })
        .db.query("select")
        .catch(toProblem);
      expect(problem).toMatchObject({
        exitCode: 2,
        message: expect.stringMatching(
          /^No TLS connection to Postgres at \S+: self.signed certificate\. .*sslrootcert.*$/,
        ),
      });
    },
  );

  test("a server without TLS is never used in the clear", async () => {
    const url = `${(await createDatabase()).url}?sslmode=require`;
    await expect(testContext({ url }).db.query("select")).rejects.toThrow(/does not support SSL/);
  });
});
