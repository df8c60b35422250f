import { expect, test, vi } from "vitest";
import { archive, forget, restore, show } from "../../src/index.js";
import { STATEMENT, standings } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { aroundStatement, beforeStatement } from "../support/interference.js";
import { Transaction } from "../support/internals.js";
import { entriesOf } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";

async function archived(...threadIds: string[]) {
  const { db, agent } = await databaseWith(...threadIds);
  const context = testContext(db);
  const rowsOf = Object.fromEntries(
    await Promise.all(threadIds.map(async (id) => [id, await dumpRows(db, "public", id)])),
  );
  await archive(context, EVERYTHING);
  return { db, agent, context, rowsOf };
}

test("many threads share one COPY for each table, and a damaged one stays out", async () => {
  const { db, context, rowsOf } = await archived("a", "b", "c", "damaged");
  RUINS["a flipped byte"](pathOf(context, (await show(context, "damaged")).key));
  const copies = vi.spyOn(Transaction.prototype, "copyIn");
  expect(await restore(context, { all: true })).toMatchObject({
    restored: 3,
    failures: [{ threadId: "damaged", exitCode: 5 }],
  });
  // Three for the batch, and at most three more before the damage shows.
  expect(copies.mock.calls.length).toBeGreaterThanOrEqual(3);
  expect(copies.mock.calls.length).toBeLessThanOrEqual(6);
  copies.mockRestore();
  for (const id of "abc") expect(await dumpRows(db, "public", id)).toEqual(rowsOf[id]);
  expect(await standings(context)).toEqual({ a: "live@1", b: "live@1", c: "live@1", damaged: "archived@1" });
  expect(await entriesOf(context, "restore")).toHaveLength(3);
});

test("what happens to a thread after its archive was read wins", async () => {
  const { db, agent, context } = await archived("plain", "forgotten", "erased", "replaced");
  beforeStatement(STATEMENT.tryThreadLocks, async () => {
    await forget(context, "forgotten");
    await eraseNow(context, "erased");
    await agent.say("erased", "a new chat");
    await archiveOnly(context, "erased");
    await agent.say("replaced", "someone else");
  });
  expect(await restore(context, { all: true })).toMatchObject({
    restored: 2,
    skips: [{ threadId: "forgotten" }],
    failures: [{ threadId: "replaced", exitCode: 4 }],
  });
  expect((await dumpRows(db, "public", "forgotten")).checkpoints).toEqual([]);
  expect((await agent.transcript("erased"))[0]).toBe("a new chat");
});

test("a conversation that starts during the COPY is not mixed with the archived one", async () => {
  const { agent, context } = await archived("a", "b");
  beforeStatement(STATEMENT.beginLoading, () => agent.say("b", "someone else"));
  expect(await restore(context, { all: true })).toMatchObject({
    restored: 1,
    failures: [{ threadId: "b", exitCode: 4 }],
  });
});

test("what fails in a batch is logged without a thread's id, and is then tried thread by thread", async () => {
  const { db, context, rowsOf } = await archived("first-id", "second-id", "damaged-id");
  RUINS["a flipped byte"](pathOf(context, (await show(context, "damaged-id")).key));
  const warnings = [];
  context.log = { ...context.log, warn: (fields, message) => warnings.push({ ...fields, message }) };
  aroundStatement(STATEMENT.tryThreadLocks, (_run, client) => client.query("do $$ begin raise 'not first-id'; end $$"));
  expect(await restore(context, { all: true })).toMatchObject({
    restored: 2,
    failures: [{ threadId: "damaged-id", code: "damaged" }],
  });
  expect(warnings).toMatchObject([
    { code: "damaged", threads: 1, message: expect.stringContaining("could not be read") },
    { sqlState: "P0001", threads: 2, message: expect.stringContaining("could not be loaded") },
  ]);
  expect(JSON.stringify(warnings)).not.toContain("-id");
  for (const id of ["first-id", "second-id"]) expect(await dumpRows(db, "public", id)).toEqual(rowsOf[id]);
});
