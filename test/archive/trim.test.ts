import { HumanMessage } from "@langchain/core/messages";
import { expect, test } from "vitest";
import { archive, restore, show } from "../../src/index.js";
import { afterNextRead } from "../langgraph/support.js";
import { collect, EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { beforeReadBack } from "../support/interference.js";
import { dumpRows } from "../support/postgres.js";
import { keepGenerations } from "../support/returning.js";

const NOTHING_TO_TRIM = "it has no history that its newest state can do without";
const TRIM = { ...EVERYTHING, mode: "trim" } as const;

test("the runtime carries on from a trimmed thread, and restore puts every generation back under it", async () => {
  const { db, agent } = await databaseWith("a");
  await agent.say("a", "a refund, please");
  const context = testContext(db);
  await keepGenerations(context);
  const everCommitted = new Set<string>();
  const remember = async () => {
    for (const row of (await dumpRows(db)).checkpoints) everCommitted.add(row);
  };

  await remember();
  expect(await archive(context, TRIM)).toMatchObject({ archived: 1 });
  expect(await db.query("table checkpoints")).toHaveLength(1);
  expect(await archive(context, TRIM)).toMatchObject({ healed: 0, skips: [{ reason: NOTHING_TO_TRIM }] });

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
  afterNextRead(saver, () => archive(context, TRIM));
  await agent.graph.updateState(config, { messages: [new HumanMessage("edited")] }, "approve");

  expect(await idleSweep(context)).toMatchObject({ healed: 1 });
  const history = await collect(agent.graph.getStateHistory(agent.config("a")));
  expect(history.map((state) => state.config)).toContainEqual(
    expect.objectContaining({ configurable: config.configurable }),
  );
});

test.each(CORPUS_NAMES)("%s: each head keeps what it refers to, all comes back", async (name) => {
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
  expect(report.skips.filter(({ reason }) => reason !== NOTHING_TO_TRIM)).toEqual([]);

  expect(await idleSweep(context)).toMatchObject({ healed: 0, unhealed: 0 });
  expect(await restore(context, { all: true })).toMatchObject({
    restored: report.archived,
    damaged: 0,
    failures: [],
  });
  expect(await dumpRows(db)).toEqual(before);
});

test.each([
  ["js", "as written", 3],
  ["js", "stripped", 3],
  ["python", "as written", 4],
  ["python", "stripped", 4],
] as const)(
  "%s, with its metadata %s: a DeltaChannel keeps its seed and every write since",
  async (name, marks, kept) => {
    const db = await loadCorpus(name);
    if (marks === "stripped") {
      await db.query(
        "update checkpoints set metadata = metadata - 'counters_since_delta_snapshot' - 'delta_writes_versioned'",
      );
    }
    const threads = expectedThreads(name).filter(({ traits }) => traits?.includes("delta"));
    const threadIds = threads.map((thread) => thread.thread_id);
    // The savers' walk: from the head up the parent links, to the first checkpoint with a stored value.
    const walked = () =>
      db.query(
        `with recursive chain as (
          (select distinct on (thread_id) thread_id, checkpoint_id as id, parent_checkpoint_id as parent, null::bytea as seed
            from checkpoints where thread_id = any($1) order by thread_id, checkpoint_id desc)
          union all select c.thread_id, c.checkpoint_id, c.parent_checkpoint_id, b.blob from chain
            join checkpoints c on (c.thread_id, c.checkpoint_id) = (chain.thread_id, chain.parent)
            left join checkpoint_blobs b on b.thread_id = c.thread_id and b.channel = 'messages'
              and b.version = c.checkpoint->'channel_versions'->>'messages'
            where chain.seed is null)
        select thread_id, id, seed, array(select w::text from checkpoint_writes w
          where (w.thread_id, w.checkpoint_id, w.channel) = (chain.thread_id, id, 'messages') order by 1) as writes
        from chain order by 1, 2`,
        [threadIds],
      );
    const before = await walked();
    expect(before.filter(({ seed }) => seed)).toHaveLength(1);
    expect(await archive(testContext(db), { ...TRIM, threadIds })).toMatchObject({
      archived: 1,
      skips: [{ reason: NOTHING_TO_TRIM }],
    });
    expect(await walked()).toEqual(before);
    const snapshotted = threads.find(({ scenario }) => scenario === "delta_with_snapshots");
    expect(await db.query("select from checkpoints where thread_id = $1", [snapshotted.thread_id])).toHaveLength(kept);
  },
);
