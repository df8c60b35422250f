// The commands `archive`, `trim`, `forget` and `runs`.
import { type Command, Option } from "commander";
import { UsageError } from "../../base/errors.js";
import { counted, HOW_TO_FREE_NEWEST_STATE, printable, quoted } from "../../base/text.js";
import type { FailureCause, Run } from "../../catalog/runs.js";
import { PACES } from "../../settings/settings.js";
import { formatDuration, formatSize, parseDuration } from "../../settings/units.js";
import type { DiskReport, SweepReport, ThreadsOfCause } from "../../sweep/report.js";
import type { ArchiveRequest } from "../../sweep/sweep.js";
import {
  type ChoiceFlags,
  examples,
  parseChoice,
  positiveInteger,
  removeOption,
  withChoiceOptions,
} from "../shared/flags.js";
import { describeSkips, formatRow, formatTime, print, printNotice, reportProblems } from "../shared/output.js";
import { printResult, wantsJson, withContext, withProgress } from "../shared/run-command.js";

interface SweepFlags extends ChoiceFlags {
  limit?: number;
  stopAfter?: string;
  pace?: ArchiveRequest["pace"];
  keepRows?: boolean;
  queue?: boolean;
}

export function addArchive(program: Command): void {
  sweepCommand(program, "archive")
    .description("archive the threads that the policy chooses, verify each upload, then delete their rows")
    .addOption(removeOption())
    .option("--keep-rows", "copy and verify, but delete nothing")
    .addHelpText(
      "after",
      examples("archive", "archive --keep-rows --limit 100", "archive --older-than 30d --where tenant=acme"),
    )
    .action((flags: SweepFlags, command: Command) => runSweep(flags.keepRows ? "copy" : "archive", flags, command));
}

export function addTrim(program: Command): void {
  sweepCommand(program, "trim")
    .description("archive each chosen thread, and leave only its newest state live")
    .addHelpText("after", examples("trim --older-than 1d", "trim --older-than 0s --include all --thread 1f0c2a"))
    .action((flags: SweepFlags, command: Command) => runSweep("trim", flags, command));
}

function sweepCommand(program: Command, name: string): Command {
  return withChoiceOptions(program.command(name))
    .option("--limit <count>", "take at most this many threads; the next run carries on", positiveInteger("--limit"))
    .option("--stop-after <duration>", "start no batch after this long; the next run carries on")
    .addOption(
      new Option("--pace <pace>", "gentle goes as fast as live reads stay fast (default: full)").choices(PACES),
    )
    .option("--queue", "have the workers do it, and wait for them")
    .addOption(new Option("--dry-run").hideHelp())
    .on("option:dry-run", () => {
      throw new UsageError(`${name} has no --dry-run`, {
        hint: "Run `coldthread plan`, which shows the threads that would be chosen and changes nothing.",
      });
    });
}

async function runSweep(mode: ArchiveRequest["mode"], flags: SweepFlags, command: Command): Promise<void> {
  const stopAfter = flags.stopAfter === undefined ? undefined : parseDuration(flags.stopAfter, "--stop-after");
  const request: ArchiveRequest = {
    mode,
    ...(await parseChoice(flags)),
    limit: flags.limit,
    stopAfter,
    pace: flags.pace,
  };
  const archive = flags.queue
    ? (await import("../../../workers/requests.js")).archiveOnQueue
    : (await import("../../sweep/sweep.js")).archive;
  const report = await withContext(command, (context) =>
    withProgress("Archiving", (watch) => archive(context, request, watch)),
  );
  await printResult(command, report, describeSweep);
  reportSweepProblems(report);
}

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
          HOW_TO_FREE_NEWEST_STATE,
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
    ...(repackWorthwhile
      ? ["That is over half of the tables: `coldthread reclaim` would give it back to the disk."]
      : []),
  ];
}

function reportSweepProblems({ error, failures, healProblems }: SweepReport): void {
  for (const { threadId, ...problem } of healProblems.slice(0, 10)) {
    const message = problem.cliMessage ?? problem.message;
    printNotice(message.includes(quoted(threadId)) ? message : `Thread ${quoted(threadId)}: ${message}`);
  }
  // What stopped the sweep is also why its last threads failed.
  reportProblems(error ? [error] : failures);
}

export function addForget(program: Command): void {
  program
    .command("forget")
    .argument("<id>", "the thread id")
    .description("the user deleted this chat: archive it now, and never restore it unasked")
    .addHelpText("after", examples("forget 1f0c2a", "forget --case TICKET-88 -- -odd-id"))
    .action(async (id: string, _flags: object, command: Command) => {
      const { forget } = await import("../../compliance/forget.js");
      await printResult(command, await withContext(command, (context) => forget(context, id)), ({ generation }) =>
        generation === null
          ? `Thread ${quoted(id)} is erased, since retention.onForget is erase.`
          : [
              `Thread ${quoted(id)} is forgotten, and kept in the store as generation ${generation}.`,
              "It can still be replayed. Only `coldthread restore --even-if-forgotten` brings it back.",
            ],
      );
    });
}

const RUN_HEADINGS = ["RUN", "STARTED", "TOOK", "MODE", "STATUS", "ARCHIVED", "SKIPPED", "FAILED", "SIZE", "BY"];
const RUN_WIDTHS = [-4, 16, -9, 7, 7, -8, -7, -6, -8];

export function addRuns(program: Command): void {
  program
    .command("runs")
    .argument("[run]", "one run's number, to see its failed threads by cause", positiveInteger("The run's number"))
    .description("list sweeps, newest first, also those that could not start")
    .option("--limit <count>", "at most this many (default: 20)", positiveInteger("--limit"))
    .addHelpText("after", examples("runs", "runs 42", "runs --limit 1 --json"))
    .action(async (id: number | undefined, flags: { limit?: number }, command: Command) => {
      const { runs, runWithThreads } = await import("../../maintenance/stats.js");
      const history = await withContext(command, async (context) =>
        id === undefined ? runs(context, flags.limit) : [await runWithThreads(context, id)],
      );
      if (wantsJson(command)) for (const run of history) await print(JSON.stringify(run));
      else if (history.length === 0) await print("No sweep has run yet.");
      else {
        const lines = history.flatMap((run) => [formatRow(runCells(run), RUN_WIDTHS), ...describeCauses(run)]);
        await print([formatRow(RUN_HEADINGS, RUN_WIDTHS), ...lines].join("\n"));
      }
    });
}

function describeCauses({ id, causes }: { id: number; causes: (FailureCause & Partial<ThreadsOfCause>)[] }): string[] {
  const lines = causes.flatMap(({ count, message, threads }) => [
    `      ${counted(count, "thread")}: ${message}`,
    ...(threads ?? []).map(({ schema, threadId }) => `        ${quoted(threadId)} in ${printable(schema)}`),
    ...(threads && threads.length < count ? [`        and ${count - threads.length} not on record`] : []),
  ]);
  return causes[0] && !causes[0].threads ? [...lines, `      \`coldthread runs ${id}\` names them.`] : lines;
}

function runCells({ id, startedAt, finishedAt, mode, status, totals, actor, slot, ...run }: Run): string[] {
  const total = (name: string, format: (value: number) => string): string =>
    typeof totals?.[name] === "number" ? format(totals[name]) : "-";
  // The lines below the row have the causes of failed threads.
  const error = run.causes.length > 0 && totals?.stopped !== "error" ? null : run.error;
  const note = [
    error ?? (totals?.stopped ? `stopped early (${totals.stopped})` : null),
    run.waitingSince ? "waiting for a worker" : run.retryAt && `next attempt at ${formatTime(run.retryAt)}`,
  ]
    .filter(Boolean)
    .join("; ");
  return [
    String(id),
    formatTime(startedAt),
    finishedAt ? formatDuration(finishedAt.getTime() - startedAt.getTime()) : "-",
    mode,
    status,
    ...["archived", "skipped", "failed"].map((name) => total(name, (count) => count.toLocaleString("en-US"))),
    total("sourceBytes", formatSize),
    `${actor}${slot ? ", on schedule" : ""}${note ? `: ${note}` : ""}`,
  ];
}
