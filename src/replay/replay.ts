import { createReadStream } from "node:fs";
import { DamagedError, KeyError, NotFoundError, NotReadyError, UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { readArchives } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { refuseIfErasedInStore } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import { openSource } from "../core/find-threads.js";
import { archiveWithParents, startThaw } from "../core/read-archive.js";
import { resolveThread } from "../core/select.js";
import { headerOpenerOf } from "../format/age.js";
import type { KeySettings } from "../format/age-keys.js";
import { readArchive } from "../format/archive.js";
import type { Settings } from "../settings/settings.js";
import { buildReplay, diffCheckpoints, type StateAtStep, stateAtStep } from "./build.js";
import { type History, readHistory } from "./history.js";
import type { CheckpointDiff, Replay } from "./model.js";
import { readArchivedRows, readThreadRows, rowCollector } from "./read-thread.js";
import { ThreadRows } from "./thread-rows.js";

/** A thread's rows in memory. Its methods read nothing more from Postgres or the store. */
export interface LoadedThread {
  threadId: string;
  /** With the state at the head, or at the checkpoint given. */
  replay(at?: string): Replay;
  diff(from: string, to: string): CheckpointDiff;
  /** The state at a step, and the changes since step `from`. After the first call, it builds only those two states. */
  stateAtStep(number: number, from: number | null): StateAtStep;
}

/** What happened in a thread, step by step. */
export async function replay(
  context: Context,
  threadId: string,
  options: { at?: string; generation?: number } = {},
): Promise<Replay> {
  return (await loadThread(context, threadId, options)).replay(options.at);
}

/** Reads a thread's archives and live rows, and journals the read. Executes nothing and changes no checkpoint. */
export async function loadThread(
  context: Context,
  id: string,
  { generation }: { generation?: number | undefined } = {},
): Promise<LoadedThread> {
  const { db, settings } = context;
  const { schema, threadId } = await resolveThread(context, id);
  const source = await openSource(context, schema);
  const allArchives = source.hasCatalog ? await readArchives(db, schema, [threadId]) : [];
  const archives =
    generation === undefined
      ? allArchives
      : archiveWithParents({ schema, threadId }, allArchives, generation).reverse();
  if (generation !== undefined) await refuseIfErasedInStore(context, { schema, threadId });
  const pendingRows =
    generation === undefined ? readThreadRows(context, source, threadId) : readArchivedRows(context, archives);
  const rows = await pendingRows.catch(async (error: unknown) => {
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
  return toLoadedThread(rows, schema, threadId, settings.langgraphAesKey);
}

/** Needs no database or store. The file is checked against its own manifest. */
export async function loadThreadFromFile(
  path: string,
  keys: KeySettings & Pick<Settings, "langgraphAesKey"> = {},
): Promise<LoadedThread> {
  const rows = new ThreadRows();
  try {
    const { header } = await readArchive(createReadStream(path), rowCollector(rows), {
      openHeader: headerOpenerOf(keys),
    });
    return toLoadedThread(rows, header.schema, header.threadId, keys.langgraphAesKey);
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

function toLoadedThread(rows: ThreadRows, schema: string, threadId: string, aesKey: string | undefined): LoadedThread {
  let history: History | undefined;
  return {
    threadId,
    stateAtStep(number, from) {
      history ??= readHistory(rows, { aesKey });
      return stateAtStep(history, number, from);
    },
    replay: (at) => buildReplay(rows, { schema, threadId, aesKey, at }),
    diff: (from, to) => diffCheckpoints(rows, from, to, { aesKey }),
  };
}
