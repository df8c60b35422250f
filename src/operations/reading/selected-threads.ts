import { type ArchiveFilter, archivePages, unindexedKeys } from "../../catalog/listing.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Database } from "../../db/database.js";
import { UsageError } from "../../errors.js";
import { matchesWhere } from "../../policy/match.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { threadIdPages } from "../sweep/candidates.js";
import type { Source } from "./gather-rows.js";

/** How a command names threads: by id, by metadata, or by both at once. */
export interface Selection {
  /** The settings' `schema` by default. */
  schema?: string | undefined;
  threadIds?: string[] | undefined;
  where?: Record<string, string> | undefined;
}

export function requireSelection({ threadIds, where }: Selection): void {
  if (threadIds || Object.keys(where ?? {}).length > 0) return;
  throw new UsageError("No thread was named", { hint: "Give thread ids, --threads-from or --where." });
}

/** Ids are taken as given, known or not, unless `where` narrows them. */
export async function chooseThreads(
  context: Context,
  source: Source,
  { threadIds, where }: Selection,
): Promise<string[]> {
  if (threadIds && !where) return [...new Set(threadIds)];
  const filter = { schemas: [source.schema], threadIds, where };
  if (source.hasCatalog) await requireIndexed(context, filter, Object.keys(where ?? {}));
  const chosen = new Set<string>();
  for await (const page of selectedThreads(context.db, source, filter)) for (const id of page) chosen.add(id);
  return [...chosen];
}

/**
 * The ids of the live and archived threads that a filter selects. The live ones come first: a thread that a sweep
 * takes meanwhile is then still found in the catalog.
 */
export async function* selectedThreads(db: Database, source: Source, filter: ArchiveFilter): AsyncGenerator<string[]> {
  const { schema, hasCatalog, layout } = source;
  const archived = (threadIds: string[] | undefined): AsyncGenerator<string[]> | string[][] =>
    hasCatalog ? distinctIds(db, { ...filter, schemas: [schema], threadIds }) : [];
  if (layout) {
    const metadataKeys = Object.keys(filter.where ?? {});
    for await (const { ids } of threadIdPages(db, { layouts: [layout], threadIds: filter.threadIds })) {
      const wanted = ids.filter((id) => id.startsWith(filter.prefix ?? ""));
      const facts = await db.transaction((tx) => surveyThreads(tx, layout, wanted, { metadataKeys }), {
        snapshot: true,
      });
      const live = new Set(facts.filter((thread) => matchesFilter(thread, filter)).map((thread) => thread.threadId));
      for await (const page of archived([...live])) for (const id of page) live.delete(id);
      yield [...live];
    }
  }
  yield* archived(filter.threadIds);
}

async function* distinctIds(db: Database, filter: ArchiveFilter): AsyncGenerator<string[]> {
  let last: string | undefined;
  for await (const page of archivePages(db, filter)) {
    yield [...new Set(page.map((archive) => archive.threadId))].filter((id) => id !== last);
    last = page.at(-1)?.threadId;
  }
}

/** What the catalog's query asks of an archive, asked of a live thread. */
export function matchesFilter(
  thread: Pick<ThreadFacts, "state" | "firstActivity" | "lastActivity"> & { metadata: Record<string, string | null> },
  { states, since, until, where }: ArchiveFilter,
): boolean {
  const { state, firstActivity, lastActivity } = thread;
  if (since && !(lastActivity && lastActivity >= since)) return false;
  if (until && !(firstActivity && firstActivity < until)) return false;
  return (states?.includes(state) ?? true) && matchesWhere(thread, where);
}

/** A filter on a key that some archive was never indexed by would silently leave that archive out. */
export async function requireIndexed(
  { db, settings }: Context,
  filter: ArchiveFilter,
  index = settings.index,
): Promise<void> {
  const [key] = await unindexedKeys(db, filter, index);
  if (key === undefined) return;
  throw new UsageError(`The archives are not all indexed by the metadata key ${quoted(key)}`, {
    hint: "Add it to `index` in the settings, then run `coldthread reindex`.",
  });
}
