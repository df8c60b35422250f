// Durations, sizes and times, as users write them in settings and flags, and as they are shown.
import { UsageError } from "../base/errors.js";
import { quote } from "./wording.js";

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
const YEAR = 365 * DAY;
const MAX_YEARS = 1000;

const TIME_UNITS: [RegExp, number][] = [
  [/^(ms|msecs?|milliseconds?)$/i, 1],
  [/^(s|secs?|seconds?)$/i, SECOND],
  [/^(m|mins?|minutes?)$/i, MINUTE],
  [/^(h|hrs?|hours?)$/i, HOUR],
  [/^(d|days?)$/i, DAY],
  [/^(w|wks?|weeks?)$/i, 7 * DAY],
  [/^(y|yrs?|years?)$/i, YEAR],
];
const DURATION_HINT = "Write a number and a unit (ms, s, min, h, d, w or y), such as 14d.";

/** Milliseconds, from `14d`, `14 days`, `5m` or `1h 30min`. `what` names the flag or key in errors. */
export function parseDuration(text: string, what: string): number {
  return parseMilliseconds(text, what, true);
}

/** For ages and retention, where someone who writes `6m` is as likely to mean months as minutes. */
export function parseLongDuration(text: string, what: string): number {
  return parseMilliseconds(text, what, false);
}

function parseMilliseconds(text: string, what: string, mIsMinutes: boolean): number {
  const refuse = (cause: string, hint = DURATION_HINT): never => {
    throw new UsageError(`${what}: ${quote(text)} ${cause}`, { hint });
  };
  const trimmed = text.trim();
  if (/^\d+(\.\d+)?$/.test(trimmed)) refuse("has no unit");
  if (trimmed.length > 60 || !/^(\d[\d.,]*\s*[a-z]+\s*)+$/i.test(trimmed)) refuse("is not a duration");

  let total = 0;
  for (const [, digits = "", unit = ""] of trimmed.matchAll(/([\d.,]+)\s*([a-z]+)/gi)) {
    const count = Number(digits);
    if (hasAmbiguousSeparator(digits) || Number.isNaN(count)) {
      refuse("has a separator that could mark decimals or thousands", "Write it as 1.5h or 1500d.");
    }
    const days = `${Math.round((count * 365) / 12)}d`;
    if (unit === "M" || (unit === "m" && (!mIsMinutes || total >= YEAR))) {
      refuse("could mean minutes or months", `Write ${count}min for minutes, or ${days} for ${count} months.`);
    }
    if (/^(mos?|mons?|mths?|months?)$/i.test(unit)) refuse("is in months, which vary in length", `Write ${days}.`);
    total += count * (TIME_UNITS.find(([names]) => names.test(unit))?.[1] ?? refuse("has an unknown unit"));
  }
  if (total > MAX_YEARS * YEAR) refuse(`is longer than the limit of ${MAX_YEARS}y`, "Write a shorter time.");
  // Zero has a meaning of its own to the policy, so nothing else may round to it.
  return total > 0 ? Math.max(1, Math.round(total)) : 0;
}

/** At most two units, rounded down: `14d`, `1h 30min`, `2.5s`, `250ms`. */
export function formatDuration(ms: number): string {
  if (ms < 0) return `-${formatDuration(-ms)}`;
  if (ms === 0) return "0s";
  if (ms < SECOND) return `${Math.floor(ms)}ms`;
  if (ms < MINUTE) return `${Math.floor(ms / 100) / 10}s`;
  if (ms < HOUR) return inTwoUnits(ms, MINUTE, "min", SECOND, "s");
  if (ms < DAY) return inTwoUnits(ms, HOUR, "h", MINUTE, "min");
  return inTwoUnits(ms, DAY, "d", HOUR, "h");
}

function inTwoUnits(ms: number, large: number, largeName: string, small: number, smallName: string): string {
  const rest = Math.floor((ms % large) / small);
  return `${Math.floor(ms / large)}${largeName}${rest > 0 ? ` ${rest}${smallName}` : ""}`;
}

const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];

/** Bytes, from `16MB` (powers of 1000) or `16MiB` (powers of 1024). `what` names the flag or key in errors. */
export function parseSize(text: string, what = "size"): number {
  const refuse = (cause: string): never => {
    throw new UsageError(`${what}: ${quote(text)} ${cause}`, {
      hint: "Write a number and a unit (B, kB, MB, GB, TB, or KiB, MiB, GiB, TiB), such as 16MB or 1.5GB.",
    });
  };
  const [, digits = "", unit = ""] = /^(\d[\d.,]*)\s*([a-z]*)$/i.exec(text.trim()) ?? refuse("is not a size");
  if (unit === "") refuse("has no unit");
  if (hasAmbiguousSeparator(digits)) refuse("has a separator that could mark decimals or thousands");
  const [, prefix = "b", binary] = /^(?:([kmgt])(i)?b?|b|bytes?)$/i.exec(unit) ?? refuse("has an unknown unit");
  const bytes = Math.round(Number(digits) * (binary ? 1024 : 1000) ** "bkmgt".indexOf(prefix.toLowerCase()));
  return Number.isSafeInteger(bytes) ? bytes : refuse("is not a usable size");
}

/** In powers of 1000: `512 B`, `1.5 kB`, `16 MB`, `340 GB`. */
export function formatSize(bytes: number): string {
  if (bytes < 0) return `-${formatSize(-bytes)}`;
  let value = bytes;
  let power = 0;
  for (; value >= 999.5 && power < SIZE_UNITS.length - 1; power++) value /= 1000;
  return `${Number(value.toFixed(power > 0 && value < 100 ? 1 : 0))} ${SIZE_UNITS[power]}`;
}

/** `1,5`, `1,500` and `1.500` are different numbers in different countries. */
export function hasAmbiguousSeparator(digits: string): boolean {
  return digits.includes(",") || /^[1-9]\d{0,2}\.\d{3}$/.test(digits);
}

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
