import { rmSync } from "node:fs";
import { beforeAll, expect, test } from "vitest";
import { archive, forget, pause, rebuild, replay, restore, resume, setGuard, show } from "../../src/index.js";
import { applicationWith, journalActions, NO_ROWS, take } from "../langgraph/support.js";
import { dropCatalog, insertHold, STATEMENT } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf } from "../support/coldthread.js";
import { beforeStatement } from "../support/interference.js";
import { heal, pretendRebuilding } from "../support/internals.js";
import { pathOf } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";

let app: Awaited<ReturnType<typeof applicationWith>>;
beforeAll(async () => {
  app = await applicationWith();
  await app.db.query("grant trigger on all tables in schema public to archiver");
  await setGuard(app.context, "on");
});

const rowsOf = (threadId: string) => dumpRows(app.db, "public", threadId);
const said = async (threadId: string, options = {}) =>
  (await replay(app.context, threadId, options)).messages.filter(({ type }) => type === "human").map((m) => m.content);

/** The store's marks for the thread. */
async function marksOf(threadId: string) {
  const { key } = await show(app.context, threadId);
  const objects = await collect((await app.context.store()).list("threads/"));
  const [digest] = /[0-9a-f]{32,}/.exec(key) ?? [];
  return objects.map((object) => object.key).filter((name) => name.includes(digest) && name.endsWith(".forgotten"));
}

async function expectForgotten(threadId: string) {
  const { context, agent } = app;
  await heal(context);
  await restore(context, { all: true });
  expect(await agent.transcript(threadId)).toEqual([]);
  expect(await rowsOf(threadId)).toEqual(NO_ROWS);
  expect(await show(context, threadId)).toMatchObject({ status: "forgotten" });
  expect(await marksOf(threadId)).not.toEqual([]);
}

test("a waiting thread goes at once, nothing brings it back unasked, and an auditor can replay it", async () => {
  const { context, agent, wrapped } = app;
  await agent.say("waiting", "a refund, please");
  const rows = await rowsOf("waiting");
  await wrapped.deleteThread("waiting");
  await wrapped.deleteThread("waiting");
  expect(await journalActions(context)).toEqual(["forget"]);
  await expectForgotten("waiting");
  expect(await said("waiting")).toEqual(["a refund, please"]);

  expect(await restore(context, { threadIds: ["waiting"] })).toMatchObject({
    restored: 0,
    failures: [{ exitCode: 4 }],
  });
  expect(await restore(context, { threadIds: ["waiting"], evenIfForgotten: true })).toMatchObject({ restored: 1 });
  expect(await rowsOf("waiting")).toEqual(rows);
  expect(await marksOf("waiting")).toEqual([]);
});

test.each(["async", "exit"] as const)("a new chat takes the id, with durability %s", async (durability) => {
  const { context, agent } = app;
  const id = `reused-${durability}`;
  await agent.say(id, "secret");
  await forget(context, id);
  await agent.graph.invoke({ messages: ["fresh"] }, { ...agent.config(id), durability });
  expect(await archive(context, { ...EVERYTHING, threadIds: [id] })).toMatchObject({ archived: 1, unhealed: 0 });
  expect(await agent.transcript(id)).toEqual(["fresh", "Done: fresh (approval: none needed)"]);
  expect(
    await app.db.query("select from checkpoint_blobs where thread_id = $1 and blob like '%secret%'", [id]),
  ).toEqual([]);
  expect(await said(id, { generation: 1 })).toEqual(["secret"]);
});

test.each(["archive", "trim"] as const)("a thread is forgotten after its %s", async (mode) => {
  await app.agent.say(mode, "hello");
  expect(await take(app.context, [mode], mode)).toBe(1);
  expect(await forget(app.context, mode)).toMatchObject({ generation: mode === "trim" ? 2 : 1 });
  await expectForgotten(mode);
  expect(await replay(app.context, mode)).toMatchObject({ complete: true, steps: { length: 4 } });
});

test.each(["the next read", "the next sweep"])("what a run in flight adds is forgotten by %s", async (id) => {
  const { context, plain } = app;
  await plain.say(id, "first");
  const config = { ...plain.config(id), durability: "sync" } as const;
  plain.hooks.draft = () => forget(context, id);
  await plain.graph.invoke({ messages: ["second"] }, config).finally(() => delete plain.hooks.draft);
  expect(await rowsOf(id)).not.toEqual(NO_ROWS);
  if (id === "the next sweep") await archive(context, { ...EVERYTHING, threadIds: [id] });
  await expectForgotten(id);
  expect(await said(id)).toEqual(["first", "second"]);
});

test("a thread that changes meanwhile is taken at the next try", async () => {
  await app.agent.say("moving", "first");
  const raced = beforeStatement(STATEMENT.tryAnyLock, () => app.plain.say("moving", "second"));
  await forget(app.context, "moving");
  expect(raced.fired).toBe(true);
  await expectForgotten("moving");
  expect(await said("moving")).toEqual(["first", "second"]);
});

test("running it again puts back a mark that never reached the store", async () => {
  await app.agent.say("killed", "hello");
  await forget(app.context, "killed");
  for (const mark of await marksOf("killed")) rmSync(pathOf(app.context, mark));
  await forget(app.context, "killed");
  await expectForgotten("killed");
});

test.each(["live", "archived"])("a hold or a pause refuses it for a thread that is %s", async (id) => {
  const { db, context, agent } = app;
  await agent.say(id, "hello");
  if (id === "archived") await take(context, [id]);
  await pause(context, "an incident");
  onCleanup(() => resume(context));
  await expect(forget(context, id)).rejects.toMatchObject({
    code: "refused",
    message: expect.stringMatching(/paused/),
  });
  await resume(context);
  await insertHold(db, id);
  await expect(forget(context, id)).rejects.toMatchObject({
    code: "refused",
    message: expect.stringMatching(/hold/),
  });
  expect(await agent.transcript(id)).toHaveLength(2);
});

test("an unknown thread is exit 3 on the command line, and no error to the saver", async () => {
  await app.wrapped.deleteThread("nobody");
  expect(await runCli(["forget", "nobody"], envOf(app.context))).toMatchObject({ code: 3 });
  await app.agent.say("-odd", "hello");
  const result = await runCli(["forget", "--json", "--", "-odd"], envOf(app.context));
  expect(result.json()).toEqual({ schema: "public", threadId: "-odd", generation: 1 });
});

test("while paused, asking again for what is already done is no error", async () => {
  await app.agent.say("twice", "hello");
  await forget(app.context, "twice");
  await pause(app.context, "an incident");
  onCleanup(() => resume(app.context));
  expect(await forget(app.context, "twice")).toMatchObject({ generation: 1 });
  await expect(forget(app.context, "nobody")).rejects.toMatchObject({ code: "not-found" });
});

test("during a rebuild, a thread that the catalog has yet to meet does not pass for unknown", async () => {
  await pretendRebuilding(app.context);
  await expect(app.wrapped.deleteThread("unmet")).rejects.toMatchObject({ code: "refused" });
});

test("the mark outlives the catalog, and covers neither a new chat nor one that was restored", async () => {
  const { db, context, agent, plain } = await applicationWith("gone", "late", "reused", "restored");
  plain.hooks.draft = () => forget(context, "late");
  await plain.graph.invoke({ messages: ["in flight"] }, { ...plain.config("late"), durability: "sync" });
  for (const id of ["gone", "reused", "restored"]) await forget(context, id);
  await restore(context, { threadIds: ["restored"], evenIfForgotten: true });
  await agent.say("reused", "a new chat");
  expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 3 });

  await dropCatalog(db);
  await rebuild(context);
  expect(await restore(context, { all: true })).toMatchObject({ restored: 2, skipped: 2 });
  const openings = ["gone", "late", "reused", "restored"].map(async (id) => (await agent.transcript(id))[0]);
  expect(await Promise.all(openings)).toEqual([undefined, undefined, "a new chat", "hello from restored"]);
});
