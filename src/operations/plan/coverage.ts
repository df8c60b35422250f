import type { ThreadFacts } from "../../checkpoints/facts.js";
import { matchingRule, metadataKeys } from "../../policy/match.js";
import type { Policy, PolicyRule } from "../../settings/settings.js";
import type { Judging } from "../rules/judge.js";

export interface CoverageReport {
  /** Each rule in order, by name or number, and how many threads it applied to. */
  rules: { name: string; threads: number }[];
  /** Metadata keys that a rule, `index` or `--where` needs, and that none of the threads has. */
  unseenKeys: string[];
}

/** A rule that matches nothing is no error, yet leaves its threads to the default ages and retention. */
export class Coverage {
  private readonly policy: Policy;
  private readonly applied = new Map<PolicyRule, number>();
  private readonly unseenKeys: Set<string>;
  private sawThread = false;

  constructor({ rules, choice }: Judging) {
    this.policy = rules.policy;
    this.unseenKeys = new Set(metadataKeys(rules, choice));
  }

  add(schema: string, facts: ThreadFacts): void {
    this.sawThread = true;
    for (const key of Object.keys(facts.metadata)) this.unseenKeys.delete(key);
    const rule = matchingRule(schema, facts, this.policy);
    if (rule) this.applied.set(rule, (this.applied.get(rule) ?? 0) + 1);
  }

  report(): CoverageReport {
    return {
      rules: this.policy.rules.map((rule, at) => ({
        name: rule.name ?? String(at + 1),
        threads: this.applied.get(rule) ?? 0,
      })),
      unseenKeys: this.sawThread ? [...this.unseenKeys] : [],
    };
  }
}
