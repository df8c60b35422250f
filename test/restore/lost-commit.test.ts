import { expect, test } from "vitest";
import { archive, restore } from "../../src/index.js";
import { STATEMENT } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { aroundStatement } from "../support/interference.js";
import { dumpRows } from "../support/postgres.js";

test.each([
  ["whose answer is lost", (run) => run().then(() => Promise.reject(new Error("Connection terminated")))],
  ["that never arrives", () => Promise.reject(new Error("Connection terminated"))],
])("a batch with a COMMIT %s is reported as restored", async (_name, interfere) => {
  const { db } = await databaseWith("a", "b");
  const [context, before] = [testContext(db), await dumpRows(db)];
  await archive(context, EVERYTHING);
  aroundStatement(STATEMENT.commit, interfere, STATEMENT.appendJournal);
  expect(await restore(context, { all: true })).toMatchObject({ restored: 2, skipped: 0, failed: 0 });
  expect(await dumpRows(db)).toEqual(before);
});
