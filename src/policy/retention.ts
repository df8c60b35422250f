import type { ThreadFacts } from "../checkpoints/facts.js";
import type { Settings } from "../settings/settings.js";
import { matchingRule } from "./match.js";

/** The time until which an archive of this thread must be kept. */
export function retainUntil(
  schema: string,
  facts: ThreadFacts,
  settings: Pick<Settings, "policy" | "retention">,
  now: Date,
): Date {
  const keep = matchingRule(schema, facts, settings.policy)?.keep ?? settings.retention.keep;
  return new Date((facts.lastActivity ?? now).getTime() + keep);
}
