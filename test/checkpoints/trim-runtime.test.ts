import { Annotation, Command, DeltaChannel, interrupt, Overwrite, START, StateGraph } from "@langchain/langgraph";
import { EphemeralValue } from "@langchain/langgraph/channels";
import fc from "fast-check";
import { beforeAll, expect, test } from "vitest";
import {
  NOTHING_TO_TRIM,
  previewTrims,
  threadsNeedingTrimmedHistory,
  trimThreads,
} from "../../src/checkpoints/trim.js";
import { collect } from "../support/coldthread.js";
import { underNamespace } from "../support/namespaces.js";
import { emptyTables, rowWriter } from "./surveying.js";

let tables: Awaited<ReturnType<typeof emptyTables>>;
beforeAll(async () => {
  tables = await emptyTables();
});

/** A list that is a DeltaChannel with that snapshot frequency, or an ordinary channel. */
const list = (snapshotFrequency: number | null) =>
  snapshotFrequency === null
    ? Annotation<string[]>({ reducer: (a, b) => [...a, ...b], default: () => [] })
    : new DeltaChannel<string[], string[]>((a, writes) => [...a, ...writes.flat()], { snapshotFrequency });

/** What a turn does depends on the words in its text. `jump` is cleared after each use, as `createAgent`'s is. */
function agent(id: string, { log = null, files = null, memory = false, saver = tables.saver } = {}) {
  const hooks: { during?: () => Promise<unknown> } = {};
  const Inner = Annotation.Root({ text: Annotation(), seen: Annotation(), notes: list(log) });
  const inner = new StateGraph(Inner)
    .addNode("note", ({ text }) => ({ notes: [text] }))
    .addNode("check", async ({ text, notes }) => {
      await hooks.during?.();
      return { seen: `${notes.join()} ${text.includes("deep") ? interrupt("inner?") : ""}` };
    })
    .addEdge(START, "note")
    .addEdge("note", "check")
    .compile({ checkpointer: memory || undefined });
  const channels = { log: list(log), files: list(files), jump: new EphemeralValue() };
  const graph = new StateGraph(Annotation.Root({ ...channels, text: Annotation(), seen: Annotation() }))
    .addNode("plan", ({ text }) => ({
      log: text.includes("reset") ? new Overwrite([text]) : [`plan ${text}`],
      ...(text.includes("file") && { files: [text], jump: "tools" }),
    }))
    .addNode("inner", inner)
    .addNode("beside", ({ text }) => ({ log: [`beside ${text}`] }))
    .addNode("reply", async ({ text, log, files }) => {
      await hooks.during?.();
      return { log: [`${log.length} ${files.length} ${text.includes("ask") ? interrupt("outer?") : ""}`] };
    })
    .addEdge(START, "plan")
    .addEdge("plan", "inner")
    .addEdge("plan", "beside")
    .addEdge(["inner", "beside"], "reply")
    .compile({ checkpointer: saver });
  const config = { configurable: { thread_id: id } };
  const view = ({ values, next, tasks }) => ({ values, next, asked: tasks.map((task) => task.interrupts.length) });
  return {
    graph,
    hooks,
    config,
    say: (text: string, options = {}) => graph.invoke({ text, log: [text] }, { ...config, ...options }),
    state: async () => view(await graph.getState(config)),
    history: () => collect(graph.getStateHistory(config)),
  };
}

async function reasonFor(id: string) {
  const preview = (await previewTrims(tables.db, await tables.layout(), [id])).get(id);
  if (preview && "unsafe" in preview) return preview.unsafe;
  return preview?.removesCheckpoints ? undefined : NOTHING_TO_TRIM;
}
const rootCheckpoints = async (id: string) =>
  (await tables.db.query("select from checkpoints where thread_id = $1 and checkpoint_ns = ''", [id])).length;

async function trim(id: string) {
  const layout = await tables.layout();
  expect([undefined, NOTHING_TO_TRIM]).toContain(await reasonFor(id));
  await tables.db.transaction((tx) => trimThreads(tx, layout, [id]));
}

const frequency = fc.constantFrom(null, 1, 2, 3, 5, 7);
const turn = fc.record({
  act: fc.constantFrom("say", "say", "say", "say", "edit", "fork"),
  text: fc.constantFrom("hi", "hi", "file", "ask", "deep", "file ask", "reset"),
  durability: fc.constantFrom("async", "sync", "exit"),
  back: fc.nat(6),
  answer: fc.constantFrom(true, true, false),
  trim: fc.constantFrom("no", "after", "during"),
});
const graphs = fc.record({ log: frequency, files: frequency, memory: fc.boolean() });

test("a trim changes no state that it keeps, and the thread goes on as its untrimmed twin does", async () => {
  let [runs, shortened, midTurn] = [0, 0, 0];
  const property = fc.asyncProperty(graphs, fc.array(turn, { minLength: 4, maxLength: 7 }), async (shape, turns) => {
    const id = `thread ${runs++}`;
    const both = [agent(id, shape), agent(`twin of ${id}`, shape)];
    const [trimmed, twin] = both;
    let wasTrimmed = false;
    for (const [at, { act, durability, back, answer, ...turn }] of turns.entries()) {
      const text = `${turn.text} ${at}`;
      const waiting = (await twin.state()).asked.some((count) => count > 0);
      // Going back in a subgraph with a memory needs history that no trim keeps.
      const forks = act === "fork" && !(shape.memory && wasTrimmed) && back < (await rootCheckpoints(id));
      trimmed.hooks.during = turn.trim === "during" ? () => trim(id).then(() => midTurn++) : undefined;
      await Promise.all(
        both.map(async ({ graph, config, say, history }) => {
          if (forks) return say(text, { ...(await history())[back].config, durability });
          if (act === "edit" && at > 0) return graph.updateState(config, { log: [text] }, "reply");
          if (waiting && answer) return graph.invoke(new Command({ resume: text }), { ...config, durability });
          return say(text, { durability });
        }),
      );
      wasTrimmed ||= turn.trim !== "no";
      if (turn.trim === "after") {
        const before = await trimmed.history();
        await trim(id);
        const after = await trimmed.history();
        expect(after.map(({ values }) => values)).toEqual(before.slice(0, after.length).map(({ values }) => values));
        expect(await reasonFor(id)).toBe(NOTHING_TO_TRIM);
        expect(await threadsNeedingTrimmedHistory(tables.db, await tables.layout(), [id])).toEqual(new Set());
        if (after.length > 1 && after.length < before.length) shortened++;
      }
      expect(await trimmed.state()).toEqual(await twin.state());
    }
    trimmed.hooks.during = undefined;
    await Promise.all(both.map(({ say }) => say("last")));
    expect(await trimmed.state()).toEqual(await twin.state());
  });
  await fc.assert(property, { seed: 1, numRuns: 20, endOnFailure: true });
  expect(Math.min(shortened, midTurn)).toBeGreaterThan(3);
}, 120_000);

test("a cleared channel is no DeltaChannel: only the head stays", async () => {
  const { say } = agent("cleared");
  for (const text of ["file", "hi"]) await say(text);
  await trim("cleared");
  expect(await rootCheckpoints("cleared")).toBe(1);
});

test.each([
  ["a DeltaChannel", "metadata"],
  ["one that no metadata lists", "metadata - 'counters_since_delta_snapshot' - 'delta_writes_versioned'"],
])("%s keeps its last snapshot and what follows", async (id, metadata) => {
  const { say, state } = agent(id, { log: 7 });
  for (const text of ["one", "two"]) await say(text);
  await tables.query(`update checkpoints set metadata = ${metadata} where thread_id = $1`, [id]);
  const before = await state();
  await trim(id);
  expect([await state(), await rootCheckpoints(id)]).toEqual([before, 2]);
});

test("every checkpoint that stays has both of its DeltaChannels, whose snapshots fall apart", async () => {
  const { say, history } = agent("two", { log: 3, files: 100 });
  for (const text of ["hi", "hi", "hi", "file", "hi"]) await say(text);
  const before = (await history()).map(({ values }) => values);
  await trim("two");
  const after = (await history()).map(({ values }) => values);
  expect(after).toEqual(before.slice(0, after.length));
  expect(after.length).toBeLessThan(before.length);
});

test("a branch that was left behind keeps the checkpoint that it began at", async () => {
  const { say, history, state } = agent("branches", { log: 7 });
  await say("one");
  const early = (await history())[2];
  await say("two");
  const [late] = await history();
  await say("left behind", early.config);
  await say("three", late.config);
  const before = await state();
  await trim("branches");
  expect(await state()).toEqual(before);
  expect(await threadsNeedingTrimmedHistory(tables.db, await tables.layout(), ["branches"])).toEqual(new Set());
});

test("a channel that was a DeltaChannel, or has become one, keeps its value", async () => {
  for (const [id, was, is] of [
    ["to delta", null, 100],
    ["from delta", 100, null],
  ]) {
    await agent(id, { files: was }).say("file 1");
    const { say, state } = agent(id, { files: is });
    await say(is ? "file 2" : "hi");
    await trim(id);
    expect((await state()).values.files).toEqual(is ? ["file 1", "file 2"] : ["file 1"]);
  }
});

test("a root of the application's own is still one after an edit and a trim", async () => {
  const { say, graph, config } = agent("named", { saver: underNamespace(tables.saver, "x") });
  await say("hi");
  await graph.updateState(config, { text: "edited" }, "reply");
  await trim("named");
  expect(await tables.survey(["named"])).toMatchObject([{ state: "finished" }]);
  expect(await tables.query("select from checkpoints where checkpoint_ns = 'x'")).toHaveLength(2);
});

test.each([
  ["has a gap", "delete from checkpoints where thread_id = $1 and metadata->'step' = '7'"],
  ["is not known", `update checkpoints set checkpoint = checkpoint || '{"v": 5}' where thread_id = $1`],
])("a thread whose history or format %s is unsafe, and no trim touches it", async (id, damage) => {
  const { say } = agent(id, { log: 100 });
  for (const text of ["one", "two"]) await say(text);
  await tables.query(damage, [id]);
  expect(await reasonFor(id)).toContain(id);
  const [layout, before] = [await tables.layout(), await rootCheckpoints(id)];
  expect(await tables.db.transaction((tx) => trimThreads(tx, layout, [id]))).toEqual(new Map());
  expect(await rootCheckpoints(id)).toBe(before);
});

test("in Python's rows a stored value is a seed only where the checkpoint marks it, as savers 3.1.0 and 3.1.1 need", async () => {
  const add = rowWriter(tables);
  const versions = { channel_versions: { log: "1" } };
  const listed = { source: "loop", counters_since_delta_snapshot: { log: [0, 1] } };
  for (const [id, snapshot, metadata, kept] of [
    ["a step after a snapshot", { log: true }, listed, 2],
    ["an edit after a snapshot", { log: true }, { source: "update" }, 2],
    ["a value from before it was a DeltaChannel", {}, listed, 3],
  ]) {
    await add.blob(id, "log", "msgpack", "x");
    await add.checkpoint(id, { channel_values: {} }, { id: "a" });
    await add.checkpoint(id, { ...versions, channel_values: snapshot }, { id: "b" });
    await add.checkpoint(id, { ...versions, channel_values: {} }, { id: "c", metadata });
    await tables.query(
      "update checkpoints set parent_checkpoint_id = nullif(translate(checkpoint_id, 'abc', '-ab'), '-') where thread_id = $1",
      [id],
    );
    await trim(id);
    expect([id, await rootCheckpoints(id)]).toEqual([id, kept]);
  }
});
