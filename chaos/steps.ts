import type { ProxiedRequest } from "../test/support/store-proxy.js";

// How the proxies tell what a process is doing. If a statement is reworded, its faults stop firing and a long run fails.

const STATEMENTS = [
  ["snapshot", /^copy \(select/],
  ["intent", /insert into coldthread\.intents/],
  ["thread locks", /pg_try_advisory_xact_lock\(/],
  ["thread lock", /pg_advisory_xact_lock\(/],
  ["delete", /(deleted|old)_checkpoints as \(delete/],
  ["settling", /update coldthread\.intents set state = 'doomed'/],
  ["restore", /^copy .* from stdin/],
] as const;

/** A COMMIT is told by what its transaction wrote before it. */
const COMMITS = [
  ["restore's COMMIT", /"action":"(restore|heal)"/],
  ["deletion's COMMIT", /"action":"forget"/],
  ["erasure's COMMIT", /"action":"erase"/],
  ["expiry's COMMIT", /"action":"expire"/],
  ["hold's COMMIT", /"action":"(hold|release)"/],
  ["COMMIT", /update coldthread\.intents set state = 'committed'/],
] as const;

/** Writes and removals of the store's other objects. */
const RECORDS = [
  ["journal copy", /\/journal\/chain\//],
  ["claim", /\/claims\//],
  ["hold's object", /\/holds\//],
  ["erasure's object", /\/erasures\//],
  ["forgotten mark", /\.forgotten$/],
] as const;

/** One in this many of all other statements and requests is a step too, so that no path is safe for want of a name. */
const OTHERS = { statements: 61, requests: 13 };
const passed = { statements: 0, requests: 0 };

export type Step =
  | (typeof STATEMENTS | typeof COMMITS | typeof RECORDS)[number][0]
  | "any statement"
  | "any request"
  | "upload"
  | "upload of a part"
  | "read-back"
  | "download"
  | "clean-up";

/** Follows one connection, since only the statements before a COMMIT say what it commits. */
export class TransactionWatch {
  readonly threads = new Set<number>();
  readonly keys = new Set<string>();
  private commit: Step | undefined;
  private open = false;

  /** `values` is the text of the statement's parameters. */
  see(statement: string, values: string): Step | undefined {
    if (!statement && !values) return undefined;
    if (!this.open) {
      for (const seen of [this.threads, this.keys]) seen.clear();
      this.commit = undefined;
    }
    const commits = /(^|; )commit$/.test(statement);
    if (commits || /^(begin|rollback$)/.test(statement)) this.open = statement.startsWith("begin");
    const text = `${statement} ${values}`;
    for (const [, number] of text.matchAll(/-(\d+)-chat/g)) this.threads.add(Number(number));
    for (const [key] of values.matchAll(/threads\/[\w/-]+\.tar\.zst/g)) this.keys.add(key);
    this.commit ??= stepIn(COMMITS, text);
    if (commits && this.commit) return this.commit;
    return stepIn(STATEMENTS, statement) ?? (++passed.statements % OTHERS.statements ? undefined : "any statement");
  }
}

/** Follows one process, since only its own uploads tell a read-back from another download. */
export class StoreWatch {
  private readonly uploaded = new Set<string>();

  see({ operation, method, key }: ProxiedRequest): Step | undefined {
    if (!/\.tar\.zst(\.age)?$/.test(key)) {
      const step = method === "PUT" || method === "DELETE" ? stepIn(RECORDS, key) : undefined;
      return step ?? (++passed.requests % OTHERS.requests ? undefined : "any request");
    }
    if (operation === "GetObject") return this.uploaded.delete(key) ? "read-back" : "download";
    if (operation === "DeleteObject") return "clean-up";
    if (operation !== "PutObject" && operation !== "UploadPart") return undefined;
    this.uploaded.add(key);
    return operation === "PutObject" ? "upload" : "upload of a part";
  }
}

function stepIn(patterns: readonly (readonly [Step, RegExp])[], text: string): Step | undefined {
  return patterns.find(([, pattern]) => pattern.test(text))?.[0];
}
