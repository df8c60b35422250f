import { z } from "zod";
import { count, failure, failures, time } from "./fields.js";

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
      .object({ threads: count.describe("Restored or archived."), skipped: count, failed: count, failures })
      .nullable(),
    problem: failure.nullable().describe("Why it failed."),
  })
  .meta({ id: "Job" });
export type Job = z.infer<typeof job>;

export const restoration = z.object({
  schema: z.string(),
  threadId: z.string(),
  outcome: z.enum(["live", "restored", "queued"]).describe("`live`: there was nothing to do. `queued`: follow `job`."),
  job: job.nullable(),
});

export const run = z
  .object({
    id: count,
    mode: z.string(),
    actor: z.string(),
    slot: time.nullable().describe("The scheduled time that it stands for."),
    startedAt: time,
    finishedAt: time.nullable(),
    outcome: z.enum(["running", "killed", "done", "failed"]),
    totals: z
      .looseObject({
        ...{ archived: count, skipped: count, failed: count, sourceBytes: count, storedBytes: count },
        trimmed: count.describe("Of those archived, the ones whose newest state stayed in Postgres."),
        freedBytes: count.describe("Of `sourceBytes`, what left Postgres."),
      })
      .partial()
      .nullable(),
    error: z.string().nullable(),
  })
  .meta({ id: "Run" });
export type Run = z.infer<typeof run>;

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
