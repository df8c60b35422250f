import { groupBy } from "../base/collections.js";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import type { FilterHold } from "../catalog/holds.js";
import { archivesHaveKey, readNotedLabels } from "../catalog/labels.js";
import { countArchives, countUnlabelled } from "../catalog/listing.js";
import { defaultThreadRecord, readThreads } from "../catalog/threads.js";
import {
  checkExternalLabelSources,
  externalLabelKeys,
  type FoundLabel,
  joinLabels,
  type LabelsAndOwners,
  readCheckpointLabels,
  readExternalLabels,
  unionOfLabels,
  valuesOf,
} from "../checkpoints/labels.js";
import { isShallow } from "../checkpoints/layout.js";
import { timeOfCheckpointId } from "../checkpoints/lineage.js";
import type { Sql } from "../db/database.js";
import { addLabels, NO_LABELS, type ThreadLabels } from "../policy/labels.js";
import type { LabelSources } from "../settings/settings.js";
import type { Context } from "./context.js";
import { type ThreadSource, threadIdPages } from "./find-threads.js";

const UNLABELLED: LabelledThread = { ...NO_LABELS, live: { labels: {}, owners: {} }, newest: {}, startedAnew: false };

export interface LabelledThread extends ThreadLabels {
  /** The labels that its next archive gets: those of its live rows, and of the generations that these continue. */
  live: LabelsAndOwners;
  /** Each key's value in the newest checkpoint that has one, or else the last that was noted. */
  newest: Record<string, string>;
  /** Whether the live rows are a conversation that began after its current archive ended. */
  startedAnew: boolean;
}

interface LabelRequest {
  keys: string[];
  sources: LabelSources | undefined;
  /** Also the keys that a wrapper or an earlier generation has recorded. */
  withRecordedKeys?: boolean;
  /** Of the threads, if the caller has read them. */
  archives?: ArchiveRecord[];
}

/**
 * A conversation's labels up to one generation, and the archive with which it begins. A thread has several
 * conversations if the application deleted it and then used its id again.
 */
type Conversation = LabelsAndOwners & { first: ArchiveRecord };

/** The labels of live and archived threads, from every source. Call it in a transaction. */
export async function readLabels(
  sql: Sql,
  source: ThreadSource,
  threadIds: string[],
  request: LabelRequest,
): Promise<(threadId: string) => LabelledThread> {
  const { schema, hasCatalog, layout } = source;
  if (request.keys.length === 0 && !request.withRecordedKeys) return () => UNLABELLED;
  const archives = request.archives ?? (hasCatalog ? await readArchives(sql, schema, threadIds) : []);
  const noted = hasCatalog ? await readNotedLabels(sql, schema, threadIds) : new Map<string, FoundLabel[]>();
  const recorded = [
    ...archives.flatMap(({ owners }) => Object.keys(owners)),
    ...[...noted.values()].flat().map(({ key }) => key),
  ];
  const keys = [...new Set([...request.keys, ...(request.withRecordedKeys ? recorded : [])])];
  const inRows = layout ? await readCheckpointLabels(sql, layout, threadIds, keys) : undefined;
  const listed = await readExternalLabels(
    sql,
    await checkExternalLabelSources(sql, request.sources ?? {}, source),
    threadIds,
  );
  const archivesOf = groupBy(archives, ({ threadId }) => threadId);
  const recordOf = archives.length > 0 ? await readThreads(sql, schema, [...archivesOf.keys()]) : defaultThreadRecord;

  return (threadId) => {
    const threadArchives = archivesOf.get(threadId) ?? [];
    const { found = [], start = null, firstTurn = null } = inRows?.get(threadId) ?? {};
    const { generation, status } = recordOf(threadId);
    const head = threadArchives.find((archive) => archive.generation === generation)?.headCheckpointId ?? null;
    const startedAnew = start !== null && head !== null && start > head;
    const shallowAndGone = layout !== null && isShallow(layout.tables) && status !== "live" && found.length > 0;
    const conversationsByGeneration = conversationsOf(threadArchives);
    const continued =
      startedAnew || shallowAndGone || generation === null ? undefined : conversationsByGeneration.get(generation);
    // A label that a wrapper noted before this conversation began belongs to an earlier one, which was deleted.
    const fromRuns = (noted.get(threadId) ?? [])
      .filter(({ first }) => (start === null ? !isBefore(first, continued?.first.firstActivity) : first >= start))
      // A run's writes reach the catalog in any order, so the first write noted for an approver need not be the answer
      // to the interrupt. A label of no known origin that appears after the first turn therefore counts as an answer.
      .map(
        (label): FoundLabel =>
          label.origin === "other" && firstTurn !== null && label.first > firstTurn
            ? { ...label, origin: "answer" }
            : label,
      );
    const external = listed(threadId);
    const live = addLabels(continued, [...fromRuns, ...external, ...found], keys);
    const parts = [...conversationsByGeneration.values(), { ...live, first: continued?.first }];
    const owners = parts.map((each) => Object.fromEntries(keys.map((key) => [key, ownerOf(each, key)])));
    const all = unionOfLabels([...owners, ...parts.map(({ labels }) => labels)]);
    // Rows that were archived before their conversation's first checkpoint had landed are no conversation.
    const conversations = [...groupBy(parts, ({ first }) => first)].filter(
      ([first]) => first?.headCheckpointId !== null,
    );
    const ownersOf = (key: string): string[] => {
      const known = parts.flatMap((part) => ownerOf(part, key));
      const externalValues = external.flatMap((label) => (label.key === key && label.value.trim()) || []);
      const allOwned = conversations.every(([, itsParts]) => itsParts.some((part) => ownerOf(part, key).length > 0));
      return allOwned ? known : externalValues.length > 0 ? [...known, ...externalValues] : [];
    };
    return {
      labels: Object.fromEntries(keys.map((key) => [key, valuesOf(all, key)])),
      owners: Object.fromEntries(keys.map((key) => [key, [...new Set(ownersOf(key))]])),
      unread: keys.filter((key) => threadArchives.some((archive) => !Object.hasOwn(archive.owners, key))),
      live,
      newest: {
        ...Object.fromEntries(
          Object.entries(live.labels).flatMap(([key, values]) => values.slice(-1).map((value) => [key, value])),
        ),
        ...newestValues(found),
      },
      startedAnew,
    };
  };
}

/** For each key, its value in the newest checkpoint of the root namespace that has one. */
export function newestValues(found: FoundLabel[]): Record<string, string> {
  const inOrder = found.filter(({ last }) => last).sort((a, b) => ((a.last ?? "") < (b.last ?? "") ? -1 : 1));
  return Object.fromEntries(inOrder.map(({ key, value }) => [key, value]));
}

function conversationsOf(archives: ArchiveRecord[]): Map<number, Conversation> {
  const conversationsByGeneration = new Map<number, Conversation>();
  for (const archive of archives) {
    const { generation, parent, labels, owners } = archive;
    const before = parent === null ? undefined : conversationsByGeneration.get(parent);
    conversationsByGeneration.set(generation, {
      ...joinLabels(before, { labels, owners }),
      first: before?.first ?? archive,
    });
  }
  return conversationsByGeneration;
}

function isBefore(checkpointId: string, time: Date | null | undefined): boolean {
  const writtenAt = timeOfCheckpointId(checkpointId);
  return Boolean(writtenAt && time && writtenAt < time);
}

function ownerOf({ owners }: LabelsAndOwners, key: string): string[] {
  const owner = Object.hasOwn(owners, key) ? owners[key] : null;
  return owner ? [owner] : [];
}

export function keysOfFilters(holds: FilterHold[]): string[] {
  return holds.flatMap(({ filter }) => Object.keys(filter));
}

/** Null records that a key was looked for. */
export function indexedMetadata(newest: Record<string, string>, keys: string[]): Record<string, string | null> {
  return Object.fromEntries(keys.map((key) => [key, Object.hasOwn(newest, key) ? (newest[key] ?? null) : null]));
}

/**
 * Throws for a key that no thread has. That is a mistake, or an application that stores no labels, and either way an
 * empty result would mislead.
 */
export async function requireKnownKeys(context: Context, sources: ThreadSource[], keys: string[]): Promise<void> {
  const key = await findUnknownKey(context, sources, keys);
  if (key === undefined) return;
  throw new UsageError(`No thread has the label ${quoted(key)}, so nothing can be chosen by it`, {
    hint: "Check its spelling. `coldthread doctor` says how to label threads.",
  });
}

export async function findUnknownKey(
  context: Context,
  sources: ThreadSource[],
  keys: string[],
): Promise<string | undefined> {
  for (const key of keys) if (!(await anyThreadHasKey(context, sources, key))) return key;
  return undefined;
}

async function anyThreadHasKey({ db, settings }: Context, sources: ThreadSource[], key: string): Promise<boolean> {
  const catalogued = sources.filter(({ hasCatalog }) => hasCatalog).map(({ schema }) => schema);
  if (catalogued.length > 0 && (await archivesHaveKey(db, catalogued, key))) return true;
  for (const source of sources) {
    const externalSources = await checkExternalLabelSources(db, settings.labels, source);
    if (externalSources.table && Object.hasOwn(externalSources.table.columns, key)) return true;
    const pages = source.layout ? threadIdPages(db, { layouts: [source.layout] }) : [];
    for await (const { ids } of pages) {
      const labelsOf = await db.transaction(
        (tx) => readLabels(tx, source, ids, { keys: [key], sources: settings.labels }),
        { snapshot: true },
      );
      if (ids.some((id) => valuesOf(labelsOf(id).labels, key).length > 0)) return true;
    }
    if (!source.hasCatalog || !externalLabelKeys(externalSources).includes(key)) continue;
    const all = { schemas: [source.schema], current: true };
    if (
      (await countUnlabelled(db, { ...all, externalSources: [externalSources], where: { [key]: "" } })) <
      (await countArchives(db, all))
    )
      return true;
  }
  return false;
}
