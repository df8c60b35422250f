// The gauges that describe the whole deployment. They are read from the database and the queue, so every process reports
// the same values.
import { Gauge, Registry } from "prom-client";
import { cronTimes } from "../../workers/schedule.js";
import { type Run, readLastRun, readRuns } from "../catalog/runs.js";
import { findLayout, TABLE_NAMES } from "../checkpoints/layout.js";
import { readTableSizes } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import { openBackend, QUEUE_NAMES, Queues, readQueuePrefix } from "../queue/queues.js";
import type { Settings } from "../settings/settings.js";
import { DAY, SECOND } from "../settings/units.js";
import { emptyReport, type SweepTotals } from "../sweep/report.js";
import { type CatalogCounts, readHealthFigures } from "./catalog-queries.js";
import { judgeSweeps, SWEEP_STATES } from "./sweep-health.js";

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
  const success = await readLastRun(sql, "successful");
  const health = await judgeSweeps(sql, settings);
  const running = (await readRuns(sql, RECENT_SWEEPS)).filter(({ status }) => status === "running");
  const due = nextSweep(settings, success?.startedAt.getTime() ?? vitals.createdAt * SECOND) / SECOND;
  return [
    gauge(
      "last_successful_sweep_timestamp_seconds",
      "When a full sweep last ended with no failure; 0 if none has.",
      Number(success?.finishedAt ?? 0) / SECOND,
    ),
    gauge("sweep_due_timestamp_seconds", "When the sweep after the last successful one is, or was, to start.", due),
    gauge("sweeps_running", "Sweeps of any kind that are under way.", running.length),
    gauge(
      "sweep_health",
      "1 for the state that the Overview gives the last scheduled sweep.",
      byLabel("state", Object.fromEntries(SWEEP_STATES.map((state) => [state, state === health.state]))),
    ),
    ...(health.run ? lastSweepGauges(health.run) : []),
    gauge("damaged_archives", "Archives that failed their last check.", vitals.damaged),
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

function lastSweepGauges(last: Run): GaugeValue[] {
  // A sweep that could not start has no totals.
  const counted: SweepTotals = { ...emptyReport("archive"), ...last.totals };
  const { archived, skipped, failed, kept, healed, unhealed, damaged, ...totals } = counted;
  const threads = { archived, skipped, failed, kept, healed, unhealed, damaged };
  const bytes = { source: totals.sourceBytes, stored: totals.storedBytes };
  return [
    gauge(
      "last_sweep_timestamp_seconds",
      "When the last full sweep ended.",
      Number(last.finishedAt ?? last.startedAt) / SECOND,
    ),
    gauge("last_sweep_failed", "1 if it, or any of its threads, failed.", last.status === "failed"),
    gauge(
      "last_sweep_cut_short",
      "1 if it stopped before the last thread.",
      totals.stopped !== null || last.status === "paused",
    ),
    gauge("last_sweep_duration_seconds", "How long it ran.", totals.seconds),
    gauge("last_sweep_backed_off_seconds", "How long it waited for a strained database.", totals.backedOffSeconds),
    gauge("last_sweep_threads", "Its threads, by what became of them.", byLabel("result", threads)),
    gauge("last_sweep_bytes", "What it archived, as rows and as objects.", byLabel("kind", bytes)),
    gauge("backlog_threads", "Threads that it found due and left due.", totals.leftDue + failed),
  ];
}

export function catalogCountGauges({
  takenAt,
  archives,
  sourceBytes,
  storedBytes,
  oldestCheckAt,
  holds,
  threads,
}: CatalogCounts): GaugeValue[] {
  const bytes = { source: sourceBytes, stored: storedBytes };
  return [
    gauge("archives", "Archives, of every generation.", archives),
    gauge("archive_bytes", "Their size, as rows and as objects.", byLabel("kind", bytes)),
    gauge("cold_threads", "Threads whose rows have left Postgres, in whole or part.", byLabel("status", threads)),
    gauge(
      "oldest_check_timestamp_seconds",
      "When the longest unchecked archive was read back, or seen in cold storage.",
      oldestCheckAt,
    ),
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

const UNFINISHED = ["waiting", "delayed", "active"] as const;

/** Counts unfinished jobs over connections of its own, and creates nothing. */
export class QueueGauges {
  private opened: Queues | undefined;

  constructor(private readonly context: Context) {}

  async read(): Promise<GaugeValue[]> {
    // A rebuild renames the queues. With the database down, the last known name will do.
    const prefix = await readQueuePrefix(this.context.db).catch(
      (error: unknown) => this.opened?.prefix ?? Promise.reject(error),
    );
    try {
      const queues = this.opened?.prefix === prefix ? this.opened : await this.open(prefix);
      const series: [Record<string, string>, number][] = [];
      for (const queue of QUEUE_NAMES) {
        const counts = await queues.use(queue, (each) => each.getJobCounts(...UNFINISHED));
        for (const state of UNFINISHED) series.push([{ queue, state }, counts[state] ?? 0]);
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
    await opened?.close();
  }

  private async open(prefix: string): Promise<Queues> {
    await this.close();
    const backend = await openBackend(this.context.settings);
    const opened = new Queues(backend, prefix);
    this.opened = opened;
    await backend.check().catch((error: unknown) => Promise.reject(backend.explain(error)));
    return opened;
  }
}
