// The step of a rebuild that merges the store's copies of the journal with the catalog's journal.
import pLimit from "p-limit";
import { KeyError, NotReadyError, toProblem, UsageError } from "../base/errors.js";
import { writeRebuildState } from "../catalog/control.js";
import { type Author, appendJournal, NOTE_IS_MISSING, NOTE_LOST, NOTES_ERASED } from "../catalog/journal.js";
import {
  type ChainedEntry,
  CONTENT_COLUMNS,
  canonicalJson,
  EMPTY_CHAIN,
  type EntryContent,
  entryContentOf,
  entryHashOf,
  JOURNAL_PAGE,
  type JournalCopy,
  readChainHead,
  readEntries,
  readEntryRange,
  recordStoredJournalCopy,
  sealPage,
  writeChainPositions,
} from "../catalog/journal-chain.js";
import { takeJournalLock } from "../catalog/locks.js";
import type { Context } from "../core/context.js";
import {
  journalCopyKey,
  listJournalCopies,
  readJournalCopies,
  readJournalCopy,
  readNote,
} from "../core/journal-objects.js";
import type { Sql } from "../db/database.js";
import { newForkId } from "../store/layout.js";
import { isOwnEntry, newestFork } from "./catalog-queries.js";
import { RecoveredPauses } from "./recover-pauses.js";
import { addNotice, addProblem, type JournalRecovery, type Rebuild } from "./report.js";

/** The entries that only the store had. */
interface RecoveredEntries {
  /** Null if there are none. */
  span: { first: number; last: number } | null;
  /** One of them says that a rebuild took the store over. */
  takenOver: boolean;
  pauses: RecoveredPauses;
}

const NOTES_AT_ONCE = 16;
const WHILE_DOWNLOADING = { lockTimeout: 0, statementTimeout: 0, idleTimeout: 3_600_000 };

/** A journal that is cold, or that no key opens, must not keep the archives that can be read from coming back. */
export async function recoverJournal(rebuild: Rebuild): Promise<void> {
  const { context, store, report, state, request } = rebuild;
  let pauses = 0;
  try {
    report.journal = await mergeJournals(context, async (tx, entries) => {
      await recordFork(rebuild, tx, entries);
      pauses = await entries.pauses.save(tx);
    });
  } catch (error) {
    if (error instanceof KeyError) report.failed++;
    else if (error instanceof NotReadyError) {
      report.cold++;
      for await (const copy of listJournalCopies(store)) await store.thaw({ key: journalCopyKey(copy) });
    } else throw error;
    // Only the journal could show that the store's unknown claims were this database's own, so assume a fork.
    if (state.strangeClaims && !state.fork && request.partial) await startFork(rebuild, context.db);
    return addProblem(report, toProblem(error));
  }
  const { resealed, missing, lostNotes, recopied, strayCopies } = report.journal;
  const notices: [number, string][] = [
    [pauses, "Pauses that were never lifted, and stand again until `coldthread resume`"],
    [resealed, "Journal entries that this database had sealed otherwise than the store, and that were sealed again"],
    [lostNotes, "Reasons of journal entries that could not be brought back"],
    [recopied, "Copies of the journal that the store had lost, and that were written again"],
    [strayCopies, "Copies of the journal from another history, which were not read"],
  ];
  for (const [count, notice] of notices) if (count > 0) addNotice(report, `${notice}: ${count}.`);
  if (missing === 0) return;
  const message = `Journal entries that neither side has: ${missing}. Run \`coldthread journal verify\` to see where.`;
  addProblem(report, { code: "damaged", exitCode: 5, retryable: false, message });
}

/**
 * Journals the fork, if there is one. A recovered `take over` entry proves one: whoever had to take the store over was
 * another database, even if this one has been through a crash since.
 */
async function recordFork(rebuild: Rebuild, tx: Sql, { span, takenOver }: RecoveredEntries): Promise<void> {
  const { context, state } = rebuild;
  if (state.strangeClaims && takenOver && !state.fork) await startFork(rebuild, tx);
  if (!state.fork || (!span && (await newestFork(tx))?.id === state.fork)) return;
  await appendJournal(tx, context.author, [{ action: "fork", details: { fork: state.fork, ...span } }]);
}

function startFork({ state }: Rebuild, sql: Sql): Promise<void> {
  state.fork = newForkId();
  return writeRebuildState(sql, state);
}

/**
 * Makes the store's chain this catalog's, all or nothing. No entry of either is dropped. The caller has recorded the
 * store in the catalog, and copies the journal there afterwards. `onRecovered` runs before any of the new entries is
 * acted on.
 */
function mergeJournals(
  context: Context,
  onRecovered: (tx: Sql, entries: RecoveredEntries) => Promise<void>,
): Promise<JournalRecovery> {
  return context.db.transaction(async (tx) => {
    await takeJournalLock(tx);
    const { copies, strayCopies } = await longestHistory(context);
    const lastCopy = copies.at(-1);
    const end = lastCopy ? { seq: lastCopy.last, hash: lastCopy.lastHash } : EMPTY_CHAIN;

    const resealed = await unsealConflicts(context, tx, copies);
    let recovered = 0;
    const entries: RecoveredEntries = { span: null, takenOver: false, pauses: new RecoveredPauses() };
    for await (const { copy, entries: copied } of readJournalCopies(context, copiesWithMissingEntries(tx, copies))) {
      for (const entry of await insertMissingEntries(context, tx, copy, copied)) {
        const { seq, action } = entry;
        entries.pauses.read(entry);
        recovered++;
        entries.span = { first: entries.span?.first ?? seq, last: seq };
        entries.takenOver ||= action === "take over";
      }
    }
    await onRecovered(tx, entries);
    const present = await countRange(tx, { first: 1, last: end.seq });
    await eraseNotesAgain(tx);
    const lostNotes = await recordLostNotes(tx, context.author);
    const recopied = await recordStoredCopies(tx, copies);

    const details = { recovered, resealed, missing: end.seq - present, lostNotes, recopied, strayCopies };
    if (Object.values(details).some((count) => count > 0)) {
      await appendJournal(tx, context.author, [{ action: "journal-recovered", details }]);
    }
    while ((await sealPage(tx, end)) === JOURNAL_PAGE);
    return details;
  }, WHILE_DOWNLOADING);
}

/** Chooses the copies that form one chain, working back from the copy that reaches furthest. */
async function longestHistory(context: Context): Promise<{ copies: JournalCopy[]; strayCopies: number }> {
  const all: JournalCopy[] = [];
  for await (const copy of listJournalCopies(await context.store())) all.push(copy);
  all.sort((a, b) => b.last - a.last);
  const copies: JournalCopy[] = [];
  for (const [at, copy] of all.entries()) {
    const next = copies.at(-1);
    if (next && copy.last >= next.first) continue;
    const anotherEndsHere = all[at + 1]?.last === copy.last;
    if (
      next &&
      anotherEndsHere &&
      (await readJournalCopy(context, next)).entries.get(next.first)?.prev !== copy.lastHash
    )
      continue;
    copies.push(copy);
  }
  return { copies: copies.reverse(), strayCopies: all.length - copies.length };
}

/**
 * Unseals each entry that has a number which the store gives to another, and those that follow such an entry past the
 * last copy.
 */
async function unsealConflicts(context: Context, tx: Sql, copies: JournalCopy[]): Promise<number> {
  const head = await readChainHead(tx);
  let unsealed = 0;
  const overlapping = copies.filter(({ first }) => first <= head.seq);
  for await (const { copy, entries: copied, intact } of readJournalCopies(context, overlapping)) {
    const entries = await readEntryRange(tx, copy);
    const differing = entries.filter((entry) => {
      const hash = copied.get(entry.seq)?.hash;
      return entry.hash !== hash || entryHashOf(entry) !== hash;
    });
    const seqs = differing.map(({ seq }) => seq);
    // A damaged copy overrules nothing.
    if (intact && seqs.length > 0) unsealed += await unseal(tx, seqs);
  }
  const lastCopy = copies.at(-1);
  const [next] = lastCopy ? await readEntries(tx, lastCopy.last, 1) : [];
  if (lastCopy && next && next.prev !== lastCopy.lastHash) unsealed += await unseal(tx, [], lastCopy.last);
  return unsealed;
}

/** The copies that have entries which the database lacks. */
async function* copiesWithMissingEntries(tx: Sql, copies: JournalCopy[]): AsyncGenerator<JournalCopy> {
  for (const copy of copies) if ((await countRange(tx, copy)) <= copy.last - copy.first) yield copy;
}

/** Returns those of the copy's entries that were new to the database. */
async function insertMissingEntries(
  context: Context,
  tx: Sql,
  copy: JournalCopy,
  copied: Map<number, ChainedEntry>,
): Promise<(ChainedEntry & { note?: string })[]> {
  for (const { seq } of await readEntryRange(tx, copy)) copied.delete(seq);
  const absent = await sealOwnEntries(tx, [...copied.values()]);
  const noted = await pLimit(NOTES_AT_ONCE).map(absent, async (entry) =>
    entry.noteHash ? { ...entry, ...(await readNote(context, entry)) } : entry,
  );
  await insertSealed(tx, noted);
  return noted;
}

// The SQL below runs in the transaction of `mergeJournals`, which holds the journal's lock.

/** Takes entries out of the chain, to be sealed again at its end: those listed, and all after `beyond`. */
async function unseal(tx: Sql, seqs: number[], beyond: number | null = null): Promise<number> {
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

async function countRange(tx: Sql, { first, last }: { first: number; last: number }): Promise<number> {
  const [row] = await tx.query<{ count: number }>(
    "select count(*)::int from coldthread.journal where seq between $1 and $2",
    [first, last],
  );
  return row?.count ?? 0;
}

/**
 * Seals, as the store has them, the entries that a backup caught unsealed. Returns the entries that the database lacks.
 */
async function sealOwnEntries(tx: Sql, copied: ChainedEntry[]): Promise<ChainedEntry[]> {
  const rows = await tx.query<EntryContent & { id: string }>(
    `select id, ${CONTENT_COLUMNS} from coldthread.journal where seq is null and at = any($1::timestamptz[])`,
    [copied.map(({ at }) => at)],
  );
  if (rows.length === 0) return copied;
  const own = new Map(rows.map((row) => [canonicalJson(entryContentOf(row)), row.id]));
  const places: Parameters<typeof writeChainPositions>[1] = [];
  const others = copied.filter((entry) => {
    const content = canonicalJson(entryContentOf(entry));
    const id = own.get(content);
    if (id) places.push({ id, seq: entry.seq, prev: entry.prev, hash: entry.hash });
    return !own.delete(content);
  });
  await writeChainPositions(tx, places);
  return others;
}

async function insertSealed(tx: Sql, entries: (ChainedEntry & { note?: string; noteSalt?: string })[]): Promise<void> {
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
export async function eraseNotesAgain(tx: Sql): Promise<void> {
  await tx.query(
    `with erased as (
        update coldthread.journal e set note = null, note_salt = null from coldthread.journal x
        where e.note is not null and x.action = '${NOTES_ERASED}' and x.thread_digest = e.thread_digest
          and coalesce(x.seq > e.seq, x.at > e.at) and ${isOwnEntry("x")}
        returning e.id)
      update coldthread.journal_notes set state = 'erased' where entry_id in (select id from erased)`,
  );
}

/** Journals each note that is gone with no erasure to explain it, and returns how many there are. */
async function recordLostNotes(tx: Sql, author: Author): Promise<number> {
  const [lost] = await tx.query<{ count: number }>(
    `with lost as (
        insert into coldthread.journal (actor, case_name, action, thread_digest, details)
        select $1, $2, '${NOTE_LOST}', thread_digest, jsonb_build_object('noteHash', encode(note_hash, 'hex'))
        from coldthread.journal e where ${NOTE_IS_MISSING} returning 1)
      select count(*)::int from lost`,
    [author.actor, author.case ?? null],
  );
  return lost?.count ?? 0;
}

/** A copy that the store has lost stays on record, to be written again, if the journal still ends it the same way. */
async function recordStoredCopies(tx: Sql, stored: JournalCopy[]): Promise<number> {
  await tx.query("update coldthread.journal_copies set stored = false");
  for (const copy of stored) await recordStoredJournalCopy(tx, copy);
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
