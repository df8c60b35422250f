import { createHash } from "node:crypto";
import { identifiers, type Sql } from "../db/sql.js";
import { type Layout, rowsOf } from "./layout.js";
import { keyColumns, type PerTable, perTable, TABLE_NAMES, type TableName } from "./tables.js";

/** Stands for every row's key and `xmin`, so any insert, update or delete changes it. */
export interface Fingerprint {
  rows: PerTable<number>;
  digests: PerTable<string>;
}

/** The select list that `fingerprintsOf` reads. */
export function marks(layout: Layout, table: TableName): string {
  const key = identifiers(keyColumns(table, layout.tables[table]));
  return `thread_id::text as thread_id, row(${key}, xmin)::text as mark`;
}

/** Runs `prefix` and sums up, for each thread, the `marks` in each table's relation. */
export async function fingerprintsOf(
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
  return fingerprintsOf(sql, (table) => `(select ${marks(layout, table)} ${rowsOf(layout, table, threadIds)})`, prefix);
}

export function sameFingerprint(a: Fingerprint | undefined, b: Fingerprint | undefined): boolean {
  return a !== undefined && b !== undefined && TABLE_NAMES.every((table) => a.digests[table] === b.digests[table]);
}

export function fingerprintText({ digests }: Fingerprint): string {
  return createHash("sha256")
    .update(TABLE_NAMES.map((table) => digests[table]).join())
    .digest("base64");
}
