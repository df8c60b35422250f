import { describe, expect, it } from "vitest";
import { archive, archiveOnQueue, restoreOnQueue, runs } from "../../src/index.js";
import { archivedIds } from "../support/catalog.js";
import { EVERYTHING, testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, tag, wholeDump } from "../support/compliance.js";
import { freePort } from "../support/internals.js";
import { dumpRows } from "../support/postgres.js";
import { deployment, gate, onDownload, queuesOf, sibling, startWorker, until } from "./support.js";

const threadId = 'ada"@example.com';
const ERASED = [{ outcome: "erased" }];

// With the queue in Postgres, a dump has the catalog and the queue both.
describe("an erasure", () => {
  it("needs no queue to take an id out of waiting jobs, which then do the rest of their work and no more", async () => {
    const { context, db } = await deployment("postgres", [threadId, "back", "named", "unnamed"]);
    await archiveOnly(context, "back");
    const { jobs } = await queuesOf(context);
    const reports = Promise.all([
      archiveOnQueue(context, { ...EVERYTHING, threadIds: [threadId, "named"] }),
      archiveOnQueue(context, { ...EVERYTHING, threadIds: [threadId] }),
      restoreOnQueue(context, { threadIds: ["back", threadId] }),
      restoreOnQueue(context, { threadIds: ["back"], as: threadId }),
    ]);
    await until(async () => (await jobs()).length === 4);
    const queueDown = { store: context.settings.store, queueUrl: `redis://127.0.0.1:${await freePort()}` };
    expect(await eraseNow(testContext(db, queueDown), threadId)).toMatchObject(ERASED);
    expect(await wholeDump(db)).not.toContain("example.com");
    await startWorker(context);
    expect(await reports).toMatchObject([{ archived: 1 }, { archived: 0 }, { restored: 1 }, { restored: 0 }]);
    expect(await archivedIds(db)).toEqual(["back", "named"]);
  });

  it("does not wait for a running sweep, which then never records the id again", async () => {
    const limits = { concurrency: 1, batchThreads: 2 };
    const { context, db, agent } = await deployment("postgres", ["a", threadId, "b"], { limits });
    const [first, last] = [gate(), gate()];
    const ofWorker = sibling(context);
    let current = first;
    await onDownload(ofWorker, () => current.pass());
    const worker = await startWorker(ofWorker);
    const report = archiveOnQueue(context, EVERYTHING);
    await until(() => first.waiting === 2);
    // It is in a batch, and is the sweep's place.
    expect(await eraseNow(context, threadId)).toMatchObject([{ destroyed: { rows: expect.toSatisfy(Boolean) } }]);
    expect(await wholeDump(db)).not.toContain("example.com");
    const stopped = worker.stop();
    await until(() => worker.logged("Stopping").length);
    first.open();
    await stopped;
    expect(await wholeDump(db)).not.toContain("example.com");

    current = last;
    await startWorker(ofWorker);
    await until(() => last.waiting);
    expect(await wholeDump(db)).not.toContain("example.com");
    last.open();
    expect(await report).toMatchObject({ archived: 2, error: null });
    expect((await dumpRows(db)).checkpoints).toEqual([]);

    await agent.say(threadId, "a new conversation under the same id");
    expect(await archiveOnQueue(context, EVERYTHING)).toMatchObject({ archived: 1 });
  });

  it("takes the id and the person's label out of failed runs", async () => {
    const { context, db } = await deployment("postgres", [threadId, "b"]);
    await tag(db, threadId, { user_id: "ada@example.com" });
    await db.query(`create table feedback as select thread_id, checkpoint_ns, checkpoint_id from checkpoints;
      alter table feedback add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints`);
    await archive(context, EVERYTHING);
    await archive(context, { ...EVERYTHING, where: { user_id: "ada@example.com" } });
    await archive(context, { schemas: ["elsewhere"], threadIds: ["b"] }).catch(() => {});
    await db.query("drop table feedback");
    expect(await eraseNow(context, threadId)).toMatchObject(ERASED);
    expect(await eraseNow(context, "b")).toMatchObject(ERASED);
    expect(await wholeDump(db)).not.toContain("example.com");
    expect(await runs(context)).toMatchObject([
      { status: "failed" },
      { canRetry: false, causes: [{ count: 1 }] },
      { canRetry: true, causes: [{ count: 2 }] },
    ]);
    expect(await db.admin("select request from coldthread.jobs where run = 3")).toMatchObject([
      { request: { threadIds: ["b"] } },
    ]);
  });
});
