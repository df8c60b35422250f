import { roughTime } from "../../src/base/text.js";

const DAY = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeZone: "UTC" });
const RELATIVE = new Intl.RelativeTimeFormat("en", { numeric: "always" });
const SPANS = [
  ["year", 365 * 86_400],
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;

export function count(value: number): string {
  return value.toLocaleString("en-US");
}

export function money(value: number, currency: string): string {
  const amount = Math.max(value, 0.01).toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
  return `${value < 0.01 ? "under " : ""}${amount} ${currency}`;
}

/** Rounds down, so that 100% means all. */
export function percent(part: number, whole: number): string {
  return `${Math.floor((100 * part) / whole)}%`;
}

/** Times are in UTC, as they are in the journal and in evidence. */
export function day(time: string): string {
  return isTime(time) ? DAY.format(new Date(time)) : time;
}

export function clock(time: string): string {
  return isTime(time) ? new Date(time).toISOString().slice(-13, -5) : "";
}

export function dateAndTime(time: string): string {
  return isTime(time) ? `${day(time)}, ${clock(time)} UTC` : time;
}

export function relative(time: string): string {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const span = SPANS.find(([, length]) => Math.abs(seconds) >= length);
  if (span) return RELATIVE.format(Math.round(seconds / span[1]), span[0]);
  return seconds > 5 ? "in under a minute" : "just now";
}

export function took(from: string, to: string): string {
  const seconds = (Date.parse(to) - Date.parse(from)) / 1000;
  return seconds < 0.5 ? "under 1 s" : roughTime(seconds);
}

export function capitalise(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function sentence(text: string): string {
  return capitalise(/[.!?]$/.test(text) ? text : `${text}.`);
}

/** A checkpoint's time is whatever the application stored. */
function isTime(time: string): boolean {
  return !Number.isNaN(Date.parse(time));
}
