import { writeFileSync } from "node:fs";
import { beforeAll, describe, expect, test } from "vitest";
import { archive, extend, forget, rebuild, restore, show, verify } from "../../src/index.js";
import { ageIntents, dropCatalog, intendedKeys, standings } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { markKeyOf, pathOf } from "../support/objects.js";
import { dumpRows, type RowDump } from "../support/postgres.js";
import { abandonUpload, cloneOf, onStoreOf } from "../support/recovery.js";

type Step = "say" | "archive" | "trim" | "copy" | "restore" | "forget" | "extend" | "ruin";

/** What happened to a thread before the backup and after it, and how it then stands. Each starts with one turn. */
const HISTORIES: Record<string, [before: Step[], after: Step[], standing: string]> = {
  "archived since": [[], ["archive"], "live@1"],
  "continued and archived since": [[], ["say", "archive"], "live@1"],
  "begun and archived since": [[], ["archive"], "archived@1"],
  "begun and trimmed since": [[], ["say", "trim"], "live@1"],
  "begun and copied since": [[], ["copy"], "live@1"],
  "begun, trimmed and forgotten since": [[], ["say", "trim", "forget"], "forgotten@2"],
  "copied, then archived from that copy": [["copy", "archive"], [], "archived@1"],
  "archived, and left alone": [["archive"], [], "archived@1"],
  "archived, then continued and archived again": [["archive"], ["restore", "say", "archive"], "archived@2"],
  "restored, then archived again unchanged": [["archive", "restore"], ["archive"], "live@1"],
  "copied since": [[], ["say", "copy"], "live@1"],
  "trimmed, and left alone": [["trim"], [], "trimmed@1"],
  "trimmed, then continued and archived": [["trim"], ["say", "archive"], "live@2"],
  "trimmed twice since": [[], ["say", "trim", "say", "trim"], "live@2"],
  "archived, then forgotten": [["archive"], ["forget"], "forgotten@1"],
  "forgotten since": [[], ["say", "forget"], "forgotten@2"],
  "forgotten, then restored and continued": [["forget"], ["restore", "say", "archive"], "archived@2"],
  "forgotten, then its id used again": [["forget"], ["say", "archive"], "archived@2"],
  "archived since, then its id used again": [[], ["archive", "say", "archive"], "live@1"],
  "archived since, into an object now damaged": [
    [],
    ["archive", "extend", "restore", "say", "archive", "ruin"],
    "live@1",
  ],
};
const isLate = (id: string) => id.startsWith("begun");
const IRRECONCILABLE = ["archived since, then its id used again", "archived since, into an object now damaged"];

async function catchUpWithAWeek() {
  const { db, agent } = await databaseWith(...Object.keys(HISTORIES).filter((id) => !isLate(id)));
  const original = testContext(db);
  const sweep = (mode: "archive" | "trim" | "copy") => (threadIds: string[]) =>
    archive(original, { ...EVERYTHING, mode, threadIds });
  const each = (act: (id: string) => Promise<unknown>) => (ids: string[]) => Promise.all(ids.map(act));
  const actions = {
    say: each((id) => agent.say(id, "more")),
    archive: sweep("archive"),
    trim: sweep("trim"),
    copy: sweep("copy"),
    restore: (threadIds: string[]) => restore(original, { threadIds }),
    forget: each((id) => forget(original, id)),
    extend: (threadIds: string[]) => extend(original, { threadIds, until: new Date("2099-01-01"), reason: "audit" }),
    ruin: each(async (id) => writeFileSync(pathOf(original, (await show(original, id)).key), "rubbish")),
  };
  const live = async (phase: 0 | 1) => {
    for (let round = 0; round < 6; round++) {
      for (const [step, act] of Object.entries(actions)) {
        const ids = Object.keys(HISTORIES).filter((id) => HISTORIES[id][phase][round] === step);
        if (ids.length > 0) await act(ids);
      }
    }
  };
  await live(0);
  const backup = await cloneOf(db);
  for (const id of Object.keys(HISTORIES).filter(isLate)) await agent.say(id, "hello");
  await live(1);
  await restore(original, { threadIds: Object.keys(HISTORIES) });
  const truth = await dumpRows(db);
  // That restore was only for the comparison, and took the forgotten marks away.
  for (const [id, [, after]] of Object.entries(HISTORIES)) {
    const { key } = await show(original, id);
    if (after.at(-1) === "forget") writeFileSync(pathOf(original, markKeyOf(key)), "");
  }
  const context = onStoreOf(original, backup);
  const brought = await dumpRows(backup);
  const report = await rebuild(context);
  return { backup, context, truth, brought, report, standing: await standings(context) };
}

describe("last week's backup", () => {
  let week: Awaited<ReturnType<typeof catchUpWithAWeek>>;
  beforeAll(async () => {
    week = await catchUpWithAWeek();
  }, 120_000);

  test.for(Object.entries(HISTORIES))("a thread that was %s", ([id, [, , standing]]) => {
    expect(week.standing[id]).toBe(standing);
  });

  test("says what a person has to decide, and a second run changes nothing", async () => {
    expect(week.report.problems).toMatchObject([{ exitCode: 5 }, { exitCode: 4, threadId: IRRECONCILABLE[0] }]);
    expect(week.report.notices).toEqual([expect.stringContaining("stays live")]);
    expect(await rebuild(week.context)).toMatchObject({ adopted: 0, merged: 0 });
    expect(await standings(week.context)).toEqual(week.standing);
  });

  test("keeps every row that the backup brought but a deleted chat's, and lacks none that was archived since", async () => {
    const rowsOf = (dump: RowDump, wanted: (id: string) => boolean) =>
      Object.values(dump)
        .flat()
        .filter((row) => wanted(/^\("([^"]*)"/.exec(row)?.[1] ?? ""));
    const rebuilt = await dumpRows(week.backup);
    const wanted = (id: string) => id !== "forgotten since";
    expect(Object.values(rebuilt).flat()).toEqual(expect.arrayContaining(rowsOf(week.brought, wanted)));
    expect(rowsOf(rebuilt, (id) => !wanted(id))).toEqual([]);
    const reconcilable = (id: string) => !IRRECONCILABLE.includes(id);
    const isLive = (id: string) => reconcilable(id) && week.standing[id].startsWith("live");
    expect(rowsOf(rebuilt, isLive)).toEqual(rowsOf(week.truth, isLive));

    await restore(week.context, { threadIds: Object.keys(HISTORIES).filter(reconcilable) });
    expect(rowsOf(await dumpRows(week.backup), reconcilable)).toEqual(rowsOf(week.truth, reconcilable));
  });
});

test("where only the catalog was lost, each thread stands as it did", async () => {
  const { db, agent } = await databaseWith("trimmed", "copied", "continued", "reused", "stale mark");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, mode: "trim", threadIds: ["trimmed"] });
  await archive(context, { ...EVERYTHING, mode: "copy", threadIds: ["copied"] });
  await archive(context, { ...EVERYTHING, threadIds: ["continued", "reused", "stale mark"] });
  await restore(context, { threadIds: ["continued", "stale mark"] });
  writeFileSync(pathOf(context, markKeyOf((await show(context, "stale mark")).key)), "");
  for (const id of ["trimmed", "continued", "reused", "stale mark"]) await agent.say(id, "more");
  const [rows, standing] = [await dumpRows(db), await standings(context)];

  await dropCatalog(db);
  expect(await rebuild(context)).toMatchObject({ adopted: 5, merged: 0, problems: [], notices: [] });
  expect(await standings(context)).toEqual(standing);
  expect(await dumpRows(db)).toEqual(rows);
});

test("an intent that a backup holds as pending never leads to its object's removal, even if that is unreadable", async () => {
  const { db } = await databaseWith("sound", "unreadable");
  const context = testContext(db);
  await abandonUpload(context, "unreadable");
  const [key] = await intendedKeys(db);
  await abandonUpload(context, "sound");
  writeFileSync(pathOf(context, key), "rubbish");

  expect(await rebuild(context)).toMatchObject({ adopted: 1, damaged: 1 });
  await ageIntents(context);
  expect(await idleSweep(context)).toMatchObject({ leftovers: 0 });
  expect(await verify(context)).toMatchObject({ checked: 1, damaged: 0 });
});
