import pLimit from "p-limit";
import { appendJournal } from "../../catalog/journal.js";
import {
  EMPTY_CHAIN,
  hashOf,
  JOURNAL_PAGE,
  type Link,
  readEntries,
  readHead,
  readRange,
  sealPage,
} from "../../catalog/journal-chain.js";
import type { JournalCopy } from "../../catalog/journal-copies.js";
import {
  countRange,
  insertSealed,
  placeOwn,
  recordLostNotes,
  repeatErasures,
  replaceCopies,
  unseal,
} from "../../catalog/journal-recovery.js";
import { takeJournalLock } from "../../catalog/locks.js";
import type { Sql } from "../../db/sql.js";
import type { Context } from "../context.js";
import { listCopies } from "./names.js";
import { readCopies, readCopy, readNote } from "./objects.js";

export interface JournalRecovery {
  /** Entries that only the store had. */
  recovered: number;
  /** Entries that this database had sealed otherwise than the store. Those that the store lacks now end the chain. */
  resealed: number;
  /** Entries that a copy should hold, and that neither side has. `journal verify` names them. */
  missing: number;
  lostNotes: number;
  /** Copies that the store had lost, and that were written again. */
  recopied: number;
  /** Copies of another history, which two databases using the store at once can leave. They are not read. */
  strayCopies: number;
}

/** The entries that only the store had. */
export interface Recovered {
  /** Null if there are none. */
  span: { first: number; last: number } | null;
  /** One of them says that a rebuild took the store over. */
  takenOver: boolean;
}

const NOTES_AT_ONCE = 16;
const WHILE_DOWNLOADING = { lockTimeout: 0, statementTimeout: 0, idleTimeout: 3_600_000 };

/**
 * The step of `rebuild` that makes the store's chain this catalog's, all or nothing. No entry of either is dropped.
 * The caller has bound the catalog to the store, and copies the journal there afterwards. `judge` runs before any
 * of the new entries is acted on.
 */
export function recoverJournal(
  context: Context,
  judge: (tx: Sql, entries: Recovered) => Promise<void>,
): Promise<JournalRecovery> {
  return context.db.transaction(async (tx) => {
    await takeJournalLock(tx);
    const { copies, strayCopies } = await longestHistory(context);
    const tip = copies.at(-1);
    const end = tip ? { seq: tip.last, hash: tip.lastHash } : EMPTY_CHAIN;

    const resealed = await makeRoom(context, tx, copies);
    let recovered = 0;
    const entries: Recovered = { span: null, takenOver: false };
    for await (const { copy, links } of readCopies(context, incomplete(tx, copies))) {
      for (const { seq, action } of await fillIn(context, tx, copy, links)) {
        recovered++;
        entries.span = { first: entries.span?.first ?? seq, last: seq };
        entries.takenOver ||= action === "take over";
      }
    }
    await judge(tx, entries);
    const present = await countRange(tx, { first: 1, last: end.seq });
    await repeatErasures(tx);
    const lostNotes = await recordLostNotes(tx, context.author);
    const recopied = await replaceCopies(tx, copies);

    const details = { recovered, resealed, missing: end.seq - present, lostNotes, recopied, strayCopies };
    if (Object.values(details).some((count) => count > 0)) {
      await appendJournal(tx, context.author, [{ action: "journal-recovered", details }]);
    }
    while ((await sealPage(tx, end)) === JOURNAL_PAGE);
    return details;
  }, WHILE_DOWNLOADING);
}

/** Works back from the copy that reaches furthest. */
async function longestHistory(context: Context): Promise<{ copies: JournalCopy[]; strayCopies: number }> {
  const all: JournalCopy[] = [];
  for await (const copy of listCopies(await context.store())) all.push(copy);
  all.sort((a, b) => b.last - a.last);
  const copies: JournalCopy[] = [];
  for (const [at, copy] of all.entries()) {
    const next = copies.at(-1);
    if (next && copy.last >= next.first) continue;
    const hasRival = all[at + 1]?.last === copy.last;
    if (next && hasRival && (await readCopy(context, next)).links.get(next.first)?.prev !== copy.lastHash) continue;
    copies.push(copy);
  }
  return { copies: copies.reverse(), strayCopies: all.length - copies.length };
}

/** Unseals whatever stands where the store has another entry, or follows such an entry past the last copy. */
async function makeRoom(context: Context, tx: Sql, copies: JournalCopy[]): Promise<number> {
  const head = await readHead(tx);
  let unsealed = 0;
  const overlapping = copies.filter(({ first }) => first <= head.seq);
  for await (const { copy, links, sound } of readCopies(context, overlapping)) {
    const entries = await readRange(tx, copy);
    const differing = entries.filter((entry) => {
      const hash = links.get(entry.seq)?.hash;
      return entry.hash !== hash || hashOf(entry) !== hash;
    });
    const seqs = differing.map(({ seq }) => seq);
    // A damaged copy overrules nothing.
    if (sound && seqs.length > 0) unsealed += await unseal(tx, seqs);
  }
  const tip = copies.at(-1);
  const [next] = tip ? await readEntries(tx, tip.last, 1) : [];
  if (tip && next && next.prev !== tip.lastHash) unsealed += await unseal(tx, [], tip.last);
  return unsealed;
}

/** The copies of whose entries the database lacks some. */
async function* incomplete(tx: Sql, copies: JournalCopy[]): AsyncGenerator<JournalCopy> {
  for (const copy of copies) if ((await countRange(tx, copy)) <= copy.last - copy.first) yield copy;
}

/** Returns those of the copy's entries that were new to the database. */
async function fillIn(context: Context, tx: Sql, copy: JournalCopy, links: Map<number, Link>): Promise<Link[]> {
  for (const { seq } of await readRange(tx, copy)) links.delete(seq);
  const absent = await placeOwn(tx, [...links.values()]);
  const noted = await pLimit(NOTES_AT_ONCE).map(absent, async (link) =>
    link.noteHash ? { ...link, ...(await readNote(context, link)) } : link,
  );
  await insertSealed(tx, noted);
  return absent;
}
