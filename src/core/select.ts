// Turns a selection (ids, labels, period, states, schemas) into threads, live and archived.

import { UsageError } from "../base/errors.js";
import { counted, quoted } from "../base/text.js";
import { readFilterHolds } from "../catalog/holds.js";
import type { ThreadName } from "../catalog/journal.js";
import {
  type ArchiveFilter,
  archivedThreadIds,
  archivePages,
  countArchives,
  countUnlabelled,
  splitByIds,
  unreadLabelKeys,
} from "../catalog/listing.js";
import type { ThreadStatus } from "../catalog/threads.js";
import { checkExternalLabelSources } from "../checkpoints/labels.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { labelKeys, matchLabels } from "../policy/labels.js";
import { requireFewIds } from "../settings/id-limits.js";
import { matchesPattern } from "../settings/patterns.js";
import type { ThreadState } from "../settings/settings.js";
import { requirePeriod } from "../settings/units.js";
import { cleanWhere, describeWhere, type Where } from "../settings/where.js";
import type { Context } from "./context.js";
import { describeThreads, type ThreadSummary } from "./describe-threads.js";
import {
  canonicalId,
  locateIds,
  openSource,
  resolveSchemas,
  type ThreadSource,
  threadIdPages,
  threadNameKey,
} from "./find-threads.js";
import { requireCatalog } from "./init.js";
import { keysOfFilters, requireKnownKeys } from "./labels.js";
import { noSuchArchive } from "./read-archive.js";
import { labelArchives } from "./reindex.js";

const IDS_PER_PAGE = 500;
/** So many archives are read for a new key without being asked. More are left to `reindex`. */
const MAX_ARCHIVES_TO_INDEX = 1000;

/** How every command, route and page names threads. Each condition that is given must hold. */
export interface Selection {
  /** One schema, or several. By default, every schema of the settings. */
  schema?: string | undefined;
  schemas?: string[] | undefined;
  threadIds?: string[] | undefined;
  /** Labels that the thread has had, as its owner or as a participant. */
  where?: Where | undefined;
  /** Threads whose activity reaches into this period. */
  since?: Date | undefined;
  until?: Date | undefined;
  prefix?: string | undefined;
  states?: ThreadState[] | undefined;
  statuses?: ThreadStatus[] | undefined;
  /** Each narrows only when it is true. */
  held?: boolean | undefined;
  damaged?: boolean | undefined;
}

/** Comes with every result that was selected by `where`. */
export interface UnlabelledCount {
  /** Threads that meet the other conditions, and have no value for one of the keys. They may be the person's. */
  unlabelled: number;
}

/** A selection that has been checked, for one schema. */
export interface SchemaSelection {
  source: ThreadSource;
  conditions: Selection;
  /** Passes every archived thread that is selected, and perhaps others. */
  archives: ArchiveFilter;
}

export interface ResolvedThreads extends UnlabelledCount {
  threads: (ThreadName | ThreadSummary)[];
  /** Ids that name no thread, each in the schema where it would be. */
  unknown: ThreadName[];
}

export function requireSelection({ threadIds, where }: Selection): void {
  if (threadIds || Object.keys(where ?? {}).length > 0) return;
  throw new UsageError("No thread was named", {
    hint: "Give thread ids or labels.",
    cliHint: "Give thread ids, --threads-from or --where.",
  });
}

/** Whether anything but labels and schemas narrows it. */
export function isNarrowed({ threadIds, since, until, prefix, states, statuses, held, damaged }: Selection): boolean {
  return Boolean(threadIds || since || until || prefix || states || statuses || held || damaged);
}

/** The conditions alone, cleaned. A time may be text, as it is after a wait in a queue. */
export function checkSelection(selection: Selection): Selection {
  const { schema, schemas, threadIds, prefix, states, statuses, held, damaged } = selection;
  const [since, until] = [selection.since && new Date(selection.since), selection.until && new Date(selection.until)];
  requirePeriod({ since, until });
  requireFewIds(threadIds?.length);
  return {
    schema,
    schemas,
    threadIds: threadIds && [...new Set(threadIds)],
    where: cleanWhere(selection.where),
    since,
    until,
    prefix,
    states,
    statuses,
    held,
    damaged,
  };
}

/** The entries of `schemas` that a selection covers. */
export function schemaEntries({ settings }: Context, { schema, schemas }: Selection): string[] {
  if (schema !== undefined) return [schema];
  const own = settings.schemaIsNamed && !settings.schemas.some((entry) => matchesPattern(entry, settings.schema));
  return schemas ?? (own ? [settings.schema, ...settings.schemas] : settings.schemas);
}

export async function openSources(context: Context, selection: Selection): Promise<ThreadSource[]> {
  const sources: ThreadSource[] = [];
  for (const schema of await resolveSchemas(context, schemaEntries(context, selection)))
    sources.push(await openSource(context, schema));
  return sources;
}

/** Checks a selection, and makes sure that the archives are indexed by its labels. Throws for a key that no thread has. */
export async function openSelection(
  context: Context,
  selection: Selection,
  { anyKey = false } = {},
): Promise<SchemaSelection[]> {
  const { db, settings } = context;
  const conditions = checkSelection(selection);
  const sources = await openSources(context, conditions);
  const located =
    conditions.threadIds && [...(await locateIds(context, sources, conditions.threadIds)).values()].flat();
  const parts: SchemaSelection[] = [];
  for (const source of sources) {
    const { schema } = source;
    const threadIds = located && [
      ...new Set(located.filter((name) => name.schema === schema).map(({ threadId }) => threadId)),
    ];
    const heldBy =
      conditions.held && source.hasCatalog
        ? (await readFilterHolds(db, schema)).map(({ filter }) => filter)
        : undefined;
    const externalSources =
      conditions.where || heldBy ? [await checkExternalLabelSources(db, settings.labels, source)] : undefined;
    const own = { ...conditions, threadIds };
    // The catalog has yet to learn of a thread that the application deleted since the last sweep.
    const statuses = own.statuses?.flatMap((status): ThreadStatus[] =>
      status === "forgotten" ? [status, "live", "trimmed"] : [status],
    );
    parts.push({ source, conditions: own, archives: { ...own, schemas: [schema], externalSources, heldBy, statuses } });
  }
  const keys = Object.keys(conditions.where ?? {});
  if (keys.length > 0) {
    const allRead = await indexMissingKeys(context, parts, keys);
    // An archive that could not be read may have the key.
    if (!anyKey && allRead) await requireKnownKeys(context, sources, keys);
  }
  return parts;
}

/**
 * The selected threads, live and archived, a page at a time; `count` gains those that lack a label. The live ones come
 * first: a thread that a sweep takes meanwhile is then still found in the catalog.
 */
export async function* selectedPages(
  context: Context,
  parts: SchemaSelection[],
  count: UnlabelledCount = { unlabelled: 0 },
): AsyncGenerator<ThreadSummary[]> {
  for (const part of parts) {
    const yielded = new Set<string>();
    const fresh = (threads: ThreadSummary[]): ThreadSummary[] =>
      threads.filter(({ threadId }) => !yielded.has(threadId));
    for await (const threads of livePages(context, part, count)) {
      for (const { threadId } of threads) yielded.add(threadId);
      if (threads.length > 0) yield threads;
    }
    for (const filter of part.source.hasCatalog ? splitByIds(part.archives) : []) {
      for (let after: string | undefined, more = true; more; ) {
        const ids = await archivedThreadIds(context.db, part.source.schema, filter, { after, limit: IDS_PER_PAGE });
        const threads = fresh((await matchThreads(context, part, ids)).selected);
        if (threads.length > 0) yield threads;
        [after, more] = [ids.at(-1), ids.length === IDS_PER_PAGE];
      }
    }
  }
}

export async function selectThreads(
  context: Context,
  parts: SchemaSelection[],
): Promise<UnlabelledCount & { threads: ThreadSummary[] }> {
  const count = { unlabelled: 0 };
  const threads: ThreadSummary[] = [];
  for await (const page of selectedPages(context, parts, count)) threads.push(...page);
  return { threads, ...count };
}

/** For a caller that shows one page, and must still say how many threads of the whole selection lack a label. */
export async function countUnlabelledThreads(context: Context, parts: SchemaSelection[]): Promise<UnlabelledCount> {
  const count = { unlabelled: 0 };
  for (const part of parts) if (part.conditions.where) for await (const _ of livePages(context, part, count));
  return count;
}

/** The one place where it is decided whether a thread is selected. */
export async function matchThreads(
  context: Context,
  { source, conditions }: SchemaSelection,
  threadIds: string[],
): Promise<UnlabelledCount & { selected: ThreadSummary[] }> {
  const { where, since, until, prefix = "", states, statuses, held, damaged } = conditions;
  const wanted = threadIds.filter((id) => id.startsWith(prefix));
  const inScope = (await describeThreads(context, source, wanted, Object.keys(where ?? {})))
    .filter(
      ({ summary, parts }) =>
        (states?.includes(summary.state) ?? true) &&
        (statuses?.includes(summary.status) ?? true) &&
        (!held || summary.held) &&
        (!damaged || summary.damaged) &&
        parts.some(
          ({ firstActivity, lastActivity }) =>
            (!since || (lastActivity && lastActivity >= since)) && (!until || (firstActivity && firstActivity < until)),
        ),
    )
    .map(({ summary, labels }) => ({ summary, match: matchLabels(labels, where) }));
  return {
    selected: inScope.filter(({ match }) => match === "yes").map(({ summary }) => summary),
    unlabelled: inScope.filter(({ match }) => match === "unlabelled" || match === "unread").length,
  };
}

/** The selected threads that have rows. It also counts the unlabelled ones among all threads, archived ones too. */
export async function* livePages(
  context: Context,
  part: SchemaSelection,
  count: UnlabelledCount,
): AsyncGenerator<ThreadSummary[]> {
  const { db } = context;
  const { source, conditions, archives } = part;
  const counting = source.hasCatalog && conditions.where !== undefined;
  // The catalog knows only archives, so a thread that has rows is counted by its own labels instead.
  let archivedOnly = counting ? await countUnlabelled(db, archives) : 0;
  for await (const { layout, ids } of threadIdPages(db, {
    layouts: source.layout ? [source.layout] : [],
    threadIds: conditions.threadIds,
  })) {
    const threadIds = conditions.threadIds
      ? [...(await db.transaction((tx) => threadsWithRows(tx, layout, ids)))]
      : ids;
    const { selected, unlabelled } = await matchThreads(context, part, threadIds);
    if (archivedOnly > 0) archivedOnly -= await countUnlabelled(db, { ...archives, threadIds });
    count.unlabelled += unlabelled;
    yield selected;
  }
  count.unlabelled += Math.max(0, archivedOnly);
}

/**
 * Reads the archives that were never read for one of the keys, which a selection would otherwise leave out silently.
 * Returns whether all have now been read.
 */
async function indexMissingKeys(context: Context, parts: SchemaSelection[], keys: string[]): Promise<boolean> {
  const { db, settings } = context;
  let allRead = true;
  for (const { source, conditions } of parts.filter(({ source }) => source.hasCatalog)) {
    const scope = { schemas: [source.schema], threadIds: conditions.threadIds, prefix: conditions.prefix };
    const unread = await unreadLabelKeys(db, scope, keys);
    if (unread.length === 0) continue;
    const recorded = [...labelKeys(settings), ...keysOfFilters(await readFilterHolds(db))];
    const unknown = unread.find((key) => !recorded.includes(key));
    const lacking = { ...scope, lacking: unread };
    if (unknown !== undefined || !settings.store || (await countArchives(db, lacking)) > MAX_ARCHIVES_TO_INDEX) {
      throw new UsageError(`The archives are not all indexed by the label ${quoted(unknown ?? unread[0] ?? "")}`, {
        hint: `${unknown === undefined ? "Run" : "Add it to `index` in the settings, then run"} \`coldthread reindex\`.`,
      });
    }
    // One that cannot be read stays unread, and is counted as unlabelled.
    await labelArchives(context, lacking, unread, { skipDamaged: true });
    allRead &&= (await countArchives(db, lacking)) === 0;
  }
  return allRead;
}

export function describeSelection({
  threadIds,
  where,
  since,
  until,
  prefix,
  states,
  schema,
  schemas,
}: Selection): string {
  return [
    threadIds ? `${counted(threadIds.length, "thread")} by id` : "every thread",
    where && `with ${describeWhere(where)}`,
    prefix && `whose id starts with ${quoted(prefix)}`,
    states && `in the state ${states.join(" or ")}`,
    since && `active from ${since.toISOString()} on`,
    until && `active before ${until.toISOString()}`,
    (schema ?? schemas) && `in ${[schema ?? schemas ?? []].flat().map(quoted).join(", ")}`,
  ]
    .filter(Boolean)
    .join(", ");
}

/**
 * The threads that a selection names, for an operation that acts on each. An id that several schemas have is most
 * likely several people's, so unless `everywhere` is set it is refused.
 */
export async function resolveThreads(
  context: Context,
  selection: Selection,
  { everywhere = false } = {},
): Promise<ResolvedThreads> {
  const { settings } = context;
  const { threadIds, ...others } = checkSelection(selection);
  if (!threadIds) return { ...(await selectThreads(context, await openSelection(context, others))), unknown: [] };
  const sources = await openSources(context, others);
  const located = await locateIds(context, sources, threadIds);
  const usual = sources.find(({ schema }) => schema === settings.schema) ?? sources[0];
  const unknown = threadIds
    .filter((id) => located.get(id)?.length === 0)
    .map((id) => ({ schema: usual?.schema ?? settings.schema, threadId: canonicalId(usual?.layout ?? null, id) }));
  if (others.where) return { ...(await selectThreads(context, await openSelection(context, selection))), unknown };
  // The named schema wins even if only a tombstone is left there: a repeated erasure must not reach another's thread.
  const preferred = settings.schemaIsNamed && !everywhere && sources.length > 1 && usual?.schema === settings.schema;
  const inNamedSchema = preferred ? await locateIds(context, [usual], threadIds) : undefined;
  const named = [...located].flatMap(([id, names]) => {
    const meant = inNamedSchema?.get(id) ?? [];
    if (meant.length > 0) return meant;
    if (names.length < 2 || everywhere) return names;
    throw new UsageError(
      `The schemas ${names.map(({ schema }) => quoted(schema)).join(" and ")} each have a thread ${quoted(id)}`,
      {
        hint: "Name the schema that you mean.",
      },
    );
  });
  const threads = [...new Map(named.map((name) => [threadNameKey(name), name])).values()];
  if (!isNarrowed(others)) return { threads, unknown, unlabelled: 0 };
  const wanted = new Set(threads.map(threadNameKey));
  const selected = await selectThreads(context, await openSelection(context, selection));
  return { threads: selected.threads.filter((thread) => wanted.has(threadNameKey(thread))), unknown, unlabelled: 0 };
}

/** The one thread that an id names, known or not. */
export async function resolveThread(context: Context, threadId: string, schema?: string): Promise<ThreadName> {
  const { threads, unknown } = await resolveThreads(context, { schema, threadIds: [threadId] });
  return threads[0] ?? unknown[0] ?? { schema: schema ?? context.settings.schema, threadId };
}

/** For a command about archives rather than threads: the same conditions, asked of the catalog. */
export async function archiveFilterOf(context: Context, filter: ArchiveFilter & Selection): Promise<ArchiveFilter> {
  await requireCatalog(context);
  const parts = await openSelection(context, filter);
  const threadIds = filter.threadIds && parts.flatMap(({ conditions }) => conditions.threadIds ?? []);
  return {
    ...filter,
    ...checkSelection(filter),
    threadIds,
    schemas: parts.map(({ source }) => source.schema),
    externalSources: parts.flatMap(({ archives }) => archives.externalSources ?? []),
    heldBy: parts.flatMap(({ archives }) => archives.heldBy ?? []),
  };
}

/** As `archiveFilterOf`, and throws for a named thread that has no archive. */
export async function checkedArchiveFilter(context: Context, selection: Selection): Promise<ArchiveFilter> {
  const filter = await archiveFilterOf(context, selection);
  if (!selection.threadIds) return filter;
  const located = await locateIds(context, await openSources(context, selection), selection.threadIds);
  const archived = new Set<string>();
  for await (const page of archivePages(context.db, { schemas: filter.schemas, threadIds: filter.threadIds }))
    for (const archive of page) archived.add(threadNameKey(archive));
  for (const [threadId, names] of located) {
    if (!names.some((name) => archived.has(threadNameKey(name))))
      throw noSuchArchive(names[0] ?? { schema: filter.schemas?.[0] ?? "", threadId });
  }
  return filter;
}
