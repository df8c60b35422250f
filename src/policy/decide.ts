import type { Labels } from "../checkpoints/labels.js";
import type { ThreadFacts } from "../checkpoints/survey.js";
import { DAY, formatDuration } from "../settings/duration.js";
import {
  type Age,
  type ApplicationTable,
  type Policy,
  type PolicyRule,
  type Remove,
  THREAD_STATES,
  type ThreadState,
} from "../settings/settings.js";
import { quote } from "../settings/wording.js";
import { type Choice, hasLabels } from "./labels.js";
import { matchingRules } from "./rules.js";

/** What the catalog knows about a thread. */
export interface Standing {
  held: boolean;
  restoredAt: Date | null;
  /** When a sweep first saw a thread that has no time of its own. */
  firstSeenAt: Date | null;
}

interface Candidate {
  schema: string;
  facts: ThreadFacts;
  labels: Labels;
  standing: Standing;
}

/** `due` archives; the others keep. */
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

/** Whether a thread goes. Each check can only keep it; it goes when none does. */
export function decide(thread: Candidate, choice: Choice, policy: Policy, now: Date): Decision {
  const { schema, facts, labels, standing } = thread;
  if (!hasLabels(labels, choice.where)) return decision("filtered", "does not have the labels asked for");
  if (standing.held) return decision("held", "under a legal hold");
  const timeless = choice.olderThan === 0;
  if (timeless && choice.include === "all") return decision("due", `${facts.state}, every thread was asked for`);

  const rules = matchingRules({ schema, threadId: facts.threadId, labels }, policy);
  return rules
    .map((rule) => decideByRule(thread, rule, choice, policy, now))
    .reduce((chosen, other) => (chosen.action === "keep" ? chosen : other));
}

function decideByRule(
  { facts, standing }: Candidate,
  rule: PolicyRule | undefined,
  choice: Choice,
  policy: Policy,
  now: Date,
): Decision {
  const timeless = choice.olderThan === 0;
  const ruleNote = rule ? ` (rule ${rule.name ?? policy.rules.indexOf(rule) + 1})` : "";
  const because = (cause: Cause, detail: string): Decision => decision(cause, `${facts.state}, ${detail}${ruleNote}`);

  const age = ageOf(facts.state, choice, policy, rule);
  if (age === "never") return because("state", "never archived");
  const table = consultTable(policy.table, facts.listed);
  if (table.objection) return because("table", table.objection);
  const tableAge = table.state ? ageOf(table.state, choice, policy, rule) : 0;
  if (tableAge === "never") return because("table", `but ${table.state} in ${policy.table?.name}, never archived`);
  if (timeless) return because("due", "any age was asked for");

  const active = facts.lastActivity ?? standing.firstSeenAt;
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

  const rest = choice.olderThan ?? policy.restAfterRestore;
  if (standing.restoredAt && !hasPassed(rest, since(standing.restoredAt))) {
    return because(
      "resting",
      `restored ${roughly(Math.max(0, since(standing.restoredAt)))} ago, rests ${formatDuration(rest)}`,
    );
  }
  return because("due", describeIdle(idle, needed));
}

function ageOf(state: ThreadState, choice: Choice, policy: Policy, rule: PolicyRule | undefined): Age {
  const configured = (of: ThreadState): Age => rule?.ages[of] ?? policy[of];
  if (configured(state) !== "never") return choice.olderThan ?? configured(state);
  if (choice.include !== "all" && !choice.include?.includes(state)) return "never";
  const finite = THREAD_STATES.map(configured).filter((age) => age !== "never");
  return choice.olderThan ?? (finite.length > 0 ? Math.max(...finite) : "never");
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
  if (idle < 0) return `dated ${roughly(-idle)} in the future`;
  return `idle ${roughly(idle)}, ${hasPassed(age, idle) ? "past" : "under"} ${formatDuration(age)}`;
}

function roughly(ms: number): string {
  return formatDuration(ms >= 2 * DAY ? ms - (ms % DAY) : ms);
}

/** What the application's table adds to a decision. Empty where it has nothing to say. */
interface TableView {
  /** Why it keeps the thread, whatever its age. */
  objection?: string;
  state?: ThreadState;
  updatedAt?: Date | null;
}

function consultTable(table: ApplicationTable | undefined, listed: ThreadFacts["listed"]): TableView {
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

interface Removable {
  facts: ThreadFacts;
  /** The newest checkpoint that a wrapper wrote. */
  wrappedCheckpointId: string | null;
  /** Its rows belong to a chat that its user deleted. */
  forgotten: boolean;
  /** In any namespace, though none may show itself to be a root. */
  hasCheckpoints: boolean;
}

/** Only a wrapper brings a thread back, so under `auto` any other thread keeps the state that its user returns to. */
export function removalOf(thread: Removable, remove: Remove, now: Date): Removal {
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
export function isTrimDue({ facts, standing }: Candidate, { cause }: Decision, policy: Policy, now: Date): boolean {
  const since = (time: Date | null): number => (time ? now.getTime() - time.getTime() : Number.NaN);
  if (cause !== "too-recent" || policy.trim === "never" || since(standing.restoredAt) < policy.restAfterRestore)
    return false;
  return since(facts.lastActivity) >= policy.trim;
}
