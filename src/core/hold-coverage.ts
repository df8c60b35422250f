import { groupBy } from "../base/collections.js";
import { quoted } from "../base/text.js";
import type { ArchiveRecord } from "../catalog/archives.js";
import type { FilterHold, Hold } from "../catalog/holds.js";
import { readFilterHolds, readThreadHolds } from "../catalog/holds.js";
import type { Sql } from "../db/database.js";
import { matchHoldFilters } from "../policy/decide.js";
import { ruleKeys } from "../policy/labels.js";
import type { Settings } from "../settings/settings.js";
import type { ThreadSource } from "./find-threads.js";
import type { LabelledThread } from "./labels.js";
import { keysOfFilters, readLabels } from "./labels.js";

/** Which legal holds cover one thread. */
interface HoldCoverage {
  /** Its own holds, and the filter holds that match it, even those that have not yet been applied to it. */
  holds: Hold[];
  /** Filter holds with a key that the thread has no value for, so that they may cover it. */
  undecided: FilterHold[];
  /** With the keys of the filters and of the policy's rules. */
  labels: LabelledThread;
}

/** To rely on the answer, share the global lock and take the threads' locks first. */
export async function readHoldCoverage(
  sql: Sql,
  settings: Pick<Settings, "policy" | "labels">,
  source: ThreadSource,
  threadIds: string[],
  archives?: ArchiveRecord[],
): Promise<(threadId: string) => HoldCoverage> {
  const holdsByThread = groupBy(await readThreadHolds(sql, source.schema, threadIds), ({ threadId }) => threadId);
  const filters = await readFilterHolds(sql, source.schema);
  const keys = [...new Set([...keysOfFilters(filters), ...ruleKeys(settings.policy)])];
  const labelsOf = await readLabels(sql, source, threadIds, { keys, sources: settings.labels, archives });
  return (threadId) => {
    const [labels, holds] = [labelsOf(threadId), holdsByThread.get(threadId) ?? []];
    const { holding, undecided } = matchHoldFilters(
      labels,
      filters.filter(({ id }) => !holds.some(({ filterId }) => filterId === id)),
    );
    return { holds: [...holds, ...holding], undecided, labels };
  };
}

export function casesOf(holds: Hold[]): string[] {
  return [...new Set(holds.map((hold) => hold.case))];
}

export function describeCases(cases: string[]): string {
  return `${cases.length === 1 ? "case" : "cases"} ${cases.map(quoted).join(", ")}`;
}

export function describeHold(cases: string[]): string {
  return `under a legal hold (${describeCases(cases)})`;
}
