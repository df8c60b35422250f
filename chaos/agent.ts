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
  opening: string | undefined;
  waiting: boolean;
}

export interface Agent {
  /** A text that mentions a refund is interrupted twice for approval. */
  say(thread: string, text: string, attachment?: string): Promise<View>;
  approve(thread: string): Promise<View>;
  look(thread: string): Promise<View>;
}

/** A graph on the real runtime. `think` runs inside its first node. */
export function createAgent(checkpointer: BaseCheckpointSaver, think: () => Promise<unknown>): Agent {
  const graph = new StateGraph(State)
    .addNode("draft", async ({ messages, opening }, { context }) => {
      await think();
      return { ...(opening ? {} : { opening: messages.at(-1)?.text }), ...context };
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
  // Otherwise the runtime writes on after a failed checkpoint, and damages the thread all by itself.
  const of = (thread_id: string): { configurable: { thread_id: string }; durability: "sync" } => ({
    configurable: { thread_id },
    durability: "sync",
  });
  return {
    async say(thread, text, attachment) {
      const context = attachment ? { attachment } : {};
      return viewOf(await graph.invoke({ messages: [new HumanMessage(text)] }, { ...of(thread), context }));
    },
    approve: async (thread) => viewOf(await graph.invoke(new Command({ resume: "yes" }), of(thread))),
    look: async (thread) => viewOf((await graph.getState(of(thread))).values),
  };
}

function viewOf(state: Partial<typeof State.State> | undefined): View {
  const messages = state?.messages?.map((message) => message.text) ?? [];
  return { messages, opening: state?.opening, waiting: state !== undefined && "__interrupt__" in state };
}
