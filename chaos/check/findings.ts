/** What the check proves, and what it counts as a case of each. A run with no case of one fails. */
export const CHECKS = {
  rows: ["No row was lost", "rows that the application wrote"],
  restored: ["Every conversation can be restored", "rows that `restore` had to bring back"],
  keys: ["Archives outlive their key's rotation", "archives from before a rotation"],
  held: ["Nothing held was destroyed", "held threads that an erasure or their expiry was waiting for"],
  erased: ["Nothing erased remained or came back", "messages of people who were erased"],
  deleted: ["Nothing deleted came back", "messages of chats that their users deleted"],
  history: ["No turn ran without its history", "turns that followed the archiving of their thread"],
  others: ["No other person's thread was erased", "threads that an erased person had only taken part in"],
  journal: ["Every acknowledged action is in the journal", "actions"],
  clone: ["A clone changed nothing", "changes that a clone was refused"],
  said: ["The product said what a failover or an older store had cost", "failovers and older stores"],
} as const;

export type Check = keyof typeof CHECKS;

/** One round's results. */
export class Findings {
  readonly cases: Partial<Record<Check, number>> = {};
  /** Other figures for the summary, by their wording there. */
  readonly work: Record<string, number> = {};
  /** Anything here fails the run. */
  readonly problems: string[] = [];

  checked(check: Check, cases: number): void {
    this.cases[check] = (this.cases[check] ?? 0) + cases;
  }

  count(what: string, count = 1): void {
    this.work[what] = (this.work[what] ?? 0) + count;
  }

  /** Does nothing if there are no examples. */
  violated(check: Check, what: string, examples: string[]): void {
    if (examples.length === 0) return;
    this.problems.push(`[${check}] ${examples.length} ${what}, such as ${examples.slice(0, 3).join(", ")}`);
  }
}
