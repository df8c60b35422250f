import type { Command } from "commander";
import { forEachItem } from "../../base/chunks.js";
import { counted, quoted } from "../../base/text.js";
import type { ListedArchive } from "../../catalog/listing.js";
import { totalOf } from "../../checkpoints/layout.js";
import type { ThreadDetails } from "../../core/browse.js";
import { describeLabels } from "../../core/select.js";
import { coversSeveral } from "../../settings/patterns.js";
import { formatSize } from "../../settings/size.js";
import type { SelectionFlags } from "../options.js";
import { examples, positiveInteger, selectionOf, withSelectionOptions } from "../options.js";
import { formatTime, print, printUnlabelled, row } from "../output.js";
import { printResult, wantsJson, withContext } from "../session.js";

const HEADINGS = ["LAST ACTIVITY", "ARCHIVED", "STATE", "STATUS", "GEN", "STORED", "THREAD"];
const WIDTHS = [16, 16, 8, 9, -3, -9];

export function addList(program: Command): void {
  withSelectionOptions(program.command("list"))
    .description("list the archives in the catalog")
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .addHelpText("after", examples("list", "list --since 2026-03-01 --until 2026-04-01 --where user_id=42 --json"))
    .action(async (flags: SelectionFlags & { limit?: number }, command: Command) => {
      const filter = await selectionOf(flags);
      const { list } = await import("../../core/browse.js");
      const json = wantsJson(command);
      await withContext(command, async (context) => {
        const withSchema = coversSeveral(context.settings);
        let count = 0;
        const coverage = await forEachItem(list(context, filter), async (archive) => {
          if (count++ === 0 && !json) await print(row(HEADINGS, WIDTHS));
          await print(json ? JSON.stringify(archive) : describeArchive(archive, withSchema));
          return count !== flags.limit;
        });
        if (count === 0 && !json) await print("No archives.");
        await printUnlabelled(json, coverage?.unlabelled ?? 0, filter.where);
      });
    });
}

export function addShow(program: Command): void {
  program
    .command("show")
    .argument("<id>", "a thread id")
    .description("show what the catalog holds for one thread")
    .addHelpText("after", examples("show 1f0c2a", "show --json -- -an-id-with-a-dash"))
    .action(async (threadId: string, _flags: object, command: Command) => {
      const { show } = await import("../../core/browse.js");
      await printResult(command, await withContext(command, (context) => show(context, threadId)), describeThread);
    });
}

function describeArchive(archive: ListedArchive, withSchema: boolean): string {
  const { lastActivity, archivedAt, state, status, damage, generation, storedBytes, schema, threadId } = archive;
  const times = [formatTime(lastActivity), formatTime(archivedAt)];
  const name = withSchema ? `${schema}: ${threadId}` : threadId;
  return row([...times, state, damage ? "DAMAGED" : status, String(generation), formatSize(storedBytes), name], WIDTHS);
}

function describeThread({ threadId, schema, status, held, restoredAt, generations }: ThreadDetails): string[] {
  const restored = restoredAt ? `, last restored ${formatTime(restoredAt)}` : "";
  return [
    `Thread ${quoted(threadId)} in schema ${quoted(schema)} is ${status}${held ? ", under a legal hold" : ""}${restored}.`,
    ...generations.flatMap(describeGeneration),
  ];
}

function describeGeneration(archive: ListedArchive): string[] {
  const labels = describeLabels(archive.labels);
  const facts = {
    state: archive.state,
    active: `${formatTime(archive.firstActivity)} to ${formatTime(archive.lastActivity)} UTC`,
    archived: formatTime(archive.archivedAt),
    "retain until": formatTime(archive.retainUntil),
    size: `${counted(totalOf(archive.rows), "row")}, ${formatSize(archive.sourceBytes)} stored as ${formatSize(archive.storedBytes)}`,
    key: archive.key,
    sha256: archive.sha256,
    "last checked": `${formatTime(archive.checkedAt)}, ${archive.damage ? `DAMAGED: ${archive.damage}` : "sound"}`,
    ...(labels && { labels }),
  };
  const title = `Generation ${archive.generation} (${archive.kind}${archive.parent ? `, continues ${archive.parent}` : ""})`;
  return ["", title, ...Object.entries(facts).map(([label, value]) => row([`  ${label}`, value], [14]))];
}
