// When a sweep may start its next batch: a gentle one follows live reads, and every one waits while the database is
// strained.

import { toProblem, UnavailableError } from "../base/errors.js";
import { sleep, waitAfter } from "../base/retry.js";
import { quoted } from "../base/text.js";
import type { Layout } from "../checkpoints/layout.js";
import { type ReplicaProgress, readReplicas, timeLiveRead } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import type { Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import type { Limits, Pace } from "../settings/settings.js";

/** Milliseconds between a gentle sweep's samples of live reads. */
const SAMPLE_EVERY = 100;
/** A resume is many statements in a row, and is late if any of them is. */
const READS_PER_SAMPLE = 3;
/** A gentle sweep changes its speed once in this many samples. */
const SAMPLES_PER_STEP = 10;
/** A sample is slow if it is held up for this part of `limits.maxLiveRead`: 10 ms by default. */
const SLOW_PART = 1 / 25;
/** Of a step's samples, this many may be slow by chance. */
const SLOW_BY_CHANCE = 2;
/** A batch cannot give way once it has begun, and the application's commits wait while its WAL is flushed. */
const GENTLE_BATCH_BYTES = 8e6;
const FIRST_SPEED = 0.25;
const LOWEST_SPEED = 0.01;
/** A batch may have spent its time waiting for a worker or a retry, which calls for no longer rest than this. */
const LONGEST_REST = 60_000;

const PROBE_EVERY = 1000;
const STRAIN_BACKOFF = { first: 250, longest: 30_000 };
const LONGEST_STRAIN = 30 * 60_000;
/**
 * Milliseconds. A replica that is only busy keeps moving: by default it gives way to a query for 30 s at most, and
 * reports every 10 s. One that stands still for longer is delayed or paused, and no wait of ours will help it.
 */
const LONGEST_STANDSTILL = 45_000;

/** One sweep's pace. Close it when the sweep ends. */
export class Pacer {
  private readonly gentle: GentleSpeed | undefined;
  private readonly strain: StrainMonitor;
  private readonly closing = new AbortController();
  private sampling: Promise<void> | undefined;
  private batchStartedAt: number | undefined;
  /** Where live reads are sampled: at the threads that the sweep has reached. */
  private place!: { layout: Layout; near: string };

  /** `fullConcurrency` tells how many batches may run at once at full pace, which changes with the workers. */
  constructor(
    private readonly context: Context,
    pace: Pace,
    private readonly fullConcurrency: () => number,
  ) {
    this.gentle = pace === "gentle" ? new GentleSpeed(context.settings.limits.maxLiveRead, fullConcurrency) : undefined;
    this.strain = new StrainMonitor(context);
  }

  /** How many batches may run at once, for now. */
  get concurrency(): number {
    return this.gentle?.concurrency ?? this.fullConcurrency();
  }

  get batchLimits(): Limits {
    const { limits } = this.context.settings;
    return this.gentle ? { ...limits, batchBytes: Math.min(limits.batchBytes, GENTLE_BATCH_BYTES) } : limits;
  }

  /** Milliseconds spent waiting for strain to end. */
  get backedOff(): number {
    return this.strain.waited;
  }

  /** Returns when the batch that ends at the thread `near` may start, or when `signal` aborts. */
  async beforeBatch(layout: Layout, near: string, signal: AbortSignal): Promise<void> {
    this.place = { layout, near };
    if (this.gentle) {
      this.sampling ??= this.sampleUntilClosed(this.gentle);
      await this.rest(this.gentle, signal);
    }
    await this.strain.waitWhileStrained(layout, near, signal);
    this.batchStartedAt = performance.now();
  }

  async close(): Promise<void> {
    this.closing.abort();
    await this.sampling;
  }

  /** The speed changes during a rest, so a long one ends soon after reads are fast again. */
  private async rest(gentle: GentleSpeed, signal: AbortSignal): Promise<void> {
    const since = performance.now();
    const worked = since - (this.batchStartedAt ?? since);
    while (!signal.aborted) {
      const left = since + gentle.restAfter(worked) - performance.now();
      if (left <= 0) return;
      await sleep(Math.min(left, SAMPLE_EVERY), signal);
    }
  }

  /** Never throws. A sample that fails counts as slow, and the next batch meets the cause and reports it. */
  private async sampleUntilClosed(gentle: GentleSpeed): Promise<void> {
    const { db, log } = this.context;
    const { signal } = this.closing;
    let warned = false;
    while (!signal.aborted) {
      const { layout, near } = this.place;
      try {
        gentle.note(await db.transaction((tx) => sampleLiveReads(tx, layout, near)));
      } catch (error) {
        gentle.note({ onServer: Infinity, waited: Infinity, elapsed: Infinity });
        if (!warned) log.warn({ error: toProblem(error).message }, "A live read failed, so the sweep slows down");
        warned = true;
      }
      await sleep(SAMPLE_EVERY, signal);
    }
  }
}

/** Milliseconds that a few live reads took. */
export interface ReadSample {
  /** On the server's clock, which misses the wait for a processor before a statement starts. */
  onServer: number;
  /** On this process's clock, which includes the network and this process's own work on batches. */
  elapsed: number;
  /** The part of `elapsed` in which this process had nothing to do but wait. */
  waited: number;
}

async function sampleLiveReads(sql: Sql, layout: Layout, near: string): Promise<ReadSample> {
  const before = performance.eventLoopUtilization();
  let onServer = 0;
  for (let read = 0; read < READS_PER_SAMPLE; read++) onServer += await timeLiveRead(sql, layout, near);
  const { idle, active } = performance.eventLoopUtilization(before);
  return { onServer, elapsed: idle + active, waited: idle };
}

/**
 * The speed of a gentle sweep, as the average number of batches in progress: below 1 it rests between them. It rises
 * while live reads are fast, to half of `limits.concurrency`, and falls faster than it rises when they are not.
 */
export class GentleSpeed {
  private speed = FIRST_SPEED;
  /** The quickest sample so far, which stands for the distance to the server. */
  private quickest = Infinity;
  private samples = 0;
  private slow = 0;

  constructor(
    private readonly maxLiveRead: number,
    private readonly fullConcurrency: () => number,
  ) {}

  get concurrency(): number {
    return Math.max(1, Math.floor(this.speed));
  }

  /** Milliseconds to rest after `worked` of them. */
  restAfter(worked: number): number {
    return Math.min(worked * Math.max(0, 1 / this.speed - 1), LONGEST_REST);
  }

  note({ onServer, elapsed, waited }: ReadSample): void {
    this.quickest = Math.min(this.quickest, elapsed);
    const heldUp = Math.max(onServer, waited > this.quickest ? waited - this.quickest : 0);
    this.samples++;
    if (heldUp > SLOW_PART * this.maxLiveRead) this.slow++;
    // Slow samples also come further apart, so it does not wait for the step's end to give way.
    if (this.slow > SLOW_BY_CHANCE || heldUp > this.maxLiveRead) this.step(Math.min(this.speed, 2) / 2);
    else if (this.samples === SAMPLES_PER_STEP) this.step(this.raised());
  }

  /**
   * A second batch at once doubles the load in one move, so it takes eight steps with no slow sample. One slow sample
   * in a step's ten is already more than a 95th percentile allows, so each costs a whole batch.
   */
  private raised(): number {
    if (this.speed < 1) return Math.min(2 * this.speed, 1);
    if (this.slow > 0) return Math.max(1, this.speed - this.slow);
    return Math.min(this.speed + 1 / 8, Math.ceil(this.fullConcurrency() / 2));
  }

  private step(speed: number): void {
    [this.speed, this.samples, this.slow] = [Math.max(speed, LOWEST_SPEED), 0, 0];
  }
}

/** Holds a sweep back while the database shows strain. */
class StrainMonitor {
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

interface ReplicaState {
  reached: bigint;
  /** When it was first seen at that position. */
  since: number;
  /** The lag that it has with no sweep. */
  ownLag: number;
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
