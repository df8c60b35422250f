import type { ArchiveOutcome } from "../archive/batch.js";
import { type Problem, toProblem } from "../base/errors.js";
import { printable, quoted } from "../base/text.js";
import { PausedError } from "../catalog/control.js";
import type { ThreadName } from "../catalog/journal.js";
import type { FailureCause } from "../catalog/runs.js";
import type { Layout } from "../checkpoints/layout.js";
import { bytesOnDisk, estimateLiveBytes, readTableSizes, type TableSize } from "../checkpoints/measure.js";
import { redactThreadId } from "../compliance/erase-thread.js";
import type { Context } from "../core/context.js";
import type { ArchiveMode } from "../core/decide-threads.js";
import {
  addUnfinishedThread,
  type Failed,
  MAX_LISTED,
  noUnfinishedThreads,
  type UnfinishedThreads,
} from "../core/outcomes.js";
import { qualified } from "../db/database.js";
import { emptyHealReport, type HealReport } from "../restore/heal.js";

export interface SweepReport extends UnfinishedThreads, HealReport {
  mode: ArchiveMode;
  archived: number;
  /** Of those archived, the ones whose earlier archive was still right. */
  reused: number;
  /** Of those archived, the ones whose newest state stayed in Postgres. */
  trimmed: number;
  /** Of `sourceBytes`, what left Postgres. */
  freedBytes: number;
  /** Threads that the application had deleted since they were archived, and that are now forgotten. */
  forgotten: number;
  /** Threads that the policy did not choose. */
  kept: number;
  /** Of those skipped, the ones that may still be due, such as one whose rows were locked. */
  leftDue: number;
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
  /** Whether that was a pause. */
  paused: boolean;
  /** The failed threads by cause, the largest first. */
  causes: ThreadsOfCause[];
  /** Null if no row was deleted. */
  disk: DiskReport | null;
}

export interface ThreadsOfCause extends FailureCause {
  /** The first `MAX_LISTED`. */
  threads: ThreadName[];
}

export type SweepTotals = Omit<SweepReport, "skips" | "failures" | "error" | "healProblems" | "causes"> & {
  causes: FailureCause[];
};

const MOST_CAUSES = 20;
const OTHER_CAUSES = { code: "failed", retryable: false, message: "Other causes. Mend those above, and run it again." };

/** Deleting rows frees no disk. This says what did come back, and what only became reusable. */
export interface DiskReport {
  bytesBefore: number;
  bytesAfter: number;
  /** Given back to the operating system. */
  returnedBytes: number;
  /** An estimate of the room inside the tables' files, from this sweep and earlier ones. Indexes are not counted. */
  reusableBytes: number;
  vacuum: "done" | "off" | "not permitted" | "failed";
  repackWorthwhile: boolean;
}

export function emptyReport(mode: ArchiveMode): SweepReport {
  return {
    mode,
    archived: 0,
    ...noUnfinishedThreads(),
    ...{ reused: 0, kept: 0, heldCopies: 0, rows: 0, sourceBytes: 0, storedBytes: 0, leftovers: 0 },
    ...{ trimmed: 0, freedBytes: 0, forgotten: 0, leftDue: 0 },
    ...emptyHealReport(),
    ...{ seconds: 0, backedOffSeconds: 0, stopped: null, error: null, disk: null },
    ...{ paused: false, causes: [] },
  };
}

export function addOutcome(report: SweepReport, schema: string, outcome: ArchiveOutcome): void {
  if (outcome.result !== "archived") {
    addUnfinishedThread(report, schema, outcome);
    if (outcome.result === "failed") addToCause(report.causes, schema, outcome);
    else if (outcome.leftDue) report.leftDue++;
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

/** Keeps the first error. */
export function stopForError(report: SweepReport, error: unknown): void {
  if (!report.error) Object.assign(report, { error: toProblem(error), paused: error instanceof PausedError });
}

function addToCause(causes: ThreadsOfCause[], schema: string, { threadId, problem }: Failed): void {
  const own = { code: problem.code, retryable: problem.retryable, message: describeCause(problem, [threadId]) };
  const find = ({ message }: { message: string }): ThreadsOfCause | undefined =>
    causes.find((each) => each.message === message);
  const kind = find(own) || causes.length < MOST_CAUSES ? own : OTHER_CAUSES;
  const cause = find(kind) ?? { ...kind, count: 0, threads: [] };
  if (cause.count === 0) causes.push(cause);
  if (cause.count++ < MAX_LISTED) cause.threads.push({ schema, threadId });
  causes.sort((a, b) => b.count - a.count);
}

/** A problem's cause and next step, without the threads' ids or their objects' keys. */
export function describeCause({ code, message }: Problem, threadIds: string[]): string {
  let cause = message.replace(/threads\/[0-9a-f]{2}\/[\w/.-]*\w/g, "an archive");
  for (const id of threadIds) {
    cause = cause.replaceAll(quoted(id), "[thread]");
    // Others' words, such as a trigger's, may name it without quotes.
    if ((code === "failed" || code === "unexpected") && cause.includes(id)) cause = redactThreadId(cause, id);
  }
  const nextStep = code === "unexpected" ? ". Run `coldthread doctor`, then run it again." : "";
  return printable(cause).replace(/\p{Cs}/gu, "\ufffd") + nextStep;
}

/** The report without anything that names a thread: for the history of runs and for webhooks. */
export function totalsOf(report: SweepReport): SweepTotals {
  const { skips: _skips, failures: _failures, error: _error, healProblems: _problems, ...totals } = report;
  return { ...totals, causes: totals.causes.map(({ threads: _threads, ...cause }) => cause) };
}

/** Below a gigabyte, or half of the tables, new rows will soon fill the room anyway. */
export function isRepackWorthwhile(reusableBytes: number, tableBytes: number): boolean {
  return reusableBytes > 1e9 && reusableBytes > tableBytes / 2;
}

export function measureTables({ db }: Context, layouts: Layout[]): Promise<TableSize[]> {
  return db.transaction(async (tx) => {
    const sizes: TableSize[] = [];
    for (const layout of layouts) sizes.push(...(await readTableSizes(tx, layout)));
    return sizes;
  });
}

/** Vacuums if the settings ask for it, and compares the tables with how they were. */
export async function vacuumAndMeasure(context: Context, layouts: Layout[], before: TableSize[]): Promise<DiskReport> {
  const vacuum = await vacuumTables(context, before);
  const after = await measureTables(context, layouts);
  let liveBytes = 0;
  for (const layout of layouts) liveBytes += await context.db.transaction((tx) => estimateLiveBytes(tx, layout));
  const [bytesBefore, bytesAfter] = [bytesOnDisk(before), bytesOnDisk(after)];
  const tableBytes = after.reduce((sum, size) => sum + size.tableBytes, 0);
  const returnedBytes = Math.max(0, bytesBefore - bytesAfter);
  const reusableBytes = Math.max(0, tableBytes - liveBytes);
  const repackWorthwhile = isRepackWorthwhile(reusableBytes, tableBytes);
  return { bytesBefore, bytesAfter, returnedBytes, reusableBytes, vacuum, repackWorthwhile };
}

async function vacuumTables({ db, log, settings }: Context, tables: TableSize[]): Promise<DiskReport["vacuum"]> {
  if (!settings.afterSweep.vacuum) return "off";
  // Postgres would skip another's table with a mere warning.
  const names = tables.filter(({ mayVacuum }) => mayVacuum).map(({ schema, table }) => qualified(schema, table));
  try {
    if (names.length > 0) await db.query(`vacuum (analyze, skip_locked) ${names.join(", ")}`);
    return names.length === tables.length ? "done" : "not permitted";
  } catch (error) {
    log.warn({ error: toProblem(error).message }, "The vacuum did not finish");
    return "failed";
  }
}
