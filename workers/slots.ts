import { CronExpressionParser } from "cron-parser";
import { DAY } from "../src/settings/duration.js";

/** When something recurs. Times are milliseconds since the epoch. */
export interface Slots {
  /** The last slot that is not after `now`. */
  latest(now: number): number;
  /** The first slot after `now`. */
  next(now: number): number;
}

export function everySlots(period: number): Slots {
  const latest = (now: number): number => now - (now % period);
  return { latest, next: (now) => latest(now) + period };
}

/**
 * A slot comes when the zone's clock first reaches its time: once in a repeated hour, and at the jump for a skipped
 * one. The expression is read against that clock as if it were UTC, which keeps the parser's own rules for such days out.
 */
export function cronSlots(cron: string, timeZone: string): Slots {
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
