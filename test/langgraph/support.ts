import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import type { Context } from "../../src/index.js";
import { listJournal } from "../../src/index.js";
import { rehydrating } from "../../src/langgraph/index.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, testContext } from "../support/coldthread.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { runOneBatch } from "../support/internals.js";
import { mustFire } from "../support/must-fire.js";

/** The wrapper, on the context's database and store. */
export function wrap(saver: PostgresSaver, { settings: { databaseUrl, store } }: Context, settings = {}, env = {}) {
  const wrapped = rehydrating(saver, { env, actor: "application", settings: { databaseUrl, store, ...settings } });
  onCleanup(() => wrapped.close());
  return wrapped;
}

/** `agent` goes through the wrapper, and `plain` does not. */
export async function applicationWith(...threadIds: string[]) {
  const { db, saver, agent: plain } = await databaseWith(...threadIds);
  const context = testContext(db);
  const wrapped = wrap(saver, context);
  return { db, saver, plain, context, wrapped, agent: supportAgent(wrapped) };
}

/** The actions of the journal's entries on threads. */
export async function journalActions(context: Context) {
  return (await collect(listJournal(context))).filter(({ thread }) => thread !== null).map(({ action }) => action);
}

/** One batch, without the rest of a sweep, whose healing would do the saver's work. Returns how many it took. */
export async function take(context: Context, threadIds: string[], mode: "archive" | "trim" = "archive") {
  const outcomes = await runOneBatch(context, threadIds, { mode });
  const failure = outcomes.find(({ result }) => result === "failed");
  if (failure) throw new Error(JSON.stringify(failure));
  return outcomes.filter(({ result }) => result === "archived").length;
}

/** Runs `act` once, between the saver's next read and its return. */
export function afterNextRead(saver: PostgresSaver, act: () => Promise<unknown>) {
  const hook = mustFire("a read by the saver");
  const getTuple = saver.getTuple.bind(saver);
  saver.getTuple = async (config) => {
    saver.getTuple = getTuple;
    const tuple = await getTuple(config);
    hook.fire();
    await act();
    return tuple;
  };
}

export const NO_ROWS = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };
