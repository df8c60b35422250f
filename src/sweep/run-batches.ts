// The middle of a sweep: scans for due threads and runs their batches, at a pace that spares the database.

import { type ArchiveOutcome, type Batch, type BatchJob, intoBatches } from "../archive/batch.js";
import { checkBeforeArchiving } from "../archive/commit.js";
import { clearCursors, readCursor, type SweepCursor, saveCursor } from "../catalog/runs.js";
import { recordFirstSeen } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import type { Context } from "../core/context.js";
import type { ArchiveMode, ArchiveRules } from "../core/decide-threads.js";
import { type Candidate, candidatePages } from "../core/decide-threads.js";
import { notErased, type ScanScope, writeUnlessErased } from "../core/find-threads.js";
import { failed, skipped } from "../core/outcomes.js";
import { requireOwnStore, writeClaim } from "../core/ownership.js";
import { databaseTime, type Sql } from "../db/database.js";
import type { PolicyOverrides } from "../policy/decide.js";
import { type HealReport, healInto } from "../restore/heal.js";
import type { Pace } from "../settings/settings.js";
import { MINUTE } from "../settings/units.js";
import { Pacer } from "./pace.js";
import { addOutcome, type SweepReport, stopForError } from "./report.js";

interface SweepRequest {
  mode: ArchiveMode;
  layouts: Layout[];
  threadIds: string[] | undefined;
  choice: PolicyOverrides;
  rules: ArchiveRules;
  limit: number;
  pace: Pace;
  concurrency(): number;
  runBatch(job: BatchJob, number: number): Promise<ArchiveOutcome[]>;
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
  /** The last thread that is in `report` or in `running`. */
  after: SweepCursor | undefined;
  /** Threads put in batches, which is what a limit counts. */
  taken: number;
  /** Batches whose outcomes are not in `report` yet. */
  running: NumberedBatch[];
  report: SweepReport;
}

/** No other batch of its sweep has its number, even after a restart. */
type NumberedBatch = Batch & { number: number };

/** Thread ids by schema. */
type IdsBySchema = Map<string, string[]>;

/** Scans, chooses, and keeps a bounded number of batches going, at the pace that the limits allow. */
export class BatchRunner {
  private readonly running = new Set<Promise<void>>();
  private readonly uncounted = new Set<NumberedBatch>();
  /** The last two threads that the scan has passed on or kept. The last may be waiting for the next batch. */
  private scanned: (SweepCursor & { due: boolean })[] = [];
  private readonly healer: DelayedHealer;

  constructor(
    private readonly context: Context,
    private readonly request: SweepRequest,
    private readonly report: SweepReport,
  ) {
    this.healer = new DelayedHealer(context, report);
  }

  async run(): Promise<void> {
    const { db } = this.context;
    const { mode, layouts, threadIds, stop, resume, onPlace, pace, concurrency } = this.request;
    const cursor = resume || threadIds ? resume?.cursor : await readCursor(db, mode, this.schemas());
    const pacer = new Pacer(this.context, pace, concurrency);
    let last = resume?.after;
    let taken = resume?.taken ?? 0;
    try {
      for (const batch of resume?.running ?? []) this.start(batch);
      const due = this.dueThreads({ layouts, threadIds, cursor, after: last });
      for await (const planned of intoBatches(due, pacer.batchLimits)) {
        while (this.running.size >= pacer.concurrency) await Promise.race(this.running);
        await this.healer.healDue(stop.signal);
        await pacer.beforeBatch(this.layoutOf(planned.schema), planned.threadIds.at(-1) ?? "", stop.signal);
        if (stop.signal.aborted) {
          this.report.stopped = stop.signal.reason;
          break;
        }
        taken += planned.threadIds.length;
        const batch = { ...(onPlace ? await this.withoutErased(planned) : planned), number: taken };
        const threadId = batch.threadIds.at(-1);
        if (threadId === undefined) continue;
        last = { schema: batch.schema, threadId };
        const running = [...this.uncounted, batch];
        await onPlace?.({
          cursor,
          after: this.placeAfter(planned),
          taken,
          running,
          report: structuredClone(this.report),
        });
        this.start(batch);
      }
    } finally {
      await pacer.close();
      await Promise.all(this.running);
      this.report.backedOffSeconds = Math.round(pacer.backedOff) / 1000;
    }
    if (threadIds) return;
    if (!this.report.stopped) await clearCursors(db, mode, this.schemas());
    else if (last) await this.saveCursorUnlessErased(last);
  }

  /** The scan runs ahead of the batches, and a sweep that is carried on must not count the threads it kept again. */
  private placeAfter({ schema, threadIds }: Batch): SweepCursor | undefined {
    const isTaken = (thread: SweepCursor): boolean => thread.schema === schema && threadIds.includes(thread.threadId);
    const after = this.scanned.findLast((thread) => !thread.due || isTaken(thread));
    return after && { schema: after.schema, threadId: after.threadId };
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
        const due = candidate.decision.action !== "keep";
        if (due && (stop.signal.aborted || count++ === limit)) {
          this.report.stopped = stop.signal.reason ?? "limit";
          return;
        }
        this.scanned = [
          ...this.scanned.slice(-1),
          { schema: candidate.schema, threadId: candidate.facts.threadId, due },
        ];
        if (due) yield candidate;
        else this.countKept(candidate);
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

  private start(numbered: NumberedBatch): void {
    const { mode, choice, rules, pace, runBatch } = this.request;
    const { number, ...batch } = numbered;
    const done = runBatch({ ...batch, mode, choice, rules, pace }, number)
      .catch((error: unknown) => batch.threadIds.map((threadId) => failed(threadId, error)))
      .then((outcomes) => this.finish(numbered, outcomes))
      .finally(() => this.running.delete(done));
    this.running.add(done);
    this.uncounted.add(numbered);
  }

  private async finish(batch: NumberedBatch, outcomes: ArchiveOutcome[]): Promise<void> {
    const { schema } = batch;
    this.uncounted.delete(batch);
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
      stopForError(this.report, error);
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
