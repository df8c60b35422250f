import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import { GetObjectCommand, ListObjectVersionsCommand } from "@aws-sdk/client-s3";
import { describe, expect, test } from "vitest";
import {
  archive,
  cancelErasure,
  erasePending,
  expire,
  forget,
  list,
  pause,
  pendingErasures,
  rebuild,
  restore,
  UnavailableError,
  verifyJournal,
} from "../../src/index.js";
import { versionedTarget } from "../store/helpers.js";
import { STATEMENT, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release, tag, wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import {
  ANY_KEY,
  aroundStore,
  beforeEachQuery,
  beforeReadBack,
  beforeStatement,
  failStore,
} from "../support/interference.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { cloneOf } from "../support/recovery.js";
import { hasServer } from "../support/stores.js";

const ID = "subject@mail.example";
const NO_ROWS = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };
const NOTHING_PENDING = { waiting: [], unfinished: [], storeItems: [] };

async function failDestroyOnce(context) {
  const mend = await aroundStore(context, "destroy", ANY_KEY, async () => {
    mend();
    throw new UnavailableError("The store is down");
  });
}

test.skipIf(!hasServer("minio"))("afterwards neither a dump nor any object version has the thread", async () => {
  const { db, agent } = await databaseWith(ID, "neighbour");
  const target = await versionedTarget("minio");
  const context = testContext(db, { store: target.url, index: ["user"] }, target.env);
  const { client, bucket: Bucket, prefix: Prefix } = target;
  await tag(db, ID, { user: "user-4711" });
  await archive(context, EVERYTHING);
  await restore(context, { threadIds: [ID] });
  await restore(context, { threadIds: [ID], toSchema: "audit" });
  await agent.say(ID, "a second turn");
  await hold(context, { where: { user: "user-4711" } });
  await eraseNow(context, ID, { reason: `${ID} wrote in` });
  await release(context, { where: { user: "user-4711" } });
  await forget(context, ID);
  await agent.say(ID, "a new chat");
  const store = await context.store();
  const [{ key }] = await collect(list(context, { threadIds: [ID] }));
  const overwrite = store.upload(key);
  await overwrite.write(Buffer.from(ID));
  await overwrite.finish();

  const receipts = await eraseNow(context, ID, { reason: `Asked by ${ID.toUpperCase()}` });
  expect(receipts).toMatchObject([
    { outcome: "erased", destroyed: { archives: 2 }, remains: { objectVersions: [], copies: [] } },
    { outcome: "erased", schema: "audit", copy: true },
  ]);
  const traces = new RegExp(`${ID}|user-4711|${Buffer.from(ID).toString("hex")}`, "i");
  const dump = await wholeDump(db);
  expect(dump).not.toMatch(traces);
  expect(dump).toMatch(/neighbour/);
  expect(dump).toMatch(/Asked by \[thread\]/);
  const { Versions = [], DeleteMarkers = [] } = await client.send(new ListObjectVersionsCommand({ Bucket, Prefix }));
  expect(DeleteMarkers).toEqual([]);
  expect(Versions.filter(({ Key }) => Key.includes("/threads/"))).toHaveLength(1);
  for (const { Key, VersionId } of Versions) {
    const { Body } = await client.send(new GetObjectCommand({ Bucket, Key, VersionId }));
    expect(await Body.transformToString()).not.toMatch(traces);
  }
  expect(await verifyJournal(context)).toMatchObject({ faults: [] });
  expect(await restore(context, { threadIds: ["neighbour"] })).toMatchObject({ restored: 1 });
});

test("retention, a dry run, a pause, a cascade and a wrong id each leave everything as it was", async () => {
  const { db } = await databaseWith("live", "cold");
  const context = testContext(db);
  await archiveOnly(context, "cold");
  const before = [await dumpRows(db), await archiveKeys(context)];
  for (const id of ["live", "cold"]) {
    expect(await eraseNow(context, id, { overrideRetention: false })).toMatchObject([
      {
        outcome: "refused",
        problem: {
          exitCode: 4,
          message: expect.stringMatching(/Override retention/),
          cliMessage: expect.stringMatching(/--override-retention/),
        },
      },
    ]);
  }
  const dump = await wholeDump(db).then((text) => text.replace(/^\\(un)?restrict.*/gm, ""));
  expect(await eraseNow(context, "cold", { dryRun: true })).toMatchObject([
    { outcome: "would-erase", destroyed: { archives: 1 } },
  ]);
  expect((await wholeDump(db)).replace(/^\\(un)?restrict.*/gm, "")).toEqual(dump);
  expect(await eraseNow(context, "typo")).toMatchObject([{ outcome: "failed", problem: { exitCode: 3 } }]);

  await db.query(
    `create table kept (t text, n text, c text, foreign key (t, n, c) references checkpoints on delete cascade)`,
  );
  expect(await eraseNow(context, "live")).toMatchObject([
    { outcome: "refused", problem: { message: expect.stringMatching(/foreign key/) } },
  ]);
  await db.query("drop table kept");
  beforeStatement(STATEMENT.shareGlobalLock, () => pause(context, "incident"));
  expect(await eraseNow(context, "live")).toMatchObject([
    { outcome: "refused", problem: { message: expect.stringMatching(/paused/) } },
  ]);
  expect([await dumpRows(db), await archiveKeys(context)]).toEqual(before);
  expect(await pendingErasures(context)).toEqual(NOTHING_PENDING);
});

test("--where takes one user's live and archived threads, and a failure half-way is finished by running it again", async () => {
  const { db } = await databaseWith("live", "cold", "other");
  const context = testContext(db, { index: ["user"], retention: { keep: "0s" } });
  const user = { where: { user: "u1" } };
  for (const id of ["live", "cold"]) await tag(db, id, { user: "u1" });
  await archiveOnly(context, "cold");
  await expect(eraseNow(context, { where: { tenant: "t" } })).rejects.toThrow(/not all indexed/);
  const mend = await failStore(context, "destroy", ANY_KEY);
  expect(await eraseNow(context, user, { overrideRetention: false })).toMatchObject([
    { outcome: "failed" },
    { outcome: "failed" },
  ]);
  expect(await archiveKeys(context)).toHaveLength(1);
  mend();
  expect(await eraseNow(context, user)).toMatchObject([{ outcome: "erased" }, { outcome: "erased" }]);
  expect(await archiveKeys(context)).toEqual([]);
  expect(await dumpRows(db)).toEqual(await dumpRows(db, "public", "other"));
  expect(await eraseNow(context, "cold")).toMatchObject([{ outcome: "erased", destroyed: { archives: 1 } }]);
});

describe("it wins a race with a sweep", () => {
  test.each(["archive", "copy"] as const)("%s, which has uploaded", async (mode) => {
    const { db } = await databaseWith("a");
    const context = testContext(db);
    const officer = testContext(db, { store: context.settings.store });
    let receipts: unknown;
    await beforeReadBack(context, async () => (receipts = await eraseNow(officer, "a")));
    expect(await archive(context, { ...EVERYTHING, mode })).toMatchObject({ archived: 0 });
    expect(receipts).toMatchObject([{ outcome: "erased", destroyed: { uploads: 1, objectVersions: 1 } }]);
    expect([await archiveKeys(context), await standings(context)]).toEqual([[], {}]);
  });

  test("a copy that has read the rows, and not yet said so", async () => {
    const { db } = await databaseWith("a");
    const context = testContext(db);
    const officer = testContext(db, { store: context.settings.store });
    beforeEachQuery(context, STATEMENT.recordIntents, () => eraseNow(officer, "a"));
    expect(await archive(context, { ...EVERYTHING, mode: "copy" })).toMatchObject({
      skips: [{ reason: "it was erased" }],
    });
    expect([await archiveKeys(context), await standings(context)]).toEqual([[], {}]);
  });
});

test("no rebuild brings it back, and a new conversation under its id is left alone", async () => {
  const { db, agent } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  const [old] = await archiveKeys(context);
  const bytes = readFileSync(pathOf(context, old));
  await eraseNow(context, "a");
  await agent.say("a", "a new chat");
  const rows = await dumpRows(db);
  await archiveOnly(context, "a");
  mkdirSync(dirname(pathOf(context, old)), { recursive: true });
  writeFileSync(pathOf(context, old), bytes);

  const rebuilt = await rebuiltElsewhere(context);
  expect(rebuilt.report).toMatchObject({ adopted: 1, erased: 1, problems: [] });
  expect(await archiveKeys(context)).toHaveLength(1);
  await restore(rebuilt.context, { all: true });
  expect(await dumpRows(rebuilt.db)).toEqual(rows);
  expect(await rebuild(rebuilt.context)).toMatchObject({ notices: [] });
  expect(await pendingErasures(rebuilt.context)).toEqual(NOTHING_PENDING);
});

test("an old backup drops what was erased since, and erases the rows that it brought back", async () => {
  const { db } = await databaseWith("live", "cold", "spared");
  const context = testContext(db);
  await archiveOnly(context, "cold");
  await hold(context, "spared");
  await eraseNow(context, "spared");
  const copy = await cloneOf(db);
  const backup = testContext(copy, { store: context.settings.store });
  await cancelErasure(context, { threadId: "spared", reason: "withdrawn" });
  await release(context, "spared");
  for (const id of ["live", "cold"]) await eraseNow(context, id);

  expect(await rebuild(backup)).toMatchObject({ damaged: 0, erasedAgain: 1, problems: [] });
  expect(await pendingErasures(backup)).toEqual(NOTHING_PENDING);
  expect(await standings(backup)).toEqual({ spared: "live@1" });
  expect(await dumpRows(copy)).toEqual(await dumpRows(db));
  expect(await verifyJournal(backup)).toMatchObject({ faults: [] });
});

test("an erasure that a hold blocks comes up again when it is free, also after a rebuild", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await hold(context, "a");
  expect(await eraseNow(context, "a", { overrideRetention: false })).toMatchObject([{ outcome: "refused" }]);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "pending" }]);
  const rebuilt = (await rebuiltElsewhere(context)).context;
  expect(await release(rebuilt, "a")).toMatchObject({ erasuresFreed: 1 });
  expect(await expire(rebuilt, { dryRun: true })).toMatchObject({ erasures: { done: 1 } });
  expect(await archiveKeys(context)).toHaveLength(1);
  expect(await expire(rebuilt)).toMatchObject({ erasures: { done: 1, pending: 0 } });
  expect([await archiveKeys(context), await pendingErasures(rebuilt)]).toEqual([[], NOTHING_PENDING]);
});

test("a hold keeps what an interrupted erasure has not reached", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  await failDestroyOnce(context);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "failed" }]);
  expect(await hold(context, "a")).toMatchObject({ held: 1, partlyErased: 1 });
  expect(await collect(erasePending(context))).toMatchObject([{ outcome: "pending" }]);
  expect(await archiveKeys(context)).toHaveLength(1);
});

test("restored copies go too, but not a held one, one elsewhere, or a stranger that has taken a copy's id", async () => {
  const { db, agent, saver } = await databaseWith("a");
  const context = testContext(db);
  await archiveOnly(context, "a");
  for (const as of ["archived copy", "held copy", "reused id"]) await restore(context, { threadIds: ["a"], as });
  await restore(context, { threadIds: ["a"], toUrl: (await createDatabase()).ownerUrl });
  await archiveOnly(context, "archived copy");
  await hold(context, "held copy");
  await saver.deleteThread("reused id");
  await agent.say("reused id", "someone else");

  const [own, ...copies] = await eraseNow(context, "a");
  expect(Object.fromEntries(copies.map(({ threadId, outcome }) => [threadId, outcome]))).toEqual({
    "archived copy": "erased",
    "held copy": "pending",
  });
  expect(own.remains.copies).toHaveLength(2);
  expect(own.remains.copies).toContainEqual({ server: null, schema: "public", as: "reused id" });
  expect(await agent.transcript("reused id")).toContain("someone else");
  expect(await agent.transcript("held copy")).toContain("hello from a");
});

test("with retention.onForget, forget erases", async () => {
  const { db } = await databaseWith("a");
  const context = testContext(db, { retention: { onForget: "erase" } });
  await hold(context, "a");
  await expect(forget(context, "a")).rejects.toThrow(/legal hold/);
  await release(context, "a");
  expect(await forget(context, "a")).toMatchObject({ generation: null });
  expect([await dumpRows(db), await archiveKeys(context)]).toEqual([NO_ROWS, []]);
  await expect(forget(context, "typo")).rejects.toMatchObject({ exitCode: 3 });
});
