import { type ChildProcess, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { appendFileSync, closeSync, existsSync, openSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { toProblem, UnavailableError } from "../../base/errors.js";
import { attempts } from "../../base/retry.js";
import { type Account, bareEnvironment, lastLines, onExit } from "./processes.js";

const START_TIMEOUT_MS = 90_000;
const STOP_TIMEOUT_MS = 20_000;

export interface ServerSpec {
  name: string;
  program: string;
  args: string[];
  env?: NodeJS.ProcessEnv;
  /** Holds the server's data and log, and is removed with it. */
  folder: string;
  account?: Account;
  /** Rejects until the server can do its work. */
  probe(): Promise<unknown>;
  killSignal?: NodeJS.Signals;
}

/** A server in a child process. It ends, and its folder is removed, when this process exits. */
export class ThrowawayServer {
  readonly logFile: string;
  private readonly cancelOnExit: () => void;
  private running: { child: ChildProcess; ended: Promise<void> } | undefined;

  constructor(private readonly spec: ServerSpec) {
    this.logFile = join(spec.folder, "server.log");
    this.cancelOnExit = onExit(() => this.destroyNow());
  }

  /** Prepares the folder and starts for the first time. A failure leaves nothing behind. */
  async launch(prepare?: () => Promise<unknown>): Promise<this> {
    try {
      await prepare?.();
      await this.start();
      return this;
    } catch (error) {
      await this.destroy();
      throw error;
    }
  }

  async start(): Promise<void> {
    if (!this.running) this.spawn();
    const deadline = Date.now() + START_TIMEOUT_MS;
    for await (const _attempt of attempts({ first: 50, longest: 50 })) {
      try {
        await this.spec.probe();
        return;
      } catch (cause) {
        if (!this.running || Date.now() > deadline) throw this.startFailure(cause);
      }
    }
  }

  /** Ends as a crash would. */
  kill(): Promise<void> {
    return this.end(this.spec.killSignal ?? "SIGKILL");
  }

  /** Ends the server and removes its data. */
  async destroy(): Promise<void> {
    await this.kill();
    this.destroyNow();
  }

  /** `destroy` for when there is no time to wait. */
  protected destroyNow(): void {
    this.cancelOnExit();
    this.running?.child.kill(this.spec.killSignal ?? "SIGKILL");
    removeAll(this.spec.folder);
  }

  private spawn(): void {
    const { program, args, env, folder, account } = this.spec;
    const log = openSync(this.logFile, "a");
    const child = spawn(program, args, {
      ...account,
      cwd: folder,
      env: { ...bareEnvironment(folder), ...env },
      stdio: ["ignore", log, log],
    });
    closeSync(log);
    const ended = new Promise<void>((resolve) => {
      const onEnd = (): void => {
        if (this.running?.child === child) this.running = undefined;
        resolve();
      };
      child.once("exit", onEnd).once("error", (error) => {
        // It could not be spawned. `startFailure` quotes the log.
        appendFileSync(this.logFile, `${error.message}\n`);
        onEnd();
      });
    });
    this.running = { child, ended };
  }

  protected async end(signal: NodeJS.Signals): Promise<void> {
    if (!this.running) return;
    const { child, ended } = this.running;
    const lastResort = setTimeout(() => child.kill("SIGKILL"), STOP_TIMEOUT_MS);
    child.kill(signal);
    await ended;
    clearTimeout(lastResort);
  }

  private startFailure(cause: unknown): UnavailableError {
    const log = lastLines(readFileSync(this.logFile, "utf8"));
    const message = `${this.spec.name} did not start (${toProblem(cause).message}). Its log ends: ${log}`;
    return new UnavailableError(message, { cause });
  }
}

/** Node 24 gives up silently when a file vanishes under it, as files do while their server is dying. */
export function removeAll(path: string): void {
  for (let attempt = 0; attempt < 10 && existsSync(path); attempt++) {
    rmSync(path, { recursive: true, force: true, maxRetries: 5 });
  }
}

export const LOOPBACK = "127.0.0.1";

const handedOut = new Set<number>();

/** Picks below the ephemeral range, so that no outgoing connection takes the port while its server restarts. */
export async function freePort(): Promise<number> {
  for (let attempt = 0; attempt < 200; attempt++) {
    const port = randomInt(20_000, 32_000);
    if (handedOut.has(port)) continue;
    handedOut.add(port);
    if (await canListen(port)) return port;
  }
  throw new UnavailableError(`Found no free port on ${LOOPBACK}.`);
}

function canListen(port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const server = createServer();
    server.once("error", () => resolve(false));
    server.listen(port, LOOPBACK, () => server.close(() => resolve(true)));
  });
}
