import type { Command } from "commander";
import { counted, printable, quoted } from "../../base/text.js";
import type { SearchHit } from "../../replay/search.js";
import type { SelectionFlags } from "../options.js";
import { examples, selectionOf, withSelectionOptions } from "../options.js";
import { CLEAR_LINE, complain, formatTime, print, printUnlabelled, reportProblems } from "../output.js";
import { wantsJson, watched, withContext } from "../session.js";

export function addSearch(program: Command): void {
  withSelectionOptions(program.command("search").argument("<text>", "what to look for, in any letter case"))
    .description("find the live and archived threads that contain a text")
    .addHelpText(
      "after",
      examples('search "order 8841"', "search refund --since 2026-03-01 --where tenant=acme --json"),
    )
    .action(async (text: string, flags: SelectionFlags, command: Command) => {
      const filter = await selectionOf(flags);
      const { search } = await import("../../replay/search.js");
      const json = wantsJson(command);
      const onHit = (hit: SearchHit): Promise<void> => {
        if (process.stderr.isTTY) process.stderr.write(CLEAR_LINE);
        return print(json ? JSON.stringify(hit) : describe(hit));
      };
      const { searched, found, incomplete, failures, unlabelled } = await withContext(command, (context) =>
        watched("Searching", (watch) => search(context, text, filter, { ...watch, onHit })),
      );
      if (!json) await print(`Found in ${found.toLocaleString("en-US")} of ${counted(searched, "thread")}.`);
      await printUnlabelled(json, unlabelled, filter.where);
      if (incomplete > 0) {
        complain(
          `In ${counted(incomplete, "thread")} some value is encrypted, pickled or unreadable, and was not searched.`,
        );
      }
      reportProblems(failures);
    });
}

function describe({ schema, threadId, matches, more }: SearchHit): string {
  const lines = matches.map(({ time, channel, excerpt }) =>
    printable(`  ${formatTime(time === null ? null : new Date(time))}  ${channel}: ${excerpt}`),
  );
  return [`Thread ${quoted(threadId)} in ${quoted(schema)}`, ...lines, ...(more ? ["  and more"] : []), ""].join("\n");
}
