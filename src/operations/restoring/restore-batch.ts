import pLimit from "p-limit";
import { FRAMING_BYTES } from "../../archive/contents.js";
import type { ArchiveHeader } from "../../archive/header.js";
import { type ArchiveRecord, readCurrentArchives } from "../../catalog/archives.js";
import { appendJournal } from "../../catalog/journal.js";
import { tryLockThreads } from "../../catalog/locks.js";
import { setStatuses } from "../../catalog/threads.js";
import { passGuard } from "../../checkpoints/guard.js";
import { canHoldId, type Layout, readLayout } from "../../checkpoints/layout.js";
import { countRows, threadsWithRows } from "../../checkpoints/presence.js";
import { directTargets } from "../../checkpoints/staging.js";
import { type PerTable, perTable, TABLE_NAMES, totalOf } from "../../checkpoints/tables.js";
import { joinCopyFiles } from "../../db/copy-format.js";
import type { Transaction } from "../../db/transaction.js";
import { DamagedError, UnavailableError } from "../../errors.js";
import type { Limits } from "../../settings/settings.js";
import type { Context } from "../context.js";
import { catalogIsCurrent, refuseIfChangedSince } from "../reading/later-changes.js";
import { readPinned } from "../reading/read-pinned.js";
import { Contested } from "./load.js";
import { type Restored, restoreEntry } from "./restore-thread.js";

/** An archive that has passed all its checks, with its `COPY` files in memory. */
interface Unpacked {
  archive: ArchiveRecord;
  header: ArchiveHeader;
  files: PerTable<Buffer[][]>;
}

const READS_AT_ONCE = 16;

/** Groups those of the threads that are simply archived, and small enough to share a batch. */
export async function restoreBatches(
  { db, settings }: Context,
  schema: string,
  threadIds: string[],
): Promise<ArchiveRecord[][]> {
  const archives = await readCurrentArchives(db, schema, threadIds, "archived");
  return grouped(
    [...archives.values()].filter(({ needsParent }) => !needsParent),
    settings.limits,
  );
}

function grouped(archives: ArchiveRecord[], { batchThreads, batchBytes }: Limits): ArchiveRecord[][] {
  const batches: { archives: ArchiveRecord[]; bytes: number }[] = [];
  for (const archive of archives) {
    const last = batches.at(-1);
    if (last && last.archives.length < batchThreads && last.bytes + archive.sourceBytes <= batchBytes) {
      last.archives.push(archive);
      last.bytes += archive.sourceBytes;
    } else batches.push({ archives: [archive], bytes: archive.sourceBytes });
  }
  return batches.map((batch) => batch.archives).filter((batch) => batch.length > 1);
}

/**
 * Restores many threads in one transaction, with one `COPY` for each table, and returns those. It never throws: what it
 * leaves out is for `restoreThread`, which can merge, convert, wait and explain.
 */
export async function restoreBatch(context: Context, schema: string, archives: ArchiveRecord[]): Promise<Restored[]> {
  const started = performance.now();
  const current = await catalogIsCurrent(context).catch(() => false);
  let outage = false;
  const unpacked = await pLimit(READS_AT_ONCE).map(archives, async (archive) => {
    if (outage) return [];
    try {
      if (!current) await refuseIfChangedSince(context, [archive]);
      return await unpack(context, archive);
    } catch (error) {
      outage ||= error instanceof UnavailableError;
      return [];
    }
  });
  const restored = await context.db.transaction((tx) => load(context, tx, schema, unpacked.flat())).catch(() => []);
  for (const { result } of restored) context.onRestore?.(result, (performance.now() - started) / 1000);
  return restored;
}

async function unpack(context: Context, archive: ArchiveRecord): Promise<Unpacked[]> {
  const files = perTable((): Buffer[][] => []);
  const found: Unpacked[] = [];
  let room = archive.sourceBytes;
  await readPinned(context, archive, {
    header: (header) => void found.push({ archive, header, files }),
    async member(table, file) {
      const chunks: Buffer[] = [];
      room += FRAMING_BYTES;
      for await (const chunk of file) {
        room -= chunk.length;
        if (room < 0) throw new DamagedError("it holds more than its record says");
        chunks.push(chunk);
      }
      files[table].push(chunks);
    },
  });
  return found;
}

async function load(context: Context, tx: Transaction, schema: string, unpacked: Unpacked[]): Promise<Restored[]> {
  const layout = await readLayout(tx, schema);
  const locked = await tryLockThreads(
    tx,
    schema,
    unpacked.map(({ archive }) => archive.threadId),
  );
  // The archives were read before the locks, and a thread may have been restored, forgotten or erased since.
  const current = await readCurrentArchives(tx, schema, [...locked], "archived");
  const present = await threadsWithRows(tx, layout, [...locked]);
  const ready = unpacked.filter(
    ({ archive: { threadId, key } }) => current.get(threadId)?.key === key && !present.has(threadId),
  );

  await passGuard(tx);
  const loaded = await copyIn(tx, layout, ready);
  const threadIds = loaded.map(({ threadId }) => threadId);
  const rows = loaded.reduce((sum, thread) => sum + thread.rows, 0);
  if ((await countRows(tx, layout, threadIds)) !== rows) throw new Contested("A thread's rows changed");
  await setStatuses(
    tx,
    schema,
    loaded.map(({ threadId, generation }) => ({ threadId, generation, status: "live", restored: true })),
  );
  await appendJournal(
    tx,
    context.author,
    loaded.map((thread) =>
      restoreEntry({ schema, threadId: thread.threadId, cause: "among others" }, thread.generation, thread),
    ),
  );
  return loaded;
}

/** Loads those archives whose columns the tables have as they are. */
async function copyIn(tx: Transaction, layout: Layout, threads: Unpacked[]): Promise<Restored[]> {
  const filesByTarget = new Map<string, Buffer[][]>();
  const loaded: Restored[] = [];
  for (const { archive, header, files } of threads) {
    const { threadId, generation, sourceBytes } = archive;
    const targets = directTargets(header.tables, layout);
    if (!targets || !TABLE_NAMES.every((table) => canHoldId(layout.tables[table], threadId))) continue;
    for (const table of TABLE_NAMES) {
      const gathered = filesByTarget.get(targets[table]) ?? [];
      filesByTarget.set(targets[table], gathered);
      gathered.push(...files[table]);
    }
    loaded.push({
      result: "restored",
      threadId,
      generation,
      sourceBytes,
      rows: totalOf(header.rows),
      merged: false,
      damagedTurn: false,
    });
  }
  for (const [target, files] of filesByTarget) await tx.copyIn(target, joinCopyFiles(files));
  return loaded;
}
