import { Gauge, Registry } from "prom-client";
import { toProblem } from "../base/errors.js";
import type { Context } from "../core/context.js";
import { requireCatalog } from "../core/init.js";
import { unmarkedStore } from "../core/ownership.js";
import type { Sql } from "../db/database.js";
import { Database } from "../db/database.js";
import { MINUTE, SECOND } from "../settings/units.js";
import { readMarker } from "../store/layout.js";
import { countCatalog } from "./catalog-queries.js";
import { by, catalogFacts, type Fact, fact, inventoryFacts, queueFacts, tableFacts } from "./facts.js";
import { Instruments } from "./instruments.js";
import { LiveReads } from "./live-reads.js";
import { QueueDepth } from "./queue-depth.js";
import { Source } from "./source.js";

export const METRICS_TYPE: string = Registry.PROMETHEUS_CONTENT_TYPE;

export type Part = "database" | "store" | "queue";

export interface Readiness {
  ready: boolean;
  parts: Record<Part, boolean>;
}

export interface MonitorOptions {
  /** Milliseconds to wait for each part. The default is half of Prometheus's own timeout. */
  patience?: number;
  /** `false` reads everything anew each time. */
  cache?: boolean;
}

/** The costly readings take a thousandth of the time at most, unless that would leave them older than this. */
const STALEST = 15 * MINUTE;
const STORE_EVERY = 10 * SECOND;

/** Metrics and readiness, for `serve` and `worker`. */
export class Monitor {
  /** Work through this one, so that the work is counted. */
  readonly context: Context;
  private readonly instruments = new Instruments();
  /** A pool of its own: a scrape must not wait for a sweep's connections, nor take them. */
  private readonly db: Database;
  private readonly queueDepth: QueueDepth;
  private readonly liveReads: LiveReads;
  private readonly parts: Record<Part, Source<Fact[]>>;
  private readonly extras: Source<Fact[]>[];
  private readonly failing = new Set<Source<Fact[]>>();

  constructor(context: Context, { patience = 5 * SECOND, cache = true }: MonitorOptions = {}) {
    const { settings } = context;
    const db = new Database(settings, { ...settings.limits, connectTimeout: patience }, 4);
    const own = { ...context, db };
    this.db = db;
    this.context = this.instruments.attach(context);
    this.queueDepth = new QueueDepth(own);
    this.liveReads = new LiveReads(own, (seconds) => this.instruments.liveReads.observe(seconds));

    const source = (name: string, keepFor: (took: number) => number, read: () => Promise<Fact[]>): Source<Fact[]> =>
      new Source(name, read, { patience, keepFor: cache ? keepFor : undefined });
    const briefly = (): number => SECOND;
    const byCost = (took: number): number => Math.min(1000 * took, STALEST);
    const query = <T>(read: (sql: Sql) => Promise<T>): Promise<T> =>
      db.transaction(read, { snapshot: true, lockTimeout: SECOND });
    this.parts = {
      database: source("the database", briefly, async () => {
        await requireCatalog(own);
        return query((sql) => catalogFacts(sql, settings));
      }),
      store: source(
        "the store",
        () => STORE_EVERY,
        async () => {
          const store = await context.store();
          if (!(await readMarker(store))) throw unmarkedStore(store);
          return [];
        },
      ),
      queue: source("the queue", briefly, async () => queueFacts(await this.queueDepth.read())),
    };
    this.extras = [
      source("the inventory", byCost, async () => inventoryFacts(await query(countCatalog))),
      source("the table sizes", byCost, () => query((sql) => tableFacts(sql, settings))),
    ];
  }

  /** In Prometheus's text format. What cannot be read is left out, and the rest is still reported. */
  async metrics(): Promise<string> {
    this.liveReads.keepSampling();
    const [{ parts, facts }, extras] = await Promise.all([
      this.readParts(),
      Promise.all(this.extras.map((source) => this.read(source))),
    ]);
    const up = fact("up", "1 if this process can use that part.", by("part", parts));
    const registry = registryOf([up, ...facts, ...extras.flatMap((read) => read ?? [])]);
    return Registry.merge([registry, this.instruments.registry]).metrics();
  }

  /** Why a part is down is in the log only, since it names hosts. */
  async readiness(): Promise<Readiness> {
    const { parts } = await this.readParts();
    return { ready: Object.values(parts).every(Boolean), parts };
  }

  async close(): Promise<void> {
    this.liveReads.stop();
    await Promise.all([this.queueDepth.close(), this.db.close()]);
  }

  private async readParts(): Promise<{ parts: Readiness["parts"]; facts: Fact[] }> {
    const [database, store, queue] = await Promise.all([
      this.read(this.parts.database),
      this.read(this.parts.store),
      this.read(this.parts.queue),
    ]);
    const parts = { database: database !== null, store: store !== null, queue: queue !== null };
    return { parts, facts: [...(database ?? []), ...(queue ?? [])] };
  }

  /** Null if it fails. Logs only a change, however often it is asked. */
  private async read(source: Source<Fact[]>): Promise<Fact[] | null> {
    const { log } = this.context;
    try {
      const facts = await source.get();
      if (this.failing.delete(source)) log.info({}, `Can read ${source.name} again`);
      return facts;
    } catch (error) {
      if (!this.failing.has(source)) log.warn({ error: toProblem(error).message }, `Cannot read ${source.name}`);
      this.failing.add(source);
      return null;
    }
  }
}

function registryOf(facts: Fact[]): Registry {
  const registry = new Registry();
  for (const { name, help, value } of facts) {
    if (value === null || value === undefined) continue;
    const series: Fact["value"] = typeof value === "number" ? [[{}, value]] : value;
    const labelNames = Object.keys(series[0]?.[0] ?? {});
    const gauge = new Gauge({ name: `coldthread_${name}`, help, labelNames, registers: [registry] });
    for (const [labels, number] of series) gauge.set(labels, number);
  }
  return registry;
}
