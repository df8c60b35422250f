// How fast a sweep may go: it rests, and holds back while the database or its replicas show strain.

import { UnavailableError } from "../base/errors.js";
import { sleep, waitAfter } from "../base/retry.js";
import { quoted } from "../base/text.js";
import type { Layout } from "../checkpoints/layout.js";
import { type ReplicaProgress, readReplicas, timeLiveRead } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import { sqlState } from "../db/postgres-errors.js";
import type { Pace } from "../settings/settings.js";

/** A gentle sweep rests this many times as long as it worked. */
const REST_PER_WORK = 9;
/** A batch may have spent its time waiting for a worker or a retry, which calls for no long rest. */
const LONGEST_REST = 30_000;
const PROBE_EVERY = 1000;
const STRAIN_BACKOFF = { first: 250, longest: 30_000 };
const LONGEST_STRAIN = 30 * 60_000;
/**
 * Milliseconds. A replica that is only busy keeps moving: by default it gives way to a query for 30 s at most, and
 * reports every 10 s. One that stands still for longer is delayed or paused, and no wait of ours will help it.
 */
const LONGEST_STANDSTILL = 45_000;

interface ReplicaState {
  reached: bigint;
  /** When it was first seen at that position. */
  since: number;
  /** The lag that it has with no sweep. */
  ownLag: number;
}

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
    await sleep(Math.min(REST_PER_WORK * (performance.now() - this.workingSince), LONGEST_REST), signal);
  }

  startWork(): void {
    this.workingSince = performance.now();
  }
}

/** Holds a sweep back while the database shows strain. */
export class StrainMonitor {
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

  /** Returns when the strain is over or `signal` aborts. */
  async waitWhileStrained(layout: Layout, near: string, signal: AbortSignal): Promise<void> {
    const start = performance.now();
    if (start - this.probedAt < PROBE_EVERY) return;
    for (let attempt = 1; !signal.aborted; attempt++) {
      const strain = await this.findStrain(layout, near);
      this.probedAt = performance.now();
      if (!strain) return;
      if (this.probedAt - start > LONGEST_STRAIN) {
        throw new UnavailableError(
          `The database has been under strain for ${LONGEST_STRAIN / 60_000} minutes: ${strain}`,
          {
            hint: "Run it at a quieter time, or raise limits.maxReplicaLag or limits.maxLiveRead.",
          },
        );
      }
      const wait = waitAfter(attempt, STRAIN_BACKOFF);
      this.context.log.warn({ wait }, `Backing off: ${strain}`);
      await sleep(wait, signal);
      this.waited += performance.now() - this.probedAt;
    }
  }

  private async findStrain(layout: Layout, near: string): Promise<string | undefined> {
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
      // A lock timeout or a statement timeout.
      if (["55P03", "57014"].includes(sqlState(error) ?? "")) return "a live read timed out";
      throw error;
    }
  }
}

/**
 * Finds the replica that this sweep has put too far behind. The primary cannot see that a replica is delayed on purpose,
 * so lag counts as the replica's own if it was there at the first look, or grew during a standstill.
 */
export class ReplicaLag {
  /** Where the log was at each look, oldest first. */
  private logPositions: { position: bigint; at: number }[] = [];
  private seen = new Map<string, ReplicaState>();

  /** `onOwnLag` is told when a replica's lag is first put down to the replica itself. */
  constructor(
    private readonly limit: number,
    private readonly onOwnLag: (name: string, lag: number) => void,
  ) {}

  /** The replica that is furthest past the limit, if any is, and its whole lag in milliseconds. */
  tooSlow(replicas: ReplicaProgress[], now: number): { name: string; lag: number } | undefined {
    const before = this.seen;
    this.seen = new Map();
    const lags = this.withMeasuredLag(replicas, now).map(({ id, name, reached, lag }) => {
      const last = before.get(id);
      // A replica that is behind at the first look is taken to have been standing still.
      const moved = last ? last.reached !== reached : lag <= this.limit;
      const since = moved ? now : (last?.since ?? -Infinity);
      const ownLag = lag <= this.limit ? 0 : now - since > LONGEST_STANDSTILL ? lag : (last?.ownLag ?? 0);
      if (ownLag > 0 && !last?.ownLag) this.onOwnLag(name, lag);
      // One that has nothing to do is not standing still.
      this.seen.set(id, { reached, since: lag === 0 ? now : since, ownLag });
      return { name, lag, added: lag - ownLag };
    });
    const [slowest] = lags.filter(({ added }) => added > this.limit).sort((a, b) => b.added - a.added);
    return slowest && { name: slowest.name, lag: slowest.lag };
  }

  /**
   * Postgres's own figure stands still between a replica's answers: too low while it is stuck, too high once it has
   * caught up. So this also times how long a replica takes to get to where the log was at each look.
   */
  private withMeasuredLag(replicas: ReplicaProgress[], now: number): ReplicaProgress[] {
    const behind = replicas.filter(({ reached, written }) => reached < written);
    this.logPositions = this.logPositions.filter(({ position }) => behind.some(({ reached }) => reached < position));
    const written = behind[0]?.written;
    if (written !== undefined && written !== this.logPositions.at(-1)?.position)
      this.logPositions.push({ position: written, at: now });
    return replicas.map((replica) => {
      const since = this.logPositions.find(({ position }) => replica.reached < position)?.at ?? now;
      return { ...replica, lag: behind.includes(replica) ? Math.max(replica.lag, now - since) : 0 };
    });
  }
}
