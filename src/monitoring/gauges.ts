// The gauges that describe the whole deployment. They are read from the database and the queue, so every process reports
// the same values.
import { Gauge, Registry } from "prom-client";
import { cronTimes } from "../../workers/schedule.js";
import { readRuns } from "../catalog/runs.js";
import { findLayout, TABLE_NAMES } from "../checkpoints/layout.js";
import { readTableSizes } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import type { Backend } from "../queue/backend.js";
import { closeQueues, JobQueue, type JobType, openBackend, queueNames, readQueuePrefix } from "../queue/job-queue.js";
import type { Settings } from "../settings/settings.js";
import { DAY, SECOND } from "../settings/units.js";
import type { SweepTotals } from "../sweep/report.js";
import { type CatalogCounts, lastNightlyRun, readHealthFigures } from "./catalog-queries.js";

/** One gauge of the deployment, named without `coldthread_`. One with no value is left out of the scrape. */
export interface GaugeValue {
  name: string;
  help: string;
  value: number | null | undefined | [labels: Record<string, string>, value: number][];
}

/** A sweep that is still running is among this many of the newest. */
const RECENT_SWEEPS = 100;

export function gauge(name: string, help: string, value: GaugeValue["value"] | boolean): GaugeValue {
  return { name, help, value: typeof value === "boolean" ? Number(value) : value };
}

/** One series for each entry, with its key as the value of `label`. */
export function byLabel(label: string, values: Record<string, number | boolean>): GaugeValue["value"] {
  return Object.entries(values).map(([key, value]) => [{ [label]: key }, Number(value)]);
}

export function toRegistry(gauges: GaugeValue[]): Registry {
  const registry = new Registry();
  for (const { name, help, value } of gauges) {
    if (value === null || value === undefined) continue;
    const series: GaugeValue["value"] = typeof value === "number" ? [[{}, value]] : value;
    const labelNames = Object.keys(series[0]?.[0] ?? {});
    const metric = new Gauge({ name: `coldthread_${name}`, help, labelNames, registers: [registry] });
    for (const [labels, number] of series) metric.set(labels, number);
  }
  return registry;
}

export async function catalogGauges(sql: Sql, settings: Settings): Promise<GaugeValue[]> {
  const vitals = await readHealthFigures(sql);
  const success = await lastNightlyRun(sql, "successful");
  const running = (await readRuns(sql, RECENT_SWEEPS)).filter(({ outcome }) => outcome === "running");
  const due = nextSweep(settings, (success?.startedAt ?? vitals.createdAt) * SECOND) / SECOND;
  return [
    gauge(
      "last_successful_sweep_timestamp_seconds",
      "When a full sweep last ended with no failure; 0 if none has.",
      success?.finishedAt ?? 0,
    ),
    gauge("sweep_due_timestamp_seconds", "When the sweep after the last successful one is, or was, to start.", due),
    gauge("sweeps_running", "Sweeps of any kind that are under way.", running.length),
    ...(await lastSweepGauges(sql)),
    gauge("damaged_archives", "Archives that failed their last check.", vitals.damaged),
    gauge(
      "oldest_check_timestamp_seconds",
      "When the longest unchecked archive was read back, or seen in cold storage.",
      vitals.oldestCheckAt,
    ),
    gauge("paused", "1 while deletion is paused.", vitals.paused),
    gauge("rebuilding", "1 while a rebuild of the catalog is unfinished.", vitals.rebuilding),
    gauge("pending_erasures", "Erasures that were asked for and are not finished.", vitals.pendingErasures),
    gauge("oldest_pending_erasure_timestamp_seconds", "When the oldest was asked for.", vitals.oldestErasureAt),
    gauge("unsealed_journal_entries", "Journal entries that are not in the chain yet.", vitals.unsealedEntries),
  ];
}

/** With no schedule, this assumes that something else runs a sweep each day. */
function nextSweep({ schedule }: Settings, after: number): number {
  return schedule ? cronTimes(schedule.cron, schedule.timezone).next(Math.floor(after)) : after + DAY;
}

async function lastSweepGauges(sql: Sql): Promise<GaugeValue[]> {
  const last = await lastNightlyRun<SweepTotals>(sql, "any");
  if (!last) return [];
  const { archived, skipped, failed, kept, healed, unhealed, damaged, ...totals } = last.totals;
  const threads = { archived, skipped, failed, kept, healed, unhealed, damaged };
  const bytes = { source: totals.sourceBytes, stored: totals.storedBytes };
  return [
    gauge("last_sweep_timestamp_seconds", "When the last full sweep ended.", last.finishedAt),
    gauge("last_sweep_failed", "1 if it, or any of its threads, failed.", last.failed),
    gauge("last_sweep_cut_short", "1 if it stopped before the last thread.", totals.stopped !== null),
    gauge("last_sweep_duration_seconds", "How long it ran.", totals.seconds),
    gauge("last_sweep_backed_off_seconds", "How long it waited for a strained database.", totals.backedOffSeconds),
    gauge("last_sweep_threads", "Its threads, by what became of them.", byLabel("result", threads)),
    gauge("last_sweep_bytes", "What it archived, as rows and as objects.", byLabel("kind", bytes)),
    gauge("backlog_threads", "Threads that it found due and did not archive.", skipped + failed),
  ];
}

export function catalogCountGauges({
  takenAt,
  archives,
  sourceBytes,
  storedBytes,
  holds,
  threads,
}: CatalogCounts): GaugeValue[] {
  const bytes = { source: sourceBytes, stored: storedBytes };
  return [
    gauge("archives", "Archives, of every generation.", archives),
    gauge("archive_bytes", "Their size, as rows and as objects.", byLabel("kind", bytes)),
    gauge("cold_threads", "Threads whose rows have left Postgres, in whole or part.", byLabel("status", threads)),
    gauge("holds", "Legal holds in force.", holds),
    gauge("inventory_timestamp_seconds", "When archives, their bytes, cold threads and holds were counted.", takenAt),
  ];
}

/** From the sizes of the tables' files: no row is read. */
export async function tableSizeGauges(sql: Sql, settings: Settings): Promise<GaugeValue[]> {
  const bytes = Object.fromEntries(TABLE_NAMES.map((table) => [table, 0]));
  for (const schema of await sweptSchemas({ db: sql, settings })) {
    const layout = await findLayout(sql, schema);
    for (const { table, tableBytes, indexBytes } of layout ? await readTableSizes(sql, layout) : []) {
      bytes[table] = (bytes[table] ?? 0) + tableBytes + indexBytes;
    }
  }
  return [gauge("table_bytes", "Size on disk of LangGraph's tables, with their indexes.", byLabel("table", bytes))];
}

interface OpenQueues {
  name: string;
  backend: Backend;
  queues: Map<string, JobQueue<JobType>>;
}

/** Counts unfinished jobs over connections of its own, and creates nothing. */
export class QueueGauges {
  private opened: OpenQueues | undefined;

  constructor(private readonly context: Context) {}

  async read(): Promise<GaugeValue[]> {
    // A rebuild renames the queues. With the database down, the last known name will do.
    const name = await readQueuePrefix(this.context.db).catch(
      (error: unknown) => this.opened?.name ?? Promise.reject(error),
    );
    try {
      const { queues } = this.opened?.name === name ? this.opened : await this.open(name);
      const series: [Record<string, string>, number][] = [];
      for (const [queue, jobQueue] of queues) {
        for (const [state, jobs] of Object.entries(await jobQueue.countUnfinished()))
          series.push([{ queue, state }, jobs]);
      }
      return [gauge("queue_jobs", "Unfinished jobs.", series)];
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  async close(): Promise<void> {
    const { opened } = this;
    this.opened = undefined;
    if (opened) await closeQueues(opened.backend, [...opened.queues.values()]);
  }

  private async open(name: string): Promise<OpenQueues> {
    await this.close();
    const backend = await openBackend(this.context.settings);
    const opened: OpenQueues = { name, backend, queues: new Map() };
    this.opened = opened;
    await backend.check().catch((error: unknown) => Promise.reject(backend.explain(error)));
    for (const [queue, fullName] of Object.entries(queueNames(name)))
      opened.queues.set(queue, new JobQueue(backend, fullName));
    return opened;
  }
}
