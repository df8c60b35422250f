// Lists and shows threads and archives.

import { readErasureRequests } from "../catalog/erasures.js";
import type { Hold } from "../catalog/holds.js";
import {
  type ArchiveFilter,
  archivedThreadIds,
  archivePages,
  countUnlabelled,
  type ListedArchive,
} from "../catalog/listing.js";
import { readThread, type ThreadStatus } from "../catalog/threads.js";
import { scanThreadIds, threadIdsWithPrefix } from "../checkpoints/scan.js";
import { withMaskedLabels } from "../encodings/credentials.js";
import type { Context } from "./context.js";
import { describeThreads, type ThreadSummary } from "./describe-threads.js";
import { openSource } from "./find-threads.js";
import { readHoldCoverage } from "./hold-coverage.js";
import { requireCatalog } from "./init.js";
import { noSuchArchive, noSuchThread } from "./read-archive.js";
import {
  archiveFilterOf,
  countUnlabelledThreads,
  isNarrowed,
  matchThreads,
  openSelection,
  resolveThread,
  type SchemaSelection,
  type Selection,
  selectedPages,
  type UnlabelledCount,
} from "./select.js";

/** No index knows a live thread's state or labels, so one page looks at only so many. */
const LIVE_IDS_PER_PAGE = 100;

/**
 * Where the next page starts. Schema by schema, the threads that the catalog can find come first, then the other live
 * ones. The two kinds are in different orders.
 */
interface PageCursor {
  schema?: string | undefined;
  among: "archived" | "live";
  after?: string | undefined;
}

export interface ThreadPage {
  threads: ThreadSummary[];
  /** Null at the end. A page may be short before that. */
  next: PageCursor | null;
  /** Of the whole selection, and given with its first page only. */
  unlabelled: number | null;
}

export interface ThreadDetails extends ThreadSummary {
  restoredAt: Date | null;
  generations: ListedArchive[];
  holds: Hold[];
  erasureWaiting: boolean;
}

interface ScanResult {
  found: ThreadSummary[];
  /** The last id that was looked at, unless there are no more. */
  last: string | undefined;
}

/** The archive that `restore` would bring back, with the thread's status and its other generations. */
export interface ArchiveDetails extends ListedArchive {
  status: ThreadStatus;
  held: boolean;
  restoredAt: Date | null;
  generations: ListedArchive[];
}

/** Every live and archived thread that is selected. Its result says how many lack a label that the selection names. */
export async function* threads(
  context: Context,
  selection: Selection = {},
): AsyncGenerator<ThreadSummary, UnlabelledCount> {
  const count = { unlabelled: 0 };
  for await (const page of selectedPages(context, await openSelection(context, selection), count)) yield* page;
  return count;
}

/** One page of `threads`, for the HTTP API. */
export async function readThreadPage(
  context: Context,
  selection: Selection,
  limit: number,
  from?: PageCursor,
): Promise<ThreadPage> {
  const parts = await openSelection(context, selection, { anyKey: from !== undefined });
  const page: ThreadPage = {
    threads: [],
    next: null,
    unlabelled: from ? null : (await countUnlabelledThreads(context, parts)).unlabelled,
  };
  const ranges = parts.flatMap((part) => (["archived", "live"] as const).map((among) => ({ part, among })));
  const first = ranges.findIndex(
    ({ part, among }) => among === from?.among && part.source.schema === (from.schema ?? part.source.schema),
  );
  for (const [at, { part, among }] of ranges.slice(Math.max(0, first)).entries()) {
    const room = limit - page.threads.length;
    const after = at === 0 ? from?.after : undefined;
    const { found, last } = await (among === "live" ? scanLive : scanArchived)(context, part, room + 1, after);
    page.threads.push(...found.slice(0, room));
    if (found.length <= room && last === undefined) continue;
    return {
      ...page,
      next: {
        schema: part.source.schema,
        among,
        after: found.length > room ? (found[room - 1]?.threadId ?? after) : last,
      },
    };
  }
  return page;
}

/** Throws for a thread that has neither rows nor an archive. */
export async function readThreadDetails(context: Context, threadId: string): Promise<ThreadDetails> {
  const { db, settings } = context;
  const source = await openSource(context, settings.schema);
  const { schema } = source;
  const [described] = await describeThreads(context, source, [threadId]);
  if (!described) throw noSuchThread(schema, threadId);
  const { summary } = described;
  const generations: ListedArchive[] = [];
  for await (const page of archivePages(db, { schemas: [schema], threadIds: [threadId] }))
    generations.push(...page.map(withMaskedLabels));
  return {
    ...summary,
    restoredAt: (await readThread(db, schema, threadId)).restoredAt,
    generations,
    holds: (await db.transaction((tx) => readHoldCoverage(tx, settings, source, [threadId]), { snapshot: true }))(
      threadId,
    ).holds,
    erasureWaiting: (await readErasureRequests(db)).some((it) => it.schema === schema && it.threadId === threadId),
  };
}

async function scanArchived(
  context: Context,
  part: SchemaSelection,
  limit: number,
  after?: string,
): Promise<ScanResult> {
  const ids = await archivedThreadIds(context.db, part.source.schema, part.archives, { after, limit });
  return { found: (await matchThreads(context, part, ids)).selected, last: ids[limit - 1] };
}

async function scanLive(context: Context, part: SchemaSelection, wanted: number, after?: string): Promise<ScanResult> {
  const { db } = context;
  const { schema, layout } = part.source;
  const { prefix, ...others } = part.conditions;
  if (!layout) return { found: [], last: undefined };
  const limit = Math.max(wanted, others.where || isNarrowed(others) ? LIVE_IDS_PER_PAGE : 0);
  const ids = prefix
    ? await db.transaction((tx) => threadIdsWithPrefix(tx, layout, prefix, { after, limit }))
    : ((await scanThreadIds(db, layout, { after, pageSize: limit }).next()).value ?? []);
  const shown = new Set(await archivedThreadIds(db, schema, { ...part.archives, threadIds: ids }, { limit }));
  const { selected } = await matchThreads(
    context,
    part,
    ids.filter((id: string) => !shown.has(id)),
  );
  return { found: selected, last: ids[limit - 1] };
}

/** The catalog's archives, in order of schema, thread and generation. */
export async function* list(
  context: Context,
  filter: ArchiveFilter = {},
): AsyncGenerator<ListedArchive, UnlabelledCount> {
  const scoped = await archiveFilterOf(context, filter);
  for await (const page of archivePages(context.db, scoped)) yield* page.map(withMaskedLabels);
  return { unlabelled: await countUnlabelled(context.db, scoped) };
}

export async function show(context: Context, id: string): Promise<ArchiveDetails> {
  await requireCatalog(context);
  const { schema, threadId } = await resolveThread(context, id);
  const generations: ListedArchive[] = [];
  for await (const archive of list(context, { schemas: [schema], threadIds: [threadId] })) generations.push(archive);
  const { generation, restoredAt } = await readThread(context.db, schema, threadId);
  const current = generations.find((archive) => archive.generation === generation);
  if (!current) throw noSuchArchive({ schema, threadId });
  const [described] = await describeThreads(context, await openSource(context, schema), [threadId]);
  const { held = false, status = current.status, labels = current.labels } = described?.summary ?? {};
  return { ...current, status, held, labels, restoredAt, generations };
}
