import type { Replica } from "../../checkpoints/probe.js";

/**
 * Postgres's own figure stands still between a replica's answers: too low while it is stuck, too high once it has
 * caught up. So this also remembers where the log was at each look, and times how long a replica takes to get there.
 */
export class ReplicaLag {
  /** Oldest first. */
  private marks: { position: bigint; at: number }[] = [];

  /** The replica that is furthest behind, and by how many milliseconds. */
  slowest(replicas: Replica[], now: number): { name: string; lag: number } | undefined {
    const behind = replicas.filter(({ replayed, written }) => replayed < written);
    this.marks = this.marks.filter(({ position }) => behind.some(({ replayed }) => replayed < position));
    const written = behind[0]?.written;
    if (written !== undefined && written !== this.marks.at(-1)?.position)
      this.marks.push({ position: written, at: now });
    return behind
      .map(({ name, lag, replayed }) => {
        const since = this.marks.find(({ position }) => replayed < position)?.at ?? now;
        return { name, lag: Math.max(lag, now - since) };
      })
      .sort((a, b) => b.lag - a.lag)[0];
  }
}
