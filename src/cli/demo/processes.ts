// Running other programs for the demo: under which account, in which folder, and what to clear away at exit.
import { type ExecFileOptions, execFile, execFileSync, spawnSync } from "node:child_process";
import { chownSync, mkdtempSync, writeFileSync } from "node:fs";
import { constants, tmpdir } from "node:os";
import { basename, join } from "node:path";
import { ColdthreadError } from "../../base/errors.js";

/** Runs a program to its end and returns what it printed. */
export function run(program: string, args: string[], options: ExecFileOptions = {}): Promise<string> {
  return new Promise((resolve, reject) => {
    execFile(program, args, { maxBuffer: 64 << 20, ...options, encoding: "utf8" }, (error, stdout, stderr) => {
      if (!error) return resolve(stdout);
      const why = lastLines(stderr || stdout || error.message);
      reject(new ColdthreadError(`${basename(program)} failed: ${why}`, { cause: error }));
    });
  });
}

export function lastLines(text: string): string {
  return text.trim().split("\n").slice(-4).join(" | ");
}

/** Little of the caller's environment, so that their PG* or AWS_* settings cannot steer a throwaway server. */
export function bareEnvironment(home: string): NodeJS.ProcessEnv {
  return { PATH: process.env.PATH, LD_LIBRARY_PATH: process.env.LD_LIBRARY_PATH, HOME: home, LC_ALL: "C" };
}

/** Whom to run a program as, in the form that `spawn` takes. Empty means the current user. */
export interface Account {
  uid?: number;
  gid?: number;
}

export function isRoot(): boolean {
  return process.getuid?.() === 0;
}

/** Postgres and pgbouncer refuse to run as root, so root runs them as `nobody`. */
export function unprivilegedAccount(): Account {
  if (!isRoot()) return {};
  const id = (flag: string): number => Number(execFileSync("id", [flag, "nobody"], { encoding: "utf8" }));
  return { uid: id("-u"), gid: id("-g") };
}

/** A new temporary folder that only the account can enter. */
export function privateFolder(name: string, account: Account = {}): string {
  // Root's own TMPDIR may be closed to other users.
  const isOpen =
    account.uid === undefined || spawnSync("test", ["-x", tmpdir()], { ...account, cwd: "/" }).status === 0;
  const folder = mkdtempSync(join(isOpen ? tmpdir() : "/tmp", `coldthread-${name}-`));
  handOver(folder, account);
  return folder;
}

export function writePrivateFile(path: string, text: string, account: Account = {}): string {
  writeFileSync(path, text, { mode: 0o600 });
  handOver(path, account);
  return path;
}

function handOver(path: string, { uid, gid }: Account): void {
  if (uid !== undefined && gid !== undefined) chownSync(path, uid, gid);
}

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

const pending = new Set<() => void>();

/** Runs `cleanup` when the process ends, by a signal too. Returns a function that calls that off. */
export function onExit(cleanup: () => void): () => void {
  if (pending.size === 0) {
    process.on("exit", runPending);
    for (const signal of SIGNALS) process.prependListener(signal, exitUnlessHandled);
  }
  pending.add(cleanup);
  return () => {
    pending.delete(cleanup);
    if (pending.size > 0) return;
    process.off("exit", runPending);
    for (const signal of SIGNALS) process.off(signal, exitUnlessHandled);
  };
}

function runPending(): void {
  for (const cleanup of pending) cleanup();
}

/** Node's own response to these signals skips the exit event. */
function exitUnlessHandled(signal: NodeJS.Signals): void {
  if (process.listenerCount(signal) === 1) process.exit(128 + constants.signals[signal]);
}
