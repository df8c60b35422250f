import type { Sql } from "../db/sql.js";
import { UsageError } from "../errors.js";
import { isOwnEntry } from "./forks.js";
import { type Author, NOTE_LOST, NOTE_UNACCOUNTED, NOTES_ERASED } from "./journal.js";
import { canonicalJson, DEED_COLUMNS, type Deed, deedOf, type Link, placeEntries } from "./journal-chain.js";
import { type JournalCopy, recordStoredCopy } from "./journal-copies.js";

// What `rebuild` does to the journal's tables. All of it runs in one transaction that holds the journal's lock.

/** Takes entries out of the chain, to be sealed again at its end: those listed, and all after `beyond`. */
export async function unseal(tx: Sql, seqs: number[], beyond: number | null = null): Promise<number> {
  const [table] = await tx.query<{ mine: boolean; owner: string }>(
    `select pg_has_role(relowner, 'usage') as mine, relowner::regrole::text as owner
      from pg_class where oid = 'coldthread.journal'::regclass`,
  );
  if (!table?.mine) {
    throw new UsageError("This database's journal differs from the store's, and only its owner can merge the two", {
      hint: `Run \`coldthread rebuild\` once as the role ${table?.owner}.`,
    });
  }
  await tx.query("alter table coldthread.journal disable trigger append_only");
  const [moved] = await tx.query<{ count: number }>(
    `with moved as (update coldthread.journal set seq = null, prev = null, hash = null
        where seq = any($1) or seq > $2 returning 1)
      select count(*)::int from moved`,
    [seqs, beyond],
  );
  await tx.query("alter table coldthread.journal enable trigger append_only");
  return moved?.count ?? 0;
}

export async function countRange(tx: Sql, { first, last }: { first: number; last: number }): Promise<number> {
  const [row] = await tx.query<{ count: number }>(
    "select count(*)::int from coldthread.journal where seq between $1 and $2",
    [first, last],
  );
  return row?.count ?? 0;
}

/** Seals, as the store has them, the entries that a backup caught unsealed. Returns the links that it has not got. */
export async function placeOwn(tx: Sql, links: Link[]): Promise<Link[]> {
  const rows = await tx.query<Deed & { id: string }>(
    `select id, ${DEED_COLUMNS} from coldthread.journal where seq is null and at = any($1::timestamptz[])`,
    [links.map(({ at }) => at)],
  );
  if (rows.length === 0) return links;
  const own = new Map(rows.map((row) => [canonicalJson(deedOf(row)), row.id]));
  const places: Parameters<typeof placeEntries>[1] = [];
  const others = links.filter((link) => {
    const deed = canonicalJson(deedOf(link));
    const id = own.get(deed);
    if (id) places.push({ id, seq: link.seq, prev: link.prev, hash: link.hash });
    return !own.delete(deed);
  });
  await placeEntries(tx, places);
  return others;
}

export async function insertSealed(tx: Sql, entries: (Link & { note?: string; noteSalt?: string })[]): Promise<void> {
  await tx.query(
    `with added as (
        insert into coldthread.journal
          (at, actor, case_name, action, thread_digest, details, note, note_salt, note_hash, seq, prev, hash)
        select at, actor, "case", action, thread, details, note, decode("noteSalt", 'hex'), decode("noteHash", 'hex'),
          seq, decode(prev, 'hex'), decode(hash, 'hex')
        from json_to_recordset($1) entries(at timestamptz, actor text, "case" text, action text, thread text,
          details jsonb, note text, "noteSalt" text, "noteHash" text, seq bigint, prev text, hash text)
        returning id, note)
      insert into coldthread.journal_notes select id, 'stored' from added where note is not null`,
    [JSON.stringify(entries)],
  );
}

/** Erases the notes that an old backup, or a locked bucket, has kept past their erasure. */
export async function repeatErasures(tx: Sql): Promise<void> {
  await tx.query(
    `with erased as (
        update coldthread.journal e set note = null, note_salt = null from coldthread.journal x
        where e.note is not null and x.action = '${NOTES_ERASED}' and x.thread_digest = e.thread_digest
          and coalesce(x.seq > e.seq, x.at > e.at) and ${isOwnEntry("x")}
        returning e.id)
      update coldthread.journal_notes set state = 'erased' where entry_id in (select id from erased)`,
  );
}

/** Puts each note that is gone without a reason on record, and returns how many there are. */
export async function recordLostNotes(tx: Sql, author: Author): Promise<number> {
  const [lost] = await tx.query<{ count: number }>(
    `with lost as (
        insert into coldthread.journal (actor, case_name, action, thread_digest, details)
        select $1, $2, '${NOTE_LOST}', thread_digest, jsonb_build_object('noteHash', encode(note_hash, 'hex'))
        from coldthread.journal e where ${NOTE_UNACCOUNTED} returning 1)
      select count(*)::int from lost`,
    [author.actor, author.case ?? null],
  );
  return lost?.count ?? 0;
}

/** A copy that the store has lost stays on record, to be written again, if the journal still ends it the same way. */
export async function replaceCopies(tx: Sql, stored: JournalCopy[]): Promise<number> {
  await tx.query("update coldthread.journal_copies set stored = false");
  for (const copy of stored) await recordStoredCopy(tx, copy);
  await tx.query(
    `delete from coldthread.journal_copies lost where not stored
      and (not exists (select from coldthread.journal where seq = lost.last_seq and hash = lost.last_hash)
        or lost.first_seq <= (select last_seq from coldthread.journal_copies
          where stored and first_seq <= lost.last_seq order by first_seq desc limit 1))`,
  );
  const [due] = await tx.query<{ count: number }>(
    "select count(*)::int from coldthread.journal_copies where not stored",
  );
  return due?.count ?? 0;
}
