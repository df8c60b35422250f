import { archiveBatch } from "../src/archive/archive-batch.js";
import type { Outcome } from "../src/archive/batch.js";
import type { Context } from "../src/core/context.js";
import { failed } from "../src/core/outcomes.js";
import { requireOwnStore } from "../src/core/ownership.js";
import type { Task, Verdict } from "../src/queue/consume.js";
import type { Batching } from "./jobs.js";
import { actingFor, backOff, type Station } from "./station.js";

const ATTEMPTS = 4;
/** Batches that start this soon after a good look at the store do not look again. A failed look is never reused. */
const TRUST_STORE_FOR = 1000;

/** Archives a batch. Later attempts take only the threads whose failure can pass. */
export function batchProcessor(station: Station): (task: Task<Batching>) => Promise<Verdict<Batching>> {
  const checkStore = storeCheck(station.context);
  return async (task) => {
    const { batch } = task.order;
    const settled = task.state?.outcomes.filter((outcome) => !mayRecover(outcome)) ?? [];
    const done = new Set(settled.map(({ threadId }) => threadId));
    const threadIds = batch.threadIds.filter((threadId) => !done.has(threadId));
    const fresh = await checkStore().then(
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

/** A worker outlives its claim. The commit checks again; this spares the uploads to a store that is no longer its own. */
function storeCheck(context: Context): () => Promise<void> {
  let trustedUntil = 0;
  return async () => {
    if (performance.now() < trustedUntil) return;
    await requireOwnStore(context);
    trustedUntil = performance.now() + TRUST_STORE_FOR;
  };
}
