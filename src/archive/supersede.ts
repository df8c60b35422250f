// A returning user's new archive repeats the earlier ones. This destroys those whose every row it has, after folding
// into it the parents that it needs. A fold keeps its generation, so the thread's status, its forgotten mark and the
// parent that a batch in progress has chosen all stay right.

import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { chunksOf, groupBy } from "../base/collections.js";
import { forLog, KeyError, NotReadyError, UsageError } from "../base/errors.js";
import { type ArchiveRecord, insertArchives, isPlaceholder, readArchives } from "../catalog/archives.js";
import { readPause } from "../catalog/control.js";
import { commitIntents, lockOpenIntents, markUploadsEnded, recordIntents, resolveIntents } from "../catalog/intents.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { shareGlobalLock, tryLockThreads } from "../catalog/locks.js";
import { readLastRun } from "../catalog/runs.js";
import { readThreads } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { earliest } from "../checkpoints/lineage.js";
import type { Context } from "../core/context.js";
import { destroyRetired, retireArchives } from "../core/destroy-archives.js";
import { removeLeftovers } from "../core/finish-uploads.js";
import { readHoldCoverage } from "../core/hold-coverage.js";
import { publishJournal } from "../core/journal.js";
import { requireOwnStore } from "../core/ownership.js";
import { generationInKey } from "../core/read-archive.js";
import { databaseTime, type Sql, storableIds } from "../db/database.js";
import { keyringOf } from "../format/age.js";
import type { ArchiveHeader } from "../format/header.js";
import { hasLabels } from "../policy/labels.js";
import {
  forgottenKeyOf,
  isEncryptedKey,
  newArchiveKey,
  parseSetAsideKey,
  parseThreadKey,
  threadPrefix,
} from "../store/layout.js";
import type { ArchiveOutcome, BatchJob } from "./batch.js";
import { type Fold, RowHashes, writeFold } from "./fold.js";

const THREADS_PER_COMMIT = 100;
const THREADS_AT_ONCE = 8;
/** A fold has all of its sources open at once. A longer chain takes several rounds. */
const MAX_SOURCES = 4;

/** A thread's archives as the catalog had them. Nothing is committed unless it still has exactly these. */
interface Generations {
  threadId: string;
  newest: ArchiveRecord;
  /** Newest first. */
  older: ArchiveRecord[];
}

/** What the rows have shown. */
interface Comparison extends Generations {
  /** Every row of these is in `fold`, or without one in `newest`. With a fold, `newest` is among them. */
  superseded: ArchiveRecord[];
  fold: Fold | undefined;
}

interface Proven extends Comparison {
  /** The archive that stays. It has just been read whole. */
  successor: ArchiveRecord;
}

type SweepChoices = Pick<BatchJob, "mode" | "schema" | "rules">;

/** Never throws. A thread's first archive costs nothing here. */
export async function supersedeAfterBatch(context: Context, job: BatchJob, outcomes: ArchiveOutcome[]): Promise<void> {
  const returned = outcomes.flatMap((it) => (it.result === "archived" && it.generation > 1 ? it.threadId : []));
  if (maySupersede(job)) await supersede(context, job.schema, returned);
}

/**
 * For the start of a sweep: finishes what a killed process, a hold or a pause kept the sweeps since the last whole one
 * from doing. Named threads are looked at however old their archives are.
 */
export async function supersedeLeftOver(
  context: Context,
  sweep: SweepChoices,
  named: string[] | undefined,
  signal: AbortSignal,
): Promise<void> {
  if (!maySupersede(sweep)) return;
  const since = named ? undefined : (await readLastRun(context.db, "successful"))?.startedAt;
  const rows = await context.db.query<{ id: string }>(
    `select distinct thread_id as id from coldthread.archives a
      where schema_name = $1 and generation > 1 and archived_at >= $2 and ($3::text[] is null or thread_id = any($3))
        and exists (select from coldthread.archives
          where schema_name = $1 and thread_id = a.thread_id and generation < a.generation)`,
    [sweep.schema, since ?? "-infinity", named ? storableIds(named) : null],
  );
  const threadIds = rows.map(({ id }) => id);
  await supersede(context, sweep.schema, threadIds, signal);
}

/** A copy deletes nothing, and a user waits for `forget`. Under Object Lock a fold would only add to what must stay. */
function maySupersede({ mode, rules }: SweepChoices): boolean {
  return (mode === "archive" || mode === "trim") && rules.retention.objectLock === "off";
}

/** Whatever stops it leaves a thread with more archives than it needs, and nothing worse. So it only logs a failure. */
async function supersede(context: Context, schema: string, threadIds: string[], signal?: AbortSignal): Promise<void> {
  for (let page of chunksOf(threadIds, THREADS_PER_COMMIT)) {
    while (page.length > 0 && !signal?.aborted)
      page = (await runSteps(context, schema, page).catch(keepAll(context))) ?? [];
  }
}

/** Returns the threads whose chain of parents is shorter now, but was too long for one fold. */
async function runSteps(context: Context, schema: string, threadIds: string[]): Promise<string[]> {
  const { db } = context;
  const forEach = async <In, Out>(items: In[], step: (item: In) => Promise<Out | undefined>): Promise<Out[]> =>
    (await pLimit(THREADS_AT_ONCE).map(items, (item) => step(item).catch(keepAll(context)))).flatMap((it) => it ?? []);

  // 1. Choose the threads that have several archives, and that nothing protects.
  const chosen = await db.transaction((tx) => readUnprotected(context, tx, schema, threadIds), { snapshot: true });
  if (chosen.length === 0) return [];

  // 2. Read their archives, and compare the rows.
  const ownedSince = await readOwnedSince(db);
  const compared = await forEach(chosen, (thread) => compareGenerations(context, thread, ownedSince));
  if (compared.length === 0) return [];

  const foldKeys = foldKeysOf(compared);
  // A fold that failed on its way to the store may still appear there. Any other is over, and no erasure need wait for it.
  const mayStillLand = new Set<string>();
  const upload = async (fold: Fold): Promise<ArchiveRecord> => {
    mayStillLand.add(fold.key);
    const written = await writeFold(context, fold);
    mayStillLand.delete(fold.key);
    return written;
  };
  try {
    // 3. Write each fold under an intent, and read it back.
    const intended = foldKeys.length > 0 ? await recordFoldIntents(context, schema, compared) : compared;
    const proven = await forEach(intended, async (thread): Promise<Proven> => {
      return { ...thread, successor: thread.fold ? await upload(thread.fold) : thread.newest };
    });

    // 4. Commit. One transaction checks each thread again under its lock, and writes the catalog and the journal.
    await requireOwnStore(context);
    const { committed, keys } = await db.transaction((tx) => commit(context, tx, schema, proven));
    if (keys.length === 0) return [];

    // 5. Destroy the objects, once the store's journal can tell a rebuild why they are gone.
    await publishJournal(context);
    const [error] = (await destroyRetired(context, keys)).values();
    if (error) context.log.warn({ error: forLog(error) }, "Left superseded archives for a later clean-up");
    return committed.filter(({ fold }) => fold?.sources.length === MAX_SOURCES).map(({ threadId }) => threadId);
  } finally {
    if (foldKeys.length > 0) await removeUnusedFolds(context, foldKeys, mayStillLand);
  }
}

async function removeUnusedFolds(context: Context, keys: string[], mayStillLand: Set<string>): Promise<void> {
  const intents = await resolveIntents(context.db, keys);
  const ended = [...intents.doomed].filter((key) => !mayStillLand.has(key));
  await markUploadsEnded(context.db, ended);
  await removeLeftovers(context, intents, { final: false });
}

function keepAll({ log }: Context): (error: unknown) => undefined {
  return (error) => {
    // An archive under a retired key, or in cold storage, is no fault.
    if (!(error instanceof KeyError || error instanceof NotReadyError))
      log.warn({ error: forLog(error) }, "Some earlier generations could not be superseded, and stay");
    return undefined;
  };
}

/** Those of the threads whose older archives may be destroyed, as far as the catalog knows. */
async function readUnprotected(
  { settings }: Context,
  sql: Sql,
  schema: string,
  threadIds: string[],
): Promise<Generations[]> {
  if (await readPause(sql)) return [];
  const archives = await readArchives(sql, schema, threadIds);
  const recordOf = await readThreads(sql, schema, threadIds);
  const source = { schema, layout: await findLayout(sql, schema), hasCatalog: true };
  const holdCoverageOf = await readHoldCoverage(sql, settings, source, threadIds, archives);
  const inUse = await threadsHeldOrExported(sql, schema, threadIds);
  return [...groupBy(archives, ({ threadId }) => threadId)].flatMap(([threadId, own]) => {
    const [newest, ...older] = own.toReversed();
    const { status, generation } = recordOf(threadId);
    const { holds, undecided } = holdCoverageOf(threadId);
    if (holds.length + undecided.length > 0 || inUse.has(threadId)) return [];
    // An archive with no root checkpoint has only late writes, and says nothing of where its conversation ends.
    if (!newest || older.length === 0 || newest.headCheckpointId === null) return [];
    if (status === "forgotten" || generation !== newest.generation || !isAsWritten(newest)) return [];
    return { threadId, newest, older };
  });
}

/**
 * The threads with an object that the store holds for a case, or that an export may be copying: it does so just after
 * its journal entry, and cannot start a thread again.
 */
async function threadsHeldOrExported(sql: Sql, schema: string, threadIds: string[]): Promise<Set<string>> {
  const rows = await sql.query<{ id: string }>(
    `select wanted as id from unnest($2::text[]) wanted
      where exists (select from coldthread.archives where schema_name = $1 and thread_id = wanted and legal_hold)
        or exists (select from coldthread.journal where thread_digest = coldthread.thread_digest($1, wanted)
          and action = 'export' and at > now() - interval '1 hour')`,
    [schema, threadIds],
  );
  return new Set(rows.map(({ id }) => id));
}

/**
 * A database that took the store over may be a clone, and so may one that seems only to have crashed or failed over.
 * The original then still needs the archives from before.
 */
async function readOwnedSince(sql: Sql): Promise<Date | null> {
  const [entry] = await sql.query<{ at: Date | null }>(
    `select greatest(max(at), (select continuous_since from coldthread.control)) as at
      from coldthread.journal where thread_digest is null and action = 'take over'`,
  );
  return entry?.at ?? null;
}

/** False for a record that a rebuild had to renumber or make up, since the archives' own links do not lead to it. */
function isAsWritten(archive: ArchiveRecord): boolean {
  return !isPlaceholder(archive) && generationInKey(archive) === archive.generation;
}

/** Undefined if every archive must stay. */
async function compareGenerations(
  context: Context,
  thread: Generations,
  ownedSince: Date | null,
): Promise<Comparison | undefined> {
  const { newest, older } = thread;
  const candidates = older.filter(
    (archive) => (ownedSince === null || archive.archivedAt > ownedSince) && recordAllowsSuperseding(archive, newest),
  );
  const mayDestroy = candidates.length > 0 && (await openStoreCheck(context, thread));
  if (!mayDestroy) return undefined;
  const encrypts = (await keyringOf(context.settings)).recipients.length > 0;
  const mayFold = encrypts === isEncryptedKey(newest.key) && (await mayDestroy(newest));
  if (newest.needsParent && !mayFold) return undefined;

  // A restore loads `sources`, whose rows are `rows`, and then the generation `needed`.
  const sources = [newest];
  let rows: RowHashes | undefined;
  let needed = neededParent(newest);
  const superseded: ArchiveRecord[] = [];
  /** The generations that an archive which stays continues. */
  const continued = new Set<number | null>();
  const supersedes = async (archive: ArchiveRecord): Promise<boolean> => {
    const isNeeded = archive.generation === needed;
    if (!candidates.includes(archive) || continued.has(archive.generation)) return false;
    if (isNeeded ? sources.length === MAX_SOURCES || lacksLabelKeys(archive, newest) : beginsBefore(archive, sources))
      return false;
    if (!(await mayDestroy(archive))) return false;
    rows ??= await RowHashes.read(context, newest);
    const own = await RowHashes.read(context, archive).catch(keepAll(context));
    if (!own || !(isNeeded ? rows.add(own) : rows.contains(own))) return false;
    if (isNeeded) {
      sources.push(archive);
      needed = neededParent(archive);
    }
    return true;
  };
  for (const archive of older) {
    if (await supersedes(archive)) superseded.push(archive);
    else continued.add(archive.parent);
  }
  if (!rows || superseded.length === 0) return undefined;

  // Replay, expiry and labels follow the parents, so the link to an ancestor that stays must be written anew.
  const parent = needed ?? nearestAncestorKept(thread, superseded) ?? newest.parent;
  if (sources.length === 1 && parent === newest.parent) return { ...thread, superseded, fold: undefined };
  if (!mayFold) return undefined;
  const header: ArchiveHeader = {
    ...rows.header,
    ...{ parent, needsParent: needed !== null, rows: rows.counts },
    firstActivity: firstActivityOf(sources)?.toISOString() ?? null,
    // Of two archives of one generation, a rebuild prefers the later.
    archivedAt: (await databaseTime(context.db)).toISOString(),
    // `extend` and `reindex` have changed these only in the catalog.
    retainUntil: newest.retainUntil.toISOString(),
    ...{ metadata: newest.metadata, labels: newest.labels, owners: newest.owners },
  };
  const key = newArchiveKey(digestOf(newest), newest.generation, encrypts);
  return { ...thread, superseded: [newest, ...superseded], fold: { key, header, sources, digest: rows.digest() } };
}

/** Whether `newest` keeps its rows as long and as secret as `archive` does, and is found by all of its labels. */
function recordAllowsSuperseding(archive: ArchiveRecord, newest: ArchiveRecord): boolean {
  // A rule for a label that is learnt later counts its period from this time.
  const end = ({ lastActivity, archivedAt }: ArchiveRecord): Date => lastActivity ?? archivedAt;
  return (
    isAsWritten(archive) &&
    archive.retainUntil <= newest.retainUntil &&
    end(archive) <= end(newest) &&
    (isEncryptedKey(newest.key) || !isEncryptedKey(archive.key)) &&
    Object.entries(archive.labels).every(([key, values]) =>
      values.every((value) => hasLabels(newest.labels, { [key]: value })),
    ) &&
    Object.entries(archive.owners).every(([key, owner]) => owner === null || owner === newest.owners[key])
  );
}

/** A fold with such a parent's rows would claim that they have been read for the key, which `reindex` has yet to do. */
function lacksLabelKeys(parent: ArchiveRecord, newest: ArchiveRecord): boolean {
  return Object.keys(newest.owners).some((key) => !Object.hasOwn(parent.owners, key));
}

/** Saves reading an archive of another conversation, or of checkpoints that the application has pruned since. */
function beginsBefore({ firstActivity }: ArchiveRecord, sources: ArchiveRecord[]): boolean {
  const first = firstActivityOf(sources);
  return firstActivity !== null && first !== null && firstActivity < first;
}

function firstActivityOf(archives: ArchiveRecord[]): Date | null {
  return earliest(archives.flatMap(({ firstActivity }) => firstActivity ?? []));
}

function neededParent({ needsParent, parent }: ArchiveRecord): number | null {
  return needsParent ? parent : null;
}

function nearestAncestorKept({ newest, older }: Generations, superseded: ArchiveRecord[]): number | undefined {
  let { parent } = newest;
  for (const archive of older) {
    if (archive.generation !== parent) continue;
    if (!superseded.includes(archive)) return parent;
    parent = archive.parent;
  }
  return undefined;
}

function digestOf({ key }: ArchiveRecord): string {
  const name = parseThreadKey(key);
  if (!name) throw new Error(`${key} is not an archive's key`);
  return name.digest;
}

/**
 * Lists the thread's objects, and returns a function that says whether the store has anything against destroying one.
 * Returns false if nothing of the thread is to be read or written.
 */
async function openStoreCheck(
  context: Context,
  { newest, older }: Generations,
): Promise<false | ((archive: ArchiveRecord) => Promise<boolean>)> {
  const store = await context.store();
  const keys: string[] = [];
  for await (const { key } of store.list(threadPrefix(digestOf(newest)))) keys.push(key);
  // While superseded objects stay, as with credentials that cannot delete, each fold would only add one more.
  const isLeftOver = (key: string): boolean => {
    const name = parseThreadKey(key);
    return name?.isMark === false && name.generation < newest.generation && !older.some((it) => it.key === key);
  };
  // A cold object costs a thaw or a fee to read, and a fee to delete early.
  const isWarm = async (archive: ArchiveRecord): Promise<boolean> => (await store.inspect(archive))?.cold !== true;
  if (keys.some(isLeftOver) || !(await isWarm(newest))) return false;

  return async (archive) => {
    // Only these objects say that a chat was deleted, or that another database wrote the archive.
    const isMarked = (key: string): boolean =>
      key === forgottenKeyOf(archive.key) || parseSetAsideKey(key)?.key === archive.key;
    if (keys.some(isMarked) || (archive !== newest && !(await isWarm(archive)))) return false;
    // Object Lock needs versions.
    if (archive.versionId === null) return true;
    const protection = await store.protectionOf(archive).catch((error: unknown) => {
      // Credentials that may not see a lock cannot have set one, and the bucket itself enforces anyone else's.
      if (error instanceof UsageError) return undefined;
      throw error;
    });
    return !protection?.lock && !protection?.legalHold;
  };
}

/** Locks the threads, and returns those that are still unprotected and whose archives are still those compared. */
async function lockUnchanged<T extends Comparison>(
  context: Context,
  tx: Sql,
  schema: string,
  threads: T[],
): Promise<T[]> {
  await shareGlobalLock(tx);
  const threadIds = threads.map(({ threadId }) => threadId);
  const current = await readUnprotected(context, tx, schema, [...(await tryLockThreads(tx, schema, threadIds))]);
  return threads.filter(({ threadId, newest, older }) =>
    current.some((now) => isDeepStrictEqual(now, { threadId, newest, older })),
  );
}

/** Under the threads' locks, so that an erasure either comes first or finds the intent. */
function recordFoldIntents(context: Context, schema: string, compared: Comparison[]): Promise<Comparison[]> {
  return context.db.transaction(async (tx) => {
    const unchanged = await lockUnchanged(context, tx, schema, compared);
    await recordIntents(tx, foldKeysOf(unchanged));
    return unchanged;
  });
}

async function commit(
  context: Context,
  tx: Sql,
  schema: string,
  proven: Proven[],
): Promise<{ committed: Proven[]; keys: string[] }> {
  const unchanged = await lockUnchanged(context, tx, schema, proven);
  const open = await lockOpenIntents(tx, foldKeysOf(unchanged));
  const committed = unchanged.filter(({ fold }) => !fold || open.has(fold.key));
  const keys = await retireArchives(
    tx,
    committed.flatMap(({ superseded }) => superseded),
  );
  await insertArchives(
    tx,
    committed.flatMap(({ fold, successor }) => (fold ? successor : [])),
  );
  await commitIntents(tx, foldKeysOf(committed));
  await appendJournal(tx, context.author, committed.flatMap(journalEntries));
  return { committed, keys };
}

function foldKeysOf(threads: Comparison[]): string[] {
  return threads.flatMap(({ fold }) => fold?.key ?? []);
}

function journalEntries({ superseded, successor, fold }: Proven): JournalEntry[] {
  const { schema, threadId, generation, key, sha256, rows } = successor;
  const thread = { schema, threadId };
  return [
    ...(fold ? [{ action: "fold", thread, details: { generation, key, sha256, rows } }] : []),
    ...superseded.toReversed().map((archive) => ({
      action: "supersede",
      thread,
      details: { generation: archive.generation, key: archive.key, by: key, byGeneration: generation },
    })),
  ];
}
