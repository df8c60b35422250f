// The commands `threads`, `list`, `show`, `search` and `replay`.
import { writeFile } from "node:fs/promises";
import { type Command, Option } from "commander";
import { forEachItem } from "../../base/collections.js";
import { NotFoundError, UsageError } from "../../base/errors.js";
import { counted, printable, quoted } from "../../base/text.js";
import type { ListedArchive } from "../../catalog/listing.js";
import type { Labels } from "../../checkpoints/labels.js";
import type { ArchiveDetails } from "../../core/browse.js";
import type { ThreadSummary } from "../../core/describe-threads.js";
import type { LoadedThread } from "../../replay/replay.js";
import type { SearchHit, SearchReport } from "../../replay/search.js";
import { coversSeveral } from "../../settings/patterns.js";
import { formatSize } from "../../settings/units.js";
import {
  examples,
  parseSelection,
  positiveInteger,
  type SelectionFlags,
  withSelectionOptions,
} from "../shared/flags.js";
import {
  CLEAR_LINE,
  formatRow,
  formatTime,
  print,
  printNotice,
  printUnlabelled,
  reportProblems,
} from "../shared/output.js";
import { loadCommandSettings, printResult, wantsJson, withContext, withProgress } from "../shared/run-command.js";

const THREAD_HEADINGS = ["FIRST ACTIVITY", "LAST ACTIVITY", "STATE", "STATUS", "HELD", "THREAD", "LABELS"];
const THREAD_WIDTHS = [16, 16, 8, 9, 4, 36];

export function addThreads(program: Command): void {
  withSelectionOptions(program.command("threads"))
    .description("list live and archived threads, with their labels")
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .addHelpText("after", examples("threads --where user_id=u42", "threads --state waiting --since 2026-03-01 --json"))
    .action(async (flags: SelectionFlags & { limit?: number }, command: Command) => {
      const selection = await parseSelection(flags);
      const { threads } = await import("../../core/browse.js");
      const json = wantsJson(command);
      await withContext(command, async (context) => {
        const withSchema = coversSeveral(context.settings);
        let count = 0;
        const coverage = await forEachItem(threads(context, selection), async (thread) => {
          if (++count > (flags.limit ?? Infinity)) return selection.where !== undefined;
          if (count === 1 && !json) await print(formatRow(THREAD_HEADINGS, THREAD_WIDTHS));
          await print(json ? JSON.stringify(thread) : describeThreadSummary(thread, withSchema));
        });
        if (count === 0 && !json) await print("No thread matches.");
        await printUnlabelled(json, coverage?.unlabelled ?? 0, selection.where);
      });
    });
}

function describeThreadSummary(thread: ThreadSummary, withSchema: boolean): string {
  const { firstActivity, lastActivity, state, status, held, schema, threadId, labels } = thread;
  const name = withSchema ? `${schema}: ${threadId}` : threadId;
  return formatRow(
    [
      formatTime(firstActivity),
      formatTime(lastActivity),
      state,
      status,
      held ? "yes" : "",
      name,
      describeLabels(labels),
    ],
    THREAD_WIDTHS,
  );
}

const ARCHIVE_HEADINGS = ["LAST ACTIVITY", "ARCHIVED", "STATE", "STATUS", "GEN", "STORED", "THREAD"];
const ARCHIVE_WIDTHS = [16, 16, 8, 9, -3, -9];

export function addList(program: Command): void {
  withSelectionOptions(program.command("list"))
    .description("list the archives in the catalog")
    .option("--limit <count>", "at most this many", positiveInteger("--limit"))
    .addHelpText("after", examples("list", "list --since 2026-03-01 --until 2026-04-01 --where user_id=42 --json"))
    .action(async (flags: SelectionFlags & { limit?: number }, command: Command) => {
      const filter = await parseSelection(flags);
      const { list } = await import("../../core/browse.js");
      const json = wantsJson(command);
      await withContext(command, async (context) => {
        const withSchema = coversSeveral(context.settings);
        let count = 0;
        const coverage = await forEachItem(list(context, filter), async (archive) => {
          if (count++ === 0 && !json) await print(formatRow(ARCHIVE_HEADINGS, ARCHIVE_WIDTHS));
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
      await printResult(
        command,
        await withContext(command, (context) => show(context, threadId)),
        describeThreadDetails,
      );
    });
}

function describeArchive(archive: ListedArchive, withSchema: boolean): string {
  const { lastActivity, archivedAt, state, status, damage, generation, storedBytes, schema, threadId } = archive;
  const times = [formatTime(lastActivity), formatTime(archivedAt)];
  const name = withSchema ? `${schema}: ${threadId}` : threadId;
  return formatRow(
    [...times, state, damage ? "DAMAGED" : status, String(generation), formatSize(storedBytes), name],
    ARCHIVE_WIDTHS,
  );
}

function describeThreadDetails({ threadId, schema, status, held, restoredAt, generations }: ArchiveDetails): string[] {
  const restored = restoredAt ? `, last restored ${formatTime(restoredAt)}` : "";
  return [
    `Thread ${quoted(threadId)} in schema ${quoted(schema)} is ${status}${held ? ", under a legal hold" : ""}${restored}.`,
    ...generations.flatMap(describeGeneration),
  ];
}

function describeGeneration(archive: ListedArchive): string[] {
  const labels = describeLabels(archive.labels);
  const rows = Object.values(archive.rows).reduce((sum, count) => sum + count, 0);
  const facts = {
    state: archive.state,
    active: `${formatTime(archive.firstActivity)} to ${formatTime(archive.lastActivity)} UTC`,
    archived: formatTime(archive.archivedAt),
    "retain until": formatTime(archive.retainUntil),
    size: `${counted(rows, "row")}, ${formatSize(archive.sourceBytes)} stored as ${formatSize(archive.storedBytes)}`,
    key: archive.key,
    sha256: archive.sha256,
    "last checked": `${formatTime(archive.checkedAt)}, ${archive.damage ? `DAMAGED: ${archive.damage}` : "sound"}`,
    ...(labels && { labels }),
  };
  const title = `Generation ${archive.generation} (${archive.kind}${archive.parent ? `, continues ${archive.parent}` : ""})`;
  return ["", title, ...Object.entries(facts).map(([label, value]) => formatRow([`  ${label}`, value], [14]))];
}

function describeLabels(labels: Labels): string {
  return Object.entries(labels)
    .flatMap(([key, values]) => (values.length > 0 ? `${key}=${values.join(", ")}` : []))
    .join("; ");
}

interface SearchFlags extends SelectionFlags {
  tool?: string;
  queue?: boolean;
}

export function addSearch(program: Command): void {
  const search = program
    .command("search")
    .argument("[text]", "what to look for, whatever its letter case, quotes, spacing or emphasis")
    .option("--tool <name>", "find calls of this tool; the text must then be in a call's arguments or result")
    .option("--queue", "have the workers do it, and wait for them");
  withSelectionOptions(search)
    .description("find the live and archived threads that contain a text, or that called a tool")
    .addHelpText(
      "after",
      examples(
        'search "order 8841"',
        "search refund --since 2026-03-01 --where tenant=acme --json",
        "search --tool issue_refund 8841",
      ),
    )
    .action(async (text: string | undefined, flags: SearchFlags, command: Command) => {
      const filter = await parseSelection(flags);
      const search = flags.queue
        ? (await import("../../../workers/search-job.js")).searchOnQueue
        : (await import("../../replay/search.js")).search;
      const json = wantsJson(command);
      const onHit = (hit: SearchHit): Promise<void> => {
        if (process.stderr.isTTY) process.stderr.write(CLEAR_LINE);
        return print(json ? JSON.stringify(hit) : describeHit(hit));
      };
      const report = await withContext(command, (context) =>
        withProgress("Searching", (watch) => search(context, { text, tool: flags.tool }, filter, { ...watch, onHit })),
      );
      const { searched, found, failures, unlabelled } = report;
      if (!json) await print(`Found in ${found.toLocaleString("en-US")} of ${counted(searched, "thread")}.`);
      await printUnlabelled(json, unlabelled, filter.where);
      for (const notice of describeUnsearched(report)) printNotice(notice);
      reportProblems(failures);
    });
}

const NAMED_INCOMPLETE = 5;

function describeUnsearched({ incomplete, incompleteThreads, failed, stopped }: SearchReport): string[] {
  const named = incompleteThreads.slice(0, NAMED_INCOMPLETE).map(({ threadId }) => quoted(threadId));
  const names = `${named.join(", ")}${incomplete > named.length ? " and more" : ""}`;
  return [
    incomplete > 0 &&
      `In ${counted(incomplete, "thread")} some value could not be read, and was not searched: ${names}. \`coldthread replay\` says why.`,
    failed > 0 && `${counted(failed, "thread")} could not be read, and may match too.`,
    stopped && "The search stopped early, so other threads may match too.",
  ].filter((notice) => notice !== false);
}

function describeHit({ schema, threadId, matches, more }: SearchHit): string {
  const lines = matches.map(({ time, step, channel, excerpt }) => {
    const place = step === null ? channel : `step ${step}, ${channel}`;
    return printable(`  ${formatTime(time === null ? null : new Date(time))}  ${place}: ${excerpt}`);
  });
  return [`Thread ${quoted(threadId)} in ${quoted(schema)}`, ...lines, ...(more ? ["  and more"] : []), ""].join("\n");
}

interface ReplayFlags {
  at?: string;
  diff?: string[];
  generation?: number;
  html?: string;
  file?: string;
}

export function addReplay(program: Command): void {
  program
    .command("replay")
    .argument("[id]", "a thread id, live or archived")
    .description("tell what happened in a thread, step by step; nothing is executed or restored")
    .option("--at <checkpoint>", "give the state at this checkpoint rather than the last")
    .addOption(new Option("--diff <checkpoints...>", "compare the state at two checkpoints").conflicts(["at", "html"]))
    .option("--generation <n>", "read only this archive", positiveInteger("--generation"))
    .option("--html <file>", "write one self-contained page, for reading or printing")
    .addOption(
      new Option("--file <archive>", "read a .tar.zst or .tar.zst.age file, with no database or store").conflicts(
        "generation",
      ),
    )
    .addHelpText(
      "after",
      examples(
        "replay 1f0c2a",
        "replay 1f0c2a --html thread.html --case AUD-12",
        "replay --file 000001-9c1e.tar.zst --json",
      ),
    )
    .action(async (id: string | undefined, flags: ReplayFlags, command: Command) => {
      // `--diff A B ID` puts the id among the checkpoints.
      const threadId = id ?? (flags.diff?.length === 3 ? flags.diff.pop() : undefined);
      const [from, to, extra] = flags.diff ?? [];
      if (from !== undefined && (to === undefined || extra !== undefined)) {
        throw new UsageError("--diff takes two checkpoints", { hint: "Write it as --diff A B." });
      }
      const thread = await loadThreadOrFile(command, threadId, flags);
      const { renderDiff, renderTranscript } = await import("../../replay/render-text.js");
      const style = { color: process.stdout.isTTY && process.stdout.hasColors() };
      if (from !== undefined && to !== undefined) {
        return printVerbatim(command, thread.diff(from, to), (diff) => renderDiff(diff, style).trimEnd());
      }
      const replay = thread.replay(flags.at);
      const { html } = flags;
      if (html === undefined) return printVerbatim(command, replay, () => renderTranscript(replay, style).trimEnd());
      await savePage(html, (await import("../../replay/render-html.js")).renderHtml(replay));
      return printVerbatim(command, replay, () => `Wrote ${quoted(html)}.`);
    });
}

async function loadThreadOrFile(
  command: Command,
  threadId: string | undefined,
  flags: ReplayFlags,
): Promise<LoadedThread> {
  const { loadThread, loadThreadFromFile } = await import("../../replay/replay.js");
  if (flags.file === undefined) {
    if (threadId === undefined) throw new UsageError("No thread was named", { hint: "Give a thread id, or --file." });
    return withContext(command, (context) => loadThread(context, threadId, flags));
  }
  const thread = await loadThreadFromFile(flags.file, await loadCommandSettings(command));
  if (threadId === undefined || threadId === thread.threadId) return thread;
  throw new NotFoundError(`That file holds thread ${quoted(thread.threadId)}, not ${quoted(threadId)}`, {
    hint: "Leave the id out to replay it.",
  });
}

/** The page holds a conversation, so only the file's owner may read it. */
function savePage(path: string, page: string): Promise<void> {
  return writeFile(path, page, { mode: 0o600 }).catch((cause: NodeJS.ErrnoException) => {
    throw new UsageError(`Cannot write ${quoted(path)} (${cause.code})`, {
      hint: "Give --html a file in a folder that exists.",
      cause,
    });
  });
}

/** Unlike `printResult`, it rewords nothing in the JSON, which is the conversation's own. */
function printVerbatim<T>(command: Command, result: T, describe: (result: T) => string): Promise<void> {
  return print(wantsJson(command) ? JSON.stringify(result) : describe(result));
}
