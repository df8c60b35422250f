import type { Command } from "commander";
import { coversSeveral } from "../../settings/patterns.js";
import { parseTime } from "../../settings/time.js";
import type { PlannedThread } from "../../sweep/plan.js";
import { type ChoiceFlags, choiceOf, examples, positiveInteger, removeOption, withChoiceOptions } from "../options.js";
import { complain, print } from "../output.js";
import { describePlan, PLAN_HEADINGS, planRow, planWarnings } from "../plan-output.js";
import { progressBar } from "../progress.js";
import { printResult, wantsJson, withContext } from "../session.js";

interface PlanFlags extends ChoiceFlags {
  all?: boolean;
  summary?: boolean;
  asOf?: string;
  limit?: number;
}

export function addPlan(program: Command): void {
  withChoiceOptions(program.command("plan"))
    .description("show what `archive` would do, and why; writes nothing")
    .option("--limit <count>", "as a run that takes at most this many threads", positiveInteger("--limit"))
    .option("--as-of <time>", "judge today's rows at another time, such as 2027-03-31")
    .addOption(removeOption())
    .option("--all", "list the threads that stay, too")
    .option("--summary", "print only the totals")
    .addHelpText("after", examples("plan", "plan --all --json", "plan --summary --as-of 2027-03-31 --older-than 30d"))
    .action(run);
}

async function run(flags: PlanFlags, command: Command): Promise<void> {
  const asOf = flags.asOf === undefined ? undefined : parseTime(flags.asOf, "--as-of");
  const request = { ...(await choiceOf(flags)), limit: flags.limit, asOf };
  const { plan } = await import("../../sweep/plan.js");
  const json = wantsJson(command);
  const bar = process.stderr.isTTY ? progressBar("Planning") : undefined;
  let [seen, listed] = [0, 0];
  const summary = await withContext(command, (context) => {
    const withSchema = coversSeveral(context.settings);
    const line = (thread: PlannedThread): string => (json ? JSON.stringify(thread) : planRow(thread, withSchema));
    return plan(context, request, async (page) => {
      const lines = flags.summary ? [] : page.filter(({ action }) => flags.all || action === "archive").map(line);
      if (lines.length > 0) {
        bar?.clear();
        await print([...(listed === 0 && !json ? [PLAN_HEADINGS] : []), ...lines].join("\n"));
      }
      listed += lines.length;
      seen += page.length;
      bar?.update({ done: seen, total: null, bytes: 0 });
    });
  }).finally(bar?.clear);

  if (json && !flags.summary) process.stderr.write(`${describePlan(summary).join("\n")}\n`);
  else await printResult(command, summary, () => [...(listed > 0 ? [""] : []), ...describePlan(summary)]);
  for (const warning of planWarnings(summary)) complain(warning);
}
