import { readErasureRequests } from "../catalog/erasures.js";
import { type Hold, heldThreadIds, readThreadHolds } from "../catalog/holds.js";
import { type ArchiveFilter, archivedThreadIds, archivePages, type ListedArchive } from "../catalog/listing.js";
import { readThread } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadIdsWithPrefix } from "../checkpoints/prefix.js";
import { scanThreadIds } from "../checkpoints/scan.js";
import { summarize, type ThreadSummary } from "./browsing/summaries.js";
import type { Context } from "./context.js";
import { noSuchThread } from "./reading/chain.js";
import type { Source } from "./reading/gather-rows.js";
import { matchesFilter, requireIndexed } from "./reading/selected-threads.js";

export type ThreadFilter = Pick<
  ArchiveFilter,
  "prefix" | "statuses" | "states" | "where" | "since" | "until" | "held" | "damaged"
>;

/** Threads that have an archive come first, then the rest: the two are in different orders. */
export interface Bookmark {
  among: "archived" | "live";
  after?: string | undefined;
}

export interface ThreadPage {
  threads: ThreadSummary[];
  /** Null at the end. A page may be short before that. */
  next: Bookmark | null;
}

export interface ThreadDossier extends ThreadSummary {
  restoredAt: Date | null;
  generations: ListedArchive[];
  holds: Hold[];
  erasureWaiting: boolean;
}

/** No index knows a live thread's state or metadata, so one page looks at only so many. */
const LIVE_STRETCH = 100;

/** One page of the live and archived threads of the context's schema. Needs a catalog. */
export async function browse(
  context: Context,
  filter: ThreadFilter,
  limit: number,
  from: Bookmark = { among: "archived" },
): Promise<ThreadPage> {
  const source = await sourceOf(context);
  if (from.among === "live") return livePage(context, source, filter, limit, from.after);
  await requireIndexed(context, { ...filter, schemas: [source.schema] }, Object.keys(filter.where ?? {}));
  const ids = await archivedThreadIds(context.db, source.schema, filter, { after: from.after, limit: limit + 1 });
  const threads = await summarize(context, source, ids.slice(0, limit));
  if (ids.length > limit) return { threads, next: { among: "archived", after: ids[limit - 1] } };
  const live = await livePage(context, source, filter, limit - ids.length, undefined);
  return { threads: [...threads, ...live.threads], next: live.next };
}

/** Throws for a thread that has neither rows nor an archive. */
async function threadSummary(context: Context, threadId: string): Promise<ThreadSummary> {
  const [summary] = await summarize(context, await sourceOf(context), [threadId]);
  if (!summary) throw noSuchThread(context.settings.schema, threadId);
  return summary;
}

export async function threadDossier(context: Context, threadId: string): Promise<ThreadDossier> {
  const { db } = context;
  const summary = await threadSummary(context, threadId);
  const { schema } = summary;
  const generations: ListedArchive[] = [];
  for await (const page of archivePages(db, { schemas: [schema], threadIds: [threadId] })) generations.push(...page);
  return {
    ...summary,
    restoredAt: (await readThread(db, schema, threadId)).restoredAt,
    generations,
    holds: await readThreadHolds(db, schema, [threadId]),
    erasureWaiting: (await readErasureRequests(db)).some((it) => it.schema === schema && it.threadId === threadId),
  };
}

async function sourceOf({ db, settings: { schema } }: Context): Promise<Source> {
  return { schema, hasCatalog: true, layout: await findLayout(db, schema) };
}

async function livePage(
  context: Context,
  source: Source,
  filter: ThreadFilter,
  room: number,
  after: string | undefined,
): Promise<ThreadPage> {
  if (filter.damaged || filter.statuses?.includes("live") === false) return { threads: [], next: null };
  const sifts = filter.states ?? filter.where ?? filter.since ?? filter.until;
  const limit = Math.max(room + 1, sifts ? LIVE_STRETCH : 0);
  const ids = await liveIds(context, source, filter, { after, limit });
  const found = (await summarize(context, source, ids, Object.keys(filter.where ?? {}))).filter(
    (thread) =>
      thread.generation === null && thread.threadId.startsWith(filter.prefix ?? "") && matchesFilter(thread, filter),
  );
  const threads = found.slice(0, room);
  if (found.length > room) return { threads, next: { among: "live", after: threads.at(-1)?.threadId ?? after } };
  return { threads, next: ids.length === limit ? { among: "live", after: ids.at(-1) } : null };
}

async function liveIds(
  { db }: Context,
  { schema, layout }: Source,
  { held, prefix }: ThreadFilter,
  paging: { after: string | undefined; limit: number },
): Promise<string[]> {
  if (!layout) return [];
  if (held) return heldThreadIds(db, schema, paging);
  if (prefix) return db.transaction((tx) => threadIdsWithPrefix(tx, layout, prefix, paging));
  for await (const ids of scanThreadIds(db, layout, { after: paging.after, pageSize: paging.limit })) return ids;
  return [];
}
