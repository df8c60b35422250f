import type { Progress } from "../../checkpoints/probe.js";

/**
 * Milliseconds. A replica that is only busy keeps moving: by default it gives way to a query for 30 s at most, and
 * reports every 10 s. One that stands still for longer is delayed or paused, and no wait of ours will help it.
 */
const STANDSTILL = 45_000;

interface Seen {
  reached: bigint;
  /** When it was first seen at that position. */
  since: number;
  /** The lag that it has with no sweep. */
  own: number;
}

/**
 * Finds the replica that this sweep has put too far behind. The primary cannot see that a replica is delayed on purpose,
 * so lag counts as the replica's own if it was there at the first look, or grew during a standstill.
 */
export class ReplicaLag {
  /** Where the log was at each look, oldest first. */
  private marks: { position: bigint; at: number }[] = [];
  private seen = new Map<string, Seen>();

  /** `onOwnLag` is told when a replica's lag is first put down to the replica itself. */
  constructor(
    private readonly limit: number,
    private readonly onOwnLag: (name: string, lag: number) => void,
  ) {}

  /** The replica that is furthest past the limit, if any is, and its whole lag in milliseconds. */
  tooSlow(replicas: Progress[], now: number): { name: string; lag: number } | undefined {
    const before = this.seen;
    this.seen = new Map();
    const judged = this.measured(replicas, now).map(({ id, name, reached, lag }) => {
      const last = before.get(id);
      // A replica that is behind at the first look is taken to have been standing still.
      const moved = last ? last.reached !== reached : lag <= this.limit;
      const since = moved ? now : (last?.since ?? -Infinity);
      const own = lag <= this.limit ? 0 : now - since > STANDSTILL ? lag : (last?.own ?? 0);
      if (own > 0 && !last?.own) this.onOwnLag(name, lag);
      // One that has nothing to do is not standing still.
      this.seen.set(id, { reached, since: lag === 0 ? now : since, own });
      return { name, lag, added: lag - own };
    });
    const [slowest] = judged.filter(({ added }) => added > this.limit).sort((a, b) => b.added - a.added);
    return slowest && { name: slowest.name, lag: slowest.lag };
  }

  /**
   * Postgres's own figure stands still between a replica's answers: too low while it is stuck, too high once it has
   * caught up. So this also times how long a replica takes to get to where the log was at each look.
   */
  private measured(replicas: Progress[], now: number): Progress[] {
    const behind = replicas.filter(({ reached, written }) => reached < written);
    this.marks = this.marks.filter(({ position }) => behind.some(({ reached }) => reached < position));
    const written = behind[0]?.written;
    if (written !== undefined && written !== this.marks.at(-1)?.position)
      this.marks.push({ position: written, at: now });
    return replicas.map((replica) => {
      const since = this.marks.find(({ position }) => replica.reached < position)?.at ?? now;
      return { ...replica, lag: behind.includes(replica) ? Math.max(replica.lag, now - since) : 0 };
    });
  }
}
