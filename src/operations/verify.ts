import pLimit from "p-limit";
import { type ArchiveId, type ArchiveRecord, type Check, recordChecks } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { archivePages, countArchives } from "../catalog/listing.js";
import { DamagedError, NotReadyError, toProblem } from "../errors.js";
import type { Context } from "./context.js";
import { damageOf } from "./reading/read-pinned.js";
import { stopsEveryThread } from "./results/outage.js";
import { addShortfall, failed, LISTED, noShortfall, type Shortfall, type Watch } from "./results/outcomes.js";
import { namedArchives } from "./selection/choose.js";
import { readOrInspect } from "./upkeep/cold-archives.js";

export interface VerifyRequest {
  /** Every generation of these threads. Without them, every archive of the settings' schemas. */
  threadIds?: string[];
  where?: Record<string, string>;
  /** A share, from 0 to 1, chosen at random and rounded up. */
  sample?: number;
}

export interface VerifyReport extends Pick<Shortfall, "failed" | "failures"> {
  /** Archives that were read to a verdict, damaged ones included. */
  checked: number;
  damaged: number;
  /** In a cold storage class, so not read. That is not damage. */
  cold: number;
  storedBytes: number;
  damages: (ArchiveId & { key: string; message: string })[];
}

const AT_ONCE = 16;

/** Reads archives back whole, checks them against the catalog, and records the verdicts. */
export async function verify(context: Context, request: VerifyRequest = {}, watch: Watch = {}): Promise<VerifyReport> {
  const { db } = context;
  const { threadIds, where, sample = 1 } = request;
  const filter = await namedArchives(context, { threadIds, where });
  const population = await countArchives(db, filter);
  const total = Math.ceil(population * sample - 1e-9);
  const pages = sample < 1 ? sampled(archivePages(db, filter), population, total) : archivePages(db, filter);
  return checkArchives(context, () => pages, total, watch);
}

export async function checkArchives<Archive extends ArchiveRecord>(
  context: Context,
  pages: () => AsyncIterable<Archive[]>,
  total: number | null,
  { onProgress, signal }: Watch,
  read: (context: Context, archive: Archive) => Promise<void> = readOrInspect,
): Promise<VerifyReport> {
  await context.store();
  const shortfall = noShortfall();
  const report: VerifyReport = {
    checked: 0,
    damaged: 0,
    cold: 0,
    failed: 0,
    storedBytes: 0,
    damages: [],
    failures: shortfall.failures,
  };
  let fatal = false;
  for await (const page of pages()) {
    const checks: Check[] = [];
    await pLimit(AT_ONCE).map(page, async (archive) => {
      if (fatal || signal?.aborted) return;
      try {
        checks.push({ ...archive, damage: await check(read(context, archive), archive, report) });
      } catch (error) {
        if (error instanceof NotReadyError) report.cold++;
        else {
          addShortfall(shortfall, archive.schema, failed(archive.threadId, error));
          report.failed++;
          fatal ||= await stopsEveryThread(context, error);
        }
      }
      onProgress?.({ done: report.checked + report.cold + report.failed, total, bytes: report.storedBytes });
    });
    await record(context, checks);
    if (fatal || signal?.aborted) break;
  }
  return report;
}

/** Returns the damage, if any. */
async function check(reading: Promise<void>, archive: ArchiveRecord, report: VerifyReport): Promise<string | null> {
  const { schema, threadId, generation, key } = archive;
  const error = await reading.catch((cause: unknown) => {
    if (cause instanceof DamagedError) return cause;
    throw cause;
  });
  report.checked++;
  report.storedBytes += archive.storedBytes;
  if (!error) return null;
  if (report.damaged++ < LISTED)
    report.damages.push({ schema, threadId, generation, key, message: toProblem(error).message });
  return damageOf(error);
}

/** Sound archives share one journal entry, or a monthly scrub would outgrow the catalog. */
async function record({ db, author }: Context, checks: Check[]): Promise<void> {
  if (checks.length === 0) return;
  const damaged = checks.filter(({ damage }) => damage !== null);
  await db.transaction(async (tx) => {
    await recordChecks(tx, checks);
    await appendJournal(tx, author, [
      { action: "verify", details: { checked: checks.length, damaged: damaged.length } },
      ...damaged.map(({ schema, threadId, generation }) => ({
        action: "damage",
        thread: { schema, threadId },
        details: { generation },
      })),
    ]);
  });
}

/** Exactly `wanted` of the `population`, each as likely as any other, in one pass. */
export async function* sampled<T>(pages: AsyncIterable<T[]>, population: number, wanted: number): AsyncGenerator<T[]> {
  let [left, needed] = [population, wanted];
  for await (const page of pages) yield page.filter(() => Math.random() * Math.max(left--, 1) < needed && needed-- > 0);
}
