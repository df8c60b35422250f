// `coldthread verify` and the workers' scrub: read archives whole, and record which are damaged.
import pLimit from "p-limit";
import { DamagedError, NotReadyError, SupersededError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import {
  type ArchiveId,
  type ArchiveRecord,
  type ArchiveToVerify,
  pagesToVerify,
  recordIntact,
  recordSeenCold,
  recordVerifyResults,
  type VerifyResult,
} from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { archivePages, countArchives, countDamaged } from "../catalog/listing.js";
import type { Context } from "../core/context.js";
import { requireCatalog } from "../core/init.js";
import {
  addUnfinishedThread,
  failed,
  MAX_LISTED,
  noUnfinishedThreads,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import { damageOf, readWithoutMarking } from "../core/read-archive.js";
import { checkedArchiveFilter } from "../core/select.js";
import { notify } from "../core/webhook.js";
import { databaseTime } from "../db/database.js";

export interface VerifyRequest {
  /** Every generation of these threads. Without them, every archive of the settings' schemas. */
  threadIds?: string[];
  where?: Record<string, string>;
  /** A share, from 0 to 1, chosen at random and rounded up. */
  sample?: number;
}

export interface VerifyReport extends Pick<UnfinishedThreads, "failed" | "failures"> {
  /** Archives that were found to be intact or damaged. */
  checked: number;
  damaged: number;
  /** In a cold storage class, so not read. That is not damage. */
  cold: number;
  storedBytes: number;
  damages: (ArchiveId & { key: string; message: string })[];
}

const READS_AT_ONCE = 16;

/** An archive is due for the scrub this far into `scrub.every`, which leaves the rest of the period for reading it. */
const DUE_AT = 0.8;

/**
 * Neither Intelligent-Tiering nor, by default, a lifecycle rule moves a smaller object to a cold class. So the scrub
 * does not ask for the class of one.
 */
const SMALLEST_COLD_OBJECT = 128_000;

/** Reads archives back whole, checks them against the catalog, and records the results. */
export async function verify(context: Context, request: VerifyRequest = {}, watch: Watch = {}): Promise<VerifyReport> {
  const { db } = context;
  const { threadIds, where, sample = 1 } = request;
  const filter = await checkedArchiveFilter(context, { threadIds, where });
  const population = await countArchives(db, filter);
  const total = Math.ceil(population * sample - 1e-9);
  const pages = sample < 1 ? samplePages(archivePages(db, filter), population, total) : archivePages(db, filter);
  return verifyArchives(context, () => pages, total, watch);
}

/** Checks, longest unchecked first, every archive of any schema that would otherwise outlast `scrub.every`. */
export async function scrub(context: Context, watch: Watch = {}): Promise<VerifyReport> {
  const { db, settings, log } = context;
  const { every } = settings.scrub;
  await requireCatalog(context);
  const due = new Date(every === "never" ? 0 : (await databaseTime(db)).getTime() - DUE_AT * every);
  const report = await verifyArchives(context, () => pagesToVerify(db, due), null, watch, readUnlessCold);
  const { damages, failures, ...totals } = report;
  for (const { key, message } of damages) log.error({ key }, message);
  for (const { message } of failures) log.error({}, message);
  // Damage found earlier is reported again by every scrub, until it is fixed.
  const damaged = await countDamaged(db);
  if (damaged > 0 || report.failed > 0) {
    const error = `${damaged} archives are damaged and ${report.failed} could not be read. Run \`coldthread verify\`.`;
    log.error(totals, error);
    await notify(context, { event: "scrub", error, totals });
  }
  return report;
}

export async function verifyArchives<Archive extends ArchiveRecord>(
  context: Context,
  pages: () => AsyncIterable<Archive[]>,
  total: number | null,
  { onProgress, signal }: Watch,
  read: (context: Context, archive: Archive) => Promise<void> = readOrInspect,
): Promise<VerifyReport> {
  await context.store();
  const unfinished = noUnfinishedThreads();
  const report: VerifyReport = {
    checked: 0,
    damaged: 0,
    cold: 0,
    failed: 0,
    storedBytes: 0,
    damages: [],
    failures: unfinished.failures,
  };
  let fatal = false;
  for await (const page of pages()) {
    const results: VerifyResult[] = [];
    await pLimit(READS_AT_ONCE).map(page, async (archive) => {
      if (fatal || signal?.aborted) return;
      try {
        results.push({ ...archive, damage: await countResult(read(context, archive), archive, report) });
      } catch (error) {
        if (error instanceof NotReadyError) report.cold++;
        // Its successor was read whole a moment ago.
        else if (!(error instanceof SupersededError)) {
          addUnfinishedThread(unfinished, archive.schema, failed(archive.threadId, error));
          report.failed++;
          fatal ||= await stopsEveryThread(context, error);
        }
      }
      onProgress?.({ done: report.checked + report.cold + report.failed, total, bytes: report.storedBytes });
    });
    await recordResults(context, results);
    if (fatal || signal?.aborted) break;
  }
  return report;
}

/** Waits for one read, and counts it in the report. Returns what is damaged, if anything. */
async function countResult(
  reading: Promise<void>,
  archive: ArchiveRecord,
  report: VerifyReport,
): Promise<string | null> {
  const { schema, threadId, generation, key } = archive;
  const error = await reading.catch((cause: unknown) => {
    if (cause instanceof DamagedError) return cause;
    throw cause;
  });
  report.checked++;
  report.storedBytes += archive.storedBytes;
  if (!error) return null;
  if (report.damaged++ < MAX_LISTED)
    report.damages.push({ schema, threadId, generation, key, message: toProblem(error).message });
  return damageOf(error);
}

/** Intact archives share one journal entry, or a monthly scrub would outgrow the catalog. */
async function recordResults({ db, author }: Context, results: VerifyResult[]): Promise<void> {
  if (results.length === 0) return;
  const damaged = results.filter(({ damage }) => damage !== null);
  await db.transaction(async (tx) => {
    await recordVerifyResults(tx, damaged);
    await appendJournal(tx, author, [
      { action: "verify", details: { checked: results.length, damaged: damaged.length } },
      ...damaged.map(({ schema, threadId, generation }) => ({
        action: "damage",
        thread: { schema, threadId },
        details: { generation },
      })),
    ]);
  });
  await recordIntact(
    db,
    results.filter(({ damage }) => damage === null),
  );
}

/** Exactly `wanted` of the `population`, each as likely as any other, in one pass. */
export async function* samplePages<T>(
  pages: AsyncIterable<T[]>,
  population: number,
  wanted: number,
): AsyncGenerator<T[]> {
  let [left, needed] = [population, wanted];
  for await (const page of pages) yield page.filter(() => Math.random() * Math.max(left--, 1) < needed && needed-- > 0);
}

/** Reads an archive back. Of one that would have to thaw, checks the size instead, and throws `NotReadyError`. */
export async function readOrInspect(context: Context, archive: ArchiveRecord): Promise<void> {
  try {
    await readWithoutMarking(context, archive);
  } catch (error) {
    if (!(error instanceof NotReadyError)) throw error;
    const facts = await (await context.store()).inspect(archive);
    if (facts && facts.bytes !== archive.storedBytes) throw wrongSizeError(archive);
    if (facts) await recordSeenCold(context.db, archive);
    throw error;
  }
}

/** As `readOrInspect`, but also leaves unread what could be read only at a cost, unless it may have changed. */
export async function readUnlessCold(context: Context, archive: ArchiveToVerify): Promise<void> {
  const mayBeCold = archive.wasCold || archive.storedBytes >= SMALLEST_COLD_OBJECT;
  const facts = mayBeCold && !archive.damaged ? await (await context.store()).inspect(archive) : null;
  if (!facts?.cold || facts.bytes !== archive.storedBytes || facts.modifiedAt > archive.lookedAt) {
    return readOrInspect(context, archive);
  }
  await recordSeenCold(context.db, archive);
  throw new NotReadyError(`${archive.key} is in a cold storage class`);
}

function wrongSizeError({ generation, threadId, key }: ArchiveRecord): DamagedError {
  const cause = new DamagedError("the object in cold storage is not of the size that was written");
  return new DamagedError(`Generation ${generation} of thread ${quoted(threadId)} is damaged: ${cause.message}`, {
    hint: `Put ${key} back from a copy of the store, then run \`coldthread verify\`.`,
    cause,
  });
}
