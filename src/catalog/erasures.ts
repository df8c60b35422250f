// The records of erasure: requests that wait, tombstones of erased threads, and receipts.

import { type Sql, storableIds } from "../db/database.js";
import type { Where } from "../settings/where.js";
import { threadDigestSql } from "./journal.js";

export interface ErasureRequest {
  schema: string;
  threadId: string;
  reason: string;
  overrideRetention: boolean;
  requestedBy: string;
  case: string | null;
  requestedAt: Date;
  /** Cases with a filter hold that the thread has been confirmed to be no part of. */
  unrelatedTo?: string[] | null | undefined;
  /** The labels by which the thread was chosen. It is erased only while it is still that person's. */
  owner?: Where | null | undefined;
  /** The user deleted the thread, so the erasure must not take a new conversation under the same id. */
  whileForgotten?: boolean | null | undefined;
}

/** A restored copy that an erasure could not destroy. */
export interface UnreachedCopy {
  /** Null for this database. */
  server: string | null;
  schema: string;
  /** Null where it has the erased thread's own id. */
  as: string | null;
}

export interface Tombstone {
  digest: string;
  throughGeneration: number;
  erasedAt: Date;
  lastActivity: Date | null;
  finishedAt: Date | null;
  lockedUntil: Date | null;
  /** Until then a run may still write the thread back. */
  watchUntil?: Date | null;
  unreachedCopies: UnreachedCopy[];
}

const REQUEST_FIELDS = `schema_name as schema, thread_id as "threadId", reason, override_retention as "overrideRetention",
  requested_by as "requestedBy", case_name as case, requested_at as "requestedAt", unrelated_to as "unrelatedTo", owner,
  while_forgotten as "whileForgotten"`;
const TOMBSTONE_FIELDS = `thread_digest as digest, through_generation as "throughGeneration", erased_at as "erasedAt",
  last_activity as "lastActivity", finished_at as "finishedAt", locked_until as "lockedUntil", watch_until as "watchUntil", unreached_copies as "unreachedCopies"`;

/** Returns whether it is new. The first request is kept, but a later one can add the override. */
export async function recordErasureRequest(sql: Sql, request: ErasureRequest, copyOf?: string): Promise<boolean> {
  const { schema, threadId, reason, overrideRetention, requestedBy, requestedAt } = request;
  const changed = await sql.query(
    `insert into coldthread.erasure_requests as r values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
     on conflict (schema_name, thread_id) do update set override_retention = true
     where excluded.override_retention and not r.override_retention returning true`,
    [
      schema,
      threadId,
      reason,
      overrideRetention,
      requestedBy,
      request.case,
      requestedAt,
      copyOf,
      request.unrelatedTo,
      request.owner,
      request.whileForgotten,
    ],
  );
  return changed.length > 0;
}

/** The requests that wait, oldest first. */
export function readErasureRequests(sql: Sql): Promise<ErasureRequest[]> {
  return sql.query<ErasureRequest>(
    `select ${REQUEST_FIELDS} from coldthread.erasure_requests order by requested_at, thread_id`,
  );
}

/** Whether the thread's erasure has been requested, and not yet carried out. */
export async function hasErasureRequest(
  sql: Sql,
  { schema, threadId }: Pick<ErasureRequest, "schema" | "threadId">,
): Promise<boolean> {
  const found = await sql.query(
    "select from coldthread.erasure_requests where schema_name = $1 and thread_id = any($2)",
    [schema, storableIds([threadId])],
  );
  return found.length > 0;
}

/** The requests to erase the restored copies of an erased thread. */
export function readCopyRequests(sql: Sql, digest: string): Promise<ErasureRequest[]> {
  return sql.query<ErasureRequest>(`select ${REQUEST_FIELDS} from coldthread.erasure_requests where copy_of = $1`, [
    digest,
  ]);
}

/** Returns whether the request is still waiting. If so, it cannot be cancelled until the transaction ends. */
export async function lockErasureRequest(sql: Sql, { schema, threadId }: ErasureRequest): Promise<boolean> {
  const found = await sql.query(
    "select from coldthread.erasure_requests where schema_name = $1 and thread_id = $2 for update",
    [schema, threadId],
  );
  return found.length > 0;
}

/** Returns whether there was one. */
export async function dropErasureRequest(sql: Sql, schema: string, threadId: string): Promise<boolean> {
  const dropped = await sql.query(
    "delete from coldthread.erasure_requests where schema_name = $1 and thread_id = $2 returning true",
    [schema, threadId],
  );
  return dropped.length > 0;
}

export async function readTombstones(sql: Sql, digests: string[]): Promise<Map<string, Tombstone>> {
  const rows = await sql.query<Tombstone>(
    `select ${TOMBSTONE_FIELDS} from coldthread.tombstones where thread_digest = any($1)`,
    [digests],
  );
  return new Map(rows.map((row) => [row.digest, row]));
}

/** Returns, for each of the digests, the last generation that was erased, or 0. Each erasure of the thread raises it. */
export async function readErasedThrough(sql: Sql, digests: string[]): Promise<(digest: string) => number> {
  const tombstones = await readTombstones(sql, digests);
  return (digest) => tombstones.get(digest)?.throughGeneration ?? 0;
}

/** Erasures of which the store may still hold something, oldest first. */
export function unfinishedTombstones(sql: Sql): Promise<Tombstone[]> {
  return sql.query<Tombstone>(
    `select ${TOMBSTONE_FIELDS} from coldthread.tombstones where finished_at is null order by erased_at`,
  );
}

export async function* tombstonePages(sql: Sql): AsyncGenerator<Tombstone[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: Tombstone[] = await sql.query<Tombstone>(
      `select ${TOMBSTONE_FIELDS} from coldthread.tombstones where thread_digest > $1 order by thread_digest limit 1000`,
      [after],
    );
    yield page;
    after = page.at(-1)?.digest;
  }
}

/** Writes a tombstone, unless the one that is there covers as many generations or more. */
export async function recordTombstone(sql: Sql, tombstone: Omit<Tombstone, "lockedUntil">): Promise<void> {
  const { digest, throughGeneration, erasedAt, lastActivity, finishedAt, unreachedCopies, watchUntil } = tombstone;
  await sql.query(
    `insert into coldthread.tombstones as t values ($1, $2, $3, $4, $5, null, $6, $7)
      on conflict (thread_digest) do update set through_generation = $2, erased_at = $3, finished_at = $5,
        last_activity = greatest(t.last_activity, $4), unreached_copies = $6, watch_until = $7
      where t.through_generation < $2`,
    [digest, throughGeneration, erasedAt, lastActivity, finishedAt, JSON.stringify(unreachedCopies), watchUntil],
  );
}

/** Makes an erasure cover rows that it did not see, up to that activity. */
export async function extendTombstone(sql: Sql, digest: string, lastActivity: Date): Promise<void> {
  await sql.query(
    "update coldthread.tombstones set last_activity = greatest(last_activity, $2) where thread_digest = $1",
    [digest, lastActivity],
  );
}

/** Marks erasures as unfinished again, because an object of the erased thread has turned up in the store. */
export async function reopenTombstones(sql: Sql, digests: string[]): Promise<void> {
  await sql.query("update coldthread.tombstones set finished_at = null where thread_digest = any($1)", [digests]);
}

/** Records whether the thread's objects are all destroyed. A later erasure of the same thread is left unfinished. */
export async function recordTombstoneProgress(
  sql: Sql,
  { digest, throughGeneration }: Tombstone,
  outcome: { finished: boolean; lockedUntil: Date | null },
): Promise<void> {
  await sql.query(
    `update coldthread.tombstones set locked_until = $4, finished_at = case when $3 then coalesce(finished_at, now()) end
      where thread_digest = $1 and through_generation = $2`,
    [digest, throughGeneration, outcome.finished, outcome.lockedUntil],
  );
}

/** For those of the threads that have been erased, and of which the catalog has heard nothing since: their last activity. */
export async function readErasedThreads(sql: Sql, schema: string, threadIds: string[]): Promise<Map<string, Date>> {
  const rows = await sql.query<{ id: string; at: Date }>(
    `select wanted as id, at from unnest($2::text[]) wanted, coldthread.control, lateral (
       select last_activity as at from coldthread.tombstones where thread_digest = ${threadDigestSql("$1", "wanted")} limit 1) t
     where at is not null and not exists (select from coldthread.threads where schema_name = $1 and thread_id = wanted)`,
    [schema, threadIds],
  );
  return new Map(rows.map(({ id, at }) => [id, at]));
}

export async function hasTombstones(sql: Sql): Promise<boolean> {
  return (await sql.query("select from coldthread.tombstones limit 1")).length > 0;
}

/** Whether an erasure is newer than the day before the last whole sweep of these schemas, which looked for late writes. */
export async function erasedSinceLastSweep(sql: Sql, schemas: string[]): Promise<boolean> {
  const found = await sql.query(
    `select where (select max(erased_at) from coldthread.tombstones) > coalesce((
       select created_at - interval '1 day' from coldthread.jobs
       where run is not null and is_full and status in ('done', 'partial') and schemas @> $1 order by run desc limit 1
     ), '-infinity')`,
    [schemas],
  );
  return found.length > 0;
}

/** Whether the journal has a reason for the thread, or an export of it. Both outlast the thread itself. */
export async function journalHasTraces(sql: Sql, digest: string): Promise<boolean> {
  const found = await sql.query(
    `select from coldthread.journal
     where thread_digest = $1 and (note is not null or action = 'export') limit 1`,
    [digest],
  );
  return found.length > 0;
}

interface ErasureJournalEntry {
  action: "erase" | "erase-objects";
  at: Date;
  actor: string;
  case: string | null;
  details: Partial<Record<"rows" | "archives" | "uploads" | "tableRows" | "removed", number>> & { late?: boolean };
}

/** Whether the thread's erasure has been withdrawn since that time, and not carried out after that. */
export async function wasErasureCancelled(sql: Sql, digest: string, since: Date): Promise<boolean> {
  const [last] = await sql.query<{ action: string }>(
    `select action from coldthread.journal where thread_digest = $1 and action in ('erase', 'erase-cancelled') and at >= $2
     order by at desc, id desc limit 1`,
    [digest, since],
  );
  return last?.action === "erase-cancelled";
}

/** The journal's entries on a thread's last erasure up to that time, oldest first. Its receipt is made from them. */
export async function readErasureEntries(sql: Sql, digest: string, until?: Date): Promise<ErasureJournalEntry[]> {
  const entries = await sql.query<ErasureJournalEntry>(
    `select action, at, actor, case_name as case, details from coldthread.journal
     where thread_digest = $1 and action in ('erase', 'erase-objects')
       and ($2::timestamptz is null or at < $2::timestamptz + interval '1 ms') order by at, id`,
    [digest, until],
  );
  return entries.slice(
    Math.max(
      0,
      entries.findLastIndex(({ action, details }) => action === "erase" && !details.late),
    ),
  );
}

export interface StoredReceipt {
  idDigest: string;
  /** Encrypted, in base64. */
  content: string;
  pendingId: string | null;
}

const RECEIPT_FIELDS = `id_digest as "idDigest", encode(content, 'base64') as content, pending_id as "pendingId"`;

export async function readStoredReceipt(sql: Sql, idDigest: string): Promise<StoredReceipt | undefined> {
  return (
    await sql.query<StoredReceipt>(`select ${RECEIPT_FIELDS} from coldthread.receipts where id_digest = $1`, [idDigest])
  )[0];
}

export async function* receiptPages(sql: Sql): AsyncGenerator<StoredReceipt[]> {
  for (let after: string | undefined = ""; after !== undefined; ) {
    const page: StoredReceipt[] = await sql.query<StoredReceipt>(
      `select ${RECEIPT_FIELDS} from coldthread.receipts where id_digest > $1 order by id_digest limit 16`,
      [after],
    );
    yield page;
    after = page.at(-1)?.idDigest;
  }
}

export async function pendingReceiptIds(sql: Sql): Promise<string[]> {
  const rows = await sql.query<{ id: string }>(
    "select pending_id as id from coldthread.receipts where pending_id is not null",
  );
  return rows.map(({ id }) => id);
}

/** Adds a receipt, or replaces a pending one. A final receipt never changes. */
export async function writeStoredReceipt(sql: Sql, { idDigest, content, pendingId }: StoredReceipt): Promise<void> {
  await sql.query(
    `insert into coldthread.receipts as r values ($1, decode($2, 'base64'), $3)
     on conflict (id_digest) do update set content = excluded.content, pending_id = $3 where r.pending_id is not null`,
    [idDigest, content, pendingId],
  );
}

export async function dropStoredReceipt(sql: Sql, idDigest: string): Promise<void> {
  await sql.query("delete from coldthread.receipts where id_digest = $1", [idDigest]);
}
