import { readFileSync } from "node:fs";
import { beforeAll, describe, expect, test } from "vitest";
import {
  archive,
  type Context,
  expire,
  extend,
  forget,
  init,
  listHolds,
  listJournal,
  pendingErasures,
  rebuild,
  reindex,
  replay,
  restore,
  restoreOnQueue,
  search,
  verify,
  verifyJournal,
} from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { standings } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { collect, EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, rebuiltElsewhere, release } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { addressOf, on, ownServer, startCopy } from "../support/copies.js";
import { pretendMachine } from "../support/internals.js";
import { filesUnder } from "../support/journal.js";
import { pathOf } from "../support/objects.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";

const REFUSED = { exitCode: 4, message: expect.stringContaining("is a copy of") };

let server: Awaited<ReturnType<typeof ownServer>>;
beforeAll(async () => {
  server = await ownServer();
});

async function productionWith(...threadIds: string[]) {
  const db = await createDatabase({ clusterUrl: server.url });
  const agent = supportAgent(await openSaver(db));
  for (const id of threadIds) await agent.say(id, `hello from ${id}`);
  return { db, agent };
}

const contentOf = (context: Context) =>
  Object.fromEntries(filesUnder(pathOf(context, "")).map((path) => [path, readFileSync(path, "base64")]));
const heldIn = async (context: Context) => (await collect(listHolds(context))).map(({ threadId }) => threadId);

test("a physical clone reads everything, and nothing that it does reaches the store", async () => {
  const { db } = await productionWith("archived", "returning", "forgotten", "held", "live");
  const production = testContext(db);
  await archiveOnly(production, "archived", "returning");
  await forget(production, "forgotten");
  await hold(production, "held");
  const copy = await startCopy(server.url);
  const labels = { idPattern: "{user_id}d" };
  const clone = onStoreOf(production, { url: on(copy, db.url) }, { labels, retention: { thenDelete: true } });
  const before = contentOf(production);

  const erasing = await runCli(
    ["erase", "archived", "--reason", "a test", "--override-retention", "--yes"],
    envOf(clone),
  );
  expect(erasing).toMatchObject({ code: 4, stderr: expect.stringContaining("only reads") });
  const changes = [
    () => release(clone, "held"),
    () => hold(clone, "live"),
    () => archive(clone, EVERYTHING),
    () => forget(clone, "live"),
    () => expire(clone),
    () => extend(clone, { all: true, until: new Date("2099-01-01"), reason: "a test" }),
    () => reindex(clone),
    () => init(clone),
  ];
  for (const change of changes) await expect(change()).rejects.toMatchObject(REFUSED);
  await expect(restoreOnQueue(clone, { all: true })).rejects.toThrow("no workers of its own");

  const wrapped = wrap(await openSaver({ ownerUrl: on(copy, db.ownerUrl) }), clone);
  expect(await supportAgent(wrapped).transcript("returning")).toContain("hello from returning");
  await supportAgent(wrapped).say("new", "hello");
  expect((await replay(clone, "archived")).messages[0]).toMatchObject({ content: "hello from archived" });
  expect(await search(clone, "hello from", {}, { onHit() {} })).toMatchObject({ found: 5, failed: 0 });
  expect(await verify(clone)).toMatchObject({ checked: 4, damaged: 0 });
  const restoring = { threadIds: ["archived", "forgotten"], evenIfForgotten: true };
  expect(await restore(clone, restoring)).toMatchObject({ restored: 2 });
  await Promise.all([wrapped.close(), clone.close()]);

  expect(contentOf(production)).toEqual(before);
  expect(await archiveOnly(production, "live")).toMatchObject({ archived: 1, error: null });
});

describe("when a clone has used the store all the same", () => {
  /** Production, a clone of it, and what a test in the clone does. */
  async function fork(address: "its own" | "production's") {
    const { db, agent } = await productionWith("held", "erased", "asked for", "deleted", "talked to", "resting");
    const name = await addressOf(server);
    const production = testContext({ url: on(name, db.url) });
    await archiveOnly(production, "resting");
    await hold(production, "held");
    const copy = await startCopy(server.url);
    if (address === "production's") await name.leadTo(copy);
    const clone = onStoreOf(production, { url: on(address === "its own" ? copy : name, db.url) });
    if (address === "its own") await rebuild(clone);

    await release(clone, "held");
    await eraseNow(clone, "erased");
    await hold(clone, "asked for", "TEST");
    await eraseNow(clone, "asked for");
    await release(clone, "asked for", "TEST");
    await forget(clone, "deleted");
    await restore(clone, { threadIds: ["resting"] });
    const tester = supportAgent(await openSaver({ ownerUrl: on(copy, db.ownerUrl) }));
    for (const id of ["talked to", "resting"]) await tester.say(id, "a test turn");
    await archiveOnly(clone, "talked to", "resting");
    await clone.close();
    await name.leadTo(server);
    return { db, agent, production };
  }

  const WITHHELD = { erasures: 2, releases: 1, deletions: 1, archives: 4 };

  test("production's rebuild carries out none of it, nor does any later one", async () => {
    const { db, production } = await fork("production's");
    const rows = await dumpRows(db);
    await expect(archive(production, EVERYTHING)).rejects.toThrow("Another database has used");

    const { code, stdout } = await runCli(["rebuild", "--json"], envOf(production));
    expect({ code, ...JSON.parse(stdout) }).toMatchObject({ code: 4, fork: WITHHELD, merged: 0, inService: true });
    expect(stdout).toMatch(/released the hold of case \\"LIT-1\\" on thread \\"held\\"/);
    expect(stdout).toMatch(/erased thread \\"erased\\"/);
    expect(await rebuild(production)).toMatchObject({ fork: null, problems: [] });
    expect(await expire(production)).toMatchObject({ erasures: { done: 0, pending: 0 } });
    await restore(production, { threadIds: ["talked to", "deleted"] });
    expect(await dumpRows(db)).toEqual(rows);
    expect(await heldIn(production)).toEqual(["held"]);
    expect(await collect(listJournal(production, { threadIds: ["held"] }))).toContainEqual(
      expect.objectContaining({ action: "hold", note: "court order" }),
    );
    expect(await verifyJournal(production)).toMatchObject({ sound: true });

    await archiveOnly(production, "erased", "deleted");
    const heir = await rebuiltElsewhere(production);
    expect(heir.report.problems).toEqual([]);
    expect(await heldIn(heir.context)).toEqual(["held"]);
    expect(await pendingErasures(heir.context)).toMatchObject({ waiting: [], unfinished: [] });
    await restore(heir.context, { all: true });
    const revived = supportAgent(await openSaver(heir.db));
    for (const id of ["erased", "deleted", "resting"]) expect(await revived.transcript(id)).toHaveLength(2);
    expect(await revived.transcript("talked to")).toEqual([]);
  });

  test("that holds after production has crashed too, until it is told to accept the fork", async () => {
    const { db, agent, production } = await fork("its own");
    await server.kill();
    await server.start();
    const rows = await dumpRows(db);
    expect(await rebuild(production)).toMatchObject({ fork: WITHHELD, problems: [{ exitCode: 4 }] });
    expect(await dumpRows(db)).toEqual(rows);

    expect(await rebuild(production, { acceptFork: true })).toMatchObject({ merged: 1, erasedAgain: 1, problems: [] });
    expect(await heldIn(production)).toEqual([]);
    expect(await agent.transcript("erased")).toEqual([]);
    expect(await agent.transcript("talked to")).toContain("a test turn");
    expect(await pendingErasures(production)).toMatchObject({ waiting: [{ threadId: "asked for" }] });
    expect(await standings(production)).toMatchObject({ resting: "archived@2", deleted: "forgotten@1" });
  });
});

test("a local address vouches for a changed server only on the deployment's own machine", async () => {
  const { db } = await productionWith("a");
  const [local, tunnel] = [await addressOf(server), await addressOf(server)];
  const production = testContext({ url: on(local, db.url) });
  const from = (machine: string, boot: string, address = local) => {
    const context = onStoreOf(production, { url: on(address, db.url) });
    pretendMachine(context, machine, boot);
    return context;
  };
  await archive(from("db1", "1"), EVERYTHING);
  await init(from("laptop", "2", tunnel));
  const copy = await startCopy(server.url);

  for (const address of [local, tunnel]) await address.leadTo(copy);
  await expect(init(from("staging", "3"))).rejects.toMatchObject(REFUSED);
  await expect(init(from("a container beside production's", "1"))).rejects.toMatchObject(REFUSED);
  await expect(init(from("laptop", "2", tunnel))).rejects.toMatchObject(REFUSED);

  for (const address of [local, tunnel]) await address.leadTo(server);
  await server.restart();
  await expect(init(from("the disk's image", "4"))).rejects.toMatchObject(REFUSED);
  await init(from("a new container", "1"));
  await server.kill();
  await server.start();
  await init(from("db1", "after a reboot"));
  await init(from("laptop", "2", tunnel));
});
