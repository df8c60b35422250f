import { DamagedError, NotReadyError, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, readArchives } from "../catalog/archives.js";
import { readThread } from "../catalog/threads.js";
import { streamThread, type TableRows } from "../checkpoints/copy-out.js";
import type { Layout } from "../checkpoints/layout.js";
import { refuseIfErasedInStore } from "../core/catalog-behind.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import { readVerified } from "../core/read-archive.js";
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

/** Also says which archives were read. `witness` may take the live rows as they pass, in their snapshot. */
export async function readRowsAndArchives(
  context: Context,
  source: ThreadSource,
  threadId: string,
  witness?: (sql: Sql, layout: Layout, runs: AsyncIterable<TableRows>) => Promise<void>,
): Promise<{ rows: ThreadRows; archives: ArchiveRecord[] }> {
  const { db } = context;
  const { schema, hasCatalog, layout } = source;
  const newestGeneration = async (sql: Sql): Promise<number> =>
    hasCatalog ? (await readThread(sql, schema, threadId)).newestGeneration : 0;
  if (hasCatalog) await refuseIfErasedInStore(context, { schema, threadId });
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const archives = hasCatalog ? await readArchives(db, schema, [threadId]) : [];
    const rows = await readArchivedRows(context, archives);
    if (!layout) return { rows, archives };
    const whole = await db.transaction(
      async (tx) => {
        // Rows that were archived since the catalog was read would be in neither place.
        if ((await newestGeneration(tx)) !== (archives.at(-1)?.generation ?? 0)) return false;
        const runs = collectLiveRows(rows, layout, streamThread(tx, layout, threadId));
        await witness?.(tx, layout, runs);
        for await (const _ of runs);
        return true;
      },
      { snapshot: true },
    );
    if (whole) return { rows, archives };
  }
  throw new UnavailableError(`Thread ${quoted(threadId)} keeps being archived while it is read`, {
    hint: "Run it again.",
  });
}

async function* collectLiveRows(
  rows: ThreadRows,
  layout: Layout,
  runs: AsyncIterable<TableRows>,
): AsyncGenerator<TableRows> {
  for await (const run of runs) {
    for (const row of run.rows) rows.add("live", run.table, layout.tables[run.table], row);
    yield run;
  }
}

/** `archives` are oldest first. */
export async function readArchivedRows(context: Context, archives: ArchiveRecord[]): Promise<ThreadRows> {
  const rows = new ThreadRows();
  for (const archive of archives) {
    await readVerified(context, archive, rowCollector(rows)).catch(async (error: unknown) => {
      // A damaged row can upset the collector before the digest that would expose it has arrived.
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
      for await (const run of splitRows(file)) {
        if (current) for (const row of run) rows.add(current.generation, table, current.tables[table], row);
      }
    },
  };
}
