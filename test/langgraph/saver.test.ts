import { emptyCheckpoint, MemorySaver } from "@langchain/langgraph-checkpoint";
import pg from "pg";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { archive, init, restore, show } from "../../src/index.js";
import { rehydrating } from "../../src/langgraph/index.js";
import { CATALOG_SQL, dropCatalog, STATEMENT } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, EVERYTHING } from "../support/coldthread.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { beforeStatement, connect } from "../support/interference.js";
import { lastWrapperWrite } from "../support/internals.js";
import { pathOf, RUINS } from "../support/objects.js";
import { createDatabase, dumpRows, throughPgbouncer } from "../support/postgres.js";
import { hasServer } from "../support/stores.js";
import { afterNextRead, applicationWith, journalActions, NO_ROWS, take, wrap } from "./support.js";

const START = { source: "input", step: -1, parents: {} } as const;

describe("with a catalog", () => {
  let app: Awaited<ReturnType<typeof applicationWith>>;
  beforeAll(async () => {
    app = await applicationWith();
    await init(app.context);
  });

  /** Has one turn in a new thread, archives it, and returns the rows that it had. */
  async function archived(threadId: string, text = "hello") {
    await app.plain.say(threadId, text);
    const rows = await dumpRows(app.db, "public", threadId);
    expect(await take(app.context, [threadId])).toBe(1);
    return rows;
  }

  test("a graph resumes an archived approval with no other call", async () => {
    await archived("approval", "a refund, please");
    const agent = supportAgent(app.wrapped);
    await agent.answer("approval", "yes");
    expect(await agent.transcript("approval")).toEqual(["a refund, please", "Done: a refund, please (approval: yes)"]);
    expect(agent.ran).toEqual(["approve"]);
    expect(await lastWrapperWrite(app.context.db, "public")).toBeInstanceOf(Date);
  });

  test("many callers in several processes cause one restore", async () => {
    const { db, saver, context, agent } = app;
    const rows = await archived("popular");
    const earlier = await journalActions(context);
    const savers = [app.wrapped, wrap(saver, context), wrap(saver, context)];
    const config = agent.config("popular");
    const heads = savers.flatMap((one) =>
      Array.from({ length: 10 }, async (_, i) => (i % 2 ? one.getTuple(config) : (await collect(one.list(config)))[0])),
    );
    const ids = (await Promise.all(heads)).map((tuple) => tuple?.checkpoint.id);
    expect(ids).toEqual(Array(30).fill((await saver.getTuple(config))?.checkpoint.id ?? "none"));
    expect(await journalActions(context)).toEqual([...earlier, "restore"]);
    expect(await dumpRows(db, "public", "popular")).toEqual(rows);
  });

  test("more returning users than connections all get their threads", async () => {
    const ids = Array.from({ length: 12 }, (_, i) => `crowd-${i}`);
    await Promise.all(ids.map((id) => app.plain.say(id, id)));
    expect(await take(app.context, ids)).toBe(12);
    const agent = supportAgent(wrap(app.saver, app.context, { limits: { concurrency: 1 } }));
    expect((await Promise.all(ids.map(agent.transcript))).map(([first]) => first)).toEqual(ids);
  });

  test("a thread that cannot be restored fails every call and gains no row, until it can", async () => {
    const { db, context, agent, wrapped } = app;
    await archived("ruined");
    const path = pathOf(context, (await show(context, "ruined")).key);
    RUINS["a flipped byte"](path);
    const damaged = { code: "damaged" };
    const config = agent.config("ruined");
    await expect(agent.say("ruined", "anyone there?")).rejects.toMatchObject(damaged);
    await expect(collect(wrapped.list(config))).rejects.toMatchObject(damaged);
    await expect(wrapped.put(config, emptyCheckpoint(), START, {})).rejects.toMatchObject(damaged);
    expect(await dumpRows(db, "public", "ruined")).toEqual(NO_ROWS);

    RUINS["a flipped byte"](path);
    expect(await agent.transcript("ruined")).toHaveLength(2);
  });

  test("an empty reading is not believed if another process restored the thread just after it", async () => {
    await archived("late");
    afterNextRead(app.saver, () => restore(app.context, { threadIds: ["late"] }));
    expect(await app.agent.transcript("late")).toHaveLength(2);
  });

  test("a write waits for a commit that has already deleted the thread, then undoes it", async () => {
    const { context, saver, wrapped, plain } = app;
    await plain.say("commit", "hello");
    const head = await saver.getTuple(plain.config("commit"));
    let writing: Promise<unknown> | undefined;
    const checks = spyOnQueries();
    beforeStatement(STATEMENT.recordArchives, async () => {
      let ended = false;
      writing = wrapped.putWrites(head.config, [["notes", "late"]], "task").finally(() => (ended = true));
      await vi.waitUntil(() => ended || checks().filter((text) => /saver_call/.test(text)).length > 1, 20_000);
    });
    expect(await take(context, ["commit"])).toBe(1);
    await writing;
    expect(await saver.getTuple(head.config)).toMatchObject({ pendingWrites: [["task", "notes", "late"]] });
  });

  test.each(["new", "forgotten"])(
    "a %s id survives a sweep between its first writes and their checkpoint",
    async (id) => {
      const { context, saver, wrapped, agent } = app;
      if (id === "forgotten") await agent.say(id, "secret").then(() => wrapped.deleteThread(id));
      const first = emptyCheckpoint();
      await wrapped.getTuple(agent.config(id));
      await saver.putWrites(
        { configurable: { thread_id: id, checkpoint_id: first.id, checkpoint_ns: "" } },
        [["notes", 1]],
        "task",
      );
      expect(await take(context, [id])).toBe(1);
      await wrapped.put(agent.config(id), first, START, {});
      expect(await take(context, [id])).toBe(1);
      const history = await collect(wrapped.list(agent.config(id)));
      expect(history.map(({ checkpoint }) => checkpoint.id)).toEqual([first.id]);
      if (id === "new") expect(history[0].pendingWrites).toHaveLength(1);
    },
  );

  test("a trim of what a turn wrote after its thread was archived does not pass for a whole newest state", async () => {
    const { plain, agent, context } = app;
    await plain.say("fragment", "one");
    plain.hooks.draft = () => vi.waitUntil(() => take(context, ["fragment"]), 20_000);
    await plain.graph.invoke({ messages: ["two"] }, { ...plain.config("fragment"), durability: "sync" });
    plain.hooks.draft = undefined;
    expect(await take(context, ["fragment"], "trim")).toBe(1);
    expect(await agent.state("fragment")).toMatchObject({ notes: { first: "one" }, messages: { length: 4 } });
  });

  test("a subgraph's checkpoint that lands before its caller's is no new conversation", async () => {
    await archived("nested");
    const metadata = { ...START, parents: { "": emptyCheckpoint().id } };
    const config = { configurable: { thread_id: "nested", checkpoint_ns: "child:1" } };
    await app.saver.put(config, emptyCheckpoint(), metadata, {});
    expect(await take(app.context, ["nested"])).toBe(1);
    await app.wrapped.put(config, emptyCheckpoint(), metadata, {});
    expect((await app.plain.transcript("nested"))[0]).toBe("hello");
  });

  test("a conversation that an unwrapped saver began over an archive carries on", async () => {
    await archived("reused", "old");
    await app.plain.say("reused", "new");
    await app.agent.say("reused", "more");
    expect((await app.agent.transcript("reused")).filter((_, i) => i % 2 === 0)).toEqual(["new", "more"]);
  });

  test("a trimmed thread carries on as it is, and gets its history when that is asked for", async () => {
    const { context, agent, wrapped } = app;
    await agent.say("trimmed", "first");
    const { config: earlier } = await agent.graph.getState(agent.config("trimmed"));
    await agent.say("trimmed", "second");
    await take(context, ["trimmed"], "trim");
    await agent.say("trimmed", "third");
    expect(await agent.transcript("trimmed")).toHaveLength(6);
    expect(await show(context, "trimmed")).toMatchObject({ status: "trimmed" });

    expect(await collect(agent.graph.getStateHistory(agent.config("trimmed"), { limit: 1 }))).toHaveLength(1);
    expect(await show(context, "trimmed")).toMatchObject({ status: "trimmed" });

    expect((await agent.graph.getState(earlier)).values.messages).toHaveLength(2);
    expect(await take(context, ["trimmed"], "trim")).toBe(1);
    expect(await collect(wrapped.list(agent.config("trimmed")))).toHaveLength(12);
  });

  test("each call on a new or a live thread costs one more query on the saver's connection, and needs no store or other login", async () => {
    // In a shared database, an earlier test's wrapper would copy its journal entries in the middle of the count.
    const { db, saver, context } = await applicationWith();
    await init(context);
    await context.copier.finish();
    const wrapped = wrap(saver, context, {
      store: "file:///nowhere/at/all",
      databaseUrl: db.url.replace(/:[^:@]*@/, ":expired@"),
    });
    const agent = supportAgent(wrapped);
    await agent.transcript("warm-up");
    const spies = (["getTuple", "list", "put", "putWrites"] as const).map((method) => vi.spyOn(saver, method));
    const outer = (["getTuple", "list", "put", "putWrites"] as const).map((method) => vi.spyOn(wrapped, method));
    const queries = spyOnQueries(db.name);
    const ownQueries = () => queries("coldthread");
    await agent.say("counted", "a refund, please");
    await agent.answer("counted", "yes");
    await collect(agent.graph.getStateHistory(agent.config("counted")));

    const calls = outer.map((spy) => spy.mock.calls.length);
    expect(calls).not.toContain(0);
    expect(spies.map((spy) => spy.mock.calls.length)).toEqual(calls);
    expect(queries()).toEqual(
      Array(calls.reduce((a, b) => a + b)).fill(expect.stringMatching(/select coldthread.saver_call\(/)),
    );
    expect(ownQueries()).toEqual([]);
  });

  test("a write's call goes with its COMMIT, and its failure loses no write", async () => {
    const { agent, db } = app;
    await agent.say("combined", "one");
    const queries = spyOnQueries();
    agent.hooks.draft = () => db.admin("revoke execute on function coldthread.saver_call from app");
    await agent.graph.invoke({ messages: ["two"] }, { ...agent.config("combined"), durability: "sync" });
    agent.hooks.draft = undefined;
    expect(queries()).toContainEqual(expect.stringMatching(/^select coldthread.saver_call\(.*; COMMIT$/));
    expect(await collect(agent.graph.getStateHistory(agent.config("combined")))).toHaveLength(8);
  });

  test("a write whose call goes with its COMMIT has the archive put back under it", async () => {
    const { agent, wrapped, plain } = app;
    await agent.say("under", "one");
    const head = await wrapped.getTuple(agent.config("under"));
    expect(await take(app.context, ["under"])).toBe(1);
    await wrapped.putWrites(head.config, [["notes", "late"]], "task");
    expect(await plain.transcript("under")).toHaveLength(2);
  });

  test("it overrides every public method of the saver", () => {
    const methodsOf = (value: object): string[] =>
      value === Object.prototype
        ? []
        : [...Object.getOwnPropertyNames(value), ...methodsOf(Object.getPrototypeOf(value))];
    const own = Object.getOwnPropertyNames(Object.getPrototypeOf(app.wrapped));
    const left = methodsOf(Object.getPrototypeOf(app.saver)).filter(
      (name) => !name.startsWith("_") && !own.includes(name),
    );
    // `get` calls `getTuple`.
    expect(left).toEqual(["toJSON", "get"]);
  });

  test("the wrapper's query finds the thread by index", async () => {
    const client = await connect(app.db.adminUrl);
    await client.query(`begin; ${CATALOG_SQL.addManyThreads}`);
    await client.query("select coldthread.saver_call('public', 'unknown', '{}')");

    expect((await client.query(CATALOG_SQL.scansOfThreads)).rows).toEqual([{ seq_scan: 0, idx_scan: 1 }]);
  });

  test("it works in the saver's own schema, whatever its name", async () => {
    const schema = "Tenant 7's";
    const agent = supportAgent(wrap(await openSaver(app.db, schema), app.context));
    await agent.say("same-id", "in the tenant");
    await archived("same-id", "in public");
    expect(await archive(app.context, { ...EVERYTHING, schemas: [schema] })).toMatchObject({ archived: 1 });
    expect((await agent.transcript("same-id"))[0]).toBe("in the tenant");
    expect(await dumpRows(app.db, "public", "same-id")).toEqual(NO_ROWS);
  });

  test.skipIf(!hasServer("pgbouncer"))("it works through a pooler", async () => {
    await archived("pooled");
    const saver = await openSaver({ ownerUrl: throughPgbouncer(app.db.ownerUrl) });
    const agent = supportAgent(wrap(saver, app.context, { databaseUrl: throughPgbouncer(app.db.url) }));
    await agent.say("pooled", "again");
    expect(await agent.transcript("pooled")).toHaveLength(4);
  });

  test("it works where transactions default to SERIALIZABLE", async () => {
    await archived("strict");
    const databaseUrl = `${app.db.url}?options=-c%20default_transaction_isolation%3Dserializable`;
    const saver = await openSaver({ ownerUrl: databaseUrl.replace(app.db.url, app.db.ownerUrl) });
    expect(await supportAgent(wrap(saver, app.context, { databaseUrl })).transcript("strict")).toHaveLength(2);
  });

  test("settings that cannot work are refused", async () => {
    const { saver, context, agent } = app;
    const { databaseUrl, store } = context.settings;
    expect(() => rehydrating(new MemorySaver())).toThrow("needs a PostgresSaver");
    expect(() => rehydrating(saver, { env: {}, settings: { databaseUrl } })).toThrow("No store is set");
    expect(() => rehydrating(saver, { env: {}, settings: { store } })).toThrow("No database is set");
    expect(() => wrap(saver, context, { schema: "other" })).toThrow('uses the schema "public"');
    const elsewhere = wrap(saver, context, { databaseUrl: (await createDatabase()).url });
    await archived("elsewhere");
    await expect(elsewhere.getTuple(agent.config("elsewhere"))).rejects.toThrow("does not use the database");
  });
});

test("it makes the catalog for an unused store, so that no label is lost, and refuses to guess once the catalog is lost", async () => {
  const { db, saver, context, agent } = await applicationWith();
  await agent.say("a", "hello");
  expect(await lastWrapperWrite(context.db, "public")).toBeInstanceOf(Date);
  await archive(context, EVERYTHING);
  expect(await agent.transcript("a")).toHaveLength(2);

  await archive(context, EVERYTHING);
  await dropCatalog(db);
  for (const returning of [agent, supportAgent(wrap(saver, context))]) {
    await expect(returning.say("a", "again")).rejects.toMatchObject({ hint: expect.stringContaining("rebuild") });
  }
  expect(await dumpRows(db)).toEqual(NO_ROWS);
});

/** Returns the statements on the catalog since, or all that one application has sent. */
function spyOnQueries(database?: string) {
  const spy = vi.spyOn(pg.Client.prototype, "query");
  onCleanup(() => spy.mockRestore());
  return (application?: string) =>
    spy.mock.calls
      .filter(([text], i) => {
        const connection = spy.mock.contexts[i].connectionParameters;
        if (database && connection.database !== database) return false;
        return application ? connection.application_name === application : /coldthread\./.test(String(text));
      })
      .map(([text]) => String(text));
}
