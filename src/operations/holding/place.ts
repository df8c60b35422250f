import { type FilterHold, type Grounds, type Hold, insertThreadHolds, readThreadHolds } from "../../catalog/holds.js";
import { appendJournal, type JournalEntry } from "../../catalog/journal.js";
import { lockRemains, lockThreads } from "../../catalog/locks.js";
import { openLabelLists } from "../../checkpoints/listed-labels.js";
import { chunksOf } from "../../chunks.js";
import type { Transaction } from "../../db/transaction.js";
import { hasLabels } from "../../policy/labels.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { openSource } from "../reading/source.js";
import type { LabelCoverage } from "../selection/select.js";
import { selectedPages } from "../selection/select.js";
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

/**
 * Gives each thread of the schema that one of the filters now matches a hold of its own, which outlasts its labels'
 * sources. One pass serves them all. Only for a single filter are the threads counted that it cannot judge.
 */
export async function holdMatches(
  context: Context,
  filters: FilterHold[],
  schema: string,
): Promise<LabelCoverage & { threadIds: string[] }> {
  const source = await openSource(context, schema);
  const lists = [await openLabelLists(context.db, context.settings.labels, source)];
  const conditions = filters.length === 1 ? { where: filters[0]?.filter } : { held: true };
  const archives = { ...conditions, schemas: [schema], lists, heldBy: filters.map(({ filter }) => filter) };
  const coverage = { unlabelled: 0 };
  const threadIds: string[] = [];
  // The selection is not checked: a hold that is in force must work whatever has become of its key.
  for await (const page of selectedPages(context, [{ source, conditions, archives }], coverage)) {
    const own = await readThreadHolds(
      context.db,
      schema,
      page.map(({ threadId }) => threadId),
    );
    for (const hold of filters) {
      const ids = page.filter(({ labels }) => hasLabels(labels, hold.filter)).map(({ threadId }) => threadId);
      const covered = new Set(own.filter(({ filterId }) => filterId === hold.id).map(({ threadId }) => threadId));
      const fresh = ids.filter((id) => !covered.has(id));
      if (fresh.length > 0) await holdThreads(context, { ...hold, schema, filterId: hold.id }, fresh);
      threadIds.push(...ids);
    }
  }
  return { threadIds, ...coverage };
}

/** A filter's values may name a person, so only its keys go into the chain. */
export function holdEntry(
  action: "hold" | "release",
  hold: Hold,
  reason: string | undefined,
  sameFilter = false,
): JournalEntry {
  const { id, schema, threadId, filter, filterId } = hold;
  const details = {
    hold: id,
    ...(filter && { filterKeys: Object.keys(filter) }),
    ...(filterId && { filterHold: filterId }),
    // The same request, in a further schema.
    ...(sameFilter && { sameFilter }),
  };
  return { action, thread: threadId === null ? undefined : { schema, threadId }, details, note: reason };
}
