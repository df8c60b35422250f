// Tracks which of the journal's entries and notes are in the store.

import type { Sql } from "../db/database.js";
import { NOTE_LOST } from "./journal.js";
import { type EntryRange, JOURNAL_PAGE } from "./journal-chain.js";
import { takeJournalLock } from "./locks.js";

/** A range of the chain that is one object in the store. */
export interface JournalCopy extends EntryRange {
  lastHash: string;
}

/** A note that has yet to be written to the store or, once erased, removed from it. */
export interface UnsyncedNote {
  id: string;
  action: string;
  thread: string | null;
  noteHash: string;
  note: string | null;
  noteSalt: string | null;
}

const COPY_ENTRIES = 5000;
/** A copy ends with the entry that takes it past this. */
const COPY_TEXT_BYTES = 4 << 20;
export const JOURNAL_COPY_COLUMNS: string = `first_seq::float8 as first, last_seq::float8 as last, encode(last_hash, 'hex') as "lastHash"`;

/** The oldest copy that is not known to be stored; else a new one, if any sealed entry is in none. */
export async function nextJournalCopy(tx: Sql): Promise<JournalCopy | undefined> {
  await takeJournalLock(tx);
  const [due] = await tx.query<JournalCopy>(
    `select ${JOURNAL_COPY_COLUMNS} from coldthread.journal_copies where not stored order by first_seq limit 1`,
  );
  if (due) return due;
  const first = ((await lastJournalCopy(tx))?.last ?? 0) + 1;
  const [fresh] = await tx.query<JournalCopy>(
    `insert into coldthread.journal_copies (first_seq, last_seq, last_hash)
      select $1::bigint, seq, hash from (
        select seq, hash, sum(entries::bigint * octet_length(concat(actor, case_name, details)))
          over (order by seq rows between unbounded preceding and 1 preceding) as before
        from coldthread.journal where seq >= $1 and seq < $1 + ${COPY_ENTRIES}) entries
      where coalesce(before, 0) < ${COPY_TEXT_BYTES} order by seq desc limit 1
      returning ${JOURNAL_COPY_COLUMNS}`,
    [first],
  );
  return fresh;
}

export async function recordStoredJournalCopy(sql: Sql, { first, last, lastHash }: JournalCopy): Promise<void> {
  await sql.query(
    `insert into coldthread.journal_copies values ($1, $2, decode($3, 'hex'), true)
      on conflict (first_seq) do update set last_seq = excluded.last_seq, last_hash = excluded.last_hash, stored = true`,
    [first, last, lastHash],
  );
}

export async function lastJournalCopy(sql: Sql, among: "all" | "stored" = "all"): Promise<JournalCopy | undefined> {
  const [copy] = await sql.query<JournalCopy>(
    `select ${JOURNAL_COPY_COLUMNS} from coldthread.journal_copies where ${among === "all"} or stored order by first_seq desc limit 1`,
  );
  return copy;
}

/** The last entry before the first that is not known to be in the store. */
const COPIED_THROUGH = `coalesce((select min(first_seq) - 1 from coldthread.journal_copies where not stored),
  (select last_seq from coldthread.journal_copies order by first_seq desc limit 1), 0)`;

/** Milliseconds since the first entry that the store lacks was appended. Null if it lacks none. */
export async function backlogAge(sql: Sql): Promise<number | null> {
  const [oldest] = await sql.query<{ age: number | null }>(
    `select 1000 * extract(epoch from clock_timestamp() - min(at))::float8 as age from (
      (select at from coldthread.journal where seq is null order by id limit 1) union all
      (select at from coldthread.journal where seq > ${COPIED_THROUGH} order by seq limit 1)) firsts`,
  );
  return oldest?.age ?? null;
}

/** How far the entries up to one row's `id` have come. */
export interface JournalCopyProgress {
  id: string;
  unsealed: number;
  /** The last position that any of them has in the chain. */
  sealedThrough: number;
  copiedThrough: number;
}

/** Without `id`, of all entries so far. */
export async function readJournalCopyProgress(sql: Sql, id?: string): Promise<JournalCopyProgress> {
  const [progress] = await sql.query<JournalCopyProgress>(
    `select last as id, (select coalesce(sum(entries), 0)::int from coldthread.journal where seq is null and id <= last) as unsealed,
        coalesce((select seq from coldthread.journal where seq is not null and id + 0 <= last order by seq desc limit 1),
          0)::float8 as "sealedThrough",
        ${COPIED_THROUGH}::float8 as "copiedThrough"
      from coalesce($1::bigint, (select max(id) from coldthread.journal), 0) last`,
    [id],
  );
  return progress as JournalCopyProgress;
}

/** Whether the catalog recorded this copy, and its journal goes as far, with no other entry at the copy's end. */
export async function knowsJournalCopy(sql: Sql, { first, last, lastHash }: JournalCopy): Promise<boolean> {
  const known = await sql.query(
    `select from coldthread.journal_copies where first_seq = $1 and last_seq = $2 and last_hash = decode($3, 'hex')
      and (select seq > $2 or hash = last_hash from coldthread.journal where seq >= $2 order by seq limit 1)`,
    [first, last, lastHash],
  );
  return known.length > 0;
}

/** The copies that the catalog has stored, of those that begin in the range. */
export async function* storedJournalCopies(sql: Sql, { first, last }: EntryRange): AsyncGenerator<JournalCopy> {
  for (let from: number | undefined = first; from !== undefined; ) {
    const page: JournalCopy[] = await sql.query<JournalCopy>(
      `select ${JOURNAL_COPY_COLUMNS} from coldthread.journal_copies
        where first_seq between $1 and $2 and stored order by first_seq limit ${JOURNAL_PAGE}`,
      [from, last],
    );
    yield* page;
    const end = page.at(JOURNAL_PAGE - 1);
    from = end && end.first + 1;
  }
}

/** Marks the whole journal as not yet copied, for a catalog that turns to another store. */
export async function resetJournalCopies(sql: Sql): Promise<void> {
  await sql.query("delete from coldthread.journal_copies");
  await sql.query("update coldthread.journal_notes set state = 'due' where state = 'stored'");
}

export function readUnsyncedNotes(sql: Sql, afterId: string): Promise<UnsyncedNote[]> {
  return sql.query(
    `select id, action, thread_digest as thread, encode(note_hash, 'hex') as "noteHash", note,
        encode(note_salt, 'hex') as "noteSalt"
      from coldthread.journal_notes join coldthread.journal on id = entry_id
      where state <> 'stored' and entry_id > $1 order by entry_id limit 200`,
    [afterId],
  );
}

type NotedEntry = Pick<UnsyncedNote, "id" | "action" | "thread" | "noteHash"> & { erased: boolean };

/** The sealed entries that have a note, or had one until it was erased. */
export async function* notePages(sql: Sql): AsyncGenerator<NotedEntry[]> {
  for (let after: string | undefined = "0"; after !== undefined; ) {
    const page: NotedEntry[] = await sql.query<NotedEntry>(
      `select id, action, thread_digest as thread, encode(note_hash, 'hex') as "noteHash", note is null as erased
        from coldthread.journal where id > $1 and note_hash is not null and seq is not null
          and encode(note_hash, 'hex') not in (select details->>'noteHash' from coldthread.journal where action = '${NOTE_LOST}')
        order by id limit 5000`,
      [after],
    );
    yield page;
    after = page.at(-1)?.id;
  }
}

/** Has the entry's note written to the store again or, if it was erased, removed again. */
export async function markNoteUnsynced(sql: Sql, id: string): Promise<void> {
  await sql.query(
    `insert into coldthread.journal_notes as n
      select id, case when note is null then 'erased' else 'due' end from coldthread.journal where id = $1
      on conflict (entry_id) do update set state = excluded.state where n.state = 'stored'`,
    [id],
  );
}

/** False if the note has been erased meanwhile. */
export async function recordStoredNote(sql: Sql, id: string): Promise<boolean> {
  const kept = await sql.query(
    "update coldthread.journal_notes set state = 'stored' where entry_id = $1 and state <> 'erased' returning 1",
    [id],
  );
  return kept.length > 0;
}

export async function recordRemovedNote(sql: Sql, id: string): Promise<void> {
  await sql.query("delete from coldthread.journal_notes where entry_id = $1", [id]);
}

export async function hasNote(sql: Sql, id: string): Promise<boolean> {
  return (await sql.query("select from coldthread.journal where id = $1 and note is not null", [id])).length > 0;
}

/** Whether another entry on an erasure still has this note, and so needs the object that the two share. */
export async function isNoteShared(
  sql: Sql,
  { action, noteHash }: Pick<UnsyncedNote, "action" | "noteHash">,
): Promise<boolean> {
  if (action !== "erase") return false;
  const others = await sql.query(
    "select from coldthread.journal where note_hash = decode($1, 'hex') and note is not null limit 1",
    [noteHash],
  );
  return others.length > 0;
}

/** Those of the threads, by digest, of which the store may still have a note that was erased. */
export async function digestsWithErasedNotes(sql: Sql, digests: string[]): Promise<Set<string>> {
  const rows = await sql.query<{ digest: string }>(
    `select thread_digest as digest from coldthread.journal_notes join coldthread.journal on id = entry_id
      where state = 'erased' and thread_digest = any($1)`,
    [digests],
  );
  return new Set(rows.map(({ digest }) => digest));
}
