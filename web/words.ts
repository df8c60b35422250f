import type { Thread } from "../src/server/api/index.js";
import { counted } from "../src/text.js";
import { capital, sentence } from "./format.js";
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

/** A closing sentence that names a flag or a command. It has no quotation mark, so it is no part of a quoted id. */
const TERMINAL_ADVICE = /\. [A-Z][^"]*(?:--[a-z]|`coldthread )[^"]*$/;

/** The server's message, without advice that needs a terminal. */
export function plainly(message: string): string {
  return sentence(message.replace(TERMINAL_ADVICE, ""));
}

export function adviceIn(message: string): string | undefined {
  return TERMINAL_ADVICE.exec(message)?.[0].slice(2);
}

/** The policy's shorthand, such as "finished, idle 21d, past 14d". */
export function planReason(reason: string): string {
  const spelt = reason.replace(/\b(\d+)d\b/g, (_, days) => counted(Number(days), "day"));
  return capital(spelt.replace(/, past (?=\d)/, "; due after ").replace(/, under (?=\d)/, "; not due until "));
}
