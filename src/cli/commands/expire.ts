import type { Command } from "commander";
import { counted } from "../../base/text.js";
import type { ExpireOptions, ExpireReport } from "../../compliance/expire.js";
import { formatSize } from "../../settings/size.js";
import { parseTime } from "../../settings/time.js";
import { examples, namedThreads, type ThreadFlags, withThreadOptions } from "../options.js";
import { describeSkips, formatTime, print, reportProblems, row, unlabelledLines } from "../output.js";
import { printResult, wantsJson, watched, withContext } from "../session.js";

const WIDTHS = [9, 16, 10, 10];
const WHY_KEPT = {
  held: "under a legal hold",
  grace: "in the grace period",
  continued: "continued by a newer or live generation",
};

export function addExpire(program: Command): void {
  program
    .command("expire")
    .description("destroy archives past their date, if retention.thenDelete is set, and take up pending erasures")
    .option("--dry-run", "say what would happen, and change nothing")
    .option("--list", "also print each archive that is past its date; without --dry-run, the due ones still go")
    .addHelpText("after", examples("expire --dry-run --list", "expire"))
    .action(async ({ dryRun, list }: { dryRun?: boolean; list?: boolean }, command: Command) => {
      const { expire } = await import("../../compliance/expire.js");
      const json = wantsJson(command);
      let listed = 0;
      const onArchive: ExpireOptions["onArchive"] = async ({ schema, threadId, generation, retainUntil, verdict }) => {
        if (json) return print(JSON.stringify({ schema, threadId, generation, retainUntil, verdict }));
        if (listed++ === 0) await print(row(["VERDICT", "KEPT UNTIL (UTC)", "GENERATION", "SCHEMA", "THREAD"], WIDTHS));
        await print(row([verdict, formatTime(retainUntil), String(generation), schema, threadId], WIDTHS));
      };
      const report = await withContext(command, (context) =>
        watched("Expiring", ({ signal }) =>
          expire(context, { dryRun, signal, onArchive: list ? onArchive : undefined }),
        ),
      );
      if (!(list && json)) await printResult(command, report, describe);
      reportProblems(report.failures);
    });
}

export function addExtend(program: Command): void {
  withThreadOptions(program.command("extend").argument("[id...]", "thread ids"))
    .description("keep threads' archives until a later date; nothing shortens it again")
    .option("--all", "every archived thread")
    .requiredOption("--until <date>", "such as 2035-12-31, in UTC unless it has a zone")
    .requiredOption("--reason <text>", "why, for the journal")
    .addHelpText("after", examples('extend --where tenant=acme --until 2035-12-31 --reason "new contract"'))
    .action(
      async (
        ids: string[],
        flags: ThreadFlags & { all?: boolean; until: string; reason: string },
        command: Command,
      ) => {
        const { all, reason } = flags;
        const request = { ...(await namedThreads(flags, ids)), all, reason, until: parseTime(flags.until, "--until") };
        const { extend } = await import("../../compliance/extend.js");
        const report = await withContext(command, (context) =>
          watched("Extending", (watch) => extend(context, request, watch)),
        );
        await printResult(command, report, ({ extended, skipped, failed, until }) => [
          extended + skipped + failed === 0
            ? "No archived thread matches, so nothing was extended."
            : `Extended ${counted(extended, "thread")} until ${formatTime(until)} UTC.`,
          ...describeSkips(report),
          ...unlabelledLines(report.unlabelled, request.where),
        ]);
        reportProblems(report.failures);
      },
    );
}

function describe(report: ExpireReport): string[] {
  const { dryRun, thenDelete, due, expired, erasures } = report;
  const size = due > 0 ? ` (${formatSize(report.dueBytes)})` : "";
  const lines = [
    !thenDelete
      ? `Nothing expires, since retention.thenDelete is not set. With it, ${due > 0 ? counted(due, "archive") + size : "nothing"} would go now.`
      : dryRun
        ? `Would destroy ${counted(due, "archive")}${size}.`
        : `Destroyed ${counted(expired, "archive")}${expired === due ? size : ` of ${due}`}.`,
  ];
  if (report.newestStates > 0)
    lines.push(`  and, from Postgres, the newest state of ${counted(report.newestStates, "thread")}`);
  for (const cause of ["held", "grace", "continued"] as const) {
    if (report.kept[cause] > 0) lines.push(`  kept past the date, ${WHY_KEPT[cause]}: ${report.kept[cause]}`);
  }
  if (report.unlabelled > 0)
    lines.push(`  of those held, kept only because their labels are not known: ${report.unlabelled}`);
  if (erasures.done + erasures.pending > 0) {
    lines.push(
      `Pending erasures ${dryRun ? "ready" : "carried out"}: ${erasures.done}. Still blocked: ${erasures.pending}.`,
    );
  }
  return [...lines, ...describeSkips(report)];
}
