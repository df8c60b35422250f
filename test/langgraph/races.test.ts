import { setTimeout as sleep } from "node:timers/promises";
import { Annotation, Command, interrupt, START, StateGraph } from "@langchain/langgraph";
import type { BaseCheckpointSaver } from "@langchain/langgraph-checkpoint";
import fc from "fast-check";
import { beforeAll, describe, expect, test } from "vitest";
import { init, restore, setGuard } from "../../src/index.js";
import { openSaver } from "../support/conversations.js";
import { applicationWith, take, wrap } from "./support.js";

const DURABILITIES = ["async", "sync", "exit"] as const;
const ROUNDS = Number(process.env.RACE_ROUNDS ?? 9);
const SEED = Number(process.env.RACE_SEED ?? 1);

/** An approval inside a subgraph. `customer` is written once, so every later turn depends on an old blob. */
function approvals(checkpointer: BaseCheckpointSaver) {
  const State = Annotation.Root({ log: Annotation<string[]>(), customer: Annotation<string>(), ask: Annotation() });
  const review = new StateGraph(State)
    .addNode("approve", ({ log }) => ({ log: [...log, interrupt("Approve?")] }))
    .addEdge(START, "approve")
    .compile();
  const graph = new StateGraph(State)
    .addNode("draft", ({ log = [], ask, customer }) => ({ log: [...log, `${ask} for ${customer}`] }))
    .addNode("review", review)
    .addEdge(START, "draft")
    .addEdge("draft", "review")
    .compile({ checkpointer });
  return async function converse(thread_id: string, durability: (typeof DURABILITIES)[number]) {
    const config = { configurable: { thread_id }, durability };
    await graph.invoke({ ask: "refund", customer: "Asha" }, config);
    await graph.invoke(new Command({ resume: "yes" }), config);
    await graph.invoke({ ask: "credit" }, config);
    await graph.invoke(new Command({ resume: "no" }), config);
    const { values, next } = await graph.getState(config);
    expect({ thread_id, durability, next, log: values.log }).toEqual({
      ...{ thread_id, durability, next: [] },
      log: ["refund for Asha", "yes", "credit for Asha", "no"],
    });
  };
}

describe.each(["off", "on"] as const)("with the guard %s", (guard) => {
  let app: Awaited<ReturnType<typeof applicationWith>>;
  beforeAll(async () => {
    app = await applicationWith();
    await init(app.context);
    await app.db.query("grant trigger on all tables in schema public to archiver");
    await setGuard(app.context, guard);
  });

  test("no conversation notices archives and trims that land around its calls", async () => {
    const saver = await openSaver(app.db);
    const converse = approvals(wrap(saver, app.context));
    const actions = fc.constantFrom("archive", "archive", "trim", ...Array(15).fill(undefined));
    const scripts = fc.sample(fc.array(actions, { minLength: 200, maxLength: 200 }), { seed: SEED, numRuns: ROUNDS });
    const written = new Set<string>();
    let taken = 0;
    const interfere = async (threadId: string) => {
      const mode = scripts[Number(threadId)]?.pop();
      if (mode && (await take(app.context, [threadId], mode))) taken++;
    };
    for (const method of ["getTuple", "put", "putWrites"] as const) {
      const call = saver[method];
      saver[method] = async function (config, ...rest) {
        await interfere(config.configurable.thread_id);
        // On the saver itself a write is checked after its commit, as a subclass's is, and not along with it.
        const result = await call.call(Number(config.configurable.thread_id) % 2 ? saver : this, config, ...rest);
        if (method === "put") written.add(result.configurable.checkpoint_id);
        await interfere(config.configurable.thread_id);
        return result;
      };
    }
    const threadIds = scripts.map((_, round) => String(round));
    await Promise.all(threadIds.map((threadId, round) => converse(threadId, DURABILITIES[round % 3])));

    expect(taken).toBeGreaterThan(ROUNDS);
    expect(await restore(app.context, { all: true })).toMatchObject({ failed: 0, damaged: 0 });
    await restore(app.context, { threadIds });
    const live = await app.db.query("select checkpoint_id from checkpoints");
    expect(new Set(live.map((row) => row.checkpoint_id))).toEqual(written);
  }, 600_000);

  test("nor a sweep that runs freely beside it", async () => {
    const converse = approvals(app.wrapped);
    const threadIds = ["x", "y", "z"];
    let taken = 0;
    let talking = true;
    const sweeping = (async () => {
      for (; talking; await sleep(20)) {
        const count = await take(app.context, [...threadIds]);
        taken += count;
      }
    })();
    try {
      for (let round = 0; taken < ROUNDS; round++) {
        threadIds.splice(0, 3, ...DURABILITIES.map((durability) => `${durability}-${round}`));
        await Promise.all(DURABILITIES.map((durability, i) => converse(threadIds[i], durability)));
      }
    } finally {
      talking = false;
      await sweeping;
    }
  }, 600_000);
});
