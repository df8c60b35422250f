import { archiveBatch } from "../src/operations/batch/archive-batch.js";
import type { Outcome } from "../src/operations/batch/job.js";
import type { Context } from "../src/operations/context.js";
import { failed } from "../src/operations/results/outcomes.js";
import { requireOwnership, requireOwnMarker } from "../src/operations/storage/ownership.js";
import type { Verdict } from "../src/queue/consume.js";
import type { Task } from "../src/queue/task.js";
import { readMarker } from "../src/store/marker.js";
import type { Batching } from "./jobs.js";
import { actingFor, backOff, type Station } from "./station.js";

const ATTEMPTS = 4;
/** Batches that start this close together share one look at the store. */
const TRUST_STORE_FOR = 1000;

/** Archives a batch. Later attempts take only the threads whose failure can pass. */
export function batchProcessor(station: Station): (task: Task<Batching>) => Promise<Verdict<Batching>> {
  const requireOwnStore = storeCheck(station.context);
  return async (task) => {
    const { batch } = task.order;
    const settled = task.state?.outcomes.filter((outcome) => !mayRecover(outcome)) ?? [];
    const done = new Set(settled.map(({ threadId }) => threadId));
    const threadIds = batch.threadIds.filter((threadId) => !done.has(threadId));
    const fresh = await requireOwnStore().then(
      () => archiveBatch(actingFor(station, task.order), { ...batch, threadIds }),
      (error: unknown) => threadIds.map((threadId) => failed(threadId, error)),
    );
    const outcomes = [...settled, ...fresh];
    const attempts = (task.state?.attempts ?? 0) + 1;
    const threads = fresh.filter(mayRecover).length;
    if (threads === 0 || attempts >= ATTEMPTS) return { result: outcomes };
    station.context.log.warn({ job: task.id, threads, attempts }, "Part of a batch will be tried again");
    return { later: backOff(station, attempts), state: { attempts, outcomes } };
  };
}

export function mayRecover(outcome: Outcome): boolean {
  return outcome.result === "failed" && outcome.problem.retryable;
}

/** A worker outlives its `init`: a folder can be unmounted since, or the store taken over by another database. */
function storeCheck(context: Context): () => Promise<void> {
  let last: { at: number; verdict: Promise<void> } | undefined;
  async function check(): Promise<void> {
    const store = await context.store();
    await Promise.all([
      readMarker(store).then((marker) => requireOwnMarker(context, store, marker)),
      requireOwnership(context, store),
    ]);
  }
  return () => {
    if (!last || performance.now() - last.at >= TRUST_STORE_FOR) last = { at: performance.now(), verdict: check() };
    return last.verdict;
  };
}
