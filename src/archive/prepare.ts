import { type ArchiveRecord, readCurrentArchives } from "../catalog/archives.js";
import { readErasedThreads, readTombstones } from "../catalog/erasures.js";
import { startedAnew, type ThreadRecord } from "../catalog/threads.js";
import { type Fingerprint, fingerprintThreads } from "../checkpoints/copy-out.js";
import { valuesOf } from "../checkpoints/labels.js";
import { isShallow, type Layout, readSaverMigrations } from "../checkpoints/layout.js";
import { findLateWrites, threadsContinuingArchive } from "../checkpoints/lineage.js";
import { type Judged, judgeThreads, judgeTrims, keysOfFilters } from "../core/judge.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import { indexedMetadata } from "../core/reindex.js";
import type { Sql } from "../db/database.js";
import { databaseTime } from "../db/database.js";
import { type ArchiveHeader, type ArchiveKind, FORMAT_VERSION } from "../format/header.js";
import type { Removal } from "../policy/decide.js";
import { retainUntil } from "../policy/decide.js";
import { isEncryptedKey, newArchiveKey, threadDigest } from "../store/object-names.js";
import type { Lock } from "../store/store.js";
import type { BatchJob } from "./batch.js";

/** A thread as the snapshot saw it, and the archive that is to be made of it. */
export interface Subject {
  threadId: string;
  digest: string;
  record: ThreadRecord;
  /** Null for a copy. */
  removal: Removal | null;
  /** Of the rows that a removal of its history takes. */
  trimmedBytes: number;
  /** The ids of the filter holds that were in force. */
  filtersSeen: string[];
  fingerprint: Fingerprint;
  header: ArchiveHeader;
  key: string;
  /** What its archive is to have once it is committed. */
  lock: Lock | undefined;
  /** Its newest archive, if that may stand for the new one should the rows prove equal. */
  reusable: ArchiveRecord | undefined;
}

/** Judges each thread again inside the snapshot: it may have woken since the scan. */
export async function chooseSubjects(
  sql: Sql,
  layout: Layout,
  job: BatchJob,
  salt: string,
): Promise<{ subjects: Subject[]; skips: Skipped[] }> {
  const { schema } = layout;
  const now = await databaseTime(sql);
  const judged = await judgeThreads(sql, layout, job.threadIds, { ...job, now, allLabels: true });
  const reasons = await reasonsToSkip(sql, layout, job, judged);
  const trims = await judgeTrims(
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

  const subjects = chosen.map(({ facts, labels, record, filterHolds, removal }): Subject => {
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
      filtersSeen: filterHolds.map(({ id }) => id),
      fingerprint,
      header,
      key,
      lock,
      reusable: reusable(previous.get(threadId), header, key),
    };
  });
  return { subjects, skips: [...reasons].map(([threadId, reason]) => skipped(threadId, reason)) };
}

async function reasonsToSkip(sql: Sql, layout: Layout, job: BatchJob, judged: Judged[]): Promise<Map<string, string>> {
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

function reusable(previous: ArchiveRecord | undefined, header: ArchiveHeader, key: string): ArchiveRecord | undefined {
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

function idsOf(judged: Judged[]): string[] {
  return judged.map(({ facts }) => facts.threadId);
}
