import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import {
  archive,
  drill,
  exportBundle,
  extend,
  forget,
  openFolderSink,
  pause,
  reindex,
  replay,
  restore,
  resume,
  UsageError,
  verify,
  verifyBundle,
} from "../../src/index.js";
import { versionedTarget } from "../store/helpers.js";
import { newKey } from "../support/age.js";
import { intendedKeys, STATEMENT, standings } from "../support/catalog.js";
import { DAY, EVERYTHING, idleSweep, testContext } from "../support/coldthread.js";
import { eraseNow, hold, release } from "../support/compliance.js";
import { ARCHIVE_KEY, aroundStore, beforeStatement, failStore, THREAD_KEY } from "../support/interference.js";
import { RowHashes } from "../support/internals.js";
import { entriesOf } from "../support/journal.js";
import { archiveKeys, markKeyOf, pathOf, putObject, RUINS } from "../support/objects.js";
import { onStoreOf } from "../support/recovery.js";
import { generationsOf, keepGenerations, returningUser } from "../support/returning.js";
import { hasServer, temporaryFolder } from "../support/stores.js";

type User = Awaited<ReturnType<typeof returningUser>>;

const FIRST = /\/000001-.*\.tar\.zst/;

/** Two generations, of which the first has yet to be superseded. */
async function withTwoGenerations(how: "archive" | "trim") {
  const user = await returningUser(how);
  await user.visit();
  await visitWithoutSuperseding(user);
  return user;
}

async function visitWithoutSuperseding({ context, visit }: User) {
  const warm = await keepGenerations(context);
  await visit();
  warm();
}

/** Runs `act` once, when the context is about to read the first generation. */
function beforeReadingFirst({ context }: Pick<User, "context">, act: () => Promise<unknown>) {
  let acted: Promise<unknown> | undefined;
  return aroundStore(context, "download", FIRST, async (run) => {
    acted ??= act();
    await acted;
    return run();
  });
}

describe.each(["archive", "trim"] as const)("a user who returns after each %s", (how) => {
  test("has one archive, as small as one of the whole thread, and the journal names each that went", async () => {
    const { db, context, whole, visit, generations, restored } = await returningUser(how);
    await visit();
    const [first] = await archiveKeys(context);
    for (let visits = 1; visits < 4; visits++) await visit();
    const [kept] = await generationsOf(context, "a");
    expect([await generations(), await archiveKeys(context), await intendedKeys(db)]).toEqual([[4], [kept.key], []]);
    expect(await standings(context)).toEqual({ a: how === "trim" ? "trimmed@4" : "archived@4" });
    expect(await restored()).toEqual(whole);
    const entries = (await entriesOf(context, "supersede")).map(({ details }) => details);
    expect([entries[0], entries.at(-1)]).toMatchObject([{ generation: 1, key: first }, { by: kept.key }]);

    const gone = /no generation 2 any more: it was superseded.*generation 4/;
    expect((await restore(context, { threadIds: ["a"], generation: 2 })).failures[0].message).toMatch(gone);
    await expect(replay(context, "a", { generation: 2 })).rejects.toMatchObject({ code: "not-found" });

    // Only an archive with the same rows in the same order is reused.
    await restore(context, { threadIds: ["a"] });
    await archive(context, EVERYTHING);
    expect(await archiveKeys(context)).toEqual([kept.key]);
  });

  test("keeps every archive if a hold or a pause comes while they are compared, and loses them after it", async () => {
    const user = await withTwoGenerations(how);
    const { context, generations, sweep } = user;
    // A hold would copy live rows that have no copy, and that new generation alone would stop the commit.
    if (how === "trim") await archive(context, { ...EVERYTHING, mode: "copy" });
    const keys = await archiveKeys(context);
    const operator = onStoreOf(context, user.db);
    for (const [stop, lift] of [
      [() => hold(operator, "a"), () => release(operator, "a")],
      [() => pause(operator, "incident"), () => resume(operator)],
    ]) {
      const takeOff = await beforeReadingFirst(user, stop);
      await archive(context, { ...EVERYTHING, mode: how, threadIds: ["a"] });
      takeOff();
      expect(await archiveKeys(context)).toEqual(keys);
      await lift();
    }
    await sweep();
    expect([await generations(), await user.restored()]).toEqual([[how === "trim" ? 3 : 2], user.whole]);
  });

  test("keeps an archive whose retention was extended, and only that one", async () => {
    const { context, whole, visit, generations, restored } = await returningUser(how);
    await visit();
    await extend(context, { threadIds: ["a"], until: new Date(Date.now() + 9000 * DAY), reason: "audit" });
    for (let visits = 1; visits < 4; visits++) await visit();
    expect([await generations(), await restored()]).toEqual([[1, 4], whole]);
    expect((await generationsOf(context, "a"))[1]).toMatchObject({ parent: 1, needsParent: how === "trim" });
  });

  test("keeps the older archive when the newer one is damaged", async () => {
    const { context, sweep, generations } = await withTwoGenerations(how);
    RUINS["a flipped byte"](pathOf(context, (await generationsOf(context, "a"))[1].key));
    await sweep();
    expect([await generations(), (await archiveKeys(context)).length]).toEqual([[1, 2], 2]);
  });

  test("can be replayed, verified, drilled and exported while an archive is superseded", async () => {
    const user = await returningUser(how);
    const { context, db } = user;
    await user.visit();
    const out = join(temporaryFolder(), "bundle");
    const readers = {
      replay: async (reader) => expect((await replay(reader, "a")).complete).toBe(true),
      verify: async (reader) => expect(await verify(reader)).toMatchObject({ damaged: 0, failed: 0 }),
      drill: async (reader) => expect(await drill(reader, { threadIds: ["a"] })).toMatchObject({ passed: true }),
    };
    for (const read of Object.values(readers)) {
      const reader = onStoreOf(context, db);
      let visited: Promise<unknown> | undefined;
      await aroundStore(reader, "download", ARCHIVE_KEY, async (run) => {
        visited ??= user.visit();
        await visited;
        return run();
      });
      await read(reader);
    }
    expect([await user.generations(), await entriesOf(context, "damage")]).toEqual([[4], []]);

    // First after the export has read the thread, and then as it copies the archive.
    const exporter = onStoreOf(context, db);
    const sink = await openFolderSink(out);
    let downloads = 0;
    await aroundStore(exporter, "download", ARCHIVE_KEY, async (run) => {
      if (++downloads === 1) beforeStatement(STATEMENT.lockThread, () => user.visit());
      if (downloads === 3) await user.visit();
      return run();
    });
    expect(await exportBundle(exporter, { threadIds: ["a"] }, sink)).toMatchObject({ exported: 1, failed: 0 });
    expect([(await verifyBundle(out)).damaged, await user.generations()]).toEqual([0, [5, 6]]);
  });
});

test("a first archive is read once, and nothing is listed for it", async () => {
  const { context, visit } = await returningUser("trim");
  const store = await context.store();
  const calls: string[] = [];
  for (const method of ["list", "inspect", "download"]) {
    const real = store[method].bind(store);
    store[method] = (target) => {
      if (THREAD_KEY.test(target.key ?? target) && target !== "threads/") calls.push(method);
      return real(target);
    };
  }
  await visit();
  expect(calls).toEqual(["download"]);
});

test("a long chain of trims from before is folded into one archive", async () => {
  const user = await returningUser("trim");
  await user.visit();
  for (let visits = 1; visits < 6; visits++) await visitWithoutSuperseding(user);
  expect(await user.generations()).toHaveLength(6);
  await idleSweep(user.context);
  expect([await user.generations(), await user.restored()]).toEqual([[6], user.whole]);
});

test("an archive whose retention is extended while it is compared stays", async () => {
  const user = await withTwoGenerations("trim");
  const until = new Date(Date.now() + 9000 * DAY);
  const operator = onStoreOf(user.context, user.db);
  await beforeReadingFirst(user, () => extend(operator, { threadIds: ["a"], until, reason: "audit" }));
  await user.sweep();
  expect(await generationsOf(user.context, "a")).toMatchObject([{ retainUntil: until }, { retainUntil: until }]);
});

test("an archive with a forgotten mark stays, since nothing else says that its chat was deleted", async () => {
  const { context, generations } = await withTwoGenerations("archive");
  await putObject(context, markKeyOf((await archiveKeys(context))[0]), Buffer.alloc(0));
  await idleSweep(context);
  expect(await generations()).toEqual([1, 2]);
});

test("a copy supersedes nothing", async () => {
  const { context, say, generations } = await withTwoGenerations("archive");
  await say();
  await archive(context, { ...EVERYTHING, mode: "copy" });
  expect(await generations()).toEqual([1, 2, 3]);
});

test("a fold that is read back with other rows than its sources' is not used", async () => {
  const user = await withTwoGenerations("trim");
  const { context } = user;
  const keys = await archiveKeys(context);
  await aroundStore(context, "download", new RegExp(`^(?!${keys.join("|")}).*/000002-`), (run, key) => {
    RUINS["another thread's object"](pathOf(context, key), pathOf(context, keys[1]));
    return run();
  });
  await user.sweep();
  expect([await archiveKeys(context), await user.restored()]).toEqual([keys, user.whole]);
});

test("nor is one that is sound, but not the sum of its sources", async () => {
  const user = await withTwoGenerations("trim");
  const keys = await archiveKeys(user.context);
  // Stands for a fault in the merge: no other check compares the fold with what was read before it.
  const digest = vi.spyOn(RowHashes.prototype, "digest").mockReturnValueOnce("of other rows");
  await user.sweep().finally(() => digest.mockRestore());
  expect([await archiveKeys(user.context), await user.restored()]).toEqual([keys, user.whole]);
});

test("an erasure during a fold leaves nothing of the thread", async () => {
  const { db, context, sweep, generations } = await withTwoGenerations("trim");
  const keys = await archiveKeys(context);
  let erased = false;
  await aroundStore(context, "download", ARCHIVE_KEY, async (run, key) => {
    const download = await run();
    if (!keys.includes(key) && !erased) erased = (await eraseNow(onStoreOf(context, db), "a")).length > 0;
    return download;
  });
  await sweep();
  expect([erased, await generations(), await archiveKeys(context)]).toEqual([true, [], []]);
});

test("a chat that is deleted just after a fold keeps its mark, and its archive outlasts a new chat's", async () => {
  const { db, context, agent, sweep, generations } = await withTwoGenerations("trim");
  let forgotten: Promise<unknown> | undefined;
  await aroundStore(context, "destroy", THREAD_KEY, async (run) => {
    forgotten ??= forget(onStoreOf(context, db), "a");
    await forgotten;
    return run();
  });
  await idleSweep(context);
  const last = (await generationsOf(context, "a")).at(-1);
  const before = await generations();
  for (const text of ["A new chat", "More"]) await agent.say("a", text).then(() => sweep());
  expect(await generations()).toEqual([...before, last.generation + 2]);
  expect(readFileSync(pathOf(context, markKeyOf(last.key)))).toHaveLength(0);
});

test("a trim that has not been read for a label is not folded until it has, and the label stays", async () => {
  const user = await returningUser("trim");
  const { db, context, generations } = user;
  await user.say();
  await db.query("update checkpoints set metadata = metadata || $1 where parent_checkpoint_id is null", [
    { team: "red" },
  ]);
  await user.sweep();
  const indexing = onStoreOf(context, db, { index: ["team"] });
  await user.visit(indexing);
  expect(await generations()).toEqual([1, 2]);
  await reindex(indexing);
  await user.sweep(indexing);
  expect(await generations()).toEqual([1, 2]);
  await user.visit(indexing);
  expect(await generationsOf(context, "a")).toMatchObject([{ generation: 3, labels: { team: ["red"] } }]);
});

test("credentials that cannot delete fail no sweep, and store no fold after the first", async () => {
  const { context, whole, visit, sweep, generations, restored } = await returningUser("trim");
  const denied = new UsageError("Access denied");
  const mends = [
    await failStore(context, "destroy", THREAD_KEY, denied),
    await failStore(context, "remove", THREAD_KEY, denied),
  ];
  for (let visits = 0; visits < 4; visits++) await visit();
  expect([(await archiveKeys(context)).length, await restored()]).toEqual([5, whole]);
  for (const mend of mends) mend();
  await sweep();
  await visit();
  expect([await generations(), (await archiveKeys(context)).length, await restored()]).toEqual([[5], 1, whole]);
});

test("encrypted archives are folded into an encrypted one, and never give way to a plain one", async () => {
  const { file } = await newKey();
  const { db, context, whole, visit, generations, restored } = await returningUser("trim", { ageIdentityFile: file });
  await visit();
  await visit();
  expect([await archiveKeys(context), await restored()]).toEqual([[expect.stringMatching(/2-.*\.age$/)], whole]);
  await visit(onStoreOf(context, db, { ageOldIdentityFile: file }));
  expect(await generations()).toEqual([2, 3]);
});

test("an archive under a key that is gone stays, and fails no sweep", async () => {
  const [old, next] = [await newKey(), await newKey()];
  const { db, context, visit, generations } = await returningUser("trim", { ageIdentityFile: old.file });
  await visit();
  await idleSweep(onStoreOf(context, db, { ageIdentityFile: next.file, ageOldIdentityFile: old.file }));
  const rotated = onStoreOf(context, db, { ageIdentityFile: next.file });
  await visit(rotated);
  await visit(rotated);
  expect(await generations()).toEqual([1, 3]);
});

test("an archive in cold storage is not read", async () => {
  const { context, visit, generations } = await returningUser("trim");
  await visit();
  await keepGenerations(context, FIRST);
  await visit();
  await visit();
  expect(await generations()).toEqual([1, 3]);
});

test.skipIf(!hasServer("minio"))("in a bucket with versions, only what has no lock is superseded", async () => {
  const { url, env } = await versionedTarget("minio", true);
  const { db, context, whole, visit, generations, restored } = await returningUser("trim", { store: url }, env);
  await visit();
  const [first] = await generationsOf(context, "a");
  await (await context.store()).extendLock(first, { mode: "governance", until: new Date(Date.now() + DAY) });
  await visit();
  await visit();
  expect([await generations(), (await archiveKeys(context)).length]).toEqual([[1, 3], 2]);

  await visit(testContext(db, { store: url, retention: { objectLock: "governance" } }, env));
  expect([await generations(), await restored()]).toEqual([[1, 3, 4], whole]);
});
