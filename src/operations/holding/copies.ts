import type { Layout } from "../../checkpoints/layout.js";
import { databaseTime } from "../../db/clock.js";
import { UnavailableError } from "../../errors.js";
import { sleep } from "../../sleep.js";
import { quoted } from "../../text.js";
import { archiveBatch } from "../batch/archive-batch.js";
import type { Archived, BatchJob } from "../batch/job.js";
import type { Context } from "../context.js";
import { type Failed, failed } from "../results/outcomes.js";
import { rulesOf } from "../rules/judge.js";
import { intoBatches } from "../sweep/batches.js";
import { type Candidate, candidatePages } from "../sweep/candidates.js";

const ATTEMPTS = 4;

/** Stores a verified copy of each thread that has rows, since no hold can stop the application from deleting them. */
export async function copyLiveThreads(
  context: Context,
  layout: Layout,
  threadIds: string[],
  signal?: AbortSignal,
): Promise<(Archived | Failed)[]> {
  const { db, settings } = context;
  const order: Pick<BatchJob, "mode" | "choice" | "rules"> = {
    mode: "copy",
    choice: { olderThan: 0, include: "all" },
    rules: rulesOf(settings),
  };
  async function* live(ids: string[]): AsyncGenerator<Candidate> {
    const judging = { ...order, now: await databaseTime(db) };
    for await (const page of candidatePages(db, { layouts: [layout], threadIds: ids }, judging)) yield* page;
  }
  const outcomes: (Archived | Failed)[] = [];
  for (let attempt = 1, left = threadIds; left.length > 0; attempt++) {
    const busy: string[] = [];
    for await (const batch of intoBatches(live(left), settings.limits)) {
      if (signal?.aborted) return outcomes;
      for (const outcome of await archiveBatch(context, { ...batch, ...order })) {
        if (outcome.result !== "skipped") outcomes.push(outcome);
        else if (attempt < ATTEMPTS) busy.push(outcome.threadId);
        else outcomes.push(failed(outcome.threadId, notCopied(outcome.threadId, outcome.reason)));
      }
    }
    left = busy;
    if (busy.length > 0) await sleep(100 * attempt ** 2);
  }
  return outcomes;
}

function notCopied(threadId: string, reason: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is held, but could not be copied: ${reason}`, {
    hint: "Run it again; the next sweep also tries.",
  });
}
