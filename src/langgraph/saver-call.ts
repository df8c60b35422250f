// The one catalog function that a wrapper calls, `coldthread.saver_call`: its input and its answer.

import type { LabelOrigin } from "../checkpoints/labels.js";
import { literal, type Sql } from "../db/database.js";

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
export function saverCallSql(schema: string, threadId: string, call: SaverCall & { alone?: true }): string {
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
