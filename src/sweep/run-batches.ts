import { type Batch, type BatchJob, intoBatches, type Outcome, Throttle } from "../archive/batch.js";
import { preflight } from "../archive/preflight.js";
import { toProblem } from "../base/errors.js";
import { clearCursors, readCursor, type SweepCursor, saveCursor } from "../catalog/runs.js";
import { recordFirstSeen } from "../catalog/threads.js";
import type { Layout } from "../checkpoints/layout.js";
import { type Candidate, candidatePages, notErased, type Scope, unlessErased } from "../core/candidates.js";
import type { Context } from "../core/context.js";
import type { Mode, Rules } from "../core/judge.js";
import { failed, skipped } from "../core/outcomes.js";
import { requireOwnStore, stakeClaim } from "../core/ownership.js";
import { databaseTime, type Sql } from "../db/database.js";
import type { PolicyOverrides } from "../policy/decide.js";
import { type HealReport, healInto } from "../restore/heal.js";
import { MINUTE } from "../settings/duration.js";
import type { Pace } from "../settings/settings.js";
import { BackOff, Pacer } from "./pace.js";
import { addOutcome, type SweepReport } from "./report.js";

interface SweepOrder {
  mode: Mode;
  layouts: Layout[];
  threadIds: string[] | undefined;
  choice: PolicyOverrides;
  rules: Rules;
  limit: number;
  pace: Pace;
  runBatch(job: BatchJob): Promise<Outcome[]>;
  resume?: Place | undefined;
  onPlace?: ((place: Place) => Promise<void>) | undefined;
  /** Called whenever the report has changed. */
  onChange(): void;
  /** Aborts with the report's `stopped` as its reason. */
  stop: AbortController;
}

/** Scans, chooses, and keeps a bounded number of batches going, at the pace that the limits allow. */
export class Sweep {
  private readonly running = new Map<Promise<void>, Batch>();
  private readonly aftercare: Aftercare;

  constructor(
    private readonly context: Context,
    private readonly order: SweepOrder,
    private readonly report: SweepReport,
  ) {
    this.aftercare = new Aftercare(context, report);
  }

  async run(): Promise<void> {
    const { db, settings } = this.context;
    const { mode, layouts, threadIds, stop, resume, onPlace, pace } = this.order;
    const cursor = resume || threadIds ? resume?.cursor : await readCursor(db, mode, this.schemas());
    const pacer = new Pacer(pace, settings.limits.concurrency);
    const throttle = new Throttle(settings.limits.bytesPerSecond);
    const backOff = new BackOff(this.context);
    let last = resume?.after;
    let taken = resume?.taken ?? 0;
    const savePlace = async (...starting: Batch[]): Promise<void> => {
      const running = [...this.running.values(), ...starting];
      await onPlace?.({ cursor, after: last, taken, running, report: structuredClone(this.report) });
    };
    try {
      for (const batch of resume?.running ?? []) this.start(batch);
      const chosen = this.chosen({ layouts, threadIds, cursor, after: last });
      for await (const planned of intoBatches(chosen, settings.limits)) {
        while (this.running.size >= pacer.concurrency) await Promise.race(this.running.keys());
        await this.aftercare.healDue(stop.signal);
        // An erasure waits for a saved place that names its thread.
        if (pace === "gentle") await savePlace();
        await pacer.rest(stop.signal);
        await throttle.take(planned.bytes, stop.signal);
        await backOff.untilCalm(this.layoutOf(planned.schema), planned.threadIds.at(-1) ?? "", stop.signal);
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
        await savePlace(batch);
        this.start(batch);
      }
    } finally {
      await Promise.all(this.running.keys());
      this.report.backedOffSeconds = Math.round(backOff.waited) / 1000;
    }
    if (threadIds) return;
    if (!this.report.stopped) await clearCursors(db, mode, this.schemas());
    else if (last) await this.notePlace(last);
  }

  /** For a batch whose ids are about to be saved. */
  private async withoutErased(batch: Batch): Promise<Batch> {
    const threadIds = await this.context.db.transaction((tx) =>
      notErased(tx, this.layoutOf(batch.schema), batch.threadIds),
    );
    this.report.skipped += batch.threadIds.length - threadIds.length;
    return { ...batch, threadIds };
  }

  private notePlace(cursor: SweepCursor): Promise<void> {
    const save = (sql: Sql): Promise<void> => saveCursor(sql, this.order.mode, cursor);
    return unlessErased(this.context.db, this.layoutOf(cursor.schema), [cursor.threadId], save);
  }

  private async *chosen(scope: Scope): AsyncGenerator<Candidate> {
    const { db } = this.context;
    const { mode, rules, choice, limit, stop } = this.order;
    let count = this.order.resume?.taken ?? 0;
    for await (const page of candidatePages(db, scope, { mode, rules, choice, now: await databaseTime(db) })) {
      await this.noteTimeless(page);
      for (const candidate of page) {
        if (candidate.decision.action === "keep") this.keep(candidate);
        else if (stop.signal.aborted || count++ === limit) {
          this.report.stopped = stop.signal.reason ?? "limit";
          return;
        } else {
          yield candidate;
        }
      }
      this.order.onChange();
      if (stop.signal.aborted) {
        this.report.stopped = stop.signal.reason;
        return;
      }
    }
  }

  /** Whoever names a thread is told why it stayed. */
  private keep({ schema, facts, decision }: Candidate): void {
    if (this.order.threadIds) addOutcome(this.report, schema, skipped(facts.threadId, decision.reason));
    else this.report.kept++;
  }

  private async noteTimeless(page: Candidate[]): Promise<void> {
    const unseen = page.filter(({ facts, record }) => !facts.lastActivity && !record.firstSeenAt);
    const threadIds = unseen.map(({ facts }) => facts.threadId);
    if (!unseen[0]) return;
    const { schema } = unseen[0];
    await unlessErased(this.context.db, this.layoutOf(schema), threadIds, (sql, ids) =>
      recordFirstSeen(sql, schema, ids),
    );
  }

  private start(batch: Batch): void {
    const { mode, choice, rules, runBatch } = this.order;
    const done = runBatch({ ...batch, mode, choice, rules })
      .catch((error: unknown) => batch.threadIds.map((threadId) => failed(threadId, error)))
      .then((outcomes) => this.finish(batch.schema, outcomes))
      .finally(() => this.running.delete(done));
    this.running.set(done, batch);
  }

  private async finish(schema: string, outcomes: Outcome[]): Promise<void> {
    for (const outcome of outcomes) {
      addOutcome(this.report, schema, outcome);
      if (outcome.result === "archived" && this.order.mode !== "copy") this.aftercare.note(schema, outcome.threadId);
    }
    this.order.onChange();
    if (this.report.error || outcomes.some(({ result }) => result === "archived")) return;
    // Bad threads must not stop the rest, but a pause, or a database or store that is down, must.
    try {
      await preflight(this.context, [schema], this.order.mode);
      if (outcomes.some(({ result }) => result === "failed"))
        await stakeClaim(this.context, await requireOwnStore(this.context));
    } catch (error) {
      this.report.error ??= toProblem(error);
      this.order.stop.abort("error");
    }
  }

  private layoutOf(schema: string): Layout {
    const layout = this.order.layouts.find((each) => each.schema === schema);
    if (!layout) throw new Error("A sweep met a thread outside its schemas");
    return layout;
  }

  private schemas(): string[] {
    return this.order.layouts.map(({ schema }) => schema);
  }
}

/** How far a sweep has got, as plain JSON: enough for another process to carry it on. */
export interface Place {
  /** Where its round began. */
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
type Threads = Map<string, string[]>;

/** A run that was in flight during a delete must not wait for the end of a long sweep to be healed. */
class Aftercare {
  private recent: Threads = new Map();
  private settling: Threads = new Map();
  private turnedAt = performance.now();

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
    if (performance.now() - this.turnedAt < MINUTE) return;
    const due = this.settling;
    [this.settling, this.recent, this.turnedAt] = [this.recent, new Map(), performance.now()];
    for (const [schema, threadIds] of due) {
      await healInto(this.context, { schemas: [schema], threadIds }, this.report, signal);
    }
  }
}
