import type { Author } from "../src/catalog/journal.js";
import type { Context } from "../src/core/context.js";
import type { Progress } from "../src/core/outcomes.js";
import type { ActiveJob } from "../src/queue/consume.js";
import { HOUR, MINUTE, SECOND } from "../src/settings/duration.js";
import type { Queues, RestoreJobType, SweepJobType } from "./queues.js";

/** In milliseconds. */
export interface Timing {
  /** A dead worker's job is taken over within twice this. */
  lock: number;
  /** The first wait before a retry. Each later one is four times as long. */
  retry: number;
  /** Between looks at an archive that is thawing. */
  thaw: number;
  /** From a sweep to its first heal. The second comes fifteen times as late. */
  heal: number;
  /** The longest between looks at the schedule. */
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

/** What a worker's processors work with. */
export interface WorkerContext {
  context: Context;
  queues: Queues;
  timing: Timing;
  /** Aborts when the worker is to stop. */
  closing: AbortSignal;
}

export function retryDelay({ timing }: WorkerContext, failures: number): number {
  return Math.round(Math.min(timing.retry * 4 ** (failures - 1), HOUR / 4) * (1 + Math.random() / 4));
}

export function contextOfAuthor({ context }: WorkerContext, { author }: { author: Author }): Context {
  return { ...context, author };
}

/** `AbortSignal.any` leaks through a signal that lasts as long as the worker does. */
export async function withAnySignal<R>(signals: AbortSignal[], work: (signal: AbortSignal) => Promise<R>): Promise<R> {
  const any = new AbortController();
  const abort = (): void => any.abort();
  for (const signal of signals) signal.aborted ? abort() : signal.addEventListener("abort", abort);
  try {
    return await work(any.signal);
  } finally {
    for (const signal of signals) signal.removeEventListener("abort", abort);
  }
}

/** Saves progress with the job a few times a second, if anyone is looking. */
export function progressSaver<T extends SweepJobType | RestoreJobType>(
  task: ActiveJob<T>,
): ((progress: Progress) => void) | undefined {
  if (!task.order.watched) return undefined;
  let savedAt = -Infinity;
  return (progress) => {
    if (performance.now() - savedAt < 250 || !task.state) return;
    savedAt = performance.now();
    task.save({ ...task.state, progress }).catch(() => {});
  };
}
