// Step 2 of archiving: reads a batch's rows in one snapshot, and packs each thread into an archive.

import { type ArchiveRecord, readCurrentArchives } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readErasedThreads, readErasedThrough } from "../catalog/erasures.js";
import { INTENT_HOURS, recordIntents } from "../catalog/intents.js";
import { readForgottenThrough } from "../catalog/journal.js";
import { startedAnew, type ThreadRecord } from "../catalog/threads.js";
import {
  bufferThreads,
  type Fingerprint,
  fingerprintThreads,
  streamThread,
  type TableRows,
} from "../checkpoints/copy-out.js";
import { valuesOf } from "../checkpoints/labels.js";
import { isShallow, type Layout, readLayout, readSaverMigrations } from "../checkpoints/layout.js";
import { findLateWrites, threadsContinuingArchive } from "../checkpoints/lineage.js";
import { type Context, streamingTimeouts } from "../core/context.js";
import { type DecidedThread, decideThreads, decideTrims } from "../core/decide-threads.js";
import { indexedMetadata, keysOfFilters } from "../core/labels.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { databaseTime, type Sql, type Transaction } from "../db/database.js";
import { keyringOf } from "../format/age.js";
import { writeArchive } from "../format/archive.js";
import { type ArchiveHeader, type ArchiveKind, FORMAT_VERSION, MAX_MEMBER_BYTES } from "../format/header.js";
import { type Removal, retainUntil } from "../policy/decide.js";
import { isEncryptedKey, newArchiveKey, threadDigest } from "../store/layout.js";
import type { Lock, Upload } from "../store/store.js";
import type { BatchJob } from "./batch.js";
import { Throttle } from "./throttle.js";

/** How many times its estimated size a batch may take in memory: compressed jsonb grows when it is read. */
const BUFFER_SLACK = 3;

/** A thread as the snapshot saw it, and the archive that is to be made of it. */
export interface ThreadSnapshot {
  threadId: string;
  digest: string;
  record: ThreadRecord;
  /** Null in `copy` mode, which deletes nothing. */
  removal: Removal | null;
  /** The size of the rows that a trim would delete. */
  trimmedBytes: number;
  /** The ids of the filter holds that were in force. */
  filterHoldIds: string[];
  fingerprint: Fingerprint;
  header: ArchiveHeader;
  key: string;
  /** The Object Lock that its archive is to have once it is committed. */
  lock: Lock | undefined;
  /** Its newest archive, if that may stand for the new one should the rows prove equal. */
  reusable: ArchiveRecord | undefined;
}

/** A thread whose rows have all been read and packed. Its object does not exist yet. */
export interface PackedThread {
  snapshot: ThreadSnapshot;
  upload: Upload;
  summary: Awaited<ReturnType<typeof writeArchive>>;
}

interface BatchSnapshot {
  layout: Layout;
  skips: Skipped[];
  threads: { snapshot: ThreadSnapshot; pack(): Promise<PackedThread> }[];
}

/**
 * Reads a batch in one REPEATABLE READ transaction. Several threads are held in memory, so that the transaction is
 * over before the store is touched. A thread on its own may be of any size, so it is packed as it streams.
 * `intentKeys` is filled as the intents are recorded, since the caller must resolve them even if this throws.
 */
export async function takeSnapshot(context: Context, job: BatchJob, intentKeys: string[]): Promise<BatchSnapshot> {
  const { db, settings } = context;
  const { salt } = await requireStoreIdentity(context);
  const streaming = job.threadIds.length === 1;
  const options = { snapshot: true, byIndex: true, ...(streaming && streamingTimeouts(settings, job.bytes)) };
  const throttle = new Throttle(db, settings.limits.bytesPerSecond);
  await throttle.expect(job.bytes);
  let streamed: Upload | undefined;
  const read = async (tx: Transaction): Promise<BatchSnapshot> => {
    if (job.mode !== "copy") await refuseIfPaused(tx);
    const layout = await readLayout(tx, job.schema);
    const { snapshots, skips } = await snapshotThreads(tx, layout, job, salt);
    const [first] = snapshots;
    if (!first) return { layout, skips, threads: [] };

    // The intents go on another connection while the snapshot is open, so a failover that loses its rows loses them too.
    intentKeys.push(...snapshots.map((snapshot) => snapshot.key));
    await recordIntents(db, intentKeys);

    if (streaming) {
      const rows = throttled(streamThread(tx, layout, first.threadId, MAX_MEMBER_BYTES), throttle);
      const packed = await pack(context, first, rows, job.bytes);
      streamed = packed.upload;
      return { layout, skips, threads: [{ snapshot: first, pack: async () => packed }] };
    }
    const threadIds = snapshots.map((snapshot) => snapshot.threadId);
    const limit = BUFFER_SLACK * Math.max(job.bytes, settings.limits.batchBytes);
    const buffered = await bufferThreads(tx, layout, threadIds, limit);
    for (const chunks of buffered.values()) throttle.count(bytesOf(chunks));
    const packBuffered = (snapshot: ThreadSnapshot): Promise<PackedThread> => {
      const chunks = buffered.get(snapshot.threadId) ?? [];
      buffered.delete(snapshot.threadId);
      return pack(context, snapshot, chunks, bytesOf(chunks));
    };
    return { layout, skips, threads: snapshots.map((snapshot) => ({ snapshot, pack: () => packBuffered(snapshot) })) };
  };
  try {
    const batch = await db.transaction(read, options);
    await throttle.settle();
    return batch;
  } catch (error) {
    await streamed?.abort();
    throw error;
  }
}

/**
 * Applies the policy to each thread again, since its user may have come back since the scan, and builds the header of
 * each one that is still to be archived.
 */
export async function snapshotThreads(
  sql: Sql,
  layout: Layout,
  job: BatchJob,
  salt: string,
): Promise<{ snapshots: ThreadSnapshot[]; skips: Skipped[] }> {
  const { schema } = layout;
  const now = await databaseTime(sql);
  const decided = await decideThreads(sql, layout, job.threadIds, { ...job, now, allLabels: true });
  const reasons = await reasonsToSkip(sql, layout, job, decided);
  const trims = await decideTrims(
    sql,
    layout,
    decided.filter(({ facts }) => !reasons.has(facts.threadId)),
  );
  for (const [threadId, trim] of trims) if ("reason" in trim) reasons.set(threadId, trim.reason);
  const chosen = decided.filter(({ facts }) => !reasons.has(facts.threadId));
  const fingerprints = await fingerprintThreads(sql, layout, idsOf(chosen));
  const migrations = await readSaverMigrations(sql, schema);
  const previous = await readCurrentArchives(sql, schema, idsOf(chosen.filter(({ record }) => record.generation)));
  const continuing = await threadsContinuingArchive(sql, layout, [...previous.values()]);
  // When a forgotten thread's id is used again, the new conversation's first writes may have been archived as late
  // writes of the old one. The new conversation then seems to continue that archive, but must not get it as a parent.
  for (const { threadId, status } of chosen.map(({ record }) => record)) {
    if (status === "forgotten" && (await startedAnew(sql, schema, threadId))) continuing.delete(threadId);
  }

  const digestOf = (threadId: string): string => threadDigest(salt, schema, threadId);
  // Tombstones and forgotten marks name generations, so those numbers are never used again, even after their expiry.
  const digests = idsOf(chosen).map(digestOf);
  const erasedThrough = await readErasedThrough(sql, digests);
  const forgottenThrough = await readForgottenThrough(sql, digests);

  const snapshots = chosen.map(({ facts, labels, record, filterHolds, removal }): ThreadSnapshot => {
    const { threadId } = facts;
    const digest = digestOf(threadId);
    const fingerprint = fingerprints.get(threadId);
    if (!fingerprint) throw new Error("A thread in the snapshot has no fingerprint");
    const continues = isShallow(layout.tables) ? record.status === "live" : continuing.has(threadId);
    const generation = Math.max(record.newestGeneration, erasedThrough(digest), forgottenThrough(digest)) + 1;
    const header: ArchiveHeader = {
      format: "coldthread",
      version: FORMAT_VERSION,
      threadId,
      schema,
      generation,
      parent: continues ? record.generation : null,
      needsParent: continues && record.status !== "live",
      kind: archiveKind(removal, record.newestGeneration === 0 || continues),
      state: facts.state,
      headCheckpointId: facts.headCheckpointId,
      firstActivity: facts.firstActivity?.toISOString() ?? null,
      lastActivity: facts.lastActivity?.toISOString() ?? null,
      archivedAt: now.toISOString(),
      retainUntil: retainUntil(
        { schema, threadId, labels: labels.labels },
        facts.lastActivity ?? now,
        job.rules,
      ).toISOString(),
      metadata: indexedMetadata(labels.newest, [...job.rules.index, ...keysOfFilters(filterHolds)]),
      ...labels.live,
      rows: fingerprint.rows,
      tables: layout.tables,
      migrations,
    };
    const key = newArchiveKey(digest, generation, job.rules.encrypted);
    const mode = job.rules.retention.objectLock;
    const lock = mode === "off" ? undefined : { mode, until: new Date(header.retainUntil) };
    const trim = trims.get(threadId);
    return {
      threadId,
      digest,
      record,
      removal,
      trimmedBytes: trim && "removed" in trim ? trim.removed.bytes : 0,
      filterHoldIds: filterHolds.map(({ id }) => id),
      fingerprint,
      header,
      key,
      lock,
      reusable: reusableArchive(previous.get(threadId), header, key),
    };
  });
  return { snapshots, skips: [...reasons].map(([threadId, reason]) => skipped(threadId, reason)) };
}

async function reasonsToSkip(
  sql: Sql,
  layout: Layout,
  job: BatchJob,
  decided: DecidedThread[],
): Promise<Map<string, string>> {
  const reasons = new Map(job.threadIds.map((threadId) => [threadId, "it has no rows"]));
  for (const { facts, decision } of decided) {
    if (decision.action === "archive") reasons.delete(facts.threadId);
    else reasons.set(facts.threadId, decision.reason);
  }
  const uncatalogued = decided.filter(({ record }) => record.epoch === 0).map(({ facts }) => facts.threadId);
  for (const [threadId, lateness] of await findLateWrites(
    sql,
    layout,
    await readErasedThreads(sql, layout.schema, uncatalogued),
  )) {
    if (lateness === "late" || job.mode !== "copy")
      reasons.set(threadId, "it was erased, and these rows are to follow");
  }
  return reasons;
}

function archiveKind(removal: Removal | null, sameConversation: boolean): ArchiveKind {
  if (removal !== "whole") return removal === null ? "copy" : "trim";
  return sameConversation ? "whole" : "another";
}

function reusableArchive(
  previous: ArchiveRecord | undefined,
  header: ArchiveHeader,
  key: string,
): ArchiveRecord | undefined {
  if (previous?.generation !== header.generation - 1) return undefined;
  if (isEncryptedKey(previous.key) !== isEncryptedKey(key)) return undefined;
  // A label that only a wrapper or a table gave would be lost with the new header.
  if (
    !Object.entries(header.labels ?? {}).every(([key, values]) =>
      values.every((value) => valuesOf(previous.labels, key).includes(value)),
    )
  )
    return undefined;
  const keptLongEnough = header.lastActivity === null || previous.retainUntil >= new Date(header.retainUntil);
  return keptLongEnough ? previous : undefined;
}

async function pack(
  context: Context,
  snapshot: ThreadSnapshot,
  rows: AsyncIterable<TableRows> | Iterable<TableRows>,
  bytes: number,
): Promise<PackedThread> {
  const keyring = await keyringOf(context.settings);
  const upload = (await context.store()).upload(snapshot.key, 2 * bytes, { lock: lockAtUpload(snapshot) });
  try {
    return {
      snapshot,
      upload,
      summary: await writeArchive(snapshot.header, rows, (chunk) => upload.write(chunk), bytes, { keyring }),
    };
  } catch (error) {
    await upload.abort();
    throw error;
  }
}

/**
 * An upload may never be committed, and a lock cannot be taken back. So it is locked only until its intent ends, and
 * `setPendingLocks` extends that after the commit.
 */
function lockAtUpload({ lock, header }: ThreadSnapshot): Lock | undefined {
  const intentEnds = Date.parse(header.archivedAt) + INTENT_HOURS * 3_600_000;
  return lock && { mode: lock.mode, until: new Date(Math.min(lock.until.getTime(), intentEnds)) };
}

function idsOf(decided: DecidedThread[]): string[] {
  return decided.map(({ facts }) => facts.threadId);
}

async function* throttled(chunks: AsyncIterable<TableRows>, throttle: Throttle): AsyncGenerator<TableRows> {
  for await (const chunk of chunks) {
    throttle.count(bytesOf([chunk]));
    await throttle.keepUp();
    yield chunk;
  }
}

function bytesOf(chunks: TableRows[]): number {
  return chunks.reduce((sum, { rows }) => rows.reduce((bytes, row) => bytes + row.bytes, sum), 0);
}
