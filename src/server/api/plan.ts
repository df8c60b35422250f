import { z } from "zod";
import { count, page, paging, threadState, time } from "./fields.js";

export const planRequest = z.strictObject({
  action: z
    .enum(["archive", "keep", "now", "later"])
    .default("archive")
    .describe("The threads to list. Those that the next sweep would `archive` are due `now`, or fall due `later`."),
  ...paging,
});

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

const duration = z.object({
  seconds: count,
  measured: z.object({ threads: count, bytes: count, seconds: count }).describe("The sweeps whose rate this assumes."),
});

const totals = z.object({
  asOf: time,
  threads: count,
  archive: count,
  keep: count,
  rows: count,
  bytes: count,
  trimmed: count.describe("Of `archive`, the threads whose newest state stays in Postgres."),
  diskBytes: count.describe("What the threads of `archive` take up in Postgres."),
  freedDiskBytes: count.describe("Of that, what would leave."),
  causes: z.record(z.string(), count),
  states: z.record(threadState, z.object({ archive: count, keep: count })),
  duration: duration.nullable().describe("How long it should take. Null with nothing due, or no sweep to go by."),
});

export const plan = page(plannedThread).extend({
  ...totals.shape,
  madeAt: time,
  asOf: time.describe("The time of the totals beside it: the next scheduled sweep, or `madeAt` if there is none."),
  scheduled: z.boolean(),
  stopAfter: count.nullable().describe("The seconds after which the scheduled sweep would stop."),
  now: totals.describe("What a sweep that started at `madeAt` would do."),
  remove: z.enum(["auto", "history", "whole"]).describe("The setting `policy.remove`."),
  reclaimableBytes: count.describe("About what `reclaim` would return to the disk now."),
  refusals: z.array(z.string()).describe("Why a sweep would not start now."),
  listed: count.describe("How many threads of this action the pages hold: the first 5,000 at most."),
});
export type Plan = z.infer<typeof plan>;
