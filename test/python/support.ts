import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { onCleanup } from "../support/cleanup.js";
import { pythonEnvironment } from "../support/launch/python.js";
import type { TestDatabase } from "../support/postgres.js";
import { requireTool } from "../support/tools.js";

export interface ApplicationOptions {
  /** Wraps the saver. The token needs the role `application`. */
  serve?: { url: string; token: string };
  /** Also keeps each message in the real PostgresStore, under ("memories", user). `vectors` needs pgvector. */
  memories?: "plain" | "vectors";
}

export interface Turn {
  /** Goes in `context=` as `user_id`, and as a `uuid.UUID` if it is one. */
  user?: string;
  /** One that exists. Its tables are set up on first use. */
  schema?: string;
  /** Leaves out the wrapper for this call. */
  bare?: boolean;
}

/** Starts a script under the tests' Python. The function that it returns sends one JSON line, and reads one. */
export function startPython(script: URL, options: object) {
  const child = spawn(requireTool("python"), [fileURLToPath(script), JSON.stringify(options)], {
    env: pythonEnvironment(),
  });
  onCleanup(() => void child.kill("SIGKILL"));
  let stderr = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    stderr += text;
  });
  child.stdin.on("error", () => {});
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  return async (order: object) => {
    child.stdin.write(`${JSON.stringify(order)}\n`);
    const { value, done } = await lines.next();
    if (done) throw new Error(`Python ended:\n${stderr}`);
    const answer = JSON.parse(value);
    if (answer.error) throw new Error(answer.error);
    return answer.value;
  };
}

/**
 * `support_agent` of agents.py on the real PostgresSaver. It waits for approval when a message mentions a refund.
 * Each call returns the thread's messages. Needs `skipIf(!findTool("python"))`.
 */
export function pythonApplication(db: Pick<TestDatabase, "ownerUrl">, options: ApplicationOptions = {}) {
  const send = startPython(new URL("application.py", import.meta.url), { databaseUrl: db.ownerUrl, ...options });
  const order = (what: string, thread: string, more: object): Promise<string[]> => send({ do: what, thread, ...more });
  return {
    say: (thread: string, text: string, turn: Turn = {}) => order("say", thread, { text, ...turn }),
    answer: (thread: string, text: string, turn: Turn = {}) => order("answer", thread, { text, ...turn }),
    transcript: (thread: string, turn: Turn = {}) => order("transcript", thread, turn),
    deleteThread: (thread: string, turn: Turn = {}) => order("delete", thread, turn),
  };
}
