// Adds to the catalog the archives that a rebuild has found, and decides their threads' statuses.

import pLimit from "p-limit";
import { RowHashes } from "../archive/fold.js";
import { toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  type ArchiveRecord,
  insertArchives,
  isPlaceholder,
  readArchives,
  recordVerifyResults,
} from "../catalog/archives.js";
import { readTombstones } from "../catalog/erasures.js";
import {
  cancelledIntents,
  markForCleanup,
  markForLaterCleanup,
  recordPendingObjectLocks,
  withdrawIntents,
} from "../catalog/intents.js";
import { lockThreads } from "../catalog/locks.js";
import { readThreads, type StatusChange, setStatuses, type ThreadRecord } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { type CheckpointRange, readRootRanges } from "../checkpoints/lineage.js";
import type { Context } from "../core/context.js";
import { archiveWithParents, generationInKey, inOrderOfWriting, newestOf } from "../core/read-archive.js";
import type { Sql } from "../db/database.js";
import { forgottenKeyOf, parseThreadKey } from "../store/layout.js";
import { dropPlaceholders, readDeletionTimes } from "./catalog-queries.js";
import { addNotice, type Rebuild, type RebuildReport } from "./report.js";

/** What a page of the store has for one schema. */
export interface FoundArchives {
  schema: string;
  /** By thread, the records that the catalog lacks. A thread that only has a forgotten mark has none. */
  threads: Map<string, ArchiveRecord[]>;
  marks: Set<string>;
}

const COMPARISONS_AT_ONCE = 4;

/** Writes the archives and their threads' statuses in one transaction, so that neither is ever without the other. */
export async function recordArchives(
  { context, report, archivesSetAside }: Rebuild,
  foundInSchema: FoundArchives,
): Promise<void> {
  const { db, settings } = context;
  const { schema, threads } = foundInSchema;
  const recordedArchivesOf = await archivesOf(db, schema, [...threads.keys()]);
  const redundant = await pLimit(COMPARISONS_AT_ONCE).map(threads, ([threadId, found]) =>
    findRedundant(context, recordedArchivesOf(threadId), found.filter(isRead)),
  );
  const leftovers = new Set(redundant.flat().map(({ key }) => key));
  const mode = settings.retention.objectLock;
  const added = await db.transaction(
    async (tx) => {
      const records = await writeArchivesAndStatuses(tx, foundInSchema, leftovers, archivesSetAside);
      // Copying a store drops its locks, and an upload that was never committed has only its first day's.
      if (mode !== "off")
        await recordPendingObjectLocks(
          tx,
          records
            .filter(isRead)
            .map(({ key, versionId, retainUntil }) => ({ key, versionId, mode, until: retainUntil })),
        );
      return records;
    },
    { lockTimeout: settings.limits.statementTimeout },
  );
  report.leftovers += leftovers.size;
  for (const archive of added.filter(isRead)) reportAdopted(report, archive);
}

async function writeArchivesAndStatuses(
  sql: Sql,
  { schema, threads, marks }: FoundArchives,
  leftovers: Set<string>,
  setAside: Set<string>,
): Promise<ArchiveRecord[]> {
  const threadIds = [...threads.keys()];
  await lockThreads(sql, schema, threadIds);
  await dropPlaceholders(
    sql,
    [...threads.values()].flatMap((found) => found.filter(isRead).map(({ key }) => key)),
  );
  const recordedArchivesOf = await archivesOf(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const layout = await findLayout(sql, schema);
  const spans = layout && (await readRootRanges(sql, layout, threadIds));
  const deletions = await readDeletionTimes(sql, schema, threadIds);
  const mustStay = ({ key, threadId }: ArchiveRecord): boolean => setAside.has(key) || recordOf(threadId).held;
  const { covered, missed } = await erasedAmong(sql, [...threads.values()].flat(), mustStay);
  const keys = [...threads.values()].flat().map(({ key }) => key);
  const uncommitted = await withdrawIntents(sql, keys);
  // The batch that uploaded one may have given it up while it was being read.
  const cancelled = await cancelledIntents(sql, keys);
  const records: ArchiveRecord[] = [];
  const changes: StatusChange[] = [];
  for (const [threadId, found] of threads) {
    const [recorded, record] = [recordedArchivesOf(threadId), recordOf(threadId)];
    const fresh = found.filter(
      ({ key }) =>
        ![leftovers, covered, missed, cancelled].some((left) => left.has(key)) &&
        !recorded.some((other) => other.key === key),
    );
    const added = withPlaceholders(
      recorded,
      assignGenerations(recorded, fresh.filter(isRead)),
      fresh.filter(isPlaceholder),
    );
    const change = statusAfterRebuild({
      record,
      archives: [...recorded, ...added],
      added,
      uncommitted,
      marks,
      deletedAt: deletions.get(threadId),
      setAside,
      span: spans?.get(threadId),
    });
    records.push(...added);
    // Any addition raises the epoch, which stops a batch that has chosen the same number.
    if (added.length > 0 || change.status !== record.status) changes.push(change);
  }
  await insertArchives(sql, records);
  await recordVerifyResults(
    sql,
    records.filter(isPlaceholder).map((record) => ({ ...record, damage: "it could not be read during a rebuild" })),
  );
  await setStatuses(sql, schema, changes);
  await markForLaterCleanup(sql, [...leftovers]);
  await markForCleanup(sql, [...missed]);
  return records;
}

/**
 * The keys of the archives whose thread was erased while they were being read. An older store can also have an upload
 * that its tombstone does not cover, if the thread's other archives had expired before the erasure.
 */
async function erasedAmong(
  sql: Sql,
  found: ArchiveRecord[],
  mustStay: (archive: ArchiveRecord) => boolean,
): Promise<{ covered: Set<string>; missed: Set<string> }> {
  const digestOf = ({ key }: ArchiveRecord): string => parseThreadKey(key)?.digest ?? "";
  const tombstones = await readTombstones(sql, found.map(digestOf));
  const erased = { covered: new Set<string>(), missed: new Set<string>() };
  for (const archive of found) {
    const { key, archivedAt, retainUntil } = archive;
    const tombstone = tombstones.get(digestOf(archive));
    if (!tombstone) continue;
    const { throughGeneration, erasedAt } = tombstone;
    if (generationInKey(archive) <= throughGeneration) erased.covered.add(key);
    else if (archivedAt < erasedAt && retainUntil < erasedAt && !mustStay(archive)) erased.missed.add(key);
  }
  return erased;
}

/** A placeholder for an unreadable archive is kept only if no other archive has its generation. */
function withPlaceholders(
  recorded: ArchiveRecord[],
  added: ArchiveRecord[],
  placeholders: ArchiveRecord[],
): ArchiveRecord[] {
  const taken = new Set([...recorded, ...added].map(({ generation }) => generation));
  return [...added, ...placeholders.filter(({ generation }) => !taken.has(generation) && taken.add(generation))];
}

function reportAdopted(report: RebuildReport, archive: ArchiveRecord): void {
  report.adopted++;
  report.storedBytes += archive.storedBytes;
  if (archive.generation === generationInKey(archive)) return;
  addNotice(
    report,
    `Two different archives claim generation ${generationInKey(archive)} of thread ${quoted(archive.threadId)} in ` +
      `schema ${quoted(archive.schema)}. Both are kept: ${archive.key} is now generation ${archive.generation}.`,
  );
}

function isRead(archive: ArchiveRecord): boolean {
  return !isPlaceholder(archive);
}

async function archivesOf(sql: Sql, schema: string, threadIds: string[]): Promise<(id: string) => ArchiveRecord[]> {
  const archives = await readArchives(sql, schema, threadIds);
  return (threadId) => archives.filter((archive) => archive.threadId === threadId);
}

// Two objects claim one generation when a process died between its upload and its commit, or when two databases
// used one store. Nothing in the store says which was committed, so only the rows can decide.

/** Those of a thread's `found` archives whose every row is in another of the same generation, which is kept. */
async function findRedundant(
  context: Context,
  recorded: ArchiveRecord[],
  found: ArchiveRecord[],
): Promise<ArchiveRecord[]> {
  const kept = recorded.filter((archive) => !isPlaceholder(archive));
  const redundant: ArchiveRecord[] = [];
  const keepBoth = (error: unknown): false => {
    context.log.warn(
      { code: toProblem(error).code },
      "Two archives of one generation could not be compared, so both are kept",
    );
    return false;
  };
  for (const archive of inOrderOfWriting(found).reverse()) {
    const keeper = kept.find((other) => generationInKey(other) === archive.generation);
    const contained = keeper && (await containsEveryRow(context, keeper, archive, recorded).catch(keepBoth));
    (contained ? redundant : kept).push(archive);
  }
  return redundant;
}

/**
 * Of archives that claim one generation, the last written gets it, unless the catalog has it. Each other one gets the
 * next free number.
 */
function assignGenerations(recorded: ArchiveRecord[], found: ArchiveRecord[]): ArchiveRecord[] {
  const taken = new Set(recorded.map(({ generation }) => generation));
  const take = (archive: ArchiveRecord): ArchiveRecord => {
    let { generation } = archive;
    while (taken.has(generation)) generation++;
    taken.add(generation);
    return { ...archive, generation };
  };
  const first: ArchiveRecord[] = [];
  const others: ArchiveRecord[] = [];
  for (const archive of inOrderOfWriting(found).reverse()) {
    if (taken.has(archive.generation)) others.push(archive);
    else first.push(take(archive));
  }
  return [...first, ...others.reverse().map(take)];
}

/** Whether a restore of `keeper` loads every row of `other`. An uncommitted fold has its parents' rows too. */
async function containsEveryRow(
  context: Context,
  keeper: ArchiveRecord,
  other: ArchiveRecord,
  archives: ArchiveRecord[],
): Promise<boolean> {
  const [rows, wanted] = [await RowHashes.read(context, keeper), await RowHashes.read(context, other)];
  if (rows.contains(wanted)) return true;
  const [, ...parents] = archiveWithParents(keeper, [...archives, keeper], keeper.generation);
  for (const parent of parents) if (!rows.add(await RowHashes.read(context, parent))) break;
  return rows.contains(wanted);
}

interface StoredThreadRecords {
  /** As the catalog had it. */
  record: ThreadRecord;
  archives: ArchiveRecord[];
  /** Those of `archives` that the catalog has only now learnt of. */
  added: ArchiveRecord[];
  /** The keys of uploads that this database began, and did not commit. */
  uncommitted: Set<string>;
  marks: Set<string>;
  /** When the journal says that its user deleted it. */
  deletedAt: Date | undefined;
  /** The keys of archives that another database wrote. */
  setAside: Set<string>;
  /** Of the rows in Postgres. */
  span: CheckpointRange | undefined;
}

/**
 * A thread keeps its status unless the store knows of something later. Otherwise it is `archived`, even if it has
 * rows: only a merge can show that they are all of it, and until then nothing should take them for that.
 */
function statusAfterRebuild(stored: StoredThreadRecords): StatusChange {
  const { record, archives, added, uncommitted, marks, deletedAt, setAside, span } = stored;
  const { threadId } = record;
  // `forget` marks a thread's newest archive, whoever wrote it.
  const mayBeCurrent = ({ key }: ArchiveRecord): boolean =>
    !setAside.has(key) || (record.epoch === 0 && marks.has(forgottenKeyOf(key)));
  const newest = newestOf(archives.filter(mayBeCurrent));
  if (!newest) return record;
  const { generation, headCheckpointId: head } = newest;
  const usedSince = span !== undefined && head !== null && span.first <= head && span.last > head;
  // The archive that had the mark may have expired, and left an upload from before the deletion as the newest.
  const predatesDeletion = added.includes(newest) && deletedAt !== undefined && newest.archivedAt <= deletedAt;
  // Another chat was restored under the id after the newest had been forgotten.
  const replaced =
    span !== undefined &&
    !added.includes(newest) &&
    record.generation !== generation &&
    record.status === "live" &&
    (record.restoredAt ?? newest.archivedAt) > newest.archivedAt;
  if ((isMarkedForgotten(newest, archives, marks) || predatesDeletion) && !usedSince && !replaced)
    return { threadId, status: "forgotten", generation };
  // A live thread has no generation if its rows continue none of its archives.
  const generationStillFits =
    record.generation === null ? record.epoch > 0 : archives.some((each) => each.generation === record.generation);
  if (!added.includes(newest) && generationStillFits) return record;
  // An uncommitted upload took no rows, so the status stays. If they are gone, the application has deleted them.
  if (uncommitted.has(newest.key) && generationInKey(newest) > record.newestGeneration) {
    const current = archives.find((archive) => archive.generation === record.generation);
    const isAnother = newest.parent === null && newest.contentDigest !== current?.contentDigest;
    const isNewChat = !newest.needsParent && (record.status === "forgotten" || isAnother);
    return { threadId, status: isNewChat ? "live" : record.status, generation };
  }
  const trimmed = newest.kind === "trim" && head !== null && span?.keptByTrim.includes(head);
  return { threadId, status: trimmed ? "trimmed" : "archived", generation };
}

/** An archive of what a run in progress added to a forgotten thread has no mark of its own, so its parent's counts. */
function isMarkedForgotten(archive: ArchiveRecord, archives: ArchiveRecord[], marks: Set<string>): boolean {
  if (marks.has(forgottenKeyOf(archive.key))) return true;
  const parent = archive.needsParent && archives.find(({ generation }) => generation === archive.parent);
  return parent ? isMarkedForgotten(parent, archives, marks) : false;
}
