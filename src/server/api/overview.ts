import { z } from "zod";
import { count, threadState, threadStatus, time } from "./fields.js";
import { pause, standing } from "./pauses.js";
import { run } from "./sweeps.js";

export const measurement = z.object({
  at: time,
  hotBytes: count.describe("The checkpoint tables on disk."),
  reclaimableBytes: count
    .optional()
    .describe("About what `reclaim` would return to the disk. Older measurements lack it."),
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
  kind: z.enum([
    "damage",
    "paused",
    "cannot-sweep",
    "not-measured",
    "sweep-failed",
    "sweep-unfinished",
    "sweep-overdue",
    "no-worker",
    "failed-jobs",
    "erasures-pending",
  ]),
  severity: z.enum(["error", "warning"]),
  message: z.string(),
});
export type Attention = z.infer<typeof attention>;

export const overview = z.object({
  measured: measurement.nullable().describe("Taken in the background. Null until the first is done: ask again."),
  history: z.array(measurement.pick({ at: true, hotBytes: true, coldBytes: true })).describe("Oldest first."),
  lastSweep: run.nullable(),
  sweeps: z.object({
    state: z
      .enum(["ok", "none", "late", "partial", "paused", "failed", "missed"])
      .describe("`ok`: the last scheduled sweep ran on time and left nothing due. `none`: no sweep has ended yet."),
    message: z.string(),
    run: run.nullable().describe("The last scheduled sweep, or a later one that did all its work."),
  }),
  nextSweep: time.nullable(),
  pause: pause.nullable().describe("The oldest of `pauses`."),
  pauses: standing,
  holds: count,
  attention: z.array(attention),
});
export type Overview = z.infer<typeof overview>;
