import { UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { quoted } from "../base/text.js";
import type { Layout } from "../checkpoints/layout.js";
import { type ReplicaProgress, readReplicas, timeLiveRead } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { sqlState } from "../db/postgres-errors.js";
import type { Pace } from "../settings/settings.js";

/** A gentle sweep rests this many times as long as it worked. */
const REST = 9;
/** A batch that waited for a worker or a retry has not earned a long rest. */
const LONGEST_REST = 30_000;

/** At a gentle pace, leaves the machine to the live agent nine tenths of the time. */
export class Pacer {
  /** Batches at once. */
  readonly concurrency: number;
  private workingSince = performance.now();

  constructor(
    private readonly pace: Pace,
    concurrency: number,
  ) {
    this.concurrency = pace === "gentle" ? 1 : concurrency;
  }

  /** Rests for the work done since `startWork`, or until `signal` aborts. */
  async rest(signal: AbortSignal): Promise<void> {
    if (this.pace !== "gentle") return;
    await sleep(Math.min(REST * (performance.now() - this.workingSince), LONGEST_REST), signal);
  }

  startWork(): void {
    this.workingSince = performance.now();
  }
}

const PROBE_EVERY = 1000;
const FIRST_WAIT = 250;
const LONGEST_WAIT = 30_000;
const PATIENCE = 30 * 60_000;

/** Holds a sweep back while the database shows strain. */
export class BackOff {
  /** Milliseconds so far. */
  waited = 0;
  private probedAt = -Infinity;
  private readonly replicaLag: ReplicaLag;

  constructor(private readonly context: Context) {
    this.replicaLag = new ReplicaLag(context.settings.limits.maxReplicaLag, (name, lag) => {
      const message = `The replica ${quoted(name)} is ${Math.round(lag)} ms behind of its own accord, as a delayed one is`;
      context.log.warn({}, `${message}. The sweep waits only for lag that it adds.`);
    });
  }

  /** Returns when the database is calm or `signal` aborts. */
  async untilCalm(layout: Layout, near: string, signal: AbortSignal): Promise<void> {
    const start = performance.now();
    if (start - this.probedAt < PROBE_EVERY) return;
    for (let wait = FIRST_WAIT; !signal.aborted; wait = Math.min(2 * wait, LONGEST_WAIT)) {
      const strain = await this.strain(layout, near);
      this.probedAt = performance.now();
      if (!strain) return;
      if (this.probedAt - start > PATIENCE) {
        throw new UnavailableError(`The database has been under strain for ${PATIENCE / 60_000} minutes: ${strain}`, {
          hint: "Run it at a quieter time, or raise limits.maxReplicaLag or limits.maxLiveRead.",
        });
      }
      this.context.log.warn({ wait }, `Backing off: ${strain}`);
      await sleep(wait, signal);
      this.waited += performance.now() - this.probedAt;
    }
  }

  private async strain(layout: Layout, near: string): Promise<string | undefined> {
    const { db, settings } = this.context;
    try {
      const [replicas, read] = await db.transaction(
        async (tx) => [await readReplicas(tx), await timeLiveRead(tx, layout, near)] as const,
      );
      const slowest = this.replicaLag.tooSlow(replicas, performance.now());
      if (slowest) return `the replica ${quoted(slowest.name)} is ${Math.round(slowest.lag)} ms behind`;
      if (read > settings.limits.maxLiveRead) return `a live read took ${Math.round(read)} ms`;
      return undefined;
    } catch (error) {
      if (["55P03", "57014"].includes(sqlState(error) ?? "")) return "a live read timed out";
      throw error;
    }
  }
}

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
  tooSlow(replicas: ReplicaProgress[], now: number): { name: string; lag: number } | undefined {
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
  private measured(replicas: ReplicaProgress[], now: number): ReplicaProgress[] {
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
