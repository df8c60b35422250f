import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { emptyCheckpoint } from "@langchain/langgraph-checkpoint";
import { describe, expect, test, vi } from "vitest";
import { archive, expire, replay, setGuard, stats } from "../../src/index.js";
import { wrapperNotes } from "../support/catalog.js";
import { printedGuardSql, runCli } from "../support/cli.js";
import { collect, DEFAULT_REMOVAL, envOf, testContext } from "../support/coldthread.js";
import { hold, tag } from "../support/compliance.js";
import { loadCorpus } from "../support/corpus.js";
import { connect } from "../support/interference.js";
import { ALICE, BOB, names, site, sweep } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";
import { temporaryFolder } from "../support/stores.js";

const EXPIRING = {
  retention: { keep: "0s", thenDelete: true, grace: "0s" },
  policy: { finished: "0s", failed: "0s" },
};

test("a retry that changes a trimmed thread in place is archived before the thread expires", async () => {
  const { db, context, app } = await site(EXPIRING);
  const { bare } = await app();
  const failWith = (message: string, input: unknown) => {
    bare.hooks.draft = () => Promise.reject(new Error(message));
    return expect(bare.graph.invoke(input, bare.config("t"))).rejects.toThrow(message);
  };
  await failWith("first failure", { messages: ["one"] });
  await sweep(context);
  await failWith("second failure", null);

  expect(await expire(context)).toMatchObject({ expired: 0, kept: { continued: 1 } });
  expect([await sweep(context), await sweep(context)]).toMatchObject([{ trimmed: 1 }, { archived: 0 }]);
  expect(JSON.stringify((await replay(context, "t")).steps)).toContain("second failure");
  const file = join(temporaryFolder(), "settings.yaml");
  writeFileSync(file, JSON.stringify(EXPIRING));
  expect((await runCli(["expire", "--dry-run", "--config", file], envOf(context))).stdout).toMatch(
    /2 archives.*\n.*newest state of 1 thread/,
  );
  expect(await expire(context)).toMatchObject({ expired: 2, newestStates: 1 });
  expect((await dumpRows(db)).checkpoints).toEqual([]);
});

test("a trimmed thread that carries on is archived again, and its history comes back whole", async () => {
  const { context, app } = await site();
  const { bare, graph, config } = await app();
  for (const text of ["one", "two"]) {
    await bare.say("t", text);
    expect(await sweep(context)).toMatchObject({ trimmed: 1 });
  }
  expect(await collect(graph.getStateHistory(config("t")))).toHaveLength(8);
});

describe("expire leaves the newest state in Postgres", () => {
  async function trimmed(settings = {}) {
    const { db, context, app } = await site({ ...EXPIRING, ...settings });
    const { bare } = await app();
    await bare.say("t", "one");
    await sweep(context);
    return { db, context, bare };
  }

  test.each([
    ["in the grace period", { retention: { ...EXPIRING.retention, grace: "1d" } }, { grace: 1 }],
    ["while the policy would not take the thread", { policy: { trim: "0s" } }, { continued: 1 }],
  ])("%s", async (_, settings, kept) => {
    const { context, bare } = await trimmed(settings);
    expect(await expire(context)).toMatchObject({ expired: 0, kept });
    expect(await bare.transcript("t")).toHaveLength(2);
  });

  test("that the application has edited", async () => {
    const { db, context } = await trimmed();
    await tag(db, "t", { title: "in no archive" });
    expect(await expire(context)).toMatchObject({ expired: 0, kept: { continued: 1 } });
  });

  test("where its removal would reach another table", async () => {
    const { db, context } = await trimmed();
    await db.query(`create table ratings as select thread_id, checkpoint_ns, checkpoint_id from checkpoints;
      alter table ratings add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints on delete cascade`);
    await expect(expire(context)).rejects.toThrow("ratings");
    expect(await db.query("table ratings")).toHaveLength(1);
  });
});

test("policy.trim leaves a held thread, even where held threads may be archived", async () => {
  const { context, app } = await site({ policy: { trim: "0s" }, retention: { archiveHeld: true } });
  await (await app()).bare.say("t", "one");
  await hold(context, "t");
  expect(await archive(context)).toMatchObject({ archived: 0, kept: 1 });
});

test.each(["python", "python-shallow"] as const)(
  "the %s corpus keeps every head, and settles after one sweep",
  async (name) => {
    const db = await loadCorpus(name);
    const context = testContext(db, DEFAULT_REMOVAL);
    const heads = () =>
      db.query("select thread_id, checkpoint_ns, max(checkpoint->>'id') from checkpoints group by 1, 2 order by 1, 2");
    const before = await heads();
    expect(await sweep(context)).toMatchObject({ failed: 0, error: null });
    expect(await heads()).toEqual(before);
    expect(await sweep(context)).toMatchObject({ archived: 0, skipped: 0, forgotten: 0, healed: 0, unhealed: 0 });
  },
);

test("stats does not count the state that stayed among what has left", async () => {
  const { context, app } = await site();
  const { bare } = await app();
  await bare.graph.updateState(bare.config("t"), { notes: "all there is" }, "approve");
  expect(await sweep(context)).toMatchObject({ trimmed: 1, freedBytes: 0 });
  expect(await stats(context)).toMatchObject({ archived: { archives: 1, coldSourceBytes: 0 } });
});

test("a thread whose checkpoints show no root keeps them", async () => {
  const { context, app } = await site();
  const { saver } = await app();
  const config = { configurable: { thread_id: "t", checkpoint_ns: "mine" } };
  vi.useFakeTimers({ toFake: ["Date"], now: Date.now() - 100 * 86_400_000 });
  const checkpoint = { ...emptyCheckpoint(), id: "written-by-the-application" };
  vi.useRealTimers();
  await saver.put(config, checkpoint, { source: "update", step: 0, parents: {} }, {});
  expect(await sweep(context)).toMatchObject({ archived: 0, kept: 1 });
  expect(await saver.getTuple(config)).toBeDefined();
});

describe("behind the guard", () => {
  async function guarded(settings = {}) {
    const { db, context, app } = await site(settings);
    const agent = await app();
    await db.query(`grant trigger on all tables in schema public to ${new URL(db.url).username}`);
    await setGuard(context, "on");
    return { db, context, ...agent };
  }

  test("a hold on one person lets the application delete others' threads, a table at a time", async () => {
    const { db, context, bare, saver } = await guarded();
    for (const [id, labels] of Object.entries({ alice: ALICE, bob: BOB, nobody: {} })) {
      await bare.say(id, "one");
      await tag(db, id, labels);
    }
    await hold(context, { where: ALICE });
    for (const id of ["alice", "nobody"]) await expect(saver.deleteThread(id)).rejects.toMatchObject({ code: "CT004" });
    for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"])
      await db.query(`delete from ${table} where thread_id = 'bob'`);
    expect(await names(context)).toEqual(["alice", "nobody"]);
  });

  test("a delete that begins with a free thread does not reach a held one", async () => {
    const { db, context, bare } = await guarded();
    for (const id of ["free", "held"]) await bare.say(id, "one");
    await hold(context, "held");
    const both = "delete from checkpoints where thread_id = 'free'; delete from checkpoints where thread_id = 'held'";
    await expect(db.query(both)).rejects.toMatchObject({ code: "CT004" });
  });

  test("a partition in another schema is guarded too", async () => {
    const { db, context, app } = await site();
    const { bare } = await app();
    await db.query(`alter table checkpoints rename to plain; create schema parts;
      create table checkpoints (like plain including all) partition by hash (thread_id);
      create table parts.only_one partition of checkpoints for values with (modulus 1, remainder 0);
      grant all on all tables in schema public to ${new URL(db.url).username}`);
    await db.admin(await printedGuardSql(envOf(context), "on"));
    await bare.say("t", "one");
    await hold(context, "t");
    await expect(db.query("delete from checkpoints")).rejects.toMatchObject({ code: "CT004" });
  });

  test("a thread expires whose label only the settings can read", async () => {
    const { context, bare } = await guarded({ ...EXPIRING, labels: { idPattern: "{tenant}:*" } });
    for (const id of ["acme:1", "bank:1"]) await bare.say(id, "one");
    await hold(context, { where: { tenant: "bank" } });
    await sweep(context);
    expect(await expire(context)).toMatchObject({ expired: 1 });
  });

  test("its function on another table runs none of that table's code, and tells of no hold", async () => {
    const { db, context, bare } = await guarded();
    await bare.say("t", "one");
    await hold(context, "t");
    await db.query(`create schema own; create type own.id as enum ('t');
      create function own.spell(own.id) returns text language plpgsql as $$ begin raise 'ran as %', current_user; end $$;
      create cast (own.id as text) with function own.spell;
      create table own.typed (thread_id own.id, checkpoint_id own.id); create table own.plain (thread_id text);
      create trigger g before insert or delete on own.typed for each row execute function coldthread.guard('own', 'checkpoint_id');
      create trigger g before delete on own.plain for each row execute function coldthread.guard('public')`);
    await db.query("insert into own.typed values ('t', 't'); delete from own.typed");
    await db.query("insert into own.plain values ('t'); delete from own.plain");
    expect(await db.query("table own.plain")).toEqual([]);
  });
});

test("the savers' function notes nothing for a schema that has no checkpoints", async () => {
  const { db, app } = await site();
  await app();
  await db.query(`select coldthread.saver_call('later', 't', '{"write": "input", "own": "z"}')`);
  expect(await wrapperNotes(db)).toEqual([]);
});

test("the savers' function is not public, and answers no transaction that may miss an archive", async () => {
  const { db, app } = await site();
  await app();
  const open = "select where has_function_privilege('public', 'coldthread.saver_call(text, text, jsonb)', 'execute')";
  expect(await db.admin(open)).toEqual([]);
  const client = await connect(db.ownerUrl);
  await client.query("begin isolation level repeatable read");
  const { rows } = await client.query("select coldthread.saver_call('public', 't', '{}') as answer");
  expect(rows).toEqual([{ answer: { next: "isolation" } }]);
});

test("the guard refuses a fork from a checkpoint that only the archive has, and the wrapper restores for it", async () => {
  const { db, context, app } = await site();
  const { bare, graph } = await app();
  await db.query(`grant trigger on all tables in schema public to ${new URL(db.url).username}`);
  await setGuard(context, "on");
  await bare.say("t", "one");
  const { config: earlier } = await bare.graph.getState(bare.config("t"));
  await bare.say("t", "two");
  await sweep(context);
  await expect(bare.graph.invoke({ messages: ["fork"] }, earlier)).rejects.toMatchObject({ code: "CT001" });
  await bare.say("t", "three");
  expect(await bare.transcript("t")).toHaveLength(6);
  expect((await graph.invoke({ messages: ["fork"] }, earlier)).messages).toHaveLength(4);
});
