import { appendPolicyIfChanged } from "../../catalog/journal.js";
import type { Choice } from "../../policy/choice.js";
import type { Context } from "../context.js";
import type { Rules } from "../rules/judge.js";

/** Records the rules that are about to be applied, and the flags that bend them, if the journal last saw others. */
export function recordPolicy(
  { db, author, settings }: Context,
  { rules = settings, olderThan, include, remove }: Choice & { rules?: Rules | undefined } = {},
): Promise<void> {
  return appendPolicyIfChanged(db, author, {
    policy: rules.policy,
    retention: rules.retention,
    olderThan,
    include,
    remove,
  });
}
