// The middle of a sweep: scans for due threads and runs their batches, at a pace that spares the database.

import { type ArchiveOutcome, type Batch, type BatchJob, intoBatches, Throttle } from "../archive/batch.js";
import { checkBeforeArchiving } from "../archive/commit.js";
import { toProblem, UnavailableError } from "../base/errors.js";
import { sleep, waitAfter } from "../base/retry.js";
import { quoted } from "../base/text.js";
import { clearCursors, readCursor, type SweepCursor, saveCursor } from "../catalog/runs.js";
import { recordFirstSeen } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import { type ReplicaProgress, readReplicas, timeLiveRead } from "../checkpoints/measure.js";
import type { Context } from "../core/context.js";
import type { ArchiveMode, ArchiveRules } from "../core/decide-threads.js";
import { type Candidate, candidatePages } from "../core/decide-threads.js";
import { notErased, type ScanScope, writeUnlessErased } from "../core/find-threads.js";
import { failed, skipped } from "../core/outcomes.js";
import { requireOwnStore, writeClaim } from "../core/ownership.js";
import { databaseTime, type Sql } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import type { PolicyOverrides } from "../policy/decide.js";
import { type HealReport, healInto } from "../restore/heal.js";
import type { Pace } from "../settings/settings.js";
import { MINUTE } from "../settings/units.js";
import { addOutcome, type SweepReport } from "./report.js";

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

interface SweepRequest {
  mode: ArchiveMode;
  layouts: Layout[];
  threadIds: string[] | undefined;
  choice: PolicyOverrides;
  rules: ArchiveRules;
  limit: number;
  pace: Pace;
  runBatch(job: BatchJob): Promise<ArchiveOutcome[]>;
  resume?: ResumePoint | undefined;
  onPlace?: ((place: ResumePoint) => Promise<void>) | undefined;
  /** Called whenever the report has changed. */
  onChange(): void;
  /** Aborts with the report's `stopped` as its reason. */
  stop: AbortController;
}

/** How far a sweep has got, as plain JSON: enough for another process to carry it on. */
export interface ResumePoint {
  /** The thread after which its scan began. */
  cursor: SweepCursor | undefined;
  /** The last thread that it put in a batch, unless that has been erased since. */
  after: SweepCursor | undefined;
  /** Threads put in batches, which is what a limit counts. */
  taken: number;
  /** Batches whose outcomes are not in `report` yet. */
  running: Batch[];
  report: SweepReport;
}

/** Thread ids by schema. */
type IdsBySchema = Map<string, string[]>;

interface ReplicaState {
  reached: bigint;
  /** When it was first seen at that position. */
  since: number;
  /** The lag that it has with no sweep. */
  ownLag: number;
}

/** Scans, chooses, and keeps a bounded number of batches going, at the pace that the limits allow. */
export class BatchRunner {
  private readonly running = new Map<Promise<void>, Batch>();
  private readonly healer: DelayedHealer;

  constructor(
    private readonly context: Context,
    private readonly request: SweepRequest,
    private readonly report: SweepReport,
  ) {
    this.healer = new DelayedHealer(context, report);
  }

  async run(): Promise<void> {
    const { db, settings } = this.context;
    const { mode, layouts, threadIds, stop, resume, onPlace, pace } = this.request;
    const cursor = resume || threadIds ? resume?.cursor : await readCursor(db, mode, this.schemas());
    const pacer = new Pacer(pace, settings.limits.concurrency);
    const throttle = new Throttle(settings.limits.bytesPerSecond);
    const strainMonitor = new StrainMonitor(this.context);
    let last = resume?.after;
    let taken = resume?.taken ?? 0;
    const saveResumePoint = async (...starting: Batch[]): Promise<void> => {
      const running = [...this.running.values(), ...starting];
      await onPlace?.({ cursor, after: last, taken, running, report: structuredClone(this.report) });
    };
    try {
      for (const batch of resume?.running ?? []) this.start(batch);
      const due = this.dueThreads({ layouts, threadIds, cursor, after: last });
      for await (const planned of intoBatches(due, settings.limits)) {
        while (this.running.size >= pacer.concurrency) await Promise.race(this.running.keys());
        await this.healer.healDue(stop.signal);
        // An erasure waits while a saved resume point names its thread, so finished batches are dropped before a rest.
        if (pace === "gentle") await saveResumePoint();
        await pacer.rest(stop.signal);
        await throttle.take(planned.bytes, stop.signal);
        await strainMonitor.waitWhileStrained(
          this.layoutOf(planned.schema),
          planned.threadIds.at(-1) ?? "",
          stop.signal,
        );
        if (stop.signal.aborted) {
          this.report.stopped = stop.signal.reason;
          break;
        }
        pacer.startWork();
        taken += planned.threadIds.length;
        const batch = onPlace ? await this.withoutErased(planned) : planned;
        const threadId = batch.threadIds.at(-1);
        if (threadId === undefined) continue;
        last = { schema: batch.schema, threadId };
        await saveResumePoint(batch);
        this.start(batch);
      }
    } finally {
      await Promise.all(this.running.keys());
      this.report.backedOffSeconds = Math.round(strainMonitor.waited) / 1000;
    }
    if (threadIds) return;
    if (!this.report.stopped) await clearCursors(db, mode, this.schemas());
    else if (last) await this.saveCursorUnlessErased(last);
  }

  /** A resume point must not name a thread that has been erased since the scan. */
  private async withoutErased(batch: Batch): Promise<Batch> {
    const threadIds = await this.context.db.transaction((tx) =>
      notErased(tx, this.layoutOf(batch.schema), batch.threadIds),
    );
    this.report.skipped += batch.threadIds.length - threadIds.length;
    return { ...batch, threadIds };
  }

  private saveCursorUnlessErased(cursor: SweepCursor): Promise<void> {
    const save = (sql: Sql): Promise<void> => saveCursor(sql, this.request.mode, cursor);
    return writeUnlessErased(this.context.db, this.layoutOf(cursor.schema), [cursor.threadId], save);
  }

  private async *dueThreads(scope: ScanScope): AsyncGenerator<Candidate> {
    const { db } = this.context;
    const { mode, rules, choice, limit, stop } = this.request;
    let count = this.request.resume?.taken ?? 0;
    for await (const page of candidatePages(db, scope, { mode, rules, choice, now: await databaseTime(db) })) {
      await this.noteFirstSeen(page);
      for (const candidate of page) {
        if (candidate.decision.action === "keep") this.countKept(candidate);
        else if (stop.signal.aborted || count++ === limit) {
          this.report.stopped = stop.signal.reason ?? "limit";
          return;
        } else {
          yield candidate;
        }
      }
      this.request.onChange();
      if (stop.signal.aborted) {
        this.report.stopped = stop.signal.reason;
        return;
      }
    }
  }

  /** Whoever names a thread is told why it stayed. */
  private countKept({ schema, facts, decision }: Candidate): void {
    if (this.request.threadIds) addOutcome(this.report, schema, skipped(facts.threadId, decision.reason));
    else this.report.kept++;
  }

  /** A thread whose checkpoints have no time is aged from when a sweep first saw it. */
  private async noteFirstSeen(page: Candidate[]): Promise<void> {
    const unseen = page.filter(({ facts, record }) => !facts.lastActivity && !record.firstSeenAt);
    const threadIds = unseen.map(({ facts }) => facts.threadId);
    if (!unseen[0]) return;
    const { schema } = unseen[0];
    await writeUnlessErased(this.context.db, this.layoutOf(schema), threadIds, (sql, ids) =>
      recordFirstSeen(sql, schema, ids),
    );
  }

  private start(batch: Batch): void {
    const { mode, choice, rules, runBatch } = this.request;
    const done = runBatch({ ...batch, mode, choice, rules })
      .catch((error: unknown) => batch.threadIds.map((threadId) => failed(threadId, error)))
      .then((outcomes) => this.finish(batch.schema, outcomes))
      .finally(() => this.running.delete(done));
    this.running.set(done, batch);
  }

  private async finish(schema: string, outcomes: ArchiveOutcome[]): Promise<void> {
    for (const outcome of outcomes) {
      addOutcome(this.report, schema, outcome);
      if (outcome.result === "archived" && this.request.mode !== "copy") this.healer.note(schema, outcome.threadId);
    }
    this.request.onChange();
    if (this.report.error || outcomes.some(({ result }) => result === "archived")) return;
    // Bad threads must not stop the rest, but a pause, or a database or store that is down, must.
    try {
      await checkBeforeArchiving(this.context, [schema], this.request.mode);
      if (outcomes.some(({ result }) => result === "failed"))
        await writeClaim(this.context, await requireOwnStore(this.context));
    } catch (error) {
      this.report.error ??= toProblem(error);
      this.request.stop.abort("error");
    }
  }

  private layoutOf(schema: string): Layout {
    const layout = this.request.layouts.find((each) => each.schema === schema);
    if (!layout) throw new Error("A sweep met a thread outside its schemas");
    return layout;
  }

  private schemas(): string[] {
    return this.request.layouts.map(({ schema }) => schema);
  }
}

/**
 * Heals a sweep's own threads a minute or two after it archived them, so that a run that was in flight during a delete
 * does not wait for the end of a long sweep.
 */
class DelayedHealer {
  private recent: IdsBySchema = new Map();
  private waiting: IdsBySchema = new Map();
  private rotatedAt = performance.now();

  constructor(
    private readonly context: Context,
    private readonly report: HealReport,
  ) {}

  note(schema: string, threadId: string): void {
    const threadIds = this.recent.get(schema) ?? [];
    this.recent.set(schema, threadIds);
    threadIds.push(threadId);
  }

  /** Once a minute, heals the threads that were noted in the minute before last. */
  async healDue(signal: AbortSignal): Promise<void> {
    if (performance.now() - this.rotatedAt < MINUTE) return;
    const due = this.waiting;
    [this.waiting, this.recent, this.rotatedAt] = [this.recent, new Map(), performance.now()];
    for (const [schema, threadIds] of due) {
      await healInto(this.context, { schemas: [schema], threadIds }, this.report, signal);
    }
  }
}

/** At a gentle pace, leaves the machine to the live agent nine tenths of the time. */
class Pacer {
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
