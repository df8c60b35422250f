import { z } from "zod";
import { count, failure, failures, time } from "./fields.js";

const cause = failure.extend({ count: count.describe("Threads that failed for it.") });
const thread = z.object({ schema: z.string(), threadId: z.string() });

export const run = z
  .object({
    id: count,
    jobId: z.string().describe("Its job, which has the failed threads, and can be retried."),
    mode: z.string(),
    actor: z.string(),
    slot: time.nullable().describe("The scheduled time that it stands for."),
    full: z.boolean().describe("It archives from all threads, and was not interrupted by hand."),
    asked: z
      .object({
        ...{ limit: count, stopAfter: count, olderThan: count, threads: count.describe("How many were named.") },
        labelled: z.boolean().describe("It was narrowed by a label."),
      })
      .partial()
      .nullable()
      .describe("Times are in milliseconds."),
    startedAt: time,
    finishedAt: time.nullable(),
    status: z.enum(["running", "done", "partial", "paused", "failed"]),
    outcome: z.enum(["running", "killed", "done", "failed"]).describe("A coarser `status`."),
    waitingSince: time.nullable().describe("Since when it has been due with no worker."),
    retryAt: time.nullable().describe("When the workers try again, after an attempt that failed."),
    canRetry: z.boolean(),
    totals: z
      .looseObject({
        ...{ archived: count, kept: count, skipped: count, failed: count, sourceBytes: count, storedBytes: count },
        trimmed: count.describe("Of those archived, the ones whose newest state stayed in Postgres."),
        freedBytes: count.describe("Of `sourceBytes`, what left Postgres."),
        stopped: z.enum(["limit", "time", "signal", "error"]).nullable().describe("Why it ended early."),
      })
      .partial()
      .nullable()
      .describe("Null if it never started."),
    causes: z.array(cause).describe("The largest first."),
    error: z.string().nullable(),
  })
  .meta({ id: "Run" });
export type Run = z.infer<typeof run>;

export const job = z
  .object({
    id: z.string(),
    kind: z.enum(["restore", "sweep"]),
    status: z.enum(["waiting", "running", "thawing", "done", "failed"]),
    actor: z.string(),
    schema: z.string().nullable(),
    threadId: z.string().nullable().describe("For the restore of one thread."),
    createdAt: time,
    finishedAt: time.nullable(),
    progress: z.object({ done: count, total: count.nullable(), bytes: count }).nullable(),
    result: z
      .object({
        threads: count.describe("Restored or archived."),
        skipped: count,
        failed: count,
        failures,
        skips: z.array(thread.extend({ reason: z.string() })),
      })
      .nullable(),
    problem: failure.nullable().describe("Why it failed, or why its last attempt did."),
    run: run.nullable().describe("For a sweep. A `partial` run's job is `done`, and a `paused` one's is `failed`."),
    causes: z.array(cause.extend({ threads: z.array(thread).describe("The first 100, for 30 days.") })),
  })
  .meta({ id: "Job" });
export type Job = z.infer<typeof job>;

export const restoration = z.object({
  schema: z.string(),
  threadId: z.string(),
  outcome: z.enum(["live", "restored", "queued"]).describe("`live`: there was nothing to do. `queued`: follow `job`."),
  job: job.nullable(),
});

const notTaken = z.null("is not taken here: this route sweeps by the policy").optional();
/** A webhook's own fields are ignored, but whoever sends one of these expects another sweep than it would get. */
export const refusedSweepFields = {
  dryRun: notTaken,
  keepRows: notTaken,
  threadId: notTaken,
  threadIds: notTaken,
  where: notTaken,
  olderThan: notTaken,
  include: notTaken,
  limit: notTaken,
};
