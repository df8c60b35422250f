import type { Command } from "commander";
import { examples } from "../options.js";
import { printResult, settingsOf } from "../session.js";
import { describeChecks } from "../views/doctor.js";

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
      const [settings, { doctor }] = await Promise.all([settingsOf(command), import("../../operations/doctor.js")]);
      const report = await doctor(settings);
      await printResult(command, report, describeChecks);
      if (!report.ok) process.exitCode = 1;
    });
}
