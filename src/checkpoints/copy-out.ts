// Copies threads' rows out of Postgres, and takes the fingerprint that their delete must match.

import { createHash } from "node:crypto";
import { ColdthreadError } from "../base/errors.js";
import { type CopyRow, fieldOf } from "../db/copy.js";
import type { Transaction } from "../db/database.js";
import { identifier, identifiers, type Sql } from "../db/database.js";
import {
  idType,
  keyColumns,
  type Layout,
  type PerTable,
  perTable,
  rowsOf,
  TABLE_NAMES,
  type TableName,
  type TableShape,
} from "./layout.js";

export interface TableRows {
  table: TableName;
  rows: CopyRow[];
}

/** One thread's rows in archive order, as fast as they are taken. A row of more than `partsAbove` bytes comes in parts. */
export async function* streamThread(
  tx: Transaction,
  layout: Layout,
  threadId: string,
  partsAbove?: number,
): AsyncGenerator<TableRows> {
  for (const table of TABLE_NAMES) {
    for await (const rows of tx.copyOut(selectRows(layout, table, [threadId]), partsAbove)) yield { table, rows };
  }
}

/** The rows of several threads, with one `COPY` for each table. Throws once they pass `maxBytes`. */
export async function bufferThreads(
  tx: Transaction,
  layout: Layout,
  threadIds: string[],
  maxBytes: number,
): Promise<Map<string, TableRows[]>> {
  const threads = new Map<string, TableRows[]>();
  let bytes = 0;
  for (const table of TABLE_NAMES) {
    const threadIdOf = threadIdReader(layout.tables[table]);
    for await (const rows of tx.copyOut(selectRows(layout, table, threadIds), maxBytes)) {
      for (const row of rows) {
        // Only a row that is itself over the limit comes in parts, so it is refused before it has all arrived.
        bytes += row.bytes + (row.rest ?? 0);
        if (bytes > maxBytes) throw new ColdthreadError("The batch is larger than its rows' sizes suggested");
        const threadId = threadIdOf(row);
        const tables = threads.get(threadId) ?? [];
        const last = tables.at(-1);
        if (last?.table === table) last.rows.push(row);
        else threads.set(threadId, [...tables, { table, rows: [row] }]);
      }
    }
  }
  return threads;
}

function selectRows(layout: Layout, table: TableName, threadIds: string[]): string {
  const shape = layout.tables[table];
  const columns = identifiers(shape.columns.map((column) => column.name));
  return `select ${columns} ${rowsOf(layout, table, threadIds)} order by ${archiveOrder(table, shape)}`;
}

/**
 * The order of rows in an archive. It is the same on every server, whatever its collation, so that equal rows give an
 * equal digest.
 */
function archiveOrder(table: TableName, shape: TableShape): string {
  const key = keyColumns(table, shape);
  const columns = table === "checkpoint_blobs" ? ["channel", ...key.filter((name) => name !== "channel")] : key;
  const terms = columns.map((name) => {
    const text = `${identifier(name)}::text collate "C"`;
    if (name === "idx") return name;
    if (name !== "version") return text;
    // In numeric order each version follows the one that it nearly repeats, which compresses best. Sorting by length
    // and then by text gives that order without a cast, which could fail.
    const number = `ltrim(split_part(version::text, '.', 1), '0')`;
    return `length(${number}), ${number} collate "C", ${text}`;
  });
  return terms.join(", ");
}

function threadIdReader(shape: TableShape): (row: CopyRow) => string {
  const index = shape.columns.findIndex((column) => column.name === "thread_id");
  if (idType(shape) === "text") return (row) => fieldOf(row, index)?.toString() ?? "";
  return (row) => (fieldOf(row, index)?.toString("hex") ?? "").replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/** A hash of every row's key and `xmin`, so any insert, update or delete changes it. */
export interface Fingerprint {
  rows: PerTable<number>;
  digests: PerTable<string>;
}

/** The select list that `queryFingerprints` reads. */
export function fingerprintColumns(layout: Layout, table: TableName): string {
  const key = identifiers(keyColumns(table, layout.tables[table]));
  return `thread_id::text as thread_id, row(${key}, xmin)::text as mark`;
}

/** Runs `prefix`, a `WITH` clause, and hashes for each thread the `fingerprintColumns` in each table's relation. */
export async function queryFingerprints(
  sql: Sql,
  relation: (table: TableName) => string,
  prefix = "",
): Promise<Map<string, Fingerprint>> {
  const selects = TABLE_NAMES.map(
    (table) => `select '${table}' as "table", thread_id as "threadId", count(*)::int as rows,
        encode(sha256(convert_to(string_agg(mark, '' order by mark collate "C"), 'UTF8')), 'hex') as digest
      from ${relation(table)} marked group by thread_id`,
  );
  const sums = await sql.query<{ table: TableName; threadId: string; rows: number; digest: string }>(
    `${prefix} ${selects.join(" union all ")}`,
  );
  const fingerprints = new Map<string, Fingerprint>();
  for (const { table, threadId, rows, digest } of sums) {
    const fingerprint = fingerprints.get(threadId) ?? { rows: perTable(() => 0), digests: perTable(() => "") };
    fingerprint.rows[table] = rows;
    fingerprint.digests[table] = digest;
    fingerprints.set(threadId, fingerprint);
  }
  return fingerprints;
}

/** Threads with no row are left out. */
export function fingerprintThreads(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  prefix?: string,
): Promise<Map<string, Fingerprint>> {
  return queryFingerprints(
    sql,
    (table) => `(select ${fingerprintColumns(layout, table)} ${rowsOf(layout, table, threadIds)})`,
    prefix,
  );
}

export function sameFingerprint(a: Fingerprint | undefined, b: Fingerprint | undefined): boolean {
  return a !== undefined && b !== undefined && TABLE_NAMES.every((table) => a.digests[table] === b.digests[table]);
}

/** The catalog keeps one for every trimmed thread. It is only ever compared with one other, so 84 bits are enough. */
export function fingerprintText({ digests }: Fingerprint): string {
  return createHash("sha256")
    .update(TABLE_NAMES.map((table) => digests[table]).join())
    .digest("base64")
    .slice(0, 14);
}
