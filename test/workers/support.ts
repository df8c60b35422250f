import { vi } from "vitest";
import { readUnfinishedJobs } from "../../src/catalog/jobs.js";
import type { Context, SettingsInput } from "../../src/index.js";
import { createContext, init, runWorker } from "../../src/index.js";
import { onCleanup } from "../support/cleanup.js";
import { type CliEnvironment, startCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { ARCHIVE_KEY, aroundStore } from "../support/interference.js";
import { openQueues, type Timing } from "../support/internals.js";
import { redisTarget } from "../support/redis.js";
import { hasServer } from "../support/servers.js";

export const BACKENDS = ["postgres", ...(hasServer("redis") ? ["redis"] : [])];

const gates: (() => void)[] = [];

export const ids = (count: number) => Array.from({ length: count }, (_, index) => `t${`${index}`.padStart(2, "0")}`);

export async function deployment(
  backend: string,
  threadIds: string[],
  overrides: SettingsInput = {},
  env = process.env,
) {
  const made = await databaseWith(...threadIds);
  const queueUrl = backend === "redis" ? (await redisTarget()).url : undefined;
  const context = testContext(made.db, { queueUrl, ...overrides }, env);
  return { ...made, context, env: { ...envOf(context), COLDTHREAD_QUEUE_URL: context.settings.queueUrl } };
}

export function recording(context: Context) {
  const lines: Record<string, unknown>[] = [];
  const at = (level: string) => (fields: object, message: string) => void lines.push({ ...fields, level, message });
  const logged = (text: string) => lines.filter(({ message }) => String(message).includes(text));
  return { context: { ...context, log: { info: at("info"), warn: at("warn"), error: at("error") } }, logged };
}

/** A worker in this process. */
export async function startWorker(given: Context, timing: Partial<Timing> = {}) {
  const { context, logged } = recording(given);
  const controller = new AbortController();
  let done = Promise.resolve();
  await new Promise<void>((onReady, reject) => {
    done = runWorker(context, { signal: controller.signal, timing: { retry: 20, ...timing }, onReady });
    done.catch(reject);
  });
  const stop = () => {
    controller.abort();
    return done;
  };
  onCleanup(() => {
    // A test that failed may have left a job held.
    for (const open of gates.splice(0)) open();
    return stop().catch(() => {});
  });
  return { stop, logged, done };
}

/** A worker in a process of its own. */
export async function spawnWorker(env: CliEnvironment, args: string[] = []) {
  const worker = startCli(["worker", ...args], env);
  await worker.waitForOutput("Worker ready");
  return worker;
}

export const until = (holds: () => unknown) => vi.waitUntil(holds, { timeout: 45_000, interval: 20 });

/** The deployment's queues, for looking at. */
export async function queuesOf(context: Context) {
  await init(context);
  const queues = await openQueues(context);
  onCleanup(() => queues.close());
  /** What BullMQ has in one queue. */
  const delivered = (name: string) => queues.use(name, (queue) => queue.getJobs());
  /** The records of unfinished jobs. */
  const jobs = (...kinds: string[]) =>
    readUnfinishedJobs(context.db, kinds.length > 0 ? kinds : ["sweep", "batch", "restore"]);
  return { queues, delivered, jobs };
}

/** Calls `act` before each read of an archive through these contexts. What it throws is the store's failure. */
export function onDownload(contexts: Context | Context[], act: (key: string) => unknown) {
  return aroundStore(contexts, "download", ARCHIVE_KEY, async (run, key) => {
    await act(key);
    return run();
  });
}

/** Holds whoever calls `pass` until it is opened. */
export function gate() {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  gates.push(open);
  const held = {
    waiting: 0,
    open,
    pass() {
      held.waiting++;
      return opened;
    },
  };
  return held;
}

/** Another process's view of the same deployment. */
export function sibling({ settings }: Context, env = process.env) {
  const context = createContext(settings, { actor: "sibling", env });
  onCleanup(() => context.close());
  return context;
}
