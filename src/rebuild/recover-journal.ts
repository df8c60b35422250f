// The step of a rebuild that merges the store's copies of the journal with the catalog's journal.
import pLimit from "p-limit";
import { KeyError, NotReadyError, toProblem, UsageError } from "../base/errors.js";
import { writeRebuildState } from "../catalog/control.js";
import {
  clearCopyIndex,
  droppedCopyPages,
  dropRoutineEntries,
  isRoutine,
  readCopyIndex,
} from "../catalog/dropped-entries.js";
import {
  type Author,
  appendJournal,
  BATCHED_ACTIONS,
  NOTE_IS_MISSING,
  NOTE_LOST,
  NOTES_ERASED,
} from "../catalog/journal.js";
import {
  type ChainedEntry,
  type ChainHead,
  CONTENT_COLUMNS,
  canonicalJson,
  contentsOfRow,
  EMPTY_CHAIN,
  type EntryContent,
  type EntryRange,
  entryContentOf,
  entryHashOf,
  findEntryPage,
  JOURNAL_PAGE,
  ROW_IN_RANGE,
  type RowContent,
  readChainHead,
  readEntryRange,
  type SealedEntry,
  sealPage,
  WHOLE_CHAIN,
  writeChainPositions,
} from "../catalog/journal-chain.js";
import { type JournalCopy, knowsJournalCopy, recordStoredJournalCopy } from "../catalog/journal-copies.js";
import { takeJournalLock } from "../catalog/locks.js";
import type { Context } from "../core/context.js";
import { ENTRIES_KEPT } from "../core/drop-entries.js";
import {
  type JournalCopyContent,
  journalCopyKey,
  listJournalCopies,
  readJournalCopies,
  readJournalCopy,
  readNote,
} from "../core/journal-objects.js";
import { pagesOf, readJournal } from "../core/read-journal.js";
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

/** The copies that had entries dropped from the table, and that the store has lost. */
interface LostCopies {
  copies: JournalCopy[];
  /** How many of their entries nobody has. */
  entries: number;
}

/** A caller may lock the threads of a page in one transaction. */
const OWN_ENTRIES_A_PAGE = 200;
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

/** The entries with that action which this database is to act on, for an action whose entries leave the table. */
export async function* ownEntryPages({ context, report }: Rebuild, action: string): AsyncGenerator<SealedEntry[]> {
  // A journal that could not be read, and each copy that is lost, is among the rebuild's problems already.
  const entries = readJournal(context, { actions: [action] }, { tableOnly: !report.journal, onLost() {} });
  for await (const page of pagesOf(entries, OWN_ENTRIES_A_PAGE)) {
    const own = await context.db.query<{ seq: number }>(
      `select seq::float8 from unnest($1::bigint[]) e(seq) where ${isOwnEntry("e")}`,
      [page.map(({ seq }) => seq)],
    );
    const seqs = new Set(own.map(({ seq }) => seq));
    yield page.filter(({ seq }) => seqs.has(seq));
  }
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

    const lost = await takeBackDroppedEntries(context, tx, copies);
    const resealed = await unsealConflicts(context, tx, copies, lost);
    const recopied = await recordStoredCopies(tx, copies, lost);
    let recovered = 0;
    let inStoreAlone = 0;
    const entries: RecoveredEntries = { span: null, takenOver: false, pauses: new RecoveredPauses() };
    for await (const { copy, ...content } of readJournalCopies(context, copiesWithMissingEntries(tx, copies))) {
      const { added, dropped } = await recoverCopy(context, tx, copy, content, end);
      inStoreAlone += dropped;
      for (const entry of added) {
        const { seq, action } = entry;
        entries.pauses.read(entry);
        recovered++;
        entries.span = { first: entries.span?.first ?? seq, last: seq };
        entries.takenOver ||= action === "take over";
      }
    }
    await onRecovered(tx, entries);
    const last = Math.max(end.seq, (await readChainHead(tx)).seq);
    const gaps = last - inStoreAlone - (await countRange(tx, { first: 1, last }));
    // Entries that were lost from a history which the store's has replaced leave no gap.
    const missing = Math.max(gaps, lost.entries);
    await eraseNotesAgain(tx);
    const lostNotes = await recordLostNotes(tx, context.author);

    const details = { recovered, resealed, missing, lostNotes, recopied, strayCopies };
    if (Object.values(details).some((count) => count > 0)) {
      await appendJournal(tx, context.author, [{ action: "journal-recovered", details }]);
    }
    while ((await sealPage(tx, end)) >= JOURNAL_PAGE);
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
 * Puts dropped entries back into the table wherever their copy is not an intact part of the store's history, as far as
 * they can still be read. The rest of the merge then treats them as any that only this database has.
 */
async function takeBackDroppedEntries(context: Context, tx: Sql, history: JournalCopy[]): Promise<LostCopies> {
  const inHistory = new Set(history.map(journalCopyKey));
  const lost: LostCopies = { copies: [], entries: 0 };
  for await (const page of droppedCopyPages(tx, WHOLE_CHAIN)) {
    for await (const { copy, entries, intact } of readJournalCopies(context, page)) {
      if (intact && inHistory.has(journalCopyKey(copy))) continue;
      for (const { seq } of await readEntryRange(tx, copy)) entries.delete(seq);
      await insertSealed(tx, [...entries.values()].filter(isRoutine));
      await clearCopyIndex(tx, copy);
      if (intact) continue;
      lost.copies.push(copy);
      lost.entries += sizeOf(copy) - (await countRange(tx, copy));
    }
  }
  return lost;
}

/**
 * Unseals each entry that has a number which the store gives to another, and those that follow such an entry past the
 * last copy.
 */
async function unsealConflicts(context: Context, tx: Sql, copies: JournalCopy[], lost: LostCopies): Promise<number> {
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
  if (!lastCopy) return unsealed;
  // A store that went back in time ends at a copy of this catalog's. Sealing the rest again would hide what was lost.
  const followedByLoss = lost.copies.some(({ first }) => first === lastCopy.last + 1);
  if (followedByLoss && (await knowsJournalCopy(tx, lastCopy))) return unsealed;
  const beyond = { ...WHOLE_CHAIN, first: lastCopy.last + 1 };
  const next = (await findEntryPage(tx, {}, beyond, { pageSize: 1 })).entries.find(({ seq }) => seq >= beyond.first);
  if (next && next.prev !== lastCopy.lastHash) unsealed += await unseal(tx, [], lastCopy.last);
  return unsealed;
}

/** The copies that have entries which the database lacks. */
async function* copiesWithMissingEntries(tx: Sql, copies: JournalCopy[]): AsyncGenerator<JournalCopy> {
  for (const copy of copies) if ((await countRange(tx, copy)) < sizeOf(copy)) yield copy;
}

function sizeOf({ first, last }: EntryRange): number {
  return last - first + 1;
}

/**
 * Returns those of the copy's entries that were new to the database, and how many of all are left to the store. Routine
 * entries of an old copy are not brought into the table, which would grow by the whole history.
 */
async function recoverCopy(
  context: Context,
  tx: Sql,
  copy: JournalCopy,
  { entries, intact }: JournalCopyContent,
  end: ChainHead,
): Promise<{ added: (ChainedEntry & { note?: string })[]; dropped: number }> {
  const all = [...entries.values()];
  const wasDropped = (await readCopyIndex(tx, copy)) !== undefined;
  const present = new Set((await readEntryRange(tx, copy)).map(({ seq }) => seq));
  const lacking = all.filter((entry) => !present.has(entry.seq) && !(wasDropped && isRoutine(entry)));
  const added = await pLimit(NOTES_AT_ONCE).map(await sealOwnEntries(tx, lacking), async (entry) =>
    entry.noteHash ? { ...entry, ...(await readNote(context, entry)) } : entry,
  );
  if (!intact || (!wasDropped && copy.last > end.seq - ENTRIES_KEPT)) {
    await insertSealed(tx, added);
    return { added, dropped: 0 };
  }
  // Whether a restore or an expiry may leave depends on the thread's other entries, so the table decides that.
  await insertSealed(
    tx,
    added.filter((entry) => !(isRoutine(entry) && BATCHED_ACTIONS.has(entry.action))),
  );
  await dropRoutineEntries(tx, copy, all);
  return { added, dropped: all.length - (await countRange(tx, copy)) };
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
        where seq = any($1) or seq > $2
          or entries > 1 and exists (select from unnest($1::bigint[]) taken where taken between seq - entries + 1 and seq)
        returning entries)
      select sum(entries)::int as count from moved`,
    [seqs, beyond],
  );
  await tx.query("alter table coldthread.journal enable trigger append_only");
  return moved?.count ?? 0;
}

async function countRange(tx: Sql, { first, last }: EntryRange): Promise<number> {
  const [row] = await tx.query<{ count: number }>(
    `select sum(least(seq, $2) - greatest(seq - entries, $1 - 1))::float8 as count from coldthread.journal where ${ROW_IN_RANGE}`,
    [first, last],
  );
  return row?.count ?? 0;
}

/**
 * Seals, as the store has them, the entries that a backup caught unsealed. Returns the entries that the database lacks.
 */
async function sealOwnEntries(tx: Sql, copied: ChainedEntry[]): Promise<ChainedEntry[]> {
  const rows = await tx.query<RowContent & { id: string }>(
    `select id, ${CONTENT_COLUMNS} from coldthread.journal where seq is null and at = any($1::timestamptz[])`,
    [copied.map(({ at }) => at)],
  );
  if (rows.length === 0) return copied;
  const textOf = (entry: EntryContent | undefined): string => canonicalJson(entry ? entryContentOf(entry) : null);
  const own = new Map(rows.map((row) => [textOf(contentsOfRow(row)[0]), row]));
  const places: Parameters<typeof writeChainPositions>[1] = [];
  const placed = new Set<ChainedEntry>();
  for (const [at, entry] of copied.entries()) {
    const row = placed.has(entry) ? undefined : own.get(textOf(entry));
    if (!row) continue;
    const contents = contentsOfRow(row);
    const same = copied.slice(at, at + contents.length);
    const last = same.at(-1) ?? entry;
    if (!contents.every((content, index) => textOf(content) === textOf(same[index]))) continue;
    places.push({ id: row.id, seq: last.seq, prev: entry.prev, hash: last.hash });
    own.delete(textOf(entry));
    for (const each of same) placed.add(each);
  }
  await writeChainPositions(tx, places);
  return copied.filter((entry) => !placed.has(entry));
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

/**
 * A copy that the store has lost stays on record, to be written again, if the journal still ends it the same way.
 * So does one that had entries dropped, if the journal goes on after it: the store must get those that are left.
 */
async function recordStoredCopies(tx: Sql, stored: JournalCopy[], lost: LostCopies): Promise<number> {
  await tx.query("update coldthread.journal_copies set stored = false");
  for (const copy of stored) await recordStoredJournalCopy(tx, copy);
  await tx.query(
    `delete from coldthread.journal_copies lost where not stored
      and (not exists (select from coldthread.journal where seq = lost.last_seq and hash = lost.last_hash)
          and not (first_seq = any($1) and exists (select from coldthread.journal where seq > lost.last_seq))
        or lost.first_seq <= (select last_seq from coldthread.journal_copies
          where stored and first_seq <= lost.last_seq order by first_seq desc limit 1))`,
    [lost.copies.map(({ first }) => first)],
  );
  const [due] = await tx.query<{ count: number }>(
    "select count(*)::int from coldthread.journal_copies where not stored",
  );
  return due?.count ?? 0;
}
