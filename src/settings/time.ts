import { UsageError } from "../base/errors.js";
import { quote } from "./wording.js";

const ISO_8601 =
  /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)? ?(?:Z|UTC|([+-]\d\d)(?::?(\d\d))?)?)?$/i;

/** An ISO 8601 date or time. With no zone it is UTC, wherever the command runs. */
export function parseTime(text: string, what: string): Date {
  const refuse = (cause: string): never => {
    throw new UsageError(`${what}: ${quote(text)} ${cause}`, {
      hint: "Write it as 2026-03-31, 2026-03-31T14:30Z or 2026-03-31T20:00+05:30.",
    });
  };
  const trimmed = text.trim().replace(/\s/g, " ");
  if (/^\d\d?[/.-]\d\d?[/.-]\d{2,4}\b/.test(trimmed)) refuse("does not say which of day and month comes first");
  const [, date, clock = "00:00", seconds = "00", fraction = "", zoneHours = "+00", zoneMinutes = "00"] =
    ISO_8601.exec(trimmed) ?? refuse("is not an ISO 8601 date or time");

  const local = `${date}T${clock}:${seconds}.${fraction.padEnd(3, "0").slice(0, 3)}`;
  const time = new Date(`${local}${zoneHours}:${zoneMinutes}`);
  // Date rolls 30 February over into March.
  if (Number.isNaN(time.getTime()) || new Date(`${local}Z`).toJSON() !== `${local}Z`) refuse("does not exist");
  return time;
}

export function requirePeriod({ since, until }: { since?: Date | undefined; until?: Date | undefined }): void {
  if (Number.isNaN(since?.getTime()) || Number.isNaN(until?.getTime())) {
    throw new UsageError("The period has a time that is no date", { hint: "Write it as 2026-03-31." });
  }
  if (since && until && since >= until) {
    throw new UsageError("The period does not end after it starts", {
      hint: "For one day, give the next day as its end.",
    });
  }
}
