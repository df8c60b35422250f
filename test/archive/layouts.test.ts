import { expect, test } from "vitest";
import { archive, restore, show } from "../../src/index.js";
import { threadRecords } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { DAY, EVERYTHING, envOf, HOUR, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { loadInput } from "../support/corpus.js";
import { beforeReadBack } from "../support/interference.js";
import { dumpRows, type TestDatabase } from "../support/postgres.js";

const ALL = ["--older-than", "0s", "--include", "all"];
const KEY = "thread_id, checkpoint_ns, checkpoint_id";

/** Every command that judges or removes the thread must fail with that message, and change nothing. */
async function expectRefusals(db: TestDatabase, id: string, message: RegExp, exitCode: number) {
  const [context, before] = [testContext(db), await dumpRows(db)];
  const erase = ["erase", id, "--reason", "asked", "--override-retention", "--yes"];
  for (const command of [["doctor"], ["plan"], ["archive", ...ALL], ["trim", ...ALL], erase, ["forget", id]]) {
    const { stdout, stderr, code } = await runCli(command, envOf(context));
    expect([command[0], code, stdout + stderr]).toEqual([
      command[0],
      command[0] === "doctor" ? 1 : exitCode,
      expect.stringMatching(message),
    ]);
  }
  expect(await dumpRows(db)).toEqual(before);
}

test("a tenant in the tables' keys is refused by name", async () => {
  const db = await loadInput("tenant-in-key");
  await expectRefusals(db, "1", /has "org" in its unique index/, 4);
  expect(await threadRecords(db)).toEqual([]);
});

test("views in place of the tables are refused by name", async () => {
  const { db } = await databaseWith("a");
  for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]) {
    await db.query(`alter table ${table} rename to real_${table}; create view ${table} as table real_${table}`);
  }
  await expectRefusals(db, "a", /is a view/, 2);
});

test("what was archived before a tenant joined the key still comes back", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await db.query(`alter table checkpoints add org text default 'north', drop constraint checkpoints_pkey,
    add primary key (${KEY}, org)`);
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ restored: 1 });
  expect(await agent.transcript("a")).toHaveLength(2);
});

/** The thread's first `early` checkpoints lie in the partition `early`, and the rest in `late`. */
async function partitioned(early: number) {
  const { db, agent } = await databaseWith("a");
  await db.query(`alter table checkpoints rename to stock;
    create table checkpoints (like stock, at date not null, primary key (${KEY}, at)) partition by range (at);
    create table early partition of checkpoints for values from ('2020-01-01') to ('2021-01-01');
    create table late partition of checkpoints for values from ('2021-01-01') to (maxvalue);
    insert into checkpoints select *,
      case when row_number() over (order by checkpoint_id) <= ${early} then date '2020-06-01' else current_date end
    from stock`);
  const attach = "alter table checkpoints attach partition early for values from ('2020-01-01') to ('2021-01-01')";
  return { db, agent, context: testContext(db), before: await dumpRows(db), attach };
}

test("a restore into a partition that has gone says so, and works once it is back", async () => {
  const { db, context, before, attach } = await partitioned(2);
  await archive(context, EVERYTHING);
  await db.query("alter table checkpoints detach partition early");
  const refused = {
    failures: [{ exitCode: 4, message: expect.stringMatching(/"checkpoints" has no partition.*attach/s) }],
  };
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject(refused);
  expect(Object.values(await dumpRows(db)).flat()).toEqual([]);
  expect(await restore(context, { threadIds: ["a"], toSchema: "copy" })).toMatchObject({ restored: 1 });
  await db.query(attach);
  await restore(context, { threadIds: ["a"] });
  expect(await dumpRows(db)).toEqual(before);
});

test.each([2, 99])(
  "a thread archived while %i checkpoints were detached is whole once they are back",
  async (early) => {
    const { db, context, before, attach } = await partitioned(early);
    await db.query("alter table checkpoints detach partition early");
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1 });
    await db.query(attach);
    expect(await idleSweep(context)).toMatchObject({ healed: 1, unhealed: 0 });
    expect(await dumpRows(db)).toEqual(before);
  },
);

test("a partition that is dropped in mid-archive leaves the thread's other rows alone", async () => {
  const { db, context } = await partitioned(2);
  let left: unknown;
  await beforeReadBack(context, async () => {
    await db.query("drop table early");
    left = await dumpRows(db);
  });
  expect(await archive(context, EVERYTHING)).toMatchObject({
    archived: 0,
    skips: [{ reason: expect.stringContaining("changed") }],
  });
  expect(await dumpRows(db)).toEqual(left);
});

test.each(["9999-12-31T23:59:59.999-05:00", "0000-01-01T00:00:00Z"])("a ts of %s is no time", async (ts) => {
  const { db } = await databaseWith("a");
  await db.query("update checkpoints set checkpoint = jsonb_set(checkpoint, '{ts}', to_jsonb($1::text))", [ts]);
  const context = testContext(db);
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, failures: [] });
  const { state, firstActivity, lastActivity, retainUntil } = await show(context, "a");
  expect(state).toBe("unknown");
  // The times come from the checkpoints' ids.
  expect(Number(firstActivity)).toBeGreaterThan(Date.now() - HOUR);
  expect(lastActivity?.getTime()).toBeLessThanOrEqual(Date.now());
  expect(Number(retainUntil)).toBeLessThan(Date.now() + 36_500 * DAY);
});
