import type { Command } from "commander";
import { counted } from "../../base/text.js";
import type { RestoreReport, RestoreRequest } from "../../restore/restore.js";
import { formatSize } from "../../settings/size.js";
import type { SelectionFlags } from "../options.js";
import { examples, positiveInteger, selectionOf, withSelectionOptions } from "../options.js";
import { complain, describeSkips, reportProblems, unlabelledLines } from "../output.js";
import { printResult, watched, withContext } from "../session.js";

type RestoreFlags = SelectionFlags &
  Pick<RestoreRequest, "all" | "generation" | "toUrl" | "toSchema" | "as" | "evenIfForgotten"> & { queue?: boolean };

export function addRestore(program: Command): void {
  withSelectionOptions(program.command("restore").argument("[id...]", "thread ids"))
    .description("bring archived threads back into Postgres; their archives stay in the store")
    .option("--all", "every archived thread, except the forgotten")
    .option("--even-if-forgotten", "also chats that their users deleted")
    .option("--generation <n>", "this generation rather than the newest", positiveInteger("--generation"))
    .option("--to-url <url>", "into another database")
    .option("--to-schema <name>", "into another schema, which is created if need be")
    .option("--as <id>", "under another thread id")
    .option("--queue", "have the workers do it, and wait for them; they also wait out a thaw")
    .addHelpText("after", examples("restore 1f0c2a", "restore --all", "restore 1f0c2a --to-schema audit"))
    .action(async (ids: string[], flags: RestoreFlags, command: Command) => {
      const { all, generation, toUrl, toSchema, as, evenIfForgotten } = flags;
      const request: RestoreRequest = {
        ...(await selectionOf(flags, ids)),
        all,
        generation,
        toUrl,
        toSchema,
        as,
        evenIfForgotten,
      };
      const restore = flags.queue
        ? (await import("../../../workers/requests.js")).restoreOnQueue
        : (await import("../../restore/restore.js")).restore;
      const report = await withContext(command, (context) =>
        watched("Restoring", (watch) => restore(context, request, watch)),
      );
      await printResult(command, report, () => [
        ...describe(report),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      if (report.damaged > 0) {
        complain(
          `In ${counted(report.damaged, "thread")} a turn had already run without its history. Replay shows it.`,
        );
      }
      reportProblems(report.failures);
    });
}

function describe(report: RestoreReport): string[] {
  const { restored, rows, sourceBytes, skipped, failed } = report;
  const sizes = restored > 0 ? `: ${counted(rows, "row")}, ${formatSize(sourceBytes)}` : "";
  return [
    `Restored ${counted(restored, "thread")}${sizes}. Skipped: ${skipped}. Failed: ${failed}.`,
    ...describeSkips(report),
  ];
}
