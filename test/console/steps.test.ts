import { beforeAll, expect, test } from "vitest";
import { buildReplay } from "../../src/replay/build.js";
import { StateCache, stepsForPlayer } from "../../web/replay/steps.js";
import { connect, readRows } from "../replay/reading.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";

const threads = [];

beforeAll(async () => {
  for (const name of ["js", "python"] as const) {
    const db = connect((await loadCorpus(name)).url);
    for (const { thread_id: threadId, schema, scenario, aes_key_utf8: aesKey } of expectedThreads(name)) {
      const rows = await readRows(db, schema, threadId);
      const at = (at?: string) => JSON.parse(JSON.stringify(buildReplay(rows, { threadId, schema, aesKey, at })));
      threads.push({ label: `${name} ${scenario}`, replay: at(), at });
    }
    await db.close();
  }
});

test("the state that the console works out for each step is the stored one", () => {
  let compared = 0;
  for (const { label, replay, at } of threads) {
    const states = new StateCache(replay.steps);
    const stride = Math.ceil(replay.steps.length / 12);
    for (const step of replay.steps.filter((_, index) => index % stride === 0).reverse()) {
      expect(states.at(step.number), `${label}, step ${step.number}`).toEqual(at(step.checkpointId).state);
      compared++;
    }
  }
  expect(compared).toBeGreaterThan(300);
});

test("states kept along a long thread are not changed by later steps, whatever the keys are called", () => {
  const changes = (index) => [
    index === 0
      ? { op: "set", path: ["__proto__"], after: [] }
      : { op: "splice", path: ["__proto__"], index: index - 1, removed: [], added: [index] },
  ];
  const steps = Array.from({ length: 300 }, (_, index) => ({
    number: index + 1,
    previous: index || null,
    changes: changes(index),
  }));
  const states = new StateCache(steps);
  for (const number of [300, 64, 65, 129, 1, 299]) {
    expect(Object.entries(states.at(number))).toEqual([
      ["__proto__", Array.from({ length: number - 1 }, (_, at) => at + 1)],
    ]);
  }
});

test("the chat holds every message that a thread ends with", () => {
  let found = 0;
  for (const { label, replay } of threads) {
    const said = stepsForPlayer(replay).flatMap((step) => step.chatEntries.map(({ text }) => text));
    for (const { content } of replay.messages.filter(({ content }) => typeof content === "string" && content)) {
      expect(said, label).toContain(content);
      found++;
    }
  }
  expect(found).toBeGreaterThan(100);
});
