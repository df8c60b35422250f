// What an operation on many threads reports of each one, and how a caller follows it.

import {
  DamagedError,
  KeyError,
  NotFoundError,
  NotReadyError,
  type Problem,
  toProblem,
  UsageError,
} from "../base/errors.js";
import { sqlState } from "../db/postgres-errors.js";
import { readMarker } from "../store/layout.js";
import type { Context } from "./context.js";
import { requireOwnMarker } from "./ownership.js";

export const MAX_LISTED = 100;

export interface Skipped {
  result: "skipped";
  threadId: string;
  reason: string;
  /** The policy chose it for archiving, and may well choose it again. */
  leftDue?: boolean;
}

export interface Failed {
  result: "failed";
  threadId: string;
  problem: Problem;
}

/** The threads that an operation left undone. The counts are whole; the lists stop at `MAX_LISTED`. */
export interface UnfinishedThreads {
  skipped: number;
  failed: number;
  skips: { schema: string; threadId: string; reason: string }[];
  failures: ({ schema: string; threadId: string } & Problem)[];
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
  /** Stops it once the work in progress is done. */
  signal?: AbortSignal;
}

export function skipped(threadId: string, reason: string): Skipped {
  return { result: "skipped", threadId, reason };
}

export function failed(threadId: string, error: unknown): Failed {
  return { result: "failed", threadId, problem: toProblem(error) };
}

export function noUnfinishedThreads(): UnfinishedThreads {
  return { skipped: 0, failed: 0, skips: [], failures: [] };
}

export function addUnfinishedThread(unfinished: UnfinishedThreads, schema: string, outcome: Skipped | Failed): void {
  const { threadId } = outcome;
  if (outcome.result === "skipped") {
    if (unfinished.skipped++ < MAX_LISTED) unfinished.skips.push({ schema, threadId, reason: outcome.reason });
  } else if (
    unfinished.failed++ < MAX_LISTED ||
    !unfinished.failures.some(({ code }) => code === outcome.problem.code)
  ) {
    unfinished.failures.push({ schema, threadId, ...outcome.problem });
  }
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
  } catch (cause) {
    context.log.warn(
      { error: toProblem(cause).message },
      "The store or the database cannot be used, so no more threads are tried",
    );
    return true;
  }
}

/** For the log, which must name no thread, as an error's message may. */
export function errorCodes(error: unknown): { code: string; sqlState: string | undefined } {
  return { code: toProblem(error).code, sqlState: sqlState(error) };
}
