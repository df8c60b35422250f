import type { ThreadFacts } from "../checkpoints/facts.js";
import type { Policy, PolicyRule, Settings } from "../settings/settings.js";
import type { Choice } from "./choice.js";

export function matchesWhere(
  facts: { metadata: Record<string, string | null> },
  where: Record<string, string> = {},
): boolean {
  return Object.entries(where).every(([key, value]) => facts.metadata[key] === value);
}

/** The first rule whose every condition the thread meets. */
export function matchingRule(schema: string, facts: ThreadFacts, policy: Policy): PolicyRule | undefined {
  return policy.rules.find(
    ({ match }) =>
      (match.schema === undefined || match.schema === schema) &&
      facts.threadId.startsWith(match.prefix ?? "") &&
      matchesWhere(facts, match.metadata),
  );
}

/** The metadata keys that facts must carry for the rules, the index and `--where` to see them. */
export function metadataKeys(settings: Pick<Settings, "policy" | "index">, choice: Choice = {}): string[] {
  const ofRules = settings.policy.rules.flatMap(({ match }) => Object.keys(match.metadata ?? {}));
  return [...new Set([...ofRules, ...settings.index, ...Object.keys(choice.where ?? {})])];
}
