import { spawn } from "node:child_process";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { onCleanup } from "../support/cleanup.js";
import { findTool } from "../support/tools.js";

export interface Order {
  do: "say" | "answer" | "state" | "history" | "delete" | "put";
  thread: string;
  async: boolean;
  /** The wrapper's keyword arguments. */
  options: object;
  text?: string;
  checkpoint?: string;
  inMemory?: boolean;
  fork?: boolean;
  /** After the wrapped saver's first read or write, or inside the last node. */
  pause?: "read" | "write" | "node";
}

export interface Reply {
  value?: unknown;
  /** How many calls reached the wrapped saver. */
  calls?: number;
  error?: { message: string; code: string; retryable: boolean };
}

/** Starts application.py. The function that it returns gives one order, and runs `meanwhile` at its pause. */
export function startApplication(databaseUrl: string) {
  const env = { ...process.env, PYTHONPATH: resolve("python"), PYTHONDONTWRITEBYTECODE: "1", PYTHONUTF8: "1" };
  const child = spawn(findTool("python") ?? "", ["test/python/application.py", databaseUrl], { env });
  onCleanup(() => void child.kill("SIGKILL"));
  let stderr = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    stderr += text;
  });
  child.stdin.on("error", () => {});
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  const send = async (message: object) => {
    child.stdin.write(`${JSON.stringify(message)}\n`);
    const { value, done } = await lines.next();
    if (done) throw new Error(`Python ended:\n${stderr}`);
    return JSON.parse(value);
  };
  return async (order: Order, meanwhile?: () => Promise<unknown>): Promise<Reply> => {
    const first = await send(order);
    if (!order.pause) return first;
    if (!first.paused) throw new Error(`It never paused: ${JSON.stringify(first)}`);
    const failure = await meanwhile?.().then(
      () => undefined,
      (error) => error,
    );
    const reply = await send({});
    if (failure) throw failure;
    return reply;
  };
}
