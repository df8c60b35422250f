import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { counted, quoted } from "../../base/text.js";
import type { DrillReport, DrillRequest, Verdict } from "../../maintenance/drill.js";
import { examples, namedThreads, parseShare, type ThreadFlags, withThreadOptions } from "../options.js";
import { reportProblems, row } from "../output.js";
import { printResult, watched, withContext } from "../session.js";

const VERDICTS: Record<Verdict, string> = {
  identical: "identical",
  movedOn: "moved on",
  countsOnly: "counts only",
  different: "DIFFERENT",
  damaged: "DAMAGED",
};

export function addDrill(program: Command): void {
  withThreadOptions(program.command("drill").argument("[id...]", "thread ids; by default, threads that are still live"))
    .description("restore a sample into a scratch schema, compare it with the live rows, and remove it")
    .option("--sample <size>", "a share or a number of threads, such as 5% or 20 (default: 100)", parseSample)
    .addHelpText("after", examples("drill --sample 5%", "drill 1f0c2a", "archive --keep-rows && coldthread drill"))
    .action(async (ids: string[], flags: ThreadFlags & Pick<DrillRequest, "sample">, command: Command) => {
      const request = { ...(await namedThreads(flags, ids)), sample: flags.sample };
      const { drill } = await import("../../maintenance/drill.js");
      const report = await withContext(command, (context) =>
        watched("Drilling", (watch) => drill(context, request, watch)),
      );
      await printResult(command, report, describe);
      const faults = report.threads
        .filter(({ verdict }) => verdict === "different" || verdict === "damaged")
        .map(({ threadId, verdict, detail }) => {
          const differs = `Thread ${quoted(threadId)} differs from its archive (${detail}). If the application edited it, run \`coldthread archive --keep-rows\` and drill again.`;
          return { message: verdict === "damaged" ? detail : differs, code: "damaged", exitCode: 5, retryable: false };
        });
      if (!report.passed) process.exitCode = 1;
      reportProblems([...faults, ...report.failures]);
    });
}

function parseSample(text: string): DrillRequest["sample"] {
  if (text.endsWith("%")) return { share: parseShare(text) };
  if (/^[1-9]\d{0,8}$/.test(text)) return { count: Number(text) };
  throw new UsageError(`--sample cannot be ${quoted(text)}`, {
    hint: "Give a share, such as 5%, or a number of threads, such as 20.",
  });
}

function describe(report: DrillReport): string[] {
  const { threads, drilled, sampled, population, matchedRows, passed, different, damaged } = report;
  const withSchema = new Set(threads.map(({ schema }) => schema)).size > 1;
  const rows = threads.map(({ schema, threadId, verdict, detail }) => [
    VERDICTS[verdict],
    withSchema ? `${schema}: ${threadId}` : threadId,
    verdict === "damaged" ? "the archive cannot be restored" : detail,
  ]);
  const table = [["VERDICT", "THREAD", "DETAIL"], ...rows].map((cells) => row(cells, [11, 36]));
  const tally = Object.entries(VERDICTS)
    .filter(([verdict]) => report[verdict as Verdict] > 0)
    .map(([verdict, words]) => `${report[verdict as Verdict]} ${words.toLowerCase()}`);
  const outcome = passed ? "passed" : different + damaged > 0 ? "FAILED" : "is incomplete";
  return [
    ...(drilled > 0 ? [...table, ""] : []),
    `The drill ${outcome}: ${drilled} of ${counted(population, "thread")} drilled${drilled > 0 ? ` (${tally.join(", ")})` : ""}.`,
    ...(drilled < sampled ? [`${counted(sampled - drilled, "thread")} of the sample did not reach a verdict.`] : []),
    drilled > 0 && report.countsOnly === drilled
      ? "None had live rows to compare with. For that, run `coldthread archive --keep-rows` and drill again."
      : `${counted(matchedRows, "restored row")} equalled the live ones in every column.`,
    "The scratch schema is gone, and no live row was changed.",
  ];
}
