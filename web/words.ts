import { counted } from "../src/base/text.js";
import type { Thread } from "../src/server/api/index.js";
import { capital } from "./format.js";
import type { Tone } from "./ui/parts.js";

export const STATE_NAMES: Record<Thread["state"], string> = {
  finished: "Finished",
  waiting: "Waiting for a person",
  failed: "Failed",
  stopped: "Stopped midway",
  unknown: "Unknown",
};

export const STATUSES: Record<Thread["status"], [name: string, tone: Tone]> = {
  live: ["Live", "good"],
  archived: ["Archived", "info"],
  trimmed: ["History archived", "info"],
  forgotten: ["Deleted by its user", "plain"],
};

/** The policy's shorthand, such as "finished, idle 21d, past 14d". */
export function planReason(reason: string): string {
  const spelt = reason.replace(/\b(\d+)d\b/g, (_, days) => counted(Number(days), "day"));
  return capital(spelt.replace(/, past (?=\d)/, "; due after ").replace(/, under (?=\d)/, "; not due until "));
}
