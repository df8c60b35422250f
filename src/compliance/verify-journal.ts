import { isDeepStrictEqual } from "node:util";
import { toProblem } from "../base/errors.js";
import { attempts } from "../base/retry.js";
import { indexOfEntries, isRoutine, rangeAroundPeriod, readCopyIndex } from "../catalog/dropped-entries.js";
import { entriesWithMissingNotes } from "../catalog/journal.js";
import {
  type ChainHead,
  EMPTY_CHAIN,
  type EntryFilter,
  type EntryRange,
  entryHashOf,
  noteHashOf,
  readChainHead,
  readEntryRange,
  type SealedEntry,
  WHOLE_CHAIN,
} from "../catalog/journal-chain.js";
import {
  backlogAge,
  type JournalCopy,
  type JournalCopyProgress,
  lastJournalCopy,
  readJournalCopyProgress,
  storedJournalCopies,
} from "../catalog/journal-copies.js";
import type { Context } from "../core/context.js";
import { requireCatalog } from "../core/init.js";
import { COPY_DELAY, publishJournal } from "../core/journal.js";
import {
  type JournalCopyContent,
  journalCopyKey,
  listJournalCopies,
  readJournalCopies,
} from "../core/journal-objects.js";
import { MAX_LISTED } from "../core/outcomes.js";
import { compareWithStore, requireOwnMarker } from "../core/ownership.js";
import { readJournal } from "../core/read-journal.js";
import type { Sql } from "../db/database.js";
import { readMarker } from "../store/layout.js";
import type { Store } from "../store/store.js";

const FAULT_MESSAGES = {
  edited: "was edited",
  removed: "is missing from the database",
  reordered: "does not follow the entry before it: one of the two was moved or replaced",
  "note-edited": "has a note that is not the one that was written",
  "note-removed": "has lost its note, and no erasure is on record",
  cut: "is in the store, but the database's journal ends before it",
  rewritten: "differs from its copy in the store",
  "copy-removed": "was copied to the store, and that copy is gone",
  "copy-edited": "is damaged in the store's copy",
  "copy-forked": "is in two copies in the store",
  lost: "was in the store alone, and its copy there is gone or damaged",
  misindexed: "begins a copy that the database describes wrongly, so a search could miss its entries",
  unexpected: "is missing, or has another hash than the one expected",
} as const;
/** Within this time, whoever appended an entry should have copied it. */
const WAIT_FOR_OTHER_COPIERS = 2 * COPY_DELAY;

export interface JournalFault {
  /** Where it begins. Consecutive entries with the same fault are given once. */
  entry: number;
  kind: keyof typeof FAULT_MESSAGES;
  message: string;
}

export interface JournalVerdict {
  /** No fault, and the store vouches for every entry from before the check began. */
  sound: boolean;
  firstBadEntry: number | null;
  /** In order of entry. The list stops at `LISTED`. */
  faults: JournalFault[];
  /** Sealed entries. */
  entries: number;
  head: ChainHead;
  copies: number;
  /** The last entry that the store vouches for. */
  copiedThrough: number;
  /** Entries that the store lacks, so that their removal would not show. */
  uncopied: number;
  /** Of those, the ones that are not even chained. */
  unsealed: number;
  /** Why this check could not copy them. */
  copyProblem: string | null;
}

/** Copies what the store lacks, then checks the chain, the notes and the copies. `expect` is a head noted earlier. */
export async function verifyJournal(
  context: Context,
  { expect }: { expect?: ChainHead } = {},
): Promise<JournalVerdict> {
  return (await checkJournal(context, {}, expect)).verdict;
}

/** Checks a part of the journal that has all of the period, and returns which part that was: null for the whole. */
export async function checkJournal(
  context: Context,
  period: Pick<EntryFilter, "since" | "until">,
  expect?: ChainHead,
): Promise<{ verdict: JournalVerdict; part: EntryRange | null }> {
  const { db } = context;
  await requireCatalog(context);
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  const { unsealed, sealedThrough, problem } = await copyBacklog(context);
  const part = await partToCheck(db, store, period);
  const [inChain, inCopies] = [new FaultList(), new FaultList()];
  const copied = await checkCopies(context, inCopies, part);
  const uncopied = unsealed + Math.max(0, sealedThrough - copied.copiedThrough);
  // Entries that came during the check are left to the next, so that none counts as checked without its copy.
  const { first, last } = part ?? WHOLE_CHAIN;
  const range = { first, last: uncopied === 0 ? Math.min(last, copied.copiedThrough) : last };
  const { found, ...chain } = await checkChain(context, inChain, range, expect?.seq);
  const others = (await entriesWithMissingNotes(db, { first, last }, MAX_LISTED)).map((entry) =>
    newFault(entry, "note-removed"),
  );
  if (expect && found !== expect.hash) others.push(newFault(expect.seq, "unexpected"));
  // Where the chain and a copy both show a fault in one entry, the chain's is the more exact.
  const faultyInChain = new Set(inChain.list.map(({ entry }) => entry));
  const faults = [...inChain.list, ...inCopies.list.filter(({ entry }) => !faultyInChain.has(entry)), ...others]
    .sort((a, b) => a.entry - b.entry)
    .slice(0, MAX_LISTED);
  const verdict = { sound: faults.length + uncopied === 0, firstBadEntry: faults[0]?.entry ?? null, faults };
  return {
    verdict: { ...verdict, ...chain, ...copied, uncopied, unsealed, copyProblem: uncopied > 0 ? problem : null },
    part: part && { first, last: chain.head.seq },
  };
}

async function partToCheck(sql: Sql, store: Store, period: EntryFilter): Promise<EntryRange | null> {
  if (!period.since && !period.until) return null;
  // Where the two disagree on the journal's end, neither can say what belongs to the period.
  const { catalogBehind, storeBehind } = await compareWithStore(sql, store);
  if (catalogBehind || storeBehind) return null;
  const part = await rangeAroundPeriod(sql, period);
  return part.first === 1 && part.last === WHOLE_CHAIN.last ? null : part;
}

/** Copies the entries so far to the store. If this process may not, it waits a moment for another process to. */
async function copyBacklog(context: Context): Promise<JournalCopyProgress & { problem: string | null }> {
  const { db } = context;
  const started = performance.now();
  let problem: string | null = null;
  let progress = await readJournalCopyProgress(db);
  const isBehind = (): boolean => progress.unsealed > 0 || progress.sealedThrough > progress.copiedThrough;
  const isWorthWaiting = async (): Promise<boolean> =>
    Math.max(performance.now() - started, (await backlogAge(db)) ?? 0) < WAIT_FOR_OTHER_COPIERS;
  if (!isBehind()) return { ...progress, problem };
  for await (const _ of attempts({ first: 200, longest: 200 })) {
    problem ??= await publishJournal(context).then(
      () => null,
      (error: unknown) => toProblem(error).message,
    );
    progress = await readJournalCopyProgress(db, progress.id);
    if (!isBehind() || !(await isWorthWaiting())) break;
  }
  return { ...progress, problem };
}

/** `found` is the hash of the entry `wanted`. */
async function checkChain(
  context: Context,
  faults: FaultList,
  range: EntryRange,
  wanted: number | undefined,
): Promise<{ entries: number; head: ChainHead; found: string | undefined }> {
  let head: ChainHead | undefined = range.first > 1 ? undefined : EMPTY_CHAIN;
  let entries = 0;
  let found: string | undefined;
  const lost: JournalCopy[] = [];
  for await (const entry of readJournal(context, {}, { range, onLost: (copy) => lost.push(copy) })) {
    // A part of the chain is taken up where its first entry says; the copy vouches for that entry.
    head ??= { seq: range.first - 1, hash: entry.prev };
    if (entry.seq > head.seq + 1) {
      const missing = head.seq + 1;
      const copy = lost.findLast(({ first, last }) => first <= missing && missing <= last);
      faults.add(missing, copy ? "lost" : "removed", copy);
    }
    const kind = faultOf(entry, head);
    if (kind) faults.add(entry.seq, kind);
    head = { seq: entry.seq, hash: entry.hash };
    if (entry.seq === wanted) found = entry.hash;
    entries++;
  }
  return { entries, head: head ?? EMPTY_CHAIN, found };
}

function faultOf(entry: SealedEntry, before: ChainHead): JournalFault["kind"] | null {
  const afterGap = entry.seq > before.seq + 1;
  if (entry.seq <= before.seq || (!afterGap && entry.prev !== before.hash)) return "reordered";
  if (entryHashOf(entry) !== entry.hash) return "edited";
  return entry.note !== null && noteHashOf(entry.noteSalt ?? "", entry.note) !== entry.noteHash ? "note-edited" : null;
}

/** Those that the store lists or, for a part of the journal, those that the catalog put there. */
async function checkCopies(
  context: Context,
  faults: FaultList,
  part: EntryRange | null,
): Promise<{ copies: number; copiedThrough: number }> {
  const { db } = context;
  // Read before the listing, so that a copy made meanwhile cannot seem to be missing.
  const recorded = (await lastJournalCopy(db, "stored"))?.last ?? 0;
  const listed = part ? storedJournalCopies(db, part) : listJournalCopies(await context.store());
  let copies = 0;
  let through = (part?.first ?? 1) - 1;
  for await (const { copy, ...content } of readJournalCopies(context, listed)) {
    if (copy.first > through + 1) faults.add(through + 1, "copy-removed");
    if (copy.first <= through) faults.add(copy.first, "copy-forked", copy);
    else await compareCopy(db, copy, content, faults);
    through = Math.max(through, copy.last);
    copies++;
  }
  if (Math.min(recorded, part?.last ?? Infinity) > through) faults.add(through + 1, "copy-removed");
  return { copies, copiedThrough: part ? Math.max(through, recorded) : through };
}

async function compareCopy(
  sql: Sql,
  copy: JournalCopy,
  { entries: inCopy, intact }: JournalCopyContent,
  faults: FaultList,
): Promise<void> {
  const inCatalog = await readEntryRange(sql, copy);
  if (!intact) {
    const differing = inCatalog.find(({ seq, hash }) => inCopy.get(seq)?.hash !== hash);
    return faults.add(differing?.seq ?? copy.first, "copy-edited", copy);
  }
  // Read after the rows, so that entries which were dropped meanwhile cannot seem to be removed.
  const index = await readCopyIndex(sql, copy);
  if (index && !isDeepStrictEqual(index, indexOfEntries([...inCopy.values()])))
    faults.add(copy.first, "misindexed", copy);
  const hashes = new Map(inCatalog.map(({ seq, hash }) => [seq, hash]));
  const end = (await readChainHead(sql)).seq;
  for (const entry of inCopy.values()) {
    const { seq, hash } = entry;
    if (hashes.get(seq) === hash || (index && !hashes.has(seq) && isRoutine(entry))) continue;
    faults.add(seq, hashes.has(seq) ? "rewritten" : seq > end ? "cut" : "removed");
  }
}

/** Collects faults, which must be added in order of entry. Consecutive entries with the same fault are listed once. */
class FaultList {
  readonly list: JournalFault[] = [];
  private last: { entry: number; kind: string } | undefined;

  add(entry: number, kind: JournalFault["kind"], copy?: JournalCopy): void {
    const continues = !copy && this.last?.kind === kind && this.last.entry === entry - 1;
    this.last = { entry, kind };
    if (!continues && this.list.length < MAX_LISTED) this.list.push(newFault(entry, kind, copy));
  }
}

function newFault(entry: number, kind: JournalFault["kind"], copy?: JournalCopy): JournalFault {
  return {
    entry,
    kind,
    message: `Journal entry ${entry} ${FAULT_MESSAGES[kind]}${copy ? ` (${journalCopyKey(copy)})` : ""}`,
  };
}

/** Why a journal in which no fault was found is not sound either. */
export function describeUncopied({ uncopied, unsealed }: JournalVerdict): string {
  const entries = uncopied === 1 ? "1 journal entry is" : `${uncopied.toLocaleString("en-US")} journal entries are`;
  const notSealed = unsealed > 0 ? ` (${unsealed.toLocaleString("en-US")} not even sealed)` : "";
  return `${entries} not yet copied to the store${notSealed}, so a change or a removal there would not show`;
}
