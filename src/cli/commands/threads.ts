import type { Command } from "commander";
import { forEachItem } from "../../base/chunks.js";
import type { ThreadSummary } from "../../core/describe-threads.js";
import { describeLabels } from "../../core/select.js";
import { coversSeveral } from "../../settings/patterns.js";
import type { SelectionFlags } from "../options.js";
import { examples, positiveInteger, selectionOf, withSelectionOptions } from "../options.js";
import { formatTime, print, printUnlabelled, row } from "../output.js";
import { wantsJson, withContext } from "../session.js";

const HEADINGS = ["FIRST ACTIVITY", "LAST ACTIVITY", "STATE", "STATUS", "HELD", "THREAD", "LABELS"];
const WIDTHS = [16, 16, 8, 9, 4, 36];

export function addThreads(program: Command): void {
  withSelectionOptions(program.command("threads"))
    .description("list live and archived threads, with their labels")
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .addHelpText("after", examples("threads --where user_id=u42", "threads --state waiting --since 2026-03-01 --json"))
    .action(async (flags: SelectionFlags & { limit?: number }, command: Command) => {
      const selection = await selectionOf(flags);
      const { threads } = await import("../../core/browse.js");
      const json = wantsJson(command);
      await withContext(command, async (context) => {
        const withSchema = coversSeveral(context.settings);
        let count = 0;
        const coverage = await forEachItem(threads(context, selection), async (thread) => {
          if (++count > (flags.limit ?? Infinity)) return selection.where !== undefined;
          if (count === 1 && !json) await print(row(HEADINGS, WIDTHS));
          await print(json ? JSON.stringify(thread) : describe(thread, withSchema));
        });
        if (count === 0 && !json) await print("No thread matches.");
        await printUnlabelled(json, coverage?.unlabelled ?? 0, selection.where);
      });
    });
}

function describe(thread: ThreadSummary, withSchema: boolean): string {
  const { firstActivity, lastActivity, state, status, held, schema, threadId, labels } = thread;
  const name = withSchema ? `${schema}: ${threadId}` : threadId;
  return row(
    [
      formatTime(firstActivity),
      formatTime(lastActivity),
      state,
      status,
      held ? "yes" : "",
      name,
      describeLabels(labels),
    ],
    WIDTHS,
  );
}
