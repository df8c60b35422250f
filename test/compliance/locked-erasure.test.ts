import { DeleteObjectCommand } from "@aws-sdk/client-s3";
import { describe, expect, test } from "vitest";
import { erasePending, extend, list, show } from "../../src/index.js";
import { versionedKeys, versionedTarget } from "../store/helpers.js";
import { collect, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release, wholeDump } from "../support/compliance.js";
import { databaseWith, openSaver, supportAgent } from "../support/conversations.js";
import { hasServer } from "../support/stores.js";

const ID = "subject@mail.example";

async function setUp() {
  const [{ db }, target] = await Promise.all([databaseWith(ID), versionedTarget("minio", true)]);
  const settings = { store: target.url, retention: { objectLock: "governance", keep: "3d" } };
  return { db, target, settings, context: testContext(db, settings, target.env) };
}

describe.skipIf(!hasServer("minio"))("with Object Lock", () => {
  test("erase says that a locked version remains, and finishes once it is free", async () => {
    const { db, target, settings, context } = await setUp();
    await archiveOnly(context, ID);
    const { key, versionId } = await show(context, ID);
    const version = { Bucket: target.bucket, Key: `${target.prefix}/${key}`, VersionId: versionId };
    await expect(target.client.send(new DeleteObjectCommand(version))).rejects.toThrow();

    expect(await eraseNow(context, ID)).toMatchObject([
      {
        outcome: "pending",
        problem: { exitCode: 4, message: expect.stringMatching(/locked until/) },
        remains: { objectVersions: [{ key, versionId, lockedUntil: expect.any(Date) }] },
      },
    ]);
    expect(await wholeDump(db)).not.toContain(ID);
    const rebuilt = (await rebuiltElsewhere(context, settings, target.env)).context;
    expect(await collect(list(rebuilt))).toEqual([]);
    expect(await collect(erasePending(rebuilt))).toMatchObject([{ outcome: "pending" }]);

    await target.client.send(new DeleteObjectCommand({ ...version, BypassGovernanceRetention: true }));
    expect(await collect(erasePending(rebuilt))).toMatchObject([{ outcome: "erased" }]);
    expect((await versionedKeys(target)).filter((name) => name.startsWith("threads/"))).toEqual([]);
  });

  test("a held archive that is lost keeps no other hold from being placed", async () => {
    const { db, target, context } = await setUp();
    await archiveOnly(context, ID);
    const { key, versionId } = await show(context, ID);
    const version = { Bucket: target.bucket, Key: `${target.prefix}/${key}`, VersionId: versionId };
    await target.client.send(new DeleteObjectCommand({ ...version, BypassGovernanceRetention: true }));
    await hold(context, ID).catch(() => {});
    await supportAgent(await openSaver(db)).say("other", "hello");
    expect(await hold(context, "other")).toMatchObject({ held: 1, copied: 1 });
    await release(context, "other");
  });

  test("holds and longer retention reach the store", async () => {
    const { context } = await setUp();
    const protection = async () => (await context.store()).protectionOf(await show(context, ID));
    for (const name of ["one", "two"]) await hold(context, ID, name);
    await release(context, ID, "one");
    expect(await protection()).toMatchObject({ legalHold: true });
    await release(context, ID, "two");
    const until = new Date(Math.ceil(Date.now() / 1000 + 9 * 86_400) * 1000);
    await extend(context, { threadIds: [ID], until, reason: "contract" });
    const { lock, legalHold } = await protection();
    expect([lock, Boolean(legalHold)]).toEqual([{ mode: "governance", until }, false]);
  });
});
