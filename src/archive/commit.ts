// Step 5 of archiving: deletes the verified rows and records their archives, in one transaction.

import { isDeepStrictEqual } from "node:util";
import { groupBy } from "../base/collections.js";
import { UsageError } from "../base/errors.js";
import { type ArchiveRecord, insertArchives, recordVerifyResults } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readErasedThrough } from "../catalog/erasures.js";
import { readFilterHolds } from "../catalog/holds.js";
import {
  commitIntents,
  lockOpenIntents,
  type PendingObjectLock,
  recordPendingObjectLocks,
} from "../catalog/intents.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { bypassGuard, shareGlobalLock, tryLockThreads } from "../catalog/locks.js";
import { catalogVersion, migrate } from "../catalog/migrate.js";
import { readThreads, type StatusChange, setStatuses } from "../catalog/threads.js";
import { type Fingerprint, fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { deleteThreads, lockTableDefinitions, refuseUnsafeDeletes, removeUnchanged } from "../checkpoints/delete.js";
import { type Layout, readLayout, refuseSharedIds, TABLE_NAMES, tableOf } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { trimThreads } from "../checkpoints/trim.js";
import type { Context } from "../core/context.js";
import type { ArchiveMode } from "../core/decide-threads.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import type { Sql } from "../db/database.js";
import { isForbiddenByHold } from "../policy/decide.js";
import type { BatchJob } from "./batch.js";
import type { ThreadSnapshot } from "./snapshot.js";

/** A thread whose every row has been read back from the store. Only these are ever committed. */
export interface VerifiedThread {
  snapshot: ThreadSnapshot;
  archive: ArchiveRecord;
  reused: boolean;
}

/** The reasons for a skip that leave the next sweep nothing to do. */
const NO_LONGER_DUE = {
  erased: "it was erased",
  held: "it is under a legal hold",
  taken: "another process dealt with it first",
};

/**
 * The only place, but for an erasure, where rows are deleted: one short READ COMMITTED transaction that also writes the
 * catalog and the journal. Returns the threads that it left whole; all the others are committed.
 */
export function commit(
  context: Context,
  job: BatchJob,
  layout: Layout,
  verified: VerifiedThread[],
): Promise<Skipped[]> {
  const { mode } = job;
  const work = async (tx: Sql): Promise<Skipped[]> => {
    await shareGlobalLock(tx);
    if (mode !== "copy") await refuseIfPaused(tx);
    const reasons = await recheckUnderLocks(tx, job, verified);
    const remaining = (): VerifiedThread[] => verified.filter(({ snapshot }) => !reasons.has(snapshot.threadId));
    if (mode !== "copy") {
      for (const [threadId, reason] of await removeRows(context, tx, layout, remaining())) {
        reasons.set(threadId, reason);
      }
    }
    await recordInCatalog(context, tx, mode, layout, remaining());
    return [...reasons].map(([threadId, reason]) => ({
      ...skipped(threadId, reason),
      leftDue: !Object.values(NO_LONGER_DUE).includes(reason),
    }));
  };
  return context.db.transaction(work, { byIndex: true });
}

/** Locks the threads, and returns why each one that must not be committed is skipped. */
async function recheckUnderLocks(
  sql: Sql,
  { schema, mode, rules, evenIfHeld }: BatchJob,
  verified: VerifiedThread[],
): Promise<Map<string, string>> {
  const threadIds = verified.map(({ snapshot }) => snapshot.threadId);
  const locked = await tryLockThreads(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const openIntents = await lockOpenIntents(sql, keysOf(verified));
  const filters = await readFilterHolds(sql, schema);
  const erasedThrough = await readErasedThrough(
    sql,
    verified.map(({ snapshot }) => snapshot.digest),
  );
  const holdForbids = !evenIfHeld && isForbiddenByHold(mode, rules.retention);
  const reasons = new Map<string, string>();
  for (const { threadId, digest, key, record, header, filterHoldIds } of verified.map(({ snapshot }) => snapshot)) {
    if (!locked.has(threadId)) reasons.set(threadId, "it is in use");
    else if (header.generation <= erasedThrough(digest)) reasons.set(threadId, NO_LONGER_DUE.erased);
    else if (holdForbids && recordOf(threadId).held) reasons.set(threadId, NO_LONGER_DUE.held);
    else if (filters.some(({ id }) => !filterHoldIds.includes(id)))
      reasons.set(threadId, "a new legal hold may cover it");
    else if (recordOf(threadId).epoch !== record.epoch) reasons.set(threadId, NO_LONGER_DUE.taken);
    else if (recordOf(threadId).notedLabels !== record.notedLabels)
      reasons.set(threadId, "it gained a label while it was being archived");
    else if (!openIntents.has(key)) reasons.set(threadId, "its upload expired or was withdrawn");
  }
  return reasons;
}

/** Deletes the rows that still match their fingerprint. Returns why each other thread keeps its rows. */
async function removeRows(
  { settings }: Context,
  sql: Sql,
  layout: Layout,
  verified: VerifiedThread[],
): Promise<Map<string, string>> {
  const keptFor = (reason: string): Map<string, string> =>
    new Map(verified.map(({ snapshot }) => [snapshot.threadId, reason]));
  await lockTableDefinitions(sql, layout);
  await bypassGuard(sql);
  await refuseUnsafeDeletes(sql, layout, settings.allowTriggers);
  // A column added with a default changes every row and no xmin.
  const { tables } = await readLayout(sql, layout.schema);
  if (TABLE_NAMES.some((table) => !isDeepStrictEqual(tables[table].columns, layout.tables[table].columns))) {
    return keptFor("the tables' columns changed while it was being archived");
  }
  const reasons = keptFor("it changed while it was being archived");
  for (const [removal, group] of groupBy(verified, ({ snapshot }) => snapshot.removal)) {
    const fingerprints = new Map(group.map(({ snapshot }) => [snapshot.threadId, snapshot.fingerprint]));
    for (const threadId of await removeUnchanged(
      sql,
      layout,
      fingerprints,
      removal === "history" ? trimThreads : deleteThreads,
    ))
      reasons.delete(threadId);
  }
  return reasons;
}

async function recordInCatalog(
  context: Context,
  sql: Sql,
  mode: ArchiveMode,
  layout: Layout,
  done: VerifiedThread[],
): Promise<void> {
  if (done.length === 0) return;
  const fresh = done.filter(({ reused }) => !reused).map(({ archive }) => archive);
  const rechecked = done.filter(({ reused }) => reused).map(({ archive }) => ({ ...archive, damage: null }));
  const trimmed = done.flatMap(({ snapshot }) => (snapshot.removal === "history" ? snapshot.threadId : []));
  const remainingRows = trimmed.length > 0 ? await fingerprintThreads(sql, layout, trimmed) : undefined;
  const statuses = done.map((thread) =>
    statusAfter(actionOf(mode, thread), thread, remainingRows?.get(thread.snapshot.threadId)),
  );
  const entries = done.map((thread) => journalEntry(actionOf(mode, thread), thread));
  await insertArchives(sql, fresh);
  await recordVerifyResults(sql, rechecked);
  await setStatuses(sql, layout.schema, statuses);
  await appendJournal(sql, context.author, entries);
  await commitIntents(sql, keysOf(done));
  await recordPendingObjectLocks(sql, pendingLocksFor(done));
}

function actionOf(mode: ArchiveMode, { snapshot }: VerifiedThread): ArchiveMode {
  return snapshot.removal === "history" ? "trim" : mode;
}

function statusAfter(
  mode: ArchiveMode,
  { snapshot, archive }: VerifiedThread,
  remainingRows: Fingerprint | undefined,
): StatusChange {
  const statusIfCopied = snapshot.header.needsParent ? snapshot.record.status : "live";
  // Rows that a run in flight added to an archived thread are not a whole newest state: it still needs restoring.
  const statusIfTrimmed = statusIfCopied === "archived" ? "archived" : "trimmed";
  const status = ({ archive: "archived", trim: statusIfTrimmed, forget: "forgotten", copy: statusIfCopied } as const)[
    mode
  ];
  // Rows that a run in flight added to a forgotten thread must not make it restorable again.
  const forgotten = snapshot.record.status === "forgotten" && snapshot.header.needsParent;
  return {
    threadId: snapshot.threadId,
    status: forgotten ? "forgotten" : status,
    generation: archive.generation,
    copied: mode === "copy" ? fingerprintText(snapshot.fingerprint) : remainingRows && fingerprintText(remainingRows),
  };
}

function journalEntry(mode: ArchiveMode, { archive, reused }: VerifiedThread): JournalEntry {
  const { schema, threadId, generation, key, sha256, rows } = archive;
  return { action: mode, thread: { schema, threadId }, details: { generation, key, sha256, rows, reused } };
}

function keysOf(verified: VerifiedThread[]): string[] {
  return verified.map(({ snapshot }) => snapshot.key);
}

/** Finds, before anything is uploaded, what would stop every batch. The commit checks again under its locks. */
export async function checkBeforeArchiving(
  { db, settings }: Context,
  schemas: string[],
  mode: ArchiveMode,
): Promise<Layout[]> {
  const hasCatalog = (await catalogVersion(db)) > 0;
  // An older catalog keeps its pause elsewhere.
  if (hasCatalog) await migrate(db);
  return db.transaction(async (tx) => {
    const layouts: Layout[] = [];
    for (const schema of schemas) {
      const layout = await readLayout(tx, schema);
      await refuseSharedIds(tx, layout);
      // This query throws if the role lacks SELECT, or if row-level security would hide rows.
      await threadsWithRows(tx, layout, []);
      if (mode !== "copy") {
        await requireDeletePrivilege(tx, layout);
        await refuseUnsafeDeletes(tx, layout, settings.allowTriggers);
      }
      layouts.push(layout);
    }
    if (mode !== "copy" && hasCatalog) await refuseIfPaused(tx);
    return layouts;
  });
}

async function requireDeletePrivilege(sql: Sql, layout: Layout): Promise<void> {
  const [denied] = await sql.query<{ name: string; role: string }>(
    "select name, current_user as role from unnest($1::text[]) name where not has_table_privilege(name, 'delete')",
    [TABLE_NAMES.map((table) => tableOf(layout, table))],
  );
  if (denied) {
    throw new UsageError(`The role ${denied.role} may not delete from ${denied.name}`, {
      hint: "Run `coldthread doctor`, which says how to get the grants that it needs.",
      cliHint: "Run `coldthread init --print-sql` for the grants that it needs.",
    });
  }
}

function pendingLocksFor(committed: VerifiedThread[]): PendingObjectLock[] {
  return committed.flatMap(({ snapshot: { lock }, archive: { key, versionId }, reused }) =>
    lock && !reused ? { key, versionId, ...lock } : [],
  );
}
