import { expect, test } from "vitest";
import { migrationsAfter } from "../../src/catalog/migrate.js";
import { archive, listJournal, pause, resume } from "../../src/index.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";

const LEGAL = `Legal: preserve everything. ${"It concerns every tenant. ".repeat(8)}Do not use --force before Friday`;

test("each pause stands, word for word, until it is the one that is lifted", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  const legal = await pause(context, LEGAL);
  const slow = await pause(context, "db slow");
  expect(slow.pauses).toMatchObject([
    { id: legal.pauseId, by: "tester", reason: LEGAL },
    { id: slow.pauseId, by: "tester", reason: "db slow" },
  ]);
  expect(await pause(context, "db slow")).toEqual(slow);

  const bare = await runCli(["resume"], envOf(context));
  expect(bare.code).toBe(4);
  for (const text of [LEGAL, "db slow", "resume NUMBER"]) expect(bare.stderr).toContain(text);
  const named = await runCli(["resume", String(slow.pauseId)], envOf(context));
  expect(named).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/db slow\nDeletion is still paused:\n.*Legal/),
  });
  await expect(resume(context, slow)).rejects.toMatchObject({ code: "not-found" });
  await expect(archive(context, EVERYTHING)).rejects.toThrow(LEGAL);

  expect(await resume(context)).toMatchObject({ paused: false, wasPaused: true, lifted: { reason: LEGAL } });
  expect(await resume(context)).toEqual({ paused: false, wasPaused: false, lifted: null, pauses: [] });
  expect(await collect(listJournal(context, { actions: ["resume"] }))).toMatchObject([
    { note: "db slow", details: { pause: slow.pauseId } },
    { note: LEGAL, details: { pause: legal.pauseId } },
  ]);
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1 });
});

test("the pause of a catalog of version 9 still stands after its upgrade", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await context.db.query(`create schema coldthread; ${migrationsAfter(0).slice(0, 10).join("\n")}`);
  await context.db.query(
    "update coldthread.control set paused_at = '2026-03-01Z', paused_by = 'legal', pause_reason = $1",
    [LEGAL],
  );
  await expect(archive(context, EVERYTHING)).rejects.toThrow(LEGAL);
  expect((await resume(context)).lifted).toEqual({ id: 1, by: "legal", since: new Date("2026-03-01"), reason: LEGAL });
});
