import type { Retention } from "../settings/settings.js";
import type { Where } from "../settings/where.js";
import type { LabelMatch, ThreadLabels } from "./labels.js";
import { matchLabels } from "./labels.js";

/** Whether a legal hold forbids this. A copy removes nothing, and is how a hold protects a live thread. */
export function isFrozenByHold(action: "archive" | "copy" | "trim" | "forget", { archiveHeld }: Retention): boolean {
  return action !== "copy" && !(action === "archive" && archiveHeld);
}

/** The filters that hold a thread, and those that cannot tell. One that an unread archive may match holds it. */
export function judgeFilters<Filter extends { filter: Where }>(
  thread: ThreadLabels,
  filters: Filter[],
): { holding: Filter[]; undecided: Filter[] } {
  const those = (...matches: LabelMatch[]): Filter[] =>
    filters.filter(({ filter }) => matches.includes(matchLabels(thread, filter)));
  return { holding: those("yes", "unread"), undecided: those("unlabelled") };
}
