import { keepOnlySchedules, scheduleDoneThrough } from "../src/catalog/runs.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { databaseTime } from "../src/db/database.js";
import { compileCron } from "../src/settings/schedule.js";
import { DAY, SECOND } from "../src/settings/units.js";
import type { Occurrence } from "./queues.js";
import type { WorkerContext } from "./worker-context.js";

/** When something recurs. Times are milliseconds since the epoch. */
interface ScheduledTimes {
  /** The last scheduled time that is not after `now`. */
  latest(now: number): number;
  /** The first scheduled time after `now`. */
  next(now: number): number;
}

interface Schedule {
  name: string;
  times: ScheduledTimes;
  /** Adds the job under a fixed id, so that adding does nothing while the last one is unfinished. */
  add(occurrence: Occurrence): Promise<void>;
}

/**
 * Adds the recurring jobs. Every worker runs one, and the catalog records which scheduled times have had their job.
 * BullMQ's own scheduler is not used: its record is lost with Redis, and it starts a job while the last is still
 * running.
 */
export class Scheduler {
  private readonly schedules: Schedule[];

  constructor(private readonly worker: WorkerContext) {
    this.schedules = [sweepSchedule(worker), scrubSchedule(worker), expirySchedule(worker)].filter(
      (schedule) => schedule !== undefined,
    );
  }

  /** Records this worker's schedules in the catalog, and removes all others. */
  async registerSchedules(): Promise<void> {
    const { db, log, settings } = this.worker.context;
    const stale = await keepOnlySchedules(
      db,
      this.schedules.map(({ name }) => name),
    );
    for (const schedule of stale) log.info({ schedule }, "Removed a schedule that the settings no longer have");
    for (const { name } of this.schedules) await scheduleDoneThrough(db, name);
    if (!settings.schedule) return log.info({}, "No schedule is set: sweeps run only when asked for");
    const { cron, timezone } = settings.schedule;
    const next = new Date(cronTimes(cron, timezone).next((await databaseTime(db)).getTime()));
    log.info({ cron, timezone, next }, "Sweeps are scheduled");
  }

  /** Adds a job for each schedule whose latest time has not had one. Returns the milliseconds until the next time. */
  async addDueJobs(): Promise<number> {
    const { db } = this.worker.context;
    const now = (await databaseTime(db)).getTime();
    for (const { name, times, add } of this.schedules) {
      const latest = new Date(times.latest(now));
      if (latest > (await scheduleDoneThrough(db, name))) await add({ schedule: name, slot: latest.toISOString() });
    }
    return Math.min(...this.schedules.map(({ times }) => times.next(now) - now));
  }
}

function sweepSchedule({ context: { settings, author }, queues }: WorkerContext): Schedule | undefined {
  if (!settings.schedule) return undefined;
  const { cron, timezone, stopAfter, pace } = settings.schedule;
  const request = { schemas: settings.schemas, rules: rulesOf(settings), stopAfter, pace };
  return {
    name: `sweep at ${cron} ${timezone}`,
    times: cronTimes(cron, timezone),
    add: (turn) => queues.sweeps.add("scheduled", { order: { author, request, turn } }),
  };
}

function scrubSchedule({ context: { settings, author }, queues }: WorkerContext): Schedule | undefined {
  const { every } = settings.scrub;
  if (every === "never") return undefined;
  return {
    name: "scrub",
    // Each scrub reads only what has fallen due, so it comes round many times in a period.
    times: periodicTimes(Math.max(SECOND, Math.min(Math.floor(every / 10), DAY))),
    add: (turn) => queues.maintenance.add("scrub", { order: { kind: "scrub", author, turn } }),
  };
}

/** Expiry runs even without `retention.thenDelete`, since it also carries out pending erasures. */
function expirySchedule({ context: { author }, queues }: WorkerContext): Schedule {
  return {
    name: "expire",
    times: periodicTimes(DAY),
    add: (turn) => queues.maintenance.add("expire", { order: { kind: "expire", author, turn } }),
  };
}

export function cronTimes(cron: string, timezone: string): ScheduledTimes {
  const compiled = compileCron(cron, timezone);
  const timeOf = (date: Date | null | undefined): number => {
    if (!date) throw new Error("The schedule has no such time, though the settings accepted it");
    return date.getTime();
  };
  return {
    // `previousRuns` leaves out the second that it starts from.
    latest: (now) => timeOf(compiled.previousRuns(1, new Date(now - (now % SECOND) + SECOND))[0]),
    next: (now) => timeOf(compiled.nextRun(new Date(now))),
  };
}

function periodicTimes(period: number): ScheduledTimes {
  const latest = (now: number): number => now - (now % period);
  return { latest, next: (now) => latest(now) + period };
}
