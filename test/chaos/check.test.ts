import { spawnSync } from "node:child_process";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import pg from "pg";
import { expect, test } from "vitest";
import { Events } from "../../chaos/check/events.js";
import { Findings } from "../../chaos/check/findings.js";
import { DELETE_TRIGGER, installLedger, readColumnTypes, readLedger, readLiveRows } from "../../chaos/check/ledger.js";
import { folderObjects } from "../../chaos/check/objects.js";
import { checkRows } from "../../chaos/check/promises.js";
import { begin, RunRecord, type Thread } from "../../chaos/check/record.js";
import { digestsIn, StoreReader } from "../../chaos/check/store.js";
import { archive, eraseAll, list, publishJournal, restore } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { folderTarget, temporaryFolder } from "../support/stores.js";

const withZstd = test.skipIf(!process.env.CI && spawnSync("zstd", ["--version"]).status !== 0);

/** Thread `cold` is archived, and `warm` is live. Each is owned by a person of its own name. */
async function setUp() {
  const { db, agent } = await databaseWith();
  const admin = new pg.Pool({ connectionString: db.adminUrl }).on("error", () => {});
  onCleanup(() => admin.end());
  await installLedger(admin, ["public"]);
  const record = new RunRecord();
  for (const id of ["cold", "warm"]) {
    const turns = [{ ...begin(), owner: id, speaker: id }];
    const thread: Thread = { id, application: { name: "", schema: "public" }, brief: false, turns, deletions: [] };
    record.threads.set(id, thread);
    await agent.say(id, "hello");
  }
  const store = folderTarget();
  const context = testContext(db, { store: store.url, allowTriggers: [DELETE_TRIGGER] });
  await archive(context, { ...EVERYTHING, threadIds: ["cold"] });
  const types = await readColumnTypes(admin, ["public"]);
  const reader = new StoreReader(folderObjects(store.path), types, [], temporaryFolder());
  const archives = await collect(list(context));

  /** What became of the rows that are gone, and the problems. */
  const check = async (listed = archives) => {
    await publishJournal(context);
    const contents = await reader.contents();
    const events = new Events(record, await readLedger(admin), await reader.journalIn(contents), digestsIn(contents));
    const [live, stored] = [await readLiveRows(admin, ["public"]), await reader.archivesIn(contents)];
    const findings = new Findings();
    const gone = checkRows(events, { when: "now", live, stored, listed }, findings);
    return { gone: [...new Set([...gone].map(([row, fate]) => `${row.thread} ${fate}`))], problems: findings.problems };
  };
  return { db, context, record, check, file: join(store.path, archives[0]?.key ?? "") };
}

withZstd("every row is found, until its archive is damaged, missing or out of the catalog", async () => {
  const { check, file } = await setUp();
  expect(await check()).toEqual({ gone: [], problems: [] });

  const bytes = readFileSync(file);
  writeFileSync(file, bytes.subarray(0, -1));
  expect((await check()).gone).toEqual(["cold lost"]);
  rmSync(file);
  expect((await check()).problems).toContainEqual(expect.stringContaining("1 listed archives are damaged or missing"));
  writeFileSync(file, bytes);
  expect((await check()).gone).toEqual([]);
  expect((await check([])).gone).toEqual(["cold lost"]);
});

withZstd("an archive stands in only for the very bytes that were deleted", async () => {
  const { db, context, check } = await setUp();
  await restore(context, { threadIds: ["cold"] });
  await db.query("update checkpoints set metadata = '{}' where thread_id = 'cold' and parent_checkpoint_id is null");
  await db.query("delete from checkpoints where thread_id = 'warm'");
  expect(await check()).toEqual({ gone: [], problems: [] });

  await context.db.query("delete from checkpoints");
  expect((await check()).gone).toEqual(["cold lost"]);
  await context.db.query("update checkpoint_blobs set blob = 'other' where channel = 'notes' and thread_id = 'cold'");
  expect((await check()).problems).toContainEqual(expect.stringContaining("1 rows were restored that nobody wrote"));
});

withZstd("an erasure excuses a thread's rows only if its owner had asked by then", async () => {
  const { context, record, check } = await setUp();
  const asked = begin();
  await eraseAll(context, { threadIds: ["cold"], reason: "asked", overrideRetention: true });
  record.erasures.push({ ...asked, person: "warm", erased: [], complete: false });
  expect((await check([])).gone).toEqual(["cold erased unasked"]);
  record.erasures.push({ ...asked, began: Date.now() + 1, person: "cold", erased: [], complete: false });
  expect((await check([])).gone).toEqual(["cold erased unasked"]);
  record.erasures.unshift({ ...asked, person: "cold", erased: [], complete: false });
  expect(await check([])).toEqual({ gone: ["cold erased"], problems: [] });
});

test("the check imports nothing of the product", () => {
  const folder = new URL("../../chaos/check/", import.meta.url);
  const sources = readdirSync(folder).map((name) => readFileSync(new URL(name, folder), "utf8"));
  expect(sources.join("\n").match(/from "\.\.\/.*"/g)).toBeNull();
});
