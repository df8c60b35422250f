// Loads an archive's rows into the checkpoint tables while it is downloaded and verified.

import { RefusedError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { ArchiveRecord } from "../catalog/archives.js";
import { bypassGuard, takeSetupLock } from "../catalog/locks.js";
import {
  canHoldId,
  type Layout,
  layoutOf,
  readLayout,
  readShapes,
  rowsOf,
  TABLE_NAMES,
  type TableName,
  totalOf,
} from "../checkpoints/layout.js";
import { countRows, threadsWithRows } from "../checkpoints/scan.js";
import { type ReadContext, readVerified } from "../core/read-archive.js";
import { literal, type Transaction } from "../db/database.js";
import { sqlState } from "../db/postgres-errors.js";
import type { ArchiveHeader } from "../format/header.js";
import { createMissingTables, directTargets, requireColumns, Staging } from "./staging.js";

export interface RestoreTarget {
  schema: string;
  threadId: string;
}

export interface Loaded {
  rows: number;
  /** The thread already had rows. */
  merged: boolean;
  /** A turn had already run without its history. See `Staging.turnRanWithoutValues`. */
  damagedTurn: boolean;
}

interface LoadOptions {
  /** Refuse unless the live rows show that they continue the archive. */
  onlyUnderContinuation: boolean;
  /** Go through temporary tables even when the thread has no rows. */
  staged: boolean;
}

interface RowLoader {
  load(table: TableName, file: AsyncIterable<Buffer>): Promise<unknown>;
  finish(): Promise<Loaded>;
}

/** The application wrote to the thread while it was being copied in. Another try will see its rows and merge. */
export class ConcurrentWriteError extends Error {}

/** The SQLSTATE of a serialization failure, which READ COMMITTED never raises by itself. */
export const ROWS_DELETED = "40001";

/** The target id has rows or an archive that this archive is not the history of. */
export class IdTakenError extends RefusedError {}

/** The live rows and the archive began alike, and each has turns that the other lacks. */
export class ForkedThreadError extends IdTakenError {}

/**
 * Returns a check for the commit, if the thread has rows: it fails with `ROWS_DELETED` once the application has begun to
 * delete them. That DELETE cannot see the restored rows, so they would bring the chat back.
 */
export async function deletionChecks(tx: Transaction, layout: Layout, threadId: string): Promise<string[]> {
  const rows = (table: TableName): string => rowsOf(layout, table, [threadId]);
  const [live] = await tx.query<{ xmin: string }>(`select xmin::text ${rows("checkpoints")} limit 1`);
  if (!live) return [];
  // A saver may begin its delete with either table. A foreign key has this transaction lock rows too.
  const deleters = `select xmax ${rows("checkpoints")} union all select xmax ${rows("checkpoint_blobs")}`;
  const check = `begin
    if exists (select from (${deleters}) r join pg_locks on transactionid = r.xmax
        where r.xmax::text <> '0' and pid is distinct from pg_backend_pid())
      or not exists (select ${rows("checkpoints")} and xmin::text = ${literal(live.xmin)})
    then raise 'the application deleted rows of the thread meanwhile' using errcode = '${ROWS_DELETED}'; end if; end`;
  return [`do ${literal(check)}`];
}

/** Loads an archive and the parents that it needs, newest first, so that the newer row always wins. */
export async function loadWithParents(
  context: ReadContext,
  tx: Transaction,
  archives: ArchiveRecord[],
  target: RestoreTarget,
  options: LoadOptions,
): Promise<Loaded> {
  await bypassGuard(tx);
  const total: Loaded = { rows: 0, merged: false, damagedTurn: false };
  let compareWithLive = true;
  for (const archive of archives) {
    const newest = archive === archives[0];
    const loaded = await loadArchive(context, tx, archive, target, { ...options, compareWithLive });
    if (newest) total.merged = loaded.merged;
    // An archive with no root checkpoint fits under any live rows, so its parent must be compared with them too.
    compareWithLive &&= total.merged && archive.headCheckpointId === null;
    total.rows += loaded.rows;
    total.damagedTurn ||= loaded.damagedTurn && newest;
  }
  return total;
}

async function loadArchive(
  context: ReadContext,
  tx: Transaction,
  archive: ArchiveRecord,
  target: RestoreTarget,
  options: LoadOptions & { compareWithLive: boolean },
): Promise<Loaded> {
  let loader: RowLoader | undefined;
  await readVerified(context, archive, {
    async header(header) {
      loader = await openRowLoader(tx, header, target, options);
    },
    async member(table, file) {
      await loader?.load(table, file);
    },
  });
  if (!loader) throw new Error("An archive was read without its header");
  return loader.finish();
}

/** Copies straight into the tables where it can. To merge, rename or convert, it goes through temporary ones. */
async function openRowLoader(
  tx: Transaction,
  header: ArchiveHeader,
  target: RestoreTarget,
  options: LoadOptions & { compareWithLive: boolean },
): Promise<RowLoader> {
  const layout = await ensureTables(tx, target.schema, header);
  requireIdFits(layout, target.threadId);
  requireColumns(header.tables, layout, header.rows);
  const merged = (await threadsWithRows(tx, layout, [target.threadId])).size > 0;
  if (!merged && options.onlyUnderContinuation) throw idTaken(target);
  const plain = !merged && !options.staged && header.threadId === target.threadId;
  const direct = plain ? directTargets(header.tables, layout) : null;
  if (direct) {
    const rows = totalOf(header.rows);
    return {
      load: (table, file) =>
        tx.copyIn(direct[table], file).catch((error: unknown) => {
          throw sqlState(error) === "23505"
            ? new ConcurrentWriteError("A restored row's key is taken", { cause: error })
            : error;
        }),
      async finish() {
        if ((await countRows(tx, layout, [target.threadId])) !== rows)
          throw new ConcurrentWriteError("The thread's rows changed");
        return { rows, merged, damagedTurn: false };
      },
    };
  }
  const staging = await Staging.create(tx, header.tables, layout, target.threadId);
  return {
    load: (table, file) => tx.copyIn(staging.target(table), file),
    async finish() {
      await staging.requireLosslessColumns();
      const relation = options.compareWithLive ? await staging.compareWithLiveRows() : "continues";
      if (relation === "forked") throw threadForked(target);
      if (relation === "different" || (relation !== "continues" && options.onlyUnderContinuation)) {
        throw idTaken(target);
      }
      const damagedTurn = merged && (await staging.turnRanWithoutValues());
      return { rows: await staging.merge(), merged, damagedTurn };
    },
  };
}

async function ensureTables(tx: Transaction, schema: string, header: ArchiveHeader): Promise<Layout> {
  const shapes = await readShapes(tx, schema);
  if (TABLE_NAMES.every((table) => shapes[table])) return layoutOf(schema, shapes);
  await takeSetupLock(tx);
  await createMissingTables(tx, schema, header.tables, header.migrations);
  return readLayout(tx, schema);
}

function requireIdFits(layout: Layout, threadId: string): void {
  if (TABLE_NAMES.every((table) => canHoldId(layout.tables[table], threadId))) return;
  throw new RefusedError(`The tables in ${quoted(layout.schema)} cannot hold the id ${quoted(threadId)}`, {
    hint: "An operator can restore it under an id that fits their thread_id column.",
    cliHint: "Restore it with --as and an id that fits their thread_id column.",
  });
}

function threadForked({ schema, threadId }: RestoreTarget): ForkedThreadError {
  return new ForkedThreadError(
    `Thread ${quoted(threadId)} in schema ${quoted(schema)} has gone on differently from this archive`,
    {
      hint: "An operator can restore this one beside it, under a new id or in another schema.",
      cliHint: "Restore this one beside it, with --as NEW_ID or --to-schema NAME.",
    },
  );
}

export function idTaken({ schema, threadId }: RestoreTarget): RefusedError {
  return new IdTakenError(`A different conversation has the id ${quoted(threadId)} in schema ${quoted(schema)}`, {
    hint: "An operator can restore this one beside it, under a new id or in another schema.",
    cliHint: "Restore this one beside it, with --as NEW_ID or --to-schema NAME.",
  });
}
