export interface Generation {
  generation: number;
  parent: number | null;
  archivedAt: Date;
  retainUntil: Date;
}

export interface ExpiryStanding {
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
