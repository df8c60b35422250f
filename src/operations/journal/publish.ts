import pLimit from "p-limit";
import { JOURNAL_PAGE, readHead, readRange, sealPage } from "../../catalog/journal-chain.js";
import {
  hasNote,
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
import { requireCatalog } from "../init.js";
import { requireOwnership, requireOwnMarker } from "../storage/ownership.js";
import { noteKey } from "./names.js";
import { writeCopy, writeNote } from "./objects.js";
import { requireJournalKey, withCopyLock } from "./protection.js";

const NOTES_AT_ONCE = 8;

/** Chains every entry that has been committed. It needs no store. Sealers queue behind one another, a page at a time. */
export async function sealJournal({ db }: Context, lockTimeout = 0): Promise<void> {
  while ((await db.transaction(sealPage, { lockTimeout })) === JOURNAL_PAGE);
}

/**
 * Seals the journal and copies what is new to the store. Any number of processes may do so at once, and none holds
 * a lock while it waits for the store. Call it outside any transaction.
 */
export async function publishJournal(context: Context, lockTimeout = 0): Promise<void> {
  const store = await context.store();
  await requireOwnMarker(context, store, await readMarker(store));
  await requireCatalog(context);
  await requireOwnership(context, store);
  await copyJournal(context, lockTimeout);
}

/** For a caller that knows the store to be this catalog's. */
export async function copyJournal(context: Context, lockTimeout = 0): Promise<void> {
  const { db } = context;
  await sealJournal(context, lockTimeout);
  const head = await readHead(db);
  let checked: Promise<void> | undefined;
  const requireKey = (): Promise<void> => (checked ??= requireJournalKey(context));
  // Notes go first, so that a copy never speaks of a note that is still on its way.
  await settleNotes(context, requireKey);
  for (;;) {
    const copy = await db.transaction(nextCopy, { lockTimeout });
    if (!copy) return;
    await requireKey();
    const links = await readRange(db, copy);
    await withCopyLock(context, (lock) => writeCopy(context, copy, links, lock));
    await recordStoredCopy(db, copy);
    if (copy.last >= head.seq) return;
  }
}

async function settleNotes(context: Context, requireKey: () => Promise<void>): Promise<void> {
  for (let after: string | undefined = "0"; after; ) {
    const notes = await unsettledNotes(context.db, after);
    if (notes.some(({ note }) => note !== null)) await requireKey();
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
