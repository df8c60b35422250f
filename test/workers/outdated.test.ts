// A job can outlast the settings that it was made from, and the threads that it names.
import { expect, it } from "vitest";
import { archiveOnQueue, forget, pause, restoreOnQueue, runs, UnavailableError } from "../../src/index.js";
import { archivedIds, missSchedules } from "../support/catalog.js";
import { EVERYTHING, HOUR, testContext } from "../support/coldthread.js";
import { eraseNow, tag, wholeDump } from "../support/compliance.js";
import { dumpRows } from "../support/postgres.js";
import { deployment, gate, ids, onDownload, queuesOf, sibling, startWorker, until } from "./support.js";

it("carries a scheduled sweep on after a restart, unless the policy has changed", async () => {
  const schedule = { cron: `0 ${new Date(Date.now() + 12 * HOUR).getUTCHours()} * * *`, pace: "full" } as const;
  const settings = { schedule, limits: { concurrency: 1, batchThreads: 1 } };
  const { context, db } = await deployment("postgres", ids(3), { ...settings, policy: { finished: "0s" } });
  await (await startWorker(context)).stop();
  await missSchedules(db, 1, `sweep at ${schedule.cron} UTC`);
  for (const archived of [ids(1), ids(2)]) {
    const [held, ofWorker] = [gate(), sibling(context)];
    await onDownload(ofWorker, held.pass);
    const worker = await startWorker(ofWorker);
    await until(() => held.waiting);
    const stopped = worker.stop();
    await until(() => worker.logged("Stopping").length);
    held.open();
    await stopped;
    expect(await archivedIds(db)).toEqual(archived);
  }
  await startWorker(testContext(db, { ...settings, store: context.settings.store, policy: { finished: "90d" } }));
  await until(async () => (await runs(context))[0].finishedAt);
  expect(await archivedIds(db)).toEqual(ids(2));
  expect(await runs(context)).toMatchObject([
    { status: "partial", error: expect.stringContaining("settings changed"), canRetry: false },
  ]);
});

it("does not restore a forgotten thread in place when the id of its copy is erased between attempts", async () => {
  const { context, db, agent } = await deployment("postgres", ["deleted"]);
  await forget(context, "deleted");
  const [held, ofWorker] = [gate(), sibling(context)];
  await onDownload(ofWorker, async () => {
    await held.pass();
    throw new UnavailableError("The store is down");
  });
  const worker = await startWorker(ofWorker);
  const report = restoreOnQueue(context, { threadIds: ["deleted"], as: "copy", evenIfForgotten: true });
  await until(() => held.waiting);
  const stopped = worker.stop();
  await until(() => worker.logged("Stopping").length);
  held.open();
  await stopped;
  await agent.say("copy", "hello");
  expect(await eraseNow(context, "copy")).toMatchObject([{ outcome: "erased" }]);
  await startWorker(context);
  expect(await report).toMatchObject({ restored: 0 });
  expect((await dumpRows(db)).checkpoints).toEqual([]);
});

it("keeps neither the label of a sweep that ends after an erasure, nor an id from an earlier release's queue", async () => {
  const erased = "chat of ada@example.com";
  const { context, db } = await deployment("postgres", [erased, "b"]);
  await tag(db, erased, { user_id: "ada@example.com" });
  const { queues, jobs } = await queuesOf(context);
  const order = { author: { actor: "bo" }, request: { schemas: ["public"], threadIds: [erased, "b"] } };
  await queues.use("sweep", (queue) => queue.add("job", { json: JSON.stringify({ order }) }));
  const labelled = archiveOnQueue(context, { ...EVERYTHING, where: { user_id: "ada@example.com" } });
  await until(async () => (await jobs()).length);
  expect(await eraseNow(context, erased)).toMatchObject([{ outcome: "erased" }]);
  await pause(context, "incident");
  await Promise.all([expect(labelled).rejects.toThrow("incident"), startWorker(context)]);
  expect(await wholeDump(db)).not.toContain("example.com");
  expect(await runs(context)).toMatchObject([
    { status: "failed", asked: { threads: 1 }, canRetry: true },
    { status: "paused", canRetry: false },
  ]);
});
