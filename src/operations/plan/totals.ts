import { CAUSES, type Cause } from "../../policy/decide.js";
import type { Removal } from "../../policy/removal.js";
import { THREAD_STATES, type ThreadState } from "../../settings/settings.js";

/** `limit`: due, but left for a later run by `--limit`. */
export type PlanCause = Cause | "limit";

export interface PlannedThread {
  threadId: string;
  schema: string;
  state: ThreadState;
  lastActivity: Date | null;
  action: "archive" | "keep";
  reason: string;
  cause: PlanCause;
  /** All the rest are null for a thread that stays. */
  remove: Removal | null;
  /** Of what would leave Postgres. The others are of all that would be archived. */
  freedRows: number | null;
  freedDiskBytes: number | null;
  rows: number | null;
  bytes: number | null;
  diskBytes: number | null;
  retainUntil: Date | null;
}

export interface PlanTotals {
  threads: number;
  archive: number;
  keep: number;
  causes: Record<PlanCause, number>;
  states: Record<ThreadState, Record<PlannedThread["action"], number>>;
  /** Of the threads that go. `bytes` is as sent; `diskBytes` is as Postgres stores them, without indexes. */
  rows: number;
  bytes: number;
  diskBytes: number;
  /** Of those that go, the ones whose newest state stays. */
  trimmed: number;
  freedRows: number;
  freedDiskBytes: number;
}

export function noTotals(): PlanTotals {
  const causes = Object.fromEntries([...CAUSES, "limit"].map((cause) => [cause, 0])) as PlanTotals["causes"];
  const states = Object.fromEntries(
    THREAD_STATES.map((state) => [state, { archive: 0, keep: 0 }]),
  ) as PlanTotals["states"];
  return {
    threads: 0,
    archive: 0,
    keep: 0,
    causes,
    states,
    rows: 0,
    bytes: 0,
    diskBytes: 0,
    trimmed: 0,
    freedRows: 0,
    freedDiskBytes: 0,
  };
}

export function addThread(totals: PlanTotals, thread: PlannedThread): void {
  totals.threads++;
  totals[thread.action]++;
  totals.causes[thread.cause]++;
  totals.states[thread.state][thread.action]++;
  totals.trimmed += Number(thread.remove === "history");
  totals.freedRows += thread.freedRows ?? 0;
  totals.freedDiskBytes += thread.freedDiskBytes ?? 0;
  totals.rows += thread.rows ?? 0;
  totals.bytes += thread.bytes ?? 0;
  totals.diskBytes += thread.diskBytes ?? 0;
}
