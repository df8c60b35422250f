import { DeleteObjectCommand } from "@aws-sdk/client-s3";
import { Annotation, Command, interrupt, START, StateGraph } from "@langchain/langgraph";
import { describe, expect, test } from "vitest";
import {
  addToken,
  archive,
  type Context,
  eraseAll,
  expire,
  forget,
  init,
  listTokens,
  NotReadyError,
  pause,
  placeHold,
  rebuild,
  restore,
  resume,
  revokeToken,
  show,
  UnavailableError,
} from "../../src/index.js";
import { versionedTarget } from "../store/helpers.js";
import { dropCatalog, hasCatalog, reopenIntents, STATEMENT } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { hold, release } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { ARCHIVE_KEY, aroundStore, beforeStatement, failStore } from "../support/interference.js";
import { archiveKeys } from "../support/objects.js";
import { ALICE, BOB, remember, site, sweep, trim } from "../support/people.js";
import { createDatabase, dumpRows, type TestDatabase } from "../support/postgres.js";
import { abandonUpload, leavingUploads, onStoreOf } from "../support/recovery.js";
import { hasServer } from "../support/stores.js";
import { backupBefore, column, ERASE, EXPIRING } from "./support.js";

test("a token that was revoked after the backup stays revoked, and a later one of its name stays valid", async () => {
  const { db } = await databaseWith();
  const original = testContext(db);
  const add = (name: string) => addToken(original, { name, roles: ["admin"] });
  for (const name of ["leaked", "replaced", "sound"]) await add(name);
  await revokeToken(original, "replaced");
  await add("replaced");
  const { context } = await backupBefore(db, original, () => revokeToken(original, "LEAKED"));

  await rebuild(context);
  const valid = (await listTokens(context)).filter(({ revokedAt }) => !revokedAt);
  expect(valid.map(({ name }) => name)).toEqual(["replaced", "sound"]);
});

describe("a backup's rows that their erasure did not see", () => {
  async function backupOfUnseen(laterChat?: "archive" | "trim") {
    const { db, agent, saver } = await databaseWith("a");
    const original = testContext(db);
    await archive(original, { ...EVERYTHING, mode: "copy" });
    await saver.deleteThread("a");
    await agent.say("a", "a secret");
    return backupBefore(db, original, async () => {
      await saver.deleteThread("a");
      await eraseAll(original, { ...ERASE, threadIds: ["a"] });
      if (!laterChat) return;
      await agent.say("a", "a later chat");
      await archive(original, { ...EVERYTHING, mode: laterChat });
    });
  }

  test("are named if a hold has archived them since, and not taken for the later chat", async () => {
    const { context } = await backupOfUnseen("archive");
    await pause(context, "incident");
    await rebuild(context);
    await hold(context, "a");
    await release(context, "a");
    await resume(context);
    expect(await rebuild(context)).toMatchObject({
      problems: [{ message: expect.stringContaining("archived since") }],
    });
  });

  test.for(["archive", "trim"] as const)("give way to a later chat's %s after a paused rebuild", async (mode) => {
    const { backup, context } = await backupOfUnseen(mode);
    await pause(context, "incident");
    expect(await rebuild(context)).toMatchObject({
      problems: [{ message: expect.stringContaining("was erased") }, {}],
    });
    await resume(context);
    expect(await rebuild(context)).toMatchObject({ problems: [], erasedAgain: 1 });
    if (mode === "archive") await restore(context, { all: true });
    expect(await supportAgent(await openSaver(backup)).transcript("a")).toMatchObject({
      0: expect.stringContaining("a later chat"),
      length: 2,
    });
  });

  test("are named if the backup has no catalog", async () => {
    const { backup, context } = await backupOfUnseen();
    await dropCatalog(backup);
    expect(await rebuild(context)).toMatchObject({ notices: [expect.stringContaining("has rows from before that")] });
  });
});

describe("an erased id that is in use again", () => {
  const erasure = { tables: [{ name: "runs" }] };

  async function erasedAfterBackup() {
    const { db, agent } = await databaseWith("reused");
    await db.query("create table runs (thread_id text, input text); grant all on runs to public");
    const original = testContext(db, { erasure });
    await archive(original, { ...EVERYTHING, mode: "copy" });
    const erase = () => eraseAll(original, { ...ERASE, threadIds: ["reused"] });
    return { db, agent, original, erase };
  }

  test("keeps its table rows when the catalog is lost, and is named", async () => {
    const { db, original, erase } = await erasedAfterBackup();
    await erase();
    await db.query("insert into runs values ('reused', 'queued')");
    await db.admin("drop schema coldthread cascade");

    const { problems, notices } = await rebuild(onStoreOf(original, db, { erasure }));
    expect(await column(db, "select input from runs")).toEqual(["queued"]);
    expect({ problems, notices }).toEqual({ problems: [], notices: [expect.stringContaining('"reused"')] });
  });

  test.each(["table rows", "checkpoints"])("keeps a cold archive when a backup has its old %s", async (old) => {
    const { db, agent, original, erase } = await erasedAfterBackup();
    if (old === "table rows") {
      await db.query("insert into runs values ('reused', 'old')");
      await archive(original, EVERYTHING);
    }
    let rows: unknown;
    const meanwhile = async () => {
      await erase();
      await agent.say("reused", "a new conversation");
      rows = await dumpRows(db);
      await archive(original, EVERYTHING);
    };
    const { backup, context } = await backupBefore(db, original, meanwhile, { erasure });
    const keys = await archiveKeys(original);

    const thaw = await failStore(context, "download", ARCHIVE_KEY, new NotReadyError("It is in cold storage"));
    expect(await rebuild(context)).toMatchObject({ cold: 1 });
    expect(await archiveKeys(context)).toEqual(keys);
    thaw();
    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
    await restore(context, { threadIds: ["reused"] });
    expect(await dumpRows(backup)).toEqual(rows);
  });
});

describe("the upload of a killed sweep", () => {
  test.for(["new", "trimmed", "restored"])("does not bring back a %s chat that was deleted since", async (kind) => {
    const { db, agent } = await databaseWith("a", "kept");
    const context = testContext(db);
    if (kind !== "new") await archive(context, { ...EVERYTHING, mode: "trim" });
    if (kind === "restored") await restore(context, { all: true });
    for (const id of ["a", "kept"]) await agent.say(id, "more");
    for (const id of ["a", "kept"]) await abandonUpload(context, id);
    await (await openSaver(db)).deleteThread("a");
    beforeStatement(/and sha256 = ''/, () => Promise.reject(new Error("killed")));
    await expect(rebuild(context)).rejects.toThrow("killed");

    expect(await rebuild(context)).toMatchObject({ problems: [] });
    await restore(context, { all: true });
    expect([await agent.transcript("a"), await agent.transcript("kept")]).toMatchObject([[], { length: 4 }]);
    expect(await archive(context)).toMatchObject({ forgotten: 1 });
  });

  test.for(["archive", "trim"] as const)("does not undo a later %s that reused an earlier archive", async (mode) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db);
    await agent.say("a", "more");
    const rows = await dumpRows(db);
    await archive(context, EVERYTHING);
    await restore(context, { all: true });
    const mend = await failStore(context, "download", /000001-.*zst/);
    await abandonUpload(context, "a");
    mend();
    await archive(context, { ...EVERYTHING, mode });

    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
    expect(await show(context, "a")).toMatchObject({ status: mode === "trim" ? "trimmed" : "archived" });
    await restore(context, { all: true });
    expect(await dumpRows(db)).toEqual(rows);
  });

  test.for(["before", "after"])(
    "begun %s the backup, does not outlast its chat's deletion and expiry",
    async (when) => {
      const { db, agent } = await databaseWith("a");
      const original = testContext(db, EXPIRING);
      await init(original);
      if (when === "before") await abandonUpload(original, "a");
      const threadId = when === "before" ? "a" : "b";
      await agent.say("a", "more");
      const { backup, context } = await backupBefore(db, original, async () => {
        if (when === "after") await agent.say("b", "hello").then(() => abandonUpload(original, "b"));
        await forget(original, threadId);
        await expire(original);
      });

      expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [], notices: [] });
      await restore(context, { all: true });
      expect(await column(backup, "select distinct thread_id from checkpoints")).not.toContain(threadId);
    },
  );

  test("does not bring back a deleted chat that had an archived one's id", async () => {
    const { db, agent, saver } = await databaseWith("a");
    const context = testContext(db);
    await archive(context, EVERYTHING);
    await agent.say("a", "a second chat");
    await abandonUpload(context, "a");
    await saver.deleteThread("a");

    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
    await restore(context, { all: true });
    expect(await agent.transcript("a")).toEqual([]);
  });

  test("or of a killed rebuild does not keep a chat whose deletion only the journal has", async () => {
    const { db } = await databaseWith("a");
    const original = testContext(db, EXPIRING);
    await init(original);
    const { backup, context } = await backupBefore(db, original, () =>
      forget(original, "a").then(() => expire(original)),
    );
    beforeStatement(STATEMENT.tryThreadLocks, () => Promise.reject(new Error("killed")));
    expect((await leavingUploads(context, () => rebuild(context))).problems).toHaveLength(1);
    await reopenIntents(context);

    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
    expect(await column(backup, "select thread_id from checkpoints")).toEqual([]);
  });

  test("does not hide a new chat under a deleted id", async () => {
    const { context, app } = await site();
    const { say, transcript } = await app();
    await say("a", "hello");
    await forget(context, "a");
    await say("a", "a new chat");
    await abandonUpload(context, "a");

    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [], notices: [] });
    expect(await transcript("a")).toHaveLength(2);
  });

  test("is not adopted if its sweep gives it up in mid-rebuild", async () => {
    const { db } = await databaseWith("a");
    const context = testContext(db);
    await abandonUpload(context, "a");
    await aroundStore(context, "download", ARCHIVE_KEY, (run) =>
      db.admin("update coldthread.intents set state = 'doomed'").then(run),
    );

    expect(await rebuild(context)).toMatchObject({ adopted: 0, problems: [] });
  });
});

describe("a backup that waits on the first of two questions", () => {
  const State = Annotation.Root({ answers: Annotation<string[]>({ reducer: (a, b) => [...a, ...b] }) });
  const ask =
    (...questions: string[]) =>
    () => ({ answers: questions.map((question) => `${question} ${interrupt(question)}`) });
  const inSubgraph = new StateGraph(State)
    .addSequence({ first: ask("Sure?"), second: ask("Really?") })
    .addEdge(START, "first")
    .compile();
  const ASKERS = { "one node": ask("Sure?", "Really?"), "a subgraph": inSubgraph };
  const config = { configurable: { thread_id: "a" } };

  async function rebuiltAfter(asker: keyof typeof ASKERS, answers: string[]) {
    const graphOn = async (db: TestDatabase) =>
      new StateGraph(State)
        .addNode("ask", ASKERS[asker])
        .addEdge(START, "ask")
        .compile({ checkpointer: await openSaver(db) });
    const db = await createDatabase();
    const [original, graph] = [testContext(db), await graphOn(db)];
    await graph.invoke({ answers: [] }, config);
    await init(original);
    const { backup, context } = await backupBefore(db, original, async () => {
      for (const resume of answers) await graph.invoke(new Command({ resume }), config);
      await archive(original, EVERYTHING);
    });
    return { context, report: await rebuild(context), graph: await graphOn(backup) };
  }

  test.for(["one node", "a subgraph"] as const)("of %s is not mixed with an archive at the second", async (asker) => {
    const { context, report, graph } = await rebuiltAfter(asker, ["lost"]);
    expect(report).toMatchObject({ forked: 1, problems: [{ exitCode: 4, threadId: "a" }] });
    await archive(context, EVERYTHING);
    await restore(context, { threadIds: ["a"] });

    expect((await graph.getState(config)).tasks[0].interrupts).toMatchObject([{ value: "Sure?" }]);
    await graph.invoke(new Command({ resume: "no" }), config);
    expect(await graph.invoke(new Command({ resume: "yes" }), config)).toEqual({
      answers: ["Sure? no", "Really? yes"],
    });
  });

  test.for(["one node", "a subgraph"] as const)("of %s gets an archive that has both answers", async (asker) => {
    const { report, graph } = await rebuiltAfter(asker, ["no", "yes"]);

    expect(report).toMatchObject({ merged: 1, problems: [] });
    expect(await graph.getState(config)).toMatchObject({ next: [], values: { answers: ["Sure? no", "Really? yes"] } });
  });
});

test("a rebuild is not finished until a thread that was begun and trimmed after the backup has its rows", async () => {
  const { db, agent } = await databaseWith("old");
  const original = testContext(db);
  await init(original);
  const { backup, context } = await backupBefore(db, original, () =>
    agent.say("a", "hello").then(() => trim(original, "a")),
  );
  let reads = 0;
  await aroundStore(context, "download", ARCHIVE_KEY, (run) =>
    ++reads === 2 ? Promise.reject(new UnavailableError("down")) : run(),
  );

  expect(await rebuild(context)).toMatchObject({ inService: false, problems: [{ threadId: "a", retryable: true }] });
  expect(await rebuild(context)).toMatchObject({ inService: true, merged: 1 });
  expect(await column(backup, "select distinct thread_id from checkpoints")).toContain("a");
});

test.for(["an upload", "an older archive"])(
  "an erasure that found only %s takes the backup's rows too",
  async (left) => {
    const { db, agent, saver } = await databaseWith("a");
    const original = testContext(db);
    await (left === "an upload" ? abandonUpload(original, "a") : archive(original, { ...EVERYTHING, mode: "copy" }));
    await agent.say("a", "more");
    const { backup, context } = await backupBefore(db, original, async () => {
      await saver.deleteThread("a");
      expect(await eraseAll(original, { ...ERASE, threadIds: ["a"] })).toMatchObject({ outcome: "erased" });
    });

    expect(await rebuild(context)).toMatchObject({ problems: [], erasedAgain: 1 });
    expect(await column(backup, "select thread_id from checkpoints")).toEqual([]);
  },
);

describe("an erased chat that a backup has", () => {
  const holdOn = (context: Context, where: Record<string, string>) =>
    placeHold(context, { where, case: "LIT-1", reason: "court order" });

  async function erasedSince({ labels = ALICE as object, reused = false, before = BOB, after = BOB }) {
    const { db, context: original, app } = await site();
    const { say } = await app();
    await say("his", "hello", BOB);
    await say("hers", "my secret", labels);
    await sweep(original, "hers");
    await restore(original, { threadIds: ["hers"] });
    await holdOn(original, before);
    const { backup, context } = await backupBefore(db, original, async () => {
      const request = { ...ERASE, threadIds: ["hers"], unrelatedTo: ["LIT-1"] };
      expect(await eraseAll(original, request)).toMatchObject({ outcome: "erased" });
      if (reused) await say("hers", "a new chat").then(() => sweep(original, "hers"));
      if (after !== before) await holdOn(original, after);
    });
    const report = await rebuild(context);
    const left = await backup.admin(
      "select thread_id from checkpoints union select thread_id from coldthread.live_threads",
    );
    return { report, left: left.map(({ thread_id }) => thread_id).sort() };
  }

  test.for([
    ["an earlier hold", { labels: {} }],
    ["an earlier hold, though its id has a new archive", { labels: {}, reused: true }],
    ["a later hold on someone else", { after: { user_id: "carol" } }],
  ] as const)("is not kept by %s", async ([, how]) => {
    expect(await erasedSince(how)).toMatchObject({ report: { problems: [], erasedAgain: 1 }, left: ["his"] });
  });

  test.for([
    ["its owner", { after: ALICE }],
    ["whoever may own it", { labels: {}, after: ALICE }],
    ["whoever may own it, though its id has a new archive", { labels: {}, after: ALICE, reused: true }],
  ] as const)("is kept by a later hold on %s", async ([, how]) => {
    const { report, left } = await erasedSince(how);
    expect([report.problems[0], left]).toMatchObject([{ exitCode: 4, threadId: "hers" }, ["hers", "his"]]);
  });
});

describe("an erasure that the backup has missed", () => {
  const erasure = {
    store: [
      ["memories", "{user_id}", "{tenant}"],
      ["memories", "{user_id}"],
    ],
    tables: [{ name: "runs" }],
  };
  const ITEMS = "select namespace_path || '/' || key from store order by namespace_path, key";

  async function afterErasure() {
    const { db, context: original, app } = await site({ erasure });
    const { say } = await app();
    const memory = await remember(db);
    await db.query("create table runs (thread_id text, input text); grant all on runs to public");
    const run = async (id: string, labels: object) => {
      await db.query("insert into runs values ($1, 'my secret')", [id]);
      await say(id, "my secret", labels);
    };
    await run("reused", BOB);
    await eraseAll(original, { ...ERASE, threadIds: ["reused"] });
    await db.query("insert into runs values ('reused', 'queued')");
    for (const id of ["archived", "live"]) await run(id, ALICE);
    await run("his", BOB);
    await sweep(original, "archived", "his");
    const eraseHer = async () =>
      expect(await eraseAll(original, { ...ERASE, where: ALICE })).toMatchObject({ outcome: "erased" });
    return { memory, ...(await backupBefore(db, original, eraseHer, { erasure })) };
  }

  test("takes the person's items and table rows again, and nothing newer", async () => {
    const { backup, context } = await afterErasure();
    const { put } = await remember(backup, "returned");
    await put("memories", "alice");
    const later = await column(backup, "select count(*)::int from returned.store");

    expect(await rebuild(context)).toMatchObject({ problems: [], erasedAgain: 2 });
    expect(await column(backup, ITEMS)).toEqual(["memories:alice2/iban", "memories:bob/iban"]);
    expect(await column(backup, "select count(*)::int from returned.store")).toEqual(later);
    expect(await column(backup, "select thread_id from runs order by 1")).toEqual(["his", "reused"]);
    expect(await rebuild(context)).toMatchObject({ problems: [], erasedAgain: 0, notices: [] });
  });

  test("keeps an item that came back and was written to since, and says so", async () => {
    const { backup, context } = await afterErasure();
    await backup.query(`update store set value = '"New."' where namespace_path = 'memories:alice'`);

    expect((await rebuild(context)).problems).toEqual([
      expect.objectContaining({ code: "refused", message: expect.stringContaining("used since: 1") }),
    ]);
    expect(await column(backup, ITEMS)).toEqual(["memories:alice/iban", "memories:alice2/iban", "memories:bob/iban"]);
  });

  test("says so while a pause or a hold keeps the items", async () => {
    const { backup, context } = await afterErasure();
    const before = await column(backup, ITEMS);
    const refusal = { code: "refused", message: expect.stringContaining("long-term store have come back") };
    await pause(context, "incident");
    expect((await rebuild(context)).problems).toContainEqual(expect.objectContaining(refusal));
    await hold(context, { where: ALICE });
    await resume(context);
    expect((await rebuild(context)).problems).toContainEqual(expect.objectContaining(refusal));
    expect(await column(backup, ITEMS)).toEqual(before);
    await release(context, { where: ALICE });
    await rebuild(context);
    expect(await column(backup, ITEMS)).toEqual(["memories:alice2/iban", "memories:bob/iban"]);
  });
});

for (const server of ["minio", "seaweedfs"] as const) {
  test.skipIf(!hasServer(server))(`on ${server}, an archive behind a delete marker stops a rebuild`, async () => {
    const [{ db }, target] = await Promise.all([databaseWith("hidden", "other"), versionedTarget(server)]);
    const original = testContext(db, { store: target.url }, target.env);
    await archive(original, EVERYTHING);
    const object = { Bucket: target.bucket, Key: `${target.prefix}/${(await show(original, "hidden")).key}` };
    const { VersionId } = await target.client.send(new DeleteObjectCommand(object));

    const empty = await createDatabase();
    const context = testContext({ url: empty.ownerUrl }, { store: target.url }, target.env);
    await expect(rebuild(context)).rejects.toMatchObject({
      code: "refused",
      message: expect.stringContaining("threads/"),
    });
    expect(await hasCatalog(empty)).toBe(false);
    expect(await rebuild(context, { partial: true })).toMatchObject({ adopted: 1 });
    await target.client.send(new DeleteObjectCommand({ ...object, VersionId }));
    expect(await rebuild(context)).toMatchObject({ adopted: 1, problems: [] });
  });
}
