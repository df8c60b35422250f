// The same graphs on the real JS and Python runtimes, so that one script of orders tests replay on the rows of both.

import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, type BaseMessage, HumanMessage, RemoveMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import {
  Annotation,
  Command,
  DeltaChannel,
  interrupt,
  messagesDeltaReducer,
  messagesStateReducer,
  Overwrite,
  REMOVE_ALL_MESSAGES,
  START,
  StateGraph,
} from "@langchain/langgraph";
import { createDeepAgent } from "deepagents";
import { z } from "zod";
import { startPython } from "../python/support.js";
import { openSaver } from "../support/conversations.js";
import type { TestDatabase } from "../support/postgres.js";

/** A Deep Agent, or `desk` with one of these channels for its messages. The keyed ones call it `chat`. */
export type GraphKind = keyof typeof CHANNELS | "deep agent";

export interface Order {
  do: "say" | "answer" | "retry" | "edit";
  text?: string;
  /** The nodes of `desk` that answer, joined by `+`. */
  verb?: string;
  answer?: unknown;
  /** The checkpoint to go back to. */
  from?: string;
  /** Whether the node `pay` throws. */
  fails?: boolean;
  durability?: "sync" | "async" | "exit";
}

/** What the runtime reports at a checkpoint. */
export interface Report {
  checkpointId: string;
  next: string[];
  messages: { type: string; content: unknown }[];
  files: Record<string, unknown>;
}

export interface Chat {
  send(...orders: Order[]): Promise<void>;
  state(): Promise<Report>;
  /** Newest first. */
  history(): Promise<Report[]>;
}

export type Application = (kind: GraphKind, thread: string) => Chat;

export async function startApplication(runtime: "JS" | "Python", db: TestDatabase): Promise<Application> {
  const carryOut =
    runtime === "JS"
      ? await startJs(db)
      : startPython(new URL("applications.py", import.meta.url), { databaseUrl: db.ownerUrl });
  return (kind, thread) => ({
    async send(...orders) {
      for (const order of orders) await carryOut({ kind, thread, order });
    },
    state: () => carryOut({ kind, thread, order: { do: "state" } }),
    history: () => carryOut({ kind, thread, order: { do: "history" } }),
  });
}

const CHANNELS = {
  plain: () => Annotation({ reducer: messagesStateReducer, default: () => [] }),
  appending: () => Annotation({ reducer: (state, write) => state.concat(write), default: () => [] }),
  keyed: () => Annotation({ reducer: messagesStateReducer, default: () => [] }),
  delta: () => new DeltaChannel(messagesDeltaReducer, { snapshotFrequency: 5 }),
  "keyed delta": () => new DeltaChannel(messagesDeltaReducer, { snapshotFrequency: 5 }),
  "own reducer": () =>
    new DeltaChannel((state, writes) => [...writes.flat().reverse(), ...state], { snapshotFrequency: 5 }),
};

const keyOf = (kind: GraphKind): string => (kind.startsWith("keyed") ? "chat" : "messages");
/** Numbers what the graphs say, so that no two of their messages are alike. */
let count = 0;
let outOfOrder = false;

function desk(kind: keyof typeof CHANNELS) {
  const key = keyOf(kind);
  const State = Annotation.Root({ [key]: CHANNELS[kind](), verb: Annotation() });
  const says = (text: string) => ({ [key]: [new AIMessage(`${text} #${++count}.`)] });
  const pay = () => (outOfOrder ? Promise.reject(new Error("bank offline")) : says("Paid"));
  const ask = () => says(`Decided ${interrupt("Approve?")}`);
  const afterAWord = (last) =>
    new StateGraph(State)
      .addSequence({ check: () => says("Checked"), last })
      .addEdge(START, "check")
      .compile();
  return new StateGraph(State)
    .addNode({
      route: () => ({}),
      reply: () => says("Reply"),
      other: () => says("Other"),
      same: () => ({ [key]: [new AIMessage("Noted.")] }),
      ask,
      pay,
      subask: afterAWord(ask),
      subpay: afterAWord(pay),
      nested: afterAWord(afterAWord(pay)),
      drop: (state) => ({ [key]: [new RemoveMessage({ id: state[key][0].id })] }),
      clear: () => ({ [key]: [new RemoveMessage({ id: REMOVE_ALL_MESSAGES }), ...says("Cleared")[key]] }),
      overwrite: () => ({ [key]: new Overwrite(says("Overwritten")[key]) }),
      reword: (state) => ({
        [key]: [new HumanMessage({ content: `Reworded #${++count}.`, id: state[key].at(-1).id })],
      }),
    })
    .addEdge(START, "route")
    .addConditionalEdges("route", ({ verb }) => verb.split("+"));
}

/** Makes the tool calls that the user's message lists as JSON, and then reports. */
class ScriptedModel extends BaseChatModel {
  override bindTools = () => this;

  _llmType() {
    return "scripted";
  }

  async _generate(messages: BaseMessage[]) {
    const last = messages.at(-1);
    const wanted = last?.type === "human" && last.text.startsWith("[") ? JSON.parse(last.text) : [];
    const tool_calls = wanted.map(([name, args]) => ({ name, args, id: `call ${++count}` }));
    const message = new AIMessage({ content: `${wanted.length > 0 ? "Calling" : "Done"} #${++count}.`, tool_calls });
    return { generations: [{ text: message.text, message }] };
  }
}

function deepAgent(checkpointer) {
  const refund = tool(() => `Refunded #${++count}.`, { name: "refund", schema: z.object({ amount: z.number() }) });
  const model = new ScriptedModel({});
  return createDeepAgent({ model, tools: [refund], interruptOn: { refund: true }, checkpointer }).graph;
}

async function startJs(db: TestDatabase) {
  const checkpointer = await openSaver(db);
  const graphs = new Map();
  return async ({ kind, thread, order }) => {
    if (!graphs.has(kind))
      graphs.set(kind, kind === "deep agent" ? deepAgent(checkpointer) : desk(kind).compile({ checkpointer }));
    const graph = graphs.get(kind);
    const configurable = { thread_id: thread, ...(order.from && { checkpoint_id: order.from }) };
    const report = ({ config, next, values }): Report => ({
      checkpointId: config.configurable.checkpoint_id,
      next,
      messages: (values[keyOf(kind)] ?? []).map(({ type, content }) => ({ type, content })),
      files: values.files ?? {},
    });
    if (order.do === "state") return report(await graph.getState({ configurable }));
    if (order.do === "history") {
      const history: Report[] = [];
      for await (const snapshot of graph.getStateHistory({ configurable })) history.push(report(snapshot));
      return history;
    }
    const said = { [keyOf(kind)]: [new HumanMessage(order.text ?? "")] };
    if (order.do === "edit")
      return graph.updateState({ configurable }, said, kind === "deep agent" ? "model_request" : "reply");
    const verb = order.verb && { verb: order.verb };
    const given = { say: { ...said, ...verb }, answer: new Command({ resume: order.answer }), retry: null }[order.do];
    outOfOrder = order.fails ?? false;
    await graph.invoke(given, { configurable, durability: order.durability ?? "sync" }).catch((error) => {
      if (!/bank offline/.test([error, ...(error.errors ?? [])].join())) throw error;
    });
  };
}
