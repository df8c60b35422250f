import { once } from "node:events";
import { ColdthreadError, fromProblem, toProblem, UnavailableError } from "../base/errors.js";
import type { JobQueue } from "./job-queue.js";
import { decodePayload, type JobPayload, type JobType, STOP, type StoredJob } from "./job-queue.js";

interface WaitOptions<T extends JobType> {
  /** Called at each poll, with what the job has saved. */
  onState?: (state: T["state"]) => void;
  /** Asks the job to stop once its work in hand is done. */
  stop?: AbortSignal | undefined;
  /** Gives up the wait, and leaves the job as it is. */
  abandon?: AbortSignal;
  /** For a job that must not start again from a state that may be stale. */
  failIfLost?: boolean;
  /** The fewest milliseconds between polls. A job that this process runs is seen to end at once. */
  pollAfter?: number;
  warn?: (message: string) => void;
}

/** How long the queue may be out of reach. */
const LONGEST_OUTAGE = 3 * 60_000;
const MOST_LOSSES = 10;
const LOOK_FOR_WORKERS_EVERY = 2000;

/** Adds the job unless it is there, and polls for its result. One that vanishes is added again. The caller removes it. */
export async function submitAndWait<T extends JobType>(
  lane: JobQueue<T>,
  id: string,
  order: T["order"],
  options: WaitOptions<T> = {},
): Promise<T["result"]> {
  const started = performance.now();
  const watchWorkers = missingWorkerWarner(lane, options.warn);
  let seen: JobPayload<T> = { order };
  let [added, losses, heardAt] = [false, 0, started];
  for (;;) {
    options.abandon?.throwIfAborted();
    let job: StoredJob | undefined;
    try {
      if (!added) await lane.add(id, { order, state: seen.state }, { awaited: true });
      added = true;
      // Often at first, so that polling adds about a fiftieth to any wait.
      await waitForNextPoll(lane, id, Math.max((performance.now() - started) / 50, options.pollAfter ?? 40));
      job = await lane.find(id);
      if (job && !job.finishedOn) {
        if (options.stop?.aborted) await askToStop(lane, id, job);
        await watchWorkers();
      }
      heardAt = performance.now();
    } catch (error) {
      if (!toProblem(error).retryable || performance.now() - heardAt > LONGEST_OUTAGE) throw error;
      await waitForNextPoll(lane, id, Infinity);
      continue;
    }
    if (!job) {
      if (options.failIfLost || options.stop?.aborted || ++losses > MOST_LOSSES) throw lostJobError(lane);
      options.warn?.("The queue has lost the job. Adding it again.");
      added = false;
      continue;
    }
    seen = decodePayload<T>(job);
    if (seen.state !== undefined) options.onState?.(seen.state);
    if (seen.answer && (job.finishedOn || seen.early)) {
      if ("problem" in seen.answer) throw fromProblem(seen.answer.problem);
      return seen.answer.result;
    }
    if (job.finishedOn) {
      throw new ColdthreadError(`The workers gave up on the job: ${job.failedReason}`, { hint: "See their logs." });
    }
  }
}

async function waitForNextPoll(lane: JobQueue<JobType>, id: string, after: number): Promise<void> {
  const timer = setTimeout(() => lane.finishedHere.emit(id), Math.min(after, 1000));
  await once(lane.finishedHere, id);
  clearTimeout(timer);
}

/** A job that no worker has in hand, or will soon take, is withdrawn. */
async function askToStop(lane: JobQueue<JobType>, id: string, job: StoredJob): Promise<void> {
  if (job.progress !== STOP) await lane.call(job.updateProgress(STOP));
  else if (await lane.remove(id)) throw new ColdthreadError("The job was withdrawn from the queue");
}

function missingWorkerWarner(lane: JobQueue<JobType>, warn: WaitOptions<JobType>["warn"]): () => Promise<void> {
  let [lookedAt, present] = [performance.now() - LOOK_FOR_WORKERS_EVERY / 2, true];
  return async () => {
    if (!warn || performance.now() - lookedAt < LOOK_FOR_WORKERS_EVERY) return;
    lookedAt = performance.now();
    const before = present;
    // A managed Redis may refuse to list its clients.
    present = await lane.hasWorkers().catch(() => before);
    if (before && !present)
      warn(
        `No worker is running on the queue at ${lane.backend.server}. Waiting for one: start \`coldthread worker\`.`,
      );
  };
}

function lostJobError({ backend }: JobQueue<JobType>): UnavailableError {
  return new UnavailableError(`The queue at ${backend.server} has lost the job, which may be partly done`, {
    hint: "Run `coldthread list` to see what was archived, then run it again.",
  });
}
