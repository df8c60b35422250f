import { readCurrentArchives } from "../../catalog/archives.js";
import { type FilterHold, readFilterHolds } from "../../catalog/holds.js";
import { readThreads, type ThreadRecord, type ThreadRecords, unrecorded } from "../../catalog/threads.js";
import type { ThreadFacts } from "../../checkpoints/facts.js";
import { fingerprintText, fingerprintThreads } from "../../checkpoints/fingerprint.js";
import type { Layout } from "../../checkpoints/layout.js";
import type { ThreadSize } from "../../checkpoints/measure.js";
import { threadsWithRows } from "../../checkpoints/presence.js";
import { surveyThreads } from "../../checkpoints/survey.js";
import { isShallow } from "../../checkpoints/tables.js";
import { NOTHING_TO_TRIM, previewTrims } from "../../checkpoints/trim.js";
import type { Sql } from "../../db/sql.js";
import type { Choice } from "../../policy/choice.js";
import { type Decision, decide, decision } from "../../policy/decide.js";
import { isFrozenByHold, judgeFilters } from "../../policy/holds.js";
import { labelKeys, ruleKeys } from "../../policy/labels.js";
import type { Removal } from "../../policy/removal.js";
import { isTrimDue, removalOf } from "../../policy/removal.js";
import type { LabelSources, Settings } from "../../settings/settings.js";
import type { Mode } from "../batch/job.js";
import type { LabelledThread } from "../labels/read-labels.js";
import { readLabels } from "../labels/read-labels.js";
import { stillForgotten } from "../reading/deleted.js";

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
  /** Also finds what a removal of each history would free. */
  measureFreed?: boolean;
  /** For a user's own deletion, which moves a held thread to the store. */
  evenIfHeld?: boolean | undefined;
}

export interface Judged {
  facts: ThreadFacts;
  labels: LabelledThread;
  record: ThreadRecord;
  decision: Decision;
  /** What would leave Postgres if the decision is to archive. Null for a copy. */
  removal: Removal | null;
  /** It is taken for its history alone, so with none to remove it stays as it is. */
  onlyTrim: boolean;
  /** Its rows are what a trim left. */
  unchanged: boolean;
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
  const unchanged = await unchangedSinceTrim(sql, layout, threads, recordOf, now);
  const headless = idsOf(threads.filter(({ headCheckpointId }) => headCheckpointId === null));
  const rootless = headless.length > 0 ? await threadsWithRows(sql, layout, headless, ["checkpoints"]) : new Set();
  const marked = threads.filter(
    ({ threadId, headCheckpointId }) => headCheckpointId && recordOf(threadId).status === "forgotten",
  );
  const late = await stillForgotten(sql, layout, idsOf(marked));
  return threads.map((facts) => {
    const [record, labels] = [recordOf(facts.threadId), labelsOf(facts.threadId)];
    const held = record.held || judgeFilters(labels, filterHolds).holding.length > 0;
    const standing = { ...record, held: held && !judging.evenIfHeld && isFrozenByHold(mode, rules.retention) };
    const candidate = { schema, facts, labels: labels.labels, standing };
    const due = decide(candidate, choice, rules.policy, now);
    const early = mode === "archive" && !held && isTrimDue(candidate, due, rules.policy, now);
    const rows = {
      facts,
      forgotten: late.has(facts.threadId),
      hasCheckpoints: facts.headCheckpointId !== null || rootless.has(facts.threadId),
    };
    const chosen = removalOf({ ...record, ...rows }, choice.remove ?? rules.policy.remove, now);
    const removal = early
      ? "history"
      : ({ archive: chosen, trim: "history", forget: "whole", copy: null } as const)[mode];
    const thread = {
      facts,
      labels,
      record,
      filterHolds,
      removal,
      onlyTrim: early || mode === "trim",
      unchanged: unchanged.has(facts.threadId),
    };

    const verdict = early ? decision("due", `${due.reason}, and past policy.trim`) : due;
    if (verdict.action === "keep" || removal !== "history" || mode === "trim") return { ...thread, decision: verdict };
    if (thread.unchanged) {
      return {
        ...thread,
        decision: decision("trimmed", `${facts.state}, its history is archived and its newest state stays`),
      };
    }
    if (isShallow(layout.tables) || facts.headCheckpointId === null) {
      return { ...thread, decision: decision("untrimmable", `${facts.state}, has only its newest state, which stays`) };
    }
    return { ...thread, decision: verdict };
  });
}

/**
 * A resume that pauses or fails again changes rows in place, which only a fingerprint shows. That is taken of
 * unfinished threads, and of all whose archive may expire. Others would be archived again after any dump and reload.
 */
async function unchangedSinceTrim(
  sql: Sql,
  layout: Layout,
  threads: ThreadFacts[],
  recordOf: ThreadRecords,
  now: Date,
): Promise<Set<string>> {
  const trimmed = threads.filter(({ threadId }) => recordOf(threadId).status === "trimmed");
  const archives = await readCurrentArchives(sql, layout.schema, idsOf(trimmed));
  const unchanged = new Set<string>();
  const doubtful: string[] = [];
  for (const { threadId, headCheckpointId, state } of trimmed) {
    const archive = archives.get(threadId);
    if (archive?.headCheckpointId !== headCheckpointId) continue;
    if (state === "finished" && archive.retainUntil >= now) unchanged.add(threadId);
    else doubtful.push(threadId);
  }
  for (const [threadId, rows] of doubtful.length > 0 ? await fingerprintThreads(sql, layout, doubtful) : [])
    if (fingerprintText(rows) === recordOf(threadId).copiedFingerprint) unchanged.add(threadId);
  return unchanged;
}

function idsOf(threads: ThreadFacts[]): string[] {
  return threads.map(({ threadId }) => threadId);
}

export function keysOfFilters(holds: FilterHold[]): string[] {
  return holds.flatMap(({ filter }) => Object.keys(filter));
}

export function rulesOf({ policy, retention, index, labels, ageIdentityFile }: Settings): Rules {
  return { policy, retention, index, labels, ...(ageIdentityFile && { encrypted: true }) };
}

/** For the threads that are to lose their history: what would go, or why each must stay after all. */
export async function judgeTrims(
  sql: Sql,
  layout: Layout,
  judged: Judged[],
): Promise<Map<string, { reason: string } | { removed: ThreadSize }>> {
  const trimming = judged.filter(({ decision, removal }) => decision.action === "archive" && removal === "history");
  const previews = await previewTrims(
    sql,
    layout,
    trimming.map(({ facts }) => facts.threadId),
  );
  return new Map(
    trimming.map(({ facts: { threadId }, onlyTrim }) => {
      const preview = previews.get(threadId);
      if (preview && "unsafe" in preview) return [threadId, { reason: preview.unsafe }];
      // A due thread is archived even with nothing to remove: that starts its retention, and shows if it is deleted.
      return [threadId, preview && (preview.removesCheckpoints || !onlyTrim) ? preview : { reason: NOTHING_TO_TRIM }];
    }),
  );
}
