import { RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { lockThread } from "../catalog/locks.js";
import {
  readThread,
  recordRestoredCopy,
  setStatuses,
  type ThreadRecord,
  type ThreadStatus,
} from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { refuseIfCatalogBehind } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { storeWaitTimeouts } from "../core/context.js";
import { deletedByApplication, isOfDeletedThread } from "../core/deleted-threads.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import { requireOwnStore } from "../core/ownership.js";
import { archiveWithParents, explainReadFailure } from "../core/read-archive.js";
import type { Database, Sql, Transaction, TransactionOptions } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { forgottenKeyOf } from "../store/layout.js";
import {
  ConcurrentWriteError,
  deletionChecks,
  idTaken,
  type Loaded,
  loadWithParents,
  type RestoreTarget,
  ROWS_DELETED,
} from "./load.js";

interface ThreadRestoreRequest extends RestoreTarget {
  generation?: number | undefined;
  /**
   * `asked`: named by id, and refused if forgotten, unless `even if forgotten`.
   * `among others`: part of a wider selection, and skipped if forgotten.
   * `returning`: its user is back, so it is restored only if archived.
   * `heal`: restored only under live rows that continue it.
   */
  cause: "even if forgotten" | "asked" | "among others" | "returning" | "heal";
  to?: OtherTarget | undefined;
}

/** Somewhere other than the thread's own schema and id. With `db`, in another database. */
export type OtherTarget = RestoreTarget & { db?: Database | undefined };

export interface Restored extends Loaded {
  result: "restored";
  threadId: string;
  generation: number;
  sourceBytes: number;
}

/** One try at a restore. */
interface Attempt {
  /** Filled in by step 2: the archive, then the parents that it needs. After a failure, these are checked for damage. */
  archives: ArchiveRecord[];
  /** Load through temporary tables, even if the thread has no rows. */
  staged: boolean;
}

/** Restores one thread in one transaction, which commits only once the whole archive has passed its checks. */
export function restoreThread(context: Context, request: ThreadRestoreRequest): Promise<Restored | Skipped> {
  return runAttempts(context, (attempt) => runSteps(context, request, attempt));
}

async function runSteps(
  context: Context,
  request: ThreadRestoreRequest,
  attempt: Attempt,
): Promise<Restored | Skipped> {
  const { schema, threadId, to } = request;
  let wasForgotten = false;
  const outcome = await context.db.transaction(
    async (tx) => {
      // 1. Lock the thread, and check that its status allows this restore.
      await lockThread(tx, schema, threadId);
      const { thread, stillNotDeleted } = await readCurrentRecord(tx, request);
      const reason = reasonToSkip(request, thread);
      if (reason) return skipped(threadId, reason);
      wasForgotten = thread.status === "forgotten";

      // 2. Find its archive and the parents that it needs, and stop if the store knows of a later change.
      const archive = await findArchivesToLoad(tx, request, thread, attempt.archives);
      await refuseIfStoreDisagrees(context, tx, request, archive, attempt);

      // 3. Download the archives, verify them and load their rows.
      const restored = await loadIntoTarget(context, tx, request, archive, attempt);

      // 4. Write the catalog and the journal, and commit unless the application has deleted the thread meanwhile.
      if (restored.rows > 0) tx.checks.push(...stillNotDeleted);
      const entry = restoreEntry(request, restored, archive);
      return to
        ? recordElsewhere(context, tx, request, to, restored, entry)
        : recordInPlace(context, tx, request, thread, restored, entry);
    },
    restoreTimeouts(context, request),
  );

  // 5. A forgotten thread that is back in its own place loses its mark in the store.
  if (wasForgotten && !to && outcome.result === "restored") await unmarkForgotten(context, attempt.archives);
  return outcome;
}

/** Tries once more if the application wrote or deleted meanwhile, explains a failure, and tells `onRestore` the result. */
async function runAttempts(
  context: Context,
  run: (attempt: Attempt) => Promise<Restored | Skipped>,
): Promise<Restored | Skipped> {
  const archives: ArchiveRecord[] = [];
  const started = performance.now();
  const reportResult = (result: string): void => context.onRestore?.(result, (performance.now() - started) / 1000);
  try {
    const outcome = await run({ archives, staged: false }).catch((error: unknown) => {
      if (error instanceof ConcurrentWriteError || sqlState(error) === ROWS_DELETED)
        return run({ archives, staged: true });
      throw error;
    });
    reportResult(outcome.result);
    return outcome;
  } catch (error) {
    const failure = await explainReadFailure(context, archives, error);
    reportResult(toProblem(failure).code);
    throw failure;
  }
}

function restoreTimeouts({ settings }: Context, { to }: ThreadRestoreRequest): TransactionOptions {
  // While another database is being written to, this one's transaction sits idle.
  return { ...storeWaitTimeouts(settings), ...(to?.db && { idleTimeout: 0 }) };
}

/** A thread that the application has deleted counts as forgotten, whether or not a sweep has noticed. */
async function readCurrentRecord(
  tx: Transaction,
  { schema, threadId, cause, to }: ThreadRestoreRequest,
): Promise<{ thread: ThreadRecord; stillNotDeleted: string[] }> {
  const thread = await readThread(tx, schema, threadId);
  const hasRows = thread.status === "live" || thread.status === "trimmed" || cause === "heal";
  const layout = hasRows ? await findLayout(tx, schema) : null;
  if (!layout) return { thread, stillNotDeleted: [] };
  const stillNotDeleted = to ? [] : await deletionChecks(tx, layout, threadId);
  const deleted = (await deletedByApplication(tx, layout, [threadId])).size > 0;
  return { thread: deleted ? { ...thread, status: "forgotten" } : thread, stillNotDeleted };
}

/** Throws for a forgotten thread that was asked for by its id. */
function reasonToSkip({ cause, generation, to }: ThreadRestoreRequest, thread: ThreadRecord): string | undefined {
  if (thread.status === "forgotten" && cause === "asked") throw threadForgotten(thread.threadId);
  if (!causeAllows(cause, thread.status)) return `it is ${thread.status}`;
  // Its archives were made by another database, or are of a branch that the thread has left.
  if (!to && generation === undefined && thread.generation === null && thread.newestGeneration > 0)
    return "it is live, and continues none of its archives";
  return undefined;
}

function causeAllows(cause: ThreadRestoreRequest["cause"], status: ThreadStatus): boolean {
  if (status === "forgotten") return cause === "even if forgotten";
  if (cause === "returning") return status === "archived";
  if (cause === "heal") return status === "archived" || status === "trimmed";
  return true;
}

/** Fills `archives` with the generation to restore and the parents that it needs, and returns the first. */
export async function findArchivesToLoad(
  sql: Sql,
  { schema, threadId, generation }: Omit<ThreadRestoreRequest, "cause">,
  thread: ThreadRecord,
  archives: ArchiveRecord[],
): Promise<ArchiveRecord> {
  const generations = await readArchives(sql, schema, [threadId]);
  const found = archiveWithParents({ schema, threadId }, generations, generation ?? thread.generation ?? 0);
  archives.splice(0, archives.length, ...found);
  return found[0];
}

/** Throws if the store shows an erasure, a deletion or a newer generation that the catalog's record does not. */
async function refuseIfStoreDisagrees(
  context: Context,
  tx: Sql,
  { generation, cause }: ThreadRestoreRequest,
  archive: ArchiveRecord,
  { archives }: Attempt,
): Promise<void> {
  const allowed = {
    // Healing only puts history under rows that are live anyway.
    evenIfOlder: generation !== undefined || cause === "heal",
    evenIfForgotten: cause === "even if forgotten",
  };
  try {
    await refuseIfCatalogBehind({ ...context, db: tx }, [archive, ...archives.slice(1)], allowed);
  } catch (error) {
    // No archive caused this, so none is checked for damage. An erased thread's are gone, and would be marked damaged.
    archives.length = 0;
    throw error;
  }
  if (cause === "asked" && generation !== undefined && (await isOfDeletedThread(tx, await context.store(), archive)))
    throw threadForgotten(archive.threadId);
}

async function loadIntoTarget(
  context: Context,
  tx: Transaction,
  request: ThreadRestoreRequest,
  { threadId, generation }: ArchiveRecord,
  { archives, staged }: Attempt,
): Promise<Restored> {
  const { to, cause } = request;
  const options = { staged, onlyUnderContinuation: cause === "heal" };
  const load = (into: Transaction): Promise<Loaded> =>
    loadWithParents({ ...context, db: tx }, into, archives, to ?? request, options);
  if (to && !to.db) await refuseIfIdArchived(tx, to);
  const loaded = await (to?.db ? to.db.transaction(load, storeWaitTimeouts(context.settings)) : load(tx));
  const sourceBytes = archives.reduce((sum, archive) => sum + archive.sourceBytes, 0);
  return { result: "restored", threadId, generation, sourceBytes, ...loaded };
}

/** Rows put under the id of an archived thread would hide it from its user. */
async function refuseIfIdArchived(sql: Sql, target: RestoreTarget): Promise<void> {
  await lockThread(sql, target.schema, target.threadId);
  if ((await readThread(sql, target.schema, target.threadId)).status === "archived") throw idTaken(target);
}

async function recordInPlace(
  { author }: Context,
  tx: Sql,
  request: ThreadRestoreRequest,
  thread: ThreadRecord,
  restored: Restored,
  entry: JournalEntry,
): Promise<Restored | Skipped> {
  const { schema, threadId } = request;
  const { generation } = restored;
  if (restored.rows === 0 && thread.status === "live") return skipped(threadId, "it is already live");
  // Merging an older generation into live rows leaves the generations between them missing, so the status stays.
  const isWhole = !restored.merged || generation === thread.generation;
  const after = isWhole ? { status: "live" as const, generation } : thread;
  await setStatuses(tx, schema, [{ ...after, threadId, restored: true }]);
  await appendJournal(tx, author, [entry]);
  return restored;
}

/** The thread's own status does not change, since its own schema and id have no more rows than before. */
async function recordElsewhere(
  { author }: Context,
  tx: Sql,
  request: ThreadRestoreRequest,
  { schema, threadId, db }: OtherTarget,
  restored: Restored,
  entry: JournalEntry,
): Promise<Restored | Skipped> {
  await recordRestoredCopy(tx, request, { schema, threadId, server: db?.server ?? null });
  await appendJournal(tx, author, [entry]);
  if (restored.rows === 0) return skipped(request.threadId, "it is already there");
  if (!db) {
    const { status, generation } = await readThread(tx, schema, threadId);
    await setStatuses(tx, schema, [{ threadId, status, generation, restored: true }]);
  }
  return restored;
}

/** `began` tells a rebuild which of the chats that have had the id came back. */
export function restoreEntry(
  { schema, threadId, cause, to }: ThreadRestoreRequest,
  { generation, rows, merged, damagedTurn }: Restored,
  archive: ArchiveRecord | undefined,
): JournalEntry {
  const began = archive?.firstActivity?.toISOString() ?? null;
  const details = { generation, rows, merged, damagedTurn, cause, elsewhere: to !== undefined, began };
  return { action: cause === "heal" ? "heal" : "restore", thread: { schema, threadId }, details };
}

/** Removes the store's forgotten marks. Failure is safe: a rebuilt catalog would only take the thread as forgotten. */
async function unmarkForgotten(context: Context, archives: ArchiveRecord[]): Promise<void> {
  try {
    const store = await requireOwnStore(context);
    for (const { key } of archives) await store.remove(forgottenKeyOf(key));
  } catch (error) {
    context.log.warn({ error: toProblem(error).message }, "The store still marks a restored thread as forgotten");
  }
}

export function threadForgotten(threadId: string): RefusedError {
  return new RefusedError(`Thread ${quoted(threadId)} was deleted by its user`, {
    hint: "Replay it instead, or ask again with evenIfForgotten.",
    cliHint: "Replay it instead, or ask again with --even-if-forgotten.",
  });
}
