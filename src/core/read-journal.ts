// Reads the journal as one sequence: the rows of its table, and the old entries that only the store has.

import { addToGroup } from "../base/collections.js";
import { DamagedError } from "../base/errors.js";
import { droppedCopyPages, isRoutine } from "../catalog/dropped-entries.js";
import {
  type EntryFilter,
  type EntryRange,
  findEntryPage,
  readChainHead,
  type SealedEntry,
  WHOLE_CHAIN,
} from "../catalog/journal-chain.js";
import type { JournalCopy } from "../catalog/journal-copies.js";
import { readMarker } from "../store/layout.js";
import type { Context } from "./context.js";
import { journalCopyKey, readJournalCopies } from "./journal-objects.js";
import { requireOwnMarker } from "./ownership.js";

export interface ReadOptions {
  range?: EntryRange;
  newestFirst?: boolean | undefined;
  /** How many entries the caller expects to take, if only a few. */
  pageSize?: number;
  /** Leaves out the entries that only the store has. */
  tableOnly?: boolean;
  /** Hears of a copy that is gone or damaged, which otherwise throws. What is left of its entries follows. */
  onLost?: ((copy: JournalCopy) => void) | undefined;
}

/**
 * The sealed entries that match, in the chain's order. It opens the store only on coming to a copy that may have one.
 * No transaction spans the pages.
 */
export async function* readJournal(
  context: Context,
  filter: EntryFilter = {},
  { range = WHOLE_CHAIN, ...options }: ReadOptions = {},
): AsyncGenerator<SealedEntry> {
  const matches = matcherOf(filter);
  for (let left: EntryRange | null = range; left; ) {
    // The rows are read first. An entry that is dropped meanwhile is then seen twice, rather than not at all.
    const { entries, covered, rest } = await findEntryPage(context.db, filter, left, options);
    const parts = options.tableOnly ? [entries] : withDroppedEntries(context, entries, covered, filter, options);
    for await (const part of parts) {
      yield* part.filter((entry) => entry.seq >= covered.first && entry.seq <= covered.last && matches(entry));
    }
    left = rest;
  }
}

/** It asks for no entry past the `limit`th, which might need the store. */
export async function* pagesOf(
  entries: AsyncIterable<SealedEntry>,
  size: number,
  limit = Infinity,
): AsyncGenerator<SealedEntry[]> {
  if (limit <= 0) return;
  const page: SealedEntry[] = [];
  let count = 0;
  for await (const entry of entries) {
    page.push(entry);
    if (++count >= limit) break;
    if (page.length === size) yield page.splice(0);
  }
  if (page.length > 0) yield page;
}

/**
 * For a caller that wants the entries of many threads, one thread after another. It reads each old copy once for all
 * of them. Only entries that cannot change are read ahead: a note may be erased meanwhile.
 */
export async function openThreadJournals(
  context: Context,
  digests: string[],
): Promise<(digest: string) => Promise<SealedEntry[]>> {
  const head = await readChainHead(context.db);
  const [earlier, later] = [
    { ...WHOLE_CHAIN, last: head.seq },
    { ...WHOLE_CHAIN, first: head.seq + 1 },
  ];
  const routine = new Map<string | null, SealedEntry[]>();
  for await (const entry of readJournal(context, { digests }, { range: earlier })) {
    if (isRoutine(entry)) addToGroup(routine, entry.thread, entry);
  }
  return async (digest) => {
    const entries = [...(routine.get(digest) ?? [])];
    for await (const entry of readJournal(context, { digests: [digest] }, { range: earlier, tableOnly: true })) {
      if (!isRoutine(entry)) entries.push(entry);
    }
    for await (const entry of readJournal(context, { digests: [digest] }, { range: later })) entries.push(entry);
    return entries.sort((a, b) => a.seq - b.seq);
  };
}

async function* withDroppedEntries(
  context: Context,
  inTable: SealedEntry[],
  range: EntryRange,
  filter: EntryFilter,
  { newestFirst, onLost }: ReadOptions,
): AsyncGenerator<SealedEntry[]> {
  const order = newestFirst ? -1 : 1;
  const takeBefore = (seq: number): SealedEntry[] => {
    const count = inTable.findIndex((entry) => order * entry.seq >= order * seq);
    return inTable.splice(0, count < 0 ? inTable.length : count);
  };
  const [start, end] = newestFirst ? (["last", "first"] as const) : (["first", "last"] as const);
  for await (const copies of droppedCopyPages(context.db, range, filter, newestFirst)) {
    // A caller that stops among these needs no store.
    if (copies[0]) yield takeBefore(copies[0][start]);
    for await (const { copy, entries, intact } of readJournalCopies(context, copies)) {
      yield takeBefore(copy[start]);
      if (!intact) await (onLost ? onLost(copy) : refuseLostCopy(context, copy));
      const kept = takeBefore(copy[end] + order);
      for (const { seq } of kept) entries.delete(seq);
      const dropped = [...entries.values()]
        .filter(isRoutine)
        .map((entry) => ({ ...entry, note: null, noteSalt: null }));
      yield [...kept, ...dropped].sort((a, b) => order * (a.seq - b.seq));
    }
  }
  yield inTable;
}

async function refuseLostCopy(context: Context, copy: JournalCopy): Promise<never> {
  const store = await context.store();
  // The wrong store lacks every copy, and that is no damage.
  await requireOwnMarker(context, store, await readMarker(store));
  throw new DamagedError(
    `Journal entries ${copy.first} to ${copy.last} cannot be read: ${journalCopyKey(copy)} in ${store.url} is gone or damaged`,
    {
      hint: "Put back an intact copy, from a backup of the store. If there is none, `coldthread rebuild` records the loss.",
    },
  );
}

function matcherOf({
  digests,
  actor,
  actions,
  case: caseName,
  since,
  until,
}: EntryFilter): (entry: SealedEntry) => boolean {
  const starts = new Set(digests);
  const lengths = [...new Set(digests?.map(({ length }) => length))];
  return ({ thread, ...entry }) =>
    (!digests || (thread !== null && lengths.some((length) => starts.has(thread.slice(0, length))))) &&
    (actor === undefined || entry.actor === actor) &&
    (!actions || actions.includes(entry.action)) &&
    (caseName === undefined || entry.case === caseName) &&
    (!since || Date.parse(entry.at) >= +since) &&
    (!until || Date.parse(entry.at) < +until);
}
