import { CreateMultipartUploadCommand, DeleteObjectCommand, PutObjectCommand } from "@aws-sdk/client-s3";
import { describe, expect, test } from "vitest";
import {
  type Context,
  eraseAll,
  expire,
  forget,
  list,
  listJournal,
  UnavailableError,
  verifyJournal,
} from "../../src/index.js";
import { keys, proxied, unfinishedUploads, versionedKeys, versionedTarget } from "../store/helpers.js";
import { collect, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { aroundStore } from "../support/interference.js";
import { AT_ONCE, countingSite, listsEverything } from "../support/requests.js";
import { failing } from "../support/store-proxy.js";
import { hasServer, type S3Target, s3Target } from "../support/stores.js";

const addressOf = ({ bucket, prefix }: S3Target, key: string) => ({ Bucket: bucket, Key: `${prefix}/${key}` });
const beginUpload = (target: S3Target, key: string) =>
  target.client.send(new CreateMultipartUploadCommand(addressOf(target, key)));
const threadVersions = async (target: S3Target) =>
  (await versionedKeys(target)).filter((key) => /^threads\/.*[^/]$/.test(key));
const keyOf = async (context: Context, id: string) => (await collect(list(context, { threadIds: [id] })))[0].key;

async function site(target: S3Target, ...threadIds: string[]) {
  const { db } = await databaseWith(...threadIds);
  const context = testContext(db, { store: target.url, retention: AT_ONCE }, target.env);
  await archiveOnly(context, ...threadIds);
  return context;
}

test.skipIf(!hasServer("seaweedfs") || !hasServer("minio")).each([
  ["plain", async () => s3Target("seaweedfs")],
  ["versioned", () => versionedTarget("minio")],
])("in a %s bucket, an expired archive costs 3 requests and an erased thread 6", async (_kind, open) => {
  const target = await open();
  const counting = await countingSite((await databaseWith(..."abcdefghi")).db, target);
  const sent = [
    await counting.toExpire(["a"]),
    await counting.toExpire(["b", "c", "d"]),
    await counting.toErase(["e"]),
    await counting.toErase(["f", "g", "h"]),
    await counting.toErase(["i"], { live: true }),
  ];
  const [expiring, erasing] = [18, 26];
  expect(sent.map(({ length }) => length)).toEqual([
    expiring + 3,
    expiring + 9,
    erasing + 6,
    erasing + 18,
    erasing + 6,
  ]);
  expect(sent.flat().filter((request) => listsEverything(request, target))).toEqual([]);
  expect(await threadVersions(target)).toEqual([]);
});

describe.each([
  ["expire", async (context: Context) => (await expire(context)).failed === 0],
  ["erase", async (context: Context) => (await eraseNow(context, "a"))[0].outcome === "erased"],
])("%s", (_name, destroy) => {
  test.skipIf(!hasServer("seaweedfs"))(
    "takes old versions, markers, the mark and an upload with no intent",
    async () => {
      const target = await versionedTarget("seaweedfs");
      const context = await site(target, "a");
      const key = await keyOf(context, "a");
      await forget(context, "a");
      await target.client.send(new PutObjectCommand({ ...addressOf(target, key), Body: "overwritten" }));
      await target.client.send(new DeleteObjectCommand(addressOf(target, key)));
      await beginUpload(target, key);
      expect([await threadVersions(target), await unfinishedUploads(target)]).toMatchObject([
        { length: 4 },
        { length: 1 },
      ]);
      expect(await destroy(context)).toBe(true);
      expect([await threadVersions(target), await unfinishedUploads(target)]).toEqual([[], []]);
    },
  );

  test.skipIf(!hasServer("minio"))("does not believe a delete that changed nothing", async () => {
    const { target, env, inject } = await proxied({}, s3Target("minio"));
    const context = await site({ ...target, env }, "a");
    inject(failing("DeleteObject", { answer: { status: 204, body: "" } }));
    expect(await destroy(context)).toBe(false);
  });
});

test.skipIf(!hasServer("minio"))("expire leaves what has been uploaded beside the archive since", async () => {
  const target = s3Target("minio");
  const context = await site(target, "a");
  const other = (await keyOf(context, "a")).replace(/-\w{16}/, `-${"0".repeat(16)}`);
  await target.client.send(new PutObjectCommand({ ...addressOf(target, other), Body: "a new conversation" }));
  expect(await expire(context)).toMatchObject({ expired: 1 });
  expect(await threadVersions(target)).toEqual([other]);
});

test.skipIf(!hasServer("minio"))(
  "on MinIO, erase finds an upload whose intent was lost with the database",
  async () => {
    const target = s3Target("minio");
    const context = await site(target, "a");
    await beginUpload(target, (await keyOf(context, "a")).replace("/000001-", "/000005-"));
    const rebuilt = await rebuiltElsewhere(context, {}, target.env);
    expect(await eraseNow(rebuilt.context, "a")).toMatchObject([{ outcome: "erased" }]);
    expect(await unfinishedUploads(target)).toEqual([]);
  },
);

test("erase takes the object of a hold whose release was interrupted", async () => {
  const context = testContext((await databaseWith("a")).db);
  await hold(context, "a");
  const mend = await aroundStore(context, "destroy", /^holds\//, () => Promise.reject(new UnavailableError("Down")));
  await expect(release(context, "a")).rejects.toThrow("Down");
  mend();
  const store = await context.store();
  expect(await keys(store, "holds/")).toHaveLength(1);
  expect(await eraseNow(context, "a")).toMatchObject([{ outcome: "erased" }]);
  expect(await keys(store, "holds/")).toEqual([]);
});

test("the reason that a request's threads share stays for the others when one of them is erased again", async () => {
  const { db, agent } = await databaseWith("a", "b");
  const context = testContext(db);
  await eraseAll(context, { threadIds: ["a", "b"], reason: "request 881", overrideRetention: true });
  await agent.say("a", "a new chat");
  await eraseNow(context, "a", { reason: "request 882" });
  const heir = (await rebuiltElsewhere(context)).context;
  const notes = (await collect(listJournal(heir, { actions: ["erase"] }))).map(({ note }) => note);
  expect(notes.sort()).toEqual([null, "request 881", "request 882"]);
  expect(await verifyJournal(heir)).toMatchObject({ faults: [] });
});
