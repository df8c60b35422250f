import { randomUUID } from "node:crypto";
import type { Batch, Outcome } from "../src/archive/batch.js";
import { fromProblem, toProblem } from "../src/base/errors.js";
import { isOwed, settleSlot } from "../src/catalog/runs.js";
import { ask } from "../src/queue/ask.js";
import type { Task, Verdict } from "../src/queue/consume.js";
import { digest } from "../src/queue/job-queue.js";
import { type SweepReport, totalsOf, troubleWith } from "../src/sweep/report.js";
import type { Place } from "../src/sweep/run-batches.js";
import { archive } from "../src/sweep/sweep.js";
import { mayRecover } from "./batch.js";
import { healLater } from "./chores.js";
import type { Batching, Sweeping } from "./jobs.js";
import { actingFor, backOff, progressSaver, type Station, untilAny } from "./station.js";

/** Nobody waits for a scheduled sweep, so it can sit out an outage of about an hour. */
const RETRIES = { asked: 3, scheduled: 8 };

type State = Sweeping["state"];

/** Runs a sweep with its batches on the queue. Its place is saved before each, so that any worker can carry it on. */
export async function runSweep(station: Station, task: Task<Sweeping>): Promise<Verdict<Sweeping>> {
  const { db, log, settings } = station.context;
  const { turn } = task.order;
  const fresh: State = { name: randomUUID(), startedAt: Date.now(), failures: 0 };
  const state = (): State => task.state ?? fresh;
  const mayRetry = (): boolean => !task.stopped.aborted && state().failures < RETRIES[turn ? "scheduled" : "asked"];
  const batches = new BatchJobs(station, state().name, state().place);
  let report: SweepReport | undefined;
  try {
    if (turn && !(await isOwed(db, turn.schedule, turn.slot))) return { result: null };
    log.info({ job: task.id, slot: turn?.slot }, task.state ? "Carrying on a sweep" : "Sweep started");
    await task.save(state());
    await station.queues.batches.limitTo(settings.limits.concurrency);
    report = await sweep(station, task, state, batches);
    task.lost.throwIfAborted();
    await healLater(station, task.order, report);
    if (report.error?.retryable && mayRetry()) throw fromProblem(report.error);
  } catch (error) {
    task.lost.throwIfAborted();
    const { retryable, message } = toProblem(error);
    if (retryable && mayRetry()) {
      const failures = state().failures + 1;
      log.warn({ job: task.id, error: message }, "The sweep will be tried again");
      await batches.removeFruitless();
      return { later: backOff(station, failures), state: { ...state(), failures } };
    }
    if (turn) await settleSlot(db, turn.schedule, turn.slot);
    throw error;
  }
  if (report.stopped === "signal" && !task.stopped.aborted) {
    log.info({ job: task.id }, "The sweep is back on the queue");
    return { later: 0 };
  }
  report.seconds = (Date.now() - state().startedAt) / 1000;
  if (turn) await settleSlot(db, turn.schedule, turn.slot);
  // The answer is made safe before the outcomes that it was summed from are removed.
  await task.write({ answer: { result: report } });
  await batches.keepOnly([]);
  const trouble = troubleWith(report);
  log[trouble ? "error" : "info"]({ job: task.id, ...totalsOf(report), error: trouble ?? undefined }, "Sweep finished");
  return { result: report };
}

function sweep(station: Station, task: Task<Sweeping>, state: () => State, batches: BatchJobs): Promise<SweepReport> {
  const { author, request, turn } = task.order;
  const stopAfter = request.stopAfter && Math.max(0, state().startedAt + request.stopAfter - Date.now());
  return untilAny([station.closing, task.stopped, task.lost], (signal) =>
    archive(
      actingFor(station, task.order),
      { ...request, stopAfter, slot: turn?.slot },
      {
        signal,
        resume: state().place,
        onProgress: progressSaver(task),
        async onPlace(place) {
          await task.save({ ...state(), place });
          void batches.keepOnly(place.running);
        },
        runBatch: (batch) => batches.run({ author, batch }, task.lost),
      },
    ),
  );
}

/** A batch's id follows from its threads, so a sweep that is carried on finds the outcomes of those it had started. */
class BatchJobs {
  private kept: string[];
  private readonly fruitless: string[] = [];

  constructor(
    private readonly station: Station,
    private readonly sweep: string,
    place: Place | undefined,
  ) {
    this.kept = (place?.running ?? []).map((batch) => this.idOf(batch));
  }

  async run(order: Batching["order"], leave: AbortSignal): Promise<Outcome[]> {
    const id = this.idOf(order.batch);
    const outcomes = await ask(this.station.queues.batches, id, order, { leave, pollAfter: 150 });
    if (outcomes.every(mayRecover)) this.fruitless.push(id);
    return outcomes;
  }

  /** So that the sweep's next attempt runs the batches that an outage defeated, and does not find their old failures. */
  removeFruitless(): Promise<void> {
    return this.remove(this.fruitless);
  }

  keepOnly(batches: Batch[]): Promise<void> {
    const before = this.kept;
    this.kept = batches.map((batch) => this.idOf(batch));
    return this.remove(before.filter((id) => !this.kept.includes(id)));
  }

  private idOf({ schema, threadIds }: Batch): string {
    return `batch-${digest([this.sweep, schema, threadIds])}`;
  }

  private async remove(ids: string[]): Promise<void> {
    await Promise.allSettled(ids.map((id) => this.station.queues.batches.remove(id)));
  }
}
