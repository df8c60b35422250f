import { expect, test } from "vitest";
import { readLayout, rowsOf, TABLE_NAMES } from "../../src/checkpoints/layout.js";
import { estimateLiveBytes } from "../../src/checkpoints/measure.js";
import { testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { expectedThreads, loadCorpus } from "../support/corpus.js";
import { pad } from "../support/padding.js";
import { emptyTables, readersOf, rowWriter } from "./surveying.js";

test("bytes are within a tenth of what binary COPY sends", async () => {
  const { db, layout, measure } = readersOf(await loadCorpus("python"));
  const ids = expectedThreads("python").map((thread) => thread.thread_id);
  const tables = await layout();
  let sent = 0;
  await db.transaction(async (tx) => {
    for (const table of TABLE_NAMES) {
      for await (const rows of tx.copyOut(`select * ${rowsOf(tables, table, ids)}`))
        for (const row of rows) sent += row.bytes;
    }
  });
  const measured = [...(await measure(ids)).values()].reduce((sum, size) => sum + size.bytes, 0);
  expect(Math.abs(measured / sent - 1)).toBeLessThan(0.1);
});

test("a compressed blob counts whole in bytes and small on disk, and an absent thread is zero", async () => {
  const tables = await emptyTables();
  await rowWriter(tables).blob("t", "c", "bytes", Buffer.alloc(1_000_000));
  const sizes = await tables.measure(["t", "absent"]);
  expect(sizes.get("t")?.bytes).toBe(2 + 6 * 4 + "tc1bytes".length + 1_000_000);
  expect(sizes.get("t")?.diskBytes).toSatisfy((bytes) => bytes > 1000 && bytes < 20_000);
  expect(sizes.get("absent")).toEqual({
    rows: { checkpoints: 0, checkpoint_blobs: 0, checkpoint_writes: 0 },
    bytes: 0,
    diskBytes: 0,
  });
});

test("a sample of pages estimates the whole", async () => {
  const { db } = await databaseWith("a");
  await pad(db, "a", 6000, 640);
  const context = testContext(db);
  const layout = await readLayout(context.db, "public");
  const [whole, sampled] = [
    await estimateLiveBytes(context.db, layout),
    await estimateLiveBytes(context.db, layout, 200),
  ];
  expect(sampled).not.toBe(whole);
  expect(Math.abs(sampled / whole - 1)).toBeLessThan(0.2);
});
