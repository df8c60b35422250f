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
  TABLE_NAMES,
  type TableName,
  totalOf,
} from "../checkpoints/layout.js";
import { countRows, threadsWithRows } from "../checkpoints/scan.js";
import { type ReadContext, readVerified } from "../core/read-archive.js";
import type { Transaction } from "../db/database.js";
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
  /** See `Staging.turnRanWithoutValues`. */
  damagedTurn: boolean;
}

export interface LoadOptions {
  /** Refuse unless the live rows show that they continue the archive. */
  onlyUnderContinuation: boolean;
  /** Go through temporary tables even when the thread has no rows. */
  staged: boolean;
}

/** Loads an archive and the parents that it needs, newest first, so that the newer row always wins. */
export async function loadWithParents(
  reader: ReadContext,
  tx: Transaction,
  chain: ArchiveRecord[],
  place: RestoreTarget,
  options: LoadOptions,
): Promise<Loaded> {
  await bypassGuard(tx);
  const total: Loaded = { rows: 0, merged: false, damagedTurn: false };
  let judging = true;
  for (const archive of chain) {
    const newest = archive === chain[0];
    const loaded = await loadArchive(reader, tx, archive, place, { ...options, judging });
    if (newest) total.merged = loaded.merged;
    // An archive with no root checkpoint fits under any conversation, so its parent has to say whose rows these are.
    judging &&= total.merged && archive.headCheckpointId === null;
    total.rows += loaded.rows;
    total.damagedTurn ||= loaded.damagedTurn && newest;
  }
  return total;
}

/** The application wrote to the thread while it was being copied in. Another try will see its rows and merge. */
export class ConcurrentWriteError extends Error {}

async function loadArchive(
  reader: ReadContext,
  tx: Transaction,
  archive: ArchiveRecord,
  place: RestoreTarget,
  options: LoadOptions & { judging: boolean },
): Promise<Loaded> {
  let sink: RowLoader | undefined;
  await readVerified(reader, archive, {
    async header(header) {
      sink = await openRowLoader(tx, header, place, options);
    },
    async member(table, file) {
      await sink?.take(table, file);
    },
  });
  if (!sink) throw new Error("An archive was read without its header");
  return sink.finish();
}

interface RowLoader {
  take(table: TableName, file: AsyncIterable<Buffer>): Promise<unknown>;
  finish(): Promise<Loaded>;
}

async function openRowLoader(
  tx: Transaction,
  header: ArchiveHeader,
  place: RestoreTarget,
  options: LoadOptions & { judging: boolean },
): Promise<RowLoader> {
  const layout = await ensureTables(tx, place.schema, header);
  requireIdFits(layout, place.threadId);
  requireColumns(header.tables, layout, header.rows);
  const merged = (await threadsWithRows(tx, layout, [place.threadId])).size > 0;
  if (!merged && options.onlyUnderContinuation) throw idTaken(place);
  const plain = !merged && !options.staged && header.threadId === place.threadId;
  const direct = plain ? directTargets(header.tables, layout) : null;
  if (direct) {
    const rows = totalOf(header.rows);
    return {
      take: (table, file) =>
        tx.copyIn(direct[table], file).catch((error: unknown) => {
          throw sqlState(error) === "23505"
            ? new ConcurrentWriteError("A restored row's key is taken", { cause: error })
            : error;
        }),
      async finish() {
        if ((await countRows(tx, layout, [place.threadId])) !== rows)
          throw new ConcurrentWriteError("The thread's rows changed");
        return { rows, merged, damagedTurn: false };
      },
    };
  }
  const staging = await Staging.create(tx, header.tables, layout, place.threadId);
  return {
    take: (table, file) => tx.copyIn(staging.target(table), file),
    async finish() {
      await staging.requireLosslessColumns();
      const kinship = options.judging ? await staging.compareWithLiveRows() : "continues";
      if (kinship === "forked") throw threadForked(place);
      if (kinship === "different" || (kinship !== "continues" && options.onlyUnderContinuation)) {
        throw idTaken(place);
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

export class IdTakenError extends RefusedError {}

export class ForkedThreadError extends IdTakenError {}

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
