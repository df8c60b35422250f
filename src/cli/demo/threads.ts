import pLimit from "p-limit";

const TENANTS = ["acme", "globex", "initech"];
const FINISHED_THREADS = 24;

/** The order number for which the tracking tool throws, to simulate a failure. */
export const FAILING_ORDER = 5030;

/** The thread that the demo archives, restores, resumes and replays. */
export const REFUND = demoThread("refund-1042", 0);

/** For the console: an old thread with a subgraph, a crash, a fork and an approval. */
export const DISPUTE = demoThread("dispute-2210", 4);

/** Fills the database with finished threads, one that failed, and two that wait. Returns the question in `REFUND`. */
export async function writeThreads(agent: SupportAgent): Promise<string | undefined> {
  const numbers = Array.from({ length: FINISHED_THREADS }, (_, number) => number);
  await pLimit(4).map(numbers, async (number) => {
    const customer = demoThread(`chat-${101 + number}`, number);
    for (let turn = 0; turn <= number % 5; turn++) {
      const order = 2000 + 37 * number + turn;
      await agent.say(customer, turn === 1 ? "How do returns work?" : `Where is order ${order}?`);
    }
    if (number % 8 !== 3) return;
    await agent.say(customer, `Please refund order ${2000 + 37 * number}.`);
    await agent.answer(customer, number === 11 ? "declined" : "approved");
  });
  await agent.say(demoThread("carrier-down", 1), `Where is order ${FAILING_ORDER}?`).catch(ignoreSimulatedFailure);
  await agent.say(demoThread("refund-1187", 2), "Please refund order 1187.");
  return (await agent.say(REFUND, "The desk came cracked. Please refund order 1042.")).question;
}

export function demoThread(threadId: string, number: number): DemoThread {
  return { threadId, labels: { tenant: TENANTS[number % TENANTS.length] ?? "", user_id: `user-${number % 10}` } };
}

export function ignoreSimulatedFailure(error: Error): void {
  if (!error.message.includes("carrier")) throw error;
}

export interface Reply {
  text: string;
  /** What a person must answer before the thread goes on. */
  question: string | undefined;
  /** The nodes that this call ran, in order. */
  ran: string[];
}

export interface DemoThread {
  threadId: string;
  labels: Record<string, string>;
}

export interface SupportAgent {
  say(thread: DemoThread, text: string): Promise<Reply>;
  answer(thread: DemoThread, answer: Decision): Promise<Reply>;
  /** The user edits their last message, which forks the thread. */
  sayInstead(thread: DemoThread, text: string): Promise<Reply>;
  close(): Promise<void>;
}

export type Decision = string | { decision: string; approved_by: string };
