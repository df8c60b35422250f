import pLimit from "p-limit";
import { UsageError } from "../base/errors.js";
import { extendRetention, readArchives } from "../catalog/archives.js";
import { appendJournal, type ThreadName } from "../catalog/journal.js";
import { lockThread } from "../catalog/locks.js";
import { type Context, storeWaitTimeouts } from "../core/context.js";
import { claimStore, requireCatalog } from "../core/init.js";
import { publishJournal, requireReason } from "../core/journal.js";
import {
  addUnfinishedThread,
  failed,
  noUnfinishedThreads,
  skipped,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import { noSuchArchive } from "../core/read-archive.js";
import { openSelection, resolveThreads, type Selection, selectedPages, type UnlabelledCount } from "../core/select.js";

export interface ExtendRequest extends Omit<Selection, "since" | "until"> {
  /** Every archived thread. */
  all?: boolean | undefined;
  until: Date;
  reason: string;
}

export interface ExtendReport extends UnfinishedThreads, UnlabelledCount {
  extended: number;
  until: Date;
}

/** Keeps every archive of the threads until a later date, in the store's lock too. Nothing ever shortens it. */
export async function extend(context: Context, request: ExtendRequest, options: Watch = {}): Promise<ExtendReport> {
  const { settings } = context;
  const { threadIds, where, until } = request;
  requireReason({ reason: request.reason });
  if (request.all ? threadIds : !threadIds && !where) {
    throw new UsageError("Name threads or give --all", {
      hint: "Give thread ids, --threads-from, --where, or --all alone.",
    });
  }
  if (!(until > new Date()))
    throw new UsageError("--until is not in the future", { hint: "Give a date such as 2035-12-31." });
  await requireCatalog(context);
  await claimStore(context);
  const report: ExtendReport = { extended: 0, until, unlabelled: 0, ...noUnfinishedThreads() };
  let stopped = false;
  for await (const page of threadPages(context, { ...request, until: undefined }, report)) {
    await pLimit(settings.limits.concurrency).map(page, async ({ schema, threadId }) => {
      if (stopped || options.signal?.aborted) return;
      try {
        if (await extendThread(context, schema, threadId, request)) report.extended++;
        else addUnfinishedThread(report, schema, skipped(threadId, "it is already kept that long"));
      } catch (error) {
        addUnfinishedThread(report, schema, failed(threadId, error));
        stopped ||= await stopsEveryThread(context, error);
      }
      options.onProgress?.({ done: report.extended + report.skipped + report.failed, total: null, bytes: 0 });
    });
    if (stopped || options.signal?.aborted) break;
  }
  await publishJournal(context);
  return report;
}

async function* threadPages(
  context: Context,
  selection: Selection,
  coverage: UnlabelledCount,
): AsyncGenerator<ThreadName[]> {
  if (selection.threadIds && !selection.where) {
    const { threads, unknown } = await resolveThreads(context, selection, { everywhere: true });
    return yield [...threads, ...unknown];
  }
  for await (const page of selectedPages(context, await openSelection(context, selection), coverage))
    yield page.filter(({ generation }) => generation !== null);
}

/**
 * Returns whether any date moved. An archive's header cannot change, so a rebuild learns the new date from the journal.
 */
async function extendThread(
  context: Context,
  schema: string,
  threadId: string,
  request: ExtendRequest,
): Promise<boolean> {
  const { db, settings, author } = context;
  const { until, reason } = request;
  const mode = settings.retention.objectLock;
  const store = await context.store();
  if (threadId.includes("\0")) throw noSuchArchive({ schema, threadId });
  return db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    const archives = await readArchives(tx, schema, [threadId]);
    if (archives.length === 0) throw noSuchArchive({ schema, threadId });
    const endingEarlier = archives.filter(({ retainUntil }) => retainUntil < until);
    if (endingEarlier.length === 0) return false;
    if (mode !== "off") for (const archive of endingEarlier) await store.extendLock(archive, { mode, until });
    await extendRetention(tx, schema, threadId, until);
    const details = { until, keys: endingEarlier.map(({ key }) => key) };
    await appendJournal(tx, author, [{ action: "extend", thread: { schema, threadId }, details, note: reason }]);
    return true;
  }, storeWaitTimeouts(settings));
}
