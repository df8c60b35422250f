import type { Command } from "commander";
import type { Run } from "../../catalog/runs.js";
import { formatDuration } from "../../settings/duration.js";
import { formatSize } from "../../settings/size.js";
import { examples, positiveInteger } from "../options.js";
import { formatTime, print, row } from "../output.js";
import { wantsJson, withContext } from "../session.js";

const HEADINGS = ["RUN", "STARTED", "TOOK", "MODE", "OUTCOME", "ARCHIVED", "SKIPPED", "FAILED", "SIZE", "BY"];
const WIDTHS = [-4, 16, -9, 7, 7, -8, -7, -6, -8];

export function addRuns(program: Command): void {
  program
    .command("runs")
    .description("list past sweeps, newest first")
    .option("--limit <count>", "at most this many (default: 20)", positiveInteger("--limit"))
    .addHelpText("after", examples("runs", "runs --limit 1 --json"))
    .action(async (flags: { limit?: number }, command: Command) => {
      const { runs } = await import("../../maintenance/stats.js");
      const history = await withContext(command, (context) => runs(context, flags.limit));
      if (wantsJson(command)) for (const run of history) await print(JSON.stringify(run));
      else if (history.length === 0) await print("No sweep has run yet.");
      else await print([HEADINGS, ...history.map(cellsOf)].map((cells) => row(cells, WIDTHS)).join("\n"));
    });
}

function cellsOf({ id, startedAt, finishedAt, mode, outcome, totals, actor, slot, error }: Run): string[] {
  const total = (name: string, format: (value: number) => string): string =>
    typeof totals?.[name] === "number" ? format(totals[name]) : "-";
  const note = error ?? (totals?.stopped ? `stopped early (${totals.stopped})` : null);
  return [
    String(id),
    formatTime(startedAt),
    finishedAt ? formatDuration(finishedAt.getTime() - startedAt.getTime()) : "-",
    mode,
    outcome,
    ...["archived", "skipped", "failed"].map((name) => total(name, (count) => count.toLocaleString("en-US"))),
    total("sourceBytes", formatSize),
    `${actor}${slot ? ", on schedule" : ""}${note ? `: ${note}` : ""}`,
  ];
}
