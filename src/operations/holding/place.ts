import { type FilterHold, type Grounds, type Hold, insertThreadHolds, readThreadHolds } from "../../catalog/holds.js";
import { appendJournal, type JournalEntry } from "../../catalog/journal.js";
import { lockRemains, lockThreads } from "../../catalog/locks.js";
import { chunksOf } from "../../chunks.js";
import type { Transaction } from "../../db/transaction.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { selectedThreads } from "../reading/selected-threads.js";
import { openSource } from "../reading/source.js";
import { storeIdentity } from "../storage/ownership.js";

/** Each takes two places in Postgres's shared lock table. */
const THREADS_AT_ONCE = 100;

/**
 * Holds threads, and returns how many of the holds are new. It waits for whatever is being done to each thread, and
 * `choose` then says, under the locks, which of them are still there to hold.
 */
export async function holdThreads(
  context: Context,
  grounds: Grounds,
  threadIds: string[],
  choose: (tx: Transaction, threadIds: string[]) => Promise<string[]> = async (_tx, ids) => ids,
): Promise<number> {
  const { db, author, settings } = context;
  const { salt } = await storeIdentity(context);
  let placed = 0;
  for (const page of chunksOf(threadIds, THREADS_AT_ONCE)) {
    placed += await db.transaction(
      async (tx) => {
        await lockThreads(tx, grounds.schema, page);
        await lockRemains(
          tx,
          page.map((id) => threadDigest(salt, grounds.schema, id)),
        );
        const holds = await insertThreadHolds(tx, grounds, await choose(tx, page));
        const entries = holds.map((hold) => holdEntry("hold", hold, hold.filterId ? undefined : hold.reason));
        await appendJournal(tx, { ...author, case: grounds.case }, entries);
        return holds.length;
      },
      { lockTimeout: settings.limits.statementTimeout },
    );
  }
  return placed;
}

/** Gives each thread that a filter now matches a hold of its own, which outlasts a change to its metadata. */
export async function holdMatches(
  context: Context,
  hold: FilterHold,
): Promise<{ placed: number; threadIds: string[] }> {
  const { schema } = hold;
  const source = await openSource(context, schema);
  const threadIds: string[] = [];
  let placed = 0;
  for await (const page of selectedThreads(context.db, source, { where: hold.filter })) {
    const own = (await readThreadHolds(context.db, schema, page)).filter(({ filterId }) => filterId === hold.id);
    const covered = new Set(own.map(({ threadId }) => threadId));
    placed += await holdThreads(
      context,
      { ...hold, filterId: hold.id },
      page.filter((id) => !covered.has(id)),
    );
    threadIds.push(...page);
  }
  return { placed, threadIds };
}

/** A filter's values may name a person, so only its keys go into the chain. */
export function holdEntry(action: "hold" | "release", hold: Hold, reason: string | undefined): JournalEntry {
  const { id, schema, threadId, filter, filterId } = hold;
  const details = {
    hold: id,
    ...(filter && { filterKeys: Object.keys(filter) }),
    ...(filterId && { filterHold: filterId }),
  };
  return { action, thread: threadId === null ? undefined : { schema, threadId }, details, note: reason };
}
