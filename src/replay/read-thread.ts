// Reads a thread's rows from its archives and from Postgres, for replay, search and export.

import { DamagedError, NotReadyError, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { readThread } from "../catalog/threads.js";
import { streamThread, type TableRows } from "../checkpoints/copy-out.js";
import type { Layout } from "../checkpoints/layout.js";
import { refuseIfErasedInStore } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import { nullIfSuperseded, readVerified } from "../core/read-archive.js";
import { splitRows } from "../db/copy.js";
import type { Sql } from "../db/database.js";
import type { ArchiveVisitor } from "../format/archive.js";
import type { ArchiveHeader } from "../format/header.js";
import { ThreadRows } from "./thread-rows.js";

const ATTEMPTS = 5;

/** Every generation of a thread, then its live rows, as they stood at one moment. */
export async function readThreadRows(context: Context, source: ThreadSource, threadId: string): Promise<ThreadRows> {
  return (await readRowsAndArchives(context, source, threadId)).rows;
}

/**
 * Like `readThreadRows`, with the archives that it read. `onLiveRows` may read the live rows too, in the same snapshot.
 */
export async function readRowsAndArchives(
  context: Context,
  source: ThreadSource,
  threadId: string,
  onLiveRows?: (sql: Sql, layout: Layout, chunks: AsyncIterable<TableRows>) => Promise<void>,
): Promise<{ rows: ThreadRows; archives: ArchiveRecord[] }> {
  const { db } = context;
  const { schema, hasCatalog, layout } = source;
  const newestGeneration = async (sql: Sql): Promise<number> =>
    hasCatalog ? (await readThread(sql, schema, threadId)).newestGeneration : 0;
  if (hasCatalog) await refuseIfErasedInStore(context, { schema, threadId });
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const archives = hasCatalog ? await readArchives(db, schema, [threadId]) : [];
    const rows = await readArchivedRows(context, archives).catch(nullIfSuperseded);
    if (!rows) continue;
    if (!layout) return { rows, archives };
    const consistent = await db.transaction(
      async (tx) => {
        // Rows that were archived since the catalog was read would be in neither place.
        if ((await newestGeneration(tx)) !== (archives.at(-1)?.generation ?? 0)) return false;
        const chunks = collectLiveRows(rows, layout, streamThread(tx, layout, threadId));
        await onLiveRows?.(tx, layout, chunks);
        for await (const _ of chunks);
        return true;
      },
      { snapshot: true },
    );
    if (consistent) return { rows, archives };
  }
  throw new UnavailableError(`Thread ${quoted(threadId)} keeps being archived while it is read`, {
    hint: "Run it again.",
  });
}

async function* collectLiveRows(
  rows: ThreadRows,
  layout: Layout,
  chunks: AsyncIterable<TableRows>,
): AsyncGenerator<TableRows> {
  for await (const chunk of chunks) {
    for (const row of chunk.rows) rows.add("live", chunk.table, layout.tables[chunk.table], row);
    yield chunk;
  }
}

/** `archives` are oldest first. */
export async function readArchivedRows(context: Context, archives: ArchiveRecord[]): Promise<ThreadRows> {
  const rows = new ThreadRows();
  for (const archive of archives) {
    await readVerified(context, archive, rowCollector(rows)).catch(async (error: unknown) => {
      // A damaged row can make decoding fail before the archive's hash is checked. Reading the archive again without
      // decoding reports the damage, if that was the cause.
      if (!(error instanceof DamagedError || error instanceof NotReadyError)) await readVerified(context, archive);
      throw error;
    });
  }
  return rows;
}

export function rowCollector(rows: ThreadRows): ArchiveVisitor {
  let current: ArchiveHeader | undefined;
  return {
    header(header) {
      current = header;
      rows.setParent(header.generation, header.parent);
    },
    async member(table, file) {
      for await (const chunk of splitRows(file)) {
        if (current) for (const row of chunk) rows.add(current.generation, table, current.tables[table], row);
      }
    },
  };
}
