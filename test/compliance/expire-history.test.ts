import { expect, test } from "vitest";
import { expire } from "../../src/index.js";
import { idleSweep, testContext } from "../support/coldthread.js";
import { eraseNow } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { dumpRows } from "../support/postgres.js";
import { readByExpire } from "../support/work-done.js";

test("it reads no more beside four times as many archives and live threads", async () => {
  const [small, large] = await Promise.all([1000, 4000].map((kept) => readByExpire(kept, { byIndex: true })));
  expect(small.rows).toBeGreaterThan(0);
  expect(large.rows / small.rows).toBeLessThan(1.2);
  expect(large.buffers / small.buffers).toBeLessThan(1.3);
});

test.each([
  ["no sweep has run", "2 days", false],
  ["the erasure is recent", "1 hour", true],
])("it destroys a late write itself if %s", async (_name, age, swept) => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await db.query("create table late as select * from checkpoints order by checkpoint_id desc limit 1");
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
  await db.admin("update coldthread.tombstones set erased_at = erased_at - $1::interval", [age]);
  if (swept) await idleSweep(context);
  await db.query("insert into checkpoints table late");
  expect(await expire(context)).toMatchObject({ erasures: { done: 1 } });
  expect((await dumpRows(db)).checkpoints).toEqual([]);
});
