import pLimit from "p-limit";
import type { ArchiveRecord } from "../catalog/archives.js";
import { appendJournal } from "../catalog/journal.js";
import { archivePages, countArchives } from "../catalog/listing.js";
import { addMetadata } from "../catalog/pins.js";
import { newestValues, type RootMetadata } from "../checkpoints/archived-metadata.js";
import type { TableShape } from "../checkpoints/tables.js";
import { splitRows } from "../db/copy-format.js";
import { NotReadyError, UsageError } from "../errors.js";
import { RowFields } from "../replay/row-fields.js";
import type { Context } from "./context.js";
import { requireCatalog } from "./init.js";
import { readPinned } from "./reading/read-pinned.js";
import { thawsBegun } from "./reading/thaw.js";
import { explainFailure } from "./restoring/restore-thread.js";
import { stopsEveryThread } from "./results/outage.js";
import { addShortfall, failed, noShortfall, type Shortfall, type Watch } from "./results/outcomes.js";

export interface ReindexRequest {
  /** The settings' `index` by default. */
  keys?: string[] | undefined;
  /** Leave out archives that are known to be damaged, for a caller that has reported them. */
  skipDamaged?: boolean;
}

export interface ReindexReport extends Pick<Shortfall, "failed" | "failures"> {
  keys: string[];
  /** Archives that lacked one of the keys, and now have them all. */
  indexed: number;
  storedBytes: number;
}

const AT_ONCE = 16;

/** Reads each archive that was never indexed by one of the keys, in every schema, and adds them to its record. */
export async function reindex(
  context: Context,
  request: ReindexRequest = {},
  watch: Watch = {},
): Promise<ReindexReport> {
  const { db, settings } = context;
  const keys = [...new Set(request.keys ?? settings.index)];
  if (keys.length === 0 || keys.some((key) => key === "" || key.includes("\0"))) {
    throw new UsageError("No metadata key was named", {
      hint: "Add it to `index` in the settings, as in `index: [user_id]`.",
    });
  }
  await Promise.all([requireCatalog(context), context.store()]);
  const total = await countArchives(db, { lacking: keys });
  const shortfall = noShortfall();
  let [indexed, storedBytes, fatal] = [0, 0, false];
  for await (const page of archivePages(db, { lacking: keys })) {
    const additions: Pick<ArchiveRecord, "key" | "metadata">[] = [];
    await pLimit(AT_ONCE).map(page, async (archive) => {
      if (fatal || watch.signal?.aborted || (request.skipDamaged && archive.damage !== null)) return;
      try {
        additions.push({ key: archive.key, metadata: await readMetadata(context, archive, keys) });
        storedBytes += archive.storedBytes;
      } catch (cause) {
        const error = await explainFailure(context, [archive], cause).catch((failure: unknown) => failure);
        addShortfall(
          shortfall,
          archive.schema,
          failed(archive.threadId, error instanceof NotReadyError ? thawsBegun("reindex") : error),
        );
        fatal ||= await stopsEveryThread(context, error);
      }
      watch.onProgress?.({ done: indexed + additions.length + shortfall.failed, total, bytes: storedBytes });
    });
    await record(context, keys, additions);
    indexed += additions.length;
    if (fatal || watch.signal?.aborted) break;
  }
  return { keys, indexed, storedBytes, failed: shortfall.failed, failures: shortfall.failures };
}

/** As archiving would have had it: for each key, its value in the newest root checkpoint that has one. */
async function readMetadata(
  context: Context,
  archive: ArchiveRecord,
  keys: string[],
): Promise<ArchiveRecord["metadata"]> {
  const newest = new Map<string, { id: string; value: string }>();
  let shape: TableShape | undefined;
  await readPinned(context, archive, {
    header(header) {
      shape = header.tables.checkpoints;
    },
    async member(table, file) {
      if (table !== "checkpoints" || !shape) return;
      const roots: RootMetadata[] = [];
      for await (const rows of splitRows(file)) {
        for (const row of rows) {
          const fields = new RowFields(table, shape, row);
          const json = fields.text("checkpoint_ns") === "" ? fields.bytes("metadata")?.toString() : undefined;
          if (json !== undefined) roots.push({ id: fields.text("checkpoint_id") ?? "", json });
        }
      }
      for (const found of await newestValues(context.db, roots, keys)) {
        if (found.id >= (newest.get(found.key)?.id ?? "")) newest.set(found.key, found);
      }
    },
  });
  return Object.fromEntries(keys.map((key) => [key, newest.get(key)?.value ?? null]));
}

async function record(
  { db, author }: Context,
  keys: string[],
  additions: Pick<ArchiveRecord, "key" | "metadata">[],
): Promise<void> {
  if (additions.length === 0) return;
  await db.transaction(async (tx) => {
    await addMetadata(tx, additions);
    await appendJournal(tx, author, [{ action: "reindex", details: { keys, archives: additions.length } }]);
  });
}
