import { createReadStream } from "node:fs";
import { type KeySettings, openerOf } from "../archive/age/keyring.js";
import { readArchive } from "../archive/read.js";
import { readArchives } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { DamagedError, KeyError, NotFoundError, NotReadyError, UsageError } from "../errors.js";
import { buildReplay } from "../replay/build.js";
import { diffCheckpoints } from "../replay/diff.js";
import { type History, readHistory } from "../replay/history.js";
import type { CheckpointDiff, Replay } from "../replay/model.js";
import { type Moment, momentOf } from "../replay/moment.js";
import { ThreadRows } from "../replay/thread-rows.js";
import type { Settings } from "../settings/settings.js";
import { quoted } from "../text.js";
import type { Context } from "./context.js";
import { chainOf } from "./reading/chain.js";
import { collector, gatherArchives, gatherRows } from "./reading/gather-rows.js";
import { refuseIfErasedSince } from "./reading/later-changes.js";
import { openSource } from "./reading/source.js";
import { startThaw } from "./reading/thaw.js";
import { chooseThread } from "./selection/choose.js";

/** A thread that has been read. Asking it things reads nothing more. */
export interface Recording {
  threadId: string;
  /** With the state at the head, or at the checkpoint given. */
  replay(at?: string): Replay;
  diff(from: string, to: string): CheckpointDiff;
  /** By step numbers. After the first call, it costs only what that step's state does. */
  moment(number: number, from: number | null): Moment;
}

/** Reads a thread's archives and live rows, and journals the reading. Executes nothing and changes no checkpoint. */
export async function openRecording(
  context: Context,
  id: string,
  { generation }: { generation?: number | undefined } = {},
): Promise<Recording> {
  const { db, settings } = context;
  const { schema, threadId } = await chooseThread(context, id);
  const source = await openSource(context, schema);
  const all = source.hasCatalog ? await readArchives(db, schema, [threadId]) : [];
  const archives = generation === undefined ? all : chainOf({ schema, threadId }, all, generation).reverse();
  if (generation !== undefined) await refuseIfErasedSince(context, { schema, threadId });
  const reading = generation === undefined ? gatherRows(context, source, threadId) : gatherArchives(context, archives);
  const rows = await reading.catch(async (error: unknown) => {
    throw error instanceof NotReadyError ? await startThaw(context, archives) : error;
  });
  if (rows.generations.size === 0) {
    throw new NotFoundError(`There is no thread ${quoted(threadId)} in schema ${quoted(schema)}, live or archived`, {
      hint: "Run `coldthread list` or `coldthread search` to find it.",
    });
  }
  if (source.hasCatalog) {
    const details = { generations: [...rows.generations.keys()] };
    await appendJournal(db, context.author, [{ action: "replay", thread: { schema, threadId }, details }]);
  }
  return recordingOf(rows, schema, threadId, settings.langgraphAesKey);
}

/** Needs no database or store. The file is checked against its own manifest. */
export async function openRecordingFile(
  path: string,
  keys: KeySettings & Pick<Settings, "langgraphAesKey"> = {},
): Promise<Recording> {
  const rows = new ThreadRows();
  try {
    const { header } = await readArchive(createReadStream(path), collector(rows), { openHeader: openerOf(keys) });
    return recordingOf(rows, header.schema, header.threadId, keys.langgraphAesKey);
  } catch (cause) {
    if (cause instanceof KeyError)
      throw new KeyError(`Cannot open ${quoted(path)}: ${cause.message}`, { hint: cause.hint });
    if (cause instanceof DamagedError) {
      const hint = "Give a .tar.zst or .tar.zst.age file just as the store holds it.";
      throw new DamagedError(`${quoted(path)} is damaged, or is no archive: ${cause.message}`, { hint, cause });
    }
    if (!(cause instanceof Error && "syscall" in cause && "code" in cause)) throw cause;
    throw new UsageError(`Cannot read ${quoted(path)} (${cause.code})`, {
      hint: "Check the path given to --file.",
      cause,
    });
  }
}

/** What happened in a thread, step by step. */
export async function replay(
  context: Context,
  threadId: string,
  options: { at?: string; generation?: number } = {},
): Promise<Replay> {
  return (await openRecording(context, threadId, options)).replay(options.at);
}

function recordingOf(rows: ThreadRows, schema: string, threadId: string, aesKey: string | undefined): Recording {
  let history: History | undefined;
  return {
    threadId,
    moment(number, from) {
      history ??= readHistory(rows, { aesKey });
      return momentOf(history, number, from);
    },
    replay: (at) => buildReplay(rows, { schema, threadId, aesKey, at }),
    diff: (from, to) => diffCheckpoints(rows, from, to, { aesKey }),
  };
}
