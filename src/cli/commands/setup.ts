// The commands `init`, `doctor` and `guard`.
import { Argument, type Command } from "commander";
import { UsageError } from "../../base/errors.js";
import { counted, quoted } from "../../base/text.js";
import type { DoctorReport } from "../../doctor/doctor.js";
import type { GuardStatus, GuardSwitch } from "../../maintenance/guard.js";
import { examples } from "../shared/flags.js";
import { formatRow, printNotice } from "../shared/output.js";
import { loadCommandSettings, printResult, withContext } from "../shared/run-command.js";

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
  const { adoptEarlierJobsAtUpgrade } = await import("../../../workers/earlier-jobs.js");
  await printResult(
    command,
    await withContext(command, async (context) => {
      const report = await init(context);
      await adoptEarlierJobsAtUpgrade(context);
      return report;
    }),
    ({ catalogVersion, store }) => `The catalog is at version ${catalogVersion}, and its store is ${store}.`,
  );
}

async function printSetup({ role }: InitFlags, command: Command): Promise<void> {
  const { buildSetupScript } = await import("../../doctor/privileges.js");
  const script = await buildSetupScript(await loadCommandSettings(command), role);
  if (script.caveat) printNotice(script.caveat);
  await printResult(command, script, ({ sql }) => sql);
}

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
      const [settings, { doctor }] = await Promise.all([
        loadCommandSettings(command),
        import("../../doctor/doctor.js"),
      ]);
      const report = await doctor(settings);
      await printResult(command, report, describeChecks);
      if (!report.ok) process.exitCode = 1;
    });
}

const STATUS_WORDS = { ok: "ok", warning: "warning", failure: "FAILED" };

function describeChecks({ checks, failures, warnings }: DoctorReport): string[] {
  const widths = [7, Math.max(...checks.map(({ name }) => name.length))];
  const lines = checks.flatMap(({ name, schema, status, message, hint }, index) => [
    ...(schema === (checks[index - 1]?.schema ?? null) ? [] : ["", ...(schema ? [`Schema ${quoted(schema)}`] : [])]),
    formatRow([STATUS_WORDS[status], name, message], widths),
    ...(hint ? [formatRow(["", "", `→ ${hint}`], widths)] : []),
  ]);
  const found = `${counted(failures, "failure")}, ${counted(warnings, "warning")}.`;
  const next = failures > 0 ? "Run it again once they are mended: a failure can hide others." : "Ready to archive.";
  return [...lines, "", `${found} ${next}`];
}

interface GuardFlags {
  printSql?: boolean;
  force?: boolean;
}

const GUARD_MEANINGS: Record<GuardStatus["guard"], string> = {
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
        await printResult(command, await withContext(command, guardStatus), describeGuard);
      } else if (printSql) {
        const sql = await withContext(command, (context) => guardSql(context, action));
        await printResult(command, { sql }, () => sql);
      } else {
        await printResult(
          command,
          await withContext(command, (context) => setGuard(context, action, { force })),
          describeGuard,
        );
      }
    });
}

function describeGuard({ schema, guard, changed }: GuardStatus & { changed?: boolean }): string {
  const state = guard === "partial" ? "is only partly on" : `${changed === false ? "was already" : "is"} ${guard}`;
  return `The guard ${state} for schema ${quoted(schema)}. ${GUARD_MEANINGS[guard]}`;
}
