// An application that applications.ts drives, with one JSON line for each order. It supplies wrapper.mjs.
import { createInterface } from "node:readline";
import { Annotation, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { wrap } from "./wrapper.mjs";

const saver = PostgresSaver.fromConnString(process.env.DATABASE_URL);
await saver.setup();
const checkpointer = wrap(saver);
const graph = new StateGraph(Annotation.Root({ said: Annotation({ reducer: (all, more) => [...all, ...more] }) }))
  .addNode("reply", () => ({ said: ["ok"] }))
  .addEdge(START, "reply")
  .compile({ checkpointer });

async function carryOut({ action, thread, text }) {
  const config = { configurable: { thread_id: thread } };
  if (action === "say") return (await graph.invoke({ said: [text] }, config)).said;
  if (action === "turns") {
    let turns = 0;
    for await (const { metadata } of graph.getStateHistory(config)) turns += Number(metadata.source === "input");
    return turns;
  }
  if (action === "delete") await checkpointer.deleteThread(thread);
  return (await graph.getState(config)).values.said ?? [];
}

console.log("{}");
createInterface(process.stdin).on("line", async (line) => {
  const { id, ...order } = JSON.parse(line);
  const answer = await carryOut(order).then(
    (value) => ({ value }),
    (error) => ({ error: String(error) }),
  );
  console.log(JSON.stringify({ id, ...answer }));
});
