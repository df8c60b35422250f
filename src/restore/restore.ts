import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { DamagedError, UnavailableError, UsageError } from "../base/errors.js";
import { type ArchiveRecord, readCurrentArchives } from "../catalog/archives.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { archivePages, newestArchive } from "../catalog/listing.js";
import { bypassGuard, tryLockThreads } from "../catalog/locks.js";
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
import { type Restored, restoreEntry, restoreThread } from "./restore-thread.js";
import { directTargets } from "./staging.js";

/** Plain JSON, so that it can wait in a queue. */
export interface RestoreRequest extends Selection {
  /** Every archived thread but the forgotten ones. Labels or a period alone narrow that. */
  all?: boolean;
  generation?: number;
  toUrl?: string;
  toSchema?: string;
  as?: string;
  /** Also brings back chats that their users deleted. */
  evenIfForgotten?: boolean;
}

export interface RestoreReport extends UnfinishedThreads, UnlabelledCount {
  restored: number;
  /** Of those restored, the ones in which a turn had already run without its history. */
  damaged: number;
  rows: number;
  sourceBytes: number;
}

const PAGE = 1000;

/** Restores threads, each whole or not at all. One that fails does not stop the rest. */
export async function restore(context: Context, request: RestoreRequest, watch: Watch = {}): Promise<RestoreReport> {
  const { settings } = context;
  const { generation } = request;
  checkRestoreRequest(request);
  await Promise.all([requireCatalog(context), context.store()]);
  const remote = request.toUrl && request.toUrl !== settings.databaseUrl;
  const db = remote ? new Database({ databaseUrl: request.toUrl }, settings.limits) : undefined;
  const report: RestoreReport = {
    restored: 0,
    ...noUnfinishedThreads(),
    unlabelled: 0,
    damaged: 0,
    rows: 0,
    sourceBytes: 0,
  };
  try {
    await db?.query("select");
    const chosen = await threadsToRestore(context, request, report);
    const total = chosen.length;
    const cause = request.evenIfForgotten ? "even if forgotten" : request.threadIds ? "asked" : "among others";
    let fatal = false;
    const groups = idsBySchema(chosen);
    if (request.toSchema !== undefined && groups.length > 1) {
      throw new UsageError("The threads are in several schemas, and their ids could collide in one", {
        hint: "Restore one schema at a time.",
      });
    }
    for (const [schema, threadIds] of groups) {
      const { toSchema = schema } = request;
      const elsewhere = (threadId: string): boolean =>
        db !== undefined || toSchema !== schema || (request.as ?? threadId) !== threadId;
      const note = (outcome: Restored | Skipped | Failed): void => {
        addOutcome(report, schema, outcome);
        watch.onProgress?.({
          done: report.restored + report.skipped + report.failed,
          total,
          bytes: report.sourceBytes,
        });
      };
      const restoreOne = async (threadId: string): Promise<void> => {
        if (fatal || watch.signal?.aborted) return;
        const to = elsewhere(threadId) ? { db, schema: toSchema, threadId: request.as ?? threadId } : undefined;
        await restoreThread(context, { schema, threadId, generation, cause, to }).then(note, async (error: unknown) => {
          note(failed(threadId, error));
          fatal ||= await stopsEveryThread(context, error);
        });
      };

      const inPlace = !db && toSchema === schema;
      for (const page of await pagesOf(context, schema, threadIds, inPlace)) {
        if (fatal || watch.signal?.aborted) break;
        const left = new Set(page);
        if (inPlace && !request.threadIds)
          for (const id of await alreadyLive(context, schema, page))
            if (left.delete(id)) note(skipped(id, "it is already live"));
        const batches = page.length > 1 && !page.some(elsewhere) ? await planBatches(context, schema, page) : [];
        await pLimit(settings.limits.concurrency).map(batches, async (batch) => {
          for (const outcome of watch.signal?.aborted ? [] : await restoreBatch(context, schema, batch)) {
            left.delete(outcome.threadId);
            note(outcome);
          }
        });
        await pLimit(2 * settings.limits.concurrency).map(left, restoreOne);
      }
    }
    return report;
  } finally {
    await db?.close();
  }
}

function addOutcome(report: RestoreReport, schema: string, outcome: Restored | Skipped | Failed): void {
  if (outcome.result !== "restored") {
    addUnfinishedThread(report, schema, outcome);
    return;
  }
  report.restored++;
  report.damaged += Number(outcome.damagedTurn);
  report.rows += outcome.rows;
  report.sourceBytes += outcome.sourceBytes;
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
  coverage: UnlabelledCount,
): Promise<ThreadName[]> {
  const selection = checkSelection(request);
  if (selection.threadIds) {
    const { threads, unknown, unlabelled } = await resolveThreads(context, selection);
    coverage.unlabelled = unlabelled;
    return [...threads, ...unknown];
  }
  const chosen: ThreadName[] = [];
  const parts = await openSelection(context, selection);
  const pages =
    selection.where || isNarrowed(selection)
      ? selectedPages(context, parts, coverage)
      : archivePages(context.db, { schemas: parts.map(({ source }) => source.schema), current: true });
  for await (const page of pages)
    for (const { schema, threadId, generation } of page) if (generation !== null) chosen.push({ schema, threadId });
  return chosen;
}

/** Missing tables are made from the first archive, and the newest is the likeliest to have every column. */
async function pagesOf({ db }: Context, schema: string, threadIds: string[], inPlace: boolean): Promise<string[][]> {
  if (threadIds.length === 1 || (inPlace && (await findLayout(db, schema)))) return [...chunksOf(threadIds, PAGE)];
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
      PAGE,
    ),
  ];
}

async function alreadyLive({ db }: Context, schema: string, threadIds: string[]): Promise<Set<string>> {
  const [layout, recordOf] = [await findLayout(db, schema), await readThreads(db, schema, threadIds)];
  const live = threadIds.filter((id) => recordOf(id).status === "live");
  return layout && live.length > 0 ? db.transaction((tx) => threadsWithRows(tx, layout, live)) : new Set();
}

/** An archive that has passed all its checks, with its `COPY` files in memory. */
interface UnpackedArchive {
  archive: ArchiveRecord;
  header: ArchiveHeader;
  files: PerTable<Buffer[][]>;
}

const READS_AT_ONCE = 16;

/** Groups those of the threads that are simply archived, and small enough to share a batch. */
export async function planBatches(
  { db, settings }: Context,
  schema: string,
  threadIds: string[],
): Promise<ArchiveRecord[][]> {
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
 * Restores many threads in one transaction, with one `COPY` for each table, and returns those. It never throws: what it
 * leaves out is for `restoreThread`, which can merge, convert, wait and explain.
 */
export async function restoreBatch(context: Context, schema: string, archives: ArchiveRecord[]): Promise<Restored[]> {
  const started = performance.now();
  const current = await catalogIsCurrent(context).catch(() => false);
  let outage = false;
  const unpacked = await pLimit(READS_AT_ONCE).map(archives, async (archive) => {
    if (outage) return [];
    try {
      if (!current) await refuseIfCatalogBehind(context, [archive]);
      return await unpack(context, archive);
    } catch (error) {
      outage ||= error instanceof UnavailableError;
      return [];
    }
  });
  const restored = await context.db
    .transaction((tx) => loadBatch(context, tx, schema, unpacked.flat()))
    .catch(() => []);
  for (const { result } of restored) context.onRestore?.(result, (performance.now() - started) / 1000);
  return restored;
}

async function unpack(context: Context, archive: ArchiveRecord): Promise<UnpackedArchive[]> {
  const files = perTable((): Buffer[][] => []);
  const found: UnpackedArchive[] = [];
  let room = archive.sourceBytes;
  await readVerified(context, archive, {
    header: (header) => void found.push({ archive, header, files }),
    async member(table, file) {
      const chunks: Buffer[] = [];
      room += FRAMING_BYTES;
      for await (const chunk of file) {
        room -= chunk.length;
        if (room < 0) throw new DamagedError("it holds more than its record says");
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
  const loaded = await copyIn(tx, layout, ready);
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
      restoreEntry({ schema, threadId: thread.threadId, cause: "among others" }, thread.generation, thread),
    ),
  );
  return loaded;
}

/** Loads those archives whose columns the tables have as they are. */
async function copyIn(tx: Transaction, layout: Layout, threads: UnpackedArchive[]): Promise<Restored[]> {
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
