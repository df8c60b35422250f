import pLimit from "p-limit";
import { type ArchiveRecord, insertArchives, isUnread, readArchives, recordChecks } from "../../catalog/archives.js";
import { readTombstones } from "../../catalog/erasures.js";
import { recordLeftovers, recordOwedLocks } from "../../catalog/intents.js";
import { lockThreads } from "../../catalog/locks.js";
import { dropUnread } from "../../catalog/pins.js";
import { readThreads, type StatusChange, setStatuses } from "../../catalog/threads.js";
import { findLayout } from "../../checkpoints/layout.js";
import { rootSpans } from "../../checkpoints/lineage.js";
import type { Sql } from "../../db/sql.js";
import { parseThreadKey } from "../../store/object-names.js";
import { quoted } from "../../text.js";
import { claimedGeneration } from "../reading/chain.js";
import { addNotice, type Rebuild, type RebuildReport } from "./report.js";
import { numbered, redundant } from "./rivals.js";
import { standingOf } from "./standing.js";

/** What a page of the store has for one schema. */
export interface Findings {
  schema: string;
  /** By thread, the records that the catalog lacks. A thread that only has a forgotten mark has none. */
  threads: Map<string, ArchiveRecord[]>;
  marks: Set<string>;
}

const COMPARISONS_AT_ONCE = 4;

/** Writes the archives and their threads' statuses in one transaction, so that neither is ever without the other. */
export async function recordFindings(
  { context, report, archivesSetAside }: Rebuild,
  findings: Findings,
): Promise<void> {
  const { db, settings } = context;
  const { schema, threads } = findings;
  const pinnedOf = await archivesOf(db, schema, [...threads.keys()]);
  const spares = await pLimit(COMPARISONS_AT_ONCE).map(threads, ([threadId, found]) =>
    redundant(context, pinnedOf(threadId), found.filter(isRead)),
  );
  const leftovers = new Set(spares.flat().map(({ key }) => key));
  const mode = settings.retention.objectLock;
  const added = await db.transaction(
    async (tx) => {
      const records = await write(tx, findings, leftovers, archivesSetAside);
      // Copying a store drops its locks, and an upload that was never committed has only its first day's.
      if (mode !== "off")
        await recordOwedLocks(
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
  for (const archive of added.filter(isRead)) noteAdopted(report, archive);
}

async function write(
  sql: Sql,
  { schema, threads, marks }: Findings,
  leftovers: Set<string>,
  setAside: Set<string>,
): Promise<ArchiveRecord[]> {
  const threadIds = [...threads.keys()];
  await lockThreads(sql, schema, threadIds);
  await dropUnread(
    sql,
    [...threads.values()].flatMap((found) => found.filter(isRead).map(({ key }) => key)),
  );
  const pinnedOf = await archivesOf(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const layout = await findLayout(sql, schema);
  const spans = layout && (await rootSpans(sql, layout, threadIds));
  const erased = await erasedMeanwhile(sql, [...threads.values()].flat());
  const records: ArchiveRecord[] = [];
  const changes: StatusChange[] = [];
  for (const [threadId, found] of threads) {
    const [pinned, record] = [pinnedOf(threadId), recordOf(threadId)];
    const fresh = found.filter(
      ({ key }) => !leftovers.has(key) && !erased.has(key) && !pinned.some((other) => other.key === key),
    );
    const added = withStandIns(pinned, numbered(pinned, fresh.filter(isRead)), fresh.filter(isUnread));
    const standing = standingOf({
      record,
      archives: [...pinned, ...added],
      added,
      marks,
      setAside,
      span: spans?.get(threadId),
    });
    records.push(...added);
    // Any addition raises the epoch, which stops a batch that has chosen the same number.
    if (added.length > 0 || standing.status !== record.status) changes.push(standing);
  }
  await insertArchives(sql, records);
  await recordChecks(
    sql,
    records.filter(isUnread).map((record) => ({ ...record, damage: "it could not be read during a rebuild" })),
  );
  await setStatuses(sql, schema, changes);
  await recordLeftovers(sql, [...leftovers]);
  return records;
}

/** The keys of those whose thread was erased while they were being read. */
async function erasedMeanwhile(sql: Sql, found: ArchiveRecord[]): Promise<Set<string>> {
  const digestOf = ({ key }: ArchiveRecord): string => parseThreadKey(key)?.digest ?? "";
  const tombstones = await readTombstones(sql, found.map(digestOf));
  const dead = found.filter(
    (each) => claimedGeneration(each) <= (tombstones.get(digestOf(each))?.throughGeneration ?? 0),
  );
  return new Set(dead.map(({ key }) => key));
}

/** A stand-in only keeps a place that nothing else has. */
function withStandIns(pinned: ArchiveRecord[], added: ArchiveRecord[], standIns: ArchiveRecord[]): ArchiveRecord[] {
  const taken = new Set([...pinned, ...added].map(({ generation }) => generation));
  return [...added, ...standIns.filter(({ generation }) => !taken.has(generation) && taken.add(generation))];
}

function noteAdopted(report: RebuildReport, archive: ArchiveRecord): void {
  report.adopted++;
  report.storedBytes += archive.storedBytes;
  if (archive.generation === claimedGeneration(archive)) return;
  addNotice(
    report,
    `Two different archives claim generation ${claimedGeneration(archive)} of thread ${quoted(archive.threadId)} in ` +
      `schema ${quoted(archive.schema)}. Both are kept: ${archive.key} is now generation ${archive.generation}.`,
  );
}

function isRead(archive: ArchiveRecord): boolean {
  return !isUnread(archive);
}

async function archivesOf(sql: Sql, schema: string, threadIds: string[]): Promise<(id: string) => ArchiveRecord[]> {
  const archives = await readArchives(sql, schema, threadIds);
  return (threadId) => archives.filter((archive) => archive.threadId === threadId);
}
