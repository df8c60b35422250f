import { pathToFileURL } from "node:url";
import { archiveOnQueue, restoreOnQueue } from "../../../workers/requests.js";
import { runWorker } from "../../../workers/worker.js";
import { ColdthreadError, fromProblem, UsageError } from "../../base/errors.js";
import { TABLE_NAMES } from "../../checkpoints/layout.js";
import type { Context } from "../../core/context.js";
import { createContext } from "../../core/create-context.js";
import type { Replay } from "../../replay/model.js";
import { replay } from "../../replay/replay.js";
import { loadSettings } from "../../settings/load.js";
import type { SweepReport } from "../../sweep/report.js";
import type { ArchiveRequest } from "../../sweep/sweep.js";
import { startDemoPostgres } from "./postgres.js";
import { onExit, privateFolder } from "./processes.js";
import type { SupportAgent } from "./threads.js";
import { REFUND, writeThreads } from "./threads.js";
import { removeAll } from "./throwaway-server.js";

export interface ThreadCounts {
  threads: number;
  rows: number;
  bytes: number;
}

/** What was measured at each step of the demo. `--json` prints these as they are. */
export type DemoStep =
  | { scene: "written"; live: ThreadCounts }
  | { scene: "archived"; before: ThreadCounts; after: ThreadCounts; stored: ThreadCounts; kept: number }
  | { scene: "frozen"; threadId: string; question: string | undefined; rowsLeft: number }
  | { scene: "restored"; threadId: string; rows: number }
  | { scene: "resumed"; answer: string; reply: string; ran: string[] }
  | { scene: "replayed"; threadId: string; replay: Replay };

/** Archives, restores, resumes and replays. It leaves live and archived threads behind, for the console to show. */
export async function* runDemo({ context, agent }: DemoDeployment): AsyncGenerator<DemoStep> {
  const question = await writeThreads(agent);
  const before = await countThreads(context);
  yield { scene: "written", live: before };

  const { archived, rows, storedBytes, kept } = await archiveNow(context, {});
  const stored = { threads: archived, rows, bytes: storedBytes };
  yield { scene: "archived", before, after: await countThreads(context), stored, kept };

  const { threadId } = REFUND;
  const threadIds = [threadId];
  const original = await countThreads(context, threadId);
  await archiveNow(context, { threadIds, include: ["waiting"] });
  yield { scene: "frozen", threadId, question, rowsLeft: (await countThreads(context, threadId)).rows };

  const [failure] = (await restoreOnQueue(context, { threadIds })).failures;
  if (failure) throw fromProblem(failure);
  const restored = await countThreads(context, threadId);
  if (restored.digest !== original.digest) throw new ColdthreadError("The restored rows differ from the original");
  yield { scene: "restored", threadId, rows: restored.rows };

  const answer = "approved";
  const { text, ran } = await agent.answer(REFUND, answer);
  yield { scene: "resumed", answer, reply: text, ran };

  await archiveNow(context, { threadIds });
  yield { scene: "replayed", threadId, replay: await replay(context, threadId) };
}

async function archiveNow(context: Context, request: ArchiveRequest): Promise<SweepReport> {
  const report = await archiveOnQueue(context, { olderThan: 0, ...request });
  const problem = report.error ?? report.failures[0];
  if (problem) throw fromProblem(problem);
  if (report.archived === 0) throw new ColdthreadError(`Nothing was archived: ${report.skips[0]?.reason}`);
  return report;
}

/** Asks Postgres directly, so that the demo does not take coldthread's word for what it did. */
async function countThreads({ db }: Context, threadId?: string): Promise<ThreadCounts & { digest: string }> {
  const rows = TABLE_NAMES.map(
    (table) => `select thread_id, pg_column_size(t.*) as bytes, md5(t::text) as digest from ${table} t`,
  );
  const [found] = await db.query<ThreadCounts & { digest: string }>(
    `select count(distinct thread_id)::int as threads, count(*)::int as rows, coalesce(sum(bytes), 0)::int as bytes,
        md5(string_agg(digest, '' order by digest)) as digest
      from (${rows.join(" union all ")}) everything where $1::text is null or thread_id = $1`,
    [threadId ?? null],
  );
  return found as ThreadCounts & { digest: string };
}

/** A whole deployment, with its worker running. Nothing in it comes from the user's settings. */
export interface DemoDeployment {
  context: Context;
  agent: SupportAgent;
}

const PACKAGES = "@langchain/core @langchain/langgraph @langchain/langgraph-checkpoint-postgres";

/** Gives `work` a throwaway Postgres, store and worker, and removes them afterwards, or when a signal ends the process. */
export async function withDemoDeployment<T>(work: (deployment: DemoDeployment) => Promise<T>): Promise<T> {
  const { demoPool, supportAgent } = await importAgent();
  const folder = privateFolder("archives");
  const cancelOnExit = onExit(() => removeAll(folder));
  const undo: (() => unknown)[] = [cancelOnExit, () => removeAll(folder)];
  try {
    const postgres = await startDemoPostgres();
    undo.push(() => postgres.server.destroy());
    const databaseUrl = `${postgres.url}?sslmode=disable`;
    const pool = demoPool(databaseUrl);
    undo.push(() => pool.end());

    const store = pathToFileURL(folder).href;
    const schedule = { cron: "30 2 * * *" };
    const overrides = { databaseUrl, store, schedule, index: ["tenant", "user_id"], limits: { batchThreads: 10 } };
    const context = createContext(loadSettings({ env: {}, cwd: folder, overrides }), { actor: "demo" });
    undo.push(() => context.close());
    const agent = await supportAgent(pool, overrides);
    undo.push(() => agent.close());
    undo.push(await startWorker(context));
    return await work({ context, agent });
  } finally {
    await undoAll(undo);
  }
}

/** Last first. One that fails does not keep the others from running. */
async function undoAll(steps: (() => unknown)[]): Promise<void> {
  try {
    await steps.pop()?.();
  } finally {
    if (steps.length > 0) await undoAll(steps);
  }
}

/** Returns the function that stops it. */
async function startWorker(context: Context): Promise<() => Promise<void>> {
  const stop = new AbortController();
  let stopped: Promise<void>;
  await new Promise<void>((onReady, reject) => {
    stopped = runWorker(context, { signal: stop.signal, onReady });
    stopped.catch(reject);
  });
  return () => {
    stop.abort();
    return stopped;
  };
}

async function importAgent(): Promise<typeof import("./agent.js")> {
  // With the user's own tracing switched on, LangGraph would send the demo's runs to their account.
  for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];
  try {
    return await import("./agent.js");
  } catch (cause) {
    if ((cause as NodeJS.ErrnoException).code !== "ERR_MODULE_NOT_FOUND") throw cause;
    throw new UsageError("The demo runs a real LangGraph agent, and LangGraph is not installed beside coldthread", {
      hint: `Run this, with -g if coldthread is installed globally: npm install ${PACKAGES}`,
      cause,
    });
  }
}
