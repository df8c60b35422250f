import { type ExecFileOptions, execFile } from "node:child_process";
import { basename } from "node:path";
import { ColdthreadError } from "../base/errors.js";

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
