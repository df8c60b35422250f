import { describe, expect, it } from "vitest";
import { archive, archiveOnQueue, forget, init, restoreOnQueue } from "../../src/index.js";
import { archivedIds } from "../support/catalog.js";
import { EVERYTHING } from "../support/coldthread.js";
import { eraseFromQueue } from "../support/internals.js";
import { dumpRows } from "../support/postgres.js";
import { BACKENDS, deployment, gate, onDownload, queuesOf, startWorker, until } from "./support.js";

const threadId = 'ada"@example.com';
const thread = { schema: "public", threadId };

it("sets up no queue where none was ever used", async () => {
  const { context, db } = await deployment("postgres", []);
  await init(context);
  expect(await eraseFromQueue(context, thread)).toEqual({ rewritten: 0, busy: 0 });
  expect(await db.admin("select from pg_tables where schemaname = 'coldthread_queue'")).toEqual([]);
});

it("takes an id out of a failure's wording for the command line too", async () => {
  const { context } = await deployment("postgres", [threadId]);
  await forget(context, threadId);
  const queues = await queuesOf(context);
  await startWorker(context);
  const request = { schema: "public", threadIds: [threadId] };
  await queues.restores.add("refused", { order: { author: context.author, request } }, { awaited: true });
  await until(() => queues.restores.isIdle());
  expect(JSON.stringify(await queues.jobs())).toContain("--even-if-forgotten");
  expect(await eraseFromQueue(context, thread)).toEqual({ rewritten: 1, busy: 0 });
  expect(JSON.stringify(await queues.jobs())).not.toContain("example.com");
});

describe.each(BACKENDS)("on %s", (backend) => {
  it("takes an id out of waiting jobs, which then do the rest of their work and no more", async () => {
    const { context, db } = await deployment(backend, [threadId, "back", "named", "unnamed"]);
    await archive(context, { ...EVERYTHING, threadIds: ["back"] });
    const queues = await queuesOf(context);
    const reports = Promise.all([
      archiveOnQueue(context, { ...EVERYTHING, threadIds: [threadId, "named"] }),
      archiveOnQueue(context, { ...EVERYTHING, threadIds: [threadId] }),
      restoreOnQueue(context, { threadIds: ["back", threadId] }),
      restoreOnQueue(context, { threadIds: ["back"], as: threadId }),
    ]);
    await until(async () => (await queues.jobs()).length === 4);
    expect(await eraseFromQueue(context, { ...thread, schema: "other" })).toEqual({ rewritten: 0, busy: 0 });
    expect(await eraseFromQueue(context, thread)).toEqual({ rewritten: 4, busy: 0 });
    expect(JSON.stringify(await queues.jobs())).not.toContain("example.com");
    await startWorker(context);
    expect(await reports).toMatchObject([{ archived: 1 }, { archived: 0 }, { restored: 1 }, { restored: 0 }]);
    expect(await archivedIds(db)).toEqual(["back", "named"]);
  });

  it("counts jobs in hand, then cleans a sweep's place, outcomes and messages", async () => {
    const { context, db } = await deployment(backend, [threadId, "b"], { limits: { concurrency: 1, batchThreads: 1 } });
    const queues = await queuesOf(context);
    const held = gate();
    await onDownload(context, held.pass);
    const first = await startWorker(context);
    const request = { threadIds: [threadId] };
    await queues.restores.add(
      "uncollected",
      { order: { author: context.author, request: { ...request, schema: "public" } } },
      { awaited: true },
    );
    await until(() => queues.restores.isIdle());
    const report = archiveOnQueue(context, EVERYTHING);
    await until(() => held.waiting);
    expect(await eraseFromQueue(context, thread)).toEqual({ rewritten: 1, busy: 2 });
    const stopped = first.stop();
    await until(() => first.logged("Stopping").length);
    held.open();
    await stopped;

    expect(await eraseFromQueue(context, thread)).toEqual({ rewritten: 2, busy: 0 });
    expect(JSON.stringify(await queues.jobs())).not.toContain("example.com");
    await startWorker(context);
    expect(await report).toMatchObject({ failed: 0, error: null });
    expect((await dumpRows(db)).checkpoints).toEqual([]);
  });
});
