import { AIMessage, type BaseMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { Command, END, interrupt, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import { rehydrating } from "../../langgraph/saver.js";
import type { SettingsInput } from "../../settings/schema.js";
import { type Decision, type DemoThread, FAILING_ORDER, type Reply, type SupportAgent } from "./threads.js";

type State = typeof MessagesAnnotation.State;
type Update = { messages: BaseMessage[] };

const GOODS = ["walnut desk", "reading lamp", "wool rug", "kettle", "rain jacket", "bookshelf", "chef's knife"];
const CITIES = ["Leeds", "Pune", "Porto", "Osaka", "Denver"];

export function demoPool(connectionString: string): pg.Pool {
  // Only idle connections report here, as when Ctrl-C ends Postgres first. A query that fails still throws.
  return new pg.Pool({ connectionString }).on("error", () => {});
}

/** A shop's support agent on the real runtime and saver. A script stands in for the model, so it needs no key. */
export async function supportAgent(pool: pg.Pool, settings: SettingsInput): Promise<SupportAgent> {
  const checkpointer = rehydrating(new PostgresSaver(pool), { env: {}, actor: "demo", settings });
  await checkpointer.setup();
  const helpCentre = new StateGraph(MessagesAnnotation)
    .addNode("search", searchArticles)
    .addEdge(START, "search")
    .compile();
  const graph = new StateGraph(MessagesAnnotation)
    .addNode("model", model)
    .addNode("track_order", trackOrder)
    .addNode("refund", refund)
    .addNode("help_centre", helpCentre)
    .addEdge(START, "model")
    .addConditionalEdges("model", (state) => toolCall(state)?.name ?? END)
    .addEdge("track_order", "model")
    .addEdge("refund", "model")
    .addEdge("help_centre", "model")
    .compile({ checkpointer });

  async function run(thread: DemoThread, input: Parameters<typeof graph.stream>[0], from: object = {}): Promise<Reply> {
    const { threadId, labels } = thread;
    const reply: Reply = { text: "", question: undefined, ran: [] };
    const config = { configurable: { thread_id: threadId, ...labels, ...from }, streamMode: "updates" } as const;
    for await (const update of await graph.stream(input, config)) {
      const { __interrupt__: asked, ...nodes } = update as { __interrupt__?: { value: string }[]; model?: Update };
      reply.ran.push(...Object.keys(nodes));
      reply.text = nodes.model?.messages[0]?.text ?? reply.text;
      reply.question = asked?.[0]?.value;
    }
    return reply;
  }
  return {
    close: () => checkpointer.close(),
    say: (thread, text) => run(thread, { messages: [new HumanMessage(text)] }),
    answer: (thread, resume) => run(thread, new Command({ resume })),
    async sayInstead(thread, text) {
      const filter = { source: "input" };
      for await (const turn of graph.getStateHistory({ configurable: { thread_id: thread.threadId } }, { filter })) {
        return run(thread, { messages: [new HumanMessage(text)] }, turn.parentConfig?.configurable);
      }
      throw new Error("There is no message to edit");
    },
  };
}

function model({ messages }: State): Update {
  const last = messages.at(-1);
  const text = last?.text ?? "";
  if (ToolMessage.isInstance(last)) return { messages: [new AIMessage(JSON.parse(text).summary)] };
  const order = Number(/\d{4}/.exec(text)?.[0]);
  const call = !order
    ? { name: "help_centre", args: { query: text } }
    : { name: text.includes("refund") ? "refund" : "track_order", args: { order } };
  return { messages: [new AIMessage({ content: "", tool_calls: [{ id: `call_${messages.length}`, ...call }] })] };
}

function trackOrder(state: State): Update {
  const order: number = toolCall(state)?.args.order;
  if (order === FAILING_ORDER) throw new Error("The carrier's API answered 503");
  const scans = Array.from({ length: 4 + (order % 5) }, (_, leg) => ({
    depot: CITIES[(order + leg) % CITIES.length],
    scan: ((order * 2_654_435_761 * (leg + 1)) % 2 ** 32).toString(16),
    status: leg === 0 ? "collected" : "in transit",
  }));
  const summary = `Your ${GOODS[order % GOODS.length]} has reached ${scans.at(-1)?.depot}, and is due in two days.`;
  return toolResult(state, { order, scans, summary });
}

function refund(state: State): Update {
  const order: number = toolCall(state)?.args.order;
  const amount = `$${20 + (order % 300)}`;
  const answer = interrupt<string, Decision>(`Refund ${amount} for order ${order}?`);
  const decision = typeof answer === "string" ? answer : answer.decision;
  return toolResult(state, {
    summary: decision.startsWith("approved") ? `Your ${amount} is on its way back.` : "We cannot refund that order.",
  });
}

function searchArticles(state: State): Update {
  return toolResult(state, {
    articles: ["Returns and exchanges", "Delivery times", "Changing an address"],
    summary: "You can return anything within 30 days, and we pay the postage.",
  });
}

function toolCall({ messages }: State): NonNullable<AIMessage["tool_calls"]>[number] | undefined {
  const last = messages.at(-1);
  return AIMessage.isInstance(last) ? last.tool_calls?.[0] : undefined;
}

function toolResult(state: State, result: object): Update {
  const { id = "", name } = toolCall(state) ?? {};
  return { messages: [new ToolMessage({ tool_call_id: id, name, content: JSON.stringify(result) })] };
}
