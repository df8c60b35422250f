import { valuesOf } from "../../checkpoints/labels.js";
import { ruleKeys } from "../../policy/labels.js";
import type { Ruled } from "../../policy/match.js";
import { matchingRules } from "../../policy/match.js";
import type { Policy, PolicyRule } from "../../settings/settings.js";
import { DEFAULT_LABEL_KEY } from "../../settings/settings.js";
import type { Judging } from "../rules/judge.js";

export interface CoverageReport {
  /** Each rule in order, by name or number, and how many threads it applied to. */
  rules: { name: string; threads: number }[];
  /** Keys that a rule, `index` or `--where` needs, and that none of the threads has. The default key is left to `doctor`. */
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
    this.unseenKeys = new Set([
      ...ruleKeys(rules.policy),
      ...rules.index.filter((key) => key !== DEFAULT_LABEL_KEY),
      ...Object.keys(choice.where ?? {}),
    ]);
  }

  add(thread: Ruled): void {
    this.sawThread = true;
    for (const key of this.unseenKeys) if (valuesOf(thread.labels, key).length > 0) this.unseenKeys.delete(key);
    for (const rule of matchingRules(thread, this.policy))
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
