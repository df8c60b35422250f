// A turn through a wrapper against a turn on the bare saver, in both languages. The model and the tool take no time.
// Usage: npm run bench:wrapper -- [pairs of turns] [--fsync]
import { randomUUID } from "node:crypto";
import { parseArgs } from "node:util";
import { AIMessage, type BaseMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { Annotation, DeltaChannel, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";
import { addToken } from "../src/operations/tokens.js";
import { startPostgres } from "../src/sandbox/postgres.js";
import { wrap } from "../test/langgraph/support.js";
import { startPython } from "../test/python/support.js";
import { withCleanup } from "../test/support/cleanup.js";
import { testContext } from "../test/support/coldthread.js";
import { openSaver } from "../test/support/conversations.js";
import { ensurePython } from "../test/support/launch/python.js";
import { createDatabase } from "../test/support/postgres.js";
import { startServer } from "../test/support/serving.js";
import { median } from "./measure.js";
import { printTable, times } from "./rig.js";

interface Turn {
  channel: "plain" | "DeltaChannel";
  wrapped: boolean;
  thread: string;
}

const { values, positionals } = parseArgs({ options: { fsync: { type: "boolean" } }, allowPositionals: true });
const pairs = Number(positionals[0] ?? 100);
/** Short plain threads have the quickest turns, beside which the wrapper weighs most. */
const THREADS = { plain: { turnsBefore: 0, turnsTimed: 5 }, DeltaChannel: { turnsBefore: 100, turnsTimed: pairs } };
const WARM_UP = 20;

/** A question, a tool call, its result and an answer, as in wrapper.py. */
function oneToolAgent(checkpointer: BaseCheckpointSaver, channel: Turn["channel"]) {
  const messages =
    channel === "plain"
      ? MessagesAnnotation.spec.messages
      : new DeltaChannel<BaseMessage[], BaseMessage[]>((all, writes) => [...all, ...writes.flat()]);
  return new StateGraph(Annotation.Root({ messages }))
    .addNode("plan", () => ({
      messages: [new AIMessage({ content: "", tool_calls: [{ id: "1", name: "search", args: {} }] })],
    }))
    .addNode("search", () => ({ messages: [new ToolMessage("found ".repeat(50), "1")] }))
    .addNode("answer", () => ({ messages: [new AIMessage("answer ".repeat(50))] }))
    .addEdge(START, "plan")
    .addEdge("plan", "search")
    .addEdge("search", "answer")
    .compile({ checkpointer });
}

/** Bare and wrapped turns alternate, each on threads of their own, so that a change in load falls on both. */
async function compare(channel: Turn["channel"], milliseconds: (turn: Turn) => Promise<number>) {
  const { turnsBefore, turnsTimed } = THREADS[channel];
  const [name, untimed] = [randomUUID(), turnsBefore || WARM_UP];
  const samples: [bare: number, wrapped: number][] = [];
  for (let pair = -untimed; pair < pairs; pair++) {
    const number = turnsBefore > 0 ? 0 : Math.floor(pair / turnsTimed);
    const sample: [number, number] = [0, 0];
    for (const side of pair % 2 ? [0, 1] : [1, 0])
      sample[side] = await milliseconds({ channel, wrapped: side === 1, thread: `${name} ${side} ${number}` });
    if (pair >= 0) samples.push(sample);
  }
  return {
    "bare, ms": median(samples.map(([bare]) => bare)).toFixed(1),
    "wrapped, ms": median(samples.map(([, wrapped]) => wrapped)).toFixed(1),
    "median ratio": times(median(samples.map(([bare, wrapped]) => wrapped / bare))),
  };
}

await ensurePython();
const postgres = await startPostgres({ durable: values.fsync });
await withCleanup(async () => {
  const db = await createDatabase({ clusterUrl: postgres.url });
  const saver = await openSaver(db);
  const context = testContext(db);
  const server = await startServer(context, { workers: false });
  const serve = { url: server.url, token: (await addToken(context, { name: "bench", roles: ["application"] })).token };
  // No live thread needs it.
  await server.close();

  const graphs = [saver, wrap(saver, context)].map((each) => ({
    plain: oneToolAgent(each, "plain"),
    DeltaChannel: oneToolAgent(each, "DeltaChannel"),
  }));
  const python = (style: string) =>
    startPython(new URL("wrapper.py", import.meta.url), { databaseUrl: db.ownerUrl, serve, style });
  const runtimes = {
    "JavaScript, pool": async ({ channel, wrapped, thread }: Turn) => {
      const start = performance.now();
      const config = { configurable: { thread_id: thread, user_id: "u42" } };
      await graphs[Number(wrapped)][channel].invoke({ messages: [new HumanMessage("question")] }, config);
      return performance.now() - start;
    },
    "Python, sync connection": python("sync"),
    "Python, async pool": python("async"),
  };

  const rows = [];
  for (const [runtime, milliseconds] of Object.entries(runtimes)) {
    for (const channel of ["plain", "DeltaChannel"] as const)
      rows.push({ runtime, messages: channel, ...(await compare(channel, milliseconds)) });
  }
  const [{ server_version, fsync }] = await db.query(
    "select current_setting('server_version') as server_version, current_setting('fsync') as fsync",
  );
  console.log(`Node ${process.versions.node}, Postgres ${server_version}, fsync ${fsync}, ${pairs} pairs of turns\n`);
  printTable(rows);
}).finally(() => postgres.destroy());
