import { describe, expect, test } from "vitest";
import { archive } from "../../src/index.js";
import { hasCatalog } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack } from "../support/interference.js";
import { dumpRows } from "../support/postgres.js";

const feedback = (onDelete: string) => `
  create table feedback (thread_id text, checkpoint_ns text, checkpoint_id text,
    foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints on delete ${onDelete});
  insert into feedback select thread_id, checkpoint_ns, checkpoint_id from checkpoints where thread_id = 'a'`;

const TRIGGER = `
  create function noop() returns trigger language plpgsql as 'begin return old; end';
  create trigger audit before delete on checkpoint_blobs for each row execute function noop()`;

describe.each([
  ["a cascading foreign key", feedback("cascade"), /rows of feedback/],
  ["a foreign key that sets NULL", feedback("set null"), /rows of feedback/],
  ["a delete trigger", TRIGGER, /trigger audit on checkpoint_blobs/],
  ["a delete rule", "create rule echo as on delete to checkpoints do also notify gone", /rule echo/],
  ["a child table", "create table extra (more text) inherits (checkpoints)", /extra inherits/],
])("%s", (_name, hazard, message) => {
  test("is refused before anything is changed", async () => {
    const { db } = await databaseWith("a");
    await db.query(hazard);
    await expect(archive(testContext(db), EVERYTHING)).rejects.toMatchObject({
      exitCode: 4,
      message: expect.stringMatching(message),
    });
    expect(await hasCatalog(db)).toBe(false);
  });

  test("is refused when it appears during a sweep", async () => {
    const { db } = await databaseWith("a");
    const before = await dumpRows(db);
    const context = testContext(db);
    await beforeReadBack(context, () => db.query(hazard));
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 0, error: { exitCode: 4 } });
    expect(await dumpRows(db)).toEqual(before);
  });
});

test("a trigger that the settings vouch for is allowed", async () => {
  const { db } = await databaseWith("a");
  await db.query(TRIGGER);
  expect(await archive(testContext(db, { allowTriggers: ["audit"] }), EVERYTHING)).toMatchObject({ archived: 1 });
});

test("a thread that a plain foreign key holds on to fails alone", async () => {
  const { db } = await databaseWith("a", "b", "c");
  await db.query(feedback("no action"));
  const held = await dumpRows(db, "public", "a");
  expect(await archive(testContext(db), EVERYTHING)).toMatchObject({ archived: 2, failures: [{ threadId: "a" }] });
  expect(await dumpRows(db)).toEqual(held);
});

test("row-level security fails aloud instead of giving a partial archive", async () => {
  const { db } = await databaseWith("a");
  await db.query(`alter table checkpoint_blobs enable row level security;
    create policy some_rows on checkpoint_blobs using (channel <> 'notes')`);
  const before = await dumpRows(db);
  await expect(archive(testContext(db), EVERYTHING)).rejects.toMatchObject({
    hint: expect.stringMatching(/BYPASSRLS/),
  });
  expect(await dumpRows(db)).toEqual(before);
});

test("the long-term store and the tables' definitions are never touched", async () => {
  const { db } = await databaseWith("a");
  await db.query("create table store (prefix text, key text, value jsonb); insert into store values ('a', 'a', '1')");
  const definitions = () =>
    db.admin(`select relname, xmin::text, relnatts, relhastriggers from pg_class
      where relnamespace = 'public'::regnamespace order by 1`);
  const before = await definitions();
  expect(await archive(testContext(db), EVERYTHING)).toMatchObject({ archived: 1 });
  expect(await definitions()).toEqual(before);
  expect(await db.query("table store")).toEqual([{ prefix: "a", key: "a", value: 1 }]);
});
