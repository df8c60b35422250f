import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { onCleanup } from "./cleanup.js";
import { temporaryFolder } from "./stores.js";

const MAIN = fileURLToPath(new URL("../../dist/src/cli/main.js", import.meta.url));

/** Laid over the test's own environment. `undefined` removes a variable. */
export type CliEnvironment = Record<string, string | undefined>;

export interface CliOptions {
  /** Default: a new empty folder. */
  cwd?: string;
  /** Sent to stdin. */
  input?: string | Buffer;
  /** Flags for Node itself. */
  nodeArgs?: string[];
  /** Another script to run in place of the command line. */
  main?: string;
}

export interface CliResult {
  /** Null if a signal ended it. */
  code: number | null;
  signal: NodeJS.Signals | null;
  stdout: string;
  stderr: string;
  /** Stdout as one JSON object. */
  json<T = Record<string, unknown>>(): T;
  /** Stdout as one JSON object a line. */
  lines<T = Record<string, unknown>>(): T[];
}

export interface RunningCli {
  pid: number | undefined;
  readonly stdout: string;
  readonly stderr: string;
  exited: Promise<CliResult>;
  /** Resolves once stdout or stderr holds the text. Rejects if the process ends first. */
  waitForOutput(expected: string | RegExp, timeoutMs?: number): Promise<void>;
  signal(signal: NodeJS.Signals): void;
  /** Sends the signal, SIGTERM by default, and waits for the end. */
  stop(signal?: NodeJS.Signals): Promise<CliResult>;
}

/** Runs the built command line to its end. */
export function runCli(args: string[], env: CliEnvironment = {}, options: CliOptions = {}): Promise<CliResult> {
  return startCli(args, env, options).exited;
}

/** Starts the built command line. It is killed when the test ends, if it is still running. */
export function startCli(args: string[], env: CliEnvironment = {}, options: CliOptions = {}): RunningCli {
  const { cwd = temporaryFolder(), nodeArgs = [], main = MAIN, input } = options;
  // Whether users see the SDK's warning is for the product to decide, and for tests to notice.
  const inherited = { ...process.env, AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: undefined };
  const child = spawn(process.execPath, [...nodeArgs, main, ...args], { cwd, env: { ...inherited, ...env } });
  child.stdin.on("error", () => undefined).end(input);

  const output = { stdout: "", stderr: "" };
  for (const stream of ["stdout", "stderr"] as const) {
    child[stream].setEncoding("utf8").on("data", (text) => {
      output[stream] += text;
    });
  }
  let ended = false;
  const exited = new Promise<CliResult>((resolve, reject) => {
    child.once("error", reject).once("close", (code, signal) => {
      ended = true;
      resolve(toResult(code, signal, output.stdout, output.stderr));
    });
  });
  const stop = (signal: NodeJS.Signals = "SIGTERM") => {
    child.kill(signal);
    return exited;
  };
  onCleanup(() => stop("SIGKILL"));

  return {
    pid: child.pid,
    get stdout() {
      return output.stdout;
    },
    get stderr() {
      return output.stderr;
    },
    exited,
    stop,
    signal: (signal) => void child.kill(signal),
    async waitForOutput(expected, timeoutMs = 30_000) {
      const deadline = Date.now() + timeoutMs;
      const holds = (text: string) => (typeof expected === "string" ? text.includes(expected) : expected.test(text));
      while (!holds(output.stdout) && !holds(output.stderr)) {
        if (ended || Date.now() > deadline) {
          throw new Error(`${ended ? "Ended" : "Timed out"} before ${expected}:\n${output.stdout}${output.stderr}`);
        }
        await sleep(10);
      }
    },
  };
}

function toResult(code: number | null, signal: NodeJS.Signals | null, stdout: string, stderr: string): CliResult {
  const parse = (text: string) => {
    try {
      return JSON.parse(text);
    } catch {
      throw new Error(`Stdout is not JSON (exit ${code ?? signal}):\n${stdout}\nStderr:\n${stderr}`);
    }
  };
  const lines = () => stdout.split("\n").filter(Boolean).map(parse);
  return { code, signal, stdout, stderr, json: () => parse(stdout), lines };
}

/** What `guard on --print-sql` or `guard off --print-sql` gives an administrator to run. */
export async function printedGuardSql(env: CliEnvironment, state: "on" | "off") {
  const { code, stdout, stderr } = await runCli(["guard", state, "--print-sql"], env);
  if (code !== 0) throw new Error(stderr);
  return stdout;
}
