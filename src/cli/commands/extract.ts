import { type Command, Option } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { ExtractReport, ExtractRequest } from "../../extract/extract.js";
import { formatSize } from "../../settings/units.js";
import { examples, parseSelection, type SelectionFlags, withSelectionOptions } from "../shared/flags.js";
import { reportProblems, unlabelledLines } from "../shared/output.js";
import { printResult, withContext, withProgress } from "../shared/run-command.js";

type ExtractFlags = SelectionFlags & Pick<ExtractRequest, "out" | "format">;

export function addExtract(program: Command): void {
  withSelectionOptions(program.command("extract").argument("[id...]", "thread ids, live or archived"))
    .description("write threads, messages and tool calls as tables for DuckDB, Athena or Spark")
    .requiredOption("--out <folder>", "a new or empty folder, or an earlier extract to bring up to date")
    .addOption(new Option("--format <name>", "of a new extract (default: parquet)").choices(["parquet", "jsonl"]))
    .addHelpText("after", examples("extract --out chats", "extract --since 2026-01-01 --format jsonl --out 2026"))
    .action(async (ids: string[], flags: ExtractFlags, command: Command) => {
      const { extract } = await import("../../extract/extract.js");
      const request = { ...(await parseSelection(flags, ids)), out: flags.out, format: flags.format };
      const report = await withContext(command, (context) =>
        withProgress("Extracting", (watch) => extract(context, request, watch)),
      );
      await printResult(command, { ...report, out: flags.out }, (result) => [
        ...describeExtract(result),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      reportProblems(report.failures);
      // The folder has been changed, so no one thread's code, such as 2 or 4, may say that the run was refused.
      if (report.failed > 0) process.exitCode = 1;
    });
}

function describeExtract(report: ExtractReport & { out: string }): string[] {
  const { out, threads, messages, toolCalls, bytes, read, removed, incomplete, failed, finished } = report;
  const rows = `${counted(threads, "thread")}, ${counted(messages, "message")} and ${counted(toolCalls, "tool call")}`;
  return [
    `${quoted(out)} has ${rows} (${formatSize(bytes)}).`,
    `This run read ${counted(read, "thread")}${removed > 0 ? `, and removed ${counted(removed, "thread")}` : ""}.`,
    ...(failed > 0 ? [`${counted(failed, "thread")} could not be read. The next run tries again.`] : []),
    ...(incomplete > 0 ? [`Threads that are not complete, and say why in threads.reasons: ${incomplete}.`] : []),
    ...(finished ? [] : ["It stopped early, so the extract is not up to date. Run it again to carry on."]),
  ];
}
