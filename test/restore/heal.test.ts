import { expect, test } from "vitest";
import { archive, forget, restore, show } from "../../src/index.js";
import { afterNextRead } from "../langgraph/support.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { restoreThread } from "../support/internals.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";

/** The runtime reads thread `a`, the sweep deletes it, and the runtime writes its next turn on top of nothing. */
async function interruptedByASweep() {
  const { db, agent, saver } = await databaseWith("a");
  const context = testContext(db, { policy: { finished: "0s" } });
  const before = await dumpRows(db);
  afterNextRead(saver, async () => expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1 }));
  await agent.say("a", "second");
  expect((await agent.state("a")).notes).toBeUndefined();
  return { db, agent, context, before };
}

test("the next sweep heals a run that was in flight, and leaves it to rest", async () => {
  const { db, agent, context, before } = await interruptedByASweep();
  expect(await archive(context)).toMatchObject({ healed: 1, damaged: 0, unhealed: 0, archived: 0, kept: 1 });
  expect((await agent.state("a")).notes).toEqual({ first: "hello from a" });
  expect((await dumpRows(db)).checkpoints).toEqual(expect.arrayContaining(before.checkpoints));
  expect(await idleSweep(context)).toMatchObject({ healed: 0 });
});

test("a turn that ran on missing values is reported as damaged", async () => {
  const { agent, context } = await interruptedByASweep();
  await agent.say("a", "third");
  expect(await idleSweep(context)).toMatchObject({ healed: 1, damaged: 1, healProblems: [{ threadId: "a" }] });
});

test("a thread that cannot be healed is archived as a generation that needs its parent", async () => {
  const { context } = await interruptedByASweep();
  RUINS["a missing object"](pathOf(context, (await show(context, "a")).key));
  expect(await archive(context, EVERYTHING)).toMatchObject({ unhealed: 1, archived: 1 });
  expect(await show(context, "a")).toMatchObject({ generation: 2, parent: 1, needsParent: true });
  expect(await restore(context, { all: true })).toMatchObject({ restored: 0, failures: [{ exitCode: 5 }] });
});

test("writes alone are enough, and where keys collide the live row wins", async () => {
  const { db, agent } = await databaseWith();
  await agent.say("a", "a refund, please");
  const context = testContext(db);
  await db.query("create table kept as select * from checkpoint_writes where channel = '__interrupt__'");
  await db.query(`update checkpoint_writes set blob = '"older"' where channel = '__interrupt__'`);
  await archive(context, EVERYTHING);
  await db.query("insert into checkpoint_writes table kept");

  expect(await idleSweep(context)).toMatchObject({ healed: 1 });
  expect(await db.query("table kept except table checkpoint_writes")).toEqual([]);
  await agent.answer("a", "yes");
  expect(await agent.transcript("a")).toHaveLength(2);
});

test("a new conversation is never mixed with the archived one, even beside a stray write", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await db.query("create table kept as select * from checkpoint_writes limit 1");
  await archive(context, EVERYTHING);
  await agent.say("a", "a new start");
  await db.query("insert into checkpoint_writes table kept");
  const live = await dumpRows(db);
  expect(await idleSweep(context)).toMatchObject({ healed: 0, unhealed: 1 });
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ failures: [{ exitCode: 4 }] });
  expect(await dumpRows(db)).toEqual(live);
});

test("in the shallow layout only the archive's own rows may already be there", async () => {
  const db = await loadCorpus("python-shallow");
  const context = testContext(db);
  const before = await dumpRows(db);
  await db.query("create table kept as select * from checkpoints where checkpoint_ns = '' order by thread_id limit 2");
  const [same, changed] = (await db.query("table kept")).map((row) => row.thread_id);
  await archive(context, { ...EVERYTHING, threadIds: [same, changed] });
  await db.query("insert into checkpoints table kept");
  await db.query(`update checkpoints set metadata = '{"step": 99}' where thread_id = $1`, [changed]);

  expect(await idleSweep(context)).toMatchObject({ healed: 0, unhealed: 2 });
  const report = await restore(context, { threadIds: [same, changed] });
  expect(report).toMatchObject({ restored: 1, failures: [{ threadId: changed, exitCode: 4 }] });
  expect(before.checkpoint_blobs).toEqual(
    expect.arrayContaining((await dumpRows(db, "public", same)).checkpoint_blobs),
  );
});

test("unasked, nothing comes back that no live row continues, or that was forgotten", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  const thread = { schema: "public", threadId: "a" };
  await archive(context, EVERYTHING);
  await expect(restoreThread(context, { ...thread, cause: "heal" })).rejects.toMatchObject({ exitCode: 4 });
  await db.query("insert into checkpoint_writes values ('a', '', 'stray', 'task', 0, 'channel', 'json', '1')");
  expect(await idleSweep(context)).toMatchObject({ healed: 0, unhealed: 1 });
  await db.query("delete from checkpoint_writes");
  await forget(context, "a");
  expect(await restoreThread(context, { ...thread, cause: "returning" })).toMatchObject({ result: "skipped" });
});
