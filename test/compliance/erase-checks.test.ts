import { HumanMessage } from "@langchain/core/messages";
import { Command } from "@langchain/langgraph";
import { describe, expect, test, vi } from "vitest";
import {
  type Context,
  eraseAll,
  erasePending,
  erasureReceipt,
  erasureReceipts,
  pause,
  reindex,
  restore,
} from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { collect } from "../support/coldthread.js";
import { hold, tag } from "../support/compliance.js";
import { ARCHIVE_KEY, beforeStatement, failStore } from "../support/interference.js";
import { ALICE, BOB, names, remember, site, sweep, thread, trim } from "../support/people.js";
import { onStoreOf } from "../support/recovery.js";

const ERASE = { reason: "asked", overrideRetention: true };
const HER = { ...ERASE, where: ALICE };
const erasure = { store: [["memories", "{user_id}"]] };
const pending = (context: Context) => collect(erasePending(context));

test("a rule's retention holds for an archive that got its label later", async () => {
  const { db, context: before, app } = await site({ retention: { keep: "0s" } });
  await (await app()).say("bank:1", "hello");
  await sweep(before);
  const context = onStoreOf(before, db, {
    labels: { idPattern: "{tenant}:*" },
    policy: { rules: [{ match: { metadata: { tenant: "bank" } }, keep: "2557d" }] },
  });
  expect(await eraseAll(context, { reason: "asked", threadIds: ["bank:1"] })).toMatchObject({ outcome: "refused" });
});

test("a request for a period leaves her other threads", async () => {
  const { context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  expect(await eraseAll(context, { ...HER, until: new Date(0) })).toMatchObject({ threads: [] });
});

test("asking again by label leaves the next conversation under an erased id, and the stored receipt", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("1", "mine", ALICE);
  const first = await eraseAll(context, HER);
  for (const id of ["1", "2"]) await say(id, "a stranger's", id === "1" ? BOB : {});
  expect(await eraseAll(context, HER)).toMatchObject({ id: first.id, outcome: "erased" });
  expect([await names(context), await erasureReceipt(context, first.id ?? "")]).toEqual([["1", "2"], first]);
});

test("a request is on record before its first thread goes", async () => {
  const { context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  let receipts: unknown;
  beforeStatement(STATEMENT.eraseRows, async () => {
    receipts = await erasureReceipts(context, { where: ALICE });
  });
  await eraseAll(context, HER);
  expect(receipts).toMatchObject([{ outcome: "failed", threads: [{ threadId: "t" }] }]);
});

describe("under an erased id, no late write is", () => {
  test("a new conversation that the application has pruned, or another thread's trimmed copy", async () => {
    const { db, context, app } = await site();
    const { say, bare } = await app();
    for (const id of ["older", "pruned", "copy"]) await say(id, "hello");
    await sweep(context, "older");
    await eraseAll(context, { ...ERASE, threadIds: ["pruned", "copy"] });
    await bare.say("pruned", "a new chat");
    await db.query("delete from checkpoints where parent_checkpoint_id is null");
    await restore(context, { threadIds: ["older"], as: "copy" });
    expect(await trim(context, "copy")).toMatchObject({ archived: 1 });
    expect([await pending(context), await names(context)]).toEqual([[], ["copy", "older", "pruned"]]);
  });

  test("a turn that arrives as the late writes are about to go", async () => {
    const { db, context, app } = await site();
    const { bare } = await app();
    await bare.say("t", "my secret");
    bare.hooks.draft = async () => {
      await vi.waitUntil(async () => (await db.query("select from checkpoints")).length === 6);
      await eraseAll(context, { ...ERASE, threadIds: ["t"] });
    };
    await bare.say("t", "more");
    bare.hooks.draft = undefined;
    const seen = beforeStatement(STATEMENT.lockThread, () => bare.say("t", "a new turn"));
    await pending(context);
    expect([seen.fired, await bare.transcript("t")]).toEqual([true, expect.arrayContaining(["a new turn"])]);
  });
});

describe("the long-term store", () => {
  test("is left where schemas that the request does not cover may share it", async () => {
    const { db, context, app } = await site({ erasure });
    for (const schema of ["public", "tenant"]) await (await app(schema)).say(schema, "hello", ALICE);
    const [shared, theirs] = [await remember(db, "memory"), await remember(db, "tenant")];
    expect((await eraseAll(context, HER)).longTermStore.notes).toEqual([
      expect.stringMatching(/^memory.store is left/),
    ]);
    expect([(await shared()).length, (await theirs()).length]).toEqual([4, 4]);
    await eraseAll(context, { ...HER, schemas: ["*"] });
    expect([(await shared()).length, (await theirs()).length]).toEqual([2, 2]);
  });

  test("stays under a hold on a thread that she only took part in", async () => {
    const { db, context, app } = await site({ erasure });
    const { say } = await app();
    for (const labels of [BOB, ALICE]) await say("his", "hello", labels);
    const left = await remember(db);
    await hold(context, "his");
    expect([(await eraseAll(context, HER)).outcome, (await left()).length]).toEqual(["pending", 4]);
  });

  test("stays during a pause", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("his", "hello", BOB);
    const left = await remember(db);
    await pause(context, "incident");
    expect([(await eraseAll(context, HER)).outcome, (await left()).length]).toEqual(["refused", 4]);
  });

  test("in Python's layout loses her vectors too, and nobody else's", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("his", "hello", BOB);
    await db.query(`create table store (prefix text, key text, primary key (prefix, key));
      create table store_vectors (prefix text, key text, foreign key (prefix, key) references store);
      insert into store select 'memories.' || unnest('{a:1,a:1.deep,a:12,a}'::text[]), 'k';
      insert into store_vectors table store`);
    const erase = async (user_id: string) => (await eraseAll(context, { ...ERASE, where: { user_id } })).longTermStore;
    for (const other of ["a:1.deep", "a:1+"]) expect(await erase(other)).toMatchObject({ items: 0 });
    expect(await erase("a:1")).toMatchObject({ outcome: "erased", items: 2, vectors: 2 });
  });
});

describe("an archive that is read for a key later", () => {
  test("does not make an approver its owner, though no checkpoint shows the turn's start", async () => {
    const { db, context: before, app } = await site();
    const { graph, config } = (await app()).bare;
    await graph.invoke({ messages: [new HumanMessage("a refund, please")] }, { ...config("t"), durability: "exit" });
    await graph.invoke(new Command({ resume: "yes" }), config("t"));
    // As Python's runtime stores it.
    await db.query(`update checkpoints set metadata = metadata || '{"agent": "bob"}' where metadata->'step' = '2'`);
    const context = onStoreOf(before, db, { index: ["agent"] });
    const expected = { labels: { agent: ["bob"] }, owners: { agent: [] } };
    expect(await thread(context, "t")).toMatchObject(expected);
    await sweep(onStoreOf(before, db));
    await reindex(context);
    expect(await thread(context, "t")).toMatchObject(expected);
  });

  test("is nobody's to erase while it cannot be read, whatever the id says, and any filter holds it", async () => {
    const { db, context: before, app } = await site();
    await (await app()).say("acme:1", "hello");
    await tag(db, "acme:1", { tenant: "bank" });
    await sweep(before);
    const context = onStoreOf(before, db, { labels: { idPattern: "{tenant}:*" } });
    await failStore(context, "download", ARCHIVE_KEY, new Error("unreadable"));
    expect(await reindex(context)).toMatchObject({ failed: 1 });
    expect(await eraseAll(context, { ...ERASE, where: { tenant: "acme" } })).toMatchObject({
      threads: [],
      participated: [{ threadId: "acme:1" }],
    });
    await hold(context, { where: { tenant: "bank" } });
    expect(await eraseAll(context, { ...ERASE, threadIds: ["acme:1"] })).toMatchObject({ outcome: "pending" });
  });
});
