import type { Command } from "commander";
import { counted, quoted } from "../../base/text.js";
import type { DoctorReport } from "../../doctor/doctor.js";
import { examples } from "../options.js";
import { row } from "../output.js";
import { printResult, settingsOf } from "../session.js";

export function addDoctor(program: Command): void {
  program
    .command("doctor")
    .description("check the database, privileges, layout, queue and store, and say how to mend each")
    .addHelpText(
      "after",
      "\nIt changes nothing but one small object, which it writes to the store and deletes.\nWith Object Lock, a second stays locked for five minutes.",
    )
    .addHelpText("after", examples("doctor", "doctor --schema tenant_a --json"))
    .action(async (_flags: object, command: Command) => {
      const [settings, { doctor }] = await Promise.all([settingsOf(command), import("../../doctor/doctor.js")]);
      const report = await doctor(settings);
      await printResult(command, report, describeChecks);
      if (!report.ok) process.exitCode = 1;
    });
}

const MARKS = { ok: "ok", warning: "warning", failure: "FAILED" };

function describeChecks({ checks, failures, warnings }: DoctorReport): string[] {
  const widths = [7, Math.max(...checks.map(({ name }) => name.length))];
  const lines = checks.flatMap(({ name, schema, status, message, hint }, index) => [
    ...(schema === (checks[index - 1]?.schema ?? null) ? [] : ["", ...(schema ? [`Schema ${quoted(schema)}`] : [])]),
    row([MARKS[status], name, message], widths),
    ...(hint ? [row(["", "", `→ ${hint}`], widths)] : []),
  ]);
  const found = `${counted(failures, "failure")}, ${counted(warnings, "warning")}.`;
  const next = failures > 0 ? "Run it again once they are mended: a failure can hide others." : "Ready to archive.";
  return [...lines, "", `${found} ${next}`];
}
