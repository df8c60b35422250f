import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "csv-parse/sync";
import { expect, test } from "vitest";
import { archive, erase, placeHold, replay, report, verify } from "../../src/index.js";
import { forgeActor, setArchiveTimes, setStatusTimes } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { hold, release, tag } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { appendEntries, renderReport } from "../support/internals.js";
import { temporaryFolder } from "../support/stores.js";

const HOSTILE = "=1+1<script>";

test("a report tells what was done in its period, and what stands now", async () => {
  const { db, agent } = await databaseWith(HOSTILE, "held", "erased-id", "old");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await verify(context, {});
  // A Date has no microseconds, so it must not share its millisecond with the last entry.
  await db.query("select pg_sleep(0.002)");
  const [{ since }] = await db.query("select statement_timestamp() as since");
  await agent.say("live", "hello");
  for (const id of [HOSTILE, "live"]) await replay(context, id);
  await placeHold(context, { threadIds: ["held"], case: "C-1", reason: "a dispute" });
  await collect(erase(context, { threadIds: ["held", "erased-id"], reason: "asked", overrideRetention: true }));
  const longAgo = new Date("2000-01-01");
  await setArchiveTimes(db, { retainUntil: new Date("2001-01-01"), archived: longAgo }, ["old", "held"]);
  await setStatusTimes(db, longAgo);
  await setArchiveTimes(db, { checked: longAgo }, ["old"]);

  const whole = await report(context);
  expect(whole).toMatchObject({ archived: 4, verified: 4, read: 2, held: 1, erased: 1, holdsInForce: 1, overdue: 3 });
  const told = (section) => whole.sections[section].lines.map(({ action, threadId }) => `${action}: ${threadId}`);
  expect(told("read")).toEqual([`replay: ${HOSTILE}`, "replay: live"]);
  expect(told("overdue")).toEqual(["erasure waiting: held", "past retention: old", "check due: old"]);
  expect(await report(context, { since })).toMatchObject({ archived: 0, verified: 0, read: 2, erased: 1 });
  expect(await report(context, { until: since })).toMatchObject({ archived: 4, read: 0, holdsInForce: 1 });
  expect(renderReport(whole, null)).toContain("=1+1&#60;script&#62;");
  expect(renderReport(whole, null)).not.toMatch(/<script|erased-id/);

  await appendEntries(context, Array(600).fill({ action: "search" }));
  await forgeActor(db, 1);
  const cwd = temporaryFolder();
  const result = await runCli(["report", "--html", "r.html", "--csv", "r.csv", "--json"], envOf(context), { cwd });
  expect(result.code).toBe(5);
  expect(result.json()).toMatchObject({ archived: 4, journal: { firstBadEntry: 1 } });
  expect(readFileSync(join(cwd, "r.html"), "utf8")).toMatch(/journal is damaged[\s\S]*first 500 of 602 lines/);
  const rows = parse(readFileSync(join(cwd, "r.csv")), { bom: true, columns: true });
  expect(rows[0]).toMatchObject({ action: "journal damaged", details: "Journal entry 1 was edited" });
  const [, attached] = /href="data:text\/csv[^,]*,([^"]*)"/.exec(readFileSync(join(cwd, "r.html"), "utf8"));
  expect(Buffer.from(attached, "base64").toString()).toBe(readFileSync(join(cwd, "r.csv"), "utf8"));
  const read = rows.filter(({ section }) => section === "read");
  expect(read).toHaveLength(602);
  expect(read[0]).toMatchObject({ thread_id: `'${HOSTILE}`, actor: "tester" });
});

test("a hold on a filter counts once, whatever its threads and schemas", async () => {
  const { db } = await databaseWith("a", "b", "c");
  await supportAgent(await openSaver(db, "tenant_1")).say("t", "hello");
  for (const id of ["a", "b"]) await tag(db, id, { user_id: "u42" });
  const context = testContext(db, { schemas: ["public", "tenant_*"] });
  const customer = { where: { user_id: "u42" } };
  await hold(context, customer);
  await hold(context, customer, "LIT-2");
  await hold(context, "c");
  const held = await report(context);
  expect(held).toMatchObject({ held: 3, holdsInForce: 3 });
  const lines = (action: string) => held.sections.held.lines.filter((line) => line.action === action);
  expect(lines("held by a filter")).toHaveLength(4);
  expect(lines("hold in force")[0]).toMatchObject({ schema: "public", details: expect.stringMatching(/tenant_\*$/) });

  await release(context, customer, "LIT-2");
  expect(await report(context)).toMatchObject({ held: 3, released: 1, holdsInForce: 2 });
});
