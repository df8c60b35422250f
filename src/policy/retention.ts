import type { Settings } from "../settings/settings.js";
import type { Ruled } from "./match.js";
import { matchingRules } from "./match.js";

type Terms = Pick<Settings, "policy" | "retention">;

/** The time until which an archive of this thread must be kept: the longest period that any of its labels earns. */
export function retainUntil(thread: Ruled, lastActivity: Date, { policy, retention }: Terms): Date {
  const keep = Math.max(...matchingRules(thread, policy).map((rule) => rule?.keep ?? retention.keep));
  return new Date(lastActivity.getTime() + keep);
}

/** An archive's date, or a later one that a rule gives to a label which was learnt after it was written. */
export function retainedByLabels(
  archive: { retainUntil: Date; lastActivity: Date | null; archivedAt: Date },
  thread: Ruled,
  { policy }: Terms,
): Date {
  const from = (archive.lastActivity ?? archive.archivedAt).getTime();
  const earned = matchingRules(thread, policy).flatMap((rule) =>
    rule?.match.metadata && rule.keep !== undefined ? from + rule.keep : [],
  );
  return new Date(Math.max(archive.retainUntil.getTime(), ...earned));
}
