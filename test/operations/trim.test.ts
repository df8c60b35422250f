import { HumanMessage } from "@langchain/core/messages";
import { expect, test } from "vitest";
import { archive } from "../../src/operations/archive.js";
import { show } from "../../src/operations/list.js";
import { restore } from "../../src/operations/restore.js";
import { heal } from "../../src/operations/upkeep/heal.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { beforeReadBack } from "../support/interference.js";
import { dumpRows } from "../support/postgres.js";

const TRIM = { ...EVERYTHING, mode: "trim" } as const;

test("the runtime carries on from a trimmed thread, and restore puts every generation back under it", async () => {
  const { db, agent } = await databaseWith("a");
  await agent.say("a", "a refund, please");
  const context = testContext(db);
  const everCommitted = new Set<string>();
  const remember = async () => {
    for (const row of (await dumpRows(db)).checkpoints) everCommitted.add(row);
  };

  await remember();
  expect(await archive(context, TRIM)).toMatchObject({ archived: 1 });
  expect(await db.query("table checkpoints")).toHaveLength(1);
  expect(await archive(context, TRIM)).toMatchObject({ healed: 0, skips: [{ reason: "it has no history to trim" }] });

  await agent.answer("a", "yes");
  await remember();
  expect(await archive(context, TRIM)).toMatchObject({ healed: 0, archived: 1 });
  await agent.say("a", "thanks");
  await remember();
  expect(await agent.state("a")).toMatchObject({ notes: { first: "hello from a" }, messages: { length: 6 } });

  await archive(context, EVERYTHING);
  expect(await show(context, "a")).toMatchObject({ generation: 3, parent: 2, needsParent: true });
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ restored: 1, damaged: 0 });
  expect(new Set((await dumpRows(db)).checkpoints)).toEqual(everCommitted);
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ skipped: 1, failed: 0 });
});

test("a thread that changes before the trim commits stays whole", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  let changed: unknown;
  await beforeReadBack(context, async () => {
    await db.query(`update checkpoint_writes set blob = '"new"' where idx = 0`);
    changed = await dumpRows(db);
  });
  expect(await archive(context, TRIM)).toMatchObject({ archived: 0, skipped: 1 });
  expect(await dumpRows(db)).toEqual(changed);
});

test("a fork from history that was trimmed under it is healed", async () => {
  const { db, agent, saver } = await databaseWith("a");
  const { config } = await agent.graph.getState(agent.config("a"));
  await agent.say("a", "second");
  const context = testContext(db);
  const getTuple = saver.getTuple.bind(saver);
  saver.getTuple = async (asked) => {
    saver.getTuple = getTuple;
    const tuple = await getTuple(asked);
    await archive(context, TRIM);
    return tuple;
  };
  await agent.graph.updateState(config, { messages: [new HumanMessage("edited")] }, "approve");

  expect(await heal(context)).toMatchObject({ healed: 1 });
  const history = await collect(agent.graph.getStateHistory(agent.config("a")));
  expect(history.map((state) => state.config)).toContainEqual(
    expect.objectContaining({ configurable: config.configurable }),
  );
});

test.each(CORPUS_NAMES)(
  "%s: each head keeps what it refers to, DeltaChannels are refused, all comes back",
  async (name) => {
    const db = await loadCorpus(name);
    const context = testContext(db);
    const before = await dumpRows(db);
    const threads = expectedThreads(name).filter(({ schema }) => schema === "public");
    const shallow = name === "python-shallow";
    // What the savers' own SELECT gathers for the newest checkpoint of each namespace.
    const loaded = () =>
      db.query(`select h.thread_id, h.checkpoint_ns, h.checkpoint_id,
        array(select b::text from checkpoint_blobs b where (b.thread_id, b.checkpoint_ns) = (h.thread_id, h.checkpoint_ns)
          and b.version = h.checkpoint->'channel_versions'->>b.channel order by 1) blobs,
        array(select w::text from checkpoint_writes w where (w.thread_id, w.checkpoint_ns) = (h.thread_id, h.checkpoint_ns)
          and (w.checkpoint_id = h.checkpoint_id or ((h.checkpoint->'v')::int < 4
            and w.checkpoint_id = h.parent_checkpoint_id and w.channel = '__pregel_tasks')) order by 1) writes
      from (select distinct on (1, 2) * from checkpoints order by 1, 2, 3 desc) h`);
    const heads = shallow ? [] : await loaded();

    const report = await archive(context, TRIM);
    expect(report.failures).toEqual([]);
    if (shallow) return void expect(await dumpRows(db)).toEqual(before);
    expect(await loaded()).toEqual(heads);
    expect(report.archived).toBeGreaterThan(0.8 * threads.length);
    const deltas = threads.filter(({ traits }) => traits?.includes("delta")).map((thread) => thread.thread_id);
    expect(
      report.skips
        .filter(({ reason }) => reason.startsWith("it uses a Delta"))
        .map(({ threadId }) => threadId)
        .sort(),
    ).toEqual(deltas.sort());

    expect(await heal(context)).toMatchObject({ healed: 0, unhealed: 0 });
    expect(await restore(context, { all: true })).toMatchObject({
      restored: report.archived,
      damaged: 0,
      failures: [],
    });
    expect(await dumpRows(db)).toEqual(before);
  },
);

test.each(["js", "python"] as const)(
  "%s: a DeltaChannel with its marks stripped is still not trimmed",
  async (name) => {
    const db = await loadCorpus(name);
    await db.query(
      "update checkpoints set metadata = metadata - 'counters_since_delta_snapshot' - 'delta_writes_versioned'",
    );
    const threadIds = expectedThreads(name)
      .filter(({ traits }) => traits?.includes("delta"))
      .map((thread) => thread.thread_id);
    const report = await archive(testContext(db), { ...TRIM, threadIds });
    expect(report.skips.map(({ reason }) => reason)).toEqual(
      threadIds.map(() => expect.stringMatching(/may use a Delta/)),
    );
  },
);
