import type { DiskReport } from "../../operations/sweep/disk.js";
import type { SweepReport } from "../../operations/sweep/report.js";
import { formatSize } from "../../settings/size.js";
import { counted, FREES_THE_REST, quoted } from "../../text.js";
import { complain, describeSkips, reportProblems } from "../output.js";

const VERBS = { archive: "Archived", forget: "Archived", copy: "Copied and verified", trim: "Trimmed" };
const STOPS = { limit: "the limit", time: "its time limit", signal: "a signal" };
const NOTHING_DUE = "Nothing is due. `coldthread plan --all` says why, and --older-than replaces the policy's ages.";

export function describeSweep(report: SweepReport): string[] {
  const { mode, archived, rows, sourceBytes, storedBytes, kept, skipped, failed, healed, stopped, disk } = report;
  const sizes = `${counted(rows, "row")}, ${formatSize(sourceBytes)} stored as ${formatSize(storedBytes)}`;
  const { trimmed, freedBytes } = report;
  const ratio = `${(sourceBytes / storedBytes).toFixed(1)}×`;
  return [
    `${VERBS[mode]} ${counted(archived, "thread")} in ${report.seconds.toFixed(1)} s${archived > 0 ? `: ${sizes} (${ratio})` : ""}.`,
    `Kept by the policy: ${kept.toLocaleString("en-US")}. Skipped: ${skipped}. Failed: ${failed}.`,
    ...(kept > 0 && archived + skipped + failed === 0 && !stopped ? [NOTHING_DUE] : []),
    ...describeSkips(report),
    ...(mode === "archive" && trimmed > 0
      ? [
          `Removed ${counted(archived - trimmed, "thread")} whole and the history of ${trimmed.toLocaleString("en-US")}: ${formatSize(freedBytes)} of their ${formatSize(sourceBytes)}.`,
          FREES_THE_REST,
        ]
      : []),
    ...(report.forgotten > 0 ? [`Forgot ${counted(report.forgotten, "chat")} that the application had deleted.`] : []),
    ...(mode === "copy" ? ["No row was deleted."] : []),
    ...(healed > 0 ? [`Healed ${counted(healed, "thread")} that had been written to after archiving.`] : []),
    ...(stopped && stopped !== "error" ? [`Stopped at ${STOPS[stopped]}. The next run carries on from there.`] : []),
    ...(disk ? describeDisk(disk) : []),
  ];
}

function describeDisk({ returnedBytes, reusableBytes, vacuum, repackWorthwhile }: DiskReport): string[] {
  const when = {
    done: "is now free for new rows",
    off: "is free for new rows once autovacuum has run",
    failed: "is free for new rows once autovacuum has run (the vacuum did not finish)",
    "not permitted": "is free for new rows once autovacuum has run (this role may not vacuum the tables)",
  }[vacuum];
  return [
    `Disk returned: ${formatSize(returnedBytes)}. About ${formatSize(reusableBytes)} inside the tables ${when}.`,
    ...(repackWorthwhile ? ["That is over half of the tables: pg_repack would give it back to the disk."] : []),
  ];
}

export function reportSweepProblems({ error, failures, healProblems }: SweepReport): void {
  for (const { threadId, ...problem } of healProblems.slice(0, 10)) {
    const message = problem.cliMessage ?? problem.message;
    complain(message.includes(quoted(threadId)) ? message : `Thread ${quoted(threadId)}: ${message}`);
  }
  // What stopped the sweep is also why its last threads failed.
  reportProblems(error ? [error] : failures);
}
