import { setTimeout as sleep } from "node:timers/promises";
import { AIMessage, HumanMessage } from "@langchain/core/messages";
import { Annotation, Command, END, interrupt, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";

const State = Annotation.Root({
  ...MessagesAnnotation.spec,
  /** Written on the first turn only, so that every later checkpoint depends on an old blob. */
  opening: Annotation<string>(),
  attachment: Annotation<string>(),
});

/** A thread as the application sees it. */
export interface View {
  messages: string[];
  opening?: string | undefined;
  waiting: boolean;
}

/** application.py takes the same. */
export interface Order {
  do: "say" | "approve" | "look" | "delete";
  thread: string;
  /** A text that mentions a refund is interrupted for approval. */
  text?: string;
  attachment?: string | undefined;
  speaker?: string | null;
  /** Milliseconds that a node takes. */
  think?: number;
}

/** A deletion has no view. */
export type Agent = (order: Order) => Promise<View | null>;

/** A graph on the real runtime. */
export function createAgent(checkpointer: BaseCheckpointSaver): Agent {
  const graph = new StateGraph(State)
    .addNode("draft", async ({ messages, opening }, { context }) => {
      const { think = 0, attachment } = context as Pick<Order, "think" | "attachment">;
      await sleep(think);
      return { ...(!opening && { opening: messages.at(-1)?.text }), ...(attachment && { attachment }) };
    })
    .addNode("reply", ({ messages }) => {
      const asked = messages.at(-1)?.text ?? "";
      if (asked.includes("refund")) for (const who of ["support", "finance"]) interrupt(`Does ${who} agree?`);
      return { messages: [new AIMessage(`Done: ${asked}`)] };
    })
    .addEdge(START, "draft")
    .addEdge("draft", "reply")
    .addEdge("reply", END)
    .compile({ checkpointer });
  return async (order) => {
    const configurable = { thread_id: order.thread, user_id: order.speaker };
    if (order.do === "delete") return checkpointer.deleteThread(order.thread).then(() => null);
    if (order.do === "look") return viewOf((await graph.getState({ configurable })).values);
    // Without `sync` the runtime writes on after a failed checkpoint, and damages the thread all by itself.
    const config = { configurable, context: { ...order }, durability: "sync" } as const;
    if (order.do === "approve") return viewOf(await graph.invoke(new Command({ resume: "yes" }), config));
    return viewOf(await graph.invoke({ messages: [new HumanMessage(`${order.text}`)] }, config));
  };
}

function viewOf(state: Partial<typeof State.State> | undefined): View {
  const messages = state?.messages?.map((message) => message.text) ?? [];
  return { messages, opening: state?.opening, waiting: state !== undefined && "__interrupt__" in state };
}
