import { beforeAll, describe, expect, test } from "vitest";
import { archive, guardStatus, init, restore, setGuard } from "../../src/index.js";
import { afterNextRead, NO_ROWS, take } from "../langgraph/support.js";
import { CATALOG_SQL, STATEMENT } from "../support/catalog.js";
import { printedGuardSql, runCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { beforeReadBack, beforeStatement, connect, untilBlocked } from "../support/interference.js";
import { entriesOf } from "../support/journal.js";
import { dumpRows } from "../support/postgres.js";

const GRANT = "grant trigger on all tables in schema public to archiver";
const WRITE = `insert into checkpoint_writes (thread_id, checkpoint_id, task_id, idx, channel, blob)
  values ($1, 'c', 't', 0, 'notes', '')`;
const switches = async (context) => (await entriesOf(context, "guard on", "guard off")).map(({ action }) => action);

describe("with the guard on", () => {
  let app: Awaited<ReturnType<typeof databaseWith>>;
  let context: ReturnType<typeof testContext>;
  beforeAll(async () => {
    app = await databaseWith("back", "flight", "commit", "busy", "trimmed");
    context = testContext(app.db);
    await app.db.query(GRANT);
    await setGuard(context, "on");
  });

  test("a write to an archived thread fails and says how to restore, and a restore passes", async () => {
    const { db, agent } = app;
    await expect(db.query(CATALOG_SQL.readThreads)).rejects.toThrow("permission denied for table threads");
    await take(context, ["back"]);
    await expect(agent.say("back", "again")).rejects.toMatchObject({
      code: "CT001",
      message: expect.stringMatching(/thread "back" in schema "public" is archived. Run `coldthread restore /),
    });
    expect(await dumpRows(db, "public", "back")).toEqual(NO_ROWS);
    expect(await restore(context, { threadIds: ["back"] })).toMatchObject({ restored: 1 });
    await agent.say("back", "again");
    expect(await agent.transcript("back")).toHaveLength(4);
  });

  test("so does a run that read the thread just before it was deleted", async () => {
    afterNextRead(app.saver, () => take(context, ["flight"]));
    await expect(app.agent.say("flight", "again")).rejects.toMatchObject({ code: "CT001" });
    expect(await dumpRows(app.db, "public", "flight")).toEqual(NO_ROWS);
  });

  test("a write that starts during the commit waits for it, and is then refused", async () => {
    let writing: Promise<unknown> | undefined;
    beforeStatement(STATEMENT.recordArchives, async () => {
      writing = app.db.query(WRITE, ["commit"]).catch((error) => error);
      await Promise.race([writing, untilBlocked(app.db)]);
    });
    expect(await take(context, ["commit"])).toBe(1);
    expect(await writing).toMatchObject({ code: "CT001" });
  });

  test("a commit does not wait for a write in progress: it leaves the thread", async () => {
    const writer = await connect(app.db.ownerUrl);
    const own = testContext(app.db, { store: context.settings.store });
    await beforeReadBack(own, () => writer.query("begin").then(() => writer.query(WRITE, ["busy"])));
    const report = await archive(own, { ...EVERYTHING, threadIds: ["busy"] });
    expect(report).toMatchObject({ archived: 0, skips: [{ reason: "it is in use" }] });
    await writer.query("commit");
    expect(await app.agent.transcript("busy")).toHaveLength(2);
  });

  test.each(["repeatable read", "serializable"])("a %s writer is refused", async (level) => {
    const writer = await connect(app.db.ownerUrl);
    await writer.query(`begin isolation level ${level}`);
    await expect(writer.query(WRITE, ["new"])).rejects.toMatchObject({
      code: "CT002",
      message: expect.stringContaining("READ COMMITTED"),
    });
  });

  test("a trimmed thread carries on", async () => {
    expect(await take(context, ["trimmed"], "trim")).toBe(1);
    await app.agent.say("trimmed", "again");
    expect(await app.agent.transcript("trimmed")).toHaveLength(4);
  });

  test("each schema has a guard of its own", async () => {
    const schema = "Tenant 7's";
    const agent = supportAgent(await openSaver(app.db, schema));
    await app.db.query(`grant trigger on all tables in schema "${schema}" to archiver`);
    expect(await guardStatus(context, schema)).toMatchObject({ guard: "off" });
    await setGuard(context, "on", { schema });
    await agent.say("shared-id", "hello");
    await archive(context, { ...EVERYTHING, schemas: [schema] });
    await expect(agent.say("shared-id", "again")).rejects.toMatchObject({ code: "CT001" });
    await app.agent.say("shared-id", "hello");
  });
});

test("on and off can be repeated, mend a half-done switch, and are on record once", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext({ url: db.ownerUrl });
  expect(await setGuard(context, "off")).toMatchObject({ guard: "off", changed: false });
  expect(await setGuard(context, "on")).toMatchObject({ guard: "on", changed: true });
  expect(await setGuard(context, "on")).toMatchObject({ guard: "on", changed: false });
  await db.query("alter table checkpoints disable trigger coldthread_guard");
  expect(await guardStatus(context)).toMatchObject({ guard: "partial" });
  expect(await setGuard(context, "on")).toMatchObject({ guard: "on", changed: true });
  expect(await setGuard(context, "off")).toMatchObject({ guard: "off", changed: true });
  expect(await setGuard(context, "off")).toMatchObject({ guard: "off", changed: false });
  expect(await switches(context)).toEqual(["guard on", "guard off"]);

  await take(context, ["a"]);
  await agent.say("a", "a new conversation");
  await setGuard(context, "on");
  await agent.say("a", "which no restore could go under, so it is let through");

  await db.query(`alter database ${db.name} set default_transaction_isolation = 'repeatable read'`);
  await setGuard(context, "off");
  await expect(setGuard(context, "on")).rejects.toThrow("would refuse every write");
  expect(await setGuard(context, "on", { force: true })).toMatchObject({ guard: "on" });
});

test("a role that does not own the tables is told who can do it, and how", async () => {
  const { db } = await databaseWith();
  const context = testContext(db);
  const refused = await runCli(["guard", "on"], envOf(context));
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringMatching(/"app" grant it TRIGGER.*--print-sql/) });

  await init(context);
  await db.admin(await printedGuardSql(envOf(context), "on"));
  const recorded = await runCli(["guard", "on", "--json"], envOf(context));
  expect(recorded.json()).toEqual({ schema: "public", guard: "on", changed: false });
  expect(await switches(context)).toEqual(["guard on"]);

  await expect(setGuard(context, "off")).rejects.toThrow('Only "app", who owns');
  await db.query(await printedGuardSql(envOf(context), "off"));
  expect(await guardStatus(context)).toMatchObject({ guard: "off" });
});
