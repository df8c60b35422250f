// Judges whether the last scheduled sweep ran on time and left nothing due, for the Overview and the metrics alike.

import { cronTimes } from "../../workers/schedule.js";
import { counted } from "../base/text.js";
import { type Run, readLastRun, readRunThatMadeGood, sweepsOwedSince } from "../catalog/runs.js";
import { databaseTime, type Sql } from "../db/database.js";
import type { Settings } from "../settings/settings.js";
import { DAY, HOUR, MINUTE } from "../settings/units.js";

/** `none`: no sweep has ended, and none is overdue. */
export const SWEEP_STATES = ["ok", "none", "late", "partial", "paused", "failed", "missed"] as const;

export interface SweepHealth {
  state: (typeof SWEEP_STATES)[number];
  /** Null when nothing needs attention. */
  severity: "error" | "warning" | null;
  message: string;
  /** The last scheduled sweep, or a later one that did all its work. With no scheduled sweep, the last full one. */
  run: Run | null;
}

/** A worker takes a scheduled time up within seconds. A sweep from cron may take a while to show. */
const GRACE = { worker: MINUTE, cron: HOUR };

export async function judgeSweeps(sql: Sql, { schedule }: Pick<Settings, "schedule">): Promise<SweepHealth> {
  const scheduled = schedule && (await readLastRun(sql, "scheduled"));
  const run =
    (scheduled ? ((await readRunThatMadeGood(sql, scheduled)) ?? scheduled) : await readLastRun(sql, "full")) ?? null;
  const verdict = (state: SweepHealth["state"], severity: SweepHealth["severity"], message: string): SweepHealth => ({
    ...{ state, severity, message, run },
  });
  const sweep = `The last ${run?.slot ? "scheduled" : "full"} sweep`;
  if (run?.status === "failed") return verdict("failed", "error", `${sweep} failed: ${run.error}`);

  const now = (await databaseTime(sql)).getTime();
  const since = (await sweepsOwedSince(sql, Boolean(schedule))).getTime();
  const unfinished = schedule && (await readLastRun(sql, "unfinished"));
  // With no schedule, this assumes that something else runs a sweep each day.
  const next = schedule ? cronTimes(schedule.cron, schedule.timezone).next(since) : since + DAY;
  const due = unfinished ? (unfinished.waitingSince?.getTime() ?? now) : next;
  if (now - due > GRACE[schedule ? "worker" : "cron"]) {
    const time = `${new Date(due).toISOString().slice(0, 16).replace("T", " ")} UTC`;
    return schedule
      ? verdict("missed", "error", `No worker has run the sweep that was due at ${time}. Start one, or see its log.`)
      : verdict("missed", "warning", "No full sweep has run for over a day. Check what runs it, or set a schedule.");
  }
  if (!run) return verdict("none", null, "No sweep has run yet.");
  if (run.status === "paused")
    return verdict(
      "paused",
      "warning",
      `${sweep} met a pause, so threads may be due. A sweep after the pause does the rest.`,
    );
  if (run.status === "partial")
    return verdict(
      "partial",
      "warning",
      `${sweep} stopped early, and left threads due. The next carries on from there.`,
    );
  const leftDue = Number(run.totals?.leftDue ?? 0);
  if (leftDue > 0) {
    const threads = counted(leftDue, "thread");
    return verdict(
      "partial",
      "warning",
      `${sweep} had to skip ${threads} that may still be due. The next tries again.`,
    );
  }
  if (run.slot && Number(run.startedAt) - Number(run.slot) > HOUR)
    return verdict("late", "warning", `${sweep} left nothing due, but began over an hour late. Keep a worker running.`);
  return verdict("ok", null, `${sweep} left nothing due.`);
}
