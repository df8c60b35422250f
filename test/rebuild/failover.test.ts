import { beforeAll, describe, expect, test, vi } from "vitest";
import {
  archive,
  exportBundle,
  forget,
  init,
  listHolds,
  pendingErasures,
  publishJournal,
  rebuild,
  replay,
  restore,
  restoreOnQueue,
  search,
  verifyJournal,
} from "../../src/index.js";
import { wrap } from "../langgraph/support.js";
import { STATEMENT, standings } from "../support/catalog.js";
import { collect, EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, hold, release } from "../support/compliance.js";
import { openSaver, supportAgent } from "../support/conversations.js";
import { addressOf, on, ownServer, promote, startCopy, stopFollowing } from "../support/copies.js";
import { beforeEachQuery, beforeStatement } from "../support/interference.js";
import { copyAsService, copyJournalAfter, finishCopying, recognisesServer } from "../support/internals.js";
import { createDatabase, dumpRows } from "../support/postgres.js";
import { onStoreOf } from "../support/recovery.js";
import { startServer, threadPath } from "../support/serving.js";

const ARCHIVED = ["continued", "forgotten", "erased", "untouched", "also untouched"];
const LIVE = ["forked", "behind", "erased live", "erased, id reused", "erased, used since", "released"];

/** Two deployments on one primary. One is idle while the replica lags, and the other is not. */
async function failOver() {
  const primary = await ownServer();
  const name = await addressOf(primary);
  const deploy = async (...threadIds: string[]) => {
    const db = await createDatabase({ clusterUrl: primary.url });
    const saver = await openSaver({ ownerUrl: on(name, db.ownerUrl) });
    const agent = supportAgent(saver);
    for (const id of threadIds) await agent.say(id, `hello from ${id}`);
    return { db, saver, agent, context: testContext({ url: on(name, db.url) }) };
  };
  const [idle, busy] = [await deploy("a"), await deploy(...ARCHIVED, ...LIVE)];
  const { agent, context } = busy;
  await archive(idle.context, { ...EVERYTHING, mode: "copy" });
  await archiveOnly(context, ...ARCHIVED);
  await hold(context, "released");
  const replica = await startCopy(primary.url, { standby: true });
  // A process that is running when the primary fails.
  const server = await startServer(onStoreOf(context, { url: on(name, busy.db.url) }));
  await stopFollowing(replica, primary);

  await restore(context, { threadIds: ["continued"] });
  await forget(context, "forgotten");
  for (const id of ["erased", "erased live", "erased, id reused", "erased, used since"]) await eraseNow(context, id);
  await release(context, "released");
  const talkedTo = ["continued", "forked", "behind", "erased, id reused", "begun since"];
  for (const id of talkedTo) await agent.say(id, "on the primary");
  await archiveOnly(context, ...talkedTo);

  await primary.kill();
  await promote(replica);
  await name.leadTo(replica);
  for (const id of ["forked", "erased, used since"]) await agent.say(id, "on the replica");
  return {
    idle,
    ...busy,
    server,
    replica,
    rowsOf: (id: string) => dumpRows({ adminUrl: on(replica, busy.db.adminUrl) }, "public", id),
  };
}

describe("after the promotion of a replica that lagged", () => {
  let site: Awaited<ReturnType<typeof failOver>>;
  beforeAll(async () => {
    site = await failOver();
  }, 240_000);

  test("a catalog that lost nothing carries on, and a service vouches for the other routes to it", async () => {
    const { idle, replica } = site;
    const direct = onStoreOf(idle.context, { url: on(replica, idle.db.url) });
    await expect(init(direct)).rejects.toMatchObject({ exitCode: 4 });
    copyJournalAfter(idle.context, 20);
    await finishCopying(idle.context);
    const stop = copyAsService(idle.context);
    await vi.waitUntil(() => recognisesServer(direct), 30_000);
    stop();
    expect(await archive(direct, EVERYTHING)).toMatchObject({ archived: 1, error: null });
  });

  test("no way of restoring serves an older generation, a deleted chat or an erased one", async () => {
    const { context, saver, server, rowsOf } = site;
    const reasons = { continued: "a newer generation", erased: "has been erased", forgotten: "deleted by its user" };
    const failures = Object.entries(reasons).map(([threadId, reason]) => ({
      threadId,
      message: expect.stringContaining(reason),
    }));
    const sorted = ({ failures }) => failures.toSorted((a, b) => a.threadId.localeCompare(b.threadId));
    await expect(archive(context, EVERYTHING)).rejects.toMatchObject({ exitCode: 4 });

    const agent = supportAgent(wrap(saver, context));
    for (const [id, reason] of Object.entries(reasons)) {
      await expect(agent.say(id, "I am back")).rejects.toThrow(reason);
      const answer = await server.admin.post(threadPath(id, "/recall"), { namespace: "", found: false });
      expect(JSON.stringify(answer.body)).toContain(reason);
    }
    const all = await restore(context, { all: true });
    expect([all.restored, sorted(all)]).toMatchObject([2, failures]);
    expect(sorted(await restoreOnQueue(context, { threadIds: Object.keys(reasons) }))).toMatchObject(failures);
    expect(await restore(context, { threadIds: ["forgotten"], as: "copy" })).toMatchObject({ failed: 1 });
    for (const id of Object.keys(reasons)) expect((await rowsOf(id)).checkpoints).toEqual([]);
    expect(await restore(context, { threadIds: ["continued"], generation: 1, as: "older" })).toMatchObject({
      failures: [{ exitCode: 4, message: expect.stringContaining("coldthread rebuild") }],
    });
  });

  test("nor does a replay, a search or an export give out the rows of an erased thread", async () => {
    const { context } = site;
    await expect(replay(context, "erased live")).rejects.toThrow("has been erased");
    await expect(replay(context, "erased", { generation: 1 })).rejects.toThrow("has been erased");
    expect(await search(context, "hello from erased", {}, { onHit() {} })).toMatchObject({ found: 0, failed: 5 });
    const sink = { add: vi.fn(), finish: vi.fn(), abort: vi.fn() };
    await expect(exportBundle(context, { threadIds: ["erased live"] }, sink)).rejects.toThrow("has been erased");
    expect((await replay(context, "behind")).messages).toHaveLength(2);
  });

  test("new chats begin during the rebuild, which erases again, and says which thread forked", async () => {
    const { context, saver, agent, rowsOf } = site;
    const wrapped = supportAgent(wrap(saver, context));
    const forkedRows = await rowsOf("forked");
    const meanwhile = beforeStatement(STATEMENT.lockGlobally, async () => {
      await wrapped.say("new", "hello");
      await expect(wrapped.say("begun since", "I am back")).rejects.toThrow("being rebuilt");
    });
    const report = await rebuild(context);
    expect(meanwhile.fired).toBe(true);

    expect(report).toMatchObject({ fork: null, merged: 1, forked: 1, erasedAgain: 2, inService: true });
    expect(report.problems).toMatchObject([
      { threadId: "erased, used since", exitCode: 4 },
      { threadId: "forked", exitCode: 4, message: expect.stringContaining("has forked") },
    ]);
    expect(await rowsOf("erased live")).toEqual({ checkpoints: [], checkpoint_blobs: [], checkpoint_writes: [] });
    expect(await pendingErasures(context)).toMatchObject({ waiting: [], unfinished: [] });
    expect(await collect(listHolds(context))).toEqual([]);
    expect(await standings(context)).toMatchObject({ forgotten: "forgotten@1", continued: "archived@2" });
    for (const id of ["continued", "behind", "begun since"])
      expect(await wrapped.transcript(id)).toContain("on the primary");
    expect((await wrapped.transcript("erased, id reused"))[0]).toBe("on the primary");
    expect(await wrapped.transcript("erased, used since")).toContain("on the replica");

    expect(await restore(context, { threadIds: ["forked"] })).toMatchObject({ skipped: 1 });
    expect(await restore(context, { threadIds: ["forked"], generation: 1 })).toMatchObject({ failed: 1 });
    expect(await rowsOf("forked")).toEqual(forkedRows);
    await restore(context, { threadIds: ["forked"], generation: 1, as: "its other branch" });
    expect(await agent.transcript("its other branch")).toContain("on the primary");
    expect(await archiveOnly(context, "forked")).toMatchObject({ archived: 1, error: null });
    expect(await wrapped.transcript("forked")).toContain("on the replica");
  });
});

test("a process that has checked the primary does not copy a promoted replica's journal", async () => {
  const primary = await ownServer();
  const name = await addressOf(primary);
  const db = await createDatabase({ clusterUrl: primary.url });
  const agent = supportAgent(await openSaver({ ownerUrl: on(name, db.ownerUrl) }));
  for (const id of ["a", "b"]) await agent.say(id, "hello");
  const context = testContext({ url: on(name, db.url) });
  await archiveOnly(context, "a");
  const replica = await startCopy(primary.url, { standby: true });
  await stopFollowing(replica, primary);
  await archiveOnly(context, "b");
  const copying = onStoreOf(context, { url: on(name, db.url) });
  beforeEachQuery(copying, /from coldthread.control where rebuilding/, async () => {
    await primary.kill();
    await promote(replica);
    await name.leadTo(replica);
    expect(await restore(context, { threadIds: ["a"] })).toMatchObject({ restored: 1 });
  });

  const failure = await publishJournal(copying).catch(String);
  expect(await rebuild(context)).toMatchObject({ journal: { strayCopies: 0, missing: 0 } });
  expect(await verifyJournal(context)).toMatchObject({ faults: [] });
  expect(failure).toContain("Postgres restarted");
}, 120_000);
