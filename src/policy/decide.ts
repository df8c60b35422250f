// The policy's decisions: which threads are archived, how much of each is removed, and how long its archives stay.

import { UsageError } from "../base/errors.js";
import { type Labels, valuesOf } from "../checkpoints/labels.js";
import type { ThreadFacts } from "../checkpoints/state.js";
import {
  type Age,
  type ApplicationTable,
  type Policy,
  type PolicyRule,
  type Remove,
  type Retention,
  type Settings,
  THREAD_STATES,
  type ThreadState,
} from "../settings/settings.js";
import { DAY, formatDuration } from "../settings/units.js";
import type { Where } from "../settings/where.js";
import { closest, quote } from "../settings/wording.js";
import { hasLabels, type LabelMatch, matchLabels, ruleKeys, type ThreadLabels } from "./labels.js";

/** What the catalog knows about a thread. */
export interface CatalogFacts {
  held: boolean;
  restoredAt: Date | null;
  /** When a sweep first saw a thread that has no time of its own. */
  firstSeenAt: Date | null;
}

interface ThreadToDecide {
  schema: string;
  facts: ThreadFacts;
  labels: Labels;
  catalog: CatalogFacts;
}

/** What one command asks for on top of the policy. */
export interface PolicyOverrides {
  /** Replaces every age that is not `never`, and the rest after a restore. */
  olderThan?: number;
  /** States to archive although their age is `never`. */
  include?: ThreadState[] | "all";
  /** Replaces `policy.remove`. */
  remove?: Remove | undefined;
  /** Labels that a thread must have. */
  where?: Record<string, string>;
}

/** Why a thread is archived (`due`) or kept (any other). */
export const CAUSES = [
  "due",
  "filtered",
  "held",
  "state",
  "no-time",
  "too-recent",
  "table",
  "resting",
  "trimmed",
  "untrimmable",
] as const;
export type Cause = (typeof CAUSES)[number];

export interface Decision {
  action: "archive" | "keep";
  /** For people: "finished, idle 21d, past 14d". */
  reason: string;
  /** For totals. */
  cause: Cause;
}

/** Whether a thread is archived. Each check can only keep it, and it is archived when none does. */
export function decide(thread: ThreadToDecide, overrides: PolicyOverrides, policy: Policy, now: Date): Decision {
  const { schema, facts, labels, catalog } = thread;
  if (!hasLabels(labels, overrides.where)) return decision("filtered", "does not have the labels asked for");
  if (catalog.held) return decision("held", "under a legal hold");
  const anyAge = overrides.olderThan === 0;
  if (anyAge && overrides.include === "all") return decision("due", `${facts.state}, every thread was asked for`);

  const rules = matchingRules({ schema, threadId: facts.threadId, labels }, policy);
  return rules
    .map((rule) => decideByRule(thread, rule, overrides, policy, now))
    .reduce((chosen, other) => (chosen.action === "keep" ? chosen : other));
}

function decideByRule(
  { facts, catalog }: ThreadToDecide,
  rule: PolicyRule | undefined,
  overrides: PolicyOverrides,
  policy: Policy,
  now: Date,
): Decision {
  const anyAge = overrides.olderThan === 0;
  const ruleNote = rule ? ` (rule ${rule.name ?? policy.rules.indexOf(rule) + 1})` : "";
  const because = (cause: Cause, detail: string): Decision => decision(cause, `${facts.state}, ${detail}${ruleNote}`);

  const age = ageOf(facts.state, overrides, policy, rule);
  if (age === "never") return because("state", "never archived");
  const table = checkPolicyTable(policy.table, facts.listed);
  if (table.objection) return because("table", table.objection);
  const tableAge = table.state ? ageOf(table.state, overrides, policy, rule) : 0;
  if (tableAge === "never") return because("table", `but ${table.state} in ${policy.table?.name}, never archived`);
  if (anyAge) return because("due", "any age was asked for");

  const active = facts.lastActivity ?? catalog.firstSeenAt;
  if (!active) return because("no-time", "has no time, and ages from when a sweep first sees it");
  const since = (time: Date): number => now.getTime() - time.getTime();
  const ownIdle = since(active);
  if (!hasPassed(age, ownIdle)) return because("too-recent", describeIdle(ownIdle, age));

  const idle = Math.min(ownIdle, since(table.updatedAt ?? active));
  const needed = Math.max(age, tableAge);
  if (!hasPassed(needed, idle)) {
    return because(
      "table",
      `but in ${policy.table?.name} ${table.state ? `${table.state}, ` : ""}${describeIdle(idle, needed)}`,
    );
  }

  const restPeriod = overrides.olderThan ?? policy.restAfterRestore;
  if (catalog.restoredAt && !hasPassed(restPeriod, since(catalog.restoredAt))) {
    return because(
      "resting",
      `restored ${formatRoughDuration(Math.max(0, since(catalog.restoredAt)))} ago, rests ${formatDuration(restPeriod)}`,
    );
  }
  return because("due", describeIdle(idle, needed));
}

/**
 * How long a thread in this state must have been idle. A state that only `--include` adds gets the longest age of the
 * others.
 */
function ageOf(state: ThreadState, overrides: PolicyOverrides, policy: Policy, rule: PolicyRule | undefined): Age {
  const configured = (of: ThreadState): Age => rule?.ages[of] ?? policy[of];
  if (configured(state) !== "never") return overrides.olderThan ?? configured(state);
  if (overrides.include !== "all" && !overrides.include?.includes(state)) return "never";
  const finite = THREAD_STATES.map(configured).filter((age) => age !== "never");
  return overrides.olderThan ?? (finite.length > 0 ? Math.max(...finite) : "never");
}

/** False for a time in the future, and for one that is not a valid date. */
function hasPassed(age: number, elapsed: number): boolean {
  return elapsed >= age;
}

export function decision(cause: Cause, reason: string): Decision {
  return { action: cause === "due" ? "archive" : "keep", reason, cause };
}

function describeIdle(idle: number, age: number): string {
  if (Number.isNaN(idle)) return "its time cannot be read";
  if (idle < 0) return `dated ${formatRoughDuration(-idle)} in the future`;
  return `idle ${formatRoughDuration(idle)}, ${hasPassed(age, idle) ? "past" : "under"} ${formatDuration(age)}`;
}

function formatRoughDuration(ms: number): string {
  return formatDuration(ms >= 2 * DAY ? ms - (ms % DAY) : ms);
}

/** What the application's table adds to a decision. Empty where it has nothing to say. */
interface PolicyTableResult {
  /** Why the table keeps the thread, whatever its age. */
  objection?: string;
  state?: ThreadState;
  updatedAt?: Date | null;
}

function checkPolicyTable(table: ApplicationTable | undefined, listed: ThreadFacts["listed"]): PolicyTableResult {
  if (!table) return {};
  if (listed === undefined) return { objection: `${table.name} was not read` };
  if (listed === null) return table.unlisted === "keep" ? { objection: `not listed in ${table.name}` } : {};
  const { status, updatedAt } = listed;
  if (table.status === undefined) return { updatedAt };
  if (status === null) return { objection: `no status in ${table.name}` };
  const state = Object.hasOwn(table.states, status)
    ? table.states[status]
    : THREAD_STATES.find((name) => name === status);
  return state
    ? { state, updatedAt }
    : { objection: `status ${quote(status)} in ${table.name} is not mapped to a state` };
}

/** What leaves Postgres: every row, or all but what the newest state needs. */
export type Removal = "whole" | "history";

interface RemovalInputs {
  facts: ThreadFacts;
  /** The newest checkpoint that a wrapper wrote. */
  wrappedCheckpointId: string | null;
  /** Its user has deleted the thread. */
  forgotten: boolean;
  /** Whether it has a checkpoint in any namespace, even one that is not a root. */
  hasCheckpoints: boolean;
}

/**
 * Only a wrapper restores a thread by itself, so under `auto` any other thread keeps the state that its user returns
 * to.
 */
export function removalOf(thread: RemovalInputs, remove: Remove, now: Date): Removal {
  const { facts, wrappedCheckpointId, forgotten, hasCheckpoints } = thread;
  if (remove === "whole" || forgotten) return "whole";
  const { headCheckpointId, lastActivity } = facts;
  // With no checkpoint there is no state to keep, unless a run is only now starting.
  if (headCheckpointId === null)
    return hasCheckpoints || (lastActivity && now.getTime() - lastActivity.getTime() < DAY) ? "history" : "whole";
  return remove === "auto" && wrappedCheckpointId !== null && wrappedCheckpointId >= headCheckpointId
    ? "whole"
    : "history";
}

/** Whether `policy.trim` takes the history of a thread that is only too recent to be archived. */
export function isTrimDue({ facts, catalog }: ThreadToDecide, { cause }: Decision, policy: Policy, now: Date): boolean {
  const since = (time: Date | null): number => (time ? now.getTime() - time.getTime() : Number.NaN);
  if (cause !== "too-recent" || policy.trim === "never" || since(catalog.restoredAt) < policy.restAfterRestore)
    return false;
  return since(facts.lastActivity) >= policy.trim;
}

const INCLUDE_WORDS = [...THREAD_STATES, "all"];

/** The value of `--include`: states separated by commas, or `all`. */
export function parseInclude(text: string, flag = "--include"): ThreadState[] | "all" {
  const words = text
    .toLowerCase()
    .split(/[\s,]+/)
    .filter(Boolean);
  const wrong = words.length === 0 ? text : words.find((word) => !INCLUDE_WORDS.includes(word));
  if (wrong !== undefined) {
    const near = closest(wrong, INCLUDE_WORDS);
    throw new UsageError(`${flag}: ${quote(wrong)} is not a state`, {
      hint: near ? `Did you mean ${near}?` : `Give any of ${THREAD_STATES.join(", ")}, or all.`,
    });
  }
  return words.includes("all") ? "all" : THREAD_STATES.filter((state) => words.includes(state));
}

/** What a rule can ask of a thread. */
export interface RuleInputs {
  schema: string;
  threadId: string;
  labels: Labels;
}

/**
 * The rules that apply to a thread: for each label value that it has had, the first rule that matches, or undefined for
 * the defaults. A thread with one value for each key has exactly one.
 */
export function matchingRules({ schema, threadId, labels }: RuleInputs, policy: Policy): (PolicyRule | undefined)[] {
  const rules = policy.rules.filter(
    ({ match }) =>
      (match.schema === undefined || match.schema === schema) &&
      threadId.startsWith(match.prefix ?? "") &&
      hasLabels(labels, match.metadata),
  );
  if (rules.length === 0) return [undefined];
  let combinations: Labels[] = [{}];
  for (const key of ruleKeys({ ...policy, rules })) {
    // Values that no rule names all get the same rule, so the empty text stands for them.
    const isNamed = (value: string): boolean => rules.some(({ match }) => match.metadata?.[key] === value);
    const values = new Set(valuesOf(labels, key).map((value) => (isNamed(value) ? value : "")));
    combinations = combinations.flatMap((combination) =>
      [...values].map((value) => ({ ...combination, [key]: [value] })),
    );
  }
  return [
    ...new Set(combinations.map((combination) => rules.find(({ match }) => hasLabels(combination, match.metadata)))),
  ];
}

type RetentionSettings = Pick<Settings, "policy" | "retention">;

/** The time until which an archive of this thread must be kept: the longest period of any rule that applies to it. */
export function retainUntil(thread: RuleInputs, lastActivity: Date, { policy, retention }: RetentionSettings): Date {
  const keep = Math.max(...matchingRules(thread, policy).map((rule) => rule?.keep ?? retention.keep));
  return new Date(lastActivity.getTime() + keep);
}

/** An archive's date, or a later one that a rule gives to a label which was learnt after it was written. */
export function retainedByLabels(
  archive: { retainUntil: Date; lastActivity: Date | null; archivedAt: Date },
  thread: RuleInputs,
  { policy }: RetentionSettings,
): Date {
  const from = (archive.lastActivity ?? archive.archivedAt).getTime();
  const ruleDates = matchingRules(thread, policy).flatMap((rule) =>
    rule?.match.metadata && rule.keep !== undefined ? from + rule.keep : [],
  );
  return new Date(Math.max(archive.retainUntil.getTime(), ...ruleDates));
}

interface Generation {
  generation: number;
  parent: number | null;
  archivedAt: Date;
  retainUntil: Date;
}

interface ExpiryStatus {
  held: boolean;
  /** The thread's current generation, and when the thread got its status. */
  current: { generation: number; since: Date } | null;
  /** Whether rows in Postgres carry on from the current generation, or may. */
  continuedLive: boolean;
}

/** `due` destroys the archive; the others keep it. */
export type ExpiryDecision = "due" | "retained" | "held" | "grace" | "continued";

/** What becomes of each generation of one thread. */
export function decideExpiry(
  generations: Generation[],
  { held, current, continuedLive }: ExpiryStatus,
  grace: number,
  now: Date,
): Map<number, ExpiryDecision> {
  const decisions = new Map<number, ExpiryDecision>();
  const needed = new Set<number | null>(continuedLive && current ? [current.generation] : []);
  const decideFor = ({ generation, archivedAt, retainUntil }: Generation): ExpiryDecision => {
    if (!(retainUntil < now)) return "retained";
    if (held) return "held";
    if (needed.has(generation)) return "continued";
    // An archive that was reused can be far older than the day on which its rows left Postgres.
    const since = Math.max(archivedAt.getTime(), generation === current?.generation ? current.since.getTime() : 0);
    return now.getTime() - since >= grace ? "due" : "grace";
  };
  // Newest first, since a generation that stays keeps its parent.
  for (const archive of generations.toSorted((a, b) => b.generation - a.generation)) {
    const decided = decideFor(archive);
    decisions.set(archive.generation, decided);
    if (decided !== "due") needed.add(archive.parent);
  }
  return decisions;
}

/** Whether a legal hold forbids this. A copy removes nothing, and is how a hold protects a live thread. */
export function isForbiddenByHold(action: "archive" | "copy" | "trim" | "forget", { archiveHeld }: Retention): boolean {
  return action !== "copy" && !(action === "archive" && archiveHeld);
}

/**
 * The filter holds that cover a thread, and those that cannot tell. A filter that an unread archive may match covers
 * it.
 */
export function matchHoldFilters<Filter extends { filter: Where }>(
  thread: ThreadLabels,
  filters: Filter[],
): { holding: Filter[]; undecided: Filter[] } {
  const withMatch = (...matches: LabelMatch[]): Filter[] =>
    filters.filter(({ filter }) => matches.includes(matchLabels(thread, filter)));
  return { holding: withMatch("yes", "unread"), undecided: withMatch("unlabelled") };
}
