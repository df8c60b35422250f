import { AIMessage, HumanMessage, RemoveMessage } from "@langchain/core/messages";
import { Annotation, Command, interrupt, MessagesAnnotation, Send, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { afterAll, beforeAll, expect, test } from "vitest";
import { NotFoundError, UsageError } from "../../src/index.js";
import { buildReplay, diffCheckpoints } from "../../src/replay/build.js";
import { renderHtml } from "../../src/replay/render-html.js";
import { renderDiff, renderTranscript } from "../../src/replay/render-text.js";
import { createDatabase, type TestDatabase } from "../support/postgres.js";
import { connect, readRows, searchRows, statesFromChanges } from "./reading.js";

const State = Annotation.Root({ ...MessagesAnnotation.spec, total: Annotation() });
let database: TestDatabase;
let db: ReturnType<typeof connect>;
let saver: PostgresSaver;

beforeAll(async () => {
  database = await createDatabase();
  saver = PostgresSaver.fromConnString(database.ownerUrl);
  await saver.setup();
  db = connect(database.adminUrl);
});
afterAll(() => Promise.all([saver.end(), db.close()]));

const on = (id, more = {}) => ({ configurable: { thread_id: id }, ...more });
const say = (text) => ({ messages: [new HumanMessage(text)] });
const echo = ({ messages }) => ({ messages: [new AIMessage(`re: ${messages.at(-1).content}`)] });
const chain = (nodes, checkpointer = saver) =>
  new StateGraph(State).addSequence(nodes).addEdge(START, Object.keys(nodes)[0]).compile({ checkpointer });
const read = (id, generation?, rows?) => readRows(db, "public", id, generation, rows);
const build = (rows, more = {}) => buildReplay(rows, { threadId: "t", schema: "public", ...more });
const contents = ({ messages }) => messages.map(({ content }) => content);

test("an approval, a failed try and an edit", async () => {
  let tries = 0;
  const graph = chain({
    approve: () => ({ total: interrupt({ refund: 40 }).amount }),
    pay: () => (tries++ === 0 ? Promise.reject(new Error("bank offline")) : { messages: [new AIMessage("Paid.")] }),
  });
  await graph.invoke(say("Refund me"), on("refund"));
  await expect(
    graph.invoke(new Command({ resume: { amount: 30, approved_by: "desk 4" } }), on("refund")),
  ).rejects.toThrow();
  await graph.invoke(null, on("refund"));
  await graph.updateState(on("refund"), { total: 35 });

  const rows = await read("refund");
  const replay = build(rows);
  expect(replay.steps).toMatchObject([
    { source: "input", input: { messages: [{ content: "Refund me" }] } },
    { nodes: ["__start__"] },
    {
      nodes: ["approve"],
      tasks: [{ goto: ["pay"], interrupts: [{ question: { refund: 40 }, answeredBy: "desk 4" }] }],
    },
    { nodes: ["pay"], tasks: [{ status: "finished", error: { message: "bank offline" } }] },
    { source: "update", tasks: [{ writes: [{ channel: "total", value: 35 }] }], changes: [{ before: 30, after: 35 }] },
  ]);
  expect(renderTranscript(replay)).toMatch(/Refund me.*desk 4, according.*bank offline.*Paid\..*updateState.*30 → 35/s);

  const ids = replay.steps.map((step) => step.checkpointId);
  expect(build(rows, { at: ids[2].slice(-8).toUpperCase() })).toMatchObject({ stateStep: 3, state: { total: 30 } });
  expect(() => build(rows, { at: "nothing" })).toThrow(NotFoundError);
  expect(() => build(rows, { at: "" })).toThrow(NotFoundError);
  expect(() => build(rows, { at: ids[0].slice(0, 2) })).toThrow(UsageError);
  const diff = diffCheckpoints(rows, ids[4], ids[2]);
  expect(diff.changes).toMatchObject([
    { op: "splice", removed: [{ content: "Paid." }] },
    { op: "set", after: 30 },
  ]);
  expect(renderDiff(diff)).toMatch(/Assistant removed +│ Paid\..*35 → 30/s);
});

test("a fork is kept apart, with the subgraph that ran on the branch it left", async () => {
  const inner = new StateGraph(State)
    .addNode("ask", () => ({ total: interrupt("How much?") }))
    .addEdge(START, "ask")
    .compile();
  const graph = chain({ greet: echo, desk: inner });
  await graph.invoke(say("hi"), on("fork"));
  const paused = (await graph.getState(on("fork"))).parentConfig;
  await graph.invoke(new Command({ resume: 7 }), on("fork"));
  await graph.updateState(paused, { total: 9 }, "desk");

  const replay = build(await read("fork"));
  expect(
    replay.steps.map(({ depth, branch, superseded }) => `${depth}${branch}${superseded ? "x" : ""}`).join(" "),
  ).toBe("01 01 01x 11x 11x 11x 01x 02");
  expect(replay.steps[3].calledFrom).toBe(3);
  expect(replay.steps.at(-1)).toMatchObject({ forkedFrom: 2, previous: 2 });
  expect(replay.state).toMatchObject({ total: 9, messages: [{ content: "hi" }] });
  for (const text of [renderTranscript(replay), renderHtml(replay)]) {
    expect(text).toMatch(/desk › ask.*How much\?.*Who approved was not recorded\..*went back to step 2/s);
  }
  expect(renderTranscript(replay).match(/How much/g)).toHaveLength(1);
});

test("a node's own question is not mistaken for its subgraph's", async () => {
  const around = (ask) => {
    const inner = new StateGraph(State)
      .addNode("ask", () => ({ total: ask() }))
      .addEdge(START, "ask")
      .compile();
    return chain({ desk: async (state) => ({ total: [(await inner.invoke(state)).total, interrupt("Outer?")] }) });
  };
  await around(() => 1).invoke(say("hi"), on("own"));
  expect(renderHtml(build(await read("own")))).toMatch(/id="approvals".*Outer\?.*No answer is stored.*id="steps"/s);

  // The runtime gives the one answer to both, so the outer question is never stored.
  const both = around(() => interrupt("Inner?"));
  await both.invoke(say("hi"), on("both"));
  expect((await both.invoke(new Command({ resume: "yes" }), on("both"))).total).toEqual(["yes", "yes"]);
  const transcript = renderTranscript(build(await read("both")));
  expect(transcript).toMatch(/Asked by ask +│ Inner\?.*Asked by desk +│ ‹the question is not stored›/s);
});

test.each(["sync", "async", "exit"])(
  "several turns with durability %s equal the runtime's report",
  async (durability) => {
    const graph = chain({ echo, ask: () => ({ total: interrupt("sure?") }) });
    for (const turn of [1, 2]) {
      await graph.invoke(say(`turn ${turn}`), on(durability, { durability }));
      await graph.invoke(new Command({ resume: turn }), on(durability, { durability }));
    }
    const history = [];
    for await (const snapshot of graph.getStateHistory(on(durability))) history.unshift(snapshot);
    const replay = build(await read(durability));
    expect(replay.reasons).toEqual([]);
    expect(replay.steps.map((step) => step.checkpointId)).toEqual(
      history.map(({ config }) => config.configurable.checkpoint_id),
    );
    expect(statesFromChanges(replay).map(({ messages = [] }) => contents({ messages }))).toEqual(
      history.map(({ values }) => contents(values)),
    );
    const interrupts = replay.steps.flatMap((step) => step.tasks).flatMap((task) => task.interrupts);
    expect(interrupts.map(({ question }) => question)).toEqual(["sure?", "sure?"]);
  },
);

test("generations of one conversation are merged, and another conversation is kept apart", async () => {
  const graph = chain({ echo });
  await graph.invoke(say("one"), on("again"));
  const rows = await read("again", 1);
  await graph.invoke(say("two"), on("again"));
  await database.query("delete from checkpoints where thread_id = 'again' and (metadata->>'step')::int < 1");
  await read("again", 2, rows);
  expect(build(await read("again")).reasons).toMatchObject([{ code: "pruned-history", affectsState: false }]);
  expect(build(rows)).toMatchObject({ complete: true, conversations: 1 });

  await saver.deleteThread("again");
  await graph.invoke(say("new"), on("again"));
  const replay = build(await read("again", "live", rows));
  expect(replay.steps.map(({ conversation, generation }) => `${conversation}/${generation}`).join(" ")).toBe(
    "1/1 1/1 1/1 1/2 1/2 1/2 2/live 2/live 2/live",
  );
  expect(contents(replay)).toEqual(["new", "re: new"]);
});

test("a missing blob is named, and the rest is shown", async () => {
  await chain({ echo, add: () => ({ total: 1 }) }).invoke(say("hi"), on("holed"));
  await database.query("delete from checkpoint_blobs where thread_id = 'holed' and channel = 'total'");
  const replay = build(await read("holed"));
  expect(replay).toMatchObject({
    complete: false,
    reasons: [{ code: "missing-blob", channels: ["total"], affectsState: true }],
  });
  expect(replay.steps.map((step) => step.complete)).toEqual([true, true, true, false]);
  expect(contents(replay)).toEqual(["hi", "re: hi"]);
});

const handOver = ({ messages }) => new Send("echo", { messages });
test.each([
  [
    "a subgraph on each turn",
    () => chain({ desk: new StateGraph(State).addNode("echo", echo).addEdge(START, "echo").compile() }),
  ],
  [
    "a Send of the whole state",
    () =>
      new StateGraph(State).addNode("echo", echo).addConditionalEdges(START, handOver).compile({ checkpointer: saver }),
  ],
  [
    "a sliding window",
    () =>
      chain({
        echo,
        trim: ({ messages }) => ({ messages: messages.slice(0, -12).map(({ id }) => new RemoveMessage({ id })) }),
      }),
  ],
])("the output grows with what changed: %s", async (id, compile) => {
  const graph = compile();
  for (let turn = 0; turn < 10; turn++) await graph.invoke(say(`turn ${turn}.`), on(id));
  const replay = build(await read(id));
  expect(JSON.stringify(replay.steps).match(/re: turn 2\./g).length).toBeLessThanOrEqual(4);
  expect(statesFromChanges(replay).at(-1)).toEqual(replay.state);
  expect(contents(replay)).toEqual(contents((await graph.getState(on(id))).values));
});

test("search finds what was said, not how it was stored", async () => {
  const graph = chain({
    echo: () => ({ total: { "pat@example.com": 4711 } }),
    ask: () => interrupt("Waive the FEE (5%)?"),
  });
  await graph.invoke(say(`${"before ".repeat(20)}Café "Zoë"${" after".repeat(20)}`), on("search"));
  const rows = await read("search");
  const found = (text) => searchRows(rows, text).matches.map(({ channel }) => channel);
  expect(searchRows(rows, 'CAFE\u0301 "zoë"').matches).toMatchObject([
    { excerpt: expect.stringMatching(/^….{40}Café "Zoë".{40}…$/) },
  ]);
  expect(["fee (5%)", "PAT@", "4711"].map(found)).toEqual([["__interrupt__"], ["total"], ["total"]]);
  expect(["HumanMessage", "kwargs", "human", "value", "branch", ".*"].flatMap(found)).toEqual([]);
  expect(searchRows(rows, "e", { limit: 1 })).toMatchObject({ matches: [{}], more: true });
});
