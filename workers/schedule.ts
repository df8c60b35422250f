import { isDeepStrictEqual } from "node:util";
import { RefusedError, toProblem } from "../src/base/errors.js";
import { type Job, readUnfinishedJobs, updateJob } from "../src/catalog/jobs.js";
import { keepOnlySchedules, scheduleDoneThrough } from "../src/catalog/runs.js";
import type { Context } from "../src/core/context.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { type JobOrder, submitJob } from "../src/core/jobs.js";
import { databaseTime } from "../src/db/database.js";
import { compileCron } from "../src/settings/schedule.js";
import { DAY, SECOND } from "../src/settings/units.js";
import { type SweepJob, sweepOrder } from "../src/sweep/record.js";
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
  order: JobOrder;
}

function schedulesOf({ context: { settings } }: WorkerContext): Schedule[] {
  // Expiry runs even without `retention.thenDelete`, since it also carries out pending erasures.
  const schedules: Schedule[] = [{ name: "expire", times: periodicTimes(DAY), order: { kind: "expire", request: {} } }];
  if (settings.scrub.every !== "never") {
    // Each scrub reads only what has fallen due, so it comes round many times in a period.
    const period = Math.max(SECOND, Math.min(Math.floor(settings.scrub.every / 10), DAY));
    schedules.push({ name: "scrub", times: periodicTimes(period), order: { kind: "scrub", request: {} } });
  }
  if (settings.schedule) {
    const { cron, timezone, stopAfter, pace } = settings.schedule;
    const order = sweepOrder(settings, { stopAfter, pace });
    schedules.push({ name: `sweep at ${cron} ${timezone}`, times: cronTimes(cron, timezone), order });
  }
  return schedules;
}

/** Records this worker's schedules in the catalog, and removes all others. */
export async function registerSchedules(worker: WorkerContext): Promise<void> {
  const { db, log, settings } = worker.context;
  const names = schedulesOf(worker).map(({ name }) => name);
  for (const schedule of await keepOnlySchedules(db, names))
    log.info({ schedule }, "Removed a schedule that the settings no longer have");
  for (const name of names) await scheduleDoneThrough(db, name);
  await endSweepsOfOtherSettings(worker.context);
  if (!settings.schedule) return log.info({}, "No schedule is set: sweeps run only when asked for");
  const { cron, timezone } = settings.schedule;
  const next = new Date(cronTimes(cron, timezone).next((await databaseTime(db)).getTime()));
  log.info({ cron, timezone, next }, "Sweeps are scheduled");
}

/** Whoever mends the settings and restarts the workers must not have a scheduled sweep carry on by the old ones. */
async function endSweepsOfOtherSettings({ db, log, settings }: Context): Promise<void> {
  const own: unknown = JSON.parse(JSON.stringify([settings.schemas, rulesOf(settings)]));
  const problem = toProblem(
    new RefusedError("The settings changed before the sweep ended", { hint: "The next sweep follows the new ones." }),
  );
  for (;;) {
    const job = ((await readUnfinishedJobs(db, ["sweep"])) as Job<SweepJob>[]).find(
      ({ slot, request }) => slot && !isDeepStrictEqual([request?.schemas, request?.rules], own),
    );
    if (!job) return;
    // This also removes its batches. If a worker has taken it meanwhile, it is found again.
    if (await updateJob(db, job, { status: "partial", problem, request: null, full: false }))
      log.warn({ run: job.run }, "Ended a scheduled sweep that was begun under other settings");
  }
}

/**
 * Submits a job for each schedule whose latest time has not had one, unless its last is unfinished. Returns the
 * milliseconds until the next time. Every worker does this. BullMQ's own scheduler would leave a time off the record
 * while the queue is down, is lost with Redis, and starts a job while the last is still running.
 */
export async function submitDueJobs(worker: WorkerContext): Promise<number> {
  const { context, queues } = worker;
  const now = (await databaseTime(context.db)).getTime();
  const schedules = schedulesOf(worker);
  for (const { name: key, times, order } of schedules) {
    const slot = new Date(times.latest(now));
    if (slot > (await scheduleDoneThrough(context.db, key))) await submitJob(context, { ...order, key, slot }, queues);
  }
  return Math.min(...schedules.map(({ times }) => times.next(now) - now));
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
