import { HumanMessage } from "@langchain/core/messages";
import { describe, expect, test } from "vitest";
import { doctor, eraseAll, expire, list, reindex, restore, show } from "../../src/index.js";
import { wrapperNotes } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, envOf, testContext } from "../support/coldthread.js";
import { rebuiltElsewhere } from "../support/compliance.js";
import { loadInput } from "../support/corpus.js";
import { storeText } from "../support/journal.js";
import { ALICE, BOB, names, site, sweep, thread, trim } from "../support/people.js";
import { onStoreOf } from "../support/recovery.js";

const ERASE = { reason: "asked", overrideRetention: true };

test("the wrapper records labels from configurable, metadata and context, as text, and leaves the rows alone", async () => {
  const { db, context, app } = await site({ index: ["user_id", "tenant"] });
  const { graph } = await app();
  const ways = {
    configurable: { configurable: { user_id: 42, api_key: "sk-secret" } },
    metadata: { metadata: { user_id: " 42 ", tenant: "acme" } },
    context: { context: { user_id: 42n } },
  };
  for (const [thread_id, way] of Object.entries(ways)) {
    await graph.invoke(
      { messages: [new HumanMessage("hi")] },
      { ...way, configurable: { thread_id, ...way.configurable } },
    );
  }
  expect(await names(context, { where: { user_id: "42" } })).toEqual(["configurable", "context", "metadata"]);
  expect(await names(context, { where: { tenant: "acme" } })).toEqual(["metadata"]);
  expect(await db.query("select from checkpoints where metadata ? 'user_id'")).toEqual([]);
  expect(JSON.stringify(await wrapperNotes(db))).not.toContain("sk-secret");
});

test("the first value owns a thread and later ones take part, through trim, archive, restore and rebuild", async () => {
  const { context, app } = await site();
  const { say, answer } = await app();
  await say("t", "a refund, please", ALICE);
  await answer("t", "yes", BOB);
  const expected = { labels: { user_id: ["alice", "bob"] }, owners: { user_id: ["alice"] } };
  for (const step of [
    () => trim(context, "t"),
    () => say("t", "unlabelled"),
    () => sweep(context),
    () => restore(context, { all: true }),
    () => sweep(context),
  ]) {
    expect(await thread(context, "t")).toMatchObject(expected);
    await step();
  }
  expect(await thread((await rebuiltElsewhere(context)).context, "t")).toMatchObject({
    ...expected,
    status: "archived",
  });
});

test("whoever only answers the approval of an unlabelled thread does not own it", async () => {
  const { context, app } = await site();
  const { say, answer, bare } = await app();
  await bare.say("backlog", "a refund, please");
  await answer("backlog", "yes", BOB);
  await trim(context, "backlog");
  expect(await eraseAll(context, { ...ERASE, where: BOB })).toMatchObject({
    threads: [],
    participated: [{ threadId: "backlog" }],
  });
  await say("backlog", "thanks", ALICE);
  expect(await thread(context, "backlog")).toMatchObject({
    labels: { user_id: ["alice", "bob"] },
    owners: { user_id: ["alice"] },
  });
});

test("nor does whoever lets it go on from a breakpoint, by the wrapper's word or by its checkpoints'", async () => {
  const { db, context, app } = await site();
  const { graph, bare } = await app();
  for (const thread_id of ["noted", "stored"]) {
    const input = { messages: [new HumanMessage("hi")] };
    await bare.graph.invoke(input, { configurable: { thread_id }, interruptBefore: ["approve"] });
  }
  await graph.invoke(null, { configurable: { thread_id: "noted", ...BOB } });
  await bare.graph.invoke(null, bare.config("stored"));
  // As Python's runtime stores it.
  await db.query(
    "update checkpoints set metadata = metadata || $1 where thread_id = 'stored' and metadata->'step' = '2'",
    [BOB],
  );
  for (const _ of ["live", "archived"]) {
    expect(await eraseAll(context, { ...ERASE, where: BOB })).toMatchObject({
      threads: [],
      participated: { length: 2 },
    });
    await sweep(context);
  }
});

test("an id that two people have used is erased for neither by label", async () => {
  const { context, app } = await site();
  const { say, wrapped, saver } = await app();
  await say("1", "mine", ALICE);
  await wrapped.deleteThread("1");
  await say("1", "now mine", BOB);
  for (const where of [ALICE, BOB]) {
    expect(await eraseAll(context, { ...ERASE, where })).toMatchObject({
      threads: [],
      participated: [{ threadId: "1" }],
    });
  }
  // With no archive, nothing is left of the first conversation.
  await say("2", "mine", ALICE);
  await saver.deleteThread("2");
  await say("2", "now mine", BOB);
  expect(await thread(context, "2")).toMatchObject({ labels: { user_id: ["bob"] } });
});

describe("retention", () => {
  const bank = { match: { metadata: { tenant: "bank" } }, keep: "2557d" };
  const retention = { keep: "0s", thenDelete: true, grace: "0s" };

  test("a tenant's rule outlasts a trim and turns that omit the key", async () => {
    const { context, app } = await site({ retention, policy: { rules: [bank] } });
    const { say } = await app();
    await say("t", "first", { tenant: "bank" });
    await trim(context, "t");
    await say("t", "second");
    await sweep(context);
    expect(await expire(context)).toMatchObject({ expired: 0 });
    const years = (await show(context, "t")).generations.map(({ retainUntil }) =>
      Math.round((retainUntil.getTime() - Date.now()) / 31_557_600_000),
    );
    expect(years).toEqual([7]);
  });

  test("expire reads an archive for a rule's key before it destroys it", async () => {
    const { db, context, app } = await site({ retention });
    const { say } = await app();
    for (const id of ["bank", "shop"]) await say(id, "hello");
    // As Python's runtime stores it.
    await db.query("update checkpoints set metadata = metadata || jsonb_build_object('tenant', thread_id)");
    await sweep(context);
    const later = onStoreOf(context, db, { retention, policy: { rules: [bank] } });
    expect(await expire(later)).toMatchObject({ expired: 1 });
    expect(await names(later)).toEqual(["bank"]);
  });
});

test("a table and an id pattern label the backlog and the archives, and reindex makes that last", async () => {
  const { db, context: before, app } = await site();
  const { bare } = await app();
  const ids = ["cold", "live", "alice:1", "alice:2", "bob:1", "nobody"];
  for (const id of ids) await bare.say(id, "hello");
  await sweep(onStoreOf(before, db), "cold", "alice:1", "bob:1", "nobody");
  await expect(names(before, { where: ALICE })).rejects.toThrow('No thread has the label "user_id"');
  await db.query(
    "create table chats (id text, customer text); insert into chats values ('cold', 'alice'), ('live', 'alice')",
  );
  const labels = { table: { name: "chats", id: "id", columns: { user_id: "customer" } }, idPattern: "{user_id}:*" };
  const context = onStoreOf(before, db, { labels });
  const hers = ["alice:1", "alice:2", "cold", "live"];
  expect(await names(context, { where: ALICE })).toEqual(hers);
  expect((await collect(list(context, { where: ALICE }))).map(({ threadId }) => threadId)).toEqual(["alice:1", "cold"]);
  expect(await eraseAll(context, { ...ERASE, where: ALICE, dryRun: true })).toMatchObject({
    threads: { length: 4 },
    unlabelled: 1,
  });

  expect(await reindex(context)).toMatchObject({ indexed: 3, labelled: 2 });
  expect(await reindex(context)).toMatchObject({ indexed: 0, labelled: 0 });
  await db.query("update chats set customer = 'bob'");
  expect(await thread(context, "live")).toMatchObject({ labels: { user_id: ["alice", "bob"] } });
  expect(await names(before, { where: ALICE })).toEqual(hers);
  const rebuilt = await rebuiltElsewhere(before, { retention: { keep: "0s" } });
  expect(rebuilt.report).toMatchObject({ foreign: 0, problems: [] });
  expect(await names(rebuilt.context, { where: ALICE })).toEqual(["alice:1", "cold"]);
  await eraseAll(rebuilt.context, { ...ERASE, where: ALICE });
  expect(storeText(before)).not.toContain("alice");
});

test("a thread under its own namespace is its user's", async () => {
  const context = testContext(await loadInput("own-namespace"));
  const { threads } = await eraseAll(context, { ...ERASE, where: { user_id: "u9" } });
  expect(threads.map(({ threadId, outcome }) => [threadId, outcome])).toEqual([
    ["named", "erased"],
    ["ordinary", "erased"],
  ]);
});

test("every command says how many threads it could not judge, and refuses a key that no thread has", async () => {
  const { context, app } = await site();
  const { say, bare } = await app();
  await say("hers", "hello", ALICE);
  for (const id of ["live", "cold"]) await say(id, "hello");
  await bare.say("trimmed", "hello");
  await sweep(context, "cold", "trimmed");
  const commands = [
    ["threads"],
    ["search", "hello"],
    ["restore"],
    ["export", "--out", "bundle"],
    ["hold", "add", "--case", "c", "--reason", "r"],
    ["erase", "--dry-run", "--reason", "r"],
  ];
  const run = (where: string) =>
    Promise.all(commands.map((command) => runCli([...command, "--where", where], envOf(context))));
  for (const { stdout } of await run("user_id= alice "))
    expect(stdout).toContain("3 threads have no value for user_id");
  for (const { code, stderr } of await run("userid=alice"))
    expect([code, stderr]).toEqual([2, expect.stringMatching(/"userid"/)]);
  const { checks } = await doctor(context.settings);
  expect(checks.find(({ name }) => name === "labels")).toMatchObject({
    status: "warning",
    message: expect.stringContaining("2 of 3 live threads, and 1 archived"),
  });
});
