import { type ArchiveRecord, readCurrentArchives } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readErasedThreads, readTombstones } from "../catalog/erasures.js";
import { INTENT_HOURS, recordIntents } from "../catalog/intents.js";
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
import { databaseTime, type Sql } from "../db/database.js";
import { keyringOf } from "../format/age.js";
import { writeArchive } from "../format/archive.js";
import { type ArchiveHeader, type ArchiveKind, FORMAT_VERSION, MAX_MEMBER_BYTES } from "../format/header.js";
import { type Removal, retainUntil } from "../policy/decide.js";
import { isEncryptedKey, newArchiveKey, threadDigest } from "../store/object-names.js";
import type { Lock, Upload } from "../store/store.js";
import { type BatchJob, Throttle } from "./batch.js";

/** A thread as the snapshot saw it, and the archive that is to be made of it. */
export interface ThreadSnapshot {
  threadId: string;
  digest: string;
  record: ThreadRecord;
  /** Null for a copy. */
  removal: Removal | null;
  /** Of the rows that a removal of its history takes. */
  trimmedBytes: number;
  /** The ids of the filter holds that were in force. */
  filterHoldIds: string[];
  fingerprint: Fingerprint;
  header: ArchiveHeader;
  key: string;
  /** What its archive is to have once it is committed. */
  lock: Lock | undefined;
  /** Its newest archive, if that may stand for the new one should the rows prove equal. */
  reusable: ArchiveRecord | undefined;
}

/** Judges each thread again inside the snapshot: it may have woken since the scan. */
export async function snapshotThreads(
  sql: Sql,
  layout: Layout,
  job: BatchJob,
  salt: string,
): Promise<{ subjects: ThreadSnapshot[]; skips: Skipped[] }> {
  const { schema } = layout;
  const now = await databaseTime(sql);
  const judged = await decideThreads(sql, layout, job.threadIds, { ...job, now, allLabels: true });
  const reasons = await reasonsToSkip(sql, layout, job, judged);
  const trims = await decideTrims(
    sql,
    layout,
    judged.filter(({ facts }) => !reasons.has(facts.threadId)),
  );
  for (const [threadId, trim] of trims) if ("reason" in trim) reasons.set(threadId, trim.reason);
  const chosen = judged.filter(({ facts }) => !reasons.has(facts.threadId));
  const fingerprints = await fingerprintThreads(sql, layout, idsOf(chosen));
  const migrations = await readSaverMigrations(sql, schema);
  const previous = await readCurrentArchives(sql, schema, idsOf(chosen.filter(({ record }) => record.generation)));
  const continuing = await threadsContinuingArchive(sql, layout, [...previous.values()]);
  // A new chat's first writes may have been archived as late ones of the forgotten chat. They must not drag it along.
  for (const { threadId, status } of chosen.map(({ record }) => record)) {
    if (status === "forgotten" && (await startedAnew(sql, schema, threadId))) continuing.delete(threadId);
  }

  const digestOf = (threadId: string): string => threadDigest(salt, schema, threadId);
  const tombstones = await readTombstones(sql, idsOf(chosen).map(digestOf));

  const subjects = chosen.map(({ facts, labels, record, filterHolds, removal }): ThreadSnapshot => {
    const { threadId } = facts;
    const digest = digestOf(threadId);
    const fingerprint = fingerprints.get(threadId);
    if (!fingerprint) throw new Error("A thread that the snapshot has surveyed has no fingerprint");
    const continues = isShallow(layout.tables) ? record.status === "live" : continuing.has(threadId);
    const generation = Math.max(record.newestGeneration, tombstones.get(digest)?.throughGeneration ?? 0) + 1;
    const header: ArchiveHeader = {
      format: "coldthread",
      version: FORMAT_VERSION,
      threadId,
      schema,
      generation,
      parent: continues ? record.generation : null,
      needsParent: continues && record.status !== "live",
      kind: kindOf(removal, record.newestGeneration === 0 || continues),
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
  return { subjects, skips: [...reasons].map(([threadId, reason]) => skipped(threadId, reason)) };
}

async function reasonsToSkip(
  sql: Sql,
  layout: Layout,
  job: BatchJob,
  judged: DecidedThread[],
): Promise<Map<string, string>> {
  const reasons = new Map(job.threadIds.map((threadId) => [threadId, "it has no rows"]));
  for (const { facts, decision } of judged) {
    if (decision.action === "archive") reasons.delete(facts.threadId);
    else reasons.set(facts.threadId, decision.reason);
  }
  const unknown = judged.filter(({ record }) => record.epoch === 0).map(({ facts }) => facts.threadId);
  for (const [threadId, lateness] of await findLateWrites(
    sql,
    layout,
    await readErasedThreads(sql, layout.schema, unknown),
  )) {
    if (lateness === "late" || job.mode !== "copy")
      reasons.set(threadId, "it was erased, and these rows are to follow");
  }
  return reasons;
}

function kindOf(removal: Removal | null, sameConversation: boolean): ArchiveKind {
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

function idsOf(judged: DecidedThread[]): string[] {
  return judged.map(({ facts }) => facts.threadId);
}

/** A thread whose rows have all been read and packed. Its object does not exist yet. */
export interface PackedThread {
  snapshot: ThreadSnapshot;
  upload: Upload;
  summary: Awaited<ReturnType<typeof writeArchive>>;
}

export async function pack(
  context: Context,
  subject: ThreadSnapshot,
  rows: AsyncIterable<TableRows> | Iterable<TableRows>,
  bytes: number,
): Promise<PackedThread> {
  const keyring = await keyringOf(context.settings);
  const upload = (await context.store()).upload(subject.key, 2 * bytes, { lock: lockAtUpload(subject) });
  try {
    return {
      snapshot: subject,
      upload,
      summary: await writeArchive(subject.header, rows, (chunk) => upload.write(chunk), bytes, { keyring }),
    };
  } catch (error) {
    await upload.abort();
    throw error;
  }
}

function lockAtUpload({ lock, header }: ThreadSnapshot): Lock | undefined {
  const intentEnds = Date.parse(header.archivedAt) + INTENT_HOURS * 3_600_000;
  return lock && { mode: lock.mode, until: new Date(Math.min(lock.until.getTime(), intentEnds)) };
}

interface BatchSnapshot {
  layout: Layout;
  skips: Skipped[];
  threads: { subject: ThreadSnapshot; pack(): Promise<PackedThread> }[];
}

/** Sizes are estimates: compressed jsonb grows when it is read. */
const BUFFER_SLACK = 3;

/**
 * Reads a batch in one REPEATABLE READ transaction. Several threads are held in memory, so that the transaction is
 * over before the store is touched. A thread on its own may be of any size, so it is packed as it streams.
 * `intents` is filled as they are written, since they need settling even when this throws.
 */
export function takeSnapshot(context: Context, job: BatchJob, salt: string, intents: string[]): Promise<BatchSnapshot> {
  const { db, settings } = context;
  const streaming = job.threadIds.length === 1;
  const options = { snapshot: true, byIndex: true, ...(streaming && streamingTimeouts(settings, job.bytes)) };
  return db.transaction(async (tx) => {
    if (job.mode !== "copy") await refuseIfPaused(tx);
    const layout = await readLayout(tx, job.schema);
    const { subjects, skips } = await snapshotThreads(tx, layout, job, salt);
    const [first] = subjects;
    if (!first) return { layout, skips, threads: [] };

    // On another connection, while this one lives: a failover that loses these rows then loses the intents too.
    intents.push(...subjects.map((subject) => subject.key));
    await recordIntents(db, intents);

    if (streaming) {
      const rows = throttled(
        streamThread(tx, layout, first.threadId, MAX_MEMBER_BYTES),
        new Throttle(settings.limits.bytesPerSecond),
      );
      const packed = await pack(context, first, rows, job.bytes);
      return { layout, skips, threads: [{ subject: first, pack: async () => packed }] };
    }
    const threadIds = subjects.map((subject) => subject.threadId);
    const limit = BUFFER_SLACK * Math.max(job.bytes, settings.limits.batchBytes);
    const buffered = await bufferThreads(tx, layout, threadIds, limit);
    const packBuffered = (subject: ThreadSnapshot): Promise<PackedThread> => {
      const runs = buffered.get(subject.threadId) ?? [];
      buffered.delete(subject.threadId);
      return pack(context, subject, runs, bytesOf(runs));
    };
    return { layout, skips, threads: subjects.map((subject) => ({ subject, pack: () => packBuffered(subject) })) };
  }, options);
}

async function* throttled(runs: AsyncIterable<TableRows>, throttle: Throttle): AsyncGenerator<TableRows> {
  for await (const run of runs) {
    await throttle.take(bytesOf([run]));
    yield run;
  }
}

function bytesOf(runs: TableRows[]): number {
  return runs.reduce((sum, { rows }) => rows.reduce((bytes, row) => bytes + row.bytes, sum), 0);
}
