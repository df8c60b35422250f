import pLimit from "p-limit";
// Types only, so that a missing LangGraph is met where it can be explained.
import type { Chat, SupportAgent } from "./agent.js";

const TENANTS = ["acme", "globex", "initech"];
const CHATS = 24;

/** The order number that the scripted carrier fails on. */
export const LOST_ORDER = 5030;

/** The thread that the tour follows. */
export const REFUND = chat("refund-1042", 0);

/** Of the past that the console is shown on: one thread with a subgraph, a crash, a fork and an approval. */
export const DISPUTE = chat("dispute-2210", 4);

/** Fills the database with finished chats, one that failed, and two that wait. Returns the question in `REFUND`. */
export async function writeConversations(agent: SupportAgent): Promise<string | undefined> {
  const numbers = Array.from({ length: CHATS }, (_, number) => number);
  await pLimit(4).map(numbers, async (number) => {
    const customer = chat(`chat-${101 + number}`, number);
    for (let turn = 0; turn <= number % 5; turn++) {
      const order = 2000 + 37 * number + turn;
      await agent.say(customer, turn === 1 ? "How do returns work?" : `Where is order ${order}?`);
    }
    if (number % 8 !== 3) return;
    await agent.say(customer, `Please refund order ${2000 + 37 * number}.`);
    await agent.answer(customer, number === 11 ? "declined" : "approved");
  });
  await agent.say(chat("carrier-down", 1), `Where is order ${LOST_ORDER}?`).catch(unlessCarrier);
  await agent.say(chat("refund-1187", 2), "Please refund order 1187.");
  return (await agent.say(REFUND, "The desk came cracked. Please refund order 1042.")).question;
}

export function chat(threadId: string, number: number): Chat {
  return { threadId, labels: { tenant: TENANTS[number % TENANTS.length] ?? "", user_id: `user-${number % 10}` } };
}

export function unlessCarrier(error: Error): void {
  if (!error.message.includes("carrier")) throw error;
}
