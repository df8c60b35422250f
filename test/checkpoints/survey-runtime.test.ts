import {
  Annotation,
  Command,
  END,
  entrypoint,
  Graph,
  interrupt,
  Send,
  START,
  StateGraph,
  task,
} from "@langchain/langgraph";
import { beforeAll, describe, expect, test } from "vitest";
import { emptyTables } from "./surveying.js";

const State = Annotation.Root({ n: Annotation<number>({ reducer: (a, b) => a + b, default: () => 0 }) });
const step = () => ({ n: 1 });
const ask = () => ({ n: interrupt("how many?") });
const fail = () => {
  throw new Error("planned");
};

const line = (b = step) =>
  new StateGraph(State).addNode("a", step).addNode("b", b).addEdge(START, "a").addEdge("a", "b");
const fork = (a = step, b = step, defer = false) =>
  new StateGraph(State)
    .addNode("a+1", a)
    .addNode("b", b)
    .addNode("c", step, { defer })
    .addEdge(START, "a+1")
    .addEdge(START, "b")
    .addEdge(["a+1", "b"], "c");
const halfJoin = (defer: boolean) =>
  new StateGraph(State)
    .addNode("a", step)
    .addNode("b", step)
    .addNode("c", step, { defer })
    .addConditionalEdges(START, () => "a", ["a", "b"])
    .addEdge(["a", "b"], "c");
const deferred = () =>
  new StateGraph(State).addNode("a", step).addNode("c", step, { defer: true }).addEdge(START, "a").addEdge("a", "c");
const sends = (worker = step) =>
  new StateGraph(State).addNode("w", worker).addConditionalEdges(START, () => [new Send("w", {}), new Send("w", {})]);
const plainGraph = () =>
  new Graph().addNode("a", step).addNode("b", step).addEdge(START, "a").addEdge("a", "b").addEdge("b", END);
const nested = (inner, options = {}) => line(line(inner).compile(options));
const workflow = (work) => ({
  compile: ({ checkpointer }) => entrypoint({ name: "flow", checkpointer }, () => task("work", work)()),
});

const INPUT = { n: 0 };
const resume = new Command({ resume: 1 });
const before = (node: string) => ({ interruptBefore: [node] });

/** The name, the state, the graph, its options, and the inputs after the first. */
const SCENARIOS = [
  ["a plain run", "finished", line()],
  ["a resume of a finished thread", "finished", line(), {}, [resume]],
  ["a breakpoint on the second turn", "stopped", line(), before("b"), [null, INPUT]],
  ["a breakpoint after the last node", "finished", line(), { interruptAfter: ["b"] }],
  ["an answered question", "finished", line(ask), {}, [resume]],
  ["a question left for a new turn", "waiting", line(ask), {}, [INPUT]],
  ["a second question", "waiting", line(() => ask() && ask()), {}, [resume]],
  ["a goto that is asked a question", "waiting", line(ask), {}, [resume, new Command({ goto: "b" })]],
  ["a question beside a failure", "waiting", fork(ask, () => new Promise((done) => setTimeout(done, 20)).then(fail))],
  ["a failure", "failed", line(fail)],
  ["a join that ran", "finished", fork()],
  ["a full join", "stopped", fork(), before("c")],
  ["a deferred join that ran", "finished", fork(step, step, true)],
  ["a full deferred join", "stopped", fork(step, step, true), before("c")],
  ["a join that never fills", "finished", halfJoin(false)],
  ["a deferred join that never fills", "finished", halfJoin(true)],
  ["a deferred node that ran", "finished", deferred()],
  ["a deferred node that is due", "stopped", deferred(), before("c")],
  ["sends that ran", "finished", sends()],
  ["sends that are due", "stopped", sends(), before("w")],
  ["sends that ask", "waiting", sends(ask)],
  ["a subgraph that ran", "finished", nested(step)],
  ["a question two graphs down", "waiting", nested(line(ask).compile())],
  ["an answer two graphs down", "finished", nested(line(ask).compile()), {}, [resume]],
  ["a subgraph with its own memory", "finished", nested(ask, { checkpointer: true }), {}, [resume]],
  ["a breakpoint in a subgraph", "stopped", nested(step, before("b"))],
  ["a failure in a subgraph", "failed", nested(fail)],
  ["a workflow that ran", "finished", workflow(step)],
  ["a workflow that asks", "waiting", workflow(ask)],
  ["a workflow that was answered", "finished", workflow(ask), {}, [resume]],
  ["a workflow that failed", "failed", workflow(fail)],
  ["a Graph at a breakpoint", "unknown", plainGraph(), before("b")],
];

let tables: Awaited<ReturnType<typeof emptyTables>>;
beforeAll(async () => {
  tables = await emptyTables();
});

describe.each(["async", "exit"])("with durability %s", (durability) => {
  test.each(SCENARIOS)("%s: %s", async (name, state, graph, options = {}, inputs = []) => {
    const app = graph.compile({ checkpointer: tables.saver, ...options });
    const config = { configurable: { thread_id: `${durability} ${name}` }, durability };
    for (const input of [INPUT, ...inputs]) {
      await app.invoke(input, config).catch((error) => expect(error.message).toBe("planned"));
    }
    const { tasks, config: head } = await app.getState(config);
    if (state === "finished") expect(tasks).toEqual([]);
    expect(await tables.survey([config.configurable.thread_id])).toMatchObject([
      { state, headCheckpointId: head.configurable.checkpoint_id },
    ]);
  });
});

test("updateState leaves work or ends it, as the runtime says", async () => {
  const app = line(ask).compile({ checkpointer: tables.saver });
  const config = { configurable: { thread_id: "updated" } };
  const stateAfter = async (values, asNode) => {
    await app.updateState(config, values, asNode);
    return [(await tables.survey(["updated"]))[0].state, (await app.getState(config)).next];
  };
  expect(await stateAfter(INPUT, "b")).toEqual(["finished", []]);
  expect(await stateAfter(INPUT, "a")).toEqual(["stopped", ["b"]]);
  await app.invoke(null, config);
  expect(await stateAfter(null, END)).toEqual(["finished", []]);
});

test("a subgraph's question counts though its parent was killed before recording it", async () => {
  await nested(ask)
    .compile({ checkpointer: tables.saver })
    .invoke(INPUT, { configurable: { thread_id: "killed" } });
  await tables.query(
    "delete from checkpoint_writes where thread_id = 'killed' and checkpoint_ns = '' and channel = '__interrupt__'",
  );
  expect(await tables.survey(["killed"])).toMatchObject([{ state: "waiting" }]);
});
