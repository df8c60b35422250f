import type { JobTracker } from "../../workers/job-tracker.js";
import { cronTimes } from "../../workers/schedule.js";
import { counted } from "../base/text.js";
import { type Pause, readPause } from "../catalog/control.js";
import { countHolds } from "../catalog/holds.js";
import { countDamaged } from "../catalog/listing.js";
import { lastScheduledSweep, type Run, readRuns } from "../catalog/runs.js";
import { pendingErasures } from "../compliance/erase-pending.js";
import type { Context } from "../core/context.js";
import { databaseTime } from "../db/database.js";
import { readSizeHistory } from "../maintenance/stats-queries.js";
import { HOUR } from "../settings/duration.js";
import type { Attention } from "./api/work.js";
import type { Answer } from "./handlers/call.js";
import { nextSweep } from "./plans.js";
import type { Upkeep } from "./upkeep.js";

/** Apart from the figures, which `Upkeep` records, all of it comes from small tables and partial indexes. */
export async function overview(context: Context, upkeep: Upkeep, board: JobTracker): Promise<Answer<"overview">> {
  const { db, settings } = context;
  const measured = await upkeep.figures();
  const [lastSweep = null] = await readRuns(db, 1, { mode: "archive" });
  const pause = await readPause(db);
  return {
    measured: measured ? { at: measured.at, ...measured.figures, currency: settings.prices.currency } : null,
    history: await readSizeHistory(db, settings.schemas),
    lastSweep,
    nextSweep: await nextSweep(context),
    pause,
    holds: await countHolds(db, settings.schemas),
    attention: await needingAttention(context, board, lastSweep, pause),
  };
}

async function needingAttention(
  context: Context,
  board: JobTracker,
  lastSweep: Run | null,
  pause: Pause | null,
): Promise<Attention[]> {
  const found: Attention[] = [];
  const add = (kind: Attention["kind"], severity: Attention["severity"], message: string): void => {
    found.push({ kind, severity, message });
  };
  const damaged = await countDamaged(context.db);
  if (damaged > 0) add("damage", "error", `The last check found damage in ${counted(damaged, "archive")}.`);
  if (lastSweep?.outcome === "failed") add("sweep-failed", "error", `The last sweep failed: ${lastSweep.error}`);
  if (lastSweep?.outcome === "killed") add("sweep-failed", "warning", "The last sweep was cut short.");
  if (lastSweep?.outcome !== "running" && (await isSweepOverdue(context))) {
    add("sweep-overdue", "error", "A scheduled sweep is more than an hour late.");
  }
  if (pause) add("paused", "warning", `Deletion was paused by ${pause.by}: ${pause.reason}`);
  const hasWorkers = await board.hasWorkers().catch(() => undefined);
  if (hasWorkers === false) add("no-worker", "error", "No worker is running, so restores and sweeps are waiting.");
  const failed = (await board.failures(context)).filter(({ kind }) => kind === "restore").length;
  if (failed > 0) add("failed-jobs", "error", `${counted(failed, "thread")} could not be restored.`);
  const pending = Object.values(await pendingErasures(context)).flat().length;
  if (pending > 0) add("erasures-pending", "warning", `${counted(pending, "erasure")} could not be finished yet.`);
  return found;
}

async function isSweepOverdue({ db, settings: { schedule } }: Context): Promise<boolean> {
  const settled = schedule && (await lastScheduledSweep(db));
  if (!schedule || !settled) return false;
  const due = cronTimes(schedule.cron, schedule.timezone).next(settled.getTime());
  return (await databaseTime(db)).getTime() - due > HOUR;
}
