import { Cron } from "croner";
import { UsageError } from "../base/errors.js";
import { quote, spelledOut } from "./wording.js";

/**
 * Steps from a number, such as `5/15`, are allowed. At a change of daylight saving time, each time of day that the
 * expression names comes once, and one with `*` or a step in its time keeps its interval.
 */
export function compileCron(cron: string, timezone: string): Cron {
  return new Cron(cron, { timezone, sloppyRanges: true, fixedTimeRule: "no-wildcard" });
}

/** A cron expression that comes round. */
export function parseCron(text: string, what: string): string {
  const fields = text.trim().split(/\s+/);
  const cron = fields.join(" ");
  const refuse = (cause: string): never => {
    throw new UsageError(`${what}: ${quote(text)} is not a cron expression (${cause})`, {
      hint: 'Give minute, hour, day, month and weekday: "30 2 * * *" is every night at 02:30.',
    });
  };
  // The library would take a seventh field as a year, after which the schedule would end.
  if (!cron.startsWith("@") && fields.length !== 5 && fields.length !== 6) refuse("it needs five fields");
  let next: Date | null;
  try {
    next = compileCron(cron, "UTC").nextRun();
  } catch (error) {
    return refuse(spelledOut((error as Error).message.replace(/^CronPattern: /, "").slice(0, 100)));
  }
  if (!next) refuse("that day never comes");
  return cron;
}

export function parseTimeZone(text: string, what: string): string {
  const zone = text.trim();
  if (/^(utc|gmt)$/i.test(zone)) return "UTC";
  // Node takes IST for India and BST for Bangladesh, and takes offsets only in newer versions.
  if (/^([a-z]{3}$|[+-])/i.test(zone) || !isTimeZone(zone)) {
    throw new UsageError(`${what}: ${quote(text)} is not the name of a time zone`, {
      hint: "Use UTC or a name such as Asia/Kolkata, not an abbreviation or an offset.",
    });
  }
  return zone;
}

function isTimeZone(timeZone: string): boolean {
  try {
    new Intl.DateTimeFormat("en", { timeZone });
    return true;
  } catch (error) {
    // Intl's way of saying that it knows no such zone.
    if (error instanceof RangeError) return false;
    throw error;
  }
}
