import { type ArchiveRecord, readArchives, readStatusTimes, threadsPastRetention } from "../catalog/archives.js";
import { refuseIfPaused } from "../catalog/control.js";
import { readFilterHolds } from "../catalog/holds.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { shareGlobalLock, tryLockThreads } from "../catalog/locks.js";
import { dropStatuses, readThreads, setStatuses, type ThreadRecord } from "../catalog/threads.js";
import { type Fingerprint, fingerprintThreads } from "../checkpoints/copy-out.js";
import { deleteThreads, lockTableDefinitions, refuseUnsafeDeletes, removeUnchanged } from "../checkpoints/delete.js";
import { findLayout, isShallow, type Layout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import type { Context } from "../core/context.js";
import { decideThreads, recordPolicy, rulesOf } from "../core/decide-threads.js";
import { destroyRetired, retireArchives } from "../core/destroy-archives.js";
import { resolveSchemas } from "../core/find-threads.js";
import { readHoldCoverage } from "../core/hold-coverage.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal } from "../core/journal.js";
import { keysOfFilters } from "../core/labels.js";
import { addUnfinishedThread, failed, noUnfinishedThreads, skipped, type UnfinishedThreads } from "../core/outcomes.js";
import { labelArchives } from "../core/reindex.js";
import { databaseTime, type Sql } from "../db/database.js";
import { decideExpiry, type ExpiryDecision, retainedByLabels } from "../policy/decide.js";
import { ruleKeys } from "../policy/labels.js";
import type { Settings } from "../settings/settings.js";
import { forgottenKeyOf } from "../store/layout.js";
import { erasePending } from "./erase-pending.js";
import { writeForgottenMarks } from "./forget.js";
import type { Receipt } from "./receipts.js";

export interface ExpireReport extends UnfinishedThreads {
  dryRun: boolean;
  thenDelete: boolean;
  /** Archives that are past their date and that nothing protects. */
  due: number;
  dueBytes: number;
  /** Of those, the ones destroyed. */
  expired: number;
  /** Threads whose newest state, left in Postgres by a trim, goes with those archives. */
  newestStates: number;
  /** Archives past their date that stay, by cause. */
  kept: Record<"held" | "grace" | "continued", number>;
  /**
   * Of those held, the ones that have no value for a key of a filter hold, or could not be read for a key of a rule.
   */
  unlabelled: number;
  /** Erasures that were waiting: carried out (or ready to be, in a dry run), and still blocked. */
  erasures: { done: number; pending: number };
}

export interface ExpireOptions {
  dryRun?: boolean | undefined;
  signal?: AbortSignal | undefined;
  /** Called for each archive that is past its date. */
  onArchive?: (archive: ArchiveRecord & { verdict: ExpiryDecision }) => Promise<void>;
}

export interface ThreadExpiry {
  record: ThreadRecord;
  /** Oldest first. */
  archives: (ArchiveRecord & { verdict: ExpiryDecision })[];
  /** It is kept only because its labels cannot show that no hold or rule covers it. */
  unlabelled: boolean;
  /** Its live rows are only what a trim left, so they expire with the archive. */
  newestStateExpires: boolean;
}

export interface ArchivesToExpire {
  record: ThreadRecord;
  expiring: ArchiveRecord[];
  /** Oldest first. */
  kept: ArchiveRecord[];
}

export interface ExpiredInCatalog {
  /** The keys of the objects to remove. */
  keys: string[];
  /** Archives that now end a forgotten thread, and need their mark in the store. */
  forgotten: ArchiveRecord[];
}

/** Retries pending erasures. Then destroys archives that are past their date, if `retention.thenDelete` is set. */
export async function expire(context: Context, options: ExpireOptions = {}): Promise<ExpireReport> {
  const { db, settings } = context;
  const { dryRun = false, signal } = options;
  const { thenDelete } = settings.retention;
  const destroying = thenDelete && !dryRun;
  const report: ExpireReport = {
    ...{
      dryRun,
      thenDelete,
      due: 0,
      dueBytes: 0,
      expired: 0,
      newestStates: 0,
      kept: { held: 0, grace: 0, continued: 0 },
    },
    ...{ unlabelled: 0, erasures: { done: 0, pending: 0 }, ...noUnfinishedThreads() },
  };
  await requireCatalog(context);
  if (destroying) {
    await refuseIfPaused(db);
    await claimStore(context);
    await recordPolicy(context);
  }
  for await (const receipt of erasePending(context, dryRun, signal, { trustSweeps: true }))
    countErasure(report, receipt, settings.schema);
  for (const schema of await resolveSchemas(context)) {
    for await (const threadIds of threadsPastRetention(db, schema)) {
      if (signal?.aborted) return report;
      if (destroying) await indexLabelsForRules(context, schema, threadIds);
      const threads = destroying
        ? await destroyDueArchives(context, schema, threadIds, report)
        : await db.transaction((tx) => readThreadExpiries(tx, settings, schema, threadIds), { snapshot: true });
      report.newestStates += threads.filter(({ newestStateExpires }) => newestStateExpires).length;
      for (const { archives } of threads.filter(({ unlabelled }) => unlabelled))
        report.unlabelled += archives.filter(({ verdict }) => verdict === "held").length;
      for (const archive of threads.flatMap(({ archives }) => archives)) {
        if (archive.verdict === "retained") continue;
        if (archive.verdict !== "due") report.kept[archive.verdict]++;
        else {
          report.due++;
          report.dueBytes += archive.storedBytes;
        }
        await options.onArchive?.(archive);
      }
    }
  }
  return report;
}

function countErasure(report: ExpireReport, { outcome, problem, ...receipt }: Receipt, schema: string): void {
  if (!problem) report.erasures.done++;
  else report.erasures.pending++;
  if (outcome !== "failed" || !problem) return;
  addUnfinishedThread(report, receipt.schema ?? schema, {
    result: "failed",
    threadId: receipt.threadId ?? receipt.digest,
    problem,
  });
}

/**
 * Indexes the labels that rules and filter holds need. An archive may contain one that keeps it longer, and that its
 * catalog record does not have yet.
 */
async function indexLabelsForRules(context: Context, schema: string, threadIds: string[]): Promise<void> {
  const keys = [
    ...new Set([...ruleKeys(context.settings.policy), ...keysOfFilters(await readFilterHolds(context.db, schema))]),
  ];
  if (keys.length > 0)
    await labelArchives(context, { schemas: [schema], threadIds, lacking: keys }, keys, { skipDamaged: true });
}

/** Removes the archives from the catalog before the store, so that the catalog never points at a missing object. */
async function destroyDueArchives(
  context: Context,
  schema: string,
  threadIds: string[],
  report: ExpireReport,
): Promise<ThreadExpiry[]> {
  const { db, settings, author } = context;
  const { threads, keys, forgotten } = await db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await refuseIfPaused(tx);
    const locked = await tryLockThreads(tx, schema, threadIds);
    for (const id of threadIds) if (!locked.has(id)) addUnfinishedThread(report, schema, skipped(id, "it is in use"));
    const layout = await findLayout(tx, schema);
    // The fingerprints come before the decision, so that any write from here on keeps its thread.
    const fingerprints = layout ? await fingerprintThreads(tx, layout, [...locked]) : new Map<string, Fingerprint>();
    const expiries = await readThreadExpiries(tx, settings, schema, [...locked]);
    const newestStates = new Map(
      [...fingerprints].filter(([id]) =>
        expiries.some(({ record, newestStateExpires }) => newestStateExpires && record.threadId === id),
      ),
    );
    const removed = layout && newestStates.size > 0 ? await deleteNewestStates(tx, settings, layout, newestStates) : [];
    const hasChanged = (id: string): boolean => newestStates.has(id) && !removed.includes(id);
    for (const id of newestStates.keys())
      if (hasChanged(id)) addUnfinishedThread(report, schema, skipped(id, "it is in use"));
    const threads = expiries.filter(({ record }) => !hasChanged(record.threadId));
    const toExpire = threads.map(({ record, archives }) => ({
      record,
      expiring: archives.filter(({ verdict }) => verdict === "due"),
      kept: archives.filter(({ verdict }) => verdict !== "due"),
    }));
    const entries = toExpire.flatMap((thread) => expiryEntries(thread, removed.includes(thread.record.threadId)));
    await appendJournal(tx, author, entries);
    return { threads, ...(await expireInCatalog(tx, schema, toExpire)) };
  });
  if (keys.length === 0) return threads;
  // A rebuild that learnt of the expiry, and found no mark, would give the older generation back to its user.
  await writeForgottenMarks(context, db, forgotten);
  // The journal reaches the store first, so that a rebuild from an old backup can learn why the objects are gone.
  await publishJournal(context);
  const errors = await destroyRetired(context, keys);
  for (const { threadId, key, verdict } of threads.flatMap(({ archives }) => archives)) {
    if (errors.has(key)) addUnfinishedThread(report, schema, failed(threadId, errors.get(key)));
    else report.expired += Number(verdict === "due");
  }
  return threads;
}

/** `kept` tells a rebuild that these earlier archives did not end with this one, even if it once superseded them. */
function expiryEntries({ expiring, kept }: ArchivesToExpire, newestState: boolean): JournalEntry[] {
  return expiring.map(({ schema, threadId, generation, key, retainUntil }) => {
    const earlier = kept.filter((archive) => archive.generation < generation).map((archive) => archive.key);
    const extras = { ...(newestState && { newestState }), ...(earlier.length > 0 && { kept: earlier }) };
    return { action: "expire", thread: { schema, threadId }, details: { generation, key, retainUntil, ...extras } };
  });
}

/** Removes archives from the catalog, and marks their objects for clean-up. The caller has each thread's lock. */
export async function expireInCatalog(
  sql: Sql,
  schema: string,
  threads: ArchivesToExpire[],
): Promise<ExpiredInCatalog> {
  const affected = threads.filter(({ expiring }) => expiring.length > 0);
  const expiring = affected.flatMap((thread) => thread.expiring);
  const marks = expiring.map(({ key }) => forgottenKeyOf(key));
  const keys = await retireArchives(sql, expiring, marks);
  await dropStatuses(
    sql,
    schema,
    affected.filter(({ kept }) => kept.length === 0).map(({ record }) => record.threadId),
  );
  const forgotten = affected.flatMap(archiveToMarkForgotten);
  await setStatuses(
    sql,
    schema,
    forgotten.map(({ threadId, generation }) => ({ threadId, generation, status: "forgotten" })),
  );
  return { keys, forgotten };
}

/** An older generation that outlasts the current one is kept for auditors: a returning user must not be given it. */
function archiveToMarkForgotten({ record, expiring, kept }: ArchivesToExpire): ArchiveRecord[] {
  return expiring.some(({ generation }) => generation === record.generation) ? kept.slice(-1) : [];
}

async function deleteNewestStates(
  sql: Sql,
  settings: Settings,
  layout: Layout,
  expected: Map<string, Fingerprint>,
): Promise<string[]> {
  await lockTableDefinitions(sql, layout);
  await refuseUnsafeDeletes(sql, layout, settings.allowTriggers);
  return removeUnchanged(sql, layout, expected, deleteThreads);
}

/** Decides for every archive of these threads whether it expires. A dry run decides here too, so the two agree. */
export async function readThreadExpiries(
  sql: Sql,
  settings: Settings,
  schema: string,
  threadIds: string[],
): Promise<ThreadExpiry[]> {
  const now = await databaseTime(sql);
  const layout = await findLayout(sql, schema);
  const archives = await readArchives(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const statusTimes = await readStatusTimes(sql, schema, threadIds);
  const holdCoverageOf = await readHoldCoverage(
    sql,
    settings,
    { schema, layout, hasCatalog: true },
    threadIds,
    archives,
  );
  const current = archives.filter(({ threadId, generation }) => recordOf(threadId).generation === generation);
  const continued = layout ? await threadsContinuedLive(sql, layout, current, recordOf) : new Set<string>();
  const untouched = layout
    ? await untouchedSinceTrim(
        sql,
        settings,
        layout,
        current.filter(({ threadId }) => recordOf(threadId).status === "trimmed"),
        now,
      )
    : new Set();

  return threadIds.map((threadId) => {
    const record = recordOf(threadId);
    const { holds, undecided, labels } = holdCoverageOf(threadId);
    const unlabelled = holds.length === 0 && (undecided.length > 0 || labels.unread.length > 0);
    const threadArchives = archives
      .filter((archive) => archive.threadId === threadId)
      .map((archive) => ({
        ...archive,
        retainUntil: retainedByLabels(archive, { schema, threadId, labels: labels.labels }, settings),
      }));
    const expiryStatus = {
      held: holds.length > 0 || unlabelled,
      current:
        record.generation === null ? null : { generation: record.generation, since: statusTimes.get(threadId) ?? now },
      continuedLive: continued.has(threadId) && !untouched.has(threadId),
    };
    const decisions = decideExpiry(threadArchives, expiryStatus, settings.retention.grace, now);
    return {
      record,
      unlabelled,
      newestStateExpires: untouched.has(threadId) && decisions.get(record.generation ?? 0) === "due",
      archives: threadArchives.map((archive) => ({
        ...archive,
        verdict: decisions.get(archive.generation) ?? "retained",
      })),
    };
  });
}

/** The trimmed threads that nobody has written to since, and that the policy would archive if they had a wrapper. */
async function untouchedSinceTrim(
  sql: Sql,
  settings: Settings,
  layout: Layout,
  archives: ArchiveRecord[],
  now: Date,
): Promise<Set<string>> {
  if (archives.length === 0) return new Set();
  const threadIds = archives.map(({ threadId }) => threadId);
  const rules = rulesOf({ ...settings, policy: { ...settings.policy, trim: "never" } });
  const decided = await decideThreads(sql, layout, threadIds, { rules, choice: { remove: "whole" }, now });
  const untouched = decided.filter(({ unchanged, decision }) => unchanged && decision.action === "archive");
  return new Set(untouched.map(({ facts }) => facts.threadId));
}

/** The threads whose live rows continue their archive. Rows count unless they are known to be another conversation. */
async function threadsContinuedLive(
  sql: Sql,
  layout: Layout,
  current: ArchiveRecord[],
  recordOf: (threadId: string) => ThreadRecord,
): Promise<Set<string>> {
  const live = await threadsWithRows(
    sql,
    layout,
    current.map(({ threadId }) => threadId),
  );
  const removedWhole = current.filter(
    ({ threadId }) => live.has(threadId) && ["archived", "forgotten"].includes(recordOf(threadId).status),
  );
  if (isShallow(layout.tables)) return live;
  const continuing = await threadsContinuingArchive(sql, layout, removedWhole);
  for (const { threadId } of removedWhole) if (!continuing.has(threadId)) live.delete(threadId);
  return live;
}
