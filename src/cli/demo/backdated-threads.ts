// Writes the old threads of the demo. It runs in a Node worker thread whose clock is set back, since
// LangGraph takes each checkpoint's id and time from the clock.
import { parentPort, workerData } from "node:worker_threads";
import { DAY } from "../../settings/units.js";
import { demoPool, supportAgent } from "./agent.js";
import { DISPUTE, demoThread, FAILING_ORDER, ignoreSimulatedFailure } from "./threads.js";

const THREADS_A_WEEK = 6;
const DISPUTE_WEEK = 6;

let shift = 0;
const RealDate = Date;
const now = (): number => RealDate.now() + shift;
globalThis.Date = new Proxy(RealDate, {
  construct: (target, given) => Reflect.construct(target, given.length > 0 ? given : [now()]),
  get: (target, key) => (key === "now" ? now : Reflect.get(target, key)),
});

const pool = demoPool(workerData.databaseUrl);
const agent = await supportAgent(pool, workerData);
parentPort?.on("message", async (weeksAgo: number) => parentPort?.postMessage(await writeWeek(weeksAgo)));

/** Returns the threads' ids. Ids only rise, so weeks must be asked for oldest first. */
async function writeWeek(weeksAgo: number): Promise<string[]> {
  const threadIds: string[] = [];
  for (let day = 0; day < THREADS_A_WEEK; day++) {
    shift = -(7 * weeksAgo + THREADS_A_WEEK - day - 0.5) * DAY;
    const number = 99 - THREADS_A_WEEK * weeksAgo - (THREADS_A_WEEK - day);
    const customer = demoThread(`chat-0${number}`, number);
    threadIds.push(customer.threadId);
    for (let turn = 0; turn <= number % 3; turn++) {
      await later(() =>
        agent.say(customer, turn === 1 ? "Can I send it back?" : `Where is order ${1000 + 7 * number + turn}?`),
      );
    }
  }
  if (weeksAgo === DISPUTE_WEEK) await writeDispute();
  return threadIds;
}

async function writeDispute(): Promise<void> {
  await later(() => agent.say(DISPUTE, "Hello, where is order 2210?"));
  await later(() => agent.say(DISPUTE, `And the second parcel, order ${FAILING_ORDER}?`).catch(ignoreSimulatedFailure));
  await later(() => agent.say(DISPUTE, "Never mind. How do returns work?"));
  await later(() => agent.say(DISPUTE, "It came broken. Please refund order 2201."));
  await later(() => agent.sayInstead(DISPUTE, "Sorry, wrong number. Please refund order 2210."));
  await later(() => agent.answer(DISPUTE, { decision: "approved", approved_by: "returns-desk" }));
}

function later<T>(turn: () => Promise<T>): Promise<T> {
  shift += 47_000;
  return turn();
}
