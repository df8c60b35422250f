import { expect, it } from "vitest";
import { cronTimes } from "../../workers/schedule.js";
import { DAY, MINUTE } from "../support/coldthread.js";

it.each([
  ["a skipped hour", "30 2 * * *", "America/New_York", "2026-03-07", ["07T07:30", "08T07:00", "09T06:30"]],
  ["a repeated hour", "30 1 * * *", "America/New_York", "2026-10-31", ["31T05:30", "01T05:30", "02T06:30"]],
  ["a skipped half hour", "15 2 * * *", "Australia/Lord_Howe", "2026-10-02", ["02T15:45", "03T15:30", "04T15:15"]],
  ["a skipped midnight", "0 0 * * *", "America/Santiago", "2026-09-05", ["05T04:00", "06T04:00", "07T03:00"]],
  ["a repeated midnight", "0 0 * * *", "America/Havana", "2026-10-31", ["31T04:00", "01T04:00", "02T05:00"]],
  ["no change", "30 2 * * *", "Asia/Kolkata", "2026-03-07", ["07T21:00", "08T21:00", "09T21:00"]],
])("a nightly slot comes once across %s", (_name, cron, zone, day, expected) => {
  const slots = cronTimes(cron, zone);
  const start = Date.parse(day);
  const times = Array.from({ length: (3 * DAY) / (30 * MINUTE) }, (_, step) => start + step * 30 * MINUTE);
  const inRange = (found: number[]) =>
    [...new Set(found)]
      .filter((slot) => slot > start && slot < start + 3 * DAY)
      .map((slot) => new Date(slot).toISOString().slice(8, 16));
  expect(inRange(times.map(slots.latest))).toEqual(expected);
  expect(inRange(times.map(slots.next))).toEqual(expected);
  expect(times.filter((time) => slots.latest(time) > time || slots.next(time) <= time)).toEqual([]);
});

it.each([
  ["30 1,2 * * *", "2026-11-01T04:59Z", ["05:30", "07:30"]],
  ["30 2,3 * * *", "2026-03-08T04:59Z", ["07:00", "07:30"]],
  ["0 * * * *", "2026-11-01T04:59Z", ["05:00", "06:00", "07:00"]],
  ["5/30 * * * *", "2026-03-08T06:00Z", ["06:05", "06:35", "07:05"]],
])("across a change of the clocks, %s names each time once or keeps its interval", (cron, from, expected) => {
  const times = cronTimes(cron, "America/New_York");
  let time = Date.parse(from);
  for (const clock of expected) {
    time = times.next(time);
    expect(new Date(time).toISOString().slice(11, 16)).toBe(clock);
    expect([times.latest(time), times.latest(time + 999)]).toEqual([time, time]);
    expect(times.latest(time - 1)).toBeLessThan(time);
  }
});
