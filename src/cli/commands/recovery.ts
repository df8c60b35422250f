// The commands `restore`, `rebuild` and `reindex`.
import type { Command } from "commander";
import { counted, printable, quoted } from "../../base/text.js";
import type { ReindexReport } from "../../core/reindex.js";

import type { RebuildReport, RebuildRequest } from "../../rebuild/report.js";
import type { RestoreReport, RestoreRequest } from "../../restore/restore.js";
import { formatSize } from "../../settings/units.js";
import {
  examples,
  parseSelection,
  positiveInteger,
  type SelectionFlags,
  withSelectionOptions,
} from "../shared/flags.js";
import { describeSkips, printNotice, reportProblems, unlabelledLines } from "../shared/output.js";
import { printResult, withContext, withProgress } from "../shared/run-command.js";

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
        ...(await parseSelection(flags, ids)),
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
        withProgress("Restoring", (watch) => restore(context, request, watch)),
      );
      await printResult(command, report, () => [
        ...describeRestore(report),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      if (report.damaged > 0) {
        printNotice(
          `In ${counted(report.damaged, "thread")} a turn had already run without its history. Replay shows it.`,
        );
      }
      reportProblems(report.failures);
    });
}

function describeRestore(report: RestoreReport): string[] {
  const { restored, rows, sourceBytes, skipped, failed } = report;
  const sizes = restored > 0 ? `: ${counted(rows, "row")}, ${formatSize(sourceBytes)}` : "";
  return [
    `Restored ${counted(restored, "thread")}${sizes}. Skipped: ${skipped}. Failed: ${failed}.`,
    ...describeSkips(report),
  ];
}

const NOTICES_SHOWN = 10;

export function addRebuild(program: Command): void {
  program
    .command("rebuild")
    .description("recreate the catalog from the store, or catch up with it, and make this database its owner")
    .option("--partial", "put the catalog into service even if some archives are cold or out of reach")
    .option(
      "--accept-fork",
      "another database that used the store was the real one: carry out its erasures and releases, and merge its turns",
    )
    .addHelpText("after", examples("rebuild", "rebuild --store file:///mnt/copy-of-the-bucket"))
    .action(async ({ partial, acceptFork }: RebuildRequest, command: Command) => {
      const { rebuild } = await import("../../rebuild/rebuild.js");
      const report = await withContext(command, (context) =>
        withProgress("Rebuilding", (watch) => rebuild(context, { partial, acceptFork }, watch)),
      );
      await printResult(command, report, describeRebuild);
      reportProblems(report.problems);
    });
}

export function addReindex(program: Command): void {
  program
    .command("reindex")
    .argument("[key...]", "label keys; by default, those of the settings")
    .description(
      "label what is already there: read archives for new keys, and record what `labels` in the settings gives",
    )
    .addHelpText("after", examples("reindex", "reindex user_id"))
    .action(async (keys: string[], _flags: object, command: Command) => {
      const { reindex } = await import("../../core/reindex.js");
      const { labelKeys } = await import("../../policy/labels.js");
      await withContext(command, async (context) => {
        const request = { keys: keys.length > 0 ? keys : undefined };
        const report = await withProgress("Indexing", (watch) => reindex(context, request, watch));
        await printResult(command, report, describeReindex);
        for (const key of report.keys.filter((key) => !labelKeys(context.settings).includes(key))) {
          printNotice(
            `Add ${quoted(key)} to \`index\` in the settings, or new archives and a rebuilt catalog will lack it.`,
          );
        }
        reportProblems(report.failures);
      });
    });
}

function describeRebuild(report: RebuildReport): string[] {
  const { store, archives, adopted, storedBytes, notices } = report;
  const counts = {
    "Threads whose rows were behind their archive, and were given the rest": report.merged,
    "Threads that forked, and were not merged": report.forked,
    "Erased threads whose rows had come back, and were erased again": report.erasedAgain,
    "Records that the store had lost, and that were written again": report.rewritten,
    "Threads that only another database erased, or meant to": report.fork?.erasures ?? 0,
    "Holds that only another database released, and that stay": report.fork?.releases ?? 0,
    "Chats that only another database forgot": report.fork?.deletions ?? 0,
    "Archives that another database made of this one's threads, kept apart": report.fork?.archives ?? 0,
    "Archives read for further labels": report.reindexed,
    "Journal entries brought back": report.journal?.recovered ?? 0,
    "Uploads that were never committed, left for a later sweep to remove": report.leftovers,
    "Foreign objects, left alone": report.foreign,
    "Damaged or missing": report.damaged,
    "In cold storage": report.cold,
    "Could not be read or written": report.failed,
  };
  return [
    `Found ${counted(archives, "archive")} in ${printable(store)}, and added ${adopted.toLocaleString("en-US")} ` +
      `to the catalog${adopted > 0 ? ` (${formatSize(storedBytes)})` : ""}.`,
    ...Object.entries(counts).flatMap(([label, count]) =>
      count > 0 ? `${label}: ${count.toLocaleString("en-US")}.` : [],
    ),
    ...notices.slice(0, NOTICES_SHOWN).map((notice) => `  ${notice}`),
    ...(notices.length > NOTICES_SHOWN ? ["  Add --json to list more."] : []),
    ...(report.saltLost ? ["No copy of coldthread.json was left, so the store has a new one, with a new salt."] : []),
    ...(report.tookOver ? ["This database now owns the store. Any other that uses it will be refused."] : []),
    ...(report.inService
      ? []
      : [
          "The catalog is not whole yet, so sweeps are refused. Run this again, or add --partial to do without the rest.",
        ]),
  ];
}

function describeReindex({ keys, indexed, labelled, storedBytes, failed }: ReindexReport): string[] {
  const names = keys.map((key) => quoted(key)).join(", ");
  return [
    indexed + failed === 0
      ? `No archive was missing ${names} in the index.`
      : `Indexed ${counted(indexed, "archive")} (${formatSize(storedBytes)}) by ${names}. Failed: ${failed}.`,
    ...(labelled > 0 ? [`Recorded the labels of ${counted(labelled, "live thread")}.`] : []),
  ];
}
