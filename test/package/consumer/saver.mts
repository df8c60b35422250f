import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { rehydrating } from "coldthread/langgraph";

const checkpointer = rehydrating(PostgresSaver.fromConnString(process.env.APPLICATION_URL ?? ""));
const graph = new StateGraph(MessagesAnnotation)
  .addNode("listen", () => ({}))
  .addEdge(START, "listen")
  .compile({ checkpointer });
const { messages } = await graph.invoke({ messages: ["back again"] }, { configurable: { thread_id: "a" } });
console.log(JSON.stringify(messages.map(({ content }) => content)));
await checkpointer.end();

export function typesAreNotAny(): void {
  // @ts-expect-error
  rehydrating("a saver");
}
