import { type Labels, valuesOf } from "../checkpoints/labels.js";
import type { Policy, PolicyRule, Retention, Settings } from "../settings/settings.js";
import type { Where } from "../settings/where.js";
import { hasLabels, type LabelMatch, matchLabels, ruleKeys, type ThreadLabels } from "./labels.js";

/** What a rule can ask of a thread. */
export interface Ruled {
  schema: string;
  threadId: string;
  labels: Labels;
}

/**
 * Each value that a thread has had earns the first rule that it matches, or else the defaults, given as undefined.
 * A thread with one value for each key has exactly one.
 */
export function matchingRules({ schema, threadId, labels }: Ruled, policy: Policy): (PolicyRule | undefined)[] {
  const rules = policy.rules.filter(
    ({ match }) =>
      (match.schema === undefined || match.schema === schema) &&
      threadId.startsWith(match.prefix ?? "") &&
      hasLabels(labels, match.metadata),
  );
  if (rules.length === 0) return [undefined];
  let choices: Labels[] = [{}];
  for (const key of ruleKeys({ ...policy, rules })) {
    // Values that no rule names all earn the same, so one stands for them.
    const isNamed = (value: string): boolean => rules.some(({ match }) => match.metadata?.[key] === value);
    const values = new Set(valuesOf(labels, key).map((value) => (isNamed(value) ? value : "")));
    choices = choices.flatMap((choice) => [...values].map((value) => ({ ...choice, [key]: [value] })));
  }
  return [...new Set(choices.map((choice) => rules.find(({ match }) => hasLabels(choice, match.metadata))))];
}

type Terms = Pick<Settings, "policy" | "retention">;

/** The time until which an archive of this thread must be kept: the longest period that any of its labels earns. */
export function retainUntil(thread: Ruled, lastActivity: Date, { policy, retention }: Terms): Date {
  const keep = Math.max(...matchingRules(thread, policy).map((rule) => rule?.keep ?? retention.keep));
  return new Date(lastActivity.getTime() + keep);
}

/** An archive's date, or a later one that a rule gives to a label which was learnt after it was written. */
export function retainedByLabels(
  archive: { retainUntil: Date; lastActivity: Date | null; archivedAt: Date },
  thread: Ruled,
  { policy }: Terms,
): Date {
  const from = (archive.lastActivity ?? archive.archivedAt).getTime();
  const earned = matchingRules(thread, policy).flatMap((rule) =>
    rule?.match.metadata && rule.keep !== undefined ? from + rule.keep : [],
  );
  return new Date(Math.max(archive.retainUntil.getTime(), ...earned));
}

interface Generation {
  generation: number;
  parent: number | null;
  archivedAt: Date;
  retainUntil: Date;
}

interface ExpiryStanding {
  held: boolean;
  /** The generation that the thread's status speaks of, and when it got that status. */
  current: { generation: number; since: Date } | null;
  /** Whether rows in Postgres carry on from the current generation, or may. */
  continuedLive: boolean;
}

/** `due` destroys; the others keep. */
export type ExpiryVerdict = "due" | "retained" | "held" | "grace" | "continued";

/** What becomes of each generation of one thread. */
export function judgeExpiry(
  generations: Generation[],
  { held, current, continuedLive }: ExpiryStanding,
  grace: number,
  now: Date,
): Map<number, ExpiryVerdict> {
  const verdicts = new Map<number, ExpiryVerdict>();
  const needed = new Set<number | null>(continuedLive && current ? [current.generation] : []);
  const verdictOn = ({ generation, archivedAt, retainUntil }: Generation): ExpiryVerdict => {
    if (!(retainUntil < now)) return "retained";
    if (held) return "held";
    if (needed.has(generation)) return "continued";
    // An archive that was reused can be far older than the day on which its rows left Postgres.
    const since = Math.max(archivedAt.getTime(), generation === current?.generation ? current.since.getTime() : 0);
    return now.getTime() - since >= grace ? "due" : "grace";
  };
  // Newest first, since a generation that stays keeps its parent.
  for (const archive of generations.toSorted((a, b) => b.generation - a.generation)) {
    const verdict = verdictOn(archive);
    verdicts.set(archive.generation, verdict);
    if (verdict !== "due") needed.add(archive.parent);
  }
  return verdicts;
}

/** Whether a legal hold forbids this. A copy removes nothing, and is how a hold protects a live thread. */
export function isFrozenByHold(action: "archive" | "copy" | "trim" | "forget", { archiveHeld }: Retention): boolean {
  return action !== "copy" && !(action === "archive" && archiveHeld);
}

/** The filters that hold a thread, and those that cannot tell. One that an unread archive may match holds it. */
export function judgeFilters<Filter extends { filter: Where }>(
  thread: ThreadLabels,
  filters: Filter[],
): { holding: Filter[]; undecided: Filter[] } {
  const those = (...matches: LabelMatch[]): Filter[] =>
    filters.filter(({ filter }) => matches.includes(matchLabels(thread, filter)));
  return { holding: those("yes", "unread"), undecided: those("unlabelled") };
}
