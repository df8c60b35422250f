// What a backup undoes, or a delete marker hides, and a rebuild must not leave so.
import { cpSync, existsSync } from "node:fs";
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
  publishJournal,
  type RestoreReport,
  rebuild,
  restore,
  resume,
  revokeToken,
  type SettingsInput,
  show,
  UnavailableError,
} from "../../src/index.js";
import { forgottenKeyOf } from "../../src/store/layout.js";
import { versionedTarget } from "../store/helpers.js";
import { dropCatalog, hasCatalog, reopenIntents, STATEMENT } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { hold, release } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { ARCHIVE_KEY, aroundStore, beforeEachQuery, beforeStatement, failStore } from "../support/interference.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { ALICE, BOB, remember, site, sweep, trim } from "../support/people.js";
import { createDatabase, dumpRows, type TestDatabase } from "../support/postgres.js";
import { abandonUpload, cloneOf, copyOfStore, leavingUploads, onStoreOf } from "../support/recovery.js";
import { hasServer } from "../support/stores.js";

const ERASE = { reason: "asked", overrideRetention: true };

const EXPIRING = { retention: { keep: "0s", thenDelete: true, grace: "0s" } } as const;

type Application = Awaited<ReturnType<Awaited<ReturnType<typeof site>>["app"]>>;

async function column(db: TestDatabase, query: string) {
  return (await db.query(query)).map((row) => Object.values(row)[0]);
}

async function firstWords(db: TestDatabase) {
  return (await supportAgent(await openSaver(db)).transcript("a"))[0];
}

/** Takes a backup, does `meanwhile` in the original, and returns the backup as the database. */
async function backupBefore(
  db: TestDatabase,
  original: Context,
  meanwhile: () => Promise<unknown>,
  settings: SettingsInput = {},
) {
  const backup = await cloneOf(db);
  await meanwhile();
  await publishJournal(original);
  return { backup, context: onStoreOf(original, backup, settings) };
}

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

test("a chat that was forgotten after the backup leaves Postgres again, but not one that a sweep only found gone", async () => {
  const { db, agent } = await databaseWith("deleted", "lost", "other");
  const original = testContext(db);
  await trim(original, "lost");
  let before = await dumpRows(db);
  // Whatever the settings say by now, a rebuild erases nothing that was only forgotten.
  const erasing = { retention: { onForget: "erase" } } as const;
  const meanwhile = async () => {
    await agent.say("deleted", "a turn that the backup lacks");
    before = await dumpRows(db);
    await forget(original, "deleted");
    await agent.graph.checkpointer.deleteThread("lost");
    expect(await idleSweep(original)).toMatchObject({ forgotten: 1 });
  };
  const { backup, context } = await backupBefore(db, original, meanwhile, erasing);

  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [expect.stringContaining('"lost"')] });
  expect(await column(backup, "select distinct thread_id from checkpoints order by 1")).toEqual(["lost", "other"]);
  await restore(context, { threadIds: ["deleted"], evenIfForgotten: true });
  expect(await dumpRows(backup)).toEqual(before);
});

describe("a backup's deleted chat, whose id has a later one", () => {
  async function backupOfDeleted(afterwards = async (_: Context, __: Application) => {}) {
    const { db, context: original, app } = await site();
    const application = await app();
    await application.say("a", "to be deleted");
    const { backup, context } = await backupBefore(db, original, async () => {
      await forget(original, "a");
      await application.say("a", "a later chat");
      await sweep(original);
      await afterwards(original, application);
    });
    return { original, backup, context };
  }

  test("gives way to it, and it stays through the next rebuild and sweep", async () => {
    const { backup, context } = await backupOfDeleted();
    for (const _round of [1, 2]) {
      expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
      expect(await firstWords(backup)).toContain("a later chat");
      expect(await show(context, "a")).toMatchObject({ status: "live" });
    }
    await archive(context, EVERYTHING);
    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    await restore(context, { all: true });
    expect(await firstWords(backup)).toContain("a later chat");
  });

  test("gives way to it though its user has returned to it", async () => {
    const { backup, context } = await backupOfDeleted(async (_, { say }) => void (await say("a", "again")));
    expect(await rebuild(context)).toMatchObject({ problems: [] });
    expect(await firstWords(backup)).toContain("a later chat");
  });

  test("gives way to it though it was deleted too, and asked back", async () => {
    const { backup, context } = await backupOfDeleted(async (original) => {
      await forget(original, "a");
      await restore(original, { threadIds: ["a"], evenIfForgotten: true });
    });
    await rebuild(context);
    expect(await firstWords(backup)).toContain("a later chat");
  });

  test("gives way to it when the same backup is restored again, and when the database is then lost", async () => {
    const { original, backup, context } = await backupOfDeleted();
    const again = await cloneOf(backup);
    await rebuild(context);
    await publishJournal(context);
    const empty = await createDatabase();
    await openSaver(empty);
    for (const db of [again, empty]) {
      const next = onStoreOf(original, db);
      expect(await rebuild(next, { acceptFork: db === again })).toMatchObject({ problems: [], notices: [] });
      await restore(next, { all: true });
      expect(await firstWords(db)).toContain("a later chat");
    }
  });

  test("leaves Postgres though a sweep only found the later one gone", async () => {
    const { backup, context } = await backupOfDeleted(async (original, { say, bare }) => {
      await say("a", "again");
      await trim(original, "a");
      await bare.graph.checkpointer.deleteThread("a");
      await idleSweep(original);
    });
    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    expect(await firstWords(backup)).toBeUndefined();
  });

  test("stays forgotten beside it if its copy failed", async () => {
    const { original, backup, context } = await backupOfDeleted();
    const failing = onStoreOf(original, backup);
    await failStore(failing, "upload", /\/000004-/);
    expect(await rebuild(failing)).toMatchObject({ problems: [{ threadId: "a" }] });
    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    expect(await show(context, "a")).toMatchObject({ status: "live" });
  });

  test("hides it if its restore failed, and the next rebuild names the way back", async () => {
    const { original, backup, context } = await backupOfDeleted();
    const { key: laterKey, generation } = await show(original, "a");
    const failing = onStoreOf(original, backup);
    await aroundStore(failing, "download", ARCHIVE_KEY, async (download, key) => {
      if (key === laterKey && (await dumpRows(backup)).checkpoints.length === 0) throw new Error("out of reach");
      return download();
    });
    expect(await rebuild(failing)).toMatchObject({ problems: [{ threadId: "a" }] });

    const remedy = `--generation ${generation} and --even-if-forgotten`;
    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [expect.stringContaining(remedy)] });
    await restore(context, { threadIds: ["a"], generation, evenIfForgotten: true });
    expect(await firstWords(backup)).toContain("a later chat");
    await forget(context, "a");
    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  });
});

test("a deleted chat that a rebuild forgot again, and that was then asked back, stays", async () => {
  const { db } = await databaseWith("a");
  const original = testContext(db);
  const { backup, context } = await backupBefore(db, original, () => forget(original, "a"));
  await rebuild(context);
  await restore(context, { threadIds: ["a"], evenIfForgotten: true });
  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  expect(await column(backup, "select distinct thread_id from checkpoints")).toEqual(["a"]);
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

test("a shallow saver's new chat under a forgotten id stays, and its old chat does not", async () => {
  const db = await loadCorpus("python-shallow");
  const original = testContext(db);
  const IDS = "select distinct thread_id from checkpoints order by 1";
  const [deleted, reused, ...others] = await column(db, IDS);
  const { backup, context } = await backupBefore(db, original, async () => {
    for (const id of [deleted, reused]) await forget(original, id);
  });
  // That saver, which only Python has, overwrites a thread's one checkpoint.
  await backup.query(
    "update checkpoints set checkpoint = checkpoint || jsonb_build_object('id', $2::text, 'ts', now()) where thread_id = $1",
    [reused, "1f1f0000-0000-6000-8000-000000000000"],
  );

  const { problems, notices } = await rebuild(context);
  expect(await column(backup, IDS)).toEqual([reused, ...others]);
  expect({ problems, notices }).toEqual({ problems: [], notices: [expect.stringContaining(reused)] });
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

test("so does one whose archive has expired since, but not a later chat under such an id, nor one that was asked back", async () => {
  const { db, agent } = await databaseWith("deleted", "trimmed", "reused", "asked back");
  const original = testContext(db, EXPIRING);
  await forget(original, "reused");
  await expire(original);
  await agent.say("reused", "a new chat");
  await trim(original, "trimmed");
  const { backup, context } = await backupBefore(db, original, async () => {
    for (const id of ["deleted", "trimmed", "asked back"]) await forget(original, id);
    await restore(original, { threadIds: ["asked back"], evenIfForgotten: true });
    await archive(original, { ...EVERYTHING, threadIds: ["asked back"] });
    await expire(original);
    expect(await archiveKeys(original)).toEqual([]);
  });

  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  expect(await column(backup, "select distinct thread_id from checkpoints order by 1")).toEqual([
    "asked back",
    "reused",
  ]);
  expect(await show(context, "deleted")).toMatchObject({ status: "forgotten" });
});

test.for(["archive", "trim"] as const)(
  "a new chat under a deleted id survives a sweep's %s in mid-rebuild",
  async (mode) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db);
    await forget(context, "a");
    await agent.say("a", "a new chat");
    const sweeper = onStoreOf(context, db);
    const seen = beforeStatement(/^select where coldthread.started_anew/, () =>
      archive(sweeper, { ...EVERYTHING, mode }),
    );

    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    expect(seen.fired).toBe(true);
    expect(await show(context, "a")).toMatchObject({ generation: 2, status: mode === "trim" ? "trimmed" : "archived" });
  },
);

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

test("an expired archive that an older store has again is destroyed again", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  expect(await expire(context)).toMatchObject({ expired: 1 });
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });

  expect(await rebuild(context)).toMatchObject({ problems: [] });
  expect(await archiveKeys(context)).toEqual([]);
});

test("nor can it be restored in mid-rebuild", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  await expire(context);
  await idleSweep(context);
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });
  let restored: RestoreReport | undefined;
  beforeEachQuery(context, /^delete from coldthread.intents .* 'pending'/, async () => {
    restored ??= await restore(onStoreOf(context, db), { threadIds: ["a"] });
  });

  expect(await rebuild(context)).toMatchObject({ adopted: 0, problems: [] });
  expect([restored?.restored, await agent.transcript("a")]).toMatchObject([0, []]);
});

test.for(["copy", "trim", "archive"] as const)(
  "nor does it pass for the newest, after the %s of a later chat under its id",
  async (mode) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db, EXPIRING);
    await forget(context, "a");
    await agent.say("a", "deleted too");
    await forget(context, "a");
    const older = copyOfStore(context);
    expect(await expire(context)).toMatchObject({ expired: 2 });
    await agent.say("a", "a later chat");
    await archive(context, { ...EVERYTHING, mode });
    const { status, generation, key } = await show(context, "a");
    cpSync(new URL(older), pathOf(context, ""), { recursive: true });

    expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
    expect(await show(context, "a")).toMatchObject({ status, generation, key });
    expect(await archiveKeys(context)).toEqual([key]);
    await restore(context, { all: true });
    expect(await agent.transcript("a")).toMatchObject({ 0: expect.stringContaining("a later chat") });
  },
);

test("nor does an expired archive that nobody had deleted, of a higher generation", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await archive(context, EVERYTHING);
  await agent.say("a", "another chat");
  await archive(context, EVERYTHING);
  const older = copyOfStore(context);
  expect(await expire(context)).toMatchObject({ expired: 2 });
  await agent.say("a", "a later chat");
  await archive(context, EVERYTHING);
  cpSync(new URL(older), pathOf(context, ""), { recursive: true });

  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  await restore(context, { all: true });
  expect(await firstWords(db)).toContain("a later chat");
});

test.for(["a backup", "a failed removal"])(
  "a deleted chat keeps its mark, though %s still has an expired archive of its generation",
  async (cause) => {
    const { db, agent } = await databaseWith("a");
    const original = testContext(db);
    const expiring = onStoreOf(original, db, EXPIRING);
    await archive(expiring, EVERYTHING);
    if (cause === "a failed removal") await failStore(expiring, "destroy", /threads/);
    const { context } = await backupBefore(db, original, async () => {
      await expire(expiring);
      await agent.say("a", "deleted");
      await forget(original, "a");
    });
    const { key, generation } = await show(original, "a");
    await (cause === "a backup" ? rebuild(context) : idleSweep(original));

    expect([generation, await archiveKeys(original)]).toEqual([1, [key]]);
    expect(existsSync(pathOf(context, forgottenKeyOf(key)))).toBe(true);
  },
);

test("a generation that outlasts the current one stays forgotten, though the expiry could not mark it", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  const expiring = onStoreOf(context, db, EXPIRING);
  await archive(context, EVERYTHING);
  await agent.say("a", "another chat");
  await archive(expiring, EVERYTHING);
  await failStore(expiring, "upload", /forgotten/);
  await expect(expire(expiring)).rejects.toThrow(UnavailableError);

  await dropCatalog(db);
  await rebuild(context);
  await expire(expiring).catch(() => {});
  expect(await show(context, "a")).toMatchObject({ status: "forgotten", generation: 1 });
});

test.for([false, true])(
  "an older store's upload does not outlast an erasure that followed its thread's expiry, unless held: %s",
  async (held) => {
    const { db, agent } = await databaseWith("a");
    const context = testContext(db, EXPIRING);
    await archive(context, { ...EVERYTHING, mode: "copy" });
    await agent.say("a", "more");
    await abandonUpload(context, "a");
    const upload = (await archiveKeys(context)).at(-1);
    const older = copyOfStore(context);
    await archive(context, EVERYTHING);
    await db.admin("update coldthread.intents set expires_at = now() - interval '2 days'");
    await idleSweep(context);
    await expire(context);
    await agent.say("a", "a later chat");
    expect(await eraseAll(context, { ...ERASE, threadIds: ["a"] })).toMatchObject({ outcome: "erased" });
    await agent.say("a", "a third chat");
    if (held) await hold(context, "a");

    const putBack = testContext(db, { store: older });
    await rebuild(putBack);
    expect(await archiveKeys(putBack)).toEqual(held ? [upload] : []);
  },
);

test("a sweep does not commit a chat that was erased meanwhile, under the id of a deleted and expired one", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db, EXPIRING);
  await forget(context, "a");
  await expire(context);
  await agent.say("a", "a secret");
  beforeEachQuery(context, STATEMENT.recordIntents, () =>
    eraseAll(onStoreOf(context, db), { ...ERASE, threadIds: ["a"] }),
  );

  expect(await archive(context, { ...EVERYTHING, mode: "copy" })).toMatchObject({ archived: 0 });
  expect(await archiveKeys(context)).toEqual([]);
});

test("a chat that was copied under a deleted one's id stays, though the catalog that knew is lost", async () => {
  const { db } = await databaseWith("a", "b");
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await forget(context, "a");
  await restore(context, { threadIds: ["b"], as: "a" });
  await archive(context, EVERYTHING);
  await dropCatalog(db);
  await rebuild(context);
  await restore(context, { all: true });

  expect(await rebuild(context)).toMatchObject({ problems: [], notices: [] });
  expect(await firstWords(db)).toBeDefined();
});

test("an archive that is only past its date is restored, though a rebuild still waits for another", async () => {
  const { db } = await databaseWith("a", "cold");
  const context = testContext(db, { retention: { keep: "0s" } });
  await archive(context, EVERYTHING);
  await failStore(context, "download", new RegExp((await show(context, "cold")).key), new NotReadyError("cold"));
  await dropCatalog(db);

  expect(await rebuild(context)).toMatchObject({ inService: false });
  expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ restored: 1 });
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
