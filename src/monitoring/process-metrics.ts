// The metrics that each process has of its own: what it has counted, and the live reads that it has timed.

import { randomInt, randomUUID } from "node:crypto";
import { Counter, Histogram, Registry } from "prom-client";
import { toProblem } from "../base/errors.js";
import { findLayout, idType, type Layout } from "../checkpoints/layout.js";
import { timeLiveRead } from "../checkpoints/measure.js";
import { threadAfter } from "../checkpoints/scan.js";
import type { Context, Log } from "../core/context.js";
import { sweptSchemas } from "../core/find-threads.js";
import type { Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import { MINUTE, SECOND } from "../settings/units.js";

/** Each starts at 0, since a counter that appears only with its first event hides that event from `increase()`. */
const RESTORE_RESULTS = ["restored", "skipped", "not-ready", "refused", "damaged", "failed"];

/** What this process has seen since it started. */
export class ProcessMetrics {
  readonly registry = new Registry();

  readonly liveReads = new Histogram({
    name: "coldthread_live_read_duration_seconds",
    help: "Time for Postgres to fetch a live thread's newest checkpoint, sampled every few seconds.",
    // 0.08 is the alert's threshold, which only a bucket's edge can tell exactly.
    buckets: [0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56],
    registers: [this.registry],
  });

  private readonly restoreTimes = new Histogram({
    name: "coldthread_restore_duration_seconds",
    help: "Time to restore one thread, without its wait in the queue.",
    buckets: [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300],
    registers: [this.registry],
  });

  private readonly restores = new Counter({
    name: "coldthread_restores_total",
    help: "Attempts to restore one thread, by result.",
    labelNames: ["result"],
    registers: [this.registry],
  });

  private readonly logLines = new Counter({
    name: "coldthread_log_lines_total",
    help: "Warnings and errors that were logged.",
    labelNames: ["level"],
    registers: [this.registry],
  });

  constructor() {
    for (const result of RESTORE_RESULTS) this.restores.inc({ result }, 0);
  }

  /** The same context, with its restores and its log counted. */
  attach(context: Context): Context {
    const counted = (level: "warn" | "error"): Log["warn"] => {
      this.logLines.inc({ level }, 0);
      return (fields, message) => {
        this.logLines.inc({ level });
        context.log[level](fields, message);
      };
    };
    return {
      ...context,
      log: { info: (...line) => context.log.info(...line), warn: counted("warn"), error: counted("error") },
      onRestore: (result, seconds) => {
        if (result === "restored") this.restoreTimes.observe(seconds);
        // An id that nobody knows is the caller's mistake, and no reason to wake anyone.
        const known = result === "not-found" ? "skipped" : result;
        this.restores.inc({ result: RESTORE_RESULTS.includes(known) ? known : "failed" });
      },
    };
  }
}

const SAMPLE_EVERY = 3 * SECOND;
const SAMPLE_FOR_AFTER_SCRAPE = 5 * MINUTE;
/** A read that takes longer counts as this long, so that a sample never waits for long behind a lock. */
const SAMPLE_TIMEOUT = 2 * SECOND;
/** Postgres's codes for a lock timeout and a statement timeout. */
const TIMED_OUT = ["55P03", "57014"];
const LOWEST_ID = { text: "", uuid: "00000000-0000-0000-0000-000000000000" };

/** Times the read with which an agent resumes, on one live thread after another, for as long as anyone scrapes. */
export class LiveReadSampler {
  /** For each schema, the thread id at which the next sample begins. */
  private readonly nextThreadIds = new Map<string, string>();
  private readonly layouts = new Map<string, Layout>();
  private timer: NodeJS.Timeout | undefined;
  private wantedUntil = 0;
  private sampling = false;
  private failing = false;

  constructor(
    private readonly context: Context,
    private readonly observe: (seconds: number) => void,
  ) {}

  /** Samples now, and for some minutes more. */
  keepSampling(): void {
    this.wantedUntil = performance.now() + SAMPLE_FOR_AFTER_SCRAPE;
    if (this.timer) return;
    this.timer = setInterval(() => this.tick(), SAMPLE_EVERY).unref();
    void this.tick();
  }

  stop(): void {
    clearInterval(this.timer);
    this.timer = undefined;
  }

  private async tick(): Promise<void> {
    if (performance.now() > this.wantedUntil) this.stop();
    if (this.sampling || !this.timer) return;
    this.sampling = true;
    try {
      await this.sample();
      this.failing = false;
    } catch (error) {
      // Logged once for each outage, and not for a sample that stopping cut short.
      if (!this.failing && this.timer) {
        this.context.log.warn({ error: toProblem(error).message }, "Cannot time a live read");
      }
      this.failing = true;
    } finally {
      this.sampling = false;
    }
  }

  async sample(): Promise<void> {
    const { db, settings } = this.context;
    const schemas = await sweptSchemas(this.context);
    const schema = schemas[randomInt(schemas.length || 1)] ?? settings.schema;
    const elapsed = await db
      .transaction((tx) => this.timeNext(tx, schema), { lockTimeout: SAMPLE_TIMEOUT, statementTimeout: SAMPLE_TIMEOUT })
      .catch((error: unknown) => (TIMED_OUT.includes(sqlState(error) ?? "") ? SAMPLE_TIMEOUT : Promise.reject(error)));
    if (elapsed !== null) this.observe(elapsed / SECOND);
  }

  private async timeNext(sql: Sql, schema: string): Promise<number | null> {
    const layout = this.layouts.get(schema) ?? (await findLayout(sql, schema));
    if (!layout) return null;
    // Reading the layout would itself wait for a lock that the sample should show. So it is kept until a sample fails.
    this.layouts.delete(schema);
    const near = this.nextThreadIds.get(schema) ?? randomUUID();
    const elapsed = await timeLiveRead(sql, layout, near);
    this.nextThreadIds.set(
      schema,
      (await threadAfter(sql, layout, near)) ?? LOWEST_ID[idType(layout.tables.checkpoints)],
    );
    this.layouts.set(schema, layout);
    return elapsed;
  }
}
