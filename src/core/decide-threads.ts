// Applies the policy to live threads: reads their states, labels and holds, and decides which are archived.

import { KeyError } from "../base/errors.js";
import { readCurrentArchives } from "../catalog/archives.js";
import { usesStore } from "../catalog/control.js";
import { type FilterHold, readFilterHolds } from "../catalog/holds.js";
import { appendPolicyIfChanged } from "../catalog/journal.js";
import { CATALOG_VERSION, catalogVersion } from "../catalog/migrate.js";
import { defaultThreadRecord, readThreads, type ThreadRecord, type ThreadRecords } from "../catalog/threads.js";
import { fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { isShallow, type Layout } from "../checkpoints/layout.js";
import { measureThreads, type ThreadSize } from "../checkpoints/measure.js";
import { threadsWithRows } from "../checkpoints/scan.js";
import { readThreadStates, type ThreadFacts } from "../checkpoints/state.js";
import { NOTHING_TO_TRIM, previewTrims } from "../checkpoints/trim.js";
import type { Database, Sql } from "../db/database.js";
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
import type { Context } from "./context.js";
import { stillForgotten } from "./deleted-threads.js";
import { type ScanScope, threadIdPages } from "./find-threads.js";
import { keysOfFilters, type LabelledThread, readLabels } from "./labels.js";
import { refuseIfClone } from "./ownership.js";

const LOCK_MODES_WEAKEST_FIRST = ["off", "governance", "compliance"];
/** So that Postgres works on the next page while the caller deals with this one. */
const PAGES_AHEAD = 1;

/**
 * What becomes of the rows once they are archived. `archive` deletes what the policy says, `copy` nothing, and `trim`
 * the history. `forget` deletes all, and the thread is never restored unasked.
 */
export type ArchiveMode = "archive" | "copy" | "trim" | "forget";

/** The settings that decide what is archived. They travel with a queued job, so that it does what its `plan` showed. */
export type ArchiveRules = Pick<Settings, "policy" | "retention" | "index"> & {
  labels?: LabelSources;
  encrypted?: boolean;
};

export interface DecisionInputs {
  rules: ArchiveRules;
  choice: PolicyOverrides;
  now: Date;
  /** `archive` by default. */
  mode?: ArchiveMode | undefined;
  /** For `plan` before `init`. */
  withoutCatalog?: boolean;
  /** Reads every label, and not just those that the decision needs. */
  allLabels?: boolean;
  /** Also measures what trimming each thread would free. */
  measureFreed?: boolean;
  /** For a user's own deletion, which moves a held thread to the store. */
  evenIfHeld?: boolean | undefined;
}

export interface DecidedThread {
  facts: ThreadFacts;
  labels: LabelledThread;
  record: ThreadRecord;
  decision: Decision;
  /** What would leave Postgres if the decision is to archive. Null in `copy` mode. */
  removal: Removal | null;
  /** It is due only for a trim, so with no history to remove it is not archived. */
  onlyTrim: boolean;
  /** Its rows are exactly those that its last trim left. */
  unchanged: boolean;
  /** Every filter hold that the decision took into account, matching or not. */
  filterHolds: FilterHold[];
}

export interface Candidate extends DecidedThread {
  schema: string;
  /** Measured only for the threads that are to be archived. */
  size?: ThreadSize | undefined;
  /** What would leave Postgres. Measured for a plan, and for a thread that is due only for a trim. */
  freed?: ThreadSize | undefined;
}

/** Every thread in scope with the policy's decision, a page to a transaction. */
export async function* candidatePages(
  db: Database,
  scope: ScanScope,
  inputs: DecisionInputs,
): AsyncGenerator<Candidate[]> {
  const ahead: Promise<Candidate[]>[] = [];
  try {
    for await (const { layout, ids } of threadIdPages(db, scope)) {
      const page = decidePage(db, layout, ids, inputs);
      // The page's error is thrown when the page is awaited below. Until then Node must not take it for unhandled.
      page.catch(() => {});
      const due = ahead.push(page) > PAGES_AHEAD ? ahead.shift() : undefined;
      if (due) yield await due;
    }
    for (let due = ahead.shift(); due; due = ahead.shift()) yield await due;
  } finally {
    // A page is left only if the caller has stopped or an earlier page has thrown. Nobody needs its result or its
    // error, but its transaction must end before the caller goes on.
    await Promise.allSettled(ahead);
  }
}

function decidePage(db: Database, layout: Layout, ids: string[], inputs: DecisionInputs): Promise<Candidate[]> {
  return db.transaction(
    async (tx) => {
      const decided = await decideThreads(tx, layout, ids, inputs);
      const trims = await decideTrims(
        tx,
        layout,
        decided.filter(({ onlyTrim }) => inputs.measureFreed || (onlyTrim && inputs.mode !== "trim")),
      );
      const toArchive = decided
        .filter(({ decision }) => decision.action === "archive")
        .map(({ facts }) => facts.threadId);
      const sizes = toArchive.length > 0 ? await measureThreads(tx, layout, toArchive) : undefined;
      return decided.map((thread) => {
        const [size, trim] = [sizes?.get(thread.facts.threadId), trims.get(thread.facts.threadId)];
        const candidate = { ...thread, schema: layout.schema, size };
        if (trim && "reason" in trim)
          return { ...candidate, decision: decision("untrimmable", `${thread.facts.state}, but ${trim.reason}`) };
        return { ...candidate, freed: trim ? trim.removed : size };
      });
    },
    { snapshot: true },
  );
}

/** Applies the policy to threads as one snapshot has them. The plan, the scan and the batch all decide here. */
export async function decideThreads(
  sql: Sql,
  layout: Layout,
  threadIds: string[],
  inputs: DecisionInputs,
): Promise<DecidedThread[]> {
  const { rules, choice, now, mode = "archive" } = inputs;
  const { schema } = layout;
  const filterHolds = inputs.withoutCatalog ? [] : await readFilterHolds(sql, schema);
  const threads = await readThreadStates(sql, layout, threadIds, { table: rules.policy.table });
  const recordOf = inputs.withoutCatalog ? defaultThreadRecord : await readThreads(sql, schema, threadIds);
  const needed = [
    ...(inputs.allLabels ? labelKeys(rules) : ruleKeys(rules.policy)),
    ...Object.keys(choice.where ?? {}),
    ...keysOfFilters(filterHolds),
  ];
  const archived = threadIds.filter((id) => recordOf(id).newestGeneration > 0);
  const labelsOf = await readLabels(sql, { schema, layout, hasCatalog: !inputs.withoutCatalog }, threadIds, {
    ...{ keys: [...new Set(needed)], sources: rules.labels, withRecordedKeys: inputs.allLabels },
    archives: archived.length === 0 ? [] : undefined,
  });
  const unchanged = await unchangedSinceTrim(sql, layout, threads, recordOf, now);
  const headless = idsOf(threads.filter(({ headCheckpointId }) => headCheckpointId === null));
  const rootless = headless.length > 0 ? await threadsWithRows(sql, layout, headless, ["checkpoints"]) : new Set();
  const forgottenWithHead = threads.filter(
    ({ threadId, headCheckpointId }) => headCheckpointId && recordOf(threadId).status === "forgotten",
  );
  const forgottenIds = await stillForgotten(sql, layout, idsOf(forgottenWithHead));
  return threads.map((facts) => {
    const [record, labels] = [recordOf(facts.threadId), labelsOf(facts.threadId)];
    const held = record.held || matchHoldFilters(labels, filterHolds).holding.length > 0;
    const catalog = { ...record, held: held && !inputs.evenIfHeld && isForbiddenByHold(mode, rules.retention) };
    const candidate = { schema, facts, labels: labels.labels, catalog };
    const due = decide(candidate, choice, rules.policy, now);
    const dueForTrim = mode === "archive" && !held && isTrimDue(candidate, due, rules.policy, now);
    const rows = {
      facts,
      forgotten: forgottenIds.has(facts.threadId),
      hasCheckpoints: facts.headCheckpointId !== null || rootless.has(facts.threadId),
    };
    const policyRemoval = removalOf({ ...record, ...rows }, choice.remove ?? rules.policy.remove, now);
    const removal = dueForTrim
      ? "history"
      : ({ archive: policyRemoval, trim: "history", forget: "whole", copy: null } as const)[mode];
    const thread = {
      facts,
      labels,
      record,
      filterHolds,
      removal,
      onlyTrim: dueForTrim || mode === "trim",
      unchanged: unchanged.has(facts.threadId),
    };

    const finalDecision = dueForTrim ? decision("due", `${due.reason}, and past policy.trim`) : due;
    if (finalDecision.action === "keep" || removal !== "history" || mode === "trim")
      return { ...thread, decision: finalDecision };
    if (thread.unchanged) {
      return {
        ...thread,
        decision: decision("trimmed", `${facts.state}, its history is archived and its newest state stays`),
      };
    }
    if (isShallow(layout.tables) || facts.headCheckpointId === null) {
      return { ...thread, decision: decision("untrimmable", `${facts.state}, has only its newest state, which stays`) };
    }
    return { ...thread, decision: finalDecision };
  });
}

/**
 * The trimmed threads whose rows are as the trim left them. A resume that pauses or fails again changes rows in place,
 * which only a fingerprint shows. So fingerprints are compared for unfinished threads, and for those whose archive may
 * expire. Comparing the rest would archive them all again after a dump and reload, which changes every `xmin`.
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
  const needFingerprint: string[] = [];
  for (const { threadId, headCheckpointId, state } of trimmed) {
    const archive = archives.get(threadId);
    if (archive?.headCheckpointId !== headCheckpointId) continue;
    if (state === "finished" && archive.retainUntil >= now) unchanged.add(threadId);
    else needFingerprint.push(threadId);
  }
  for (const [threadId, rows] of needFingerprint.length > 0
    ? await fingerprintThreads(sql, layout, needFingerprint)
    : [])
    if (fingerprintText(rows) === recordOf(threadId).copiedFingerprint) unchanged.add(threadId);
  return unchanged;
}

/** For each thread that is to be trimmed: the size of the rows to delete, or why it cannot be trimmed after all. */
export async function decideTrims(
  sql: Sql,
  layout: Layout,
  decided: DecidedThread[],
): Promise<Map<string, { reason: string } | { removed: ThreadSize }>> {
  const trimming = decided.filter(({ decision, removal }) => decision.action === "archive" && removal === "history");
  const previews = await previewTrims(
    sql,
    layout,
    trimming.map(({ facts }) => facts.threadId),
  );
  return new Map(
    trimming.map(({ facts: { threadId }, onlyTrim }) => {
      const preview = previews.get(threadId);
      if (preview && "unsafe" in preview) return [threadId, { reason: preview.unsafe }];
      // A due thread is archived even with nothing to remove: that starts its retention, and lets a later sweep notice
      // when the application deletes it.
      return [threadId, preview && (preview.removesCheckpoints || !onlyTrim) ? preview : { reason: NOTHING_TO_TRIM }];
    }),
  );
}

function idsOf(threads: ThreadFacts[]): string[] {
  return threads.map(({ threadId }) => threadId);
}

export function rulesOf({ policy, retention, index, labels, ageIdentityFile }: Settings): ArchiveRules {
  return { policy, retention, index, labels, ...(ageIdentityFile && { encrypted: true }) };
}

/**
 * Throws unless this process can give the encryption and the Object Lock that its own settings or the job's rules ask
 * for, so that no archive is written without them. Returns the rules with the stricter of the two.
 */
export async function requireEncryptionAndLock(
  context: Context,
  asked: ArchiveRules = rulesOf(context.settings),
): Promise<ArchiveRules> {
  const encrypted = (await keyringOf(context.settings)).recipients.length > 0;
  if (asked.encrypted && !encrypted) {
    throw new KeyError("The job asks for encrypted archives, and this process has no key", {
      hint: "Give every worker the same COLDTHREAD_AGE_IDENTITY_FILE.",
    });
  }
  const [jobMode, ownMode] = [asked.retention.objectLock, context.settings.retention.objectLock];
  const objectLock =
    LOCK_MODES_WEAKEST_FIRST.indexOf(jobMode) > LOCK_MODES_WEAKEST_FIRST.indexOf(ownMode) ? jobMode : ownMode;
  if (objectLock !== "off") {
    // Testing Object Lock leaves a locked object in the store, which a clone must not do.
    if ((await catalogVersion(context.db)) === CATALOG_VERSION && (await usesStore(context.db)))
      await refuseIfClone(context);
    await requireObjectLock(await context.store(), objectLock, context.log);
  }
  return { ...asked, encrypted, retention: { ...asked.retention, objectLock } };
}

/** Records the rules that are about to be applied, and the overrides of them, if the journal last saw others. */
export function recordPolicy(
  { db, author, settings }: Context,
  { rules = settings, olderThan, include, remove }: PolicyOverrides & { rules?: ArchiveRules | undefined } = {},
): Promise<void> {
  return appendPolicyIfChanged(db, author, {
    policy: rules.policy,
    retention: rules.retention,
    olderThan,
    include,
    remove,
  });
}
