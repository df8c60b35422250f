import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { archiveBatch } from "../../src/archive/archive-batch.js";
import { rulesOf } from "../../src/core/decide-threads.js";
import type { Context } from "../../src/index.js";
import { rehydrating } from "../../src/langgraph/index.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { mustFire } from "../support/must-fire.js";

/** The read-through saver, on the context's database and store. */
export function wrap(saver: PostgresSaver, { settings: { databaseUrl, store } }: Context, settings = {}, env = {}) {
  const wrapped = rehydrating(saver, { env, actor: "application", settings: { databaseUrl, store, ...settings } });
  onCleanup(() => wrapped.close());
  return wrapped;
}

/** `agent` goes through the read-through saver, and `plain` does not. */
export async function applicationWith(...threadIds: string[]) {
  const { db, saver, agent: plain } = await databaseWith(...threadIds);
  const context = testContext(db);
  const wrapped = wrap(saver, context);
  return { db, saver, plain, context, wrapped, agent: supportAgent(wrapped) };
}

export async function journalActions({ db }: Context) {
  const entries = await db.query("select action from coldthread.journal where thread_digest is not null order by id");
  return entries.map(({ action }) => action);
}

/** One batch, without the rest of a sweep, whose healing would do the saver's work. Returns how many it took. */
export async function take(context: Context, threadIds: string[], mode: "archive" | "trim" = "archive") {
  const { schema } = context.settings;
  const job = { mode, schema, threadIds, bytes: 0, choice: EVERYTHING, rules: rulesOf(context.settings) };
  const outcomes = await archiveBatch(context, job);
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
