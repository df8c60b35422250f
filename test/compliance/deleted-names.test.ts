import { expect, test } from "vitest";
import { expire, init, replay } from "../../src/index.js";
import { idleSweep, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, release, wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { AT_ONCE } from "../support/requests.js";

test("a sweep drops the id that the journal saved of a thread which plain SQL has deleted", async () => {
  const { db, saver } = await databaseWith("id-deleted", "id-kept");
  const context = testContext(db);
  await init(context);
  for (const id of ["id-deleted", "id-kept"]) await replay(context, id);
  await saver.deleteThread("id-deleted");
  expect(await wholeDump(db)).toMatch("id-deleted");
  await idleSweep(context);
  expect(await wholeDump(db)).not.toMatch("id-deleted");
  expect(await db.admin("select thread_id from coldthread.journal_names")).toEqual([{ thread_id: "id-kept" }]);
});

test("a thread of which only a reason in the journal is left can still be erased", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, { retention: AT_ONCE });
  await archiveOnly(context, "a");
  await hold(context, "a");
  await release(context, "a");
  expect(await expire(context)).toMatchObject({ expired: 1 });
  expect(await wholeDump(db)).toMatch("court order");
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
  expect(await wholeDump(db)).not.toMatch("court order");
});
