import { cronTimes } from "../../workers/schedule.js";
import { readRuns } from "../catalog/runs.js";
import { findLayout, TABLE_NAMES } from "../checkpoints/layout.js";
import { readTableSizes } from "../checkpoints/measure.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import type { Settings } from "../settings/settings.js";
import { DAY, SECOND } from "../settings/units.js";
import type { SweepTotals } from "../sweep/report.js";
import { type CatalogCounts, lastNightlyRun, readHealthFigures } from "./catalog-queries.js";
import type { Depth } from "./queue-depth.js";

/** One gauge of the deployment, named without `coldthread_`. One with no value is left out of the scrape. */
export interface Fact {
  name: string;
  help: string;
  value: number | null | undefined | [labels: Record<string, string>, value: number][];
}

/** A run that is still going is among the newest. */
const RECENT_RUNS = 100;

export function fact(name: string, help: string, value: Fact["value"] | boolean): Fact {
  return { name, help, value: typeof value === "boolean" ? Number(value) : value };
}

export function by(label: string, values: Record<string, number | boolean>): Fact["value"] {
  return Object.entries(values).map(([key, value]) => [{ [label]: key }, Number(value)]);
}

export async function catalogFacts(sql: Sql, settings: Settings): Promise<Fact[]> {
  const vitals = await readHealthFigures(sql);
  const success = await lastNightlyRun(sql, "successful");
  const running = (await readRuns(sql, RECENT_RUNS)).filter(({ outcome }) => outcome === "running");
  const due = nextSweep(settings, (success?.startedAt ?? vitals.createdAt) * SECOND) / SECOND;
  return [
    fact(
      "last_successful_sweep_timestamp_seconds",
      "When a full sweep last ended with no failure; 0 if none has.",
      success?.finishedAt ?? 0,
    ),
    fact("sweep_due_timestamp_seconds", "When the sweep after the last successful one is, or was, to start.", due),
    fact("sweeps_running", "Sweeps of any kind that are under way.", running.length),
    ...(await lastSweepFacts(sql)),
    fact("damaged_archives", "Archives that failed their last check.", vitals.damaged),
    fact(
      "oldest_check_timestamp_seconds",
      "When the longest unchecked archive was read back, or seen in cold storage.",
      vitals.oldestCheckAt,
    ),
    fact("paused", "1 while deletion is paused.", vitals.paused),
    fact("rebuilding", "1 while a rebuild of the catalog is unfinished.", vitals.rebuilding),
    fact("pending_erasures", "Erasures that were asked for and are not finished.", vitals.pendingErasures),
    fact("oldest_pending_erasure_timestamp_seconds", "When the oldest was asked for.", vitals.oldestErasureAt),
    fact("unsealed_journal_entries", "Journal entries that are not in the chain yet.", vitals.unsealedEntries),
  ];
}

/** With no schedule, something else is taken to run a sweep each day. */
function nextSweep({ schedule }: Settings, after: number): number {
  return schedule ? cronTimes(schedule.cron, schedule.timezone).next(Math.floor(after)) : after + DAY;
}

async function lastSweepFacts(sql: Sql): Promise<Fact[]> {
  const last = await lastNightlyRun<SweepTotals>(sql, "any");
  if (!last) return [];
  const { archived, skipped, failed, kept, healed, unhealed, damaged, ...totals } = last.totals;
  const threads = { archived, skipped, failed, kept, healed, unhealed, damaged };
  const bytes = { source: totals.sourceBytes, stored: totals.storedBytes };
  return [
    fact("last_sweep_timestamp_seconds", "When the last full sweep ended.", last.finishedAt),
    fact("last_sweep_failed", "1 if it, or any of its threads, failed.", last.failed),
    fact("last_sweep_cut_short", "1 if it stopped before the last thread.", totals.stopped !== null),
    fact("last_sweep_duration_seconds", "How long it ran.", totals.seconds),
    fact("last_sweep_backed_off_seconds", "How long it waited for a strained database.", totals.backedOffSeconds),
    fact("last_sweep_threads", "Its threads, by what became of them.", by("result", threads)),
    fact("last_sweep_bytes", "What it archived, as rows and as objects.", by("kind", bytes)),
    fact("backlog_threads", "Threads that it found due and did not archive.", skipped + failed),
  ];
}

export function inventoryFacts({ takenAt, archives, sourceBytes, storedBytes, holds, threads }: CatalogCounts): Fact[] {
  const bytes = { source: sourceBytes, stored: storedBytes };
  return [
    fact("archives", "Archives, of every generation.", archives),
    fact("archive_bytes", "Their size, as rows and as objects.", by("kind", bytes)),
    fact("cold_threads", "Threads whose rows have left Postgres, in whole or part.", by("status", threads)),
    fact("holds", "Legal holds in force.", holds),
    fact("inventory_timestamp_seconds", "When archives, their bytes, cold threads and holds were counted.", takenAt),
  ];
}

/** From the sizes of the tables' files: no row is read. */
export async function tableFacts(sql: Sql, settings: Settings): Promise<Fact[]> {
  const bytes = Object.fromEntries(TABLE_NAMES.map((table) => [table, 0]));
  for (const schema of await sweptSchemas({ db: sql, settings })) {
    const layout = await findLayout(sql, schema);
    for (const { table, tableBytes, indexBytes } of layout ? await readTableSizes(sql, layout) : []) {
      bytes[table] = (bytes[table] ?? 0) + tableBytes + indexBytes;
    }
  }
  return [fact("table_bytes", "Size on disk of LangGraph's tables, with their indexes.", by("table", bytes))];
}

export function queueFacts(depths: Depth[]): Fact[] {
  const jobs: Fact["value"] = depths.map(({ queue, state, jobs }) => [{ queue, state }, jobs]);
  return [fact("queue_jobs", "Unfinished jobs.", jobs)];
}
