import { resolve } from "node:path";
import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import { describePeriod, formatTotals, type Report } from "../../compliance/report.js";
import { writingTo } from "../files.js";
import { examples, type PeriodFlags, periodOf, withPeriodOptions } from "../options.js";
import { row } from "../output.js";
import { printResult, withContext } from "../session.js";
import { reportVerdict } from "./journal.js";

interface ReportFlags extends PeriodFlags {
  html?: string;
  csv?: string;
}

export function addReport(program: Command): void {
  withPeriodOptions(program.command("report"))
    .description("sum up a period for an auditor: what was archived, verified, read, held, erased and is overdue")
    .option("--html <file>", "write one self-contained page, for reading or printing")
    .option("--csv <file>", "write every line, safe to open in a spreadsheet")
    .addHelpText("after", examples("report --since 2026-01-01 --until 2026-04-01 --html q1.html --csv q1.csv"))
    .action(async (flags: ReportFlags, command: Command) => {
      const period = periodOf(flags);
      if (flags.html && flags.csv && resolve(flags.html) === resolve(flags.csv)) {
        throw new UsageError("--html and --csv name the same file", { hint: "Give each its own." });
      }
      const [{ report }, { renderReport }, { AttachedCsv, CSV_HEADER, csvRow }] = await Promise.all([
        import("../../compliance/report.js"),
        import("../../compliance/report-files.js"),
        import("../../compliance/report-files.js"),
      ]);
      const result = await writingTo(flags.html, (html) =>
        writingTo(flags.csv, async (csv) => {
          await csv?.(CSV_HEADER);
          const attached = new AttachedCsv();
          const result = await withContext(command, (context) =>
            report(context, period, (line) => {
              if (html) attached.add(line);
              return csv?.(csvRow(line));
            }),
          );
          await html?.(renderReport(result, attached.text));
          return result;
        }),
      );
      await printResult(command, result, () => describe(result, flags));
      reportVerdict(result.journal);
    });
}

function describe(report: Report, { html, csv }: ReportFlags): string[] {
  const files = [html, csv].flatMap((file) => (file ? quoted(file) : []));
  return [
    describePeriod(report),
    describeJournal(report),
    ...formatTotals(report).map(([label, count]) => row([count, label], [-9])),
    files.length > 0
      ? `Wrote ${files.join(" and ")}.`
      : "Add --html FILE or --csv FILE for the lines behind the figures.",
  ];
}

function describeJournal({ journal }: Report): string {
  if (journal.sound) return "The journal is sound.";
  if (journal.faults.length > 0) return "The journal is damaged, so these figures may be wrong.";
  return "The journal is not fully checked, so these figures may be incomplete.";
}
