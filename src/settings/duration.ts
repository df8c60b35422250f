import { UsageError } from "../base/errors.js";
import { hasAmbiguousSeparator } from "./number.js";
import { quote } from "./wording.js";

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
const YEAR = 365 * DAY;
const MAX_YEARS = 1000;

const UNITS: [RegExp, number][] = [
  [/^(ms|msecs?|milliseconds?)$/i, 1],
  [/^(s|secs?|seconds?)$/i, SECOND],
  [/^(m|mins?|minutes?)$/i, MINUTE],
  [/^(h|hrs?|hours?)$/i, HOUR],
  [/^(d|days?)$/i, DAY],
  [/^(w|wks?|weeks?)$/i, 7 * DAY],
  [/^(y|yrs?|years?)$/i, YEAR],
];
const HINT = "Write a number and a unit (ms, s, min, h, d, w or y), such as 14d.";

/** Milliseconds, from `14d`, `14 days`, `5m` or `1h 30min`. `what` names the flag or key in errors. */
export function parseDuration(text: string, what: string): number {
  return parse(text, what, true);
}

/** For ages and retention, where someone who writes `6m` is as likely to mean months as minutes. */
export function parseLongDuration(text: string, what: string): number {
  return parse(text, what, false);
}

function parse(text: string, what: string, mIsMinutes: boolean): number {
  const refuse = (cause: string, hint = HINT): never => {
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
    total += count * (UNITS.find(([names]) => names.test(unit))?.[1] ?? refuse("has an unknown unit"));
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
