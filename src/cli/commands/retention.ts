// The commands `hold`, `expire` and `extend`.
import type { Command } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { Hold } from "../../catalog/holds.js";
import type { ExpireOptions, ExpireReport } from "../../compliance/expire.js";
import type { HoldReport, HoldRequest, ReleaseReport } from "../../compliance/hold.js";
import { formatSize, parseTime } from "../../settings/units.js";
import { describeWhere } from "../../settings/where.js";
import {
  examples,
  parseSelection,
  readNamedThreads,
  type SelectionFlags,
  type ThreadFlags,
  withSelectionOptions,
  withThreadOptions,
} from "../shared/flags.js";
import { describeSkips, formatRow, formatTime, print, reportProblems, unlabelledLines } from "../shared/output.js";
import { type GlobalFlags, printResult, wantsJson, withContext, withProgress } from "../shared/run-command.js";

type HoldFlags = SelectionFlags & { reason: string };

const HOLD_WIDTHS = [36, 16, 16, 14];
const importHolds = (): Promise<typeof import("../../compliance/hold.js")> => import("../../compliance/hold.js");

export function addHold(program: Command): void {
  const hold = program
    .command("hold")
    .description("legal holds: a held thread is not erased, expired, trimmed or archived")
    .addHelpText("after", examples('hold add 1f0c2a --case LIT-12 --reason "court order"', "hold list"));
  const holdSubcommand = (name: string): Command =>
    withSelectionOptions(hold.command(name).argument("[id...]", "thread ids")).requiredOption(
      "--reason <text>",
      "why, for the journal",
    );

  holdSubcommand("add")
    .description("hold threads for a --case; --where alone also covers future threads")
    .addHelpText(
      "after",
      examples(
        'hold add 1f0c2a --case LIT-12 --reason "court order"',
        'hold add --where user_id=u42 --case LIT-12 --reason "court order"',
      ),
    )
    .action(async (ids: string[], flags: HoldFlags, command: Command) => {
      const request = await parseHoldRequest(ids, flags, command);
      const report = await withContext(command, async (context) => (await importHolds()).placeHold(context, request));
      await printResult(command, report, () => [
        ...describePlacing(report),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      reportProblems(report.failures);
    });

  holdSubcommand("release")
    .description("release one --case's hold on threads, or on a --where filter")
    .addHelpText("after", examples('hold release 1f0c2a --case LIT-12 --reason "settled"'))
    .action(async (ids: string[], flags: HoldFlags, command: Command) => {
      const request = await parseHoldRequest(ids, flags, command);
      const report = await withContext(command, async (context) => (await importHolds()).releaseHold(context, request));
      await printResult(command, report, describeRelease);
      reportProblems(report.failures);
    });

  withThreadOptions(hold.command("list").argument("[id...]", "thread ids"))
    .description("list the holds in force, in every schema unless --schema names one")
    .addHelpText("after", examples("hold list", "hold list --case LIT-12 --json"))
    .action(async (ids: string[], flags: ThreadFlags, command: Command) => {
      const { case: name, schema } = command.optsWithGlobals<GlobalFlags>();
      const filter = { ...(await readNamedThreads(flags, ids)), case: name, schemas: schema ? [schema] : undefined };
      const json = wantsJson(command);
      let count = 0;
      await withContext(command, async (context) => {
        for await (const hold of (await importHolds()).listHolds(context, filter)) {
          if (count++ === 0 && !json)
            await print(formatRow(["THREAD", "CASE", "PLACED (UTC)", "BY", "REASON"], HOLD_WIDTHS));
          await print(json ? JSON.stringify(hold) : describeHold(hold, context.settings.schema));
        }
      });
      if (count === 0 && !json) await print("No holds are in force.");
    });
}

async function parseHoldRequest(ids: string[], flags: HoldFlags, command: Command): Promise<HoldRequest> {
  return {
    ...(await parseSelection(flags, ids)),
    reason: flags.reason,
    case: command.optsWithGlobals<GlobalFlags>().case ?? "",
  };
}

function describePlacing({ held, copied, partlyErased, filter, ...report }: HoldReport): string[] {
  const future = filter ? `, and every future one with ${describeWhere(filter)}` : "";
  const lines = [`Case ${quoted(report.case)} holds ${counted(held, "thread")}${future}.`];
  if (copied > 0)
    lines.push(`The store has a verified copy of the ${copied === 1 ? "live one" : `${copied} live ones`}.`);
  if (partlyErased > 0)
    lines.push(`The erasure of ${counted(partlyErased, "thread")} had begun: only what is left is kept.`);
  return lines;
}

function describeRelease({ released, stillHeld, erasuresFreed, ...report }: ReleaseReport): string[] {
  const lines = [`Case ${quoted(report.case)} released ${counted(released, "thread")}.`];
  if (stillHeld > 0) lines.push(`Still under another hold: ${stillHeld}.`);
  if (erasuresFreed > 0) {
    lines.push(
      `${counted(erasuresFreed, "erasure")} waited for this. Run \`coldthread erase --pending --yes\`, or leave it to \`expire\`.`,
    );
  }
  return lines;
}

function describeHold(hold: Hold, usualSchema: string): string {
  const what = hold.threadId ?? `where ${describeWhere(hold.filter ?? {})}`;
  const notes = [hold.filterId && "by filter", hold.schema !== usualSchema && `schema ${hold.schema}`].filter(Boolean);
  const reason = notes.length > 0 ? `${hold.reason} (${notes.join(", ")})` : hold.reason;
  return formatRow([what, hold.case, formatTime(hold.placedAt), hold.placedBy, reason], HOLD_WIDTHS);
}

const EXPIRY_WIDTHS = [9, 16, 10, 10];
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
        if (listed++ === 0)
          await print(formatRow(["VERDICT", "KEPT UNTIL (UTC)", "GENERATION", "SCHEMA", "THREAD"], EXPIRY_WIDTHS));
        await print(formatRow([verdict, formatTime(retainUntil), String(generation), schema, threadId], EXPIRY_WIDTHS));
      };
      const report = await withContext(command, (context) =>
        withProgress("Expiring", ({ signal }) =>
          expire(context, { dryRun, signal, onArchive: list ? onArchive : undefined }),
        ),
      );
      if (!(list && json)) await printResult(command, report, describeExpiry);
      reportProblems(report.failures);
    });
}

function describeExpiry(report: ExpireReport): string[] {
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
        const request = {
          ...(await readNamedThreads(flags, ids)),
          all,
          reason,
          until: parseTime(flags.until, "--until"),
        };
        const { extend } = await import("../../compliance/extend.js");
        const report = await withContext(command, (context) =>
          withProgress("Extending", (watch) => extend(context, request, watch)),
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
