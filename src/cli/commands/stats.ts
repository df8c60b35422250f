import type { Command } from "commander";
import { examples } from "../options.js";
import { complain } from "../output.js";
import { progressBar } from "../progress.js";
import { printResult, withContext } from "../session.js";
import { CATALOG_DENIED } from "../views/plan.js";
import { describeStats } from "../views/stats.js";

export function addStats(program: Command): void {
  program
    .command("stats")
    .description("show table sizes, threads by state and age, the largest threads, savings and cost; writes nothing")
    .addHelpText("after", examples("stats", "stats --schema tenant_a --json"))
    .action(async (_flags: object, command: Command) => {
      const { stats } = await import("../../operations/stats.js");
      const bar = process.stderr.isTTY ? progressBar("Counting") : undefined;
      const result = await withContext(command, (context) =>
        stats(context, (done) => bar?.update({ done, total: null, bytes: 0 })),
      ).finally(bar?.clear);
      await printResult(command, result, () => describeStats(result));
      if (result.catalog === "denied") complain(CATALOG_DENIED);
    });
}
