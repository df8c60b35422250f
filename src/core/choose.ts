import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ThreadName } from "../catalog/journal.js";
import type { ArchiveFilter } from "../catalog/listing.js";
import { archivePages } from "../catalog/listing.js";
import type { Context } from "./context.js";
import type { ThreadSummary } from "./describe-threads.js";
import { locateIds, nameKey, spellId } from "./describe-threads.js";
import { requireCatalog } from "./init.js";
import { noSuchArchive } from "./read-archive.js";
import type { LabelCoverage, Selection } from "./select.js";
import { checkSelection, isNarrowed, openSelection, openSources, selectThreads } from "./select.js";

export interface Chosen extends LabelCoverage {
  threads: (ThreadName | ThreadSummary)[];
  /** Ids that name no thread, each in the schema where it would be. */
  unknown: ThreadName[];
}

/**
 * For an operation that acts on each thread. An id that several schemas have is most likely several people's, so
 * unless `everywhere` is set it is refused.
 */
export async function chooseThreads(
  context: Context,
  selection: Selection,
  { everywhere = false } = {},
): Promise<Chosen> {
  const { settings } = context;
  const { threadIds, ...others } = checkSelection(selection);
  if (!threadIds) return { ...(await selectThreads(context, await openSelection(context, others))), unknown: [] };
  const sources = await openSources(context, others);
  const located = await locateIds(context, sources, threadIds);
  const usual = sources.find(({ schema }) => schema === settings.schema) ?? sources[0];
  const unknown = threadIds
    .filter((id) => located.get(id)?.length === 0)
    .map((id) => ({ schema: usual?.schema ?? settings.schema, threadId: spellId(usual?.layout ?? null, id) }));
  if (others.where) return { ...(await selectThreads(context, await openSelection(context, selection))), unknown };
  // Also where only a tombstone is left: asking again must not move on to another schema's thread.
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
  const threads = [...new Map(named.map((name) => [nameKey(name), name])).values()];
  if (!isNarrowed(others)) return { threads, unknown, unlabelled: 0 };
  const wanted = new Set(threads.map(nameKey));
  const selected = await selectThreads(context, await openSelection(context, selection));
  return { threads: selected.threads.filter((thread) => wanted.has(nameKey(thread))), unknown, unlabelled: 0 };
}

/** The one thread that an id names, known or not. */
export async function chooseThread(context: Context, threadId: string, schema?: string): Promise<ThreadName> {
  const { threads, unknown } = await chooseThreads(context, { schema, threadIds: [threadId] });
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
    lists: parts.flatMap(({ archives }) => archives.lists ?? []),
    heldBy: parts.flatMap(({ archives }) => archives.heldBy ?? []),
  };
}

/** Likewise, and throws for a named thread that has no archive. */
export async function namedArchives(context: Context, selection: Selection): Promise<ArchiveFilter> {
  const filter = await archiveFilterOf(context, selection);
  if (!selection.threadIds) return filter;
  const located = await locateIds(context, await openSources(context, selection), selection.threadIds);
  const archived = new Set<string>();
  for await (const page of archivePages(context.db, { schemas: filter.schemas, threadIds: filter.threadIds }))
    for (const archive of page) archived.add(nameKey(archive));
  for (const [threadId, names] of located) {
    if (!names.some((name) => archived.has(nameKey(name))))
      throw noSuchArchive(names[0] ?? { schema: filter.schemas?.[0] ?? "", threadId });
  }
  return filter;
}
