import { AIMessage, HumanMessage } from "@langchain/core/messages";
import { Annotation, Command, END, interrupt, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import pg from "pg";
import { onCleanup } from "./cleanup.js";
import { createDatabase, type TestDatabase } from "./postgres.js";

/** The real saver, connected as the application, with its tables set up. */
export async function openSaver(db: Pick<TestDatabase, "ownerUrl">, schema = "public") {
  const pool = new pg.Pool({ connectionString: db.ownerUrl, max: 4 }).on("error", () => {});
  onCleanup(() => pool.end());
  const saver = new PostgresSaver(pool, undefined, { schema });
  await saver.setup();
  return saver;
}

const State = Annotation.Root({ ...MessagesAnnotation.spec, notes: Annotation() });

/**
 * A support agent on the real runtime. It asks for approval when a message mentions a refund. `notes` is written on
 * the first turn only, so later checkpoints depend on an old blob. `hooks.draft` runs inside its first node.
 */
export function supportAgent(checkpointer: BaseCheckpointSaver) {
  const ran: string[] = [];
  const hooks: { draft?: () => Promise<unknown> } = {};
  const graph = new StateGraph(State)
    .addNode("draft", async (state) => {
      ran.push("draft");
      await hooks.draft?.();
      return state.notes ? {} : { notes: { first: state.messages[0]?.content } };
    })
    .addNode("approve", (state) => {
      const asked = String(state.messages.at(-1)?.content);
      const answer = asked.includes("refund") ? interrupt("Approve the refund?") : "none needed";
      ran.push("approve");
      return { messages: [new AIMessage(`Done: ${asked} (approval: ${answer})`)] };
    })
    .addEdge(START, "draft")
    .addEdge("draft", "approve")
    .addEdge("approve", END)
    .compile({ checkpointer });
  const config = (thread_id: string) => ({ configurable: { thread_id } });
  return {
    graph,
    ran,
    hooks,
    config,
    say: (threadId: string, text: string) => graph.invoke({ messages: [new HumanMessage(text)] }, config(threadId)),
    answer: (threadId: string, resume: string) => graph.invoke(new Command({ resume }), config(threadId)),
    state: async (threadId: string) => (await graph.getState(config(threadId))).values,
    transcript: async (threadId: string): Promise<string[]> =>
      ((await graph.getState(config(threadId))).values.messages ?? []).map((message) => message.content),
  };
}

/** A database in which the agent has finished one turn in each of these threads. */
export async function databaseWith(...threadIds: string[]) {
  const db = await createDatabase();
  const saver = await openSaver(db);
  const agent = supportAgent(saver);
  for (const threadId of threadIds) await agent.say(threadId, `hello from ${threadId}`);
  return { db, saver, agent };
}
