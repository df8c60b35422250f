import { expect, test } from "vitest";
import {
  archive,
  eraseAll,
  init,
  list,
  listJournal,
  placeHold,
  plan,
  releaseHold,
  restore,
  threads,
} from "../../src/index.js";
import { collect, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { addKeptArchives, parametersSent } from "../support/work-done.js";

const WHY = { case: "LIT-1", reason: "asked" };

test("a list past the limit is refused", async () => {
  const context = testContext((await databaseWith("a")).db);
  await init(context);
  const threadIds = Array(1_000_001).fill("a");
  for (const command of [archive, plan, restore, placeHold, releaseHold])
    await expect(command(context, { threadIds, ...WHY })).rejects.toThrow("at most 1,000,000 thread ids");
  await expect(eraseAll(context, { threadIds: threadIds.slice(0, 100_001), ...WHY })).rejects.toThrow(
    "An erasure takes at most 100,000 thread ids",
  );
  await expect(collect(listJournal(context, { threadIds: threadIds.slice(0, 10_001) }))).rejects.toThrow(
    "at most 10,000",
  );
});

test("four times the ids send Postgres four times as much, and every thread comes once and in order", async () => {
  const { db } = await databaseWith();
  const context = testContext(db);
  await init(context);
  const all = await addKeptArchives(db, 4000);
  for (const command of [list, threads]) {
    const sentFor = (threadIds: string[]) =>
      parametersSent(async () => {
        const found = await collect<{ threadId: string }>(command(context, { threadIds }));
        expect(found.map(({ threadId }) => threadId)).toEqual(threadIds.toSorted());
      });
    expect((await sentFor(all)) / (await sentFor(all.slice(0, 1000)))).toBeLessThan(4.5);
  }
});
