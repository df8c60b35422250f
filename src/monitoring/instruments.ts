import { Counter, Histogram, Registry } from "prom-client";
import type { Context, Log } from "../core/context.js";

/** A counter that appears only with its first event hides that event from `increase()`. */
const RESTORE_RESULTS = ["restored", "skipped", "not-ready", "refused", "damaged", "failed"];

/** What this process has seen since it started. */
export class Instruments {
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
