import { randomUUID } from "node:crypto";
import { AIMessage, HumanMessage, ToolMessage } from "@langchain/core/messages";
import { Annotation, END, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import type { TestDatabase } from "../test/support/postgres.js";

/** The runtime writes `written` threads, and SQL copies them under new ids until there are `threads`. */
export const WORKLOADS = {
  chat: { threads: 2000, written: 100, turns: 1, documentLength: 0 },
  support: { threads: 300, written: 10, turns: 6, documentLength: 2500 },
  rag: { threads: 60, written: 3, turns: 6, documentLength: 15_000 },
  long: { threads: 2, written: 1, turns: 150, documentLength: 0 },
};
export type Workload = (typeof WORKLOADS)[keyof typeof WORKLOADS];

/** Each turn is a question, a tool call, its result with twelve documents, and an answer. */
export async function writeWorkload(db: TestDatabase, workload: Workload, prose: string): Promise<void> {
  const { threads, written, turns, documentLength } = workload;
  let at = 0;
  const text = (length: number) => {
    at = at + length > prose.length ? length : at + length;
    return prose.slice(at - length, at);
  };
  const documents = () => Array.from({ length: 12 }, () => ({ id: randomUUID(), text: text(documentLength) }));

  const checkpointer = PostgresSaver.fromConnString(db.ownerUrl);
  await checkpointer.setup();
  const graph = new StateGraph(Annotation.Root({ ...MessagesAnnotation.spec, docs: Annotation() }))
    .addNode("plan", () => ({
      messages: [
        new AIMessage({ content: "", tool_calls: [{ id: randomUUID(), name: "search", args: { q: text(60) } }] }),
      ],
    }))
    .addNode("retrieve", ({ messages }) => ({
      ...(documentLength > 0 && { docs: documents() }),
      messages: [new ToolMessage({ content: text(2000), tool_call_id: messages.at(-1).tool_calls[0].id })],
    }))
    .addNode("answer", () => ({ messages: [new AIMessage(text(900))] }))
    .addEdge(START, "plan")
    .addEdge("plan", "retrieve")
    .addEdge("retrieve", "answer")
    .addEdge("answer", END)
    .compile({ checkpointer });
  for (let thread = 0; thread < written; thread++) {
    const config = { configurable: { thread_id: randomUUID() } };
    for (let turn = 0; turn < turns; turn++) await graph.invoke({ messages: [new HumanMessage(text(200))] }, config);
  }
  await checkpointer.end();

  for (const table of TABLE_NAMES) {
    const columns = await db.query(
      "select attname from pg_attribute where attrelid = $1::regclass and attnum > 1 and not attisdropped order by attnum",
      [table],
    );
    await db.query(`insert into ${table} select md5(thread_id || copy)::uuid::text, ${columns.map((c) => c.attname)}
      from generate_series(2, ${threads / written}) copy, ${table} order by copy`);
  }
  await db.query("vacuum analyze");
}
