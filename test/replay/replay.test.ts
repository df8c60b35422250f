import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { archive, replay, search, show } from "../../src/index.js";
import { journalText } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { CORPUS_NAMES, expectedThreads, loadCorpus } from "../support/corpus.js";
import { beforeReadBack } from "../support/interference.js";
import { loadThreadFromFile } from "../support/internals.js";
import { entriesOf } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { keepGenerations } from "../support/returning.js";
import { temporaryFolder } from "../support/stores.js";

const contents = ({ messages }) => messages.map(({ content }) => content);
const withoutOrigin = ({ generations: _, steps, ...rest }) => ({
  ...rest,
  steps: steps.map(({ generation: _, ...step }) => step),
});

test.each(CORPUS_NAMES)("%s: an archive tells the same story as the live rows did", async (name) => {
  const db = await loadCorpus(name);
  const context = testContext(db);
  const threads = expectedThreads(name).filter(({ schema }) => schema === "public");
  const replayAll = () =>
    Promise.all(threads.map(async ({ thread_id }) => withoutOrigin(await replay(context, thread_id))));
  const live = await replayAll();
  await archive(context, EVERYTHING);
  await db.query("drop table checkpoints, checkpoint_blobs, checkpoint_writes");
  expect(await replayAll()).toEqual(live);
  expect(live.map(({ headCheckpointId }) => headCheckpointId)).toEqual(
    threads.map((thread) => thread.head_checkpoint_id),
  );
});

test("generations and live rows are told in order, no checkpoint is touched, and the reading is journalled", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, mode: "trim" });
  await agent.say("a", "second");
  const before = await dumpRows(db);

  const whole = await replay(context, "a");
  expect(whole).toMatchObject({ generations: [1, "live"], conversations: 1, complete: true, steps: { length: 8 } });
  expect(contents(whole)).toEqual(await agent.transcript("a"));
  expect(await replay(context, "a", { generation: 1 })).toMatchObject({ generations: [1], messages: { length: 2 } });
  expect(await dumpRows(db)).toEqual(before);
  expect(await entriesOf(context, "replay")).toHaveLength(2);

  await keepGenerations(context);
  await archive(context, EVERYTHING);
  const tail = await loadThreadFromFile(pathOf(context, (await show(context, "a")).key));
  expect(tail.replay()).toMatchObject({ complete: false, reasons: [{ code: "pruned-history" }] });
  await expect(replay(context, "b")).rejects.toMatchObject({ exitCode: 3 });
});

test("rows that are archived while a replay reads are not missed", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, mode: "trim" });
  await agent.say("a", "second");
  await beforeReadBack(context, () => archive(testContext(db, { store: context.settings.store }), EVERYTHING));
  expect(await replay(context, "a")).toMatchObject({ generations: [2], messages: { length: 4 } });
});

test("search finds live and archived threads once each, within the filters, and keeps no text", async () => {
  const { db, agent } = await databaseWith();
  const context = testContext(db, { index: ["tenant"] });
  for (const id of ["cold", "copied", "live", "other", "silent"]) {
    await agent.say(id, id === "silent" ? "hello" : "Where is ORDER 8841?");
  }
  await db.query(`update checkpoints
    set metadata = metadata || jsonb_build_object('tenant', case thread_id when 'other' then 'b' else 'a' end)`);
  await archive(context, { ...EVERYTHING, threadIds: ["cold", "other"] });
  await archive(context, { ...EVERYTHING, threadIds: ["copied"], mode: "copy" });
  const find = async (filter) => {
    const ids: string[] = [];
    await search(context, "order 8841", filter, { onHit: (hit) => void ids.push(hit.threadId) });
    return ids.sort();
  };

  expect(await find({})).toEqual(["cold", "copied", "live", "other"]);
  expect(await find({ where: { tenant: "a" } })).toEqual(["cold", "copied", "live"]);
  expect(await find({ prefix: "co" })).toEqual(["cold", "copied"]);
  expect(await find({ states: ["waiting"] })).toEqual([]);
  expect(await find({ until: new Date(0) })).toEqual([]);
  expect(await find({ since: new Date(0), threadIds: ["live", "cold"] })).toEqual(["cold", "live"]);
  await expect(find({ where: { user: "1" } })).rejects.toMatchObject({ exitCode: 2 });
  expect(await journalText(db)).not.toMatch(/order 8841/i);

  RUINS["a flipped byte"](pathOf(context, (await show(context, "cold")).key));
  expect(await search(context, "8841", {}, { onHit() {} })).toMatchObject({ found: 3, failures: [{ exitCode: 5 }] });
});

test("the command gives a transcript, a page, a difference, and the same JSON from the file alone", async () => {
  const { db, agent } = await databaseWith();
  await agent.say("a", "a refund \u001b[2J<script>");
  await agent.answer("a", "yes");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  const env = envOf(context);
  const page = join(temporaryFolder(), "a.html");
  const file = pathOf(context, (await show(context, "a")).key);

  const { stdout } = await runCli(["replay", "a"], env);
  expect(stdout).toContain("Approve the refund?");
  expect(stdout).not.toContain("\u001b");
  const json = (await runCli(["replay", "a", "--json", "--html", page], env)).json();
  expect(readFileSync(page, "utf8")).toContain("&#60;script&#62;");
  expect((await runCli(["replay", "--file", file, "--json"])).json()).toEqual(json);
  const ends = [json.steps[0].checkpointId, json.headCheckpointId];
  expect((await runCli(["replay", "a", "--diff", ...ends, "--json"], env)).json().changes).not.toEqual([]);
  expect((await runCli(["search", "REFUND", "--json"], env)).lines()).toMatchObject([{ threadId: "a" }]);

  RUINS["a truncated object"](file);
  expect(await runCli(["replay", "--file", file])).toMatchObject({ code: 5, stdout: "" });
});
