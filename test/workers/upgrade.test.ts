import { expect, it } from "vitest";
import { MIGRATIONS } from "../../src/catalog/migrations/index.js";
import { runs } from "../../src/index.js";
import { testContext } from "../support/coldthread.js";
import { archiveOnly, eraseNow, wholeDump } from "../support/compliance.js";
import { createDatabase } from "../support/postgres.js";
import { BACKENDS, deployment, queuesOf, sibling, startWorker, until } from "./support.js";

it("keeps the runs of an earlier release, each with a status", async () => {
  const db = await createDatabase();
  await db.query(`create schema coldthread;
    create table coldthread.migrations (version int primary key, applied_at timestamptz default now());
    ${MIGRATIONS[0]};
    insert into coldthread.migrations values (1);
    insert into coldthread.runs (mode, actor, nightly, seen_at, finished_at, totals, error) values
      ('archive', 'ann', true, now(), now(), '{"archived": 4, "stopped": null}', null),
      ('archive', 'ann', true, now(), now(), '{"archived": 5, "stopped": "time"}', null),
      ('archive', 'ann', true, now(), now(), '{"stopped": "error"}', 'Deletion was paused by "bo" at noon'),
      ('trim', 'ann', false, now(), now(), '{"failed": 2}', '2 of its threads failed'),
      ('copy', 'ann', false, now() - interval '1 hour', null, null, null)`);
  expect((await runs(testContext({ url: db.ownerUrl }))).reverse()).toMatchObject([
    { id: 1, status: "done", outcome: "done", actor: "ann", full: true, totals: { archived: 4 } },
    { id: 2, status: "partial", outcome: "done", canRetry: false },
    { id: 3, status: "paused", outcome: "failed" },
    { id: 4, status: "failed", outcome: "failed", mode: "trim", error: "2 of its threads failed", causes: [] },
    { id: 5, status: "failed", outcome: "killed" },
  ]);
});

it.each(BACKENDS)("finishes or names what an earlier release queued in %s, and leaves none of it", async (backend) => {
  const { context, agent } = await deployment(backend, ["cold", "live"]);
  await archiveOnly(context, "cold");
  const { queues, delivered } = await queuesOf(context);
  const author = { actor: "ada" };
  const orders = {
    rehydrate: { author, request: { schema: "public", threadIds: ["cold"] } },
    sweep: { author, request: { schemas: ["public"], olderThan: 0, limit: 1, threadIds: ["live"] } },
    batch: { author, batch: { schema: "public", threadIds: ["live"] } },
    chore: { author, kind: "heal", schemas: ["public"] },
  };
  for (const [name, order] of Object.entries(orders)) {
    const options = { delay: name === "chore" ? 600_000 : 0 };
    await queues.use(name, (queue) => queue.add("job", { json: JSON.stringify({ order }) }, options));
  }
  const workers = await Promise.all([context, sibling(context)].map((each) => startWorker(each)));
  const logged = (text: string) => workers.flatMap((worker) => worker.logged(text));
  await until(() => logged("Restore finished").length && logged("Heal finished").length);
  expect(await agent.transcript("cold")).toHaveLength(2);
  expect(await runs(context)).toMatchObject([
    { actor: "ada", status: "failed", error: expect.stringContaining("upgrade"), asked: { limit: 1 }, canRetry: true },
    { status: "done" },
  ]);
  for (const name of Object.keys(orders)) expect(await delivered(name)).toEqual([]);
});

it("does not restore a copy under an id that was erased while an earlier release's queue had the job", async () => {
  const { context, db } = await deployment("postgres", ["original", "ada's copy"]);
  await archiveOnly(context, "original");
  const { queues } = await queuesOf(context);
  const order = { author: { actor: "bo" }, request: { schema: "public", threadIds: ["original"], as: "ada's copy" } };
  await queues.use("rehydrate", (queue) => queue.add("job", { json: JSON.stringify({ order }) }));
  expect(await eraseNow(context, "ada's copy")).toMatchObject([{ outcome: "erased" }]);
  const worker = await startWorker(context);
  await until(() => worker.logged("Restore finished").length);
  expect(await wholeDump(db)).not.toContain("ada's copy");
});
