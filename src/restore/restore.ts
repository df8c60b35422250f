import pLimit from "p-limit";
import { chunksOf, groupBy } from "../base/collections.js";
import { DamagedError, toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { type ArchiveRecord, readCurrentArchives } from "../catalog/archives.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { archivePages, newestArchive } from "../catalog/listing.js";
import { bypassGuard, lockThreads, tryLockThreads } from "../catalog/locks.js";
import { readThreads, setStatuses } from "../catalog/threads.js";
import {
  canHoldId,
  findLayout,
  type Layout,
  type PerTable,
  perTable,
  readLayout,
  TABLE_NAMES,
  totalOf,
} from "../checkpoints/layout.js";
import { countRows, threadsWithRows } from "../checkpoints/scan.js";
import { catalogIsCurrent, refuseIfCatalogBehind } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { idsBySchema } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import {
  addUnfinishedThread,
  errorCodes,
  type Failed,
  failed,
  noUnfinishedThreads,
  type Skipped,
  skipped,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import { readVerified } from "../core/read-archive.js";
import {
  checkSelection,
  isNarrowed,
  openSelection,
  resolveThreads,
  type Selection,
  selectedPages,
  type UnlabelledCount,
} from "../core/select.js";
import { joinCopyFiles } from "../db/copy.js";
import { Database, type Transaction } from "../db/database.js";
import { FRAMING_BYTES } from "../format/archive.js";
import type { ArchiveHeader } from "../format/header.js";
import type { Limits } from "../settings/settings.js";
import { ConcurrentWriteError } from "./load.js";
import { type OtherTarget, type Restored, restoreEntry, restoreThread } from "./restore-thread.js";
import { directTargets } from "./staging.js";

const THREADS_PER_PAGE = 1000;
const READS_AT_ONCE = 16;

/** Plain JSON, so that it can wait in a queue. */
export interface RestoreRequest extends Selection {
  /** Every archived thread but the forgotten ones. Labels or a period alone narrow that. */
  all?: boolean;
  generation?: number;
  toUrl?: string;
  toSchema?: string;
  as?: string;
  /** Also restores threads that their users deleted. */
  evenIfForgotten?: boolean;
}

export interface RestoreReport extends UnfinishedThreads, UnlabelledCount {
  restored: number;
  /** Of those restored, the ones in which a turn had already run without its history. */
  damaged: number;
  rows: number;
  sourceBytes: number;
}

/** A restore of many threads that is in progress. */
interface BulkRestore {
  context: Context;
  request: RestoreRequest;
  watch: Watch;
  /** The database that `toUrl` names, unless that is this one. */
  otherDb: Database | undefined;
  report: RestoreReport;
  /** How many threads were selected. */
  total: number;
  /** Set after a failure that every other thread would meet too. */
  fatal: boolean;
}

/** An archive that has passed all its checks, with its `COPY` files in memory. */
interface UnpackedArchive {
  archive: ArchiveRecord;
  header: ArchiveHeader;
  files: PerTable<Buffer[][]>;
}

/** Restores threads, each whole or not at all. One that fails does not stop the rest. */
export async function restore(context: Context, request: RestoreRequest, watch: Watch = {}): Promise<RestoreReport> {
  const { settings } = context;
  checkRestoreRequest(request);
  await Promise.all([requireCatalog(context), context.store()]);
  const remote = request.toUrl && request.toUrl !== settings.databaseUrl;
  const otherDb = remote ? new Database({ databaseUrl: request.toUrl }, settings.limits) : undefined;
  const report: RestoreReport = {
    restored: 0,
    ...noUnfinishedThreads(),
    unlabelled: 0,
    damaged: 0,
    rows: 0,
    sourceBytes: 0,
  };
  try {
    await otherDb?.query("select");
    const threads = await threadsToRestore(context, request, report);
    const groups = idsBySchema(threads);
    if (request.toSchema !== undefined && groups.length > 1) {
      throw new UsageError("The threads are in several schemas, and their ids could collide in one", {
        hint: "Restore one schema at a time.",
      });
    }
    const bulk: BulkRestore = { context, request, watch, otherDb, report, total: threads.length, fatal: false };
    for (const [schema, threadIds] of groups) await restoreSchema(bulk, schema, threadIds);
    return report;
  } finally {
    await otherDb?.close();
  }
}

export function checkRestoreRequest(request: RestoreRequest): void {
  const { all, generation, as, toSchema, toUrl } = request;
  const { threadIds, where, since, until } = checkSelection(request);
  const refuse = (message: string, hint: string): never => {
    throw new UsageError(message, { hint });
  };
  if (all && threadIds) refuse("--all cannot be combined with thread ids", "Give one or the other.");
  if (!all && !threadIds && !where && !since && !until)
    refuse("No thread was named", "Give thread ids, --threads-from, --where or --all.");
  if ((as !== undefined || generation !== undefined) && threadIds?.length !== 1) {
    refuse("--as and --generation apply to a single thread", "Name exactly one.");
  }
  if (as === "" || as?.includes("\0")) refuse("--as needs a thread id", "Give the id that the copy is to have.");
  if (toSchema !== undefined && (toSchema === "" || Buffer.byteLength(toSchema) > 63 || toSchema === "coldthread")) {
    refuse("--to-schema needs a name of 1 to 63 bytes, other than coldthread", "Choose another name.");
  }
  if (toUrl !== undefined && !/^postgres(ql)?:\/\//i.test(toUrl)) {
    refuse("--to-url is not a Postgres URL", "Write it as postgres://user:password@host:5432/database.");
  }
}

/** Named threads as given. Otherwise those that have an archive; with no condition the catalog alone knows them. */
async function threadsToRestore(
  context: Context,
  request: RestoreRequest,
  unlabelledCount: UnlabelledCount,
): Promise<ThreadName[]> {
  const selection = checkSelection(request);
  if (selection.threadIds) {
    const { threads, unknown, unlabelled } = await resolveThreads(context, selection);
    unlabelledCount.unlabelled = unlabelled;
    return [...threads, ...unknown];
  }
  const chosen: ThreadName[] = [];
  const parts = await openSelection(context, selection);
  const pages =
    selection.where || isNarrowed(selection)
      ? selectedPages(context, parts, unlabelledCount)
      : archivePages(context.db, { schemas: parts.map(({ source }) => source.schema), current: true });
  for await (const page of pages)
    for (const { schema, threadId, generation } of page) if (generation !== null) chosen.push({ schema, threadId });
  return chosen;
}

/** Page by page: first in batches, which is fast, and then one at a time for each thread that those left out. */
async function restoreSchema(bulk: BulkRestore, schema: string, threadIds: string[]): Promise<void> {
  const { context, request, watch } = bulk;
  const { concurrency } = context.settings.limits;
  const inOwnSchema = !bulk.otherDb && (request.toSchema ?? schema) === schema;
  for (const page of await pagesOf(context, schema, threadIds, inOwnSchema)) {
    if (bulk.fatal || watch.signal?.aborted) break;
    const left = new Set(page);
    if (inOwnSchema && !request.threadIds)
      for (const id of await alreadyLive(context, schema, page))
        if (left.delete(id)) addOutcome(bulk, schema, skipped(id, "it is already live"));
    const inPlace = page.every((id) => !otherTarget(bulk, schema, id));
    const batches = page.length > 1 && inPlace ? await planBatches(context, schema, page) : [];
    await pLimit(concurrency).map(batches, async (batch) => {
      for (const outcome of watch.signal?.aborted ? [] : await restoreBatch(context, schema, batch)) {
        left.delete(outcome.threadId);
        addOutcome(bulk, schema, outcome);
      }
    });
    await pLimit(2 * concurrency).map(left, (id) => restoreSingly(bulk, schema, id));
  }
}

async function restoreSingly(bulk: BulkRestore, schema: string, threadId: string): Promise<void> {
  const { context, request, watch } = bulk;
  if (bulk.fatal || watch.signal?.aborted) return;
  const cause = request.evenIfForgotten ? "even if forgotten" : request.threadIds ? "asked" : "among others";
  const to = otherTarget(bulk, schema, threadId);
  await restoreThread(context, { schema, threadId, generation: request.generation, cause, to }).then(
    (outcome) => addOutcome(bulk, schema, outcome),
    async (error: unknown) => {
      addOutcome(bulk, schema, failed(threadId, error));
      bulk.fatal ||= await stopsEveryThread(context, error);
    },
  );
}

/** Where the thread is to go. Undefined for its own database, schema and id. */
function otherTarget({ request, otherDb }: BulkRestore, schema: string, threadId: string): OtherTarget | undefined {
  const to = { db: otherDb, schema: request.toSchema ?? schema, threadId: request.as ?? threadId };
  return to.db || to.schema !== schema || to.threadId !== threadId ? to : undefined;
}

function addOutcome({ report, watch, total }: BulkRestore, schema: string, outcome: Restored | Skipped | Failed): void {
  if (outcome.result === "restored") {
    report.restored++;
    report.damaged += Number(outcome.damagedTurn);
    report.rows += outcome.rows;
    report.sourceBytes += outcome.sourceBytes;
  } else addUnfinishedThread(report, schema, outcome);
  watch.onProgress?.({ done: report.restored + report.skipped + report.failed, total, bytes: report.sourceBytes });
}

/**
 * Where tables may be missing, the newest archive gets the first page to itself: they are created from the first
 * archive that is loaded, and the newest is the likeliest to have every column.
 */
async function pagesOf(
  { db }: Context,
  schema: string,
  threadIds: string[],
  inOwnSchema: boolean,
): Promise<string[][]> {
  if (threadIds.length === 1 || (inOwnSchema && (await findLayout(db, schema))))
    return [...chunksOf(threadIds, THREADS_PER_PAGE)];
  const newest = await newestArchive(db, {
    schemas: [schema],
    threadIds,
    current: true,
    statuses: ["live", "archived", "trimmed"],
  });
  return [
    ...(newest ? [[newest.threadId]] : []),
    ...chunksOf(
      threadIds.filter((id) => id !== newest?.threadId),
      THREADS_PER_PAGE,
    ),
  ];
}

async function alreadyLive({ db }: Context, schema: string, threadIds: string[]): Promise<Set<string>> {
  const [layout, recordOf] = [await findLayout(db, schema), await readThreads(db, schema, threadIds)];
  const live = threadIds.filter((id) => recordOf(id).status === "live");
  return layout && live.length > 0 ? db.transaction((tx) => threadsWithRows(tx, layout, live)) : new Set();
}

/** Groups those of the threads that are simply archived, and small enough to share a batch. */
async function planBatches({ db, settings }: Context, schema: string, threadIds: string[]): Promise<ArchiveRecord[][]> {
  const archives = await readCurrentArchives(db, schema, threadIds, "archived");
  return groupIntoBatches(
    [...archives.values()].filter(({ needsParent }) => !needsParent),
    settings.limits,
  );
}

function groupIntoBatches(archives: ArchiveRecord[], { batchThreads, batchBytes }: Limits): ArchiveRecord[][] {
  const batches: { archives: ArchiveRecord[]; bytes: number }[] = [];
  for (const archive of archives) {
    const last = batches.at(-1);
    if (last && last.archives.length < batchThreads && last.bytes + archive.sourceBytes <= batchBytes) {
      last.archives.push(archive);
      last.bytes += archive.sourceBytes;
    } else batches.push({ archives: [archive], bytes: archive.sourceBytes });
  }
  return batches.map((batch) => batch.archives).filter((batch) => batch.length > 1);
}

/**
 * Restores many threads in one transaction, with one `COPY` for each table, and returns those. It logs a failure and
 * does not throw: each thread that it leaves out goes to `restoreThread`, which can merge, convert and wait, and
 * whose own failure is reported.
 */
async function restoreBatch(context: Context, schema: string, archives: ArchiveRecord[]): Promise<Restored[]> {
  const started = performance.now();
  const unpacked = await unpackAll(context, archives);
  let loaded: Restored[] = [];
  const restored = await context.db
    .transaction(async (tx) => (loaded = await loadBatch(context, tx, schema, unpacked)))
    .catch(async (error: unknown) => {
      const committed = await committedAfterAll(context, schema, loaded);
      if (committed.length > 0) return committed;
      const fields = { ...errorCodes(error), threads: unpacked.length };
      context.log.warn(fields, "A batch could not be loaded, so its threads are restored one at a time");
      return [];
    });
  for (const { result } of restored) context.onRestore?.(result, (performance.now() - started) / 1000);
  return restored;
}

/** The answer to a COMMIT can be lost. Those that this cannot confirm are tried again, which reports what is wrong. */
async function committedAfterAll(context: Context, schema: string, loaded: Restored[]): Promise<Restored[]> {
  if (loaded.length === 0) return [];
  const threadIds = loaded.map(({ threadId }) => threadId);
  // The locks are free once the transaction in doubt has ended.
  const live = await context.db
    .transaction((tx) => lockThreads(tx, schema, threadIds))
    .then(() => alreadyLive(context, schema, threadIds))
    .catch(() => new Set<string>());
  return loaded.filter(({ threadId }) => live.has(threadId));
}

/** Wrong settings fail the restore of a single thread too, which reports them. A warning would only repeat that. */
function levelOf(code: string): "info" | "warn" {
  return code === "usage" || code === "key" ? "info" : "warn";
}

/** Returns the archives that could be read. Once the store has been unavailable, it starts on no more of them. */
async function unpackAll(context: Context, archives: ArchiveRecord[]): Promise<UnpackedArchive[]> {
  const { log } = context;
  const isCurrent = await catalogIsCurrent(context).catch((error: unknown) => {
    log[levelOf(toProblem(error).code)](
      { error: toProblem(error).message },
      "The catalog could not be compared with the store, so each thread is checked",
    );
    return false;
  });
  const errors: unknown[] = [];
  let outage = false;
  const unpacked = await pLimit(READS_AT_ONCE).map(archives, async (archive) => {
    if (outage) return [];
    try {
      if (!isCurrent) await refuseIfCatalogBehind(context, [archive]);
      return await unpack(context, archive);
    } catch (error) {
      errors.push(error);
      outage ||= error instanceof UnavailableError;
      return [];
    }
  });
  for (const [code, alike] of groupBy(errors, (error) => toProblem(error).code))
    log[levelOf(code)](
      { code, threads: alike.length },
      "Archives of a batch could not be read, and are tried again one at a time",
    );
  return unpacked.flat();
}

async function unpack(context: Context, archive: ArchiveRecord): Promise<UnpackedArchive[]> {
  const files = perTable((): Buffer[][] => []);
  const found: UnpackedArchive[] = [];
  let bytesLeft = archive.sourceBytes;
  await readVerified(context, archive, {
    header: (header) => void found.push({ archive, header, files }),
    async member(table, file) {
      const chunks: Buffer[] = [];
      bytesLeft += FRAMING_BYTES;
      for await (const chunk of file) {
        bytesLeft -= chunk.length;
        if (bytesLeft < 0) throw new DamagedError("it holds more than its record says");
        chunks.push(chunk);
      }
      files[table].push(chunks);
    },
  });
  return found;
}

async function loadBatch(
  context: Context,
  tx: Transaction,
  schema: string,
  unpacked: UnpackedArchive[],
): Promise<Restored[]> {
  const layout = await readLayout(tx, schema);
  const locked = await tryLockThreads(
    tx,
    schema,
    unpacked.map(({ archive }) => archive.threadId),
  );
  // The archives were read before the locks, and a thread may have been restored, forgotten or erased since.
  const current = await readCurrentArchives(tx, schema, [...locked], "archived");
  const present = await threadsWithRows(tx, layout, [...locked]);
  const ready = unpacked.filter(
    ({ archive: { threadId, key } }) => current.get(threadId)?.key === key && !present.has(threadId),
  );

  await bypassGuard(tx);
  const loaded = await copyIntoTables(tx, layout, ready);
  const threadIds = loaded.map(({ threadId }) => threadId);
  const rows = loaded.reduce((sum, thread) => sum + thread.rows, 0);
  if ((await countRows(tx, layout, threadIds)) !== rows) throw new ConcurrentWriteError("A thread's rows changed");
  await setStatuses(
    tx,
    schema,
    loaded.map(({ threadId, generation }) => ({ threadId, generation, status: "live", restored: true })),
  );
  await appendJournal(
    tx,
    context.author,
    loaded.map((thread) =>
      restoreEntry({ schema, threadId: thread.threadId, cause: "among others" }, thread, current.get(thread.threadId)),
    ),
  );
  return loaded;
}

/** Loads those archives whose columns the tables have as they are. */
async function copyIntoTables(tx: Transaction, layout: Layout, threads: UnpackedArchive[]): Promise<Restored[]> {
  const filesByTarget = new Map<string, Buffer[][]>();
  const loaded: Restored[] = [];
  for (const { archive, header, files } of threads) {
    const { threadId, generation, sourceBytes } = archive;
    const targets = directTargets(header.tables, layout);
    if (!targets || !TABLE_NAMES.every((table) => canHoldId(layout.tables[table], threadId))) continue;
    for (const table of TABLE_NAMES) {
      const gathered = filesByTarget.get(targets[table]) ?? [];
      filesByTarget.set(targets[table], gathered);
      gathered.push(...files[table]);
    }
    loaded.push({
      result: "restored",
      threadId,
      generation,
      sourceBytes,
      rows: totalOf(header.rows),
      merged: false,
      damagedTurn: false,
    });
  }
  for (const [target, files] of filesByTarget) await tx.copyIn(target, joinCopyFiles(files));
  return loaded;
}
