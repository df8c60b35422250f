import { spawnSync } from "node:child_process";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import pg from "pg";
import { expect, test } from "vitest";
import { ArchiveReader } from "../../chaos/check/archives.js";
import { audit } from "../../chaos/check/audit.js";
import { deleteFromOutside, installLedger } from "../../chaos/check/ledger.js";
import { folderObjects } from "../../chaos/check/objects.js";
import { archive, restore } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { dumpRows } from "../support/postgres.js";
import { folderTarget, temporaryFolder } from "../support/stores.js";

const withZstd = test.skipIf(!process.env.CI && spawnSync("zstd", ["--version"]).status !== 0);

/** Thread `cold` is archived, and `warm` is live. */
async function setUp() {
  const { db, agent } = await databaseWith();
  const admin = new pg.Pool({ connectionString: db.adminUrl }).on("error", () => {});
  onCleanup(() => admin.end());
  await installLedger(admin, ["public"]);
  for (const id of ["cold", "warm"]) await agent.say(id, "hello");
  const rows = Object.values(await dumpRows(db)).flat().length;
  const store = folderTarget();
  const context = testContext(db, { store: store.url });
  await archive(context, { ...EVERYTHING, threadIds: ["cold"] });
  const objects = folderObjects(store.path);
  const reader = new ArchiveReader(admin, objects, temporaryFolder());
  const check = () => audit(admin, ["public"], reader);
  const lost = async () => (await check()).lost.map(({ thread }) => thread);
  return { db, admin, context, rows, check, lost, file: join(store.path, ...(await objects.list())) };
}

withZstd("every row is found, until its archive is damaged, missing or out of the catalog", async () => {
  const { db, rows, check, lost, file } = await setUp();
  const sound = await check();
  expect([sound.owed.length, sound.live.size, sound.archives.holding.size]).toEqual([rows, rows / 2, rows / 2]);
  expect(sound.lost).toEqual([]);

  const allOfCold = Array(rows / 2).fill("cold");
  const bytes = readFileSync(file);
  writeFileSync(file, bytes.subarray(0, -1));
  expect(await lost()).toEqual(allOfCold);
  rmSync(file);
  expect((await check()).archives.unsound).toHaveLength(1);
  writeFileSync(file, bytes);
  expect(await lost()).toEqual([]);
  await db.admin("delete from coldthread.archives");
  expect(await lost()).toEqual(allOfCold);
});

withZstd("an archive stands in only for the very bytes that were deleted", async () => {
  const { db, admin, context, check, lost } = await setUp();
  await restore(context, { threadIds: ["cold"] });
  expect((await check()).invented).toEqual([]);
  await db.query("update checkpoints set metadata = '{}' where thread_id = 'cold' and parent_checkpoint_id is null");
  expect(await deleteFromOutside(admin, "public", "warm")).toBeGreaterThan(0);
  expect(await lost()).toEqual([]);

  await context.db.query("delete from checkpoints");
  expect(await lost()).toEqual(["cold"]);
  await context.db.query("update checkpoint_blobs set blob = 'other' where channel = 'notes'");
  expect((await check()).invented).toHaveLength(1);
});

test("the check imports nothing of the product", () => {
  const folder = new URL("../../chaos/check/", import.meta.url);
  const sources = readdirSync(folder).map((name) => readFileSync(new URL(name, folder), "utf8"));
  expect(sources.join("\n").match(/from "\.\.\/.*"/g)).toBeNull();
});
