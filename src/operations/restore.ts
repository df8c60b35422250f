import pLimit from "p-limit";
import { type ArchiveFilter, archivePages, countArchives, newestArchive } from "../catalog/listing.js";
import { findLayout } from "../checkpoints/layout.js";
import { threadsWithRows } from "../checkpoints/presence.js";
import { chunksOf } from "../chunks.js";
import { Database } from "../db/database.js";
import { UsageError } from "../errors.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { requireIndexed } from "./reading/selected-threads.js";
import { restoreBatch, restoreBatches } from "./restoring/restore-batch.js";
import { type Restored, restoreThread } from "./restoring/restore-thread.js";
import { stopsEveryThread } from "./results/outage.js";
import {
  addShortfall,
  type Failed,
  failed,
  noShortfall,
  type Shortfall,
  type Skipped,
  skipped,
  type Watch,
} from "./results/outcomes.js";

/** Plain JSON, so that it can wait in a queue. */
export interface RestoreRequest {
  /** The settings' `schema` by default. */
  schema?: string;
  threadIds?: string[];
  /** Every archived thread but the forgotten ones. */
  all?: boolean;
  /** On indexed metadata. Narrows `threadIds`, and alone it narrows `all`. */
  where?: Record<string, string>;
  generation?: number;
  toUrl?: string;
  toSchema?: string;
  as?: string;
  /** Skips a named thread that is forgotten by the time its turn comes. */
  spareForgotten?: boolean;
}

export interface RestoreReport extends Shortfall {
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
  const { schema = settings.schema, generation, toSchema = schema } = request;
  checkRestoreRequest(request);
  await Promise.all([requireCatalog(context), context.store()]);
  const remote = request.toUrl && request.toUrl !== settings.databaseUrl;
  const db = remote ? new Database({ databaseUrl: request.toUrl }, settings.limits) : undefined;
  const report: RestoreReport = { restored: 0, ...noShortfall(), damaged: 0, rows: 0, sourceBytes: 0 };
  try {
    await db?.query("select");
    const { total, pages } = await select(context, request, schema, report);
    const elsewhere = (threadId: string): boolean =>
      db !== undefined || toSchema !== schema || (request.as ?? threadId) !== threadId;
    const cause = request.threadIds && !request.spareForgotten ? "asked" : "among others";
    let fatal = false;
    const note = (outcome: Restored | Skipped | Failed): void => {
      addOutcome(report, schema, outcome);
      watch.onProgress?.({ done: report.restored + report.skipped + report.failed, total, bytes: report.sourceBytes });
    };
    const restoreOne = async (threadId: string): Promise<void> => {
      if (fatal || watch.signal?.aborted) return;
      const to = elsewhere(threadId) ? { db, schema: toSchema, threadId: request.as ?? threadId } : undefined;
      await restoreThread(context, { schema, threadId, generation, cause, to }).then(note, async (error: unknown) => {
        note(failed(threadId, error));
        fatal ||= await stopsEveryThread(context, error);
      });
    };
    for await (const page of pages) {
      if (fatal || watch.signal?.aborted) break;
      const left = new Set(page);
      const batches = page.length > 1 && !page.some(elsewhere) ? await restoreBatches(context, schema, page) : [];
      await pLimit(settings.limits.concurrency).map(batches, async (batch) => {
        for (const outcome of watch.signal?.aborted ? [] : await restoreBatch(context, schema, batch)) {
          left.delete(outcome.threadId);
          note(outcome);
        }
      });
      await pLimit(2 * settings.limits.concurrency).map(left, restoreOne);
    }
    return report;
  } finally {
    await db?.close();
  }
}

function addOutcome(report: RestoreReport, schema: string, outcome: Restored | Skipped | Failed): void {
  if (outcome.result !== "restored") {
    addShortfall(report, schema, outcome);
    return;
  }
  report.restored++;
  report.damaged += Number(outcome.damagedTurn);
  report.rows += outcome.rows;
  report.sourceBytes += outcome.sourceBytes;
}

export function checkRestoreRequest({ threadIds, all, where, generation, as, toSchema, toUrl }: RestoreRequest): void {
  const refuse = (message: string, hint: string): never => {
    throw new UsageError(message, { hint });
  };
  if (all && threadIds) refuse("--all cannot be combined with thread ids", "Give one or the other.");
  if (!all && !threadIds && !where) refuse("No thread was named", "Give thread ids, --threads-from, --where or --all.");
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

async function select(
  context: Context,
  request: RestoreRequest,
  schema: string,
  report: RestoreReport,
): Promise<{ total: number; pages: AsyncIterable<string[]> | Iterable<string[]> }> {
  const { threadIds, where } = request;
  if (threadIds && !where) {
    const ids = [...new Set(threadIds)];
    return { total: ids.length, pages: chunksOf(ids, PAGE) };
  }
  const filter: ArchiveFilter = { schemas: [schema], threadIds, where, current: true };
  await requireIndexed(context, filter);
  return {
    total: await countArchives(context.db, filter),
    pages: cataloguedThreads(context, request, schema, filter, report),
  };
}

async function* cataloguedThreads(
  { db }: Context,
  request: RestoreRequest,
  schema: string,
  filter: ArchiveFilter,
  report: RestoreReport,
): AsyncGenerator<string[]> {
  const inPlace = !request.toUrl && (request.toSchema ?? schema) === schema;
  const layout = inPlace ? await findLayout(db, schema) : null;
  // Missing tables are made from the first archive, and the newest is the likeliest to have every column.
  const newest = layout ? undefined : await newestArchive(db, filter);
  const first = newest?.status === "forgotten" ? undefined : newest?.threadId;
  if (first !== undefined) yield [first];
  for await (const page of archivePages(db, filter)) {
    const liveIds = page.filter(({ status }) => status === "live").map(({ threadId }) => threadId);
    const present = layout ? await db.transaction((tx) => threadsWithRows(tx, layout, liveIds)) : undefined;
    const wanted: string[] = [];
    for (const { threadId, status } of page.filter((archive) => archive.threadId !== first)) {
      if (status === "forgotten" && !request.threadIds)
        addShortfall(report, schema, skipped(threadId, "it is forgotten"));
      else if (present?.has(threadId)) addShortfall(report, schema, skipped(threadId, "it is already live"));
      else wanted.push(threadId);
    }
    yield wanted;
  }
}
