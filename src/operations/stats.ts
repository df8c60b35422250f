import { type CatalogAccess, unlessDenied } from "../catalog/access.js";
import { type ArchiveTotals, type RecordedSize, readArchiveTotals, readRecordedSizes } from "../catalog/totals.js";
import { measureThreads } from "../checkpoints/measure.js";
import { countOrphans, type Orphans } from "../checkpoints/orphans.js";
import { bytesOnDisk, type TableSize } from "../checkpoints/table-sizes.js";
import { DAY } from "../settings/duration.js";
import type { Settings } from "../settings/settings.js";
import type { Context } from "./context.js";
import { beginReading, type Reading } from "./plan/reading.js";
import { schemasOf } from "./schemas.js";
import { type Census, countThread, emptyCensus, type Tally } from "./stats/census.js";
import { candidatePages } from "./sweep/candidates.js";
import { measureTables } from "./sweep/disk.js";

export interface Stats extends Omit<Census, "begunLast30Days" | "withoutCheckpoint"> {
  at: Date;
  catalog: CatalogAccess;
  tables: TableStats[];
  bytesOnDisk: number;
  /** The rows of the threads `withoutCheckpoint` are among the blobs and writes. */
  orphans: Orphans & { withoutCheckpoint: Tally };
  growth: Growth;
  /** Null where there is no catalog to read. */
  archived: (ArchiveTotals & { ratio: number | null }) | null;
  monthlyCost: MonthlyCost;
}

export interface TableStats extends Omit<TableSize, "mayVacuum"> {
  /** An estimate: the dead rows' share of `tableBytes`. */
  deadBytes: number;
}

export interface Growth {
  /** A floor: it misses what older threads gained, and what has been archived or deleted since. */
  begunLast30Days: Tally;
  recorded: RecordedSize[];
  /** Net of sweeps, since the first of `recorded`. Null until that is a day old. */
  bytesPerDay: number | null;
}

export interface MonthlyCost {
  prices: Settings["prices"];
  postgres: number;
  /** These two are null where the role may not read the catalog. */
  store: number | null;
  /** What the rows that have left would cost in Postgres, uncompressed and without indexes. */
  coldInPostgres: number | null;
}

type Stored = Pick<ArchiveTotals, "storedBytes" | "coldSourceBytes">;

const NOTHING_ARCHIVED: Stored = { storedBytes: 0, coldSourceBytes: 0 };
const RECORDED_SIZES = 30;

/** Sizes, threads, savings and cost, from one pass over the threads. Writes nothing. */
export async function stats(context: Context, onCount?: (threads: number) => void): Promise<Stats> {
  const { db, settings } = context;
  const reading = await beginReading(context, {});
  const { layouts, catalog, judging } = reading;
  const sizes = await measureTables(context, layouts);
  const { census, orphans, leftByTrims } = await takeCensus(context, reading, onCount);
  const { begunLast30Days, withoutCheckpoint, ...threads } = census;
  const readable = catalog === "readable";
  const archived = readable ? await readArchiveTotals(db, await schemasOf(context)) : null;
  const recorded = (readable && (await unlessDenied(readRecordedSizes(db, RECORDED_SIZES)))) || [];
  const bytes = bytesOnDisk(sizes);
  // A trimmed thread's archive also has the rows that stayed.
  if (archived) archived.coldSourceBytes = Math.max(0, archived.coldSourceBytes - leftByTrims);
  return {
    at: judging.now,
    catalog,
    tables: sizes.map(tableStats),
    bytesOnDisk: bytes,
    ...threads,
    orphans: { ...orphans, withoutCheckpoint },
    growth: { begunLast30Days, recorded, bytesPerDay: dailyGrowth(recorded[0], { at: judging.now, bytes }) },
    archived: archived && {
      ...archived,
      ratio: archived.archives ? archived.sourceBytes / archived.storedBytes : null,
    },
    monthlyCost: monthlyCost(settings.prices, bytes, catalog === "absent" ? NOTHING_ARCHIVED : archived),
  };
}

async function takeCensus(
  { db }: Context,
  { layouts, judging }: Reading,
  onCount?: (threads: number) => void,
): Promise<{ census: Census; orphans: Orphans; leftByTrims: number }> {
  const census = emptyCensus();
  const orphans = { blobs: 0, writes: 0 };
  let leftByTrims = 0;
  for (const layout of layouts) {
    for await (const page of candidatePages(db, { layouts: [layout] }, judging)) {
      const ids = page.map(({ facts }) => facts.threadId);
      const unmeasured = page.filter(({ size }) => !size).map(({ facts }) => facts.threadId);
      const [sizes, found] = await db.transaction(
        async (tx) => [await measureThreads(tx, layout, unmeasured), await countOrphans(tx, layout, ids)] as const,
        { snapshot: true },
      );
      for (const thread of page) {
        const size = thread.size ?? sizes.get(thread.facts.threadId);
        if (size) countThread(census, thread, size, judging.now);
        if (size && thread.record.status === "trimmed") leftByTrims += size.bytes;
      }
      orphans.blobs += found.blobs;
      orphans.writes += found.writes;
      onCount?.(census.total.threads);
    }
  }
  return { census, orphans, leftByTrims };
}

function tableStats({ mayVacuum: _, ...size }: TableSize): TableStats {
  const deadShare = size.deadRows / Math.max(1, size.liveRows + size.deadRows);
  return { ...size, deadBytes: Math.round(deadShare * size.tableBytes) };
}

function dailyGrowth(first: RecordedSize | undefined, last: RecordedSize): number | null {
  if (!first) return null;
  const days = (last.at.getTime() - first.at.getTime()) / DAY;
  return days < 1 ? null : Math.round((last.bytes - first.bytes) / days);
}

function monthlyCost(prices: Settings["prices"], tableBytes: number, archived: Stored | null): MonthlyCost {
  const cost = (bytes: number, price: number): number => (bytes / 1e9) * price;
  return {
    prices,
    postgres: cost(tableBytes, prices.postgres),
    store: archived && cost(archived.storedBytes, prices.store),
    coldInPostgres: archived && cost(archived.coldSourceBytes, prices.postgres),
  };
}
