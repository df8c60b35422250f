import { describe, expect, test } from "vitest";
import { archive, list, restore, show } from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { beforeStatement } from "../support/interference.js";
import { archiveKeys } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { keepGenerations } from "../support/returning.js";

const A = { threadIds: ["a"] };
const refusal = (message: RegExp) => ({
  restored: 0,
  failures: [{ exitCode: 4, message: expect.stringMatching(message) }],
});

async function archivedA(prepare = "select") {
  const { db, agent, saver } = await databaseWith("a");
  await db.query(prepare);
  const context = testContext(db);
  const before = await dumpRows(db);
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1 });
  return { db, agent, saver, context, before };
}

test("a thread paused at interrupt() resumes to its end, and no finished node runs twice", async () => {
  const { db, agent } = await databaseWith();
  await agent.say("a", "a refund, please");
  const context = testContext(db);
  expect(await archive(context, { olderThan: 0 })).toMatchObject({ archived: 0, kept: 1 });
  expect(await archive(context, { olderThan: 0, include: ["waiting"] })).toMatchObject({ archived: 1 });
  expect(await agent.transcript("a")).toEqual([]);

  await restore(context, A);
  await agent.answer("a", "yes");
  expect(await agent.transcript("a")).toEqual(["a refund, please", "Done: a refund, please (approval: yes)"]);
  expect(agent.ran).toEqual(["draft", "approve"]);
});

test("many restores of one thread at once restore it once", async () => {
  const { db, context, before } = await archivedA();
  const reports = await Promise.all(Array.from({ length: 20 }, () => restore(context, A)));
  expect(reports.filter(({ restored }) => restored === 1)).toHaveLength(1);
  expect(reports.filter(({ skipped }) => skipped === 1)).toHaveLength(19);
  expect(await dumpRows(db)).toEqual(before);
});

test("an unknown thread fails without stopping the others", async () => {
  const { context } = await archivedA();
  expect(await restore(context, { threadIds: ["nobody", "a"] })).toMatchObject({
    restored: 1,
    failures: [{ exitCode: 3 }],
  });
  expect(await restore(context, { ...A, generation: 2 })).toMatchObject({ failures: [{ exitCode: 3 }] });
});

describe("generations", () => {
  test("a restored thread rests, then reuses its archive if unchanged, and otherwise makes a new one", async () => {
    const { db, agent, context, before } = await archivedA();
    const eager = testContext(db, { store: context.settings.store, policy: { finished: "0s" } });
    await restore(context, A);
    expect(await archive(eager, A)).toMatchObject({
      archived: 0,
      skips: [{ reason: expect.stringMatching(/restored/) }],
    });

    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, reused: 1 });
    expect(await archiveKeys(context)).toHaveLength(1);

    await restore(context, A);
    await agent.say("a", "more");
    const longer = await dumpRows(db);
    await keepGenerations(context);
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, reused: 0 });
    expect(await show(context, "a")).toMatchObject({ generation: 2, parent: 1, needsParent: false, kind: "whole" });

    await restore(context, { ...A, generation: 1 });
    expect(await dumpRows(db)).toEqual(before);
    await restore(context, { ...A, generation: 2 });
    expect(await dumpRows(db)).toEqual(longer);
  });

  test("a longer retention is not lost by reusing an archive", async () => {
    const { db, context } = await archivedA();
    const [first] = await collect(list(context));
    await restore(context, A);
    await archive(testContext(db, { store: context.settings.store, retention: { keep: "700d" } }), EVERYTHING);
    const [second] = await collect(list(context));
    expect(Number(second.retainUntil) - Number(first.retainUntil)).toBe(335 * 86_400_000);
  });

  test("--keep-rows deletes nothing, and its copy can bring back what the application deletes", async () => {
    const { db, saver } = await databaseWith("a");
    const context = testContext(db);
    const before = await dumpRows(db);
    expect(await archive(context, { ...EVERYTHING, mode: "copy" })).toMatchObject({ archived: 1, disk: null });
    expect(await dumpRows(db)).toEqual(before);
    expect(await restore(context, { all: true })).toMatchObject({ restored: 0, skipped: 1 });
    await saver.deleteThread("a");
    expect(await restore(context, { all: true })).toMatchObject({ restored: 0, skipped: 1 });
    expect(await restore(context, { all: true, evenIfForgotten: true })).toMatchObject({ restored: 1 });
    expect(await dumpRows(db)).toEqual(before);
  });
});

describe("a different conversation under the same id", () => {
  test("is refused, can be restored beside it, and is archived as a generation of its own", async () => {
    const { db, agent, context } = await archivedA();
    await agent.say("a", "a new start");
    const stranger = await dumpRows(db);
    const refused = await restore(context, A);
    expect(refused).toMatchObject(refusal(/different conversation.*new id.*another schema/));
    expect(refused.failures[0]?.cliMessage).toMatch(/different conversation.*--as.*--to-schema/);
    expect(await dumpRows(db)).toEqual(stranger);

    expect(await restore(context, { ...A, as: "old a" })).toMatchObject({ restored: 1 });
    expect((await agent.transcript("old a"))[0]).toBe("hello from a");

    expect(await archive(context, { ...EVERYTHING, ...A })).toMatchObject({ archived: 1, healed: 0, unhealed: 1 });
    expect(await show(context, "a")).toMatchObject({ generation: 2, parent: null, kind: "another" });
    await restore(context, A);
    expect(await dumpRows(db, "public", "a")).toEqual(stranger);
  });

  test("is noticed when it starts during the restore", async () => {
    const { db, agent, context } = await archivedA();
    let stranger: unknown;
    beforeStatement(STATEMENT.countRestoredRows, async () => {
      await db.query(`insert into checkpoints values ('a', '', 'ffffffff-new', null, null, '{}', '{}')`);
      stranger = await dumpRows(db);
    });
    expect(await restore(context, A)).toMatchObject(refusal(/different conversation/));
    expect(await dumpRows(db)).toEqual(stranger);
    expect(agent.ran).toHaveLength(2);
  });

  test("--as never hides another archived thread", async () => {
    const { db } = await databaseWith("a", "b");
    const context = testContext(db);
    await archive(context, EVERYTHING);
    expect(await restore(context, { ...A, as: "b" })).toMatchObject(refusal(/different conversation/));
  });
});

describe("elsewhere", () => {
  test("missing tables are made as they were, closed to others, and the saver's setup() accepts them", async () => {
    const { db, context, before } = await archivedA(
      "alter table checkpoints add created_at timestamptz not null default now()",
    );
    const other = await createDatabase();
    expect(await restore(context, { ...A, toUrl: other.ownerUrl, toSchema: 'The "Audit"' })).toMatchObject({
      restored: 1,
    });
    expect(await dumpRows(other, 'The "Audit"')).toEqual(before);
    expect(await restore(context, { ...A, toUrl: other.ownerUrl })).toMatchObject({ restored: 1 });
    expect(await other.query("table checkpoint_migrations")).toEqual(await db.query("table checkpoint_migrations"));
    const keys = "select indexdef from pg_indexes where schemaname = 'public' order by 1";
    expect(await other.query(keys)).toEqual(await db.query(keys));
    const grants =
      "select from information_schema.table_privileges where table_schema = 'public' and grantee <> current_user";
    expect(await other.query(grants)).toEqual([]);

    const agent = supportAgent(await openSaver(other));
    await agent.say("a", "again");
    expect(await agent.transcript("a")).toHaveLength(4);
    expect(await show(context, "a")).toMatchObject({ status: "archived" });
  });

  test("a default that is not known to be harmless is not run", async () => {
    const { db, context } = await archivedA("alter table checkpoints add pid int not null default pg_backend_pid()");
    expect(await restore(context, { ...A, toSchema: "audit" })).toMatchObject({ restored: 1 });
    const pid =
      "select column_default, is_nullable from information_schema.columns where table_schema = 'audit' and column_name = 'pid'";
    expect(await db.admin(pid)).toEqual([{ column_default: null, is_nullable: "YES" }]);
  });
});

describe("columns are matched by name", () => {
  test("into tables that have since gained and reordered columns", async () => {
    const { db, agent, context } = await archivedA();
    await db.query(`alter table checkpoints add tier text not null default 'basic', drop metadata, add metadata jsonb`);
    expect(await restore(context, A)).toMatchObject({ restored: 1 });
    expect(await agent.transcript("a")).toHaveLength(2);
  });

  test("a column that is gone may be dropped only if it held nothing but its default", async () => {
    const { db, context } = await archivedA("alter table checkpoints add tier text default 'basic'");
    await db.query("alter table checkpoints drop tier");
    expect(await restore(context, A)).toMatchObject({ restored: 1 });
  });

  test.each([
    ["is gone", "drop tier"],
    ["is too short", "alter tier type varchar(2)"],
    ["has another type", "drop tier, add tier int"],
  ])("a column with data that %s is refused", async (_name, change) => {
    const { db, context } = await archivedA(
      "alter table checkpoints add tier text default 'basic'; update checkpoints set tier = 'gold'",
    );
    await db.query(`alter table checkpoints ${change}`);
    expect(await restore(context, A)).toMatchObject(refusal(/cannot hold.*"tier"/));
    expect(await db.query("table checkpoint_blobs")).toEqual([]);
  });

  test("a new column that needs a value is refused by name", async () => {
    const { db, context } = await archivedA();
    await db.query("alter table checkpoints add tenant text not null");
    expect(await restore(context, A)).toMatchObject(refusal(/needs a value for "tenant"/));
  });

  test("rows that a constraint swallows are not counted as restored", async () => {
    const { db, context } = await archivedA();
    await db.query("create unique index on checkpoints (thread_id)");
    expect(await restore(context, A)).toMatchObject(refusal(/turned some of the rows away/));
  });
});
