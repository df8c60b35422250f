import { type FilterHold, readFilterHolds } from "../../catalog/holds.js";
import { readThreads, type ThreadRecord, unrecorded } from "../../catalog/threads.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import type { Layout } from "../../checkpoints/layout.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Sql } from "../../db/sql.js";
import type { Choice } from "../../policy/choice.js";
import { type Decision, decide } from "../../policy/decide.js";
import { isFrozenByHold, judgeFilters } from "../../policy/holds.js";
import { labelKeys, ruleKeys } from "../../policy/labels.js";
import type { LabelSources, Settings } from "../../settings/settings.js";
import type { Mode } from "../batch/job.js";
import type { LabelledThread } from "../labels/read-labels.js";
import { readLabels } from "../labels/read-labels.js";

/** The settings that decide what goes. They travel with a queued job, so that it does what its `plan` showed. */
export type Rules = Pick<Settings, "policy" | "retention" | "index"> & { labels?: LabelSources; encrypted?: boolean };

export interface Judging {
  rules: Rules;
  choice: Choice;
  now: Date;
  /** `archive` by default. */
  mode?: Mode | undefined;
  /** For `plan` before `init`. */
  withoutCatalog?: boolean;
  /** Reads every label, and not just those that the decision needs. */
  allLabels?: boolean;
}

export interface Judged {
  facts: ThreadFacts;
  labels: LabelledThread;
  record: ThreadRecord;
  decision: Decision;
  /** Every filter hold that the decision took into account, matching or not. */
  filterHolds: FilterHold[];
}

/** Applies the policy to threads as one snapshot has them. The plan, the scan and the batch all judge here. */
export async function judgeThreads(sql: Sql, layout: Layout, threadIds: string[], judging: Judging): Promise<Judged[]> {
  const { rules, choice, now, mode = "archive" } = judging;
  const { schema } = layout;
  const filterHolds = judging.withoutCatalog ? [] : await readFilterHolds(sql, schema);
  const threads = await surveyThreads(sql, layout, threadIds, { table: rules.policy.table });
  const recordOf = judging.withoutCatalog ? unrecorded : await readThreads(sql, schema, threadIds);
  const needed = [
    ...(judging.allLabels ? labelKeys(rules) : ruleKeys(rules.policy)),
    ...Object.keys(choice.where ?? {}),
    ...keysOfFilters(filterHolds),
  ];
  const archived = threadIds.filter((id) => recordOf(id).newestGeneration > 0);
  const labelsOf = await readLabels(sql, { schema, layout, hasCatalog: !judging.withoutCatalog }, threadIds, {
    ...{ keys: [...new Set(needed)], sources: rules.labels, withRecordedKeys: judging.allLabels },
    archives: archived.length === 0 ? [] : undefined,
  });
  return threads.map((facts) => {
    const [record, labels] = [recordOf(facts.threadId), labelsOf(facts.threadId)];
    const held = record.held || judgeFilters(labels, filterHolds).holding.length > 0;
    const standing = { ...record, held: held && isFrozenByHold(mode, rules.retention) };
    const decision = decide({ schema, facts, labels: labels.labels, standing }, choice, rules.policy, now);
    return { facts, labels, record, filterHolds, decision };
  });
}

export function keysOfFilters(holds: FilterHold[]): string[] {
  return holds.flatMap(({ filter }) => Object.keys(filter));
}

export function rulesOf({ policy, retention, index, labels, ageIdentityFile }: Settings): Rules {
  return { policy, retention, index, labels, ...(ageIdentityFile && { encrypted: true }) };
}
