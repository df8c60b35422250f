// `coldthread stats` and `coldthread runs`.

import { NotFoundError } from "../base/errors.js";
import { readJob } from "../catalog/jobs.js";
import { type CatalogReadability, unlessDenied } from "../catalog/migrate.js";
import { type Run, readRun, readRuns } from "../catalog/runs.js";
import { totalOf } from "../checkpoints/layout.js";
import {
  bytesOnDisk,
  countOrphans,
  measureThreads,
  type Orphans,
  type TableSize,
  type ThreadSize,
} from "../checkpoints/measure.js";
import type { ThreadFacts } from "../checkpoints/state.js";
import type { Context } from "../core/context.js";
import { type Candidate, candidatePages } from "../core/decide-threads.js";
import { resolveSchemas } from "../core/find-threads.js";
import { requireCatalog } from "../core/init.js";
import type { Sql } from "../db/database.js";
import { type Settings, THREAD_STATES, type ThreadState } from "../settings/settings.js";
import { DAY } from "../settings/units.js";
import { type PlanInputs, readPlanInputs } from "../sweep/plan.js";
import { type SweepJob, threadsByCause } from "../sweep/record.js";
import type { ThreadsOfCause } from "../sweep/report.js";
import { measureTables } from "../sweep/report.js";

export interface Stats extends Omit<ThreadCounts, "begunLast30Days" | "withoutCheckpoint"> {
  at: Date;
  catalog: CatalogReadability;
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
  /** A lower bound: it misses what older threads gained, and what has been archived or deleted since. */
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

/** `bytes` is as Postgres stores the rows, without indexes. */
export interface Tally {
  threads: number;
  rows: number;
  bytes: number;
}

export interface ListedThread extends Pick<ThreadFacts, "threadId" | "state" | "lastActivity"> {
  schema: string;
  rows: number;
  bytes: number;
}

/** Each band of idle time, and the days at which it ends. */
const AGE_BANDS = [
  ["under 1d", 1],
  ["1d to 7d", 7],
  ["7d to 14d", 14],
  ["14d to 30d", 30],
  ["30d to 90d", 90],
  ["90d to 365d", 365],
  ["over 365d", Infinity],
] as const;

type AgeBand = (typeof AGE_BANDS)[number][0] | "no time";

/** The live threads, summed up. Its size is fixed, however many threads are counted. */
export interface ThreadCounts {
  total: Tally;
  byState: Record<ThreadState, Tally>;
  byAge: Record<AgeBand, Tally>;
  /** What the policy would archive now. */
  due: Tally;
  largest: ListedThread[];
  /** Not finished, and idle for over 30 days. */
  staleOpen: Tally & { oldest: ListedThread[] };
  begunLast30Days: Tally;
  withoutCheckpoint: Tally;
}

export interface ArchiveTotals {
  /** Every generation counts. */
  archives: number;
  threads: number;
  sourceBytes: number;
  storedBytes: number;
  damaged: number;
  /** Threads whose rows have left Postgres, in whole or part, and the size of the rows in their current archives. */
  coldThreads: number;
  coldSourceBytes: number;
}

export interface RecordedSize {
  at: Date;
  bytes: number;
}

type ArchivedBytes = Pick<ArchiveTotals, "storedBytes" | "coldSourceBytes">;

const NOTHING_ARCHIVED: ArchivedBytes = { storedBytes: 0, coldSourceBytes: 0 };
const RECORDED_SIZES = 30;

const MONTH: number = 30 * DAY;
const LISTED_THREADS = 10;

/** Sizes, threads, savings and cost, from one pass over the threads. Writes nothing. */
export async function stats(context: Context, onCount?: (threads: number) => void): Promise<Stats> {
  const { db, settings } = context;
  const inputs = await readPlanInputs(context, {});
  const { layouts, catalog, decisionInputs } = inputs;
  const sizes = await measureTables(context, layouts);
  const { counts, orphans, leftByTrims } = await countLiveThreads(context, inputs, onCount);
  const { begunLast30Days, withoutCheckpoint, ...threads } = counts;
  const readable = catalog === "readable";
  const archived = readable ? await readArchiveTotals(db, await resolveSchemas(context)) : null;
  const recorded = (readable && (await unlessDenied(readRecordedSizes(db, RECORDED_SIZES)))) || [];
  const bytes = bytesOnDisk(sizes);
  // A trimmed thread's archive also has the rows that stayed.
  if (archived) archived.coldSourceBytes = Math.max(0, archived.coldSourceBytes - leftByTrims);
  return {
    at: decisionInputs.now,
    catalog,
    tables: sizes.map(tableStats),
    bytesOnDisk: bytes,
    ...threads,
    orphans: { ...orphans, withoutCheckpoint },
    growth: { begunLast30Days, recorded, bytesPerDay: dailyGrowth(recorded[0], { at: decisionInputs.now, bytes }) },
    archived: archived && {
      ...archived,
      ratio: archived.archives ? archived.sourceBytes / archived.storedBytes : null,
    },
    monthlyCost: monthlyCost(settings.prices, bytes, catalog === "absent" ? NOTHING_ARCHIVED : archived),
  };
}

/** The history of sweeps, newest first. */
export async function runs(context: Context, limit = 20): Promise<Run[]> {
  await requireCatalog(context);
  return readRuns(context.db, limit);
}

/** One run, with the threads that failed for each cause. */
export async function runWithThreads(
  context: Context,
  id: number,
): Promise<Omit<Run, "causes"> & { causes: ThreadsOfCause[] }> {
  await requireCatalog(context);
  const run = await readRun(context.db, id);
  const job = run && (await readJob<SweepJob>(context.db, run.jobId));
  if (!run || !job) throw new NotFoundError(`There is no run ${id}`, { hint: "Run `coldthread runs` to list them." });
  return { ...run, causes: threadsByCause(run, job) };
}

async function countLiveThreads(
  { db }: Context,
  { layouts, decisionInputs }: PlanInputs,
  onCount?: (threads: number) => void,
): Promise<{ counts: ThreadCounts; orphans: Orphans; leftByTrims: number }> {
  const counts = emptyThreadCounts();
  const orphans = { blobs: 0, writes: 0 };
  let leftByTrims = 0;
  for (const layout of layouts) {
    for await (const page of candidatePages(db, { layouts: [layout] }, decisionInputs)) {
      const ids = page.map(({ facts }) => facts.threadId);
      const unmeasured = page.filter(({ size }) => !size).map(({ facts }) => facts.threadId);
      const [sizes, found] = await db.transaction(
        async (tx) => [await measureThreads(tx, layout, unmeasured), await countOrphans(tx, layout, ids)] as const,
        { snapshot: true },
      );
      for (const thread of page) {
        const size = thread.size ?? sizes.get(thread.facts.threadId);
        if (size) countThread(counts, thread, size, decisionInputs.now);
        if (size && thread.record.status === "trimmed") leftByTrims += size.bytes;
      }
      orphans.blobs += found.blobs;
      orphans.writes += found.writes;
      onCount?.(counts.total.threads);
    }
  }
  return { counts, orphans, leftByTrims };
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

function monthlyCost(prices: Settings["prices"], tableBytes: number, archived: ArchivedBytes | null): MonthlyCost {
  const cost = (bytes: number, price: number): number => (bytes / 1e9) * price;
  return {
    prices,
    postgres: cost(tableBytes, prices.postgres),
    store: archived && cost(archived.storedBytes, prices.store),
    coldInPostgres: archived && cost(archived.coldSourceBytes, prices.postgres),
  };
}

export function emptyThreadCounts(): ThreadCounts {
  return {
    total: emptyTally(),
    byState: emptyTallies(THREAD_STATES),
    byAge: emptyTallies([...AGE_BANDS.map(([name]) => name), "no time"]),
    due: emptyTally(),
    largest: [],
    staleOpen: { ...emptyTally(), oldest: [] },
    begunLast30Days: emptyTally(),
    withoutCheckpoint: emptyTally(),
  };
}

export function countThread(
  counts: ThreadCounts,
  { schema, facts, decision }: Candidate,
  size: ThreadSize,
  now: Date,
): void {
  const { threadId, state, firstActivity, lastActivity } = facts;
  const thread = { schema, threadId, state, lastActivity, rows: totalOf(size.rows), bytes: size.diskBytes };
  const add = (tally: Tally): void => {
    tally.threads++;
    tally.rows += thread.rows;
    tally.bytes += thread.bytes;
  };
  const idle = lastActivity ? now.getTime() - lastActivity.getTime() : Number.NaN;
  add(counts.total);
  add(counts.byState[state]);
  add(counts.byAge[AGE_BANDS.find(([, days]) => idle < days * DAY)?.[0] ?? "no time"]);
  if (decision.action === "archive") add(counts.due);
  if (firstActivity && now.getTime() - firstActivity.getTime() < MONTH) add(counts.begunLast30Days);
  if (size.rows.checkpoints === 0) add(counts.withoutCheckpoint);
  keepTop(counts.largest, thread, ({ bytes }) => bytes);
  if (state !== "finished" && idle > MONTH) {
    add(counts.staleOpen);
    keepTop(counts.staleOpen.oldest, thread, (other) => -Number(other.lastActivity));
  }
}

/** Keeps the highest-ranking threads in `top`, in order. */
function keepTop(top: ListedThread[], thread: ListedThread, rank: (thread: ListedThread) => number): void {
  const index = top.findLastIndex((other) => rank(other) >= rank(thread)) + 1;
  top.splice(index, 0, thread);
  top.splice(LISTED_THREADS);
}

function emptyTally(): Tally {
  return { threads: 0, rows: 0, bytes: 0 };
}

function emptyTallies<Name extends string>(names: readonly Name[]): Record<Name, Tally> {
  return Object.fromEntries(names.map((name) => [name, emptyTally()])) as Record<Name, Tally>;
}

export async function readArchiveTotals(sql: Sql, schemas: string[]): Promise<ArchiveTotals> {
  const cold = "filter (where a.generation = t.generation and t.status <> 'live')";
  const [totals] = await sql.query<ArchiveTotals>(
    `select count(*)::int as archives, count(*) filter (where a.generation = t.generation)::int as threads,
        coalesce(sum(source_bytes), 0)::float8 as "sourceBytes", coalesce(sum(stored_bytes), 0)::float8 as "storedBytes",
        count(damage)::int as damaged, count(*) ${cold}::int as "coldThreads",
        coalesce(sum(source_bytes) ${cold}, 0)::float8 as "coldSourceBytes"
      from coldthread.archives a join coldthread.threads t using (schema_name, thread_id) where schema_name = any($1)`,
    [schemas],
  );
  if (!totals) throw new Error("An aggregate returned no row");
  return totals;
}

/** The size on disk of the tables after each of the last sweeps that deleted rows, oldest first. */
export async function readRecordedSizes(sql: Sql, limit: number): Promise<RecordedSize[]> {
  const sizes = await sql.query<RecordedSize>(
    `select finished_at as at, (totals#>>'{disk,bytesAfter}')::float8 as bytes from coldthread.jobs
      where run is not null and totals#>>'{disk,bytesAfter}' is not null order by run desc limit $1`,
    [limit],
  );
  return sizes.reverse();
}
