import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { onExit } from "../src/cli/demo/processes.js";
import { onCleanup } from "../test/support/cleanup.js";
import { type Fault as Spoiling, startStoreProxy } from "../test/support/store-proxy.js";
import { type Passing, startPostgresProxy } from "./postgres-proxy.js";
import type { Site } from "./site.js";
import { StoreWatch } from "./steps.js";

/** A process of the product, held at a step. */
export interface Moment extends Passing {
  actor: Actor;
  /** What the store's proxy is to do with the request. */
  spoil(how: Spoiling): void;
}

export type Watcher = (moment: Moment) => Promise<unknown>;

/** One of the product's processes after another, behind proxies of its own, so that a step is known to be its. */
export class Actor {
  /** Keys for which the store fails every request. */
  readonly unavailable = new Set<string>();
  /** Whether it is a worker that takes jobs. */
  ready = false;
  private child: ChildProcess | undefined;
  private env: NodeJS.ProcessEnv = {};

  constructor(
    readonly site: Site,
    readonly role: "worker" | "command",
  ) {}

  get pid(): number | undefined {
    return this.child?.pid;
  }

  async connect(watcher: Watcher): Promise<this> {
    const { env } = this.site;
    const url = new URL(`${env.COLDTHREAD_DATABASE_URL}`);
    const postgres = await startPostgresProxy(Number(url.port), (passing) =>
      watcher({ ...passing, actor: this, spoil() {} }),
    );
    onCleanup(() => postgres.close());
    this.env = { ...env, COLDTHREAD_DATABASE_URL: Object.assign(url, { port: postgres.port }).href };
    if (env.AWS_ENDPOINT_URL) this.env.AWS_ENDPOINT_URL = await this.proxyStore(env.AWS_ENDPOINT_URL, watcher);
    const cancel = onExit(() => this.child?.kill("SIGKILL"));
    onCleanup(() => this.kill().then(cancel));
    return this;
  }

  /** Returns when the process has ended. One that ends by itself when it should not have is a problem. */
  async run(args: string[]): Promise<void> {
    const { site } = this;
    const child = spawn(process.execPath, [site.world.main, ...args], {
      cwd: site.folder,
      env: { ...process.env, ...this.env },
      stdio: ["ignore", "ignore", "pipe"],
    });
    this.child = child;
    let tail = "";
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      tail = (tail + text).slice(-2000);
      this.ready ||= text.includes("Worker ready");
      site.log(text);
    });
    const [code, signal] = await once(child, "close");
    this.ready = false;
    this.child = undefined;
    const crashed = this.role === "worker" || /^Node\.js v/m.test(tail);
    if (signal !== "SIGKILL" && crashed) site.problems.push(`\`${args[0]}\` crashed (${code ?? signal}): ${tail}`);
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
