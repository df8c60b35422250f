import { RefusedError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { lockThread } from "../catalog/locks.js";
import { readThread, recordRestoredCopy, setStatuses, type ThreadRecord } from "../catalog/threads.js";
import { findLayout } from "../checkpoints/layout.js";
import { refuseIfCatalogBehind } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { storeWaitTimeouts } from "../core/context.js";
import { deletedByApplication, isOfDeletedThread } from "../core/deleted-threads.js";
import { type Skipped, skipped } from "../core/outcomes.js";
import { requireOwnStore } from "../core/ownership.js";
import { archiveWithParents, explainReadFailure } from "../core/read-archive.js";
import type { Database, Sql, Transaction } from "../db/database.js";
import { forgottenKeyOf } from "../store/object-names.js";
import {
  ConcurrentWriteError,
  idTaken,
  type Loaded,
  type LoadOptions,
  loadWithParents,
  type RestoreTarget,
} from "./load.js";

interface ThreadRestoreRequest extends RestoreTarget {
  generation?: number | undefined;
  /**
   * A forgotten thread is restored for `even if forgotten`, refused for `asked`, and otherwise skipped. `returning`: a
   * user is back, so only if it is archived. `heal`: only under live rows that continue it.
   */
  cause: "even if forgotten" | "asked" | "among others" | "returning" | "heal";
  /** Somewhere other than its own place. With `db`, in another database. */
  to?: (RestoreTarget & { db?: Database | undefined }) | undefined;
}

export interface Restored extends Loaded {
  result: "restored";
  threadId: string;
  generation: number;
  sourceBytes: number;
}

/** Restores one thread in one transaction, which commits only once the whole archive has passed its checks. */
export async function restoreThread(context: Context, request: ThreadRestoreRequest): Promise<Restored | Skipped> {
  const chain: ArchiveRecord[] = [];
  const attempt = (staged: boolean): Promise<Restored | Skipped> =>
    (request.to ? restoreElsewhere : restoreInPlace)(context, request, chain, {
      staged,
      onlyUnderContinuation: request.cause === "heal",
    });
  const started = performance.now();
  const tell = (result: string): void => context.onRestore?.(result, (performance.now() - started) / 1000);
  try {
    const outcome = await attempt(false).catch((error: unknown) => {
      if (error instanceof ConcurrentWriteError) return attempt(true);
      throw error;
    });
    tell(outcome.result);
    return outcome;
  } catch (error) {
    const failure = await explainReadFailure(context, chain, error);
    tell(toProblem(failure).code);
    throw failure;
  }
}

async function restoreInPlace(
  context: Context,
  request: ThreadRestoreRequest,
  chain: ArchiveRecord[],
  options: LoadOptions,
): Promise<Restored | Skipped> {
  const { schema, threadId, cause } = request;
  let wasForgotten = false;
  const outcome = await context.db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    const thread = await readStanding(tx, request);
    if (!isWanted(cause, thread)) return skipped(threadId, `it is ${thread.status}`);
    // Its archives are another database's, or a branch that it has left.
    if (request.generation === undefined && thread.generation === null && thread.newestGeneration > 0)
      return skipped(threadId, "it is live, and continues none of its archives");
    const archive = await resolveCurrentChain(context, tx, request, thread, chain);
    await refuseDeletedChat(context, tx, request, archive);
    const loaded = await loadWithParents({ ...context, db: tx }, tx, chain, request, options);
    if (loaded.rows === 0 && thread.status === "live") return skipped(threadId, "it is already live");
    // An older generation put under newer rows still leaves out those in between.
    const whole = !loaded.merged || archive.generation === thread.generation;
    const standing = whole ? { status: "live" as const, generation: archive.generation } : thread;
    await setStatuses(tx, schema, [{ ...standing, threadId, restored: true }]);
    await appendJournal(tx, context.author, [restoreEntry(request, archive.generation, loaded)]);
    wasForgotten = thread.status === "forgotten";
    return restored(chain, archive, loaded);
  }, storeWaitTimeouts(context.settings));
  if (wasForgotten && outcome.result === "restored") await unmarkForgotten(context, chain);
  return outcome;
}

/** The thread's own status does not change: its archive is still all that its own place has. */
function restoreElsewhere(
  context: Context,
  request: ThreadRestoreRequest,
  chain: ArchiveRecord[],
  options: LoadOptions,
): Promise<Restored | Skipped> {
  const { schema, threadId, to = request } = request;
  const remote = request.to?.db;
  return context.db.transaction(
    async (tx) => {
      await lockThread(tx, schema, threadId);
      const thread = await readStanding(tx, request);
      if (!isWanted(request.cause, thread)) return skipped(threadId, `it is ${thread.status}`);
      const archive = await resolveCurrentChain(context, tx, request, thread, chain);
      await refuseDeletedChat(context, tx, request, archive);
      const load = (into: Transaction): Promise<Loaded> =>
        loadWithParents({ ...context, db: tx }, into, chain, to, options);
      if (!remote) await requireVacant(tx, to);
      const loaded = await (remote ? remote.transaction(load, storeWaitTimeouts(context.settings)) : load(tx));
      await recordRestoredCopy(tx, request, {
        schema: to.schema,
        threadId: to.threadId,
        server: remote?.server ?? null,
      });
      await appendJournal(tx, context.author, [restoreEntry(request, archive.generation, loaded)]);
      if (loaded.rows === 0) return skipped(threadId, "it is already there");
      if (!remote) {
        const { status, generation } = await readThread(tx, to.schema, to.threadId);
        await setStatuses(tx, to.schema, [{ threadId: to.threadId, status, generation, restored: true }]);
      }
      return restored(chain, archive, loaded);
    },
    // While another database is being written to, this one's transaction sits idle.
    { ...storeWaitTimeouts(context.settings), ...(remote && { idleTimeout: 0 }) },
  );
}

/** A chat that the application has deleted counts as forgotten, whether or not a sweep has noticed. */
async function readStanding(sql: Sql, { schema, threadId }: RestoreTarget): Promise<ThreadRecord> {
  const thread = await readThread(sql, schema, threadId);
  const layout = thread.status === "live" || thread.status === "trimmed" ? await findLayout(sql, schema) : null;
  return layout && (await deletedByApplication(sql, layout, [threadId])).size > 0
    ? { ...thread, status: "forgotten" }
    : thread;
}

async function refuseDeletedChat(
  context: Context,
  sql: Sql,
  { cause, generation }: ThreadRestoreRequest,
  archive: ArchiveRecord,
): Promise<void> {
  if (cause === "asked" && generation !== undefined && (await isOfDeletedThread(sql, await context.store(), archive)))
    throw threadForgotten(archive.threadId);
}

function isWanted(cause: ThreadRestoreRequest["cause"], { status, threadId }: ThreadRecord): boolean {
  if (status === "forgotten" && cause === "asked") throw threadForgotten(threadId);
  if (status === "forgotten") return cause === "even if forgotten";
  return (
    (cause !== "returning" && cause !== "heal") || status === "archived" || (cause === "heal" && status === "trimmed")
  );
}

export function threadForgotten(threadId: string): RefusedError {
  return new RefusedError(`Thread ${quoted(threadId)} was deleted by its user`, {
    hint: "Replay it instead, or ask again with evenIfForgotten.",
    cliHint: "Replay it instead, or ask again with --even-if-forgotten.",
  });
}

/** Fills `chain` with the generation to restore and the parents that it needs, and returns the first. */
export async function findArchivesToLoad(
  sql: Sql,
  { schema, threadId, generation }: Omit<ThreadRestoreRequest, "cause">,
  thread: ThreadRecord,
  chain: ArchiveRecord[],
): Promise<ArchiveRecord> {
  const archives = await readArchives(sql, schema, [threadId]);
  const found = archiveWithParents({ schema, threadId }, archives, generation ?? thread.generation ?? 0);
  chain.splice(0, chain.length, ...found);
  return found[0];
}

/** As `resolveChain`, but it throws if the store knows better than the catalog what has become of the thread. */
async function resolveCurrentChain(
  context: Context,
  tx: Sql,
  request: ThreadRestoreRequest,
  thread: ThreadRecord,
  chain: ArchiveRecord[],
): Promise<ArchiveRecord> {
  const { generation, cause } = request;
  const archive = await findArchivesToLoad(tx, request, thread, chain);
  // Healing only puts history under rows that are live anyway.
  const wanted = {
    evenIfOlder: generation !== undefined || cause === "heal",
    evenIfForgotten: cause === "even if forgotten",
  };
  await refuseIfCatalogBehind({ ...context, db: tx }, [archive, ...chain.slice(1)], wanted).catch((error: unknown) => {
    // No archive is to blame, and those of an erased thread would be taken for damaged.
    chain.length = 0;
    throw error;
  });
  return archive;
}

/** Rows put under the id of an archived thread would hide it from its user. */
async function requireVacant(sql: Sql, place: RestoreTarget): Promise<void> {
  await lockThread(sql, place.schema, place.threadId);
  if ((await readThread(sql, place.schema, place.threadId)).status === "archived") throw idTaken(place);
}

export function restoreEntry(
  { schema, threadId, cause, to }: ThreadRestoreRequest,
  generation: number,
  loaded: Loaded,
): JournalEntry {
  const { rows, merged, damagedTurn } = loaded;
  const details = { generation, rows, merged, damagedTurn, cause, elsewhere: to !== undefined };
  return { action: cause === "heal" ? "heal" : "restore", thread: { schema, threadId }, details };
}

function restored(chain: ArchiveRecord[], { threadId, generation }: ArchiveRecord, loaded: Loaded): Restored {
  const sourceBytes = chain.reduce((sum, archive) => sum + archive.sourceBytes, 0);
  return { result: "restored", threadId, generation, sourceBytes, ...loaded };
}

/** If the mark stays, a rebuild from nothing errs towards not restoring the thread unasked. */
async function unmarkForgotten(context: Context, chain: ArchiveRecord[]): Promise<void> {
  try {
    const store = await requireOwnStore(context);
    for (const { key } of chain) await store.remove(forgottenKeyOf(key));
  } catch {
    context.log.warn({}, "The store still marks a restored thread as forgotten");
  }
}
