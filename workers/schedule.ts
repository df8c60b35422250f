import { CronExpressionParser } from "cron-parser";
import { keepOnlySchedules, scheduleDoneThrough } from "../src/catalog/runs.js";
import { rulesOf } from "../src/core/decide-threads.js";
import { databaseTime } from "../src/db/database.js";
import { DAY, SECOND } from "../src/settings/duration.js";
import type { Occurrence } from "./queues.js";
import type { WorkerContext } from "./worker-context.js";

interface Schedule {
  name: string;
  times: ScheduledTimes;
  /** Under a fixed id, so that adding does nothing while the last one is unfinished. */
  add(turn: Occurrence): Promise<void>;
}

/**
 * Every worker keeps the timetable, and the catalog knows which slots have had their run. BullMQ's own scheduler is
 * not used: its record is lost with Redis, and it starts a job while the last is still running.
 */
export class Scheduler {
  private readonly schedules: Schedule[];

  constructor(private readonly station: WorkerContext) {
    this.schedules = [sweepSchedule(station), scrubSchedule(station), expirySchedule(station)].filter(
      (schedule) => schedule !== undefined,
    );
  }

  /** Makes this worker's schedules the only ones. */
  async registerSchedules(): Promise<void> {
    const { db, log, settings } = this.station.context;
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

  /** Adds a job for each schedule's latest slot, if it is owed. Returns the milliseconds until the next slot. */
  async addDueJobs(): Promise<number> {
    const { db } = this.station.context;
    const now = (await databaseTime(db)).getTime();
    for (const { name, times: slots, add } of this.schedules) {
      const slot = new Date(slots.latest(now));
      if (slot > (await scheduleDoneThrough(db, name))) await add({ schedule: name, slot: slot.toISOString() });
    }
    return Math.min(...this.schedules.map(({ times: slots }) => slots.next(now) - now));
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
    add: (turn) => queues.chores.add("scrub", { order: { kind: "scrub", author, turn } }),
  };
}

/** Also without `retention.thenDelete`, since it is what takes up pending erasures. */
function expirySchedule({ context: { author }, queues }: WorkerContext): Schedule {
  return {
    name: "expire",
    times: periodicTimes(DAY),
    add: (turn) => queues.chores.add("expire", { order: { kind: "expire", author, turn } }),
  };
}

/** When something recurs. Times are milliseconds since the epoch. */
interface ScheduledTimes {
  /** The last slot that is not after `now`. */
  latest(now: number): number;
  /** The first slot after `now`. */
  next(now: number): number;
}

function periodicTimes(period: number): ScheduledTimes {
  const latest = (now: number): number => now - (now % period);
  return { latest, next: (now) => latest(now) + period };
}

/**
 * A slot comes when the zone's clock first reaches its time: once in a repeated hour, and at the jump for a skipped
 * one. The expression is read against that clock as if it were UTC, which keeps the parser's own rules for such days out.
 */
export function cronTimes(cron: string, timeZone: string): ScheduledTimes {
  const clock = new ZoneClock(timeZone);
  const times = (reading: number): Record<"prev" | "next", () => { getTime(): number }> =>
    CronExpressionParser.parse(cron, { tz: "UTC", currentDate: new Date(reading), hashSeed: "coldthread" });
  return {
    latest: (now) =>
      clock.firstReaches(
        times(clock.highestReading(now) + 1000)
          .prev()
          .getTime(),
      ),
    next: (now) => clock.firstReaches(times(clock.highestReading(now)).next().getTime()),
  };
}

/** A reading is what the zone's clock shows, to the second, written as a UTC time. */
class ZoneClock {
  private readonly format: Intl.DateTimeFormat;

  constructor(timeZone: string) {
    const numeric = "numeric";
    const fields = {
      year: numeric,
      month: numeric,
      day: numeric,
      hour: numeric,
      minute: numeric,
      second: numeric,
    } as const;
    this.format = new Intl.DateTimeFormat("en-US", { timeZone, hourCycle: "h23", ...fields });
  }

  /** The reading now, or the one just before the clock was put back, until it has caught up. */
  highestReading(now: number): number {
    const offset = this.offset(now - DAY);
    if (offset <= this.offset(now)) return this.reading(now);
    const change = firstSecond(now - DAY, now, (time) => this.offset(time) !== offset);
    return Math.max(this.reading(now), this.reading(change - 1000));
  }

  firstReaches(reading: number): number {
    const [before, after] = [reading - this.offset(reading - DAY), reading - this.offset(reading + DAY)];
    if (this.reading(before) === reading) return before;
    if (this.reading(after) === reading) return after;
    return firstSecond(after, before, (time) => this.reading(time) >= reading);
  }

  private reading(time: number): number {
    const [month = 1, day, year = 0, ...rest] = this.format.format(time).match(/\d+/g)?.map(Number) ?? [];
    return Date.UTC(year, month - 1, day, ...rest);
  }

  private offset(time: number): number {
    return this.reading(time) - Math.floor(time / 1000) * 1000;
  }
}

/** `holds` is false at `from`, and true from some second on, up to `to`. */
function firstSecond(from: number, to: number, holds: (time: number) => boolean): number {
  let [low, high] = [Math.floor(from / 1000), Math.floor(to / 1000)];
  while (high - low > 1) {
    const middle = Math.floor((low + high) / 2);
    if (holds(middle * 1000)) high = middle;
    else low = middle;
  }
  return high * 1000;
}
