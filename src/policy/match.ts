import type { Labels } from "../checkpoints/labels.js";
import { valuesOf } from "../checkpoints/labels.js";
import type { Policy, PolicyRule } from "../settings/settings.js";
import { hasLabels, ruleKeys } from "./labels.js";

/** What a rule can ask of a thread. */
export interface Ruled {
  schema: string;
  threadId: string;
  labels: Labels;
}

/**
 * Each value that a thread has had earns the first rule that it matches, or else the defaults, given as undefined.
 * A thread with one value for each key has exactly one.
 */
export function matchingRules({ schema, threadId, labels }: Ruled, policy: Policy): (PolicyRule | undefined)[] {
  const rules = policy.rules.filter(
    ({ match }) =>
      (match.schema === undefined || match.schema === schema) &&
      threadId.startsWith(match.prefix ?? "") &&
      hasLabels(labels, match.metadata),
  );
  if (rules.length === 0) return [undefined];
  let choices: Labels[] = [{}];
  for (const key of ruleKeys({ ...policy, rules })) {
    // Values that no rule names all earn the same, so one stands for them.
    const isNamed = (value: string): boolean => rules.some(({ match }) => match.metadata?.[key] === value);
    const values = new Set(valuesOf(labels, key).map((value) => (isNamed(value) ? value : "")));
    choices = choices.flatMap((choice) => [...values].map((value) => ({ ...choice, [key]: [value] })));
  }
  return [...new Set(choices.map((choice) => rules.find(({ match }) => hasLabels(choice, match.metadata))))];
}
