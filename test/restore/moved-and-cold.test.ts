import { expect, test } from "vitest";
import type { Context } from "../../src/index.js";
import { archive, rebuild, reindex, restore, show, verify } from "../../src/index.js";
import { keys, proxied, read, versionedTarget } from "../store/helpers.js";
import { standings } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { mustInject } from "../support/interference.js";
import { putObject } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { coldStorage } from "../support/store-proxy.js";
import { hasServer } from "../support/stores.js";

async function copyObjects(from: Context, to: Context) {
  const source = await from.store();
  for (const key of await keys(source)) await putObject(to, key, (await read(source, key)) as Buffer);
}

test.skipIf(!hasServer("minio"))("a catalog follows its store to another bucket, and then to a folder", async () => {
  const { db } = await databaseWith("a");
  const before = await dumpRows(db);
  const [first, second] = [await versionedTarget("minio"), await versionedTarget("minio")];
  const original = testContext(db, { store: first.url }, first.env);
  await archive(original, EVERYTHING);
  const { versionId } = await show(original, "a");

  const moved = testContext(db, { store: second.url }, second.env);
  await copyObjects(original, moved);
  expect(await rebuild(moved)).toMatchObject({ archives: 1, adopted: 0, problems: [] });
  expect([null, versionId]).not.toContain((await show(moved, "a")).versionId);
  expect(await verify(moved)).toMatchObject({ checked: 1, damaged: 0 });

  const folder = testContext(db);
  await copyObjects(moved, folder);
  expect(await rebuild(folder)).toMatchObject({ problems: [] });
  expect(await restore(folder, { all: true })).toMatchObject({ restored: 1 });
  expect(await dumpRows(db)).toEqual(before);
});

/** Threads `cold` and `warm`, behind a proxy that pretends that the first one's archive is in Glacier. */
async function withColdArchive() {
  const { db } = await databaseWith("cold", "warm");
  const before = await dumpRows(db);
  const { target, env, inject } = await proxied();
  const context = testContext(db, { store: target.url }, env);
  await archive(context, EVERYTHING);
  const { key } = await show(context, "cold");
  const glacier = coldStorage((name) => name.endsWith(key));
  inject(mustInject(glacier.hook));
  return { db, before, context, env, glacier };
}

test.skipIf(!hasServer("seaweedfs"))("a cold archive is no damage, and restore starts its thaw", async () => {
  const { db, before, context, env, glacier } = await withColdArchive();
  expect(await verify(context)).toMatchObject({ checked: 1, cold: 1, damaged: 0, failed: 0 });
  expect([glacier.thawing.size, (await show(context, "cold")).damage]).toEqual([0, null]);

  const early = await runCli(["restore", "--all", "--json"], { ...envOf(context), ...env });
  expect([early.code, early.json().restored, glacier.thawing.size]).toEqual([6, 1, 1]);
  expect(await reindex(context, { keys: ["user"] })).toMatchObject({ indexed: 1, failures: [{ exitCode: 6 }] });
  glacier.finishThaws();
  expect(await restore(context, { threadIds: ["cold"] })).toMatchObject({ restored: 1 });
  expect(await dumpRows(db)).toEqual(before);
});

test.skipIf(!hasServer("seaweedfs"))("rebuild starts the thaw, and finishes once it is over", async () => {
  const { context: lost, env, glacier } = await withColdArchive();
  const context = testContext(await createDatabase(), { store: lost.settings.store }, env);
  const early = await rebuild(context);
  expect(early).toMatchObject({ adopted: 1, cold: 1, damaged: 0, inService: false, problems: [{ exitCode: 6 }] });
  glacier.finishThaws();
  expect(await rebuild(context)).toMatchObject({ adopted: 1, inService: true, problems: [] });
  expect(await standings(context)).toEqual({ cold: "archived@1", warm: "archived@1" });
});
