import { Annotation, DeltaChannel, interrupt, START, StateGraph } from "@langchain/langgraph";
import { expect, test } from "vitest";
import { archive, init, rebuild, replay, restore, show } from "../../src/index.js";
import { take, wrap } from "../langgraph/support.js";
import { dropCatalog, standings } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { loadInput } from "../support/corpus.js";
import { describeSteps } from "../support/internals.js";
import { underNamespace } from "../support/namespaces.js";
import { dumpRows } from "../support/postgres.js";
import { emptyTables, readersOf } from "./surveying.js";

const Log = Annotation.Root({ log: new DeltaChannel<string[], string[]>((log, writes) => [...log, ...writes.flat()]) });
const config = { configurable: { thread_id: "a" } };

function nested(checkpointer, work: () => object, memory?: true) {
  const inner = new StateGraph(Log).addNode("work", work).addEdge(START, "work").compile({ checkpointer: memory });
  return new StateGraph(Log).addNode("inner", inner).addEdge(START, "inner").compile({ checkpointer });
}

async function twoAgents() {
  const { db, saver } = await databaseWith();
  const [sales, billing] = ["sales", "team:billing"].map((root) => supportAgent(underNamespace(saver, root)));
  return { db, saver, sales, billing, context: testContext(db) };
}

test("a thread under a namespace of the application's own is judged by it, and its approval stays", async () => {
  const db = await loadInput("own-namespace");
  expect(await readersOf(db).survey(["named"])).toMatchObject([
    {
      state: "waiting",
      headCheckpointId: "1f203e0c-055e-6900-8000-62d7cbfaf746",
      firstActivity: new Date("2026-12-29T23:37:03.629Z"),
      lastActivity: new Date("2026-12-29T23:37:03.632Z"),
    },
  ]);
  const context = testContext(db);
  const story = await replay(context, "named");
  expect(story).toMatchObject({ complete: true, messages: [{ content: "Please refund order 7" }] });
  expect(story.steps.map(({ depth }) => depth)).toEqual([0, 0]);
});

test("a thread takes the most cautious state of its roots, whichever is newest", async () => {
  const { saver, states, survey } = await emptyTables();
  const agents = {
    "": supportAgent(saver),
    x: supportAgent(underNamespace(saver, "x")),
    y: supportAgent(underNamespace(saver, "y")),
  };
  const expected = {};
  for (const roots of [
    ["", "x"],
    ["x", ""],
    ["x", "y"],
  ]) {
    for (const [state, ...turns] of [
      ["waiting", "refund", "hello"],
      ["waiting", "hello", "refund"],
      ["waiting", "refund", "throw"],
      ["failed", "throw", "hello"],
      ["finished", "hello", "hello"],
    ]) {
      const id = JSON.stringify([roots, turns]);
      expected[id] = state;
      for (const [at, text] of turns.entries()) {
        const agent = agents[roots[at]];
        agent.hooks.draft = text === "throw" ? () => Promise.reject(new Error("planned")) : undefined;
        await agent.say(id, text).catch((error) => expect(error.message).toBe("planned"));
      }
      const newest = await agents[roots[1]].graph.getState({ configurable: { thread_id: id } });
      expect(await survey([id])).toMatchObject([{ headCheckpointId: newest.config.configurable.checkpoint_id }]);
    }
  }
  expect(await states()).toEqual(expected);
});

test("a question in a root's subgraph is that root's, and one that it moved on from is nobody's", async () => {
  const { saver, states } = await emptyTables();
  await supportAgent(saver).say("a", "hello");
  let asking = true;
  const graph = nested(underNamespace(saver, "x"), () => ({ log: [asking ? interrupt("sure?") : "done"] }));
  await graph.invoke({ log: ["first"] }, config);
  expect(await states()).toEqual({ a: "waiting" });
  asking = false;
  await graph.invoke({ log: ["never mind"] }, config);
  expect(await states()).toEqual({ a: "finished" });
});

test("a subgraph is no root, also where its checkpoints name no caller", async () => {
  const { saver, query, survey } = await emptyTables();
  const graph = nested(saver, () => ({ log: ["done"] }), true);
  await graph.invoke({ log: ["hello"] }, { ...config, durability: "exit" });
  await graph.updateState({ configurable: { thread_id: "b", checkpoint_ns: "inner" } }, { log: ["edited"] }, "work");
  await query("delete from checkpoints where checkpoint_ns = ''");
  expect(await query("select distinct thread_id from checkpoints where metadata->'parents' = '{}'")).toHaveLength(2);
  const rootless = { state: "unknown", headCheckpointId: null };
  expect(await survey(["a", "b"])).toMatchObject([rootless, rootless]);
});

test("each root carries on from a trim, a rebuild sees the trim, and all comes back", async () => {
  const { db, sales, billing, context } = await twoAgents();
  await sales.say("a", "hello");
  await billing.say("a", "a refund, please");
  const history = (await dumpRows(db)).checkpoints;
  expect(await archive(context, { ...EVERYTHING, mode: "trim" })).toMatchObject({ archived: 1 });
  expect(await db.query("table checkpoints")).toHaveLength(2);
  await dropCatalog(db);
  await rebuild(context);
  expect(await standings(context)).toEqual({ a: "trimmed@1" });

  await billing.answer("a", "yes");
  await sales.say("a", "thanks");
  await archive(context, EVERYTHING);
  expect(await show(context, "a")).toMatchObject({ state: "finished", parent: 1, needsParent: true });
  await restore(context, { threadIds: ["a"] });
  expect((await dumpRows(db)).checkpoints).toEqual(expect.arrayContaining(history));
  expect([await sales.transcript("a"), await billing.transcript("a")]).toMatchObject([{ length: 4 }, { length: 2 }]);
});

test("a new conversation in a named root is not taken for the archived one", async () => {
  const { db, sales, context } = await twoAgents();
  await sales.say("a", "the first");
  await archive(context, EVERYTHING);
  await sales.say("a", "the second");
  const rows = await dumpRows(db);
  expect(await idleSweep(context)).toMatchObject({ healed: 0, unhealed: 1 });
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ failures: [{ exitCode: 4 }] });
  expect(await dumpRows(db)).toEqual(rows);
  await archive(context, EVERYTHING);
  expect(await show(context, "a")).toMatchObject({ kind: "another", parent: null });
});

test("a run in flight in one root has every root put back under it", async () => {
  const { sales, billing, context } = await twoAgents();
  await sales.say("a", "hello");
  await billing.say("a", "hello");
  sales.hooks.draft = () => expect.poll(async () => (await archive(context, EVERYTHING)).archived).toBe(1);
  await sales.say("a", "again");
  expect(await idleSweep(context)).toMatchObject({ healed: 1, unhealed: 0 });
  expect([await sales.transcript("a"), await billing.transcript("a")]).toMatchObject([{ length: 4 }, { length: 2 }]);
});

test("a replay names each root, indents only subgraphs, and says that the state is of one", async () => {
  const { saver, billing, context } = await twoAgents();
  await nested(underNamespace(saver, "x"), () => ({ log: ["done"] })).invoke({ log: ["hello"] }, config);
  await billing.say("a", "hello");
  const story = await replay(context, "a");
  const titles = describeSteps(story).map(({ step, title }) => `${step.depth} ${title}`);
  expect(titles).toEqual(expect.arrayContaining(["0 x › Input", "1 x › inner › work", "0 team:billing › approve"]));
  expect(story).toMatchObject({ messages: { length: 2 }, notes: [expect.stringContaining("Several graphs")] });
});

test("a subgraph's placeholder, written just after a sweep, is not taken for a new conversation", async () => {
  const { db, saver } = await databaseWith();
  const context = testContext(db);
  await init(context);
  const wrapped = wrap(saver, context);
  await nested(wrapped, () => ({})).invoke({ log: ["first"] }, config);
  let taken = 0;
  const graph = nested(
    wrapped,
    async () => {
      taken += await take(context, ["a"]);
      return { log: ["work"] };
    },
    true,
  );
  await graph.invoke({ log: ["second"] }, { ...config, durability: "exit" });
  expect(taken).toBe(1);
  expect((await graph.getState(config)).values.log).toEqual(expect.arrayContaining(["first", "second", "work"]));
  expect(await show(context, "a")).toMatchObject({ status: "live" });
});
