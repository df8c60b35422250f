import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { type Context, erasureReceipt, expire, extract, type Receipt, verifyJournal } from "../../src/index.js";
import { CATALOG_SQL } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, wholeDump } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import {
  ARCHIVE_KEY,
  aroundStore,
  beforeStatement,
  connect,
  failStore,
  untilBlocked,
} from "../support/interference.js";
import { entriesOf, filesUnder } from "../support/journal.js";
import { archiveKeys, pathOf } from "../support/objects.js";
import { site, sweep, trim } from "../support/people.js";
import { cloneOf, onStoreOf } from "../support/recovery.js";
import { contentOf, idsIn, newFolder, rowsOf, textsIn } from "./support.js";

const disk = vi.hoisted(() => ({ beforeChange: undefined as ((path: string) => unknown) | undefined }));

vi.mock("node:fs/promises", async (original) => {
  const real = await original<typeof import("node:fs/promises")>();
  const watched = (["open", "rename", "rm"] as const).map((name) => [
    name,
    async (path: string, ...rest: unknown[]) => {
      if (rest[0] !== "r" && String(path).includes("/chats/")) await disk.beforeChange?.(path);
      return Reflect.apply(real[name], real, [path, ...rest]);
    },
  ]);
  return { ...real, ...Object.fromEntries(watched) };
});

afterEach(() => {
  disk.beforeChange = undefined;
});

const format = "jsonl";
const AT_ONCE = { keep: "0s", grace: "0s", thenDelete: true };

async function listedNow(context: Context, { receiptId }: Receipt) {
  return (await erasureReceipt(context, receiptId)).threads[0].remains.extracts;
}

test("a later run reads what changed, removes what has gone, and keeps what it could not read", async () => {
  const { db, agent, saver } = await databaseWith("same", "talks", "erased", "expired", "deleted", "lost");
  const context = testContext(db, { retention: AT_ONCE });
  await archiveOnly(context, "expired");
  const out = newFolder();
  const onProgress = vi.fn();
  const first = await extract(context, { out, format }, { onProgress });
  expect(first).toMatchObject({ threads: 6, messages: 12, read: 6, finished: true });
  expect(onProgress.mock.lastCall).toMatchObject([{ done: 6, total: 6 }]);
  const modes = [out, join(out, "threads"), ...filesUnder(out)].map((path) => statSync(path).mode & 0o077);
  expect(new Set(modes)).toEqual(new Set([0]));
  expect(await extract(context, { out })).toEqual({ ...first, read: 0 });
  expect(await entriesOf(context, "extract")).toHaveLength(6);

  await agent.say("talks", "again");
  await agent.say("new", "hello");
  await saver.deleteThread("deleted");
  await expire(context);
  const [preview] = await eraseNow(context, "erased", { dryRun: true });
  const [receipt] = await eraseNow(context, "erased");
  const listed = [{ id: first.extract, folder: expect.stringContaining(out), actor: "tester" }];
  expect([preview.remains.extracts, receipt.remains.extracts]).toMatchObject([listed, listed]);
  expect(await extract(context, { out })).toMatchObject({ threads: 4, messages: 10, read: 2, removed: 3 });
  expect(idsIn(out)).toEqual(["lost", "new", "same", "talks"]);
  expect(await listedNow(context, receipt)).toEqual([]);
  // A new conversation under the id is not what was erased.
  await agent.say("erased", "someone else");
  await extract(context, { out });
  expect(await listedNow(context, receipt)).toEqual([]);

  await archiveOnly(context, "lost");
  const path = pathOf(context, (await archiveKeys(context))[0]);
  const archive = readFileSync(path);
  rmSync(path);
  expect(await extract(context, { out })).toMatchObject({ removed: 0, failed: 1, incomplete: 1, finished: true });
  expect(textsIn(out, "lost")).toHaveLength(2);
  writeFileSync(path, archive);
  expect(await extract(context, { out })).toMatchObject({ read: 1, failed: 0, incomplete: 0, messages: 12 });

  writeFileSync(filesUnder(join(out, "messages"))[0], "altered\n");
  expect(await extract(context, { out })).toMatchObject({ read: 5, messages: 12 });
  expect(rowsOf(out, "messages")).toHaveLength(12);
  expect(await verifyJournal(context)).toMatchObject({ sound: true });
});

test("nothing of an erased person stays, and a thread that cannot be judged does", async () => {
  const { db, context, app } = await site({ labels: { idPattern: "{team}:*" } });
  const { say } = await app();
  await say("red:zelda-1", "secret words", { user_id: "zelda" });
  const out = join(dirname(newFolder()), "Zelda");
  const request = { out, format, where: { user_id: "zelda" } } as const;
  await extract(context, request);

  const team = { out: newFolder(), format, where: { team: "red" } } as const;
  await extract(context, team);
  const unjudged = await extract({ ...context, settings: { ...context.settings, labels: {} } }, team);
  expect(unjudged).toMatchObject({ threads: 1, removed: 0, unlabelled: 1 });

  const [receipt] = await eraseNow(context, "red:zelda-1");
  expect(receipt.remains.extracts).toHaveLength(2);
  expect(await extract(context, request)).toMatchObject({ threads: 0, removed: 1, finished: true });
  expect(JSON.stringify(contentOf(out)) + (await wholeDump(db))).not.toMatch(/zelda|secret words/i);
  expect(await listedNow(context, receipt)).toMatchObject([{ folder: expect.stringContaining(team.out) }]);
});

test("with the store down it still removes, but never a thread that is there", async () => {
  const { db, agent } = await databaseWith("a", "b", "c");
  const context = testContext(db, { retention: AT_ONCE });
  const keeping = testContext(db, { store: context.settings.store });
  const out = newFolder();
  await extract(context, { out, format });
  await archiveOnly(context, "a");
  await agent.say("a", "a second conversation");
  await archiveOnly(keeping, "a", "b");
  await extract(context, { out });
  expect(textsIn(out, "a")).toHaveLength(4);
  expect(await expire(context)).toMatchObject({ expired: 1 });
  await agent.say("b", "more");
  await eraseNow(context, "c");

  const mend = await failStore(context, "download", /^/);
  expect(await extract(context, { out })).toMatchObject({ finished: false, failures: [{ code: "unavailable" }] });
  expect([idsIn(out), textsIn(out, "a"), textsIn(out, "b").length]).toEqual([["b"], [], 2]);
  expect(JSON.parse(readFileSync(join(out, "extract.json"), "utf8")).lastRun).toBeNull();
  mend();
  expect(await extract(context, { out })).toMatchObject({ threads: 2, messages: 6, finished: true });
});

test("an erasure during a run either keeps the thread out or lists the extract", async () => {
  const { db, agent } = await databaseWith("before", "after", "busy");
  const context = testContext(db);
  await sweep(context, "busy");
  const out = newFolder();
  const receipts: Receipt[] = [];
  const other = await connect(db.url);
  await other.query(`begin; ${CATALOG_SQL.lockThread("busy")}`);
  beforeStatement(/pg_try_advisory_xact_lock_shared/, async () =>
    receipts.push(...(await eraseNow(context, "before"))),
  );
  const running = extract(context, { out, format });
  await untilBlocked(db);
  receipts.push(...(await eraseNow(context, "after")));
  await other.query("commit");
  await running;
  expect(receipts.map(({ remains }) => remains.extracts.length)).toEqual([0, 1]);
  expect(idsIn(out)).toEqual(["busy"]);
  expect(await entriesOf(context, "extract")).toHaveLength(2);
  expect(await listedNow(context, receipts[1])).toEqual([]);

  // What a turn in flight writes after an erasure has the whole conversation again.
  await agent.say("late", "my secret");
  agent.hooks.draft = async () => {
    await vi.waitUntil(async () => (await db.query("select from checkpoints where thread_id = 'late'")).length === 6);
    await eraseNow(context, "late");
  };
  await agent.say("late", "more");
  await extract(context, { out });
  expect(idsIn(out)).toEqual(["busy"]);
});

test("after a kill at any instant, the next run leaves each row once and nothing erased", async () => {
  const { db, agent } = await databaseWith("same", "talks", "erased-1", "erased-2");
  const context = testContext(db);
  const out = newFolder();
  const instants: string[] = [];
  disk.beforeChange = () => {
    instants.push(newFolder());
    cpSync(out, instants.at(-1), { recursive: true });
    expect(existsSync(join(out, "threads")) ? idsIn(out).filter((id) => id === "same").length : 0).toBeLessThan(2);
  };
  await extract(context, { out, format });
  await agent.say("talks", "again");
  await eraseNow(context, "erased-1");
  await extract(context, { out, format });

  // This kill comes between the removal from the files and its entry in the journal.
  const [receipt] = await eraseNow(context, "erased-2");
  disk.beforeChange = (path) => path.endsWith(".tool_calls") && existsSync(path) && Promise.reject(new Error("killed"));
  await expect(extract(context, { out })).rejects.toThrow("killed");
  disk.beforeChange = undefined;
  expect(await listedNow(context, receipt)).toHaveLength(1);
  await extract(context, { out });
  expect(await listedNow(context, receipt)).toEqual([]);

  expect(instants.length).toBeGreaterThan(30);
  const tables = (folder: string) =>
    ["threads", "messages"].map((table) =>
      rowsOf(folder, table)
        .map((row) => JSON.stringify(row))
        .sort(),
    );
  const recover = async (folder: string) => {
    await extract(context, { out: folder, format });
    expect(tables(folder)).toEqual(tables(out));
    expect(Object.values(contentOf(folder)).join()).not.toContain("erased-");
  };
  for (const folder of instants) await recover(folder);
});

test("it writes again only the parts that changed, and leaves every file that is not its own", async () => {
  const { db, agent } = await databaseWith("b-small");
  // With its answer, this fills a part.
  await agent.say("a-large", "x".repeat(4.5e6));
  const context = testContext(db);
  const [out, other] = [newFolder(), newFolder()];
  await extract(context, { out, format });
  await extract(context, { out: other, format, threadIds: ["b-small"] });
  const [large, small] = filesUnder(join(out, "messages")).sort();
  const { ino } = statSync(large);
  const names = ["part-00000-c000.snappy.parquet", "part-000003.jsonl", `${basename(small)}.bak`, "notes.txt"];
  const foreign = [...names, basename(filesUnder(join(other, "messages"))[0])].flatMap((name) =>
    ["", "messages", ".extract"].map((folder) => join(out, folder, name)),
  );
  for (const path of foreign) writeFileSync(path, "");

  await agent.say("b-small", "again");
  expect(await extract(context, { out })).toMatchObject({ read: 1, threads: 2, messages: 6 });
  expect([statSync(large).ino, existsSync(small)]).toEqual([ino, false]);
  expect(foreign.filter((path) => !existsSync(path))).toEqual([]);
  expect(rowsOf(out, "messages")).toHaveLength(6);
});

test("it takes every schema, masks credentials, and removes nothing of a schema that it cannot read", async () => {
  const { db, context, app } = await site({ schemas: ["public", "tenant_*"], index: ["user_id", "api_key"] });
  const [main, tenant] = [await app(), await app("tenant_b")];
  await main.say("same", "in public", { user_id: "alice", api_key: "sk-secret" });
  await tenant.say("same", "in the tenant", { user_id: "bob" });
  const out = newFolder();
  expect(await extract(context, { out, format })).toMatchObject({ threads: 2, unlabelled: 0 });
  expect(rowsOf(out, "threads").map(({ schema, labels }) => [schema, JSON.parse(labels)])).toEqual([
    ["public", { user_id: ["alice"], api_key: ["‹masked›"] }],
    ["tenant_b", { user_id: ["bob"] }],
  ]);
  expect(JSON.stringify(contentOf(out))).not.toContain("sk-secret");
  const cwd = dirname(out);
  writeFileSync(join(cwd, "coldthread.yaml"), 'schemas: [public, "tenant_*"]');
  const args = ["extract", "--out", "filtered", "--where", "api_key=sk-secret", "--json"];
  const filtered = await runCli(args, envOf(context), { cwd });
  expect([filtered.code, filtered.json()]).toMatchObject([0, { threads: 1, unlabelled: 1 }]);

  await tenant.say("trimmed", "first");
  await trim(context, "trimmed");
  await tenant.say("trimmed", "second");
  await extract(context, { out });
  const whole = rowsOf(out, "messages");
  await db.admin("alter schema tenant_b rename to reloading");
  expect(await extract(context, { out })).toMatchObject({ threads: 3, removed: 0, failed: 2 });
  expect(rowsOf(out, "messages")).toEqual(whole);
  await db.admin("alter schema reloading rename to tenant_b");

  await eraseNow(context, "same", { schema: "public" });
  await db.admin("alter table tenant_b.checkpoints enable row level security");
  await expect(extract(context, { out })).rejects.toThrow("row-level security");
  expect(textsIn(out, "same")).toEqual(["in the tenant", expect.any(String)]);
});

test("a run that is stopped, or loses its lock, takes nothing away", async () => {
  const { db, agent } = await databaseWith("same", "talks");
  const context = testContext(db);
  const out = newFolder();
  await extract(context, { out, format });
  await agent.say("talks", "again");
  const untouched = { threads: 2, messages: 4, removed: 0, finished: false };
  expect(await extract(context, { out }, { signal: AbortSignal.abort() })).toMatchObject(untouched);
  const stop = new AbortController();
  beforeStatement(/to_json\(array\[count/, async () => stop.abort());
  expect(await extract(context, { out }, { signal: stop.signal })).toMatchObject(untouched);

  const before = rowsOf(out, "messages");
  beforeStatement(/pg_try_advisory_xact_lock_shared/, () =>
    db.admin(`select pg_terminate_backend(pid) from pg_stat_activity
      where datname = current_database() and state = 'idle in transaction' and query = 'select'`),
  );
  await expect(extract(context, { out })).rejects.toThrow();
  expect(rowsOf(out, "messages")).toEqual(before);
});

test("it refuses what would mix two extracts, and changes nothing", async () => {
  const { db } = await databaseWith("a", "b");
  const context = testContext(db);
  await sweep(context, "a");
  const out = newFolder();
  await expect(extract(context, { out, threadIds: ["nobody"] })).rejects.toMatchObject({ exitCode: 3 });
  await expect(extract(context, { out, where: { usr: "x" } })).rejects.toMatchObject({ exitCode: 2 });
  expect(existsSync(out)).toBe(false);
  mkdirSync(out);
  for (const name of ["notes.txt", "extract.json"]) {
    writeFileSync(join(out, name), "{}");
    await expect(extract(context, { out })).rejects.toThrow(/is no extract|another program/);
    await expect(extract(context, { out: join(out, name) })).rejects.toThrow(/Cannot write.*ENOTDIR/);
    expect(contentOf(out)).toEqual({ [name]: "{}" });
    rmSync(join(out, name));
  }

  const request = { out, format, threadIds: ["a", "b"] } as const;
  const unhook = await aroundStore(context, "download", ARCHIVE_KEY, async (run) => {
    await expect(extract(context, request)).rejects.toThrow("Another extract is writing");
    const holdsVacuumBack =
      "datname = current_database() and state = 'idle in transaction' and backend_xmin is not null";
    expect(
      await db.admin(`select from pg_stat_activity where ${holdsVacuumBack} and query ~ '^select( where|$)'`),
    ).toEqual([]);
    return run();
  });
  expect(await extract(context, request)).toMatchObject({ threads: 2, failed: 0 });
  unhook();

  const before = contentOf(out);
  await expect(extract(context, { out })).rejects.toThrow("another selection");
  await expect(extract(context, { ...request, format: "parquet" })).rejects.toThrow("in the format jsonl");
  await expect(extract(testContext((await databaseWith("a")).db), request)).rejects.toThrow("another database");
  const behind = onStoreOf(context, await cloneOf(db));
  await sweep(context, "b");
  await expect(extract(behind, request)).rejects.toThrow("behind its store");
  expect(contentOf(out)).toEqual(before);

  expect(await extract(context, { ...request, threadIds: ["b"] })).toMatchObject({ removed: 1 });
  expect(idsIn(out)).toEqual(["b"]);
});
