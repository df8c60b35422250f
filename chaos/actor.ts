import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { onExit } from "../src/cli/demo/processes.js";
import type { Context } from "../src/index.js";
import { onCleanup } from "../test/support/cleanup.js";
import { type Fault as Spoiling, startStoreProxy } from "../test/support/store-proxy.js";
import type { Library } from "./breakage.js";
import { type Passing, startPostgresProxy } from "./postgres-proxy.js";
import { type Environment, onPort, type Site } from "./site.js";
import { StoreWatch } from "./steps.js";
import { eventually } from "./waiting.js";

/** A process of the product, held at a step. */
export interface Moment extends Passing {
  actor: Actor;
  /** What the store's proxy is to do with the request. */
  spoil(how: Spoiling): void;
}

export type Watcher = (moment: Moment) => Promise<unknown>;

type Called<Name extends keyof Library> = Library[Name] extends (context: Context, ...args: infer Args) => infer Result
  ? { args: Args; result: Result extends AsyncIterable<infer Item> ? Item[] : Awaited<Result> }
  : never;

interface Answer {
  id: number;
  value?: unknown;
  error?: { code?: string; message: string };
}

const LIBRARY_PROCESS = fileURLToPath(new URL("library-process.mjs", import.meta.url));
const LONGEST_START = 60_000;
/** The exit codes of a worker that has the wrong key, or may not change the store. */
const REFUSALS = [2, 4];

/**
 * One of the product's processes after another, behind proxies of its own, so that a step is known to be its. The
 * application's wrapper has the proxies too, but runs in this process.
 */
export class Actor {
  /** Keys for which the store fails every request. */
  readonly unavailable = new Set<string>();
  /** Whether it takes jobs or orders. */
  ready = false;
  private child: ChildProcess | undefined;
  private routes: Environment = {};
  private asked = 0;
  private readonly waiting = new Map<number, (answer: Omit<Answer, "id">) => void>();

  constructor(
    readonly site: Site,
    readonly role: "worker" | "operator" | "command" | "application",
    /** Whether it reaches Postgres through the pooler. */
    readonly pooled: boolean,
  ) {}

  get pid(): number | undefined {
    return this.child?.pid;
  }

  get env(): Environment {
    return { ...this.site.env, ...this.routes };
  }

  async connect(watcher: Watcher): Promise<void> {
    const { env, db, pooler, postgres } = this.site;
    const proxy = await startPostgresProxy((this.pooled ? pooler : postgres).port, (passing) =>
      watcher({ ...passing, actor: this, spoil() {} }),
    );
    onCleanup(() => proxy.close());
    this.routes.COLDTHREAD_DATABASE_URL = onPort(proxy.port, db.url);
    if (env.AWS_ENDPOINT_URL) this.routes.AWS_ENDPOINT_URL = await this.proxyStore(env.AWS_ENDPOINT_URL, watcher);
    const cancel = onExit(() => this.child?.kill("SIGKILL"));
    onCleanup(() => this.kill().then(cancel));
  }

  /** Returns when the process has ended. One that ends by itself when it should not have is a problem. */
  async run(args: string[] = []): Promise<void> {
    const { site, role } = this;
    const built = (file: string): string => join(site.build, "dist/src", file);
    const script = role === "operator" ? [LIBRARY_PROCESS, built("index.js")] : [built("cli/main.js"), ...args];
    const started = Date.now();
    const child = spawn(process.execPath, script, {
      cwd: site.folder,
      env: { ...process.env, ...this.env },
      stdio: ["ignore", "ignore", "pipe", role === "operator" ? "ipc" : "ignore"],
      serialization: "advanced",
    });
    this.child = child;
    let tail = "";
    child.on("message", ({ id, ...answer }: Answer) => this.waiting.get(id)?.(answer));
    child.stderr?.setEncoding("utf8").on("data", (text: string) => {
      tail = (tail + text).slice(-1000);
      this.ready ||= this.child === child && /(Worker|Operator) ready/.test(text);
      site.log(`${args[0] ?? role}: ${text}`);
    });
    const [code, signal] = await once(child, "close");
    // Unlike `worker`, `serve` does not wait for Postgres to start.
    const couldNotStart = args[0] === "serve" && code === 1 && !this.ready && /Postgres|Redis/.test(tail);
    this.ready = false;
    this.child = undefined;
    for (const answer of this.waiting.values()) answer({ error: { message: "The operator's process ended" } });
    const refused = REFUSALS.includes(code) && started < site.unsettledUntil;
    const stopped = child.killed && (code === 0 || signal !== null);
    if (/^Node\.js v/m.test(tail) || (role !== "command" && !stopped && !refused && !couldNotStart))
      site.findings.problems.push(`\`${args[0] ?? role}\` crashed (${code ?? signal}): ${tail}`);
  }

  /** Has an operator's process call the library. It rejects if the process is killed first. */
  async ask<Name extends keyof Library>(
    name: Name,
    author: Context["author"],
    ...args: Called<Name>["args"]
  ): Promise<Called<Name>["result"]> {
    if (!(await eventually(() => this.ready, LONGEST_START))) throw new Error("The operator's process did not start");
    const id = this.asked++;
    const { value, error } = await new Promise<Omit<Answer, "id">>((resolve) => {
      this.waiting.set(id, resolve);
      this.child?.send({ id, name, args, author }, () => {});
    });
    this.waiting.delete(id);
    if (error) throw Object.assign(new Error(error.message), error);
    return value as Called<Name>["result"];
  }

  /** Whether there was a process to signal. */
  signal(signal: NodeJS.Signals): boolean {
    return this.child?.kill(signal) ?? false;
  }

  /** Whether this is what ended it. */
  async kill(): Promise<boolean> {
    const { child } = this;
    if (!child?.kill("SIGKILL")) return false;
    this.child = undefined;
    this.ready = false;
    return (await once(child, "exit"))[1] === "SIGKILL";
  }

  private async proxyStore(endpoint: string, watcher: Watcher): Promise<string> {
    const watch = new StoreWatch();
    const proxy = await startStoreProxy(endpoint, async (request) => {
      if (this.unavailable.has(request.key)) return { answer: { status: 503 } };
      const step = watch.see(request);
      let spoiling: Spoiling | undefined;
      const spoil = (how: Spoiling): void => {
        spoiling = how;
      };
      const cut = (): void => spoil({ reset: "before" });
      if (step) await watcher({ actor: this, step, when: "before", threads: [], keys: [request.key], cut, spoil });
      return spoiling;
    });
    onCleanup(() => proxy.close());
    return proxy.url;
  }
}
