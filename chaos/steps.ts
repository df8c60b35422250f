import type { ProxiedRequest } from "../test/support/store-proxy.js";

// How the proxies tell what a process is doing. If a statement is reworded, its faults stop firing and the run fails.

const STATEMENTS = [
  ["snapshot", /^copy \(select/],
  ["intent", /insert into coldthread\.intents/],
  ["thread locks", /pg_try_advisory_xact_lock\(/],
  ["intent check", /from coldthread\.intents .* for update/],
  ["delete", /(deleted|old)_checkpoints as \(delete/],
  ["catalog", /update coldthread\.intents set state = 'committed'/],
  ["settling", /update coldthread\.intents set state = 'doomed'/],
  ["restore", /^copy .* from stdin/],
] as const;

export type Step =
  | (typeof STATEMENTS)[number][0]
  | "COMMIT"
  | "restore's COMMIT"
  | "upload"
  | "upload of a part"
  | "read-back"
  | "download"
  | "clean-up";

/** Follows one connection, since only the statements before a COMMIT say what it commits. */
export class TransactionWatch {
  readonly threads = new Set<string>();
  readonly keys = new Set<string>();
  private readonly steps = new Set<Step>();
  private open = false;

  /** `values` is the text of the statement's parameters. */
  see(statement: string, values: string): Step | undefined {
    if (!this.open) for (const seen of [this.threads, this.keys, this.steps]) seen.clear();
    if (/^(begin|commit$|rollback$)/.test(statement)) this.open = statement.startsWith("begin");
    for (const [id] of `${statement} ${values}`.matchAll(/(plain|wrapped|guarded)-\d+-chat/g)) this.threads.add(id);
    for (const [key] of values.matchAll(/threads\/[\w/-]+\.tar\.zst/g)) this.keys.add(key);
    if (statement === "commit" && this.steps.has("catalog")) return "COMMIT";
    if (statement === "commit" && this.steps.has("restore")) return "restore's COMMIT";
    const step = STATEMENTS.find(([, pattern]) => pattern.test(statement))?.[0];
    if (step) this.steps.add(step);
    return step;
  }
}

/** Follows one process, since only its own uploads tell a read-back from another download. */
export class StoreWatch {
  private readonly uploaded = new Set<string>();

  see({ operation, key }: ProxiedRequest): Step | undefined {
    if (!key.endsWith(".tar.zst")) return undefined;
    if (operation === "GetObject") return this.uploaded.delete(key) ? "read-back" : "download";
    if (operation === "DeleteObject") return "clean-up";
    if (operation !== "PutObject" && operation !== "UploadPart") return undefined;
    this.uploaded.add(key);
    return operation === "PutObject" ? "upload" : "upload of a part";
  }
}
