import type { JobTracker } from "../../../workers/job-tracker.js";
import { forLog } from "../../base/errors.js";
import { sleep } from "../../base/retry.js";
import { counted } from "../../base/text.js";
import { type Pause, readPauses } from "../../catalog/control.js";
import { countHolds } from "../../catalog/holds.js";
import { countDamaged } from "../../catalog/listing.js";
import { readRuns } from "../../catalog/runs.js";
import { pendingErasures } from "../../compliance/erase-pending.js";
import type { Context } from "../../core/context.js";
import { databaseTime } from "../../db/database.js";
import {
  lastMeasurement,
  measureOverview,
  type RecordedMeasurement,
  readSizeHistory,
} from "../../maintenance/overview-figures.js";
import { METRICS_TYPE } from "../../monitoring/monitor.js";
import { judgeSweeps, type SweepHealth } from "../../monitoring/sweep-health.js";
import { HOUR, SECOND } from "../../settings/units.js";
import { findSweepObstacles, nextSweepTime } from "../../sweep/plan.js";
import type { Attention } from "../api/overview.js";
import { forCaller } from "../http/problems.js";
import { jsonReply, textReply } from "../http/replies.js";
import type { Handlers, Services } from "./call.js";

/** The routes that say how the deployment is doing. */
export function overviewHandlers(
  { jobs, monitor }: Services,
  refresher: OverviewRefresher,
): Handlers<"health" | "readiness" | "metrics" | "overview"> {
  return {
    health: () => ({ status: "ok" }),

    async readiness({ http }) {
      const readiness = await monitor.readiness();
      return jsonReply(http, readiness, readiness.ready ? 200 : 503);
    },

    metrics: async ({ http }) => textReply(http, await monitor.metrics(), METRICS_TYPE),

    // Apart from the refresher's measurement, all of this comes from small tables and partial indexes.
    async overview({ context }) {
      const { db, settings } = context;
      const measured = await refresher.latest();
      const [lastSweep = null] = await readRuns(db, 1, { mode: "archive" });
      const pauses = await readPauses(db);
      const sweeps = await judgeSweeps(db, settings);
      return {
        measured: measured ? { at: measured.at, ...measured.figures, currency: settings.prices.currency } : null,
        history: await readSizeHistory(db, settings.schemas),
        lastSweep,
        sweeps: { state: sweeps.state, message: sweeps.message, run: sweeps.run },
        nextSweep: nextSweepTime(settings, await databaseTime(db)),
        pause: pauses[0] ?? null,
        pauses,
        holds: await countHolds(db, settings.schemas),
        attention: await findWhatNeedsAttention(context, jobs, refresher, pauses, sweeps),
      };
    },
  };
}

const SWEEP_ATTENTION: Partial<Record<SweepHealth["state"], Attention["kind"]>> = {
  failed: "sweep-failed",
  missed: "sweep-overdue",
  late: "sweep-overdue",
};

async function findWhatNeedsAttention(
  context: Context,
  jobs: JobTracker,
  refresher: OverviewRefresher,
  pauses: Pause[],
  { state, severity, message, run }: SweepHealth,
): Promise<Attention[]> {
  const found: Attention[] = [];
  const add = (kind: Attention["kind"], severity: Attention["severity"], message: string): void => {
    found.push({ kind, severity, message });
  };
  const damaged = await countDamaged(context.db);
  if (damaged > 0) add("damage", "error", `The last check found damage in ${counted(damaged, "archive")}.`);
  if (severity) add(SWEEP_ATTENTION[state] ?? "sweep-unfinished", severity, message);
  const obstacles = await refresher.sweepObstacles();
  for (const obstacle of obstacles) add("cannot-sweep", "error", `No sweep can start. ${obstacle}`);
  if (refresher.failure && obstacles.length === 0) {
    add("not-measured", "warning", `The sizes and counts could not be measured. ${refresher.failure}`);
  }
  for (const { by, reason } of pauses) add("paused", "warning", `Deletion was paused by ${by}: ${reason}`);
  // The rest of the overview is most needed while the queue is down.
  const hasWorkers = await jobs.hasWorkers().catch((error: unknown) => {
    context.log.warn({ error: forLog(error) }, "Cannot tell whether a worker is running");
  });
  if (hasWorkers === undefined) add("no-worker", "error", "The queue does not answer, so no job can start.");
  if (hasWorkers === false) add("no-worker", "error", "No worker is running, so restores and sweeps are waiting.");
  const failures = await jobs.failures(context);
  const restores = failures.filter(({ kind }) => kind === "restore").length;
  if (restores > 0) add("failed-jobs", "error", `${counted(restores, "thread")} could not be restored.`);
  // While the last sweep's failure stands, the scheduled ones before it are the same news.
  const sweeps = failures.filter((job) => job.run && job.run.id !== run?.id && !(state === "failed" && job.run.slot));
  if (sweeps.length > 0) {
    const which = counted(sweeps.length, state === "failed" ? "other sweep" : "sweep");
    add("failed-jobs", "error", `${which} failed, and no later one has done the work.`);
  }
  const pending = Object.values(await pendingErasures(context)).flat().length;
  if (pending > 0) add("erasures-pending", "warning", `${counted(pending, "erasure")} could not be finished yet.`);
  return found;
}

const CHECK_EVERY = 15 * SECOND;
/** While nobody asks for the overview, this still gives its chart a point now and then. */
const MEASURE_EVERY = 6 * HOUR;
/** While someone keeps asking, measuring takes at most this share of the time. */
const MAX_SHARE_OF_TIME = 1 / 30;
/** A request waits for a new measurement only if the last one was this quick. */
const QUICK_MEASUREMENT = SECOND;

/** Keeps the overview's sizes and counts up to date. They need a pass over every thread, so it runs in the background. */
export class OverviewRefresher {
  private measuring: Promise<void> | undefined;
  /** Why the last measurement failed. After a failure, only a request starts another. */
  failure: string | undefined;
  private obstacles: { found: string[]; freshUntil: number } | undefined;

  constructor(
    private readonly context: Context,
    private readonly closing: AbortSignal,
  ) {}

  /** Resolves once the server has begun to stop and no measurement is running. */
  async run(): Promise<void> {
    for (await sleep(CHECK_EVERY, this.closing); !this.closing.aborted; await sleep(CHECK_EVERY, this.closing)) {
      await this.measureIfDue().catch((error: unknown) => this.logFailure(error));
    }
    await this.measuring;
  }

  /** The newest measurement. Starts another if that one is old for what it cost. */
  async latest(): Promise<RecordedMeasurement | undefined> {
    const last = await this.readLast();
    if (last && last.age * MAX_SHARE_OF_TIME < last.took) return last;
    const measuring = this.measure();
    if (last && last.took > QUICK_MEASUREMENT) return last;
    await Promise.race([measuring, sleep(2 * QUICK_MEASUREMENT, this.closing)]);
    return this.readLast();
  }

  /** Finding them takes a few queries for each schema, so where that is slow they are kept for a while. */
  async sweepObstacles(): Promise<string[]> {
    const started = performance.now();
    if (this.obstacles && started < this.obstacles.freshUntil) return this.obstacles.found;
    const found = await findSweepObstacles(this.context);
    const took = performance.now() - started;
    this.obstacles = { found, freshUntil: took > QUICK_MEASUREMENT ? started + took / MAX_SHARE_OF_TIME : 0 };
    return found;
  }

  private async measureIfDue(): Promise<void> {
    if (((await this.readLast())?.age ?? Infinity) > MEASURE_EVERY && !this.failure) void this.measure();
  }

  /** Starts a measurement, or joins the one that is running. A failure is logged, never thrown. */
  private measure(): Promise<void> {
    this.measuring ??= (async () => {
      try {
        await measureOverview(this.context, this.closing);
        this.failure = undefined;
      } catch (error) {
        this.failure = forCaller(error);
        this.logFailure(error);
      } finally {
        this.measuring = undefined;
      }
    })();
    return this.measuring;
  }

  private readLast(): Promise<RecordedMeasurement | undefined> {
    return lastMeasurement(this.context.db, this.context.settings.schemas);
  }

  private logFailure(error: unknown): void {
    if (!this.closing.aborted) this.context.log.warn({ error: forLog(error) }, "The overview could not be measured");
  }
}
