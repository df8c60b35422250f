import { describe, expect, test, vi } from "vitest";
import {
  type Context,
  cancelErasure,
  eraseAll,
  erasePending,
  erasureReceipt,
  expire,
  listJournal,
  placeHold,
  releaseHold,
  restore,
} from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { collect } from "../support/coldthread.js";
import { hold, release } from "../support/compliance.js";
import { aroundStore, beforeEachQuery, beforeStatement, THREAD_KEY } from "../support/interference.js";
import { ALICE, BOB, names, remember, site, sweep, thread, trim } from "../support/people.js";
import { onStoreOf } from "../support/recovery.js";

const ERASE = { reason: "asked", overrideRetention: true };
const HER = { ...ERASE, where: ALICE };
const byId = (...threadIds: string[]) => ({ ...ERASE, threadIds });
const erasure = { store: [["memories", "{user_id}"]] };
const pending = (context: Context) => collect(erasePending(context));

describe("an id that has been used twice", () => {
  test("is not hers alone if the other conversation has no label", async () => {
    const { context, app } = await site();
    const { say, wrapped, bare } = await app();
    await say("hers first", "mine", ALICE);
    await say("hers last", "a stranger's");
    for (const id of ["hers first", "hers last"]) await wrapped.deleteThread(id);
    await bare.say("hers first", "a stranger's");
    await say("hers last", "mine", ALICE);
    await bare.say("labelled late", "mine");
    await trim(context, "labelled late");
    await say("labelled late", "still mine", ALICE);
    for (const _ of ["live", "archived"]) {
      expect(await eraseAll(context, { ...HER, dryRun: true })).toMatchObject({
        threads: [{ threadId: "labelled late" }],
        participated: { length: 2 },
      });
      await sweep(context);
    }
  });

  test("loses the deleted conversation's label, and no trim brings that back", async () => {
    const { context, app } = await site();
    const { say, saver, bare } = await app();
    await say("other", "hello", BOB);
    await say("1", "mine", ALICE);
    await saver.deleteThread("1");
    await bare.say("1", "a stranger's");
    for (const _ of ["whole", "trimmed"]) {
      expect(await eraseAll(context, HER)).toMatchObject({ threads: [], participated: [], unlabelled: 1 });
      await sweep(context);
    }
  });

  test("keeps each erasure's receipt as it was, and a cancelled one does not pass for done", async () => {
    const { context, app } = await site();
    const { say } = await app();
    await say("1", "mine", ALICE);
    const first = await eraseAll(context, HER);
    for (const text of ["now", "mine"]) await say("1", text, BOB);
    await hold(context, "1");
    const { id } = await eraseAll(context, { ...ERASE, where: BOB });
    await cancelErasure(context, { threadId: "1", reason: "withdrawn" });
    expect(await erasureReceipt(context, id ?? "")).toMatchObject({ outcome: "refused" });
    await release(context, "1");
    await eraseAll({ ...context, author: { actor: "another" } }, byId("1"));
    expect(await erasureReceipt(context, first.id ?? "")).toEqual(first);
  });
});

test("a thread with only an approver's label may be anyone's, so a filter hold keeps it", async () => {
  const { context, app } = await site({ retention: { keep: "0s", thenDelete: true, grace: "0s" } });
  const { answer, bare } = await app();
  await bare.say("backlog", "a refund, please");
  await answer("backlog", "yes", BOB);
  expect(await hold(context, { where: ALICE })).toMatchObject({ held: 0, unlabelled: 1 });
  await sweep(context);
  expect(await hold(context, { where: ALICE })).toMatchObject({ held: 0, unlabelled: 1 });
  expect(await expire(context)).toMatchObject({ expired: 0 });
});

describe("asking again by id takes no other thread", () => {
  test("whose id differs by a space", async () => {
    const { context, app } = await site();
    const { say } = await app();
    for (const id of ["a", "a "]) await say(id, "hello");
    for (const _ of [1, 2]) expect(await eraseAll(context, byId("a "))).toMatchObject({ outcome: "erased" });
    expect(await names(context)).toEqual(["a"]);
  });

  test("in a schema other than the named one, though a hold takes both", async () => {
    const { context, app } = await site({ schema: "public", schemas: ["public", "tenant"] });
    for (const schema of ["public", "tenant"]) await (await app(schema)).say("1", "hello");
    for (const _ of [1, 2]) expect(await eraseAll(context, byId("1"))).toMatchObject({ outcome: "erased" });
    expect(await names(context)).toEqual(["tenant/1"]);
    await (await app()).say("1", "hello");
    expect(await hold(context, "1")).toMatchObject({ held: 2 });
  });
});

describe("the long-term store", () => {
  test("of a pending request is that which was asked for, whatever the settings of whoever finishes it", async () => {
    const { db, context, app } = await site({ erasure, schemas: ["public", "tenant"] });
    for (const schema of ["public", "tenant"]) await (await app(schema)).say(schema, "hello", ALICE);
    const [ours, theirs] = [await remember(db), await remember(db, "tenant")];
    await hold(context, "public");
    await eraseAll(onStoreOf(context, db, { erasure, schema: "public" }), HER);
    await release(context, "public");
    await pending(context);
    expect([(await ours()).length, (await theirs()).length]).toEqual([2, 4]);

    await hold(context, "tenant");
    await eraseAll(context, HER);
    await release(context, "tenant");
    await pending(onStoreOf(context, db));
    expect(await theirs()).toHaveLength(2);
  });

  test("keeps what she adds later, while only locked objects are pending", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("t", "hello", ALICE);
    const left = await remember(db);
    await sweep(context);
    const locked = { key: "k", versionId: "1", lockedUntil: new Date("2099-01-01"), legalHold: false };
    await aroundStore(context, "destroy", THREAD_KEY, async () => ({ removed: 0, remaining: [locked] }));
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "pending", longTermStore: { items: 2 } });
    await left.put("memories", "alice");
    await pending(context);
    expect(await left()).toContain("memories:alice");
  });

  test("is taken again once a run in flight has ended, and is pending until then", async () => {
    const { db, context, app } = await site({ erasure });
    const { say, bare } = await app();
    const left = await remember(db);
    await say("t", "hello", ALICE);
    let id = "";
    bare.hooks.draft = async () => {
      await vi.waitUntil(async () => (await db.query("select from checkpoints")).length === 6);
      id = (await eraseAll(context, HER)).id ?? "";
      await left.put("memories", "alice");
    };
    await bare.say("t", "more");
    await sweep(context);
    expect(await erasureReceipt(context, id)).toMatchObject({ outcome: "pending" });
    await pending(context);
    expect(await erasureReceipt(context, id)).toMatchObject({ outcome: "erased", longTermStore: { items: 3 } });
  });

  test("stays under a hold on a label that divides the namespace", async () => {
    const store = [["notes", "{tenant}", "{user_id}"]];
    const { db, context, app } = await site({ erasure: { store }, index: ["user_id", "tenant"] });
    await (await app()).say("his", "hello", { ...BOB, tenant: "bank" });
    const left = await remember(db);
    await left.put("notes", "bank", "alice");
    await left.put("notes", "shop", "carol");
    await hold(context, { where: { tenant: "bank" } });
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "pending" });
    expect(await eraseAll(context, { ...ERASE, where: { user_id: "carol" } })).toMatchObject({ outcome: "erased" });
    expect((await left()).filter((path) => path.startsWith("notes"))).toEqual(["notes:bank:alice"]);
    expect(await pending(context)).toMatchObject([{ outcome: "pending" }]);
  });

  test("says so if her label cannot be a namespace, or her items cannot be deleted", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("t", "hello", ALICE);
    await remember(db);
    expect(await eraseAll(context, { ...ERASE, where: { user_id: "a@mail.example" } })).toMatchObject({
      longTermStore: { notes: [expect.stringContaining("another spelling")] },
    });
    await hold(context, "t");
    await eraseAll(context, HER);
    await release(context, "t");
    await db.query(`revoke delete on store from ${new URL(db.url).username}`);
    expect(await pending(context)).toMatchObject([{ outcome: "erased" }, { outcome: "failed" }]);
  });
});

describe("the application's tables", () => {
  const table = { name: "chats", id: "thread_id", columns: { user_id: "customer" } };
  const CHATS = "create table chats (thread_id text, customer text); insert into chats values";

  test("need not be in a schema that only has a restored copy", async () => {
    const { db, context, app } = await site({ labels: { table }, erasure: { tables: [{ name: "chats" }] } });
    await db.query(`${CHATS} ('t', 'alice'), ('his', 'bob')`);
    const { say } = await app();
    for (const id of ["t", "his"]) await say(id, "hello");
    await sweep(context);
    await restore(context, { threadIds: ["t"], toSchema: "audit" });
    await hold(onStoreOf(context, db, { schema: "audit" }), "t");
    await hold(context, "t");
    const { id } = await eraseAll(context, HER);
    await release(context, "t");
    await pending(context);
    expect(await erasureReceipt(context, id ?? "")).toMatchObject({
      outcome: "pending",
      threads: [{ outcome: "erased" }, { copy: true, outcome: "pending" }],
    });
    await release(onStoreOf(context, db, { schema: "audit", labels: { table } }), "t");
    expect(await pending(context)).toMatchObject([{ schema: "audit", outcome: "erased" }]);
  });

  test("that several schemas share keep the rows of a thread in another", async () => {
    const shared = { ...table, schema: "public" };
    const { db, context, app } = await site({
      schemas: ["public", "tenant"],
      labels: { table: shared },
      erasure: { tables: [{ name: "chats", schema: "public" }] },
    });
    await db.query(`${CHATS} ('held', 'alice'), ('deleted', 'alice'), ('twice', 'bob')`);
    const [ours, theirs] = [await app(), await app("tenant")];
    for (const id of ["held", "twice"]) await theirs.say(id, "hello");
    await ours.say("twice", "hello");
    await hold(context, "held");
    expect((await eraseAll(context, HER)).threads).toMatchObject([
      { threadId: "held", outcome: "pending" },
      { threadId: "deleted", outcome: "erased" },
    ]);
    expect(await eraseAll(context, { ...byId("twice"), schema: "public" })).toMatchObject({ outcome: "refused" });
    expect(await db.query("select thread_id as id from chats order by 1")).toEqual([{ id: "held" }, { id: "twice" }]);
  });

  test("lose the rows of her deleted threads, and those that cannot be judged are counted", async () => {
    const { db, context, app } = await site({
      labels: { idPattern: "{user_id}:*" },
      erasure: { tables: [{ name: "chats" }] },
    });
    await db.query(`${CHATS} ('alice:1'), ('bob:1'), ('bob:2'), ('unknown')`);
    await (await app()).say("bob:1", "hello");
    expect(await eraseAll(context, HER)).toMatchObject({ threads: [{ threadId: "alice:1" }], unlabelled: 1 });
    expect(await db.query("table chats")).toHaveLength(3);
  });

  test("label archives whose id is spelt otherwise, or whose value has a line's end, and name one thread once", async () => {
    const { db, context: before, app } = await site();
    const [hex, held, group] = ["a", "b", "c"].map((digit) => digit.repeat(32));
    const { bare } = await app();
    for (const id of [hex, held, group]) await bare.say(id, "hello");
    await sweep(onStoreOf(before, db));
    await db.query(`create table chats (thread_id uuid, customer text);
      insert into chats values ('${hex}', e'alice\\r'), ('${held}', 'alice'), ('${group}', 'bob'), ('${group}', 'carol')`);
    const context = onStoreOf(before, db, { labels: { table }, erasure: { tables: [{ name: "chats" }] } });
    await hold(context, held);
    expect(await eraseAll(context, HER)).toMatchObject({
      threads: [
        { threadId: hex, outcome: "erased" },
        { threadId: held, outcome: "pending" },
      ],
      unlabelled: 0,
    });
    expect(await db.query("table chats")).toHaveLength(3);
    expect(await thread(context, group)).toMatchObject({ owners: { user_id: ["bob", "carol"] } });
  });
});

test("an erasure that was interrupted before a thread's turn is not passed over in silence", async () => {
  const { context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  const seen = beforeStatement(STATEMENT.lockThread, () => Promise.reject(new Error("killed")));
  expect([(await eraseAll(context, byId("t"))).outcome, seen.fired]).toEqual(["failed", true]);
  expect(await pending(context)).toMatchObject([{ threadId: "t", outcome: "failed" }]);
  await cancelErasure(context, { threadId: "t", reason: "withdrawn" });
  expect([await pending(context), await names(context)]).toEqual([[], ["t"]]);
});

test.each(["deleted by the application", "expired"])(
  "an interrupted erasure ends when it is asked for again, though its thread has since been %s",
  async (fate) => {
    const { context, app } = await site({ retention: { keep: "0s", grace: "0s", thenDelete: true } });
    const { say, saver } = await app();
    await say("hers", "hello", ALICE);
    await say("his", "hello", BOB);
    if (fate === "expired") await sweep(context, "hers");
    const seen = beforeStatement(STATEMENT.lockThread, () => Promise.reject(new Error("killed")));
    expect([(await eraseAll(context, HER)).outcome, seen.fired]).toEqual(["failed", true]);
    await (fate === "expired" ? expire(context) : saver.deleteThread("hers"));
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "erased", threads: [{ threadId: "hers" }] });
    expect(await collect(listJournal(context, { threadIds: ["hers"], actions: ["erase"] }))).toHaveLength(1);
    expect([await pending(context), await names(context)]).toEqual([[], ["his"]]);
  },
);

describe("a thread that expires just after an erasure has chosen it", () => {
  async function expiringUnderHold(where: Record<string, string>) {
    const { db, context, app } = await site({ retention: { keep: "0s", grace: "0s", thenDelete: true } });
    const { say } = await app();
    await say("hers", "hello", ALICE);
    await sweep(context);
    await say("live", "hello", ALICE);
    const request = { where, case: "LIT-1", reason: "court order" };
    const other = onStoreOf(context, db, { retention: { grace: "0s", thenDelete: true } });
    let meanwhile: Promise<unknown> | undefined;
    beforeEachQuery(context, /insert into coldthread.receipts/, () => {
      meanwhile ??= expire(other).then(() => placeHold(other, request));
      return meanwhile;
    });
    return { context, request };
  }

  test("is not taken for someone else's who is held", async () => {
    const { context } = await expiringUnderHold(BOB);
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "erased", threads: { length: 2 } });
  });

  test("is erased by a retry, once its owner's hold is released", async () => {
    const { context, request } = await expiringUnderHold(ALICE);
    expect((await eraseAll(context, HER)).threads).toMatchObject([{ outcome: "pending" }, { outcome: "refused" }]);
    await releaseHold(context, request);
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "erased", threads: { length: 2 } });
  });
});

test("a receipt that is asked for again says what is left now", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("hers", "hello", ALICE);
  await eraseAll(context, HER);
  await say("unknown", "hello");
  for (const labels of [BOB, ALICE]) await say("his", "hello", labels);
  expect(await eraseAll(context, HER)).toMatchObject({ participated: [{ threadId: "his" }], unlabelled: 1 });
});

test("a turn that someone takes on top of a run's late writes is not destroyed unasked, nor archived", async () => {
  const { db, context, app } = await site();
  const { bare } = await app();
  await bare.say("t", "my secret");
  bare.hooks.draft = async () => {
    await vi.waitUntil(async () => (await db.query("select from checkpoints")).length === 6);
    await eraseAll(context, byId("t"));
  };
  await bare.say("t", "more");
  bare.hooks.draft = undefined;
  await bare.say("t", "a new turn");
  for (const _ of [1, 2]) expect(await sweep(context)).toMatchObject({ archived: 0, failed: 1 });
  expect(await pending(context)).toMatchObject([{ outcome: "failed" }]);
  expect(await bare.transcript("t")).toContain("a new turn");
  expect(await eraseAll(context, byId("t"))).toMatchObject({ outcome: "erased" });
});
