import pLimit from "p-limit";
import { JOURNAL_PAGE, readHead, readRange, sealPage } from "../../catalog/journal-chain.js";
import {
  hasNote,
  type JournalCopy,
  nextCopy,
  recordRemovedNote,
  recordStoredCopy,
  recordStoredNote,
  type UnsettledNote,
  unsettledNotes,
} from "../../catalog/journal-copies.js";
import { toProblem } from "../../errors.js";
import { readMarker } from "../../store/marker.js";
import type { Context } from "../context.js";
import { requireOwnership, requireOwnMarker } from "../storage/ownership.js";
import { noteKey } from "./names.js";
import { writeCopy, writeNote } from "./objects.js";

/** Sealers queue behind one another, a page at a time. */
const PATIENTLY = { lockTimeout: 0 };
const NOTES_AT_ONCE = 8;

/** Chains every entry that has been committed. It needs no store. */
export async function sealJournal({ db }: Context): Promise<void> {
  while ((await db.transaction(sealPage, PATIENTLY)) === JOURNAL_PAGE);
}

/** For after a reading. A role that may not seal, or a failure, leaves the entries to the next sweep. */
export async function sealIfAble(context: Context): Promise<void> {
  await sealJournal(context).catch(() => {});
}

/**
 * Seals the journal and copies what is new to the store. Any number of processes may do so at once, and none holds
 * a lock while it waits for the store. Call it outside any transaction.
 */
export async function publishJournal(context: Context): Promise<void> {
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  await requireOwnership(context, store);
  await copyJournal(context);
}

/** For a caller that knows the store to be this catalog's. */
export async function copyJournal(context: Context): Promise<void> {
  const { db } = context;
  await sealJournal(context);
  const head = await readHead(db);
  // Notes go first, so that a copy never speaks of a note that is still on its way.
  await settleNotes(context);
  for (;;) {
    const copy = await db.transaction(nextCopy, PATIENTLY);
    if (copy) await storeCopy(context, copy);
    if (!copy || copy.last >= head.seq) return;
  }
}

async function storeCopy(context: Context, copy: JournalCopy): Promise<void> {
  await writeCopy(context, copy, await readRange(context.db, copy));
  await recordStoredCopy(context.db, copy);
}

async function settleNotes(context: Context): Promise<void> {
  for (let after: string | undefined = "0"; after; ) {
    const notes = await unsettledNotes(context.db, after);
    await pLimit(NOTES_AT_ONCE).map(notes, (note) => settleNote(context, note));
    after = notes.at(-1)?.id;
  }
}

async function settleNote(context: Context, entry: UnsettledNote): Promise<void> {
  const { db, log } = context;
  const key = noteKey(entry);
  if (entry.note !== null) {
    // An erasure may take the object away before it is read back.
    const failure = await writeNote(context, entry).then(
      () => null,
      (error: unknown) => ({ error }),
    );
    if (failure && (await hasNote(db, entry.id))) throw failure.error;
    if (!failure && (await recordStoredNote(db, entry.id))) return;
  }
  try {
    await (await context.store()).remove(key);
    await recordRemovedNote(db, entry.id);
  } catch (error) {
    // A locked bucket refuses, and that must not keep the chain from being copied.
    log.warn({ key, error: toProblem(error).message }, "An erased note is still in the store");
  }
}
