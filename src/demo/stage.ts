import { pathToFileURL } from "node:url";
import { runWorker } from "../../workers/worker.js";
import { UsageError } from "../base/errors.js";
import type { Context } from "../core/context.js";
import { createContext } from "../core/create-context.js";
import { privateFolder } from "../sandbox/account.js";
import { startDemoPostgres } from "../sandbox/demo-postgres.js";
import { onExit } from "../sandbox/on-exit.js";
import { removeAll } from "../sandbox/throwaway-server.js";
import { loadSettings } from "../settings/load.js";
import type { SupportAgent } from "./agent.js";

/** A whole deployment, with its worker running. Nothing in it comes from the user's settings. */
export interface Stage {
  context: Context;
  agent: SupportAgent;
}

const PACKAGES = "@langchain/core @langchain/langgraph @langchain/langgraph-checkpoint-postgres";

/** Gives `work` a throwaway Postgres, store and worker, and removes them afterwards, or when a signal ends the process. */
export async function withStage<T>(work: (stage: Stage) => Promise<T>): Promise<T> {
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
