import { keepOnlySchedules, settledThrough } from "../src/catalog/runs.js";
import { rulesOf } from "../src/core/judge.js";
import { databaseTime } from "../src/db/sql.js";
import { DAY, SECOND } from "../src/settings/duration.js";
import type { Turn } from "./jobs.js";
import { cronSlots, everySlots, type Slots } from "./slots.js";
import type { Station } from "./station.js";

interface Schedule {
  name: string;
  slots: Slots;
  /** Under a fixed id, so that adding does nothing while the last one is unfinished. */
  add(turn: Turn): Promise<void>;
}

/**
 * Every worker keeps the timetable, and the catalog knows which slots have had their run. BullMQ's own scheduler is
 * not used: its record is lost with Redis, and it starts a job while the last is still running.
 */
export class Timetable {
  private readonly schedules: Schedule[];

  constructor(private readonly station: Station) {
    this.schedules = [sweeps(station), scrubs(station), expiries(station)].filter((schedule) => schedule !== undefined);
  }

  /** Makes this worker's schedules the only ones. */
  async adopt(): Promise<void> {
    const { db, log, settings } = this.station.context;
    const stale = await keepOnlySchedules(
      db,
      this.schedules.map(({ name }) => name),
    );
    for (const schedule of stale) log.info({ schedule }, "Removed a schedule that the settings no longer have");
    for (const { name } of this.schedules) await settledThrough(db, name);
    if (!settings.schedule) return log.info({}, "No schedule is set: sweeps run only when asked for");
    const { cron, timezone } = settings.schedule;
    const next = new Date(cronSlots(cron, timezone).next((await databaseTime(db)).getTime()));
    log.info({ cron, timezone, next }, "Sweeps are scheduled");
  }

  /** Adds a job for each schedule's latest slot, if it is owed. Returns the milliseconds until the next slot. */
  async tick(): Promise<number> {
    const { db } = this.station.context;
    const now = (await databaseTime(db)).getTime();
    for (const { name, slots, add } of this.schedules) {
      const slot = new Date(slots.latest(now));
      if (slot > (await settledThrough(db, name))) await add({ schedule: name, slot: slot.toISOString() });
    }
    return Math.min(...this.schedules.map(({ slots }) => slots.next(now) - now));
  }
}

function sweeps({ context: { settings, author }, queues }: Station): Schedule | undefined {
  if (!settings.schedule) return undefined;
  const { cron, timezone, stopAfter, pace } = settings.schedule;
  const request = { schemas: settings.schemas, rules: rulesOf(settings), stopAfter, pace };
  return {
    name: `sweep at ${cron} ${timezone}`,
    slots: cronSlots(cron, timezone),
    add: (turn) => queues.sweeps.add("scheduled", { order: { author, request, turn } }),
  };
}

function scrubs({ context: { settings, author }, queues }: Station): Schedule | undefined {
  const { every } = settings.scrub;
  if (every === "never") return undefined;
  return {
    name: "scrub",
    // Each scrub reads only what has fallen due, so it comes round many times in a period.
    slots: everySlots(Math.max(SECOND, Math.min(Math.floor(every / 10), DAY))),
    add: (turn) => queues.chores.add("scrub", { order: { kind: "scrub", author, turn } }),
  };
}

/** Also without `retention.thenDelete`, since it is what takes up pending erasures. */
function expiries({ context: { author }, queues }: Station): Schedule {
  return {
    name: "expire",
    slots: everySlots(DAY),
    add: (turn) => queues.chores.add("expire", { order: { kind: "expire", author, turn } }),
  };
}
