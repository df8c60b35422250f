import type { Command } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { Hold } from "../../catalog/holds.js";
import type { HoldReport, HoldRequest, ReleaseReport } from "../../compliance/hold.js";
import { describeWhere } from "../../settings/where.js";
import type { SelectionFlags } from "../options.js";
import {
  examples,
  namedThreads,
  selectionOf,
  type ThreadFlags,
  withSelectionOptions,
  withThreadOptions,
} from "../options.js";
import { formatTime, print, reportProblems, row, unlabelledLines } from "../output.js";
import { type GlobalFlags, printResult, wantsJson, withContext } from "../session.js";

type HoldFlags = SelectionFlags & { reason: string };

const WIDTHS = [36, 16, 16, 14];
const operations = (): Promise<typeof import("../../compliance/hold.js")> => import("../../compliance/hold.js");

export function addHold(program: Command): void {
  const hold = program
    .command("hold")
    .description("legal holds: a held thread is not erased, expired, trimmed or archived")
    .addHelpText("after", examples('hold add 1f0c2a --case LIT-12 --reason "court order"', "hold list"));
  const naming = (name: string): Command =>
    withSelectionOptions(hold.command(name).argument("[id...]", "thread ids")).requiredOption(
      "--reason <text>",
      "why, for the journal",
    );

  naming("add")
    .description("hold threads for a --case; --where alone also covers future threads")
    .addHelpText(
      "after",
      examples(
        'hold add 1f0c2a --case LIT-12 --reason "court order"',
        'hold add --where user_id=u42 --case LIT-12 --reason "court order"',
      ),
    )
    .action(async (ids: string[], flags: HoldFlags, command: Command) => {
      const request = await requestOf(ids, flags, command);
      const report = await withContext(command, async (context) => (await operations()).placeHold(context, request));
      await printResult(command, report, () => [
        ...describePlacing(report),
        ...unlabelledLines(report.unlabelled, request.where),
      ]);
      reportProblems(report.failures);
    });

  naming("release")
    .description("release one --case's hold on threads, or on a --where filter")
    .addHelpText("after", examples('hold release 1f0c2a --case LIT-12 --reason "settled"'))
    .action(async (ids: string[], flags: HoldFlags, command: Command) => {
      const request = await requestOf(ids, flags, command);
      const report = await withContext(command, async (context) => (await operations()).releaseHold(context, request));
      await printResult(command, report, describeRelease);
      reportProblems(report.failures);
    });

  withThreadOptions(hold.command("list").argument("[id...]", "thread ids"))
    .description("list the holds in force, in every schema unless --schema names one")
    .addHelpText("after", examples("hold list", "hold list --case LIT-12 --json"))
    .action(async (ids: string[], flags: ThreadFlags, command: Command) => {
      const { case: name, schema } = command.optsWithGlobals<GlobalFlags>();
      const filter = { ...(await namedThreads(flags, ids)), case: name, schemas: schema ? [schema] : undefined };
      const json = wantsJson(command);
      let count = 0;
      await withContext(command, async (context) => {
        for await (const hold of (await operations()).listHolds(context, filter)) {
          if (count++ === 0 && !json) await print(row(["THREAD", "CASE", "PLACED (UTC)", "BY", "REASON"], WIDTHS));
          await print(json ? JSON.stringify(hold) : describeHold(hold, context.settings.schema));
        }
      });
      if (count === 0 && !json) await print("No holds are in force.");
    });
}

async function requestOf(ids: string[], flags: HoldFlags, command: Command): Promise<HoldRequest> {
  return {
    ...(await selectionOf(flags, ids)),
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
  return row([what, hold.case, formatTime(hold.placedAt), hold.placedBy, reason], WIDTHS);
}
