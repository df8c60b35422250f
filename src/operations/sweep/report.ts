import type { Problem } from "../../errors.js";
import type { Mode, Outcome } from "../batch/job.js";
import { addShortfall, noShortfall, type Shortfall } from "../results/outcomes.js";
import { type HealReport, noHealing } from "../upkeep/heal.js";
import type { DiskReport } from "./disk.js";

export interface SweepReport extends Shortfall, HealReport {
  mode: Mode;
  archived: number;
  /** Of those archived, the ones whose earlier archive was still right. */
  reused: number;
  /** Of those archived, the ones whose newest state stayed in Postgres. */
  trimmed: number;
  /** Of `sourceBytes`, what left Postgres. */
  freedBytes: number;
  /** Chats that the application had deleted since they were archived, and that are now forgotten. */
  forgotten: number;
  /** Threads that the policy did not choose. */
  kept: number;
  /** Held threads that had changed, and were copied again. */
  heldCopies: number;
  rows: number;
  sourceBytes: number;
  storedBytes: number;
  /** Objects of dead processes that were cleaned up. */
  leftovers: number;
  seconds: number;
  backedOffSeconds: number;
  /** Why it ended before the last thread. The next run carries on from there. */
  stopped: "limit" | "time" | "signal" | "error" | null;
  /** What ended it, if `stopped` is `error`. */
  error: Problem | null;
  /** Null if no row was deleted. */
  disk: DiskReport | null;
}

export function emptyReport(mode: Mode): SweepReport {
  return {
    mode,
    archived: 0,
    ...noShortfall(),
    ...{ reused: 0, kept: 0, heldCopies: 0, rows: 0, sourceBytes: 0, storedBytes: 0, leftovers: 0 },
    ...{ trimmed: 0, freedBytes: 0, forgotten: 0 },
    ...noHealing(),
    ...{ seconds: 0, backedOffSeconds: 0, stopped: null, error: null, disk: null },
  };
}

export function addOutcome(report: SweepReport, schema: string, outcome: Outcome): void {
  if (outcome.result !== "archived") {
    addShortfall(report, schema, outcome);
    return;
  }
  report.archived++;
  report.reused += Number(outcome.reused);
  report.trimmed += Number(outcome.trimmed);
  report.freedBytes += outcome.freedBytes;
  report.rows += outcome.rows;
  report.sourceBytes += outcome.sourceBytes;
  report.storedBytes += outcome.storedBytes;
}

export type SweepTotals = Omit<SweepReport, "skips" | "failures" | "error" | "healProblems">;

/** The report without anything that names a thread: for the history of runs and for webhooks. */
export function totalsOf(report: SweepReport): SweepTotals {
  const { skips: _skips, failures: _failures, error: _error, healProblems: _problems, ...totals } = report;
  return totals;
}

/** Null for a healthy sweep. Names no thread. */
export function troubleWith(report: SweepReport): string | null {
  return report.error?.message ?? (report.failed > 0 ? `${report.failed} of its threads failed` : null);
}
