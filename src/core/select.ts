import { UsageError } from "../base/errors.js";
import { counted, printable, quoted } from "../base/text.js";
import { readFilterHolds } from "../catalog/holds.js";
import { archivesHaveKey } from "../catalog/labels.js";
import {
  type ArchiveFilter,
  archivedThreadIds,
  countArchives,
  countUnlabelled,
  unreadLabelKeys,
} from "../catalog/listing.js";
import type { ThreadStatus } from "../catalog/threads.js";
import { checkExternalLabelSources, externalLabelKeys, type Labels, valuesOf } from "../checkpoints/labels.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { labelKeys, matchLabels } from "../policy/labels.js";
import { matchesPattern } from "../settings/patterns.js";
import type { ThreadState } from "../settings/settings.js";
import { requirePeriod } from "../settings/time.js";
import { cleanWhere, describeWhere, type Where } from "../settings/where.js";
import { threadIdPages } from "./candidates.js";
import { type Context, schemasOf } from "./context.js";
import { describeThreads, locateIds, type ThreadSummary } from "./describe-threads.js";
import { keysOfFilters } from "./judge.js";
import { readLabels } from "./labels.js";
import { labelArchives } from "./reindex.js";
import { openSource, type Source } from "./source.js";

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

/** What comes with every result that `where` chose. */
export interface LabelCoverage {
  /** Threads that meet the other conditions, and have no value for one of the keys. They may be the person's. */
  unlabelled: number;
}

/** A selection that has been checked, for one schema. */
export interface SchemaSelection {
  source: Source;
  conditions: Selection;
  /** Passes every archived thread that is selected, and perhaps others. */
  archives: ArchiveFilter;
}

const PAGE = 500;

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

export async function openSources(context: Context, selection: Selection): Promise<Source[]> {
  const sources: Source[] = [];
  for (const schema of await schemasOf(context, schemaEntries(context, selection)))
    sources.push(await openSource(context, schema));
  return sources;
}

/** Checks a selection, and makes sure that its labels can be judged. Throws for a key that no thread has. */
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
    const lists =
      conditions.where || heldBy ? [await checkExternalLabelSources(db, settings.labels, source)] : undefined;
    const own = { ...conditions, threadIds };
    // The catalog has yet to learn of a chat that the application deleted since the last sweep.
    const statuses = own.statuses?.flatMap((status): ThreadStatus[] =>
      status === "forgotten" ? [status, "live", "trimmed"] : [status],
    );
    parts.push({ source, conditions: own, archives: { ...own, schemas: [schema], lists, heldBy, statuses } });
  }
  const keys = Object.keys(conditions.where ?? {});
  if (keys.length > 0) {
    const allRead = await readForKeys(context, parts, keys);
    // An archive that could not be read may have the key.
    if (!anyKey && allRead) await requireKnownKeys(context, sources, keys);
  }
  return parts;
}

/**
 * The selected threads, live and archived, a page at a time; then how many could not be judged. The live ones come
 * first: a thread that a sweep takes meanwhile is then still found in the catalog.
 */
export async function* selectedPages(
  context: Context,
  parts: SchemaSelection[],
  coverage: LabelCoverage = { unlabelled: 0 },
): AsyncGenerator<ThreadSummary[]> {
  for (const part of parts) {
    const given = new Set<string>();
    const fresh = (threads: ThreadSummary[]): ThreadSummary[] => threads.filter(({ threadId }) => !given.has(threadId));
    for await (const threads of livePages(context, part, coverage)) {
      for (const { threadId } of threads) given.add(threadId);
      if (threads.length > 0) yield threads;
    }
    for (let after: string | undefined, more = part.source.hasCatalog; more; ) {
      const ids = await archivedThreadIds(context.db, part.source.schema, part.archives, { after, limit: PAGE });
      const threads = fresh((await judge(context, part, ids)).selected);
      if (threads.length > 0) yield threads;
      [after, more] = [ids.at(-1), ids.length === PAGE];
    }
  }
}

export async function selectThreads(
  context: Context,
  parts: SchemaSelection[],
): Promise<LabelCoverage & { threads: ThreadSummary[] }> {
  const coverage = { unlabelled: 0 };
  const threads: ThreadSummary[] = [];
  for await (const page of selectedPages(context, parts, coverage)) threads.push(...page);
  return { threads, ...coverage };
}

/** For a caller that shows one page, and must still say how many threads the whole selection could not judge. */
export async function coverageOf(context: Context, parts: SchemaSelection[]): Promise<LabelCoverage> {
  const coverage = { unlabelled: 0 };
  for (const part of parts) if (part.conditions.where) for await (const _ of livePages(context, part, coverage));
  return coverage;
}

/** The one place where it is decided whether a thread is selected. */
export async function judge(
  context: Context,
  { source, conditions }: SchemaSelection,
  threadIds: string[],
): Promise<LabelCoverage & { selected: ThreadSummary[] }> {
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
    .map(({ summary }) => ({ summary, match: matchLabels(summary, where) }));
  return {
    selected: inScope.filter(({ match }) => match === "yes").map(({ summary }) => summary),
    unlabelled: inScope.filter(({ match }) => match === "unlabelled" || match === "unread").length,
  };
}

/** The selected threads that have rows. It also counts the unlabelled ones among all threads, archived ones too. */
async function* livePages(
  context: Context,
  part: SchemaSelection,
  coverage: LabelCoverage,
): AsyncGenerator<ThreadSummary[]> {
  const { db } = context;
  const { source, conditions, archives } = part;
  const counting = source.hasCatalog && conditions.where !== undefined;
  // The catalog knows only archives, so a thread that has rows is judged by itself instead.
  let archivedOnly = counting ? await countUnlabelled(db, archives) : 0;
  for await (const { layout, ids } of threadIdPages(db, {
    layouts: source.layout ? [source.layout] : [],
    threadIds: conditions.threadIds,
  })) {
    const threadIds = conditions.threadIds
      ? [...(await db.transaction((tx) => threadsWithRows(tx, layout, ids)))]
      : ids;
    const { selected, unlabelled } = await judge(context, part, threadIds);
    if (archivedOnly > 0) archivedOnly -= await countUnlabelled(db, { ...archives, threadIds });
    coverage.unlabelled += unlabelled;
    yield selected;
  }
  coverage.unlabelled += Math.max(0, archivedOnly);
}

/** So many archives are read for a new key without being asked. More are left to `reindex`. */
const READ_UNASKED = 1000;

/** An archive that was never read for a key would be left out without a word. Returns whether all have now been. */
async function readForKeys(context: Context, parts: SchemaSelection[], keys: string[]): Promise<boolean> {
  const { db, settings } = context;
  let allRead = true;
  for (const { source, conditions } of parts.filter(({ source }) => source.hasCatalog)) {
    const scope = { schemas: [source.schema], threadIds: conditions.threadIds, prefix: conditions.prefix };
    const unread = await unreadLabelKeys(db, scope, keys);
    if (unread.length === 0) continue;
    const recorded = [...labelKeys(settings), ...keysOfFilters(await readFilterHolds(db))];
    const unknown = unread.find((key) => !recorded.includes(key));
    const lacking = { ...scope, lacking: unread };
    if (unknown !== undefined || !settings.store || (await countArchives(db, lacking)) > READ_UNASKED) {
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

/** A key that no thread has is a mistake, or an application that stores no labels. Either way "none" would mislead. */
export async function requireKnownKeys(context: Context, sources: Source[], keys: string[]): Promise<void> {
  const key = await unknownKey(context, sources, keys);
  if (key === undefined) return;
  throw new UsageError(`No thread has the label ${quoted(key)}, so nothing can be chosen by it`, {
    hint: "Check its spelling. `coldthread doctor` says how to label threads.",
  });
}

export async function unknownKey(context: Context, sources: Source[], keys: string[]): Promise<string | undefined> {
  for (const key of keys) if (!(await anyThreadHas(context, sources, key))) return key;
  return undefined;
}

async function anyThreadHas({ db, settings }: Context, sources: Source[], key: string): Promise<boolean> {
  const catalogued = sources.filter(({ hasCatalog }) => hasCatalog).map(({ schema }) => schema);
  if (catalogued.length > 0 && (await archivesHaveKey(db, catalogued, key))) return true;
  for (const source of sources) {
    const lists = await checkExternalLabelSources(db, settings.labels, source);
    if (lists.table && Object.hasOwn(lists.table.columns, key)) return true;
    const pages = source.layout ? threadIdPages(db, { layouts: [source.layout] }) : [];
    for await (const { ids } of pages) {
      const labelsOf = await db.transaction(
        (tx) => readLabels(tx, source, ids, { keys: [key], sources: settings.labels }),
        { snapshot: true },
      );
      if (ids.some((id) => valuesOf(labelsOf(id).labels, key).length > 0)) return true;
    }
    if (!source.hasCatalog || !externalLabelKeys(lists).includes(key)) continue;
    const all = { schemas: [source.schema], current: true };
    if ((await countUnlabelled(db, { ...all, lists: [lists], where: { [key]: "" } })) < (await countArchives(db, all)))
      return true;
  }
  return false;
}

export function describeUnlabelled(count: number, where: Where): string {
  const keys = Object.keys(where).map(printable).join(" or ");
  return `${counted(count, "thread")} ${count === 1 ? "has" : "have"} no value for ${keys}, and could not be judged.`;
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

export function describeLabels(labels: Labels): string {
  return Object.entries(labels)
    .flatMap(([key, values]) => (values.length > 0 ? `${key}=${values.join(", ")}` : []))
    .join("; ");
}
