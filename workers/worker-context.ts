// What the code of every job shares: the worker's connections and timing, and helpers for retries and progress.
import { toProblem } from "../src/base/errors.js";
import { waitAfter } from "../src/base/retry.js";
import type { Author } from "../src/catalog/journal.js";
import type { Context } from "../src/core/context.js";
import type { Progress } from "../src/core/outcomes.js";
import type { ActiveJob } from "../src/queue/consume.js";
import { HOUR, MINUTE, SECOND } from "../src/settings/units.js";
import type { Queues, RestoreJobType, SweepJobType } from "./queues.js";

/** In milliseconds. */
export interface Timing {
  /** A dead worker's job is taken over within twice this. */
  lock: number;
  /** The first wait before a retry. Each later one is four times as long. */
  retry: number;
  /** Between checks of an archive that is thawing. */
  thaw: number;
  /** From a sweep to its first heal. The second comes fifteen times as late. */
  heal: number;
  /** The longest between checks of the schedule. */
  tick: number;
  /** How long a finished job waits for whoever asked for it. */
  collect: number;
}

export const DEFAULT_TIMING: Timing = {
  lock: 30 * SECOND,
  retry: SECOND,
  thaw: 5 * MINUTE,
  heal: MINUTE,
  tick: 15 * SECOND,
  collect: 10 * MINUTE,
};

/** What a worker's jobs work with. */
export interface WorkerContext {
  context: Context;
  queues: Queues;
  timing: Timing;
  /** Aborts when the worker is to stop. */
  closing: AbortSignal;
}

/** Milliseconds until a job runs again. Up to a quarter is added at random, so that jobs do not return together. */
export function retryDelay({ timing }: WorkerContext, failures: number): number {
  // Two doublings for each failure.
  const wait = waitAfter(2 * failures - 1, { first: timing.retry, longest: HOUR / 4 });
  return Math.round(wait * (1 + Math.random() / 4));
}

/** The journal names whoever asked for the job, and not the worker. */
export function contextOfAuthor({ context }: WorkerContext, { author }: { author: Author }): Context {
  return { ...context, author };
}

/**
 * Gives `work` a signal that aborts with any of `signals`. `AbortSignal.any` would leak memory through a signal that
 * lasts as long as the worker does.
 */
export async function withAnySignal<R>(signals: AbortSignal[], work: (signal: AbortSignal) => Promise<R>): Promise<R> {
  const combined = new AbortController();
  const abort = (): void => combined.abort();
  for (const signal of signals) signal.aborted ? abort() : signal.addEventListener("abort", abort);
  try {
    return await work(combined.signal);
  } finally {
    for (const signal of signals) signal.removeEventListener("abort", abort);
  }
}

/** Saves progress with the job a few times a second, if anyone is looking. */
export function progressSaver<T extends SweepJobType | RestoreJobType>(
  { context }: WorkerContext,
  job: ActiveJob<T>,
): ((progress: Progress) => void) | undefined {
  if (!job.order.watched) return undefined;
  let savedAt = -Infinity;
  let warned = false;
  const warnOnce = (error: unknown): void => {
    if (warned || job.lost.aborted) return;
    warned = true;
    context.log.warn({ job: job.id, error: toProblem(error).message }, "A job's progress could not be saved");
  };
  return (progress) => {
    if (performance.now() - savedAt < 250 || !job.state) return;
    savedAt = performance.now();
    job.save({ ...job.state, progress }).catch(warnOnce);
  };
}
