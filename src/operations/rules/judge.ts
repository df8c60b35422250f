import { type FilterHold, readFilterHolds } from "../../catalog/holds.js";
import { readThreads, type ThreadRecord, unrecorded } from "../../catalog/threads.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import type { Layout } from "../../checkpoints/layout.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import type { Sql } from "../../db/sql.js";
import type { Choice } from "../../policy/choice.js";
import { type Decision, decide } from "../../policy/decide.js";
import { isFrozenByHold } from "../../policy/holds.js";
import { matchesWhere, metadataKeys } from "../../policy/match.js";
import type { Settings } from "../../settings/settings.js";
import type { Mode } from "../batch/job.js";

/** The settings that decide what goes. They travel with a queued job, so that it does what its `plan` showed. */
export type Rules = Pick<Settings, "policy" | "retention" | "index"> & { encrypted?: boolean };

export interface Judging {
  rules: Rules;
  choice: Choice;
  now: Date;
  /** `archive` by default. */
  mode?: Mode | undefined;
  /** For `plan` before `init`. */
  withoutCatalog?: boolean;
}

export interface Judged {
  facts: ThreadFacts;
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
  const keys = new Set([...metadataKeys(rules, choice), ...keysOfFilters(filterHolds)]);
  const threads = await surveyThreads(sql, layout, threadIds, { metadataKeys: [...keys], table: rules.policy.table });
  const recordOf = judging.withoutCatalog ? unrecorded : await readThreads(sql, schema, threadIds);
  return threads.map((facts) => {
    const record = recordOf(facts.threadId);
    const held = record.held || filterHolds.some(({ filter }) => matchesWhere(facts, filter));
    const standing = { ...record, held: held && isFrozenByHold(mode, rules.retention) };
    return { facts, record, filterHolds, decision: decide({ schema, facts, standing }, choice, rules.policy, now) };
  });
}

export function keysOfFilters(holds: FilterHold[]): string[] {
  return holds.flatMap(({ filter }) => Object.keys(filter));
}

export function rulesOf({ policy, retention, index, ageIdentityFile }: Settings): Rules {
  return { policy, retention, index, ...(ageIdentityFile && { encrypted: true }) };
}
