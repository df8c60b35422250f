// The command `reclaim`.
import type { Command } from "commander";
import { counted } from "../../base/text.js";
import type { Watch } from "../../core/outcomes.js";
import type { ReclaimedTable, ReclaimReport, ReclaimWatch } from "../../reclaim/reclaim.js";
import { formatSize, parseSize } from "../../settings/units.js";
import { examples } from "../shared/flags.js";
import { formatRow, printNotice, reportProblems } from "../shared/output.js";
import { printResult, withContext, withProgress } from "../shared/run-command.js";

export function addReclaim(program: Command): void {
  program
    .command("reclaim")
    .description("return the tables' empty room to the disk with pg_repack, while the application runs")
    .option("--dry-run", "check, and say what it would return and need")
    .option("--free-disk <size>", "what is free on the server's disk, unless that is this machine's", (text) =>
      parseSize(text, "--free-disk"),
    )
    .addHelpText("after", examples("reclaim --dry-run", "reclaim --free-disk 40GB"))
    .action(async ({ dryRun, freeDisk }: { dryRun?: boolean; freeDisk?: number }, command: Command) => {
      const { reclaim } = await import("../../reclaim/reclaim.js");
      const report = await withContext(command, (context) =>
        withProgress("Megabytes copied", (watch) => reclaim(context, { dryRun, freeDisk }, withSteps(watch))),
      );
      await printResult(command, report, describeReclaim);
      reportProblems(report.tables.flatMap(({ problem }) => problem ?? []));
    });
}

/** One table can take hours, so each step also gets a line, which a log file keeps. */
function withSteps({ onProgress, signal }: Watch): ReclaimWatch {
  let shown = "";
  return {
    signal,
    onProgress({ table, step, done, total }) {
      const line = `${table}: ${step}`;
      if (line !== shown) printNotice(line);
      shown = line;
      onProgress?.({ done: Math.floor(done / 1e6), total: Math.ceil((total ?? 0) / 1e6), bytes: 0 });
    },
  };
}

function describeReclaim({ dryRun, bytesBefore, bytesAfter, tables, leftovers }: ReclaimReport): string[] {
  const earlier = `pg_repack's copy or log of ${leftovers.join(", ")}`;
  const lines = leftovers.length === 0 ? [] : [dryRun ? `There is ${earlier}.` : `Removed ${earlier}.`];
  if (tables.length === 0)
    return [...lines, `The tables take ${formatSize(bytesBefore)}, with no room worth returning.`];
  const width = Math.max(...tables.map(({ name }) => name.length));
  const rows = tables.map((table) =>
    formatRow([table.name, formatSize(table.bytesBefore), outcomeOf(table)], [width, -8]),
  );
  const returned = formatSize(Math.max(0, bytesBefore - bytesAfter));
  const sizes = `from ${formatSize(bytesBefore)} to ${formatSize(bytesAfter)}`;
  const left = tables.filter(({ result }) => result === "failed" || result === "stopped").length;
  return [
    ...lines,
    ...rows,
    dryRun
      ? `It would return about ${returned}, and take the tables ${sizes}.`
      : `Returned ${returned}: the tables went ${sizes}.`,
    ...(left > 0 ? [`That leaves out ${counted(left, "table")}.`] : []),
  ];
}

function outcomeOf({ result, bytesAfter, bytesNeeded }: ReclaimedTable): string {
  if (result === "planned") return `to about ${formatSize(bytesAfter)}, needing ${formatSize(bytesNeeded)} free`;
  return result === "reclaimed" ? `to ${formatSize(bytesAfter)}` : result;
}
