import type { Limits } from "../../settings/settings.js";
import type { BatchJob } from "../batch/job.js";
import type { Candidate } from "./candidates.js";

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
