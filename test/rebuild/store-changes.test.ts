import { cpSync, existsSync, mkdirSync, readdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import {
  archive,
  type Context,
  doctor,
  forget,
  init,
  list,
  listHolds,
  pendingErasures,
  publishJournal,
  rebuild,
  reindex,
  restore,
  threads,
  UsageError,
  verify,
  verifyJournal,
} from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { newKey } from "../support/age.js";
import { hasCatalog, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { ANY_KEY, aroundStore } from "../support/interference.js";
import { beforeUpload, filesUnder, note } from "../support/journal.js";
import { mustFire } from "../support/must-fire.js";
import { archiveKeys, markKeyOf, pathOf } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";
import { folderTarget, temporaryFolder } from "../support/stores.js";

function copyOf(context: Context) {
  const copy = join(temporaryFolder(), "store");
  cpSync(pathOf(context, ""), copy, { recursive: true });
  return copy;
}

/** Takes the store's folder away, or only what is in it. Returns the function that puts it back. */
function unmount(context: Context, what: "folder" | "content" = "folder") {
  const [root, away] = [pathOf(context, ""), temporaryFolder()];
  const names = what === "folder" ? [""] : readdirSync(root);
  for (const name of names) renameSync(join(root, name), join(away, name));
  mkdirSync(root, { recursive: true });
  return () => {
    for (const name of names) rmSync(join(root, name), { recursive: true, force: true });
    for (const name of names) renameSync(join(away, name), join(root, name));
  };
}

describe("a folder that is swapped in mid-sweep", () => {
  const SWAPS: Record<string, (context: Context, older: string) => () => void> = {
    "for an empty mount point": (context) => unmount(context),
    "for one that has been emptied": (context) => unmount(context, "content"),
    "for an older copy": (context, older) => {
      const putBack = unmount(context);
      cpSync(older, pathOf(context, ""), { recursive: true });
      return putBack;
    },
  };

  test.for(Object.entries(SWAPS))("%s stops it, and loses no thread", async ([, swap]) => {
    const { db } = await databaseWith("a", "b", "c", "d");
    const context = testContext(db, { limits: { batchThreads: 1, concurrency: 1 } });
    await init(context);
    const [rows, older] = [await dumpRows(db), copyOf(context)];
    let putBack: (() => void) | undefined;
    const swapping = beforeUpload(context, "threads/", async () => {
      if ((await standings(context)).a) putBack ??= swap(context, older);
    });

    expect(await archive(swapping, EVERYTHING)).toMatchObject({ archived: 1, failed: 1, stopped: "error" });
    putBack?.();
    await restore(context, { all: true });
    expect(await dumpRows(db)).toEqual(rows);
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 4, error: null });
  });

  test("and back again, between two looks at its marker, loses none either", async () => {
    const { db } = await databaseWith("a");
    const context = testContext(db);
    await init(context);
    let putBack: (() => void) | undefined;
    const swappedBack = mustFire("a look at the marker after the swap");
    await aroundStore(context, "download", /^coldthread\.json$/, (run) => {
      if (putBack) {
        putBack = void putBack();
        swappedBack.fire();
      }
      return run();
    });
    const swapping = beforeUpload(context, "threads/", async () => {
      putBack ??= unmount(context);
    });
    expect(await archive(swapping, EVERYTHING)).toMatchObject({ archived: 0, failed: 1 });
    expect((await dumpRows(db)).checkpoints).not.toEqual([]);
  });
});

test("an erasure does not take an empty mount point for a store with nothing left in it", async () => {
  const context = testContext((await databaseWith("a")).db);
  await archive(context, EVERYTHING);

  let putBack: (() => void) | undefined;
  await aroundStore(context, "destroy", ANY_KEY, (run) => {
    putBack ??= unmount(context);
    return run();
  });
  await expect(eraseNow(context, "a")).rejects.toThrow("no longer the folder");
  putBack?.();
  expect((await pendingErasures(context)).unfinished).toHaveLength(1);
});

test("only init gives a catalog another store, and only while it has nothing in its own", async () => {
  const { db } = await databaseWith("a");
  await init(testContext(db));
  const elsewhere = testContext(db);
  await expect(archive(elsewhere, EVERYTHING)).rejects.toThrow("not the store that this catalog was set up with");
  await init(elsewhere);
  await eraseNow(elsewhere, "a");
  await expect(init(testContext(db))).rejects.toThrow("has no coldthread.json");
});

test("init on a folder that cannot be written leaves no catalog", async () => {
  const { db } = await databaseWith();
  const { url, path } = folderTarget();
  // Root may write to any folder, whatever its mode. Every upload begins in this one.
  writeFileSync(join(path, ".unfinished"), "");
  await expect(init(testContext(db, { store: url }))).rejects.toMatchObject({ exitCode: 2 });
  expect(await hasCatalog(db)).toBe(false);
});

test("a key that opens nothing in the store may not write there, and one that comes with the old key may", async () => {
  const { db } = await databaseWith("a", "b", "c");
  const [right, wrong] = [await newKey(), await newKey()];
  const context = testContext(db, { ageIdentityFile: right.file });
  const stranger = onStoreOf(context, db, { ageIdentityFile: wrong.file });
  // Only the journal is encrypted so far.
  await init(context);
  await note(context, "a", "a reason");
  await publishJournal(context);
  await expect(archiveOnly(stranger, "a")).rejects.toMatchObject({ code: "key" });
  await archiveOnly(context, "a");

  // With the newest copy of the journal in plain text, only the archives can tell.
  await archiveOnly(onStoreOf(context, db, { ageOldIdentityFile: right.file }), "b");
  const [rows, objects] = [await dumpRows(db), filesUnder(pathOf(context, ""))];
  for (const write of [() => archive(stranger, EVERYTHING), () => forget(stranger, "c"), () => hold(stranger, "c")])
    await expect(write()).rejects.toMatchObject({ code: "key", exitCode: 2 });
  expect([await dumpRows(db), filesUnder(pathOf(context, ""))]).toEqual([rows, objects]);

  const rotated = onStoreOf(context, db, { ageIdentityFile: wrong.file, ageOldIdentityFile: right.file });
  expect(await archive(rotated, EVERYTHING)).toMatchObject({ archived: 1, error: null });
  expect(await verify(rotated)).toMatchObject({ checked: 3, failed: 0 });
});

test.for(["in its place", "over it"])("an older copy of the store, put %s, is noticed and repaired", async (how) => {
  const ids = [
    "held",
    "released",
    "forgotten",
    "forgotten later",
    "back",
    "erased",
    "to erase",
    "reused",
    "bob:labelled",
  ];
  const { db, agent } = await databaseWith(...ids);
  const context = testContext(db);
  await archive(context, EVERYTHING);
  await hold(context, "released", "OLD");
  await hold(context, "erased", "OLD");
  await eraseNow(context, "erased", { reason: "a reason that waited" });
  await forget(context, "back");
  await forget(context, "reused");
  await agent.say("reused", "another chat");
  await archiveOnly(context, "reused");
  const older = copyOf(context);

  rmSync(join(older, markKeyOf((await collect(list(context, { threadIds: ["reused"] })))[0].key)));
  await hold(context, "held");
  await release(context, "released", "OLD");
  await forget(context, "forgotten");
  await restore(context, { threadIds: ["back", "forgotten later"], evenIfForgotten: true });
  await archiveOnly(context, "back");
  await agent.say("forgotten later", "more");
  await forget(context, "forgotten later");
  await release(context, "erased", "OLD");
  await eraseNow(context, "erased");
  await hold(context, "to erase");
  await eraseNow(context, "to erase");
  await reindex(onStoreOf(context, db, { labels: { idPattern: "{user_id}:*" } }));
  const keys = () => filesUnder(pathOf(context, "")).filter((path) => !/claims|journal\/chain/.test(path));
  const [whole, standing] = [keys(), await standings(context)];

  if (how === "in its place") rmSync(pathOf(context, ""), { recursive: true });
  cpSync(older, pathOf(context, ""), { recursive: true });
  await expect(archive(context, EVERYTHING)).rejects.toThrow("an older copy may have been put back");
  expect((await doctor(context.settings)).checks).toContainEqual(
    expect.objectContaining({ name: "ownership", status: "failure" }),
  );

  const lost = how === "in its place" ? [{ threadId: "forgotten later", exitCode: 5 }] : [];
  expect(await rebuild(context)).toMatchObject({ inService: true, fork: null, problems: lost });
  expect(await standings(context)).toEqual(standing);
  const missing = whole.filter((path) => !existsSync(path));
  const added = keys().filter((path) => !whole.includes(path));
  expect([missing, added]).toEqual([
    lost.map(() => expect.stringMatching(/000002-.*zst$/)),
    lost.map(() => expect.stringMatching(/000001.forgotten$/)),
  ]);
  expect(await verifyJournal(context)).toMatchObject({ sound: true });
  await init(context);

  const heir = (await rebuiltElsewhere(context)).context;
  expect((await collect(listHolds(heir))).map(({ threadId }) => threadId)).toEqual(["held", "to erase"]);
  expect(await standings(heir)).toEqual({ ...standing, "forgotten later": `forgotten@${2 - lost.length}` });
  expect(await pendingErasures(heir)).toMatchObject({ waiting: [{ threadId: "to erase" }] });
  expect(await collect(threads(heir, { where: { user_id: "bob" } }))).toHaveLength(1);
});

test("a store that has lost only its newest journal entries is noticed too", async () => {
  const context = testContext((await databaseWith("a", "b")).db);
  await forget(context, "a");
  const older = copyOf(context);
  await forget(context, "b");
  rmSync(pathOf(context, ""), { recursive: true });
  cpSync(older, pathOf(context, ""), { recursive: true });
  await expect(init(context)).rejects.toThrow("an older copy may have been put back");
});

test("a process that may only read the store restores, even past a mark that it could not remove", async () => {
  const { db, saver } = await databaseWith("a", "b", "deleted");
  const context = testContext(db);
  await forget(context, "deleted");
  await archive(context, EVERYTHING);
  const reader = onStoreOf(context, db);
  const store = await reader.store();
  const denied = mustFire("a write to the store");
  for (const method of ["upload", "remove", "destroy"] as const)
    vi.spyOn(store, method).mockImplementation(() => {
      denied.fire();
      throw new UsageError("Access denied");
    });
  expect(await restore(reader, { all: true })).toMatchObject({ restored: 2, failed: 0 });
  expect(await restore(reader, { threadIds: ["deleted"], evenIfForgotten: true })).toMatchObject({ restored: 1 });
  await archive(context, EVERYTHING);
  expect(await archiveKeys(context)).toHaveLength(3);
  expect(await supportAgent(wrap(saver, context)).transcript("deleted")).toHaveLength(2);
});
