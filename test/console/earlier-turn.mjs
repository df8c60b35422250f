// One turn on an earlier day. It needs a process of its own, since LangGraph's checkpoint ids never go back in time.
import { END, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { rehydrating } from "coldthread/langgraph";

const { day, text, configurable } = JSON.parse(process.argv[2]);
const RealDate = Date;
const shift = Date.parse(day) - Date.now();
const now = () => RealDate.now() + shift;
globalThis.Date = new Proxy(RealDate, {
  construct: (target, given) => Reflect.construct(target, given.length > 0 ? given : [now()]),
  get: (target, key) => (key === "now" ? now : Reflect.get(target, key)),
});

const saver = PostgresSaver.fromConnString(process.env.APPLICATION_URL);
await new StateGraph(MessagesAnnotation)
  .addNode("answer", () => ({ messages: [["ai", "Noted."]] }))
  .addEdge(START, "answer")
  .addEdge("answer", END)
  .compile({ checkpointer: rehydrating(saver) })
  .invoke({ messages: [["user", text]] }, { configurable });
await saver.end();
