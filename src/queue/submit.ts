// Adds a job to a queue, and waits for its answer.
import { once } from "node:events";
import { ColdthreadError, fromProblem, toProblem, UnavailableError } from "../base/errors.js";
import type { JobQueue } from "./job-queue.js";
import { decodePayload, type JobPayload, type JobType, STOP, type StoredJob } from "./job-queue.js";

interface WaitOptions<T extends JobType> {
  /** Called at each poll, with what the job has saved. */
  onState?: (state: T["state"]) => void;
  /** Asks the job to stop once its work in progress is done. */
  stop?: AbortSignal | undefined;
  /** Gives up the wait, and leaves the job as it is. */
  abandon?: AbortSignal;
  /** For a job that must not start again from a state that may be stale. */
  failIfLost?: boolean;
  /** The fewest milliseconds between polls. A job that this process runs is seen to end at once. */
  pollAfter?: number;
  warn?: (message: string) => void;
}

/** How long the queue may be out of reach before the wait fails. */
const LONGEST_OUTAGE = 3 * 60_000;
/** How often a job that has vanished from the queue is added again. */
const MOST_LOSSES = 10;
const LOOK_FOR_WORKERS_EVERY = 2000;

/**
 * Adds the job unless it is there, and polls for its result. A job that vanishes is added again. The caller removes the
 * job afterwards.
 */
export async function submitAndWait<T extends JobType>(
  queue: JobQueue<T>,
  id: string,
  order: T["order"],
  options: WaitOptions<T> = {},
): Promise<T["result"]> {
  const started = performance.now();
  const warnIfNoWorker = missingWorkerWarner(queue, options.warn);
  let payload: JobPayload<T> = { order };
  let [added, losses, lastAnswerAt] = [false, 0, started];
  for (;;) {
    options.abandon?.throwIfAborted();
    let job: StoredJob | undefined;
    try {
      if (!added) await queue.add(id, { order, state: payload.state }, { awaited: true });
      added = true;
      // Polls are frequent at first, so that polling adds about a fiftieth to any wait.
      await waitForNextPoll(queue, id, Math.max((performance.now() - started) / 50, options.pollAfter ?? 40));
      job = await queue.find(id);
      if (job && !job.finishedOn) {
        if (options.stop?.aborted) await askToStop(queue, id, job);
        await warnIfNoWorker();
      }
      lastAnswerAt = performance.now();
    } catch (error) {
      if (!toProblem(error).retryable || performance.now() - lastAnswerAt > LONGEST_OUTAGE) throw error;
      await waitForNextPoll(queue, id, Infinity);
      continue;
    }
    if (!job) {
      if (options.failIfLost || options.stop?.aborted || ++losses > MOST_LOSSES) throw lostJobError(queue);
      options.warn?.("The queue has lost the job. Adding it again.");
      added = false;
      continue;
    }
    payload = decodePayload<T>(job);
    if (payload.state !== undefined) options.onState?.(payload.state);
    if (payload.answer && (job.finishedOn || payload.early)) {
      if ("problem" in payload.answer) throw fromProblem(payload.answer.problem);
      return payload.answer.result;
    }
    if (job.finishedOn) {
      throw new ColdthreadError(`The workers gave up on the job: ${job.failedReason}`, { hint: "See their logs." });
    }
  }
}

async function waitForNextPoll(queue: JobQueue<JobType>, id: string, after: number): Promise<void> {
  const timer = setTimeout(() => queue.finishedHere.emit(id), Math.min(after, 1000));
  await once(queue.finishedHere, id);
  clearTimeout(timer);
}

/** The first call marks the job. Later calls withdraw it from the queue, unless a worker has taken it by then. */
async function askToStop(queue: JobQueue<JobType>, id: string, job: StoredJob): Promise<void> {
  if (job.progress !== STOP) await queue.call(job.updateProgress(STOP));
  else if (await queue.remove(id)) throw new ColdthreadError("The job was withdrawn from the queue");
}

function missingWorkerWarner(queue: JobQueue<JobType>, warn: WaitOptions<JobType>["warn"]): () => Promise<void> {
  let [checkedAt, present, refusalShown] = [performance.now() - LOOK_FOR_WORKERS_EVERY / 2, true, false];
  return async () => {
    if (!warn || performance.now() - checkedAt < LOOK_FOR_WORKERS_EVERY) return;
    checkedAt = performance.now();
    const before = present;
    // A managed Redis may refuse to list its clients, which must not end the wait.
    present = await queue.hasWorkers().catch(() => {
      if (!refusalShown) warn(`The queue at ${queue.backend.server} did not say whether a worker is running.`);
      refusalShown = true;
      return before;
    });
    if (before && !present)
      warn(
        `No worker is running on the queue at ${queue.backend.server}. Waiting for one: start \`coldthread worker\`.`,
      );
  };
}

function lostJobError({ backend }: JobQueue<JobType>): UnavailableError {
  return new UnavailableError(`The queue at ${backend.server} has lost the job, which may be partly done`, {
    hint: "Run `coldthread list` to see what was archived, then run it again.",
  });
}
