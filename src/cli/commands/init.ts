import type { Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { examples } from "../options.js";
import { complain } from "../output.js";
import { printResult, settingsOf, withContext } from "../session.js";

interface InitFlags {
  printSql?: boolean;
  role?: string;
}

export function addInit(program: Command): void {
  program
    .command("init")
    .description("create or upgrade the coldthread schema and mark the store; safe to repeat")
    .option("--print-sql", "change nothing: print the statements and grants for an administrator to run")
    .option("--role <name>", "with --print-sql: the role to grant to (default: the one that connects)")
    .addHelpText(
      "after",
      examples("init", "init --store s3://archives/langgraph", "init --print-sql --role archiver > setup.sql"),
    )
    .action((flags: InitFlags, command: Command) => (flags.printSql ? printSetup : runInit)(flags, command));
}

async function runInit({ role }: InitFlags, command: Command): Promise<void> {
  if (role !== undefined) throw new UsageError("--role has no effect on its own", { hint: "Add --print-sql." });
  const { init } = await import("../../core/init.js");
  await printResult(
    command,
    await withContext(command, init),
    ({ catalogVersion, store }) => `The catalog is at version ${catalogVersion}, and its store is ${store}.`,
  );
}

async function printSetup({ role }: InitFlags, command: Command): Promise<void> {
  const { printSql } = await import("../../doctor/print-sql.js");
  const script = await printSql(await settingsOf(command), role);
  if (script.caveat) complain(script.caveat);
  await printResult(command, script, ({ sql }) => sql);
}
