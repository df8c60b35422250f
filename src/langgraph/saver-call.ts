// The one catalog function that a wrapper calls, `coldthread.saver_call`, and how it is called.

import { UnavailableError, UsageError } from "../base/errors.js";
import { attempts } from "../base/retry.js";
import { quoted } from "../base/text.js";
import type { LabelOrigin } from "../checkpoints/labels.js";
import { literal, type Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import type { Settings } from "../settings/settings.js";

/** What a wrapper has just done with a thread. */
export interface SaverCall {
  namespace: string;
  /** The checkpoint that the call asked for, or the parent of the one that it read or wrote. */
  needs?: string | undefined;
  /** The checkpoint that the call read or wrote. */
  own?: string | undefined;
  /** The call listed the history as far back as it goes. */
  history?: boolean | undefined;
  /** For a write: how its labels came. */
  write?: Exclude<LabelOrigin, "listed"> | undefined;
  labels?: [key: string, value: string][];
  /** The write made the thread a copy of another, whose labels it takes. */
  copyOf?: [threadId: string, oldestCheckpoint: string];
}

export interface SaverAnswer {
  /**
   * `ok`: the call stands. `archived` and `trimmed`: it needs rows that only the store has. `forgotten`: its user
   * deleted it. `erased`: it carries on a conversation that was erased.
   */
  next: "ok" | "archived" | "trimmed" | "forgotten" | "erased";
  epoch: number;
  /** Whether the catalog knows its store's threads. It does not while it is new, or being rebuilt. */
  bound: boolean;
  /** The label keys to send. */
  keys: string[];
  /** As the tables spell it. */
  threadId: string;
}

/** A pool of node-postgres, or anything else that runs several statements in one message. */
export type RunStatements = (text: string) => Promise<{ answer?: SaverAnswer | { next: "busy" } }[]>;

/** The statement with its values inside, so that it can share a message with another statement. */
function saverCallSql(schema: string, threadId: string, call: SaverCall & { alone?: true }): string {
  const values = [schema, threadId, JSON.stringify(call)].map((value) => literal(value));
  return `select coldthread.saver_call(${values.join(", ")}) as answer`;
}

/** One round trip, outside any transaction. Null while the thread is being archived or restored. */
export async function callForSaver(
  run: RunStatements,
  schema: string,
  threadId: string,
  call: SaverCall,
): Promise<SaverAnswer | null> {
  const statement = saverCallSql(schema, threadId, { ...call, alone: true });
  const [row] = await run(`set transaction isolation level read committed; ${statement}`);
  if (!row?.answer) throw new Error("coldthread.saver_call gave no answer");
  return row.answer.next === "busy" ? null : row.answer;
}

/** Two routes to one running database give the same text. A clone and a replica give another. */
export async function identifyRunningDatabase(sql: Sql): Promise<string | undefined> {
  const [row] = await sql.query<{ name: string }>(
    "select current_database() || '/' || extract(epoch from pg_postmaster_start_time()) as name",
  );
  return row?.name;
}

const NO_CATALOG = { next: "ok", epoch: 0, bound: false, keys: [] } satisfies Partial<SaverAnswer>;
/** Postgres's codes for no such schema, no such function, and no right to call it. */
export const NOT_SET_UP = ["3F000", "42883", "42501"];

/** Reports each read or write to the catalog, on the saver's own connection, and returns what the wrapper must do next. */
export class CatalogCaller {
  private lastWorked = false;

  constructor(
    private readonly run: RunStatements,
    private readonly settings: Pick<Settings, "schema" | "limits">,
    /** Makes the catalog, upgrades it or grants its use, as far as it can. Returns whether there is one. */
    private readonly setUp: () => Promise<boolean>,
  ) {}

  /** Waits for an archive or a restore in progress, holding no connection meanwhile. */
  async call(threadId: string, call: SaverCall): Promise<SaverAnswer> {
    const deadline = performance.now() + this.settings.limits.statementTimeout;
    for await (const _attempt of attempts({ first: 2, longest: 200 })) {
      const answer = await this.tryCall(threadId, call);
      if (answer) return answer;
      if (performance.now() > deadline) break;
    }
    throw new UnavailableError(`Another process is still archiving or restoring thread ${quoted(threadId)}`, {
      hint: "Try again.",
    });
  }

  /**
   * The call as a statement for a write's own transaction. Undefined until a call has worked, since a
   * statement that fails would undo the write.
   */
  statementFor(threadId: string, call: SaverCall): string | undefined {
    return this.lastWorked ? saverCallSql(this.settings.schema, threadId, call) : undefined;
  }

  private async tryCall(threadId: string, call: SaverCall, afterSetUp = false): Promise<SaverAnswer | null> {
    try {
      const answer = await callForSaver(this.run, this.settings.schema, threadId, call);
      this.lastWorked = true;
      return answer;
    } catch (cause) {
      this.lastWorked = false;
      if (!NOT_SET_UP.includes(sqlState(cause) ?? Object(cause).code)) throw cause;
      if (!afterSetUp) return (await this.setUp()) ? this.tryCall(threadId, call, true) : { ...NO_CATALOG, threadId };
      throw new UsageError("The saver's role may not call coldthread.saver_call", {
        hint: "Have the catalog's owner run `coldthread init`, or an administrator the output of `coldthread init --print-sql`.",
        cause,
      });
    }
  }
}
