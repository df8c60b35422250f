import { LRUCache } from "lru-cache";
import { Registry } from "prom-client";
import { toProblem, UnavailableError } from "../base/errors.js";
import type { Context } from "../core/context.js";
import { requireCatalog } from "../core/init.js";
import { unmarkedStore } from "../core/ownership.js";
import type { Sql } from "../db/database.js";
import { Database } from "../db/database.js";
import { MINUTE, SECOND } from "../settings/units.js";
import { readMarker } from "../store/layout.js";
import { countCatalog } from "./catalog-queries.js";
import {
  byLabel,
  catalogCountGauges,
  catalogGauges,
  type GaugeValue,
  gauge,
  QueueGauges,
  tableSizeGauges,
  toRegistry,
} from "./gauges.js";
import { LiveReadSampler, ProcessMetrics } from "./process-metrics.js";

export const METRICS_TYPE: string = Registry.PROMETHEUS_CONTENT_TYPE;

export type Part = "database" | "store" | "queue";

export interface Readiness {
  ready: boolean;
  parts: Record<Part, boolean>;
}

export interface MonitorOptions {
  /** Milliseconds to wait for each part. The default is half of Prometheus's own timeout. */
  timeout?: number;
  /** `false` reads everything anew each time. */
  cache?: boolean;
}

/** The costly counts take a thousandth of the time at most, unless that would leave them older than this. */
const MAX_AGE = 15 * MINUTE;
const CHECK_STORE_EVERY = 10 * SECOND;

/** Metrics and readiness, for `serve` and `worker`. */
export class Monitor {
  /** The given context, with its restores and its log counted. Work must use this one to show in the metrics. */
  readonly context: Context;
  private readonly processMetrics = new ProcessMetrics();
  /** A pool of its own: a scrape must not wait for a sweep's connections, nor take them. */
  private readonly db: Database;
  private readonly queueGauges: QueueGauges;
  private readonly liveReads: LiveReadSampler;
  private readonly parts: Record<Part, CachedSource<GaugeValue[]>>;
  private readonly costlySources: CachedSource<GaugeValue[]>[];
  private readonly failing = new Set<CachedSource<GaugeValue[]>>();

  constructor(context: Context, { timeout = 5 * SECOND, cache = true }: MonitorOptions = {}) {
    const { settings } = context;
    const db = new Database(settings, { ...settings.limits, connectTimeout: timeout }, 4);
    const own = { ...context, db };
    this.db = db;
    this.context = this.processMetrics.attach(context);
    this.queueGauges = new QueueGauges(own);
    this.liveReads = new LiveReadSampler(own, (seconds) => this.processMetrics.liveReads.observe(seconds));

    const source = (
      name: string,
      keepFor: (took: number) => number,
      read: () => Promise<GaugeValue[]>,
    ): CachedSource<GaugeValue[]> => new CachedSource(name, read, { timeout, keepFor: cache ? keepFor : undefined });
    const briefly = (): number => SECOND;
    const byCost = (took: number): number => Math.min(1000 * took, MAX_AGE);
    const query = <T>(read: (sql: Sql) => Promise<T>): Promise<T> =>
      db.transaction(read, { snapshot: true, lockTimeout: SECOND });
    this.parts = {
      database: source("the database", briefly, async () => {
        await requireCatalog(own);
        return query((sql) => catalogGauges(sql, settings));
      }),
      store: source(
        "the store",
        () => CHECK_STORE_EVERY,
        async () => {
          const store = await context.store();
          if (!(await readMarker(store))) throw unmarkedStore(store);
          return [];
        },
      ),
      queue: source("the queue", briefly, () => this.queueGauges.read()),
    };
    this.costlySources = [
      source("the inventory", byCost, async () => catalogCountGauges(await query(countCatalog))),
      source("the table sizes", byCost, () => query((sql) => tableSizeGauges(sql, settings))),
    ];
  }

  /** In Prometheus's text format. What cannot be read is left out, and the rest is still reported. */
  async metrics(): Promise<string> {
    this.liveReads.keepSampling();
    const [{ parts, gauges }, costly] = await Promise.all([
      this.readParts(),
      Promise.all(this.costlySources.map((source) => this.read(source))),
    ]);
    const up = gauge("up", "1 if this process can use that part.", byLabel("part", parts));
    const registry = toRegistry([up, ...gauges, ...costly.flatMap((read) => read ?? [])]);
    return Registry.merge([registry, this.processMetrics.registry]).metrics();
  }

  /** Why a part is down is in the log only, since it names hosts. */
  async readiness(): Promise<Readiness> {
    const { parts } = await this.readParts();
    return { ready: Object.values(parts).every(Boolean), parts };
  }

  async close(): Promise<void> {
    this.liveReads.stop();
    await Promise.all([this.queueGauges.close(), this.db.close()]);
  }

  private async readParts(): Promise<{ parts: Readiness["parts"]; gauges: GaugeValue[] }> {
    const [database, store, queue] = await Promise.all([
      this.read(this.parts.database),
      this.read(this.parts.store),
      this.read(this.parts.queue),
    ]);
    const parts = { database: database !== null, store: store !== null, queue: queue !== null };
    return { parts, gauges: [...(database ?? []), ...(queue ?? [])] };
  }

  /** Null if it fails. Logs only a change, however often it is asked. */
  private async read(source: CachedSource<GaugeValue[]>): Promise<GaugeValue[] | null> {
    const { log } = this.context;
    try {
      const gauges = await source.get();
      if (this.failing.delete(source)) log.info({}, `Can read ${source.name} again`);
      return gauges;
    } catch (error) {
      if (!this.failing.has(source)) log.warn({ error: toProblem(error).message }, `Cannot read ${source.name}`);
      this.failing.add(source);
      return null;
    }
  }
}

export interface CachedSourceOptions {
  /** Milliseconds that a caller waits. The read itself goes on, and serves the next caller. */
  timeout: number;
  /** Milliseconds for which to cache a value, given how long it took to read. Without this, none is cached. */
  keepFor?: ((took: number) => number) | undefined;
}

/** Something that is read for a scrape. Callers share the read in progress, so that reads of a slow part never pile up. */
export class CachedSource<T extends object | string> {
  private readonly cache: LRUCache<"value", T>;

  constructor(
    readonly name: string,
    read: () => Promise<T>,
    private readonly options: CachedSourceOptions,
  ) {
    this.cache = new LRUCache({
      max: 1,
      ttlResolution: 0,
      async fetchMethod(_key, _stale, entry) {
        const started = performance.now();
        const value = await read();
        // To the cache, a ttl of 0 means for ever.
        entry.options.ttl = Math.ceil(options.keepFor?.(performance.now() - started) ?? 0) || 1;
        return value;
      },
    });
  }

  async get(): Promise<T> {
    const { timeout, keepFor } = this.options;
    let timer: NodeJS.Timeout | undefined;
    const timedOut = new Promise<never>((_, reject) => {
      timer = setTimeout(() => reject(new UnavailableError(`No answer from ${this.name} in ${timeout} ms`)), timeout);
    });
    const value = this.cache.forceFetch("value", { forceRefresh: !keepFor });
    return Promise.race([value, timedOut]).finally(() => clearTimeout(timer));
  }
}
