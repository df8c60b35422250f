import { Argument, type Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { GuardStatus, GuardSwitch } from "../../maintenance/guard.js";
import { examples } from "../options.js";
import { printResult, withContext } from "../session.js";

interface GuardFlags {
  printSql?: boolean;
  force?: boolean;
}

const MEANINGS: Record<GuardStatus["guard"], string> = {
  on: "Postgres refuses a write to an archived thread.",
  off: "Postgres accepts a write to an archived thread.",
  partial: "A table or a partition is unguarded. Run `coldthread guard on` or `coldthread guard off`.",
};

export function addGuard(program: Command): void {
  program
    .command("guard")
    .description(
      "make Postgres refuse writes to archived threads, and deletes of held ones, for applications in any language",
    )
    .addArgument(new Argument("<action>").choices(["on", "off", "status"]))
    .option("--print-sql", "print the SQL for a DBA, and change nothing")
    .option("--force", "turn it on even where transactions default to REPEATABLE READ or SERIALIZABLE")
    .addHelpText("after", examples("guard on", "guard status", "guard off --print-sql"))
    .action(async (action: GuardSwitch | "status", { printSql, force }: GuardFlags, command: Command) => {
      const { guardSql, guardStatus, setGuard } = await import("../../maintenance/guard.js");
      if (action === "status") {
        if (printSql) throw new UsageError("--print-sql needs on or off", { hint: "Try `guard on --print-sql`." });
        await printResult(command, await withContext(command, guardStatus), describe);
      } else if (printSql) {
        const sql = await withContext(command, (context) => guardSql(context, action));
        await printResult(command, { sql }, () => sql);
      } else {
        await printResult(
          command,
          await withContext(command, (context) => setGuard(context, action, { force })),
          describe,
        );
      }
    });
}

function describe({ schema, guard, changed }: GuardStatus & { changed?: boolean }): string {
  const state = guard === "partial" ? "is only partly on" : `${changed === false ? "was already" : "is"} ${guard}`;
  return `The guard ${state} for schema ${quoted(schema)}. ${MEANINGS[guard]}`;
}
