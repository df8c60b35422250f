// Times the HTTP API's list and filters on a generated catalog, then asks 50 times at once for one restore.
// Usage: npm run bench:api [-- ARCHIVES]     1,000,000 by default.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { countEntries } from "../src/catalog/journal.js";
import { createContext } from "../src/core/create-context.js";
import { requireStoreIdentity } from "../src/core/ownership.js";
import { measureOverview } from "../src/maintenance/overview-figures.js";
import { newSecret } from "../src/maintenance/tokens.js";
import { type RunningServer, serve } from "../src/server/serve.js";
import { loadSettings } from "../src/settings/load.js";
import { threadDigest } from "../src/store/layout.js";
import { archive } from "../src/sweep/sweep.js";
import { supportAgent } from "../test/support/conversations.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { insertion } from "./synthetic-catalog.js";

const ARCHIVES = Number(process.argv[2] ?? 1_000_000);
const LIVE = 2000;
const ROUNDS = Number(process.env.ROUNDS ?? 40);
const TARGET_MS = 100;
const AT_ONCE = 50;

const FILTERS: Record<string, string> = {
  none: "",
  "id prefix": "prefix=c4ca",
  "status archived": "status=archived",
  "status live": "status=live",
  "status forgotten": "status=forgotten",
  "state, 2%": "state=failed",
  "state, 0.01%": "state=stopped",
  "state, no match": "state=waiting",
  "one user": "where=user_id=4242",
  "one tenant, 1%": "where=tenant=42",
  "one hour": "since=2025-03-01T10:00:00Z&until=2025-03-01T11:00:00Z",
  "one day": "since=2025-03-01&until=2025-03-02",
  "one week": "since=2025-03-01&until=2025-03-08",
  "one month": "since=2025-03-01&until=2025-04-01",
  "tenant and month": "where=tenant=42&since=2025-03-01&until=2025-04-01",
  "archived and failed": "status=archived&state=failed",
  held: "held=true",
  damaged: "damaged=true",
};

const folder = mkdtempSync(join(tmpdir(), "coldthread-bench-"));
const postgres = await startPostgres({ settings: { autovacuum: "off", max_wal_size: "4GB" } });
const overrides = { databaseUrl: postgres.url, store: pathToFileURL(folder).href, index: ["user_id", "tenant"] };
// The generated archives have no objects, which a scrub would report.
const context = createContext(
  loadSettings({ env: { COLDTHREAD_REMOVE: "whole" }, overrides: { ...overrides, scrub: { every: "never" } } }),
);
const saver = PostgresSaver.fromConnString(postgres.url);
const apiToken = newSecret();
let server: RunningServer | undefined;

async function call(path: string, method = "GET"): Promise<{ ms: number; body: Record<string, unknown> }> {
  const start = performance.now();
  const response = await fetch(`${server?.url}/api/v1${path}`, {
    method,
    headers: { authorization: `Bearer ${apiToken}` },
  });
  const body = (await response.json()) as Record<string, unknown>;
  if (response.status !== 200) throw new Error(`${path}: ${JSON.stringify(body)}`);
  return { ms: performance.now() - start, body };
}

async function fill(): Promise<void> {
  const { db } = context;
  await saver.setup();
  for (const threadId of ["model", "returning"]) await supportAgent(saver).say(threadId, "Where is my parcel?");
  await archive(context, { olderThan: 0, threadIds: ["returning"] });
  for (const table of ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]) {
    await db.query(`create temp table copies as select t.*, n from ${table} t, generate_series(1, ${LIVE}) n;
      update copies set thread_id = md5('live' || n); alter table copies drop n;
      insert into ${table} select * from copies; drop table copies`);
  }
  await db.query(insertion(1, ARCHIVES, ARCHIVES));
  await db.query(`update coldthread.threads set status = 'forgotten' where thread_id like '%00';
    update coldthread.archives set damage = 'generated' where thread_id like '%0001';
    insert into coldthread.holds (schema_name, thread_id, case_name, reason, placed_by)
      select schema_name, thread_id, 'case', 'generated', 'bench' from coldthread.threads where thread_id like '%002'`);
  await db.query("vacuum analyze");
}

/** Follows the cursor, and starts again at the end, so that later pages count too. */
async function timePages(name: string, path: string): Promise<void> {
  const times: number[] = [];
  for (let cursor: unknown = null; times.length < ROUNDS; ) {
    const { ms, body } = await call(cursor ? `${path}&cursor=${cursor}` : path);
    times.push(ms);
    cursor = times.length % 5 === 0 ? null : body.nextCursor;
  }
  times.sort((a, b) => a - b);
  const [p50 = 0, p95 = 0] = [0.5, 0.95].map((share) => times[Math.ceil(share * ROUNDS) - 1]);
  if (p95 > TARGET_MS) process.exitCode = 1;
  console.log(
    `${name.padEnd(22)}${p50.toFixed(0).padStart(6)}${p95.toFixed(0).padStart(8)}${p95 > TARGET_MS ? "  MISSED" : ""}`,
  );
}

async function timeRestores(): Promise<void> {
  const answers = await Promise.all(
    Array.from({ length: AT_ONCE }, () => call("/threads/returning/restore?wait=true", "POST")),
  );
  const digest = threadDigest((await requireStoreIdentity(context)).salt, "public", "returning");
  const restores = await countEntries(context.db, digest, "restore");
  if (restores !== 1) process.exitCode = 1;
  const slowest = Math.max(...answers.map(({ ms }) => ms)).toFixed(0);
  console.log(`${AT_ONCE} requests at once: ${restores} restore in the journal, the last answer after ${slowest} ms.`);
}

try {
  await fill();
  const start = performance.now();
  await measureOverview(context);
  console.log(`${ARCHIVES.toLocaleString("en-US")} archives, ${LIVE.toLocaleString("en-US")} live threads, 50 a page.`);
  console.log(`The overview's figures take ${(performance.now() - start).toFixed(0)} ms, in the background.`);
  server = await serve(context, { apiToken });
  for (let round = 0; round < 10; round++) await call("/threads");
  console.log(`${"".padEnd(22)}P50 ms  P95 ms`);
  for (const [name, query] of Object.entries(FILTERS)) await timePages(name, `/threads?${query}`);
  await timeRestores();
  console.log(`The overview answers in ${(await call("/overview")).ms.toFixed(0)} ms.`);
} finally {
  await server?.close();
  await Promise.all([context.close(), saver.end()]);
  await postgres.destroy();
  rmSync(folder, { recursive: true });
}
