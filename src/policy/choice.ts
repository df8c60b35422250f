import { UsageError } from "../errors.js";
import type { Remove } from "../settings/settings.js";
import { THREAD_STATES, type ThreadState } from "../settings/settings.js";
import { closest, quote } from "../settings/wording.js";

/** What one command asks for on top of the policy. */
export interface Choice {
  /** Replaces every age that is not `never`, and the rest after a restore. */
  olderThan?: number;
  /** States to archive although their age is `never`. */
  include?: ThreadState[] | "all";
  /** Replaces `policy.remove`. */
  remove?: Remove | undefined;
  /** Labels that a thread must have. */
  where?: Record<string, string>;
}

const WORDS = [...THREAD_STATES, "all"];

/** The value of `--include`: states separated by commas, or `all`. */
export function parseInclude(text: string, flag = "--include"): ThreadState[] | "all" {
  const words = text
    .toLowerCase()
    .split(/[\s,]+/)
    .filter(Boolean);
  const wrong = words.length === 0 ? text : words.find((word) => !WORDS.includes(word));
  if (wrong !== undefined) {
    const near = closest(wrong, WORDS);
    throw new UsageError(`${flag}: ${quote(wrong)} is not a state`, {
      hint: near ? `Did you mean ${near}?` : `Give any of ${THREAD_STATES.join(", ")}, or all.`,
    });
  }
  return words.includes("all") ? "all" : THREAD_STATES.filter((state) => words.includes(state));
}
