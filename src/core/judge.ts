import { KeyError } from "../base/errors.js";
import { type ArchiveRecord, readArchives, readCurrentArchives } from "../catalog/archives.js";
import { usesStore } from "../catalog/control.js";
import { type FilterHold, readFilterHolds } from "../catalog/holds.js";
import { appendPolicyIfChanged } from "../catalog/journal.js";
import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import {
  defaultThreadRecord,
  readThreads,
  startedAnew,
  type ThreadRecord,
  type ThreadRecords,
  type ThreadStatus,
} from "../catalog/threads.js";
import { fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { readCheckpointLabels } from "../checkpoints/labels.js";
import { isShallow, type Layout } from "../checkpoints/layout.js";
import { threadsContinuingArchive } from "../checkpoints/lineage.js";
import type { ThreadSize } from "../checkpoints/measure.js";
import { threadsWithHead, threadsWithRows } from "../checkpoints/scan.js";
import { readThreadStates, type ThreadFacts } from "../checkpoints/state.js";
import { NOTHING_TO_TRIM, previewTrims } from "../checkpoints/trim.js";
import type { Sql } from "../db/database.js";
import { keyringOf } from "../format/age.js";
import {
  type Decision,
  decide,
  decision,
  isForbiddenByHold,
  isTrimDue,
  matchHoldFilters,
  type PolicyOverrides,
  type Removal,
  removalOf,
} from "../policy/decide.js";
import { labelKeys, ruleKeys } from "../policy/labels.js";
import type { LabelSources, Settings } from "../settings/settings.js";
import { requireObjectLock } from "../store/lock-probe.js";
import { forgottenKeyOf } from "../store/object-names.js";
import { getBytes } from "../store/small-objects.js";
import type { Store } from "../store/store.js";
import type { Context } from "./context.js";
import { type LabelledThread, readLabels } from "./labels.js";
import { refuseIfCopy } from "./ownership.js";

/** The settings that decide what goes. They travel with a queued job, so that it does what its `plan` showed. */
export type Rules = Pick<Settings, "policy" | "retention" | "index"> & { labels?: LabelSources; encrypted?: boolean };

export interface Judging {
  rules: Rules;
  choice: PolicyOverrides;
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
  const threads = await readThreadStates(sql, layout, threadIds, { table: rules.policy.table });
  const recordOf = judging.withoutCatalog ? defaultThreadRecord : await readThreads(sql, schema, threadIds);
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
    const held = record.held || matchHoldFilters(labels, filterHolds).holding.length > 0;
    const standing = { ...record, held: held && !judging.evenIfHeld && isForbiddenByHold(mode, rules.retention) };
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

/** What becomes of the rows once they are archived: they go as the policy says, none go, the older ones go, or all go for good. */
export type Mode = "archive" | "copy" | "trim" | "forget";

/** Those of the threads that had an archive and rows, and whose checkpoints are gone or are now a new conversation. */
export async function deletedByApplication(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = [
    ...(await archivesIn("live", sql, layout, threadIds)),
    ...(await archivesIn("trimmed", sql, layout, threadIds)),
  ];
  const intact = await threadsWithHead(sql, layout, archives);
  const suspects = archives.filter(({ threadId }) => !intact.has(threadId));
  if (suspects.length === 0) return new Set();
  const withRows = await threadsWithRows(sql, layout, threadIdsOf(suspects));
  const withCheckpoints = await threadsWithRows(sql, layout, [...withRows], ["checkpoints"]);
  const starts = await readCheckpointLabels(sql, layout, [...withCheckpoints], []);
  // With a checkpoint left, the application may only have pruned the thread.
  const isDeleted = ({ threadId, headCheckpointId: head }: ArchiveRecord): boolean =>
    head === null
      ? !withRows.has(threadId)
      : !withCheckpoints.has(threadId) || (starts.get(threadId)?.start ?? "") > head;
  return new Set(threadIdsOf(suspects.filter(isDeleted)));
}

/** Those that a sweep took for deleted, and whose archived rows are back, as after a reload of the tables. */
export async function reloadedThreads(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = await archivesIn("forgotten", sql, layout, threadIds);
  if (archives.length === 0) return new Set();
  const recordOf = await readThreads(sql, layout.schema, threadIdsOf(archives));
  return threadsWithHead(
    sql,
    layout,
    archives.filter(({ threadId }) => recordOf(threadId).noticed),
  );
}

/** Those that are forgotten, and have no checkpoint but what belongs to the deleted chat. */
export async function stillForgotten(sql: Sql, layout: Layout, threadIds: string[]): Promise<Set<string>> {
  const archives = await archivesIn("forgotten", sql, layout, threadIds);
  const forgotten = new Set(threadIdsOf(archives));
  if (forgotten.size === 0) return forgotten;
  const continuing = await threadsContinuingArchive(sql, layout, archives);
  const reloaded = await reloadedThreads(sql, layout, [...forgotten]);
  for (const id of await threadsWithRows(sql, layout, [...forgotten], ["checkpoints"])) {
    const linked = isShallow(layout.tables) || continuing.has(id);
    if (!linked || reloaded.has(id) || (await startedAnew(sql, layout.schema, id))) forgotten.delete(id);
  }
  return forgotten;
}

/** Whether this generation is of a chat that was deleted. Once its id has a newer chat, only the store's mark says so. */
export async function isOfDeletedChat(sql: Sql, store: Store, archive: ArchiveRecord): Promise<boolean> {
  const chat = new Set<number | null>([archive.generation]);
  for (const { generation, parent, key } of await readArchives(sql, archive.schema, [archive.threadId])) {
    if (parent !== null && chat.has(parent)) chat.add(generation);
    if (chat.has(generation) && (await getBytes(store, { key: forgottenKeyOf(key) }, 0))) return true;
  }
  return false;
}

async function archivesIn(status: ThreadStatus, sql: Sql, { schema }: Layout, ids: string[]): Promise<ArchiveRecord[]> {
  return [...(await readCurrentArchives(sql, schema, ids, status)).values()];
}

function threadIdsOf(archives: ArchiveRecord[]): string[] {
  return archives.map(({ threadId }) => threadId);
}

const WEAKEST_FIRST = ["off", "governance", "compliance"];

/**
 * Whoever asks for protection must not get archives without it. Throws unless this process can give what its own
 * settings and the job's rules ask for, and returns the rules with the stricter of the two.
 */
export async function requireProtection(context: Context, asked: Rules = rulesOf(context.settings)): Promise<Rules> {
  const encrypted = (await keyringOf(context.settings)).recipients.length > 0;
  if (asked.encrypted && !encrypted) {
    throw new KeyError("The job asks for encrypted archives, and this process has no key", {
      hint: "Give every worker the same COLDTHREAD_AGE_IDENTITY_FILE.",
    });
  }
  const [theirs, ours] = [asked.retention.objectLock, context.settings.retention.objectLock];
  const objectLock = WEAKEST_FIRST.indexOf(theirs) > WEAKEST_FIRST.indexOf(ours) ? theirs : ours;
  if (objectLock !== "off") {
    // The probe leaves a locked object in the store.
    if ((await catalogVersion(context.db)) === CATALOG_VERSION && (await usesStore(context.db)))
      await refuseIfCopy(context);
    await requireObjectLock(await context.store(), objectLock);
  }
  return { ...asked, encrypted, retention: { ...asked.retention, objectLock } };
}

/** Records the rules that are about to be applied, and the flags that bend them, if the journal last saw others. */
export function recordPolicy(
  { db, author, settings }: Context,
  { rules = settings, olderThan, include, remove }: PolicyOverrides & { rules?: Rules | undefined } = {},
): Promise<void> {
  return appendPolicyIfChanged(db, author, {
    policy: rules.policy,
    retention: rules.retention,
    olderThan,
    include,
    remove,
  });
}
