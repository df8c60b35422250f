import pLimit from "p-limit";
import { readArchives } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { type ArchiveFilter, archivePages } from "../catalog/listing.js";
import { lockThread } from "../catalog/locks.js";
import { extendRetention } from "../catalog/retention.js";
import { UsageError } from "../errors.js";
import type { Context } from "./context.js";
import { init, requireCatalog } from "./init.js";
import { requireGrounds } from "./journal/grounds.js";
import { publishJournal } from "./journal/publish.js";
import { noSuchArchive } from "./reading/chain.js";
import type { Selection } from "./reading/selected-threads.js";
import { requireIndexed } from "./reading/selected-threads.js";
import { stopsEveryThread } from "./results/outage.js";
import { addShortfall, failed, noShortfall, type Shortfall, skipped, type Watch } from "./results/outcomes.js";
import { waitingOnStore } from "./storage/timeouts.js";

export interface ExtendRequest extends Selection {
  /** Every archived thread of the schema. */
  all?: boolean | undefined;
  until: Date;
  reason: string;
}

export interface ExtendReport extends Shortfall {
  extended: number;
  until: Date;
}

/** Keeps every archive of the threads until a later date, in the store's lock too. Nothing ever shortens it. */
export async function extend(context: Context, request: ExtendRequest, watch: Watch = {}): Promise<ExtendReport> {
  const { settings } = context;
  const { schema = settings.schema, threadIds, where, until } = request;
  requireGrounds({ "--reason": request.reason });
  if (request.all ? threadIds : !threadIds && !where) {
    throw new UsageError("Name threads or give --all", {
      hint: "Give thread ids, --threads-from, --where, or --all alone.",
    });
  }
  if (!(until > new Date()))
    throw new UsageError("--until is not in the future", { hint: "Give a date such as 2035-12-31." });
  await requireCatalog(context);
  await init(context);
  const report: ExtendReport = { extended: 0, until, ...noShortfall() };
  let fatal = false;
  for await (const page of threadPages(context, { schemas: [schema], threadIds, where, current: true })) {
    await pLimit(settings.limits.concurrency).map(page, async (threadId) => {
      if (fatal || watch.signal?.aborted) return;
      try {
        if (await extendThread(context, schema, threadId, request)) report.extended++;
        else addShortfall(report, schema, skipped(threadId, "it is already kept that long"));
      } catch (error) {
        addShortfall(report, schema, failed(threadId, error));
        fatal ||= await stopsEveryThread(context, error);
      }
      watch.onProgress?.({ done: report.extended + report.skipped + report.failed, total: null, bytes: 0 });
    });
    if (fatal || watch.signal?.aborted) break;
  }
  await publishJournal(context);
  return report;
}

async function* threadPages(context: Context, filter: ArchiveFilter): AsyncGenerator<string[]> {
  if (filter.threadIds && !filter.where) return yield [...new Set(filter.threadIds)];
  await requireIndexed(context, filter);
  for await (const page of archivePages(context.db, filter)) yield page.map(({ threadId }) => threadId);
}

/** The archive's header cannot change, so it is from the journal that a rebuild learns the new date. */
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
    const shorter = archives.filter(({ retainUntil }) => retainUntil < until);
    if (shorter.length === 0) return false;
    if (mode !== "off") for (const archive of shorter) await store.extendLock(archive, { mode, until });
    await extendRetention(tx, schema, threadId, until);
    const details = { until, keys: shorter.map(({ key }) => key) };
    await appendJournal(tx, author, [{ action: "extend", thread: { schema, threadId }, details, note: reason }]);
    return true;
  }, waitingOnStore(settings));
}
