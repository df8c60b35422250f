import { describe, expect, test } from "vitest";
import {
  archive,
  eraseAll,
  erasePending,
  expire,
  forget,
  loadSettings,
  pause,
  plan,
  replay,
  restore,
  resume,
  setGuard,
  show,
} from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf } from "../support/coldthread.js";
import { hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { aroundStatement, connect } from "../support/interference.js";
import { archiveKeys } from "../support/objects.js";
import { ALICE, names, site, sweep, thread, trim } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";

const NO_ROWS = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };
const AT_ONCE = { keep: "0s", thenDelete: true, grace: "0s" };

describe("by default", () => {
  test("a thread goes whole only if a wrapper wrote it last, and the plan and the report say so", async () => {
    const { db, context, app } = await site();
    const { say, bare } = await app();
    for (const id of ["bare", "wrapped-last"]) await bare.say(id, "one");
    for (const id of ["wrapped", "bare-last", "wrapped-last"]) await say(id, "two");
    await bare.say("bare-last", "three");
    expect(loadSettings({ env: {} }).policy.remove).toBe("auto");
    const env = { ...envOf(context), COLDTHREAD_REMOVE: undefined };

    const planned = (await runCli(["plan", "--older-than", "0s", "--json"], env)).lines();
    expect(Object.fromEntries(planned.map(({ threadId, remove }) => [threadId, remove]))).toEqual({
      bare: "history",
      "bare-last": "history",
      wrapped: "whole",
      "wrapped-last": "whole",
    });
    const count = async () => Object.values(await dumpRows(db)).flat().length;
    const before = await count();
    const { stdout } = await runCli(["archive", "--older-than", "0s"], env);
    expect(stdout).toMatch(/Removed 2 threads whole and the history of 2: .*\n.*wrap the saver/);
    expect(before - (await count())).toBe(planned.reduce((sum, { freedRows }) => sum + freedRows, 0));
    expect([await bare.transcript("bare-last"), await bare.transcript("wrapped")].map(({ length }) => length)).toEqual([
      4, 0,
    ]);
  });

  test("a run that waits at a static breakpoint goes on after a sweep, with or without a wrapper", async () => {
    const { context, app } = await site();
    const wrapped = await app();
    const agents = Object.entries({ wrapped, bare: wrapped.bare });
    for (const [id, { graph, config, say }] of agents) {
      await say(id, "one");
      await graph.invoke({ messages: [["user", "two"]] }, { ...config(id), interruptBefore: ["approve"] });
    }
    expect(await archive(context, { olderThan: 0 })).toMatchObject({ archived: 2 });
    for (const [id, { graph, config, transcript }] of agents) {
      await graph.invoke(null, config(id));
      expect(await transcript(id)).toEqual([
        "one",
        expect.stringMatching(/^Done: one/),
        "two",
        expect.stringMatching(/^Done: two/),
      ]);
    }
  });

  test("a trimmed thread is not archived again, carries on, and goes whole once that is allowed", async () => {
    const { db, context, app } = await site();
    const { bare, say, transcript } = await app();
    for (const id of ["a", "b"]) await bare.say(id, "one");
    const rows = await dumpRows(db, "public", "b");
    expect(await sweep(context)).toMatchObject({ archived: 2, trimmed: 2 });
    expect(await sweep(context)).toMatchObject({ archived: 0, skipped: 0, kept: 2 });
    expect(await plan(context, EVERYTHING)).toMatchObject({ causes: { trimmed: 2 } });

    await say("a", "two");
    expect(await sweep(context)).toMatchObject({ archived: 1, trimmed: 0 });
    expect(await archive(context, { ...EVERYTHING, remove: "whole" })).toMatchObject({ archived: 1, trimmed: 0 });
    expect(await dumpRows(db)).toEqual(NO_ROWS);
    expect(await transcript("a")).toHaveLength(4);
    await restore(context, { threadIds: ["b"] });
    expect(await dumpRows(db, "public", "b")).toEqual(rows);
  });

  test("a sweep that lands in the middle of an unwrapped turn costs the user nothing", async () => {
    const { context, app } = await site();
    const { bare } = await app();
    await bare.say("t", "one");
    let swept = 0;
    bare.hooks.draft = async () => {
      while (swept === 0) swept = (await sweep(context)).trimmed;
    };
    await bare.say("t", "two");
    bare.hooks.draft = undefined;
    await bare.say("t", "three");
    expect(await bare.state("t")).toMatchObject({ notes: { first: "one" }, messages: { length: 6 } });
  });

  test("the newest state goes with its archives when they expire, unless its user is back or waiting", async () => {
    const { db, context, app } = await site({ retention: AT_ONCE, policy: { finished: "0s" } });
    const { bare } = await app();
    for (const id of ["idle", "back", "racing"]) await bare.say(id, "one");
    await bare.say("waiting", "a refund, please");
    await sweep(context);
    await bare.say("back", "two");
    const race = aroundStatement(STATEMENT.lockTables, async (run) => bare.say("racing", "two").then(run));
    expect(await expire(context)).toMatchObject({ expired: 1, kept: { continued: 2 }, skipped: 1 });
    expect(race.fired).toBe(true);
    expect(await dumpRows(db, "public", "idle")).toEqual(NO_ROWS);
    expect([await names(context), (await archiveKeys(context)).length]).toEqual([["back", "racing", "waiting"], 3]);
    expect(await bare.transcript("racing")).toHaveLength(4);
  });

  test("policy.trim takes the history of threads that are not due, once", async () => {
    const { context, app } = await site({ policy: { trim: "0s" } });
    const { say, transcript } = await app();
    await say("busy", "one");
    await say("waiting", "a refund, please");
    expect(await archive(context)).toMatchObject({ archived: 1, trimmed: 1, kept: 1 });
    expect(await archive(context)).toMatchObject({ archived: 0, skipped: 0, kept: 2 });
    expect([await transcript("busy"), await show(context, "busy")]).toMatchObject([
      { length: 2 },
      { status: "trimmed" },
    ]);
  });
});

describe("a chat that the application deleted", () => {
  test("comes back through no restore, before a sweep has noticed or after, nor after a rebuild", async () => {
    const { db, context, app } = await site();
    const { say, bare, saver, transcript } = await app();
    await db.query(`grant trigger on all tables in schema public to ${new URL(db.url).username}`);
    await setGuard(context, "on");
    await bare.say("trimmed", "secret");
    await say("restored", "secret");
    await sweep(context);
    await transcript("restored");
    const threadIds = ["restored", "trimmed"];
    for (const id of threadIds) await saver.deleteThread(id);

    for (const notice of [async () => {}, async () => expect(await sweep(context)).toMatchObject({ forgotten: 2 })]) {
      await notice();
      expect(await names(context, { statuses: ["forgotten"] })).toEqual(threadIds);
      expect(await restore(context, { all: true })).toMatchObject({ restored: 0, skipped: 2 });
      expect(await restore(context, { threadIds })).toMatchObject({
        restored: 0,
        failures: [{ exitCode: 4 }, { exitCode: 4 }],
      });
      expect(await restore(context, { threadIds, toSchema: "audit" })).toMatchObject({ restored: 0 });
      expect([await transcript("trimmed"), await dumpRows(db)]).toEqual([[], NO_ROWS]);
    }
    const rebuilt = (await rebuiltElsewhere(context)).context;
    expect(await restore(rebuilt, { all: true })).toMatchObject({ restored: 0 });
    expect(await restore(rebuilt, { all: true, evenIfForgotten: true })).toMatchObject({ restored: 2 });
  });

  test("stays out of a new chat under its id", async () => {
    const { context, app } = await site();
    const { bare, saver, graph, config } = await app();
    await bare.say("t", "secret");
    await sweep(context);
    await saver.deleteThread("t");
    await bare.say("t", "new");
    expect(await collect(graph.getStateHistory(config("t")))).toHaveLength(4);
    expect(await sweep(context)).toMatchObject({ forgotten: 1, trimmed: 1 });
    await restore(context, { all: true });
    expect(JSON.stringify(await collect(graph.getStateHistory(config("t"))))).not.toContain("secret");
  });

  test("is erased if the settings say so", async () => {
    const { context, app } = await site({ retention: { onForget: "erase" } });
    const { bare, saver } = await app();
    await bare.say("t", "secret");
    await sweep(context);
    await saver.deleteThread("t");
    await sweep(context);
    expect([await names(context), await archiveKeys(context)]).toEqual([[], []]);
  });
});

describe("a wrapper's deleteThread", () => {
  test("succeeds under a hold, which keeps the chat in the store", async () => {
    const { context, app } = await site({ retention: AT_ONCE });
    const { say, wrapped, transcript } = await app();
    await say("t", "one", ALICE);
    await hold(context, { where: ALICE });
    await say("t", "two", ALICE);
    await expect(forget(context, "t")).rejects.toThrow("legal hold");
    await wrapped.deleteThread("t");
    expect(await transcript("t")).toEqual([]);
    expect(await expire(context)).toMatchObject({ expired: 0 });
    expect((await replay(context, "t")).messages).toHaveLength(4);
    await say("t", "new", ALICE);
    expect(await transcript("t")).toHaveLength(2);
  });

  test("hides the chat under a pause, deletes no row, and is finished by the next sweep", async () => {
    const { db, context, app } = await site();
    const { say, wrapped, transcript, config } = await app();
    await say("t", "secret");
    const rows = await dumpRows(db);
    await pause(context, "incident");
    await wrapped.deleteThread("t");
    expect([await transcript("t"), await collect(wrapped.list(config("t")))]).toEqual([[], []]);
    expect(await dumpRows(db)).toEqual(rows);
    expect(await archiveKeys(context)).toHaveLength(1);

    await resume(context);
    await archive(context);
    expect(await dumpRows(db)).toEqual(NO_ROWS);
    expect(await thread((await rebuiltElsewhere(context)).context, "t")).toMatchObject({ status: "forgotten" });
  });

  test("with onForget: erase, waits for the hold, and spares a new chat under the id", async () => {
    const { context, app } = await site({ retention: { onForget: "erase" } });
    const { say, wrapped, transcript } = await app();
    for (const id of ["gone", "reused"]) {
      await say(id, "secret");
      await hold(context, id);
      await wrapped.deleteThread(id);
      await release(context, id);
    }
    await say("reused", "new");
    expect(await collect(erasePending(context))).toMatchObject([
      { threadId: "gone", outcome: "erased" },
      { threadId: "reused", outcome: "refused" },
    ]);
    expect(await transcript("reused")).toHaveLength(2);
  });
});

test("in uuid columns every spelling of an id is the same thread, at every entrance", async () => {
  const { db, context, app } = await site();
  const { say, wrapped, transcript } = await app();
  for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"])
    await db.query(`alter table ${table} alter thread_id type uuid using thread_id::uuid`);
  const id = "5b0c7d0e-1111-4222-8333-44445555aaaa";
  const [upper, bare, braced] = [id.toUpperCase(), id.replaceAll("-", ""), `{${id}}`];
  await say(upper, "one", ALICE);
  expect(await sweep(context, bare)).toMatchObject({ archived: 1, trimmed: 0 });
  expect(await transcript(braced)).toHaveLength(2);
  expect(await trim(context, upper)).toMatchObject({ archived: 1 });
  expect(await restore(context, { threadIds: [` ${upper} `] })).toMatchObject({ restored: 1 });
  expect([await show(context, bare), await replay(context, braced), await thread(context, upper)]).toMatchObject(
    Array(3).fill({ threadId: id }),
  );
  expect([await hold(context, upper), await release(context, bare)]).toMatchObject([{ held: 1 }, { released: 1 }]);
  await wrapped.deleteThread(upper);
  expect([await transcript(id), await dumpRows(db)]).toEqual([[], NO_ROWS]);
  expect(await eraseAll(context, { threadIds: [braced], reason: "asked", overrideRetention: true })).toMatchObject({
    outcome: "erased",
  });
  expect(await archiveKeys(context)).toEqual([]);
});

test("only a role that may write a schema's checkpoints may call the function for it", async () => {
  const { db, context, app } = await site();
  await app();
  const [reader, tenant] = [`${db.name}_reader`, `${db.name}_tenant`];
  await db.admin(`create role ${reader}; grant select on checkpoints to ${reader};
    create role ${tenant}; create schema own authorization ${tenant}; create table own.checkpoints (like checkpoints);
    grant insert on own.checkpoints to ${tenant}`);
  await archive(onStoreOf(context, db));
  const client = await connect(db.adminUrl);
  const call = (role: string, schema: string) =>
    client.query(`set role ${role}; select coldthread.saver_call('${schema}', 't', '{}')`).then(
      () => "allowed",
      ({ code }) => code,
    );
  expect([await call(reader, "public"), await call(tenant, "public"), await call(tenant, "own")]).toEqual([
    "42501",
    "42501",
    "allowed",
  ]);
  await client.query(`reset role; drop owned by ${reader}, ${tenant} cascade; drop role ${reader}, ${tenant}`);
});
