// Appends to the journal, erases its notes, and finds the ids of the threads that it names by digest.

import { randomBytes } from "node:crypto";
import { constants, deflateSync } from "node:zlib";
import { chunksOf } from "../base/collections.js";
import type { Sql } from "../db/database.js";
import { threadDigest, threadPrefix } from "../store/layout.js";
import { keyIsUnder } from "./archive-keys.js";

export interface Author {
  actor: string;
  case?: string | undefined;
}

export interface JournalEntry {
  action: string;
  thread?: { schema: string; threadId: string } | { digest: string };
  /** Facts that outlive an erasure: never a thread id or free text. */
  details?: Record<string, unknown>;
  /** Free text, such as a reason. */
  note?: string;
  /**
   * 16 bytes in hex; random by default. Entries with the same note and salt share one object in the store, if their
   * notes lie under `journal/`.
   */
  noteSalt?: string;
}

/** Actions on a thread that has an archive. The archive's record has the thread's id, so `journal_names` need not. */
const ACTIONS_ON_ARCHIVES = new Set(
  "archive trim copy forget restore heal drill damage extend expire supersede fold".split(" "),
);

/** Actions that no query on the table looks for, so that many of them can be one row. */
export const BATCHED_ACTIONS: ReadonlySet<string> = new Set(
  "archive trim copy heal drill replay search search-hit verify damage".split(" "),
);

/**
 * Actions that leave the table once the store has them. The others are the catalog's only record of something that it
 * acts on, such as a release, an erasure or what an extract holds. No action may be taken off this list: its old
 * entries would count as removed.
 */
export const ROUTINE_ACTIONS: ReadonlySet<string> = new Set([
  ...BATCHED_ACTIONS,
  "restore",
  "expire",
  "supersede",
  "fold",
  "sign-in",
]);

/** The action of a row that holds many entries, compressed. Sealing it writes one short row again, not one for each. */
export const BATCH = "batch";
export const MAX_BATCH_ENTRIES = 500;

/** Appends in the caller's transaction, taking no lock that another batch could wait for. */
export async function appendJournal(sql: Sql, author: Author, entries: JournalEntry[]): Promise<void> {
  if (entries.length === 0) return;
  await saveNames(
    sql,
    entries.flatMap(({ action, thread }) =>
      thread && "threadId" in thread && !ACTIONS_ON_ARCHIVES.has(action) ? thread : [],
    ),
  );
  const batched =
    entries.length > 1 && entries.every(({ action, note }) => BATCHED_ACTIONS.has(action) && note === undefined);
  await (batched ? insertBatches : insertEntries)(sql, author, entries);
  sql.onJournalled?.();
}

async function insertBatches(sql: Sql, author: Author, entries: JournalEntry[]): Promise<void> {
  const [control] = await sql.query<{ salt: string }>("select encode(salt, 'hex') as salt from coldthread.control");
  if (!control) return;
  const digestOf = (thread: NonNullable<JournalEntry["thread"]>): string =>
    "digest" in thread ? thread.digest : threadDigest(control.salt, thread.schema, thread.threadId);
  for (const batch of chunksOf(entries, MAX_BATCH_ENTRIES)) {
    const own = batch.map(({ action, thread, details = {} }) => ({
      action,
      thread: thread ? digestOf(thread) : null,
      details,
    }));
    await sql.query(
      `insert into coldthread.journal (actor, case_name, action, details, entries, batch) values ($1, $2, '${BATCH}', '{}', $3, $4)`,
      // Most of the text is hashes, in which the short matches that deflate would otherwise use cost more than they save.
      [
        author.actor,
        author.case ?? null,
        batch.length,
        deflateSync(JSON.stringify(own), { strategy: constants.Z_FILTERED }),
      ],
    );
  }
}

async function insertEntries(sql: Sql, author: Author, entries: JournalEntry[]): Promise<void> {
  await sql.query(
    `insert into coldthread.journal (actor, case_name, action, thread_digest, details, note, note_salt, note_hash)
      select $1, $2, action, coalesce(thread->>'digest', ${threadDigestSql("thread->>'schema'", "thread->>'threadId'")}),
        coalesce(details, '{}'), note, decode(note_salt, 'hex'), sha256(decode(note_salt, 'hex') || convert_to(note, 'UTF8'))
      from json_to_recordset($3) entries(action text, thread json, details jsonb, note text, note_salt text),
        coldthread.control`,
    [author.actor, author.case ?? null, JSON.stringify(entries.map(withNoteSalt))],
  );
}

function withNoteSalt(entry: JournalEntry): JournalEntry & { note_salt?: string } {
  return typeof entry.note === "string"
    ? { ...entry, note_salt: entry.noteSalt ?? randomBytes(16).toString("hex") }
    : entry;
}

/** The action that explains why a thread's earlier notes are gone. */
export const NOTES_ERASED = "notes-erased";
/** The action that explains why one note is gone: a rebuild could not find it. */
export const NOTE_LOST = "note-lost";

/** True for an entry `e` whose note is gone, when no later entry says why. */
export const NOTE_IS_MISSING: string = `e.note_hash is not null and e.note is null
  and not exists (select from coldthread.journal x where x.thread_digest = e.thread_digest
    and x.action = '${NOTES_ERASED}' and (x.seq > e.seq or (x.seq is null and (e.seq is not null or x.id > e.id))))
  and not exists (select from coldthread.journal x
    where x.action = '${NOTE_LOST}' and x.details->>'noteHash' = encode(e.note_hash, 'hex'))`;

/** The positions of the first `limit` entries of the range for which `NOTE_IS_MISSING` holds. */
export async function entriesWithMissingNotes(
  sql: Sql,
  { first, last }: { first: number; last: number },
  limit: number,
): Promise<number[]> {
  const rows = await sql.query<{ seq: string }>(
    `with found as materialized (select seq from coldthread.journal e where seq between $2 and $3 and ${NOTE_IS_MISSING})
      select seq from found order by seq limit $1`,
    [limit, first, last],
  );
  return rows.map(({ seq }) => Number(seq));
}

const LAST_POLICY = `select details from coldthread.journal
  where thread_digest is null and action = 'policy' order by seq desc nulls first, id desc limit 1`;

export async function lastPolicy(sql: Sql): Promise<unknown> {
  return (await sql.query(LAST_POLICY))[0]?.details;
}

/** Appends a `policy` entry unless the last one says the same. */
export async function appendPolicyIfChanged(sql: Sql, author: Author, details: object): Promise<void> {
  const added = await sql.query(
    `insert into coldthread.journal (actor, case_name, action, details) select $1, $2, 'policy', $3
      where $3::jsonb is distinct from (${LAST_POLICY}) returning 1`,
    [author.actor, author.case ?? null, JSON.stringify(details)],
  );
  if (added.length > 0) sql.onJournalled?.();
}

/**
 * Removes the free text of a thread's entries so far, and records that it did. Call it in a transaction, and
 * `publishJournal` afterwards, which takes the notes out of the store too.
 */
export async function eraseNotes(sql: Sql, threadDigest: string): Promise<void> {
  const erased = await sql.query<{ id: string }>(
    "update coldthread.journal set note = null, note_salt = null where thread_digest = $1 and note is not null returning id",
    [threadDigest],
  );
  if (erased.length === 0) return;
  await sql.query("update coldthread.journal_notes set state = 'erased' where entry_id = any($1)", [
    erased.map(({ id }) => id),
  ]);
  await sql.query(
    "insert into coldthread.journal (actor, action, thread_digest, details) values ('coldthread', $1, $2, $3)",
    [NOTES_ERASED, threadDigest, { notes: erased.length }],
  );
  sql.onJournalled?.();
}

/** For an action that is not routine: those of `ROUTINE_ACTIONS` may have left the table. */
export async function countEntries(sql: Sql, threadDigest: string, action: string): Promise<number> {
  const [row] = await sql.query<{ count: number }>(
    "select count(*)::int from coldthread.journal where thread_digest = $1 and action = $2",
    [threadDigest, action],
  );
  return row?.count ?? 0;
}

/** Whether the journal last saw the schema's guard on. */
export async function guardOnRecord(sql: Sql, schema: string): Promise<boolean> {
  const [last] = await sql.query<{ action: string }>(
    `select action from coldthread.journal
      where thread_digest is null and action in ('guard on', 'guard off') and details->>'schema' = $1
      order by seq desc nulls first, id desc limit 1`,
    [schema],
  );
  return last?.action === "guard on";
}

/** Returns, for each of the digests, the last generation that was ever forgotten, or 0. */
export async function readForgottenThrough(sql: Sql, digests: string[]): Promise<(digest: string) => number> {
  const rows = await sql.query<{ digest: string; generation: number | null }>(
    `select thread_digest as digest, max((details->>'generation')::int) as generation from coldthread.journal
      where thread_digest = any($1) and action = 'forget' group by 1`,
    [digests],
  );
  const generations = new Map(rows.map(({ digest, generation }) => [digest, generation]));
  return (digest) => generations.get(digest) ?? 0;
}

/**
 * Whether the store's forgotten mark for the thread is no news: the catalog has lost nothing, and its journal has the
 * thread as forgotten.
 */
export async function journalShowsForgotten(sql: Sql, digest: string): Promise<boolean> {
  const known = await sql.query(
    `select where coldthread.is_continuous() and exists (select from coldthread.journal
      where thread_digest = $1 and (action = 'forget' or details->>'cause' = 'even if forgotten'))`,
    [digest],
  );
  return known.length > 0;
}

// The journal names threads by digest. These queries find the ids again, for showing its entries.

export interface ThreadName {
  schema: string;
  threadId: string;
}

/** Saves the threads' ids in `journal_names`, in order of digest, so that two callers cannot deadlock. */
async function saveNames(sql: Sql, threads: ThreadName[]): Promise<void> {
  if (threads.length === 0) return;
  await sql.query(
    `insert into coldthread.journal_names select ${threadDigestSql("schema", '"threadId"')}, schema, "threadId"
      from json_to_recordset($1) threads(schema text, "threadId" text), coldthread.control
      order by 1 on conflict do nothing`,
    [JSON.stringify(threads.map(({ schema, threadId }) => ({ schema, threadId })))],
  );
}

/**
 * Drops the saved id of each thread that is erased or has an archive, while its entries are sealed. An archive's record
 * has the id, and takes it along when it expires. A journalled read can save an id just after an erasure has removed
 * it, and the later of their two seals sees both.
 */
export async function dropUnneededNames(sql: Sql, digests: string[]): Promise<void> {
  if (digests.length === 0) return;
  await sql.query(
    `delete from coldthread.journal_names where thread_digest = any(array(
      select thread_digest from coldthread.journal_names n where thread_digest = any($1)
        and (exists (select from coldthread.tombstones t where t.thread_digest = n.thread_digest offset 0)
          or exists (select from coldthread.archives a
            where a.schema_name = n.schema_name and a.thread_id = n.thread_id offset 0))
      for update skip locked))`,
    [digests],
  );
}

/** The saved ids, by digest. The threads were live when they were saved, and may be gone. */
export async function savedNames(sql: Sql, digests: string[]): Promise<Map<string, ThreadName>> {
  return byDigest(
    await sql.query(
      `select thread_digest as digest, schema_name as schema, thread_id as "threadId" from coldthread.journal_names
        where thread_digest = any($1)`,
      [digests],
    ),
  );
}

/** A page of one schema's saved ids, in order of digest. */
export function savedNamesAfter(
  sql: Sql,
  schema: string,
  after: string,
  limit: number,
): Promise<{ digest: string; threadId: string }[]> {
  return sql.query(
    `select thread_digest as digest, thread_id as "threadId" from coldthread.journal_names
      where schema_name = $1 and thread_digest > $2 order by thread_digest limit $3`,
    [schema, after, limit],
  );
}

export async function dropSavedNames(sql: Sql, digests: string[]): Promise<void> {
  if (digests.length === 0) return;
  await sql.query(
    `delete from coldthread.journal_names where thread_digest = any(array(
      select thread_digest from coldthread.journal_names where thread_digest = any($1) for update skip locked))`,
    [digests],
  );
}

/** By digest, those of the threads that have an archive or a hold. */
export async function catalogNames(sql: Sql, digests: string[]): Promise<Map<string, ThreadName>> {
  return byDigest(
    await sql.query(
      `select digest, schema_name as schema, thread_id as "threadId" from unnest($1::text[], $2::text[]) wanted(digest, prefix),
        lateral ((select schema_name, thread_id from coldthread.archives where ${keyIsUnder("prefix")} limit 1)
          union all select schema_name, thread_id from coldthread.holds where thread_digest = digest limit 1) found`,
      [digests, digests.map(threadPrefix)],
    ),
  );
}

/** The positions of those entries whose thread was erased. A new conversation under the same id is another thread. */
export async function erasedEntries(
  sql: Sql,
  entries: { seq: number; at: string; action: string; thread: string | null }[],
): Promise<Set<number>> {
  const rows = await sql.query<{ seq: number }>(
    `select seq from json_to_recordset($1) e(seq float8, at timestamptz, action text, thread text)
      where exists (select from coldthread.tombstones where thread_digest = thread
        and (at <= erased_at or action in ('erase', 'erase-objects', '${NOTES_ERASED}')) offset 0)`,
    [JSON.stringify(entries, ["seq", "at", "action", "thread"])],
  );
  return new Set(rows.map(({ seq }) => seq));
}

function byDigest(rows: (ThreadName & { digest: string })[]): Map<string, ThreadName> {
  return new Map(rows.map(({ digest, ...name }) => [digest, name]));
}

/**
 * The SQL of `coldthread.thread_digest()`, for a statement that joins `coldthread.control`: the function cannot be
 * inlined, and would read the salt again for each row. The arguments are SQL expressions.
 */
export function threadDigestSql(schema: string, threadId: string): string {
  return `encode(sha256(control.salt || convert_to(${schema}, 'UTF8') || decode('00', 'hex')
    || convert_to(${threadId}, 'UTF8')), 'hex')`;
}
