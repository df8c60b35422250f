import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

export const CLI = fileURLToPath(new URL("../dist/src/cli/main.js", import.meta.url));

const REPORT_PEAK = `data:text/javascript,import { writeSync } from "node:fs"; import { isMainThread } from "node:worker_threads";
  if (isMainThread) process.on("exit", () => writeSync(3, String(process.resourceUsage().maxRSS)));`;

export interface Measured {
  seconds: number;
  /** Peak resident memory. */
  megabytes: number;
  stdout: string;
}

/** Times a whole Node process, from its start to its exit. */
export async function measure(script: string, args: string[], env: Record<string, string>): Promise<Measured> {
  const start = performance.now();
  const child = spawn(process.execPath, ["--import", REPORT_PEAK, script, ...args], {
    env: { ...env, AWS_EC2_METADATA_DISABLED: "true" },
    stdio: ["ignore", "pipe", "pipe", "pipe"],
    cwd: fileURLToPath(new URL(".", import.meta.url)),
  });
  const outputs = Promise.all(child.stdio.slice(1).map((stream) => text(stream)));
  const [code] = await once(child, "exit");
  const seconds = (performance.now() - start) / 1000;
  const [stdout, stderr, peak] = await outputs;
  if (code !== 0) throw new Error(`${args[0]} ended with ${code}:\n${stdout}${stderr}`);
  return { seconds, megabytes: (Number(peak) * 1024) / 1e6, stdout };
}

export function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}
