import { z } from "zod";
import { count, failure, failures, page, threadState, threadStatus, time } from "./fields.js";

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

const pauseState = z.object({ since: time, by: z.string(), reason: z.string() }).nullable();

const plannedThread = z.object({
  schema: z.string(),
  threadId: z.string(),
  state: threadState,
  lastActivity: time.nullable(),
  action: z.enum(["archive", "keep"]),
  reason: z.string(),
  remove: z.enum(["whole", "history"]).nullable().describe("With `history`, its newest state stays in Postgres."),
  bytes: count.nullable(),
  diskBytes: count.nullable().describe("What it takes up in Postgres."),
  freedDiskBytes: count.nullable().describe("Of that, what would leave."),
});
export type PlannedThread = z.infer<typeof plannedThread>;

export const plan = page(plannedThread).extend({
  madeAt: time,
  asOf: time.describe("The next scheduled sweep, or `madeAt` if there is none."),
  threads: count,
  archive: count,
  keep: count,
  rows: count,
  bytes: count,
  remove: z.enum(["auto", "history", "whole"]).describe("The setting `policy.remove`."),
  trimmed: count.describe("Of `archive`, the threads whose newest state stays in Postgres."),
  diskBytes: count.describe("What the threads of `archive` take up in Postgres."),
  freedDiskBytes: count.describe("Of that, what would leave."),
  causes: z.record(z.string(), count),
  states: z.record(threadState, z.object({ archive: count, keep: count })),
  refusals: z.array(z.string()).describe("Why a sweep would not start now."),
  listed: count.describe("How many threads of this action the pages hold: the first 5,000 at most."),
});
export type Plan = z.infer<typeof plan>;

export const measurement = z.object({
  at: time,
  hotBytes: count.describe("The checkpoint tables on disk."),
  coldBytes: count.describe("Every archive, as stored."),
  sourceBytes: count.describe("Every archive's rows, uncompressed."),
  coldSourceBytes: count.describe("The rows that have left Postgres, uncompressed."),
  archives: count,
  verifiedArchives: count.describe("Read back whole within the last `verifiedWithinDays`, and sound."),
  verifiedWithinDays: count,
  threadsByStatus: z.record(threadStatus, count),
  threadsByState: z.record(threadState, z.object({ live: count, archived: count })),
  monthlySavings: count.describe("At the settings' prices."),
  currency: z.string(),
});
export type Measurement = z.infer<typeof measurement>;

export const attention = z.object({
  kind: z.enum(["damage", "paused", "sweep-failed", "sweep-overdue", "no-worker", "failed-jobs", "erasures-pending"]),
  severity: z.enum(["error", "warning"]),
  message: z.string(),
});
export type Attention = z.infer<typeof attention>;

export const overview = z.object({
  measured: measurement.nullable().describe("Taken in the background. Null until the first is done: ask again."),
  history: z.array(measurement.pick({ at: true, hotBytes: true, coldBytes: true })).describe("Oldest first."),
  lastSweep: run.nullable(),
  nextSweep: time.nullable(),
  pause: pauseState,
  holds: count,
  attention: z.array(attention),
});
export type Overview = z.infer<typeof overview>;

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
