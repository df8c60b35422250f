import { describe, expect, test } from "vitest";
import { archive, type Context, expire, forget, publishJournal, rebuild, restore, show } from "../../src/index.js";
import { dropCatalog } from "../support/catalog.js";
import { EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { databaseWith, openSaver } from "../support/conversations.js";
import { loadCorpus } from "../support/corpus.js";
import { ARCHIVE_KEY, aroundStore, beforeStatement, failStore } from "../support/interference.js";
import { archiveKeys } from "../support/objects.js";
import { site, sweep, trim } from "../support/people.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { cloneOf, onStoreOf } from "../support/recovery.js";
import { backupBefore, column, EXPIRING, firstWords } from "./support.js";

type Application = Awaited<ReturnType<Awaited<ReturnType<typeof site>>["app"]>>;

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

test("a deleted chat leaves Postgres again though its archive has expired, but not a later chat under such an id, nor one that was asked back", async () => {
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
