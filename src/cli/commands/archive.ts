import { type Command, Option } from "commander";
import { UsageError } from "../../errors.js";
import type { ArchiveRequest } from "../../operations/archive.js";
import { parseDuration } from "../../settings/duration.js";
import { PACES } from "../../settings/settings.js";
import { type ChoiceFlags, choiceOf, examples, positiveInteger, removeOption, withChoiceOptions } from "../options.js";
import { printResult, watched, withContext } from "../session.js";
import { describeSweep, reportSweepProblems } from "../views/sweep.js";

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
    .action((flags: SweepFlags, command: Command) => sweep(flags.keepRows ? "copy" : "archive", flags, command));
}

export function addTrim(program: Command): void {
  sweepCommand(program, "trim")
    .description("archive each chosen thread, and leave only its newest state live")
    .addHelpText("after", examples("trim --older-than 1d", "trim --older-than 0s --include all --thread 1f0c2a"))
    .action((flags: SweepFlags, command: Command) => sweep("trim", flags, command));
}

function sweepCommand(program: Command, name: string): Command {
  return withChoiceOptions(program.command(name))
    .option("--limit <count>", "take at most this many threads; the next run carries on", positiveInteger("--limit"))
    .option("--stop-after <duration>", "start no batch after this long; the next run carries on")
    .addOption(
      new Option("--pace <pace>", "gentle takes one batch at a time and rests between them (default: full)").choices(
        PACES,
      ),
    )
    .option("--queue", "have the workers do it, and wait for them")
    .addOption(new Option("--dry-run").hideHelp())
    .on("option:dry-run", () => {
      throw new UsageError(`${name} has no --dry-run`, {
        hint: "Run `coldthread plan`, which shows the threads that would be chosen and changes nothing.",
      });
    });
}

async function sweep(mode: ArchiveRequest["mode"], flags: SweepFlags, command: Command): Promise<void> {
  const stopAfter = flags.stopAfter === undefined ? undefined : parseDuration(flags.stopAfter, "--stop-after");
  const request: ArchiveRequest = { mode, ...(await choiceOf(flags)), limit: flags.limit, stopAfter, pace: flags.pace };
  const archive = flags.queue
    ? (await import("../../../workers/requests.js")).archiveOnQueue
    : (await import("../../operations/archive.js")).archive;
  const report = await withContext(command, (context) =>
    watched("Archiving", (watch) => archive(context, request, watch)),
  );
  await printResult(command, report, describeSweep);
  reportSweepProblems(report);
}
