import { writeFile } from "node:fs/promises";
import { type Command, Option } from "commander";
import { NotFoundError, UsageError } from "../../base/errors.js";
import { quoted } from "../../base/text.js";
import type { LoadedThread } from "../../replay/replay.js";
import { examples, positiveInteger } from "../options.js";
import { print } from "../output.js";
import { settingsOf, wantsJson, withContext } from "../session.js";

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
      const recording = await open(command, threadId, flags);
      const { renderDiff, renderTranscript } = await import("../../replay/render-text.js");
      const style = { color: process.stdout.isTTY && process.stdout.hasColors() };
      if (from !== undefined && to !== undefined) {
        return printVerbatim(command, recording.diff(from, to), (diff) => renderDiff(diff, style).trimEnd());
      }
      const replay = recording.replay(flags.at);
      const { html } = flags;
      if (html === undefined) return printVerbatim(command, replay, () => renderTranscript(replay, style).trimEnd());
      await save(html, (await import("../../replay/render-html.js")).renderHtml(replay));
      return printVerbatim(command, replay, () => `Wrote ${quoted(html)}.`);
    });
}

async function open(command: Command, threadId: string | undefined, flags: ReplayFlags): Promise<LoadedThread> {
  const { loadThread, loadThreadFromFile } = await import("../../replay/replay.js");
  if (flags.file === undefined) {
    if (threadId === undefined) throw new UsageError("No thread was named", { hint: "Give a thread id, or --file." });
    return withContext(command, (context) => loadThread(context, threadId, flags));
  }
  const recording = await loadThreadFromFile(flags.file, await settingsOf(command));
  if (threadId === undefined || threadId === recording.threadId) return recording;
  throw new NotFoundError(`That file holds thread ${quoted(recording.threadId)}, not ${quoted(threadId)}`, {
    hint: "Leave the id out to replay it.",
  });
}

/** It holds a conversation, so only its owner may read it. */
function save(path: string, page: string): Promise<void> {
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
