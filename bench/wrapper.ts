// A turn through a wrapper against a turn on the bare saver, in both languages. The model and the tool take no time.
// Usage: npm run bench:wrapper -- [pairs of turns] [--fsync]
import { randomUUID } from "node:crypto";
import { parseArgs } from "node:util";
import { AIMessage, type BaseMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { Annotation, DeltaChannel, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";
import { addToken } from "../src/maintenance/tokens.js";
import { wrap } from "../test/langgraph/support.js";
import { startPython } from "../test/python/support.js";
import { withCleanup } from "../test/support/cleanup.js";
import { testContext } from "../test/support/coldthread.js";
import { openSaver } from "../test/support/conversations.js";
import { startPostgres } from "../test/support/launch/postgres.js";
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
const pairs = Number(positionals[0] ?? 60);
/** A short thread has the quickest turns, beside which the wrapper weighs most. */
const CASES = [
  { channel: "plain", long: false },
  { channel: "plain", long: true },
  { channel: "DeltaChannel", long: true },
] as const;
const SHORT = 5;
const LONG = 100;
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
async function compare({ channel, long }: (typeof CASES)[number], milliseconds: (turn: Turn) => Promise<number>) {
  const [name, untimed] = [randomUUID(), long ? LONG : WARM_UP];
  const samples: [bare: number, wrapped: number][] = [];
  for (let pair = -untimed; pair < pairs; pair++) {
    const number = long ? 0 : Math.floor(pair / SHORT);
    const sample: [number, number] = [0, 0];
    for (const side of pair % 2 ? [0, 1] : [1, 0])
      sample[side] = await milliseconds({ channel, wrapped: side === 1, thread: `${name} ${side} ${number}` });
    if (pair >= 0) samples.push(sample);
  }
  return {
    thread: `${channel}, ${long ? `after turn ${LONG}` : `turns 1 to ${SHORT}`}`,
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
    for (const each of CASES) rows.push({ runtime, ...(await compare(each, milliseconds)) });
  }
  const [{ server_version, fsync }] = await db.query(
    "select current_setting('server_version') as server_version, current_setting('fsync') as fsync",
  );
  console.log(`Node ${process.versions.node}, Postgres ${server_version}, fsync ${fsync}, ${pairs} pairs of turns\n`);
  printTable(rows);
}).finally(() => postgres.destroy());
