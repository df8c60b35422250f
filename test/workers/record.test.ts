// What an operator finds the morning after: `runs`, the API, the metrics, the webhook and the log tell one story.
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import { expect, it } from "vitest";
import { lockThread } from "../../src/catalog/locks.js";
import { archive, pause, resume, runs, type SettingsInput, UnavailableError, UsageError } from "../../src/index.js";
import { catalogGauges } from "../../src/monitoring/gauges.js";
import { judgeSweeps } from "../../src/monitoring/sweep-health.js";
import { archivedIds, missSchedules } from "../support/catalog.js";
import { onCleanup } from "../support/cleanup.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, HOUR } from "../support/coldthread.js";
import { archiveOnly, hold } from "../support/compliance.js";
import { ANY_KEY, aroundStore } from "../support/interference.js";
import { startServer } from "../support/serving.js";
import { deployment, gate, ids, onDownload, queuesOf, sibling, startWorker, until } from "./support.js";

/** Half a day from now, so that no real slot comes during a test. */
const schedule = { cron: `0 ${new Date(Date.now() + 12 * HOUR).getUTCHours()} * * *`, pace: "full" } as const;

async function site(threadIds: string[], settings: SettingsInput = {}) {
  const hooks: { run: number; status: string; error: string | null }[] = [];
  const listener = createServer(async (request, response) => {
    hooks.push((await json(request)) as (typeof hooks)[number]);
    response.writeHead(200, { connection: "close" }).end();
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  onCleanup(() => listener.close());
  const afterSweep = { webhookUrl: `http://127.0.0.1:${(listener.address() as AddressInfo).port}` };
  const made = await deployment("postgres", threadIds, { policy: { finished: "0s" }, afterSweep, ...settings });
  const store: { fault?: (key: string) => unknown } = {};
  await aroundStore(made.context, "download", ANY_KEY, async (run, key) => {
    await store.fault?.(key);
    return run();
  });
  return { ...made, hooks, store, health: () => judgeSweeps(made.context.db, made.context.settings) };
}

const failWith = (error: Error) => () => Promise.reject(error);

it("records each scheduled sweep that cannot start, and only a sweep that does its work clears it", async () => {
  const { context, db, hooks, store, health } = await site(ids(4), { schedule });
  const { admin } = await startServer(context, { timing: { tick: 50, retry: 300 } });
  expect(await health()).toMatchObject({ state: "none", severity: null });
  const failedJobs = async () => (await admin.get("/api/v1/jobs?status=failed")).body.items.map(({ run }) => run.id);
  /** The run of the next slot, once everything that reports it agrees. */
  async function night() {
    const before = hooks.length;
    await missSchedules(db, 1, `sweep at ${schedule.cron} UTC`);
    await until(() => hooks.length > before);
    const [run] = await runs(context, 1);
    const { id, status, error } = run;
    expect(hooks[before]).toMatchObject({ run: id, status, error });
    expect((await admin.get("/api/v1/runs?limit=1")).body.items).toMatchObject([{ id, status, error }]);
    expect(await health()).toMatchObject({ state: status, run: { id } });
    return run;
  }

  await pause(context, "incident");
  expect(await night()).toMatchObject({ status: "paused", error: expect.stringContaining("incident"), totals: null });
  await resume(context);
  expect([(await health()).severity, await failedJobs()]).toEqual(["warning", []]);

  await db.query(`create function noop() returns trigger language plpgsql as 'begin return old; end';
    create trigger audit before delete on checkpoints for each row execute function noop()`);
  expect(await night()).toMatchObject({ status: "failed", error: expect.stringContaining("audit") });
  await db.query("drop trigger audit on checkpoints");

  store.fault = failWith(new UsageError("The credentials were refused", { hint: "Check them." }));
  expect(await night()).toMatchObject({ status: "failed", error: "The credentials were refused. Check them." });
  store.fault = undefined;
  await archiveOnly(context, "t00");
  await archive(context, { threadIds: ["t01"] });
  await archive(context, { limit: 1 });
  await archive(context, { olderThan: 1000 * HOUR });
  expect([await health(), await failedJobs()]).toMatchObject([{ state: "failed", run: { id: 3 } }, [3, 2]]);
  const metrics = (await admin.get("/metrics")).bytes.toString();
  expect(metrics).toContain('coldthread_sweep_health{state="failed"} 1');
  expect(metrics).toContain("coldthread_last_sweep_failed 1");
  await archive(context);
  expect([await health(), await failedJobs()]).toMatchObject([{ state: "ok", severity: null }, []]);

  store.fault = failWith(new UnavailableError("The store is down"));
  const { id, ...down } = await night();
  expect(down).toMatchObject({ status: "failed", finishedAt: null, retryAt: expect.any(Date) });
  store.fault = undefined;
  await until(() => hooks.at(-1)?.status === "done");
  expect(await runs(context, 1)).toMatchObject([{ id, status: "done", error: null, retryAt: null }]);
});

it("misses a slot while no worker runs, and a day while cron does not", async () => {
  const { context, db, store, health } = await site(["a"], { schedule });
  await queuesOf(context);
  // A worker takes its jobs while the store is down, so that they are on record.
  store.fault = failWith(new UnavailableError("The store is down"));
  await (await startWorker(context)).stop();
  store.fault = undefined;
  await missSchedules(db, 1);
  expect(await health()).toMatchObject({ state: "missed", severity: "error" });
  await archiveOnly(context, "a");
  expect(await health()).toMatchObject({ state: "missed" });

  const withCron = () => judgeSweeps(context.db, { schedule: undefined });
  await archive(context);
  expect([await health(), await withCron()]).toMatchObject([{ state: "ok" }, { state: "ok" }]);
  await db.admin("update coldthread.jobs set created_at = now() - interval '26 hours'");
  expect(await withCron()).toMatchObject({ state: "missed", severity: "warning" });
  store.fault = failWith(new UsageError("The credentials were refused"));
  await expect(archive(context)).rejects.toThrow("refused");
  expect(await withCron()).toMatchObject({ state: "failed", severity: "error" });
});

it("is not green after a sweep that skipped a thread which is still due", async () => {
  const { context, health } = await site(["busy", "free", "held"]);
  await queuesOf(context);
  let held: Promise<unknown> | undefined;
  await onDownload(context, () => (held ??= hold(sibling(context), "held")));
  const report = await context.db.transaction(async (tx) => {
    await lockThread(tx, "public", "busy");
    return archive(context);
  });
  expect(report).toMatchObject({ archived: 1, skipped: 2, leftDue: 1 });
  expect(await health()).toMatchObject({ state: "partial", message: expect.stringContaining("skip 1 thread ") });
  expect(await catalogGauges(context.db, context.settings)).toContainEqual(
    expect.objectContaining({ name: "backlog_threads", value: 1 }),
  );
  await archive(context);
  expect(await health()).toMatchObject({ state: "ok" });
});

it("groups failed threads by cause, and retries exactly the request that failed", async () => {
  const threadIds = ["ann@example.com", "bob@example.com", "cy@example.com", "dee@example.com", "eve@example.com"];
  const { context, db, env, hooks, store } = await site(threadIds, { policy: { finished: "never" } });
  await db.query(`create table feedback as select thread_id, checkpoint_ns, checkpoint_id from checkpoints;
    alter table feedback add foreign key (thread_id, checkpoint_ns, checkpoint_id) references checkpoints`);
  let refused = 0;
  store.fault = (key) =>
    key.endsWith(".tar.zst") &&
    refused++ < 2 &&
    failWith(new UsageError(`Cannot read ${key}`, { hint: "Grant it." }))();
  await archive(context, { ...EVERYTHING, include: "all", limit: 3 });
  const causes = [
    { count: 2, message: "Cannot read an archive. Grant it." },
    { count: 1, message: expect.stringMatching(/"feedback".*Run `coldthread doctor`/) },
  ];
  const [run] = await runs(context);
  expect(run).toMatchObject({ status: "failed", causes, asked: { limit: 3 }, canRetry: true });
  expect(hooks).toMatchObject([{ status: "failed", error: run.error, totals: { causes } }]);
  const { stdout } = await runCli(["runs", "1"], env);
  expect(stdout).toMatch(/2 threads: Cannot read an archive\. Grant it\.\n.*example\.com.*\n.*example\.com/);

  const { admin, logged } = await startServer(context);
  const { body } = await admin.get(`/api/v1/jobs/${run.jobId}`);
  expect(body).toMatchObject({ status: "failed", causes });
  const listed = body.causes.flatMap(({ threads }) => threads.map(({ threadId }) => threadId));
  expect(listed.sort()).toEqual(threadIds.slice(0, 3));

  // The first sweep's limit moved the scan on, so the retry takes the last two threads and the first.
  const retry = async (id: string, ended: number) => {
    const { body } = await admin.post(`/api/v1/jobs/${id}/retry`);
    await until(() => hooks.length === ended);
    return body.id;
  };
  const second = await retry(run.jobId, 2);
  expect(logged).toContainEqual(
    expect.objectContaining({ run: 2, causes: [{ ...causes[1], count: 3, code: "failed", retryable: false }] }),
  );
  expect(JSON.stringify([logged, hooks, await runs(context)])).not.toContain("example.com");
  expect((await admin.get("/api/v1/jobs?status=failed")).body.items).toMatchObject([{ id: second }]);
  await db.query("drop table feedback");
  await retry(second, 3);
  expect(await archivedIds(db)).toHaveLength(3);
  expect(hooks[2]).toMatchObject({ status: "partial", text: "coldthread sweep stopped early" });
  expect((await admin.get("/api/v1/jobs?status=failed")).body.items).toEqual([]);
});

it("takes a sweep over HTTP while the store hangs, counts only what is archived, and tells a pause from a failure", async () => {
  const { context, hooks, store } = await site(["held", ...ids(3)], { limits: { concurrency: 1, batchThreads: 1 } });
  await hold(context, "held");
  const { admin } = await startServer(context);
  const [hang, second] = [gate(), gate()];
  store.fault = hang.pass;
  const { status, body } = await admin.post("/api/v1/sweeps");
  expect([status, body.run.status]).toEqual([202, "running"]);
  expect((await admin.post("/api/v1/sweeps")).body.id).toBe(body.id);

  let reads = 0;
  await onDownload(context, () => ++reads === 2 && second.pass());
  hang.open();
  const job = async () => (await admin.get(`/api/v1/jobs/${body.id}`)).body;
  await until(async () => second.waiting && (await job()).run.totals?.archived);
  expect(await job()).toMatchObject({ progress: { done: 1, total: 3 }, run: { totals: { archived: 1, kept: 1 } } });
  await pause(context, "incident");
  second.open();
  await until(() => hooks.length);
  expect(await runs(context)).toMatchObject([{ status: "paused", totals: { archived: 1 }, canRetry: true }]);
});

it("does not run the jobs that a restored backup had queued", async () => {
  const { context, db } = await site(["a"]);
  const { admin } = await startServer(context, { workers: false });
  await admin.post("/api/v1/sweeps");
  // A rebuild binds the catalog anew, which gives the queues other names.
  await db.admin("update coldthread.jobs set queue = 'of the original'");
  const { queues } = await queuesOf(context);
  await queues.use("sweeps", (queue) => queue.drain());
  await startWorker(context);
  await until(async () => (await runs(context))[0].finishedAt);
  expect(await runs(context)).toMatchObject([{ status: "failed", error: expect.stringContaining("rebuilt") }]);
  expect(await archivedIds(db)).toEqual([]);
});
