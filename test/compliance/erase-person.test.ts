import { describe, expect, test, vi } from "vitest";
import {
  type Context,
  cancelErasures,
  eraseAll,
  erasePending,
  erasureReceipt,
  erasureReceipts,
  expire,
  pendingErasures,
  restore,
  setGuard,
} from "../../src/index.js";
import { CATALOG_SQL } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { collect, envOf, testContext } from "../support/coldthread.js";
import { hold, rebuiltElsewhere, release, wholeDump } from "../support/compliance.js";
import { loadInput } from "../support/corpus.js";
import { ANY_KEY, aroundStore, THREAD_KEY } from "../support/interference.js";
import { readHealthFigures } from "../support/internals.js";
import { beforeUpload, storeText } from "../support/journal.js";
import { archiveKeys } from "../support/objects.js";
import { ALICE, BOB, gate, names, remember, site, sweep } from "../support/people.js";
import { dumpRows } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";

const ERASE = { reason: "asked", overrideRetention: true };
const HER = { ...ERASE, where: ALICE };
const erasure = { store: [["memories", "{user_id}"]] };
const NO_ROWS = { checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] };
const pending = (context: Context) => collect(erasePending(context));

describe("the long-term store", () => {
  test("goes with the person, after their hold, and shows in the dry run", async () => {
    const { db, context, app } = await site({ erasure });
    const { say } = await app();
    const left = await remember(db);
    await say("hers", "hello", ALICE);
    expect(await eraseAll(context, { ...HER, dryRun: true })).toMatchObject({
      id: null,
      longTermStore: { outcome: "would-erase", items: 2 },
    });
    expect(await eraseAll(context, { ...HER, overrideRetention: false })).toMatchObject({
      id: null,
      outcome: "refused",
      longTermStore: { items: 0 },
    });

    await hold(context, "hers");
    const { id, ...waiting } = await eraseAll(context, HER);
    expect(waiting).toMatchObject({ outcome: "pending", longTermStore: { outcome: "pending", items: 0 } });
    await pending(context);
    expect(await left()).toHaveLength(4);
    await release(context, "hers");
    await expire(context);
    expect(await left()).toEqual(["memories:alice2", "memories:bob"]);
    expect(await erasureReceipt(context, id ?? "")).toMatchObject({
      outcome: "erased",
      threads: [{ threadId: "hers", outcome: "erased" }],
      longTermStore: { items: 2 },
    });
    expect(await wholeDump(db)).not.toMatch(/alice\b/);
    expect(storeText(context)).not.toMatch(/alice\b/);
  });

  test("stays under a hold on a person who has no thread, and once the request is withdrawn", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("his", "hello", BOB);
    const left = await remember(db);
    await hold(context, { where: ALICE });
    expect(await eraseAll(context, HER)).toMatchObject({ outcome: "pending", threads: [] });
    await cancelErasures(context, { where: ALICE, reason: "withdrawn" });
    await release(context, { where: ALICE });
    await pending(context);
    expect(await left()).toHaveLength(4);
  });

  test("is listed as pending when nothing else of the request is, and its end is told", async () => {
    const { db, context, app } = await site({ erasure });
    await (await app()).say("his", "hello", BOB);
    await remember(db);
    await hold(context, { where: ALICE });
    const { id } = await eraseAll(context, HER);
    expect(await pendingErasures(context)).toMatchObject({ waiting: [], storeItems: [{ where: ALICE }] });
    expect(await readHealthFigures(context.db)).toMatchObject({ pendingErasures: 1 });
    await release(context, { where: ALICE });
    expect(await collect(erasePending(context, true))).toMatchObject([{ outcome: "would-erase", receiptId: id }]);
    expect(await pending(context)).toMatchObject([{ outcome: "erased", receiptId: id }]);
    expect(await pendingErasures(context)).toMatchObject({ storeItems: [] });
  });

  test("is left, and named, where the request is not for all of one person", async () => {
    const { db, context, app } = await site({ erasure, index: ["user_id", "tenant"] });
    await (await app()).say("hers", "hello", { ...ALICE, tenant: "acme" });
    const left = await remember(db);
    const requests = [
      { where: { user_id: "alice:deep" } },
      { where: { user_id: "al.*" } },
      { where: ALICE, until: new Date(0) },
      { where: { ...ALICE, tenant: "acme" } },
    ];
    const notes = [];
    for (const request of requests)
      notes.push((await eraseAll(context, { ...ERASE, ...request })).longTermStore.notes.join());
    expect(await left()).toHaveLength(4);
    expect(notes.slice(2)).toEqual([
      expect.stringContaining("by label alone"),
      expect.stringContaining("not divided by tenant"),
    ]);
  });
});

describe("an agent server's tables", () => {
  const threadIds = ["5B0C7D0E111142228333444455556666"];

  test("are named by the receipt", async () => {
    const { threads } = await eraseAll(testContext(await loadInput("server-tables")), { ...ERASE, threadIds });
    expect(threads).toMatchObject([{ outcome: "erased", remains: { tables: ["public.run", "public.thread"] } }]);
  });

  test("are erased if the settings name them", async () => {
    const db = await loadInput("server-tables");
    const context = testContext(db, { erasure: { tables: [{ name: "thread" }, { name: "run" }] } });
    const erased = [{ destroyed: { tableRows: 2 }, remains: { tables: [] } }];
    await sweep(context);
    expect((await eraseAll(context, { ...ERASE, threadIds, dryRun: true })).threads).toMatchObject(erased);
    expect((await eraseAll(context, { ...ERASE, threadIds })).threads).toMatchObject(erased);
    expect(await wholeDump(db)).not.toContain("Where is my refund?");
  });

  test("are not erased if a cascade would take another thread's rows", async () => {
    const { db, context, app } = await site({ erasure: { tables: [{ name: "chats" }] } });
    const { say } = await app();
    await db.query(`create table chats (thread_id text primary key, forked_from text references chats on delete cascade);
      insert into chats values ('a"\\', null), ('fork', 'a"\\')`);
    for (const id of ['a"\\', "fork"]) await say(id, "hello");
    const before = await dumpRows(db);
    const erase = async (id: string) => (await eraseAll(context, { ...ERASE, threadIds: [id] })).outcome;
    expect(await erase('a"\\')).toBe("refused");
    const { username, pathname } = new URL(db.url);
    await db.admin(`alter role ${username} in database ${pathname.slice(1)} set track_counts = off`);
    const uncounted = await eraseAll(
      testContext(db, { store: context.settings.store, erasure: { tables: [{ name: "chats" }] } }),
      { ...ERASE, threadIds: ['a"\\'] },
    );
    expect(uncounted.threads).toMatchObject([{ problem: { message: expect.stringContaining("track_counts") } }]);
    await db.admin(`alter role ${username} in database ${pathname.slice(1)} reset track_counts`);
    expect(await dumpRows(db)).toEqual(before);
    expect([await erase("fork"), await erase('a"\\'), await db.query("table chats")]).toEqual(["erased", "erased", []]);
  });
});

describe("a run in flight", () => {
  /** Erases the thread while its first node runs, and returns the run's ending. */
  async function eraseMidTurn({ db, context }: Awaited<ReturnType<typeof site>>, agent) {
    await agent.say("t", "my secret");
    let receipt: unknown;
    agent.hooks.draft = async () => {
      await vi.waitUntil(async () => (await db.query("select from checkpoints")).length === 6);
      receipt = await eraseAll(context, { ...ERASE, threadIds: ["t"] });
    };
    const ending = await agent.say("t", "more").catch((error: unknown) => error);
    agent.hooks.draft = undefined;
    expect(receipt).toMatchObject({
      outcome: "pending",
      threads: [{ problem: { message: expect.stringContaining("in flight") } }],
    });
    return ending;
  }

  test.each([
    ["erase --pending", pending],
    ["a retry", (context: Context) => eraseAll(context, { ...ERASE, threadIds: ["t"] })],
    ["a sweep", (context: Context) => sweep(context)],
  ])("writes the thread back, and %s destroys that too", async (_name, finish) => {
    const place = await site();
    const { db, context } = place;
    const { bare } = await place.app();
    await eraseMidTurn(place, bare);
    expect(await bare.transcript("t")).toContain("my secret");
    await finish(context);
    expect([await dumpRows(db), await archiveKeys(context)]).toEqual([NO_ROWS, []]);
    expect(await erasureReceipts(context, { threadIds: ["t"] })).toMatchObject([{ outcome: "erased" }]);

    await bare.say("t", "a new chat");
    await pending(context);
    await sweep(context);
    expect(await bare.transcript("t")).toHaveLength(2);
  });

  test("is ended by the wrapper", async () => {
    const place = await site();
    const agent = await place.app();
    expect(await eraseMidTurn(place, agent)).toMatchObject({ code: "refused" });
    await vi.waitFor(async () => expect(await dumpRows(place.db)).toEqual(NO_ROWS));
    expect(await pending(place.context)).toMatchObject([{ outcome: "erased" }]);
    await agent.say("t", "a new chat");
    expect(await agent.transcript("t")).toHaveLength(2);
  });

  test("is refused by the guard", async () => {
    const place = await site();
    const { bare } = await place.app();
    await place.db.query(`grant trigger on all tables in schema public to ${new URL(place.db.url).username}`);
    await setGuard(place.context, "on");
    expect(await eraseMidTurn(place, bare)).toMatchObject({ code: "CT003" });
    expect(await bare.transcript("t")).toEqual([]);
  });
});

test("an erasure is pending until a dead sweep's upload has landed and gone", async () => {
  const { db, context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  const [started, mayLand, landed, never] = [gate(), gate(), gate(), gate()];
  const other = onStoreOf(context, db);
  const dying = beforeUpload(other, "threads/", () => {
    started.open();
    return mayLand.opened;
  });
  await aroundStore(other, "download", THREAD_KEY, () => {
    landed.open();
    return never.opened;
  });
  void sweep(dying).catch(() => {});
  onCleanup(never.open);

  await started.opened;
  expect(await eraseAll(context, HER)).toMatchObject({ outcome: "pending" });
  expect(await pending(context)).toMatchObject([{ outcome: "pending" }]);
  mayLand.open();
  await landed.opened;
  expect(await archiveKeys(context)).toHaveLength(1);
  expect(await pending(context)).toMatchObject([{ outcome: "erased" }]);
  expect(await archiveKeys(context)).toEqual([]);
});

test("an object that a store only says it has destroyed is found by a plain listing", async () => {
  const { context, app } = await site();
  await (await app()).say("t", "hello", ALICE);
  await sweep(context);
  const mend = await aroundStore(context, "destroy", ANY_KEY, async () => ({ removed: 0, remaining: [] }));
  expect(await eraseAll(context, HER)).toMatchObject({
    outcome: "failed",
    threads: [{ remains: { objectVersions: { length: 1 } } }],
  });
  mend();
  expect(await eraseAll(context, HER)).toMatchObject({ outcome: "erased" });
});

test("everything works under a publication for all tables", async () => {
  const { db, context, app } = await site();
  await db.admin("set client_min_messages = error; create publication everything for all tables");
  await (await app()).say("t", "hello", ALICE);
  await sweep(context);
  await restore(context, { threadIds: ["t"], as: "copy" });
  expect(await eraseAll(context, HER)).toMatchObject({ outcome: "erased", threads: [{ copy: false }, { copy: true }] });
  const keyless = await db.admin(CATALOG_SQL.keylessTables);
  expect(keyless).toEqual([]);
});

test("a receipt is the same for a retry, when fetched again, and after a rebuild, and names nobody in plain text", async () => {
  const { db, context, app } = await site();
  const { say } = await app();
  for (const id of ["first-thread", "second-thread"]) await say(id, "hello", ALICE);
  await sweep(context, "first-thread");
  const erase = (...more: string[]) =>
    runCli(["erase", ...more, "--reason", "asked", "--override-retention", "--yes", "--json"], envOf(context));
  const first = await erase("--where", "user_id=alice");
  expect(first.lines()).toMatchObject([{ outcome: "erased" }, { outcome: "erased" }]);
  expect(await erase("--where", "user_id=alice")).toMatchObject({
    code: 0,
    stdout: first.stdout,
    stderr: first.stderr,
  });
  const fetched = (await runCli(["receipt", first.lines()[0].receiptId, "--json"], envOf(context))).json();
  expect(fetched.threads).toEqual(first.lines());
  expect(await wholeDump(db)).not.toMatch(/alice|first-thread/);

  await say("third-thread", "hello", ALICE);
  await eraseAll(context, HER);
  const again = await erasureReceipts((await rebuiltElsewhere(context)).context, { where: ALICE });
  expect(JSON.parse(JSON.stringify(again))).toMatchObject([fetched, { threads: [{ threadId: "third-thread" }] }]);
});

test("a confirmation covers only what its preview showed", async () => {
  const { context, app } = await site();
  const { say } = await app();
  await say("seen", "hello", ALICE);
  const { preview } = await eraseAll(context, { ...HER, dryRun: true });
  await say("unseen", "hello", ALICE);
  await expect(eraseAll(context, { ...HER, preview })).rejects.toMatchObject({ exitCode: 4 });
  expect(await names(context)).toEqual(["seen", "unseen"]);
  await sweep(context);
  for (const change of [
    () => say("seen", "one more turn", ALICE),
    () => restore(context, { threadIds: ["unseen"], toSchema: "audit" }),
  ]) {
    const { preview } = await eraseAll(context, { ...HER, dryRun: true });
    await change();
    await expect(eraseAll(context, { ...HER, preview })).rejects.toMatchObject({ exitCode: 4 });
  }
  const confirmed = { ...HER, preview: (await eraseAll(context, { ...HER, dryRun: true })).preview };
  await sweep(context);
  const receipt = await eraseAll(context, confirmed);
  expect(receipt).toMatchObject({ outcome: "erased" });
  expect(await eraseAll(context, confirmed)).toMatchObject({ id: receipt.id });
});

test("an erasure that waited does not take a conversation that another person has since had under the id", async () => {
  const { context, app } = await site();
  const { say, wrapped, transcript } = await app();
  await say("1", "hello", ALICE);
  await hold(context, "1");
  await eraseAll(context, HER);
  await wrapped.deleteThread("1");
  await say("1", "mine now", BOB);
  await release(context, "1");
  expect(await pending(context)).toMatchObject([{ outcome: "refused" }]);
  expect(await transcript("1")).toContain("mine now");
});
