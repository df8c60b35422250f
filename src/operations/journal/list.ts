import { countUnsealed, JOURNAL_PAGE, type SealedEntry } from "../../catalog/journal-chain.js";
import { completeDigests, type EntryFilter, findEntries, type Paging } from "../../catalog/journal-listing.js";
import type { ThreadName } from "../../catalog/journal-names.js";
import { toProblem, UsageError } from "../../errors.js";
import { threadDigest } from "../../store/object-names.js";
import type { Context } from "../context.js";
import { requireCatalog } from "../init.js";
import { chooseThreads } from "../selection/choose.js";
import { storeIdentity } from "../storage/ownership.js";
import { sealJournal } from "./publish.js";
import { nameEntries } from "./thread-names.js";

export interface JournalFilter extends EntryFilter {
  /** Whole, or their beginnings. */
  digests?: string[] | undefined;
  /** In the context's schema. An erased thread's entries are found too. */
  threadIds?: string[] | undefined;
  /** The threads, live or archived, that have this metadata. */
  where?: Record<string, string> | undefined;
}

export interface ListedEntry extends SealedEntry {
  /** Both are null for an entry on no thread, and for a thread that no longer exists, unless the filter named it. */
  schema: string | null;
  threadId: string | null;
}

export interface JournalPage {
  entries: ListedEntry[];
  /** `after` for the next page; null at the end. */
  next: number | null;
}

/** Every matching entry. No transaction spans the pages. */
export async function* listJournal(
  context: Context,
  filter: JournalFilter = {},
  { after, limit = Infinity, newestFirst }: Partial<Paging> = {},
): AsyncGenerator<ListedEntry> {
  if (`${filter.actor}${filter.case}${filter.actions}${filter.digests}`.includes("\0")) {
    throw new UsageError("A journal filter holds a NUL character", { hint: "Remove it." });
  }
  await requireCatalog(context);
  await sealForListing(context);
  const ids = await namedDigests(context, filter);
  const given = filter.digests && (await completeDigests(context.db, filter.digests));
  const digests = ids ? [...ids.keys(), ...(given ?? [])] : given;
  for (let left = limit, from = after; left > 0; ) {
    const paging = { after: from, limit: Math.min(left, JOURNAL_PAGE), newestFirst };
    const page = await findEntries(context.db, { ...filter, digests }, paging);
    const names = await nameEntries(
      context,
      page.filter(({ thread }) => !ids?.has(thread ?? "")),
    );
    for (const entry of page) {
      const name = ids?.get(entry.thread ?? "") ?? names.get(entry.seq);
      yield { ...entry, schema: name?.schema ?? null, threadId: name?.threadId ?? null };
    }
    left = page.length < paging.limit ? 0 : left - page.length;
    from = page.at(-1)?.seq;
  }
}

/** One page, of 100 entries unless told otherwise and of 1,000 at most. */
export async function journalPage(
  context: Context,
  filter: JournalFilter = {},
  paging: Partial<Paging> = {},
): Promise<JournalPage> {
  const limit = Math.max(1, Math.min(paging.limit ?? 100, 1000));
  const found: ListedEntry[] = [];
  for await (const entry of listJournal(context, filter, { ...paging, limit: limit + 1 })) found.push(entry);
  const entries = found.slice(0, limit);
  return { entries, next: found.length > limit ? (entries.at(-1)?.seq ?? null) : null };
}

/** An auditor's role may only read, and is then told what it does not see. */
export async function sealForListing(context: Context): Promise<void> {
  if ((await countUnsealed(context.db)) === 0) return;
  await sealJournal(context).catch((error: unknown) => {
    context.log.warn({ error: toProblem(error).message }, "The newest entries are left out: they could not be sealed");
  });
}

async function namedDigests(
  context: Context,
  { threadIds, where }: JournalFilter,
): Promise<Map<string, ThreadName> | undefined> {
  if (!threadIds && !where) return undefined;
  const { threads, unknown } = await chooseThreads(context, { threadIds, where }, { everywhere: true });
  const { salt } = await storeIdentity(context);
  return new Map(
    [...threads, ...unknown].map(({ schema, threadId }) => [
      threadDigest(salt, schema, threadId),
      { schema, threadId },
    ]),
  );
}
