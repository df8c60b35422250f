import type { Command } from "commander";
import type { ArchiveFilter, ListedArchive } from "../../catalog/listing.js";
import { totalOf } from "../../checkpoints/tables.js";
import type { ThreadDetails } from "../../operations/list.js";
import { parseInclude } from "../../policy/choice.js";
import { formatSize } from "../../settings/size.js";
import { parseTime } from "../../settings/time.js";
import { counted, quoted } from "../../text.js";
import {
  examples,
  namedThreads,
  positiveInteger,
  repeatable,
  type ThreadFlags,
  withThreadOptions,
} from "../options.js";
import { formatTime, print, row } from "../output.js";
import { printResult, wantsJson, withContext } from "../session.js";

export interface FilterFlags extends ThreadFlags {
  prefix?: string;
  state?: string[];
  since?: string;
  until?: string;
}

const HEADINGS = ["LAST ACTIVITY", "ARCHIVED", "STATE", "STATUS", "GEN", "STORED", "THREAD"];
const WIDTHS = [16, 16, 8, 9, -3, -9];

export function withFilterOptions(command: Command): Command {
  return withThreadOptions(command)
    .option("--prefix <text>", "only ids that start with this")
    .option("--state <states>", "only threads in these states", repeatable)
    .option("--since <time>", "only threads active at or after this time, such as 2026-03-01")
    .option("--until <time>", "only threads active before this time");
}

export async function filterOf(flags: FilterFlags): Promise<ArchiveFilter> {
  const states = flags.state && parseInclude(flags.state.join(","), "--state");
  return {
    ...(await namedThreads(flags)),
    prefix: flags.prefix,
    states: states === "all" ? undefined : states,
    since: flags.since === undefined ? undefined : parseTime(flags.since, "--since"),
    until: flags.until === undefined ? undefined : parseTime(flags.until, "--until"),
  };
}

export function addList(program: Command): void {
  withFilterOptions(program.command("list"))
    .description("list the archives in the catalog")
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .addHelpText("after", examples("list", "list --since 2026-03-01 --until 2026-04-01 --where user_id=42 --json"))
    .action(async (flags: FilterFlags & { limit?: number }, command: Command) => {
      const filter = await filterOf(flags);
      const { list } = await import("../../operations/list.js");
      const json = wantsJson(command);
      await withContext(command, async (context) => {
        const withSchema = context.settings.schemas.length > 1;
        let count = 0;
        for await (const archive of list(context, filter)) {
          if (count++ === 0 && !json) await print(row(HEADINGS, WIDTHS));
          await print(json ? JSON.stringify(archive) : describeArchive(archive, withSchema));
          if (count === flags.limit) break;
        }
        if (count === 0 && !json) await print("No archives.");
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
      const { show } = await import("../../operations/list.js");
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
  const metadata = Object.entries(archive.metadata).filter(([, value]) => value !== null);
  const facts = {
    state: archive.state,
    active: `${formatTime(archive.firstActivity)} to ${formatTime(archive.lastActivity)} UTC`,
    archived: formatTime(archive.archivedAt),
    "retain until": formatTime(archive.retainUntil),
    size: `${counted(totalOf(archive.rows), "row")}, ${formatSize(archive.sourceBytes)} stored as ${formatSize(archive.storedBytes)}`,
    key: archive.key,
    sha256: archive.sha256,
    "last checked": `${formatTime(archive.checkedAt)}, ${archive.damage ? `DAMAGED: ${archive.damage}` : "sound"}`,
    ...(metadata.length > 0 && { metadata: metadata.map((pair) => pair.join("=")).join(", ") }),
  };
  const title = `Generation ${archive.generation} (${archive.kind}${archive.parent ? `, continues ${archive.parent}` : ""})`;
  return ["", title, ...Object.entries(facts).map(([label, value]) => row([`  ${label}`, value], [14]))];
}
