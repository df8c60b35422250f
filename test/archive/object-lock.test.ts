import { DeleteObjectCommand } from "@aws-sdk/client-s3";
import { describe, expect, test, vi } from "vitest";
import { archive, doctor, forget, init, rebuild, restore, runWorker, show } from "../../src/index.js";
import { keys, open, proxied, versionedTarget } from "../store/helpers.js";
import { dropCatalog, intendedKeys } from "../support/catalog.js";
import { DAY, EVERYTHING, testContext } from "../support/coldthread.js";
import { eraseNow } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { beforeReadBack, mustInject } from "../support/interference.js";
import { requireObjectLock, runOneBatch } from "../support/internals.js";
import { archiveKeys } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import type { Hook } from "../support/store-proxy.js";
import { hasServer, s3Target } from "../support/stores.js";

type Mode = "off" | "governance" | "compliance";

const refusesExtension: Hook = ({ key, query }) =>
  query.has("retention") && key.includes("threads/") ? { answer: { status: 503 } } : {};

async function setUp(server: "minio" | "seaweedfs", ...threadIds: string[]) {
  const [{ db, agent }, target] = await Promise.all([databaseWith(...threadIds), versionedTarget(server, true)]);
  const { direct: store, env, inject } = await proxied({}, target);
  const using = (objectLock: Mode, keep = "3d") =>
    testContext(db, { store: target.url, retention: { objectLock, keep }, s3: { attempts: 2 } }, env);
  const context = using("governance");
  const lockOn = async (threadId: string) => (await store.protectionOf(await show(context, threadId))).lock;
  /** Locks are rounded up to a second. */
  const fullLock = async (threadId: string, mode: Mode = "governance") => {
    const { retainUntil } = await show(context, threadId);
    return { mode, until: new Date(Math.ceil(new Date(retainUntil).getTime() / 1000) * 1000) };
  };
  return { db, agent, target, store, env, inject, using, context, lockOn, fullLock };
}

for (const server of ["minio", "seaweedfs"] as const) {
  test.skipIf(!hasServer(server)).each(["governance", "compliance"] as const)(
    `on ${server}, an archive under %s cannot be deleted before its retention ends`,
    async (mode) => {
      const { db, target, using, lockOn, fullLock } = await setUp(server, "a", "b");
      const before = await dumpRows(db);
      const context = using(mode);
      await forget(context, "b");
      expect(await lockOn("b")).toEqual(await fullLock("b", mode));
      expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, error: null });
      expect(await lockOn("a")).toEqual(await fullLock("a", mode));
      const { key, versionId } = await show(context, "a");
      const version = { Bucket: target.bucket, Key: `${target.prefix}/${key}`, VersionId: versionId ?? "" };
      await expect(target.client.send(new DeleteObjectCommand(version))).rejects.toThrow(/WORM|Access Denied/);
      await restore(context, { threadIds: ["a", "b"], evenIfForgotten: true });
      expect(await dumpRows(db)).toEqual(before);
      expect(await intendedKeys(db)).toEqual([]);
    },
  );
}

test("with a folder, nothing starts", async () => {
  const { db } = await databaseWith("a");
  const before = await dumpRows(db);
  const context = testContext(db, { retention: { objectLock: "governance", keep: "1s" } });
  await expect(archive(context, EVERYTHING)).rejects.toThrow("no Object Lock");
  await expect(runWorker(context, { signal: AbortSignal.timeout(5000) })).rejects.toThrow("no Object Lock");
  await expect(forget(context, "a")).rejects.toThrow("no Object Lock");
  expect(await dumpRows(db)).toEqual(before);
});

describe.skipIf(!hasServer("minio"))("on MinIO", () => {
  test("an upload that is not committed is locked for a day, not for its retention", async () => {
    const { agent, store, context } = await setUp("minio", "a");
    const warn = vi.fn();
    await beforeReadBack(context, () => agent.say("a", "I am back"));
    const report = await archive({ ...context, log: { ...context.log, warn } }, EVERYTHING);
    expect(report).toMatchObject({ archived: 0, skipped: 1, error: null });
    const [key = ""] = await archiveKeys(context);
    const { lock } = await store.protectionOf({ key });
    expect(((lock?.until.getTime() ?? 0) - Date.now()) / DAY).toBeCloseTo(1, 1);
    expect(warn).not.toHaveBeenCalled();
  });

  test("a lock that could not be extended fails the sweep, and is set by the next", async () => {
    const { db, env, inject, using, context, lockOn, fullLock } = await setUp("minio", "a");
    inject(mustInject(refusesExtension));
    expect(await archive(context, EVERYTHING)).toMatchObject({ archived: 1, error: { retryable: true } });
    expect((await lockOn("a"))?.until.getTime()).toBeLessThan(Date.now() + DAY + 2000);
    const { checks } = await doctor(context.settings, env);
    expect(checks.filter(({ name }) => name === "object lock")).toMatchObject([
      { status: "ok" },
      { status: "warning" },
    ]);
    inject(undefined);
    await archive(using("off"), EVERYTHING);
    expect(await lockOn("a")).toEqual(await fullLock("a"));
    expect(await intendedKeys(db)).toEqual([]);
  });

  test("a lock that is still owed is not set once the thread has been erased", async () => {
    const { inject, context } = await setUp("minio", "a");
    inject(mustInject(refusesExtension));
    await archive(context, EVERYTHING);
    inject(undefined);
    const [{ remains }] = await eraseNow(context, "a");
    await archive(context, EVERYTHING);
    const { lock } = await (await context.store()).protectionOf(remains.objectVersions[0]);
    expect(lock?.until).toEqual(remains.objectVersions[0].lockedUntil);
  });

  test("a retention that has already ended sets no lock", async () => {
    const { using, lockOn } = await setUp("minio", "a");
    await new Promise((resolve) => setTimeout(resolve, 1100));
    expect(await archive(using("compliance", "1s"), EVERYTHING)).toMatchObject({ archived: 1, error: null });
    expect(await lockOn("a")).toBeUndefined();
  });

  test("an archive that is reused is locked, and one under a weaker mode is not reused", async () => {
    const { using, context, lockOn, fullLock } = await setUp("minio", "a");
    const copy = (mode: Mode) => archive(using(mode), { ...EVERYTHING, mode: "copy" });
    await copy("off");
    expect(await lockOn("a")).toBeUndefined();
    await copy("governance");
    expect(await archiveKeys(context)).toHaveLength(1);
    expect(await lockOn("a")).toEqual(await fullLock("a"));
    await copy("compliance");
    expect(await lockOn("a")).toEqual(await fullLock("a", "compliance"));
  });

  test("a queued job gets the stricter of its own setting and the worker's", async () => {
    const { using, context, lockOn, fullLock } = await setUp("minio", "a", "b");
    await init(context);
    await runOneBatch(using("off"), ["a"], { rules: context.settings });
    await runOneBatch(context, ["b"], { rules: using("off").settings });
    for (const threadId of ["a", "b"]) expect(await lockOn(threadId)).toEqual(await fullLock(threadId));
  });

  test("what a rebuild adopts is locked by the next sweep", async () => {
    const { db, using, context, lockOn, fullLock } = await setUp("minio", "a");
    await archive(using("off"), EVERYTHING);
    await dropCatalog(db);
    await rebuild(context);
    await archive(context, EVERYTHING);
    expect(await lockOn("a")).toEqual(await fullLock("a"));
  });

  test("the probe refuses a bucket without Object Lock, and a provider that only pretends", async () => {
    await expect(requireObjectLock(await open(s3Target("minio")), "governance")).rejects.toThrow("no Object Lock");
    const { store, inject } = await proxied({}, await versionedTarget("minio", true));
    const dropsLockedUpload: Hook = ({ operation }) => ({ drop: operation === "PutObject" });
    const ignoresExtension: Hook = ({ method, query }) => ({ drop: method === "PUT" && query.has("retention") });
    inject(mustInject(dropsLockedUpload));
    await expect(requireObjectLock(store, "governance")).rejects.toThrow("let a locked object be deleted");
    inject(mustInject(ignoresExtension));
    await expect(requireObjectLock(store, "governance")).rejects.toThrow("did not keep the lock");
    inject(undefined);
    for (let time = 0; time < 3; time++) await requireObjectLock(store, "governance");
    expect(await keys(store)).toHaveLength(2);
  });
});
