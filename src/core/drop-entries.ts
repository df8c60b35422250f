// Leaves old journal entries to the store alone, once their copy has been read back and checked.

import { KeyError, toProblem } from "../base/errors.js";
import { isRebuilding, readPause } from "../catalog/control.js";
import { dropRoutineEntries, readCopyIndex, undroppedCopies } from "../catalog/dropped-entries.js";
import { entryHashOf, readChainHead, readEntryRange } from "../catalog/journal-chain.js";
import type { JournalCopy } from "../catalog/journal-copies.js";
import { takeJournalLock } from "../catalog/locks.js";
import type { Context } from "./context.js";
import { journalCopyKey, readJournalCopy } from "./journal-objects.js";
import { requireOwnStore } from "./ownership.js";

/** The newest entries stay in Postgres, where they are listed without the store and can mend it. */
export const ENTRIES_KEPT = 1000;

export interface DropOptions {
  signal?: AbortSignal | undefined;
  /** What an earlier call returned, to carry on from there. */
  after?: number;
  /** At least 1, since the table's last row is the chain's head. */
  keep?: number;
}

/**
 * Drops the routine entries of each old copy, in one transaction for each. Returns the last entry that it got to. It
 * never throws: entries that stay cost only room.
 */
export async function dropOldEntries(
  context: Context,
  { signal, after = 0, keep = ENTRIES_KEPT }: DropOptions = {},
): Promise<number> {
  const { db, log } = context;
  let reached = after;
  try {
    const through = (await readChainHead(db)).seq - keep;
    while (reached < through && !signal?.aborted) {
      const copies = await undroppedCopies(db, reached, through);
      if (copies.length === 0 || (await readPause(db))) break;
      await requireOwnStore(context);
      for (const copy of copies) {
        if (signal?.aborted) break;
        const problem = await checkAndDrop(context, copy).catch((error: unknown) => {
          // A copy under a key that this process lacks must not hold up the later ones.
          if (error instanceof KeyError) return error.message;
          throw error;
        });
        if (problem) log.warn({ key: journalCopyKey(copy), problem }, "A copy's journal entries stay in Postgres");
        reached = copy.last;
      }
    }
  } catch (error) {
    if (!signal?.aborted) log.warn({ error: toProblem(error).message }, "Old journal entries stay in Postgres for now");
  }
  return reached;
}

/** Returns why the entries stay, if they do. Where the two sides differ, both are evidence. */
async function checkAndDrop(context: Context, copy: JournalCopy): Promise<string | undefined> {
  const { db } = context;
  const { entries: stored, intact } = await readJournalCopy(context, copy);
  const own = await readEntryRange(db, copy);
  const agree =
    own.length === stored.size &&
    own.every((entry) => entry.hash === stored.get(entry.seq)?.hash && entryHashOf(entry) === entry.hash);
  if (!intact || !agree) {
    const droppedMeanwhile = await readCopyIndex(db, copy);
    return droppedMeanwhile ? undefined : "The copy and the table differ. Run `coldthread journal verify`.";
  }
  await db.transaction(async (tx) => {
    await takeJournalLock(tx);
    if (!(await isRebuilding(tx))) await dropRoutineEntries(tx, copy, own);
  });
  return undefined;
}
