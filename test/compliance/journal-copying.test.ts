import { execFileSync } from "node:child_process";
import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import type { Context } from "../../src/index.js";
import { init, pause, publishJournal, rebuild, replay, runWorker, verifyJournal } from "../../src/index.js";
import { rehydrating } from "../../src/langgraph/index.js";
import { wrap } from "../langgraph/support.js";
import { proxied, versionedTarget } from "../store/helpers.js";
import { newKey } from "../support/age.js";
import { deleteEntries, forgeJournalCopy, unsealedEntries } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { collect, DAY, envOf, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, rebuiltElsewhere } from "../support/compliance.js";
import { databaseWith, supportAgent } from "../support/conversations.js";
import { mustInject } from "../support/interference.js";
import { copyJournalAfter, finishCopying, whileJournalLocked } from "../support/internals.js";
import { beforeUpload, filesUnder, note, storeText } from "../support/journal.js";
import { pathOf } from "../support/objects.js";
import { readOnlyUrl } from "../support/read-only.js";
import { onStoreOf } from "../support/recovery.js";
import { API_TOKEN, signIn, startServer, threadPath } from "../support/serving.js";
import { hasServer, temporaryFolder } from "../support/stores.js";

const built = (path: string) => new URL(`../../dist/src/${path}`, import.meta.url);

async function setUp(overrides = {}, env = process.env) {
  const made = await databaseWith("live", "old");
  const context = testContext(made.db, overrides, env);
  await archiveOnly(context, "old");
  return { ...made, context };
}

/** How often the copies in a folder store have the action. */
const copied = (context: Context, action: string) => storeText(context).split(`"action":"${action}"`).length - 1;
const soon = (read: () => unknown) => expect.poll(read, { timeout: 30_000, interval: 100 });
const keysUnder = async (context: Context, prefix: string) =>
  (await collect((await context.store()).list(prefix))).map(({ key }) => key);

describe("every entrance copies its entries", () => {
  test("a command, so that deleting its reading shows", async () => {
    const { db, context } = await setUp();
    expect(await runCli(["replay", "live"], envOf(context))).toMatchObject({ code: 0, stderr: "" });
    await deleteEntries(db, "replay");
    expect(await verifyJournal(context)).toMatchObject({ sound: false, faults: [{ kind: "cut" }] });
  });

  test("a command that fails after journalling, and one whose reader has left", async () => {
    const { context } = await setUp();
    writeFileSync(pathOf(context, (await keysUnder(context, "threads/"))[0]), "rubbish");
    expect((await runCli(["replay", "old"], envOf(context))).code).toBe(5);
    expect(copied(context, "damage")).toBe(1);

    const command = [process.execPath, built("cli/main.js").pathname];
    const env = { ...process.env, ...envOf(context) };
    const said = execFileSync("sh", ["-c", '{ "$0" "$1" search hello 2>&3 | true; } 3>&1', ...command], { env });
    expect([String(said), copied(context, "search-hit")]).toEqual([expect.not.stringContaining("bug"), 1]);
  });

  test("a program, whether or not it closes its context", async () => {
    const { db, context } = await setUp();
    const closing = onStoreOf(context, db);
    await replay(closing, "live");
    await closing.close();
    expect(copied(context, "replay")).toBe(1);

    const main = join(temporaryFolder(), "program.mjs");
    const program = 'await replay(createContext(loadSettings()), "live")';
    writeFileSync(main, `import { createContext, loadSettings, replay } from "${built("index.js")}"; ${program}`);
    expect(await runCli([], envOf(context), { main })).toMatchObject({ code: 0, stderr: "" });
    expect(copied(context, "replay")).toBe(2);
  });

  test("the wrapper, while it stays open", async () => {
    const { saver, context } = await setUp();
    const wrapped = wrap(saver, context);
    await supportAgent(wrapped).say("old", "I am back");
    await wrapped.deleteThread("live");
    await soon(() => [copied(context, "restore"), copied(context, "forget")]).toEqual([1, 1]);
  });

  test("a server, with few objects for many requests", async () => {
    const { context } = await setUp();
    const delay = copyJournalAfter(context);
    await finishCopying(context);
    const before = (await keysUnder(context, "journal/chain/")).length;
    const server = await startServer(context, { workers: false });
    const started = Date.now();
    const { get } = await signIn(server, API_TOKEN);
    for (let request = 0; request < 30; request++) await get(threadPath("live", "/replay"));
    await soon(() => [copied(context, "sign-in"), copied(context, "replay")]).toEqual([1, 30]);
    const written = (await keysUnder(context, "journal/chain/")).length - before;
    expect(written).toBeLessThanOrEqual((Date.now() - started) / delay + 1);
  });

  test("a worker, also for a process that could not", async () => {
    const { db, context } = await setUp();
    const [worker, stop] = [onStoreOf(context, db), new AbortController()];
    copyJournalAfter(worker, 50);
    const onReady = vi.fn();
    const working = runWorker(worker, { signal: stop.signal, onReady });
    onCleanup(() => Promise.all([stop.abort(), working]));
    await soon(() => onReady.mock.calls).toHaveLength(1);
    for (const count of [1, 2]) {
      await replay(context, "live");
      await soon(() => copied(context, "replay")).toBe(count);
    }
  });
});

describe("when copying is impossible", () => {
  test("a silent store fails no pause or reading, and they are copied once it answers", async () => {
    const { target, env, inject, requests } = await proxied();
    const { db, context } = await setUp({ store: target.url }, env);
    inject(mustInject(() => ({ stall: true })));
    const commands = [
      ["pause", "--reason", "incident"],
      ["replay", "live"],
    ];
    for (const result of await Promise.all(commands.map((args) => runCli(args, { ...envOf(context), ...env })))) {
      expect(result).toMatchObject({ code: 0, stderr: expect.stringMatching(/not yet in the store.*5 seconds/) });
    }
    expect(await unsealedEntries(db)).toEqual([]);

    inject(mustInject(() => ({ answer: { status: 503 } })));
    const open = testContext(db, { store: target.url, s3: { attempts: 1 } }, env);
    copyJournalAfter(open, 50);
    const sent = requests.length;
    await replay(open, "live");
    await soon(() => requests.length).toBeGreaterThan(sent + 1);
    inject(undefined);
    await soon(async () => (await keysUnder(context, "journal/chain/")).at(-1)).toMatch(/-0+5-/);
  });

  test("a returning user's turn does not wait for the copy", async () => {
    const { target, env, inject, sent } = await proxied();
    const { db, saver } = await setUp({ store: target.url }, env);
    inject(mustInject(({ operation }) => ({ stall: operation === "PutObject" })));
    const before = sent("PutObject").length;
    const wrapped = rehydrating(saver, { env, settings: { databaseUrl: db.url, store: target.url } });
    onCleanup(() => wrapped.close());
    await supportAgent(wrapped).say("old", "I am back");
    await soon(() => sent("PutObject").length).toBe(before + 1);
    await supportAgent(wrapped).say("old", "and again");
    inject(undefined);
  });

  test("a rebuild that holds the journal's lock keeps no command waiting", async () => {
    const { context } = await setUp();
    await whileJournalLocked(context, async () => {
      const result = await runCli(["pause", "--reason", "incident"], envOf(context));
      expect(result).toMatchObject({ code: 0, stderr: expect.stringContaining("not yet in the store") });
    });
  });

  test("a role that may only read is shown nothing green until another has copied", async () => {
    const { db, context } = await setUp();
    const auditor = onStoreOf(context, { url: await readOnlyUrl(db, "coldthread", "public") });
    await replay(context, "live");
    const [check, summary] = await Promise.all([
      runCli(["journal", "verify"], envOf(auditor)),
      runCli(["report", "--json"], envOf(auditor)),
    ]);
    expect(check).toMatchObject({ code: 1, stdout: expect.not.stringContaining("sound") });
    expect(check.stderr).toMatch(/1 journal entry is not yet copied.*1 not even sealed.*read-only/);
    expect([summary.code, summary.json()]).toMatchObject([1, { journal: { sound: false, uncopied: 1 }, overdue: 1 }]);

    expect(await verifyJournal(context)).toMatchObject({ sound: true, uncopied: 0, entries: 3, copiedThrough: 3 });
    expect(await runCli(["journal", "verify"], envOf(auditor))).toMatchObject({ code: 0, stderr: "" });

    // It waits for a busy process's next copy.
    const busy = onStoreOf(context, db);
    copyJournalAfter(busy, 1000);
    await replay(busy, "live");
    expect(await verifyJournal(auditor)).toMatchObject({ sound: true, copiedThrough: 4 });
  });

  test("the catalog's word that an entry is copied counts for nothing", async () => {
    const { db, context } = await setUp();
    await replay(context, "live");
    await forgeJournalCopy(db);
    const refusing = beforeUpload(context, "journal/", () => Promise.reject(new Error("denied")));
    expect(await verifyJournal(refusing)).toMatchObject({ sound: false, uncopied: 1 });
  });
});

describe("an encrypted store", () => {
  test("gets no copy from a process with no key or another, even before its first archive", async () => {
    const { db } = await databaseWith("live");
    const context = testContext(db, { ageIdentityFile: (await newKey()).file });
    await init(context);
    await note(context, "live", "first");
    await publishJournal(context);
    const before = await keysUnder(context, "");
    for (const ageIdentityFile of [undefined, (await newKey()).file]) {
      const other = onStoreOf(context, db, { ageIdentityFile });
      await pause(other, "an incident");
      await other.close();
    }
    expect(await keysUnder(context, "")).toEqual(before);
    expect(await verifyJournal(context)).toMatchObject({ sound: true, copiedThrough: 3 });
  });

  test("gets no plain journal from a rebuild without the key", async () => {
    const { db, context } = await setUp({ ageIdentityFile: (await newKey()).file });
    await pause(context, "an incident");
    rmSync(pathOf(context, "journal"), { recursive: true });
    const inPlace = await rebuild(onStoreOf(context, db));
    const elsewhere = await rebuiltElsewhere(context);
    await rebuild(elsewhere.context, { partial: true });
    await elsewhere.context.close();
    for (const { problems } of [inPlace, elsewhere.report]) {
      expect(problems.at(-1)).toMatchObject({ code: "key", message: expect.stringContaining("with no key may not") });
    }
    expect(filesUnder(pathOf(context, "")).filter((path) => path.includes("/journal/"))).toEqual([]);
  });
});

test.skipIf(!hasServer("minio"))(
  "with Object Lock, copies are locked whoever writes them, and notes are not",
  async () => {
    const target = await versionedTarget("minio", true);
    const policy = { rules: [{ match: { prefix: "vip-" }, keep: "5d" }] };
    const settings = { store: target.url, policy, retention: { objectLock: "governance", keep: "3d" } };
    const { db, context } = await setUp(settings, target.env);
    const application = testContext(db, { store: target.url }, target.env);
    await note(application, "live", "a reason");
    await application.close();

    const store = await context.store();
    const chain = await keysUnder(context, "journal/chain/");
    expect(chain).toHaveLength(2);
    for (const key of chain) {
      const { lock } = await store.protectionOf({ key });
      expect([lock?.mode, Math.round((lock?.until - Date.now()) / DAY)]).toEqual(["governance", 5]);
    }
    const notes = async () => (await keysUnder(context, "threads/")).filter((key) => key.includes("/note-"));
    expect(await notes()).toHaveLength(1);
    expect(await eraseNow(context, "live")).toMatchObject([{ outcome: "erased" }]);
    expect(await notes()).toEqual([]);
  },
);
