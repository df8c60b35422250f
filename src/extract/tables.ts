// The three tables of an extract, and a thread's rows in them. docs/sql.md explains each column.

import type { Labels } from "../checkpoints/labels.js";
import type { ThreadSummary } from "../core/describe-threads.js";
import { plainJson } from "../encodings/fold.js";
import { messageText, speakerOf } from "../encodings/message-parts.js";
import { textField, type Value } from "../encodings/value.js";
import type { Dialogue, DialogueToolCall } from "../replay/dialogue.js";
import type { DistinctCall } from "./calls.js";

/** JSON is a `string` too: that is the one type for it that every engine reads, whatever shapes it takes. */
export const COLUMNS = {
  threads: {
    schema: "string",
    thread_id: "string",
    status: "string",
    state: "string",
    first_activity: "timestamp",
    last_activity: "timestamp",
    labels: "string",
    owners: "string",
    complete: "boolean",
    reasons: "string",
  },
  messages: {
    schema: "string",
    thread_id: "string",
    position: "integer",
    at: "timestamp",
    type: "string",
    text: "string",
    name: "string",
    namespace: "string",
    final: "boolean",
    superseded: "boolean",
  },
  tool_calls: {
    schema: "string",
    thread_id: "string",
    position: "integer",
    at: "timestamp",
    name: "string",
    args: "string",
    result: "string",
    outcome: "string",
    result_count: "integer",
    edited_from: "string",
    call_id: "string",
    namespace: "string",
    superseded: "boolean",
  },
} as const;

export type Table = keyof typeof COLUMNS;
export const TABLES = Object.keys(COLUMNS) as Table[];

interface CellTypes {
  string: string;
  integer: number;
  boolean: boolean;
  timestamp: Date;
}
export type ColumnType = keyof CellTypes;
export type Cell = CellTypes[ColumnType] | null;

type RowOf<Columns extends Record<string, ColumnType>> = { [Name in keyof Columns]: CellTypes[Columns[Name]] | null };
export type Row<T extends Table> = RowOf<(typeof COLUMNS)[T]> & { schema: string; thread_id: string };
export type Rows = { [T in Table]: Row<T>[] };

/** What a cell costs in memory beside its text, roughly. */
const CELL_BYTES = 16;

export function threadRows(summary: ThreadSummary, dialogue: Dialogue, calls: DistinctCall[]): Rows {
  const key = { schema: summary.schema, thread_id: summary.threadId };
  const positions = new Map(dialogue.messages.map((said, index) => [said, index + 1]));
  const reasons = dialogue.reasons.map(({ code }) => code);
  return {
    threads: [threadRow(summary, dialogue.complete, reasons)],
    messages: dialogue.messages.map(({ message, time, namespace, final, superseded }, index) => ({
      ...key,
      position: index + 1,
      at: toTime(time),
      type: toText(speakerOf(message)),
      text: toText(messageText(message)),
      name: toText(message.name),
      namespace,
      final,
      superseded,
    })),
    tool_calls: calls.map(({ call, editedFrom, results }) => ({
      ...key,
      position: positions.get(call.message) ?? null,
      at: toTime(call.time),
      name: toText(call.name),
      args: toJson(plainJson(call.args)),
      ...resultOf(call),
      result_count: call.builtInResult === undefined ? results.size : 1,
      edited_from: editedFrom === undefined ? null : toJson(plainJson(editedFrom)),
      call_id: toText(call.id),
      namespace: call.namespace,
      superseded: call.superseded,
    })),
  };
}

/** A thread that could not be read keeps what an earlier run took, and its row says that this is not all. */
export function unreadThreadRows(summary: ThreadSummary, earlier: Rows | undefined): Rows {
  const { messages = [], tool_calls = [] } = earlier ?? {};
  return { threads: [threadRow(summary, false, ["not-read"])], messages, tool_calls };
}

export function threadRow(summary: ThreadSummary, complete: boolean, reasons: string[]): Row<"threads"> {
  const unreadLabels = summary.unread.length > 0 ? ["labels-not-read"] : [];
  return {
    schema: summary.schema,
    thread_id: summary.threadId,
    status: summary.status,
    state: summary.state,
    first_activity: toTime(summary.firstActivity),
    last_activity: toTime(summary.lastActivity),
    labels: labelsJson(summary.labels),
    owners: labelsJson(summary.owners),
    complete,
    reasons: toJson([...new Set([...reasons, ...unreadLabels])]),
  };
}

function resultOf({
  result,
  builtInResult,
  malformed,
}: DialogueToolCall): Pick<Row<"tool_calls">, "result" | "outcome"> {
  if (builtInResult !== undefined) {
    const value = plainJson(builtInResult);
    return { result: typeof value === "string" ? toText(value) : toJson(value), outcome: "success" };
  }
  if (!result) return { result: null, outcome: malformed ? "error" : "unanswered" };
  const failed = malformed || textField(result.message.extra, "status") === "error";
  return { result: toText(messageText(result.message)), outcome: failed ? "error" : "success" };
}

function labelsJson(labels: Labels): string {
  const entries = Object.entries(labels).filter(([, values]) => values.length > 0);
  return toJson(Object.fromEntries(entries.sort(([a], [b]) => (a < b ? -1 : 1))));
}

/** UTF-8 has no form for half a surrogate pair, and engines refuse the whole file for one. */
function toText(text: string | null | undefined): string | null {
  return text?.replace(/\p{Cs}/gu, "\ufffd") ?? null;
}

/** `JSON.stringify` escapes half a surrogate pair, and DuckDB's JSON functions refuse that too. */
export function toJson(value: Value): string {
  return JSON.stringify(value).replace(/\\(?:\\|ud[89a-f][0-9a-f]{2})/g, (found) =>
    found === "\\\\" ? found : "\ufffd",
  );
}

/** Null for a time outside the years 1 to 9999, which not every engine reads. */
function toTime(time: Date | string | null): Date | null {
  const date = new Date(time ?? Number.NaN);
  return date.getUTCFullYear() >= 1 && date.getUTCFullYear() <= 9999 ? date : null;
}

export function sizeOf(rows: Rows): number {
  let bytes = 0;
  for (const table of TABLES) {
    for (const row of rows[table])
      for (const cell of Object.values(row)) bytes += CELL_BYTES + (typeof cell === "string" ? cell.length : 0);
  }
  return bytes;
}
