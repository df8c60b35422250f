import { isDeepStrictEqual } from "node:util";
import { groupBy } from "../base/collections.js";
import { insertArchives, recordVerifyResults } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readTombstones } from "../catalog/erasures.js";
import { readFilterHolds } from "../catalog/holds.js";
import { commitIntents, lockOpenIntents, recordPendingObjectLocks } from "../catalog/intents.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { bypassGuard, shareGlobalLock, tryLockThreads } from "../catalog/locks.js";
import { readThreads, type StatusChange, setStatuses } from "../catalog/threads.js";
import { type Fingerprint, fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { deleteThreads, lockTableDefinitions, refuseUnsafeDeletes, removeUnchanged } from "../checkpoints/delete.js";
import { type Layout, readLayout, TABLE_NAMES } from "../checkpoints/layout.js";
import { trimThreads } from "../checkpoints/trim.js";
import type { Context } from "../core/context.js";
import type { Mode } from "../core/judge.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import type { Sql } from "../db/database.js";
import { isForbiddenByHold } from "../policy/decide.js";
import type { BatchJob } from "./batch.js";
import type { Verified } from "./upload.js";
import { locksOwedFor } from "./upload.js";

/**
 * The only place, but for an erasure, where rows are deleted: one short READ COMMITTED transaction that also writes the catalog and the
 * journal. Returns the threads that it left whole; all the others are committed.
 */
export function commit(context: Context, job: BatchJob, layout: Layout, verified: Verified[]): Promise<Skipped[]> {
  const { mode } = job;
  const work = async (tx: Sql): Promise<Skipped[]> => {
    await shareGlobalLock(tx);
    if (mode !== "copy") await refuseIfPaused(tx);
    const reasons = await obstacles(tx, job, verified);
    const unobstructed = (): Verified[] => verified.filter(({ subject }) => !reasons.has(subject.threadId));
    if (mode !== "copy") {
      for (const [threadId, reason] of await removeRows(context, tx, layout, unobstructed())) {
        reasons.set(threadId, reason);
      }
    }
    await record(context, tx, mode, layout, unobstructed());
    return [...reasons].map(([threadId, reason]) => skipped(threadId, reason));
  };
  return context.db.transaction(work, { byIndex: true });
}

async function obstacles(
  sql: Sql,
  { schema, mode, rules, evenIfHeld }: BatchJob,
  verified: Verified[],
): Promise<Map<string, string>> {
  const threadIds = verified.map(({ subject }) => subject.threadId);
  const locked = await tryLockThreads(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const open = await lockOpenIntents(sql, keysOf(verified));
  const filters = await readFilterHolds(sql, schema);
  const tombstones = await readTombstones(
    sql,
    verified.map(({ subject }) => subject.digest),
  );
  const frozen = !evenIfHeld && isForbiddenByHold(mode, rules.retention);
  const reasons = new Map<string, string>();
  for (const { threadId, digest, key, record, header, filtersSeen } of verified.map(({ subject }) => subject)) {
    if (!locked.has(threadId)) reasons.set(threadId, "it is in use");
    else if (header.generation <= (tombstones.get(digest)?.throughGeneration ?? 0))
      reasons.set(threadId, "it was erased");
    else if (frozen && recordOf(threadId).held) reasons.set(threadId, "it is under a legal hold");
    else if (filters.some(({ id }) => !filtersSeen.includes(id)))
      reasons.set(threadId, "a new legal hold may cover it");
    else if (recordOf(threadId).epoch !== record.epoch) reasons.set(threadId, "another process dealt with it first");
    else if (recordOf(threadId).notedLabels !== record.notedLabels)
      reasons.set(threadId, "it gained a label while it was being archived");
    else if (!open.has(key)) reasons.set(threadId, "its upload expired or was withdrawn");
  }
  return reasons;
}

/** Returns why each thread that keeps its rows does so. */
async function removeRows(
  { settings }: Context,
  sql: Sql,
  layout: Layout,
  verified: Verified[],
): Promise<Map<string, string>> {
  const keptFor = (reason: string): Map<string, string> =>
    new Map(verified.map(({ subject }) => [subject.threadId, reason]));
  await lockTableDefinitions(sql, layout);
  await bypassGuard(sql);
  await refuseUnsafeDeletes(sql, layout, settings.allowTriggers);
  // A column added with a default changes every row and no xmin.
  const { tables } = await readLayout(sql, layout.schema);
  if (TABLE_NAMES.some((table) => !isDeepStrictEqual(tables[table].columns, layout.tables[table].columns))) {
    return keptFor("the tables' columns changed while it was being archived");
  }
  const reasons = keptFor("it changed while it was being archived");
  for (const [removal, group] of groupBy(verified, ({ subject }) => subject.removal)) {
    const own = new Map(group.map(({ subject }) => [subject.threadId, subject.fingerprint]));
    for (const threadId of await removeUnchanged(sql, layout, own, removal === "history" ? trimThreads : deleteThreads))
      reasons.delete(threadId);
  }
  return reasons;
}

async function record(context: Context, sql: Sql, mode: Mode, layout: Layout, done: Verified[]): Promise<void> {
  if (done.length === 0) return;
  const fresh = done.filter(({ reused }) => !reused).map(({ archive }) => archive);
  const rechecked = done.filter(({ reused }) => reused).map(({ archive }) => ({ ...archive, damage: null }));
  const trimmed = done.flatMap(({ subject }) => (subject.removal === "history" ? subject.threadId : []));
  const left = trimmed.length > 0 ? await fingerprintThreads(sql, layout, trimmed) : undefined;
  const statuses = done.map((thread) =>
    statusAfter(actionOf(mode, thread), thread, left?.get(thread.subject.threadId)),
  );
  const entries = done.map((thread) => journalEntry(actionOf(mode, thread), thread));
  await insertArchives(sql, fresh);
  await recordVerifyResults(sql, rechecked);
  await setStatuses(sql, layout.schema, statuses);
  await appendJournal(sql, context.author, entries);
  await commitIntents(sql, keysOf(done));
  await recordPendingObjectLocks(sql, locksOwedFor(done));
}

function actionOf(mode: Mode, { subject }: Verified): Mode {
  return subject.removal === "history" ? "trim" : mode;
}

function statusAfter(mode: Mode, { subject, archive }: Verified, left: Fingerprint | undefined): StatusChange {
  const copied = subject.header.needsParent ? subject.record.status : "live";
  // What a run in flight added to an archived thread is no whole newest state: the rest is still to be put back.
  const trimmed = copied === "archived" ? "archived" : "trimmed";
  const status = ({ archive: "archived", trim: trimmed, forget: "forgotten", copy: copied } as const)[mode];
  // What a run in flight added to a forgotten conversation must not bring it back.
  const forgotten = subject.record.status === "forgotten" && subject.header.needsParent;
  return {
    threadId: subject.threadId,
    status: forgotten ? "forgotten" : status,
    generation: archive.generation,
    copied: mode === "copy" ? fingerprintText(subject.fingerprint) : left && fingerprintText(left),
  };
}

function journalEntry(mode: Mode, { archive, reused }: Verified): JournalEntry {
  const { schema, threadId, generation, key, sha256, rows } = archive;
  return { action: mode, thread: { schema, threadId }, details: { generation, key, sha256, rows, reused } };
}

function keysOf(verified: Verified[]): string[] {
  return verified.map(({ subject }) => subject.key);
}
