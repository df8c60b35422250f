import { expect, test } from "vitest";
import { archive, stats } from "../../src/index.js";
import { backdateSweeps } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { readOnlyUrl } from "../support/read-only.js";

const sum = (numbers: number[]) => numbers.reduce((total, number) => total + number, 0);

test.each(CORPUS_NAMES)("%s: every thread and row is counted once", async (name) => {
  const expected = expectedThreads(name);
  const schemas = [...new Set(expected.map(({ schema }) => schema))];
  const found = await stats(testContext(await loadCorpus(name), { schemas }));
  const rows = sum(expected.flatMap((thread) => Object.values(thread.rows)));
  expect(found.total).toMatchObject({ threads: expected.length, rows });
  for (const tallies of [found.byState, found.byAge]) {
    expect(sum(Object.values(tallies).map(({ bytes }) => bytes))).toBe(found.total.bytes);
  }
  expect(found.byState.finished.threads).toBe(expected.filter(({ status }) => status === "finished").length);
  expect(found.orphans.withoutCheckpoint.threads).toBe(expected.filter(({ rows }) => !rows.checkpoints).length);
  expect(found.tables).toHaveLength(3 * schemas.length);
  const sizes = found.largest.map(({ bytes }) => bytes);
  expect(sizes).toEqual(sizes.toSorted((a, b) => b - a));
  expect(sizes).toHaveLength(10);
});

test("a read-only role sees ages, the largest, old open threads and orphans before init", async () => {
  const { db, agent } = await databaseWith("big", "pruned", "bare", "old");
  await agent.say("big", "and more");
  await agent.say("asking", "a refund");
  const context = testContext({ url: await readOnlyUrl(db, "public") }, { store: undefined });
  expect((await stats(context)).orphans).toMatchObject({ blobs: 0, writes: 0 });

  await db.query(`delete from checkpoints where thread_id = 'bare' or thread_id = 'pruned' and parent_checkpoint_id is null;
    delete from checkpoint_writes where thread_id = 'old';
    update checkpoints set checkpoint_id = 'x' || checkpoint_id, checkpoint = jsonb_set(checkpoint, '{ts}', '"2020-01-01T00:00:00Z"') - 'v'
      where thread_id = 'old'`);
  const [orphans] = await db.query(`select
    (select count(*)::int from checkpoint_blobs b where not exists (select from checkpoints c
      where c.thread_id = b.thread_id and c.checkpoint->'channel_versions'->>b.channel = b.version)) as blobs,
    (select count(*)::int from checkpoint_writes where checkpoint_id not in (select checkpoint_id from checkpoints)) as writes`);
  const found = await stats(context);
  expect(Math.min(orphans.blobs, orphans.writes)).toBeGreaterThan(0);
  expect(found).toMatchObject({
    catalog: "absent",
    archived: null,
    monthlyCost: { store: 0 },
    orphans: { ...orphans, withoutCheckpoint: { threads: 1 } },
    byState: { finished: { threads: 2 }, waiting: { threads: 1 }, unknown: { threads: 2 } },
    byAge: { "under 1d": { threads: 4 }, "over 365d": { threads: 1 } },
    staleOpen: { threads: 1, oldest: [{ threadId: "old" }] },
    due: { threads: 1 },
    growth: { begunLast30Days: { threads: 4 }, recorded: [], bytesPerDay: null },
  });
  expect(found.largest[0]?.threadId).toBe("big");
});

test("savings, cost and growth come from the catalog", async () => {
  const { db } = await databaseWith("a", "b", "c");
  const context = testContext(db, { prices: { postgres: 2e9, store: 1e9 } });
  const moved = await archive(context, { ...EVERYTHING, threadIds: ["a"] });
  const copied = await archive(context, { ...EVERYTHING, threadIds: ["b"], mode: "copy" });
  expect((await stats(context)).growth.bytesPerDay).toBeNull();
  await backdateSweeps(db, 10, 1000);

  const found = await stats(context);
  const [sourceBytes, storedBytes] = [moved.sourceBytes + copied.sourceBytes, moved.storedBytes + copied.storedBytes];
  expect(found.archived).toMatchObject({ threads: 2, coldThreads: 1, storedBytes, ratio: sourceBytes / storedBytes });
  expect(found.monthlyCost).toMatchObject({
    postgres: expect.closeTo(2 * found.bytesOnDisk),
    store: expect.closeTo(storedBytes),
    coldInPostgres: expect.closeTo(2 * moved.sourceBytes),
  });
  expect(found.growth.bytesPerDay).toBeCloseTo((found.bytesOnDisk - 1000) / 10, -1);
  const reader = testContext({ url: await readOnlyUrl(db, "public") });
  expect(await stats(reader)).toMatchObject({ catalog: "denied", archived: null, total: { threads: 2 } });
});
