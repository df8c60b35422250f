import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { rehydrating } from "coldthread/langgraph";

const saver = PostgresSaver.fromConnString(process.env.APPLICATION_URL);
const { checkpoint } = await rehydrating(saver).getTuple({ configurable: { thread_id: "a" } });
// Only the application's own pool is closed.
await saver.end();

const keepingAlive = [];
setTimeout(() => keepingAlive.push(...process.getActiveResourcesInfo()), 5000).unref();
process.on("exit", () => console.log(JSON.stringify({ said: checkpoint.channel_values.notes.first, keepingAlive })));
