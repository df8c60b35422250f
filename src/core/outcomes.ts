import {
  DamagedError,
  KeyError,
  NotFoundError,
  NotReadyError,
  type Problem,
  toProblem,
  UsageError,
} from "../base/errors.js";
import { readMarker } from "../store/marker.js";
import type { Context } from "./context.js";
import { requireOwnMarker } from "./ownership.js";

export interface Skipped {
  result: "skipped";
  threadId: string;
  reason: string;
}

export interface Failed {
  result: "failed";
  threadId: string;
  problem: Problem;
}

export function skipped(threadId: string, reason: string): Skipped {
  return { result: "skipped", threadId, reason };
}

export function failed(threadId: string, error: unknown): Failed {
  return { result: "failed", threadId, problem: toProblem(error) };
}

/** The threads that an operation left undone. The counts are whole; the lists stop at `LISTED`. */
export interface UnfinishedThreads {
  skipped: number;
  failed: number;
  skips: { schema: string; threadId: string; reason: string }[];
  failures: ({ schema: string; threadId: string } & Problem)[];
}

export const MAX_LISTED = 100;

export function noUnfinishedThreads(): UnfinishedThreads {
  return { skipped: 0, failed: 0, skips: [], failures: [] };
}

export function addUnfinishedThread(shortfall: UnfinishedThreads, schema: string, outcome: Skipped | Failed): void {
  const { threadId } = outcome;
  if (outcome.result === "skipped") {
    if (shortfall.skipped++ < MAX_LISTED) shortfall.skips.push({ schema, threadId, reason: outcome.reason });
  } else if (shortfall.failed++ < MAX_LISTED || !shortfall.failures.some(({ code }) => code === outcome.problem.code)) {
    shortfall.failures.push({ schema, threadId, ...outcome.problem });
  }
}

export interface Progress {
  done: number;
  /** Null while it is not known. */
  total: number | null;
  bytes: number;
}

/** How a caller follows and stops a long operation. */
export interface Watch {
  onProgress?: (progress: Progress) => void;
  /** Stops it once the work in hand is done. */
  signal?: AbortSignal;
}

/** After one thread has failed: whether the cause is the settings, the database or the store, so that all would. */
export async function stopsEveryThread(context: Context, error: unknown): Promise<boolean> {
  // Other archives may be plain, or have another key.
  if (error instanceof KeyError) return false;
  if (error instanceof UsageError) return true;
  if (error instanceof DamagedError || error instanceof NotFoundError || error instanceof NotReadyError) return false;
  try {
    const store = await context.store();
    await requireOwnMarker(context, store, await readMarker(store));
    return false;
  } catch {
    return true;
  }
}
