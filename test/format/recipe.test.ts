import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { list } from "../../src/core/browse.js";
import { archive } from "../../src/sweep/sweep.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { pathOf, RUINS } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";

const manual = readFileSync(new URL("../../docs/format.md", import.meta.url), "utf8");
const recipe = /## Restoring without coldthread.*?```sh\n(.*?)```/s.exec(manual)?.[1];

const runRecipe = (ARCHIVE: string, DATABASE_URL: string, SCHEMA: string) =>
  promisify(execFile)("sh", ["-c", recipe], { env: { PATH: process.env.PATH, ARCHIVE, DATABASE_URL, SCHEMA } });

test("the manual's recipe brings a waiting thread back into an empty database, and the runtime resumes it", async () => {
  const { db, agent } = await databaseWith();
  await agent.say("it's $(a) `b`", "a refund, please");
  const before = await dumpRows(db);
  const context = testContext(db);
  await archive(context, EVERYTHING);
  const [{ key, threadId }] = await collect(list(context));

  const empty = await createDatabase();
  await runRecipe(pathOf(context, key), empty.ownerUrl, "public");
  expect(await dumpRows(empty)).toEqual(before);
  const resumed = supportAgent(await openSaver(empty));
  await resumed.answer(threadId, "yes");
  expect(resumed.ran).toEqual(["approve"]);

  RUINS["a truncated object"](pathOf(context, key));
  await expect(runRecipe(pathOf(context, key), db.ownerUrl, "public")).rejects.toThrow();
  expect(await db.query("table checkpoints")).toEqual([]);
});

test.each(["js-legacy", "python-shallow"] as const)("the recipe restores the layout of %s", async (name) => {
  const db = await loadCorpus(name);
  const [{ thread_id }] = await db.query("select thread_id from checkpoint_writes order by 1 limit 1");
  const before = await dumpRows(db, "public", thread_id);
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, threadIds: [thread_id] });
  const [{ key }] = await collect(list(context));
  await runRecipe(pathOf(context, key), db.ownerUrl, 'The "Audit"');
  expect(await dumpRows(db, 'The "Audit"')).toEqual(before);
});
