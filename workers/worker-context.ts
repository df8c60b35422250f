// What the code of every job shares: the worker's connections and timing, and the rules for trying again.
import { waitAfter } from "../src/base/retry.js";
import type { JobChanges, JobType } from "../src/catalog/jobs.js";
import type { Context } from "../src/core/context.js";
import type { ActiveJob } from "../src/core/jobs.js";
import type { Queues } from "../src/queue/queues.js";
import { HOUR, MINUTE, SECOND } from "../src/settings/units.js";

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
  /** The longest between checks of the schedule, and for jobs that the queue has lost. */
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

/** One attempt at a job. It returns what to record. If it throws, the job fails or is tried again. */
export type JobRunner<T extends JobType> = (
  worker: WorkerContext,
  job: ActiveJob<T>,
  request: T["request"],
  /** Aborts when the worker is closing, or the job is stopped or lost. */
  signal: AbortSignal,
) => Promise<JobChanges<T>>;

/**
 * The changes that have a job tried again after a failure. Undefined if it has had its `retries`. Up to a quarter is
 * added to the wait at random, so that jobs do not return together.
 */
export function tryAgain(
  { timing }: WorkerContext,
  { record, stopped }: ActiveJob<JobType>,
  retries: number,
): { status: "waiting"; failures: number; later: number } | undefined {
  const failures = record.failures + 1;
  if (failures > retries || stopped.signal.aborted) return undefined;
  // Two doublings for each failure.
  const wait = waitAfter(2 * failures - 1, { first: timing.retry, longest: HOUR / 4 });
  return { status: "waiting", failures, later: Math.round(wait * (1 + Math.random() / 4)) };
}
