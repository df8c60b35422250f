import { randomBytes } from "node:crypto";
import { DeleteObjectCommand, GetObjectCommand, PutObjectCommand, type StorageClass } from "@aws-sdk/client-s3";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { archive, erase, list, report, restore, show, verify } from "../../src/index.js";
import { proxied, versionedKeys, versionedTarget } from "../store/helpers.js";
import { ageChecks } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { countCatalog, pagesToVerify, scrub } from "../support/internals.js";
import { dumpRows } from "../support/postgres.js";
import { s3Target, useMoto } from "../support/stores.js";
import { findTool } from "../support/tools.js";

/** Archives on moto. Those whose id starts with `large` are large enough for a provider to move them. */
async function archived(threadIds: string[], s3 = {}) {
  const { db, agent } = await databaseWith();
  for (const id of threadIds) await agent.say(id, randomBytes(id.startsWith("large") ? 200_000 : 9).toString("base64"));
  const before = await dumpRows(db);
  const { target, env, requests } = await proxied({}, s3Target("moto"));
  const context = testContext(db, { store: target.url, s3 }, env);
  await archive(context, EVERYTHING);
  const addressOf = async (id: string) => ({
    Bucket: target.bucket,
    Key: `${target.prefix}/${(await show(context, id)).key}`,
  });
  return {
    db,
    before,
    context,
    remove: async (id: string) => target.client.send(new DeleteObjectCommand(await addressOf(id))),
    /** moto runs no lifecycle rules, so the object is written again in its new class. */
    async move(id: string, StorageClass: StorageClass, change = (bytes: Uint8Array) => bytes) {
      const address = await addressOf(id);
      const bytes = await (await target.client.send(new GetObjectCommand(address))).Body?.transformToByteArray();
      await target.client.send(new PutObjectCommand({ ...address, StorageClass, Body: change(bytes as Uint8Array) }));
    },
    /** Scrubs as if every archive were due. Also gives the methods of its requests for archives. */
    async scrubAll() {
      requests.length = 0;
      const totals = await scrub({ ...context, settings: { ...context.settings, scrub: { every: 0 } } });
      return {
        ...totals,
        asked: requests
          .filter(({ key }) => key.includes("/threads/"))
          .map(({ method }) => method)
          .sort(),
      };
    },
    passDays: (days: number) => ageChecks(db, days),
    async overdue() {
      const lines: string[] = [];
      await report(context, {}, (line) => line.section === "overdue" && lines.push(`${line.threadId} ${line.action}`));
      return lines.sort();
    },
  };
}

describe.skipIf(!findTool("moto"))("on moto", () => {
  beforeAll(useMoto);

  test("a cold archive is looked at once a period, is not overdue, and thaws", async () => {
    const { db, before, context, move, passDays, overdue, scrubAll } = await archived(["large", "small", "warm"]);
    await move("large", "GLACIER");
    await move("small", "DEEP_ARCHIVE");
    await passDays(40);
    expect(await overdue()).toEqual(["large check due", "small check due", "warm check due"]);
    const { checkedAt } = await show(context, "large");
    expect(await scrub(context)).toMatchObject({ checked: 1, cold: 2, damaged: 0, failed: 0 });
    expect(await scrub(context)).toMatchObject({ checked: 0, cold: 0 });
    expect([await overdue(), (await show(context, "large")).checkedAt]).toEqual([[], checkedAt]);
    expect((await countCatalog(context.db)).oldestCheckAt).toBeGreaterThan(Date.now() / 1000 - 3600);
    expect(await scrubAll()).toMatchObject({ checked: 1, cold: 2, asked: ["GET", "HEAD", "HEAD"] });

    await passDays(40);
    expect(await overdue()).toHaveLength(3);
    expect(await verify(context)).toMatchObject({ checked: 1, cold: 2 });
    expect(await overdue()).toEqual([]);

    expect(await restore(context, { all: true })).toMatchObject({
      restored: 1,
      failures: [{ exitCode: 6 }, { exitCode: 6 }],
    });
    await vi.waitUntil(async () => (await restore(context, { all: true })).failed === 0, 30_000);
    expect(await dumpRows(db)).toEqual(before);
  });

  test("a cold archive that has gone, or has another size, is damage", async () => {
    const { move, remove, scrubAll, overdue } = await archived(["large-gone", "large-cut", "small-cut"]);
    await move("large-gone", "GLACIER");
    expect(await scrubAll()).toMatchObject({ cold: 1, damaged: 0 });
    await remove("large-gone");
    for (const id of ["large-cut", "small-cut"]) await move(id, "GLACIER", (bytes) => bytes.subarray(1));
    expect(await scrubAll()).toMatchObject({ cold: 0, damaged: 3 });
    expect(await overdue()).toEqual(["large-cut damaged", "large-gone damaged", "small-cut damaged"]);
  });

  test("Intelligent-Tiering is left unread, until an object is written over", async () => {
    const { context, move, scrubAll } = await archived(["large", "small"], { storageClass: "INTELLIGENT_TIERING" });
    expect(await scrubAll()).toMatchObject({ checked: 1, cold: 1, asked: ["GET", "HEAD"] });
    expect(await verify(context)).toMatchObject({ checked: 2, cold: 0 });
    // S3 gives an object's time in whole seconds.
    await new Promise((resolve) => setTimeout(resolve, 1100));
    await move("large", "INTELLIGENT_TIERING", (bytes) => bytes.reverse());
    expect(await scrubAll()).toMatchObject({ damaged: 1, cold: 0 });
  });

  test("under Object Lock an archive is locked, and its erasure waits", async () => {
    const [{ db }, target] = [await databaseWith("a"), await versionedTarget("moto", true)];
    const context = testContext(db, { store: target.url, retention: { objectLock: "compliance" } }, target.env);
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, error: null });
    const [{ key, versionId, retainUntil }] = await collect(list(context));
    const { lock } = await (await context.store()).protectionOf({ key, versionId });
    expect(Number(lock?.until)).toBeGreaterThanOrEqual(Number(retainUntil));
    const receipts = await collect(erase(context, { threadIds: ["a"], reason: "asked", overrideRetention: true }));
    expect(receipts).toMatchObject([{ outcome: "pending", remains: { objectVersions: [{ key, versionId }] } }]);
    expect(await versionedKeys(target)).toContain(key);
  });
});

test("pages of due archives give each once, though none gets a verdict and many share a time", async () => {
  const { db, agent } = await databaseWith();
  await Promise.all(Array.from({ length: 7 }, (_, n) => agent.say(`t${n}`, "hello")));
  const context = testContext(db, { limits: { batchThreads: 3 } });
  await archive(context, EVERYTHING);
  const pages = await collect(pagesToVerify(context.db, new Date(Date.now() + 60_000), 2, 4));
  expect(pages.map((page) => page.length)).toEqual([2, 2, 2, 1]);
  expect(new Set(pages.flat().map(({ threadId }) => threadId)).size).toBe(7);
});
