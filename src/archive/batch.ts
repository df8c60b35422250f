// What a batch is, and how threads are grouped into batches within the limits.

import type { ArchiveMode, ArchiveRules, Candidate } from "../core/decide-threads.js";
import type { Failed, Skipped } from "../core/outcomes.js";
import type { PolicyOverrides } from "../policy/decide.js";
import type { Limits, Pace } from "../settings/settings.js";

/** One batch to archive. Plain JSON, so that it can wait in a queue. */
export interface BatchJob {
  mode: ArchiveMode;
  schema: string;
  threadIds: string[];
  /** An estimate of the rows' size. */
  bytes: number;
  choice: PolicyOverrides;
  rules: ArchiveRules;
  /** `full` by default. */
  pace?: Pace;
  /** For a user's own deletion, which moves a held thread to the store. */
  evenIfHeld?: boolean;
}

export interface Archived {
  result: "archived";
  threadId: string;
  generation: number;
  rows: number;
  sourceBytes: number;
  storedBytes: number;
  /** Its earlier archive was still right, so nothing new was stored. */
  reused: boolean;
  /** Its newest state stayed in Postgres. */
  trimmed: boolean;
  /** The size of the rows that left Postgres. */
  freedBytes: number;
}

export type ArchiveOutcome = Archived | Skipped | Failed;

export type Batch = Pick<BatchJob, "schema" | "threadIds" | "bytes">;

/** Groups threads in order. One that is larger than `batchBytes` goes alone, and is streamed. */
export async function* intoBatches(
  threads: AsyncIterable<Candidate>,
  limits: Pick<Limits, "batchThreads" | "batchBytes" | "bytesPerSecond">,
): AsyncGenerator<Batch> {
  // A batch is read at full speed, so it may hold no more than one second's allowance.
  const maxBytes = Math.min(limits.batchBytes, limits.bytesPerSecond ?? Infinity);
  let batch: Batch | undefined;
  for await (const { schema, facts, size } of threads) {
    const bytes = size?.bytes ?? 0;
    if (batch && (batch.schema !== schema || batch.bytes + bytes > maxBytes)) {
      yield batch;
      batch = undefined;
    }
    batch ??= { schema, threadIds: [], bytes: 0 };
    batch.threadIds.push(facts.threadId);
    batch.bytes += bytes;
    if (batch.threadIds.length >= limits.batchThreads) {
      yield batch;
      batch = undefined;
    }
  }
  if (batch) yield batch;
}
