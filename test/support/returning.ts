import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { AIMessage, HumanMessage } from "@langchain/core/messages";
import {
  Annotation,
  DeltaChannel,
  END,
  interrupt,
  MessagesAnnotation,
  messagesDeltaReducer,
  START,
  StateGraph,
} from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";
import { archive, type Context, list, type RestoreRequest, restore, type SettingsInput } from "../../src/index.js";
import { collect, EVERYTHING, testContext } from "./coldthread.js";
import { openSaver } from "./conversations.js";
import { createDatabase, dumpRows, type RowDump } from "./postgres.js";

/**
 * A chat on the real runtime, whose messages are a plain channel, or with `snapshotEvery` a DeltaChannel. It stops
 * twice for an answer when a message is "ask", and the second stop rewrites the first one's pending write.
 */
export function chat(checkpointer: BaseCheckpointSaver, reply: () => string, snapshotEvery?: number) {
  const State = snapshotEvery
    ? Annotation.Root({ messages: new DeltaChannel(messagesDeltaReducer, { snapshotFrequency: snapshotEvery }) })
    : MessagesAnnotation;
  const graph = new StateGraph(State)
    .addNode("answer", ({ messages }) => {
      if (messages.at(-1)?.content === "ask") for (const question of ["Sure?", "Really?"]) interrupt(question);
      return { messages: [new AIMessage(reply())] };
    })
    .addEdge(START, "answer")
    .addEdge("answer", END)
    .compile({ checkpointer });
  const config = (thread_id: string) => ({ configurable: { thread_id } });
  return {
    graph,
    config,
    say: (threadId: string, text: string) => graph.invoke({ messages: [new HumanMessage(text)] }, config(threadId)),
  };
}

/** What the store holds of threads, whatever the catalog says. */
export async function bytesInStore(context: Context) {
  const objects = await collect((await context.store()).list("threads/"));
  return objects.reduce((sum, { bytes }) => sum + bytes, 0);
}

/** Has the store say that every archive is in a class with a fee for reading, so that none is superseded. */
export async function keepGenerations(context: Context, keys = /\.tar\.zst/) {
  const store = await context.store();
  const { inspect } = store;
  store.inspect = async (object) => {
    const facts = await inspect.call(store, object);
    return facts && { ...facts, cold: keys.test(object.key) };
  };
  return () => Object.assign(store, { inspect });
}

/** The generations that the catalog has of a thread, oldest first. */
export async function generationsOf(context: Context, threadId: string) {
  const archives = await collect(list(context, { threadIds: [threadId] }));
  return archives.sort((a, b) => a.generation - b.generation);
}

/**
 * A user with a thread "a", who leaves it to be archived whole or trimmed. `visit` is a turn and a sweep. `whole` is
 * every row that the thread has ever had, as `dumpRows` prints them.
 */
export async function returningUser(how: "archive" | "trim", overrides: SettingsInput = {}, env = process.env) {
  const db = await createDatabase();
  const context = testContext(db, overrides, env);
  const agent = chat(await openSaver(db), () => "Hello again");
  const whole: RowDump = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };
  let visits = 0;
  const say = async (text = `Visit ${++visits}`) => {
    if (how === "archive" && whole.checkpoints.length > 0) await restore(context, { threadIds: ["a"] });
    await agent.say("a", text);
    for (const [table, rows] of Object.entries(await dumpRows(db)))
      whole[table] = [...new Set([...whole[table], ...rows])].sort();
  };
  const sweep = async (on = context) => {
    const report = await archive(on, { ...EVERYTHING, mode: how });
    assert.deepEqual([report.error, report.failures], [null, []]);
  };
  return {
    ...{ db, context, agent, whole, say, sweep },
    visit: (on = context) => say().then(() => sweep(on)),
    generations: async (on = context) => (await generationsOf(on, "a")).map(({ generation }) => generation),
    /** The rows that a restore gives, in a schema of their own. */
    async restored(on = context, request: RestoreRequest = {}) {
      const toSchema = `restored_${randomBytes(4).toString("hex")}`;
      const toUrl = on === context ? undefined : db.ownerUrl;
      assert.deepEqual((await restore(on, { threadIds: ["a"], toSchema, toUrl, ...request })).failures, []);
      return dumpRows(db, toSchema);
    },
  };
}
