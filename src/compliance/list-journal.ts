import { includesSorted } from "../base/collections.js";
import { toProblem, UsageError } from "../base/errors.js";
import { catalogNames, erasedEntries, savedNames, type ThreadName } from "../catalog/journal.js";
import {
  countUnsealed,
  type EntryFilter,
  JOURNAL_PAGE,
  type SealedEntry,
  WHOLE_CHAIN,
} from "../catalog/journal-chain.js";
import { findLayout } from "../checkpoints/layout.js";
import { scanThreadIds, threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import type { ArchiveRules } from "../core/decide-threads.js";
import { resolveSchemas } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import { sealJournal } from "../core/journal.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { pagesOf, readJournal } from "../core/read-journal.js";
import { resolveThreads } from "../core/select.js";
import type { PolicyOverrides } from "../policy/decide.js";
import { requireFewIds } from "../settings/id-limits.js";
import { THREAD_STATES } from "../settings/settings.js";
import { formatDuration } from "../settings/units.js";
import { threadDigest } from "../store/layout.js";

export interface JournalFilter extends EntryFilter {
  /** In the context's schema. An erased thread's entries are found too. */
  threadIds?: string[] | undefined;
  /** The threads, live or archived, that have these labels. */
  where?: Record<string, string> | undefined;
}

export interface Paging {
  /** The `seq` of the last entry of the page before. */
  after?: number | undefined;
  limit: number;
  newestFirst?: boolean | undefined;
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

/** How far to look among the live threads' ids for a name. One may serve many pages of entries. */
export interface IdScan {
  maxPages: number;
  /** How the digests began in a scan that reached the end, so that threads which are gone cause no further scan. */
  seen?: Float64Array;
}

/** How many pages of 1,000 live ids may be scanned to name one page of entries. */
const MAX_ID_PAGES_SCANNED = 5;
export const MAX_DETAIL_LENGTH = 40;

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
  const selected = await digestsOfSelectedThreads(context, filter);
  const digests = selected ? [...selected.keys(), ...(filter.digests ?? [])] : filter.digests;
  const range = {
    ...WHOLE_CHAIN,
    ...(after !== undefined && (newestFirst ? { last: after - 1 } : { first: after + 1 })),
  };
  const pageSize = Math.min(limit, JOURNAL_PAGE);
  const entries = readJournal(context, { ...filter, digests }, { range, newestFirst, pageSize });
  for await (const page of pagesOf(entries, pageSize, limit)) {
    const names = await nameEntries(
      context,
      page.filter(({ thread }) => !selected?.has(thread ?? "")),
      { maxPages: MAX_ID_PAGES_SCANNED },
    );
    for (const entry of page) {
      const name = selected?.get(entry.thread ?? "") ?? names.get(entry.seq);
      yield { ...entry, schema: name?.schema ?? null, threadId: name?.threadId ?? null };
    }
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

/**
 * Seals the newest entries, so that they are listed. An auditor's role may only read, and is warned that some are
 * missing.
 */
export async function sealForListing(context: Context): Promise<void> {
  if ((await countUnsealed(context.db)) === 0) return;
  await sealJournal(context).catch((error: unknown) => {
    context.log.warn({ error: toProblem(error).message }, "The newest entries are left out: they could not be sealed");
  });
}

async function digestsOfSelectedThreads(
  context: Context,
  { threadIds, where }: JournalFilter,
): Promise<Map<string, ThreadName> | undefined> {
  if (!threadIds && !where) return undefined;
  // Entries are listed in the journal's order, so the query for each page carries every thread.
  requireFewIds(threadIds?.length, { what: "A listing of the journal", limit: 10_000 });
  const { threads, unknown } = await resolveThreads(context, { threadIds, where }, { everywhere: true });
  const { salt } = await requireStoreIdentity(context);
  return new Map(
    [...threads, ...unknown].map(({ schema, threadId }) => [
      threadDigest(salt, schema, threadId),
      { schema, threadId },
    ]),
  );
}

/** The thread of each entry, by `seq`, where it still exists. */
export async function nameEntries(
  context: Context,
  entries: SealedEntry[],
  scan: IdScan,
): Promise<Map<number, ThreadName>> {
  const { db } = context;
  const onThreads = entries.flatMap(({ seq, at, action, thread }) => (thread ? { seq, at, action, thread } : []));
  const erased = await erasedEntries(db, onThreads);
  const wanted = onThreads.filter(({ seq }) => !erased.has(seq));
  const digests = [...new Set(wanted.map(({ thread }) => thread))];
  const known = await catalogNames(db, digests);
  const others = digests.filter((digest) => !known.has(digest));
  const live = await nameLiveThreads(context, others, scan);
  return new Map(
    wanted.flatMap(({ seq, thread }) => {
      const name = known.get(thread) ?? live.get(thread);
      return name ? [[seq, name]] : [];
    }),
  );
}

/**
 * Names the digests' threads that are live. An entry from an earlier release or from a rebuild has no saved name,
 * and is looked for by hashing live ids.
 */
async function nameLiveThreads(context: Context, digests: string[], scan: IdScan): Promise<Map<string, ThreadName>> {
  if (digests.length === 0) return new Map();
  const names = await savedNames(context.db, digests);
  const unsaved = new Set(digests.filter((digest) => !names.has(digest)));
  for (const schema of new Set([...names.values()].map((name) => name.schema))) {
    await dropNamesOfDeletedThreads(context, schema, names).catch(ignoreUnreadableTables);
  }
  if (unsaved.size > 0) await findNamesByHashing(context, unsaved, names, scan).catch(ignoreUnreadableTables);
  return names;
}

/** The journal must be listed even for a role that may not see LangGraph's tables. */
function ignoreUnreadableTables(error: unknown): void {
  if (!(error instanceof UsageError)) throw error;
}

async function dropNamesOfDeletedThreads(
  { db }: Context,
  schema: string,
  names: Map<string, ThreadName>,
): Promise<void> {
  const inSchema = [...names].filter(([, name]) => name.schema === schema);
  const ids = inSchema.map(([, { threadId }]) => threadId);
  const layout = await findLayout(db, schema);
  const live = layout && (await db.transaction((tx) => threadsWithRows(tx, layout, ids), { snapshot: true }));
  for (const [digest, { threadId }] of inSchema) if (!live?.has(threadId)) names.delete(digest);
}

async function findNamesByHashing(
  context: Context,
  wanted: Set<string>,
  names: Map<string, ThreadName>,
  scan: IdScan,
): Promise<void> {
  const { db } = context;
  const { salt } = await requireStoreIdentity(context);
  for (const digest of wanted) if (scan.seen && !includesSorted(scan.seen, startOf(digest))) wanted.delete(digest);
  if (wanted.size === 0) return;
  const seen: number[] = [];
  let pages = 0;
  for (const schema of await resolveSchemas(context)) {
    const layout = await findLayout(db, schema);
    for await (const ids of layout ? scanThreadIds(db, layout) : []) {
      for (const threadId of ids) {
        const digest = threadDigest(salt, schema, threadId);
        if (wanted.delete(digest)) names.set(digest, { schema, threadId });
        seen.push(startOf(digest));
      }
      if (wanted.size === 0 || ++pages >= scan.maxPages) return;
    }
  }
  scan.seen = Float64Array.from(seen).sort();
}

/** As many of its first bits as a number holds. */
function startOf(digest: string): number {
  return Number.parseInt(digest.slice(0, 13), 16);
}

/** An entry's note and its short details, as one line for people. Keys, hashes and tables are left to the JSON. */
export function describeDetails({ action, details, note, noteHash }: Omit<SealedEntry, "prev" | "hash">): string {
  // The table and the store each keep an entry's details in an order of their own.
  const sorted = Object.entries(details).sort(([a], [b]) => a.length - b.length || (a < b ? -1 : 1));
  const shortDetails = (action === "policy" ? Object.entries(policyDetails(details)) : sorted).flatMap(
    ([name, value]) => {
      if (value === true) return [name];
      const plain = Array.isArray(value) && value.every((item) => typeof item !== "object") ? value.join("+") : value;
      const shown =
        (typeof plain === "string" && plain !== "" && plain.length <= MAX_DETAIL_LENGTH) || typeof plain === "number";
      return shown ? [`${name} ${plain}`] : [];
    },
  );
  const noteText = note !== null ? [JSON.stringify(note)] : noteHash ? ["(note removed)"] : [];
  return [...noteText, ...shortDetails].join(", ");
}

export function policyDetails({
  policy,
  retention,
  olderThan,
  include,
}: Partial<ArchiveRules> & PolicyOverrides): object {
  const age = (value: unknown): unknown => (typeof value === "number" ? formatDuration(value) : value);
  return {
    ...Object.fromEntries(THREAD_STATES.map((state) => [state, age(policy?.[state])])),
    rules: policy?.rules?.length || undefined,
    keep: age(retention?.keep),
    thenDelete: retention?.thenDelete,
    olderThan: age(olderThan),
    include,
  };
}
