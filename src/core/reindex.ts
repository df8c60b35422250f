import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { NotReadyError, UsageError } from "../base/errors.js";
import type { ArchiveRecord } from "../catalog/archives.js";
import { openDroppedThreadTest } from "../catalog/dropped-entries.js";
import { commitIntents, lockOpenIntents, recordIntents, resolveIntents } from "../catalog/intents.js";
import { appendJournal } from "../catalog/journal.js";
import { type AddedLabels, addArchiveLabels, addLabelKeys, noteLabels, readNotedLabels } from "../catalog/labels.js";
import { type ArchiveFilter, archivePages, countArchives } from "../catalog/listing.js";
import { catalogVersion } from "../catalog/migrate.js";
import {
  type ArchivedMetadata,
  checkExternalLabelSources,
  externalLabelKeys,
  type FoundLabel,
  readArchivedLabels,
  readCheckpointLabels,
  readExternalLabels,
} from "../checkpoints/labels.js";
import type { PerTable, TableShape } from "../checkpoints/layout.js";
import { RowFields } from "../checkpoints/row-fields.js";
import { splitRows } from "../db/copy.js";
import { labelsAndOwnersSchema } from "../format/header.js";
import { addLabels, labelKeys } from "../policy/labels.js";
import { newLabelFileKey } from "../store/layout.js";
import type { Context } from "./context.js";
import { openSource, resolveSchemas, type ThreadSource, threadIdPages, writeUnlessErased } from "./find-threads.js";
import { removeLeftovers } from "./finish-uploads.js";
import { claimStore, requireCatalog } from "./init.js";
import { indexedMetadata, newestValues } from "./labels.js";
import {
  addUnfinishedThread,
  failed,
  noUnfinishedThreads,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "./outcomes.js";
import { requireOwnStore } from "./ownership.js";
import { explainReadFailure, readVerified, thawsBegun } from "./read-archive.js";
import { writeRecord } from "./stored-records.js";

const ARCHIVES_AT_ONCE = 16;

export interface ReindexRequest {
  /** The settings' label keys by default. */
  keys?: string[] | undefined;
}

export interface ReindexReport extends Pick<UnfinishedThreads, "failed" | "failures"> {
  keys: string[];
  /** Archives that had not been read for one of the keys, or that gained labels from the settings' `labels`. */
  indexed: number;
  /** Live threads that gained labels from the settings' `labels`. */
  labelled: number;
  storedBytes: number;
}

/** Records the labels that archives hold for these keys, in every schema, and those that the settings' `labels` give. */
export async function reindex(
  context: Context,
  request: ReindexRequest = {},
  watch: Watch = {},
): Promise<ReindexReport> {
  const { db, settings } = context;
  const keys = [...new Set(request.keys ?? labelKeys(settings))];
  if (keys.length === 0 || keys.some((key) => key === "" || key.includes("\0"))) {
    throw new UsageError("No label key was named", {
      hint: "Add it to `index` in the settings, as in `index: [user_id]`.",
    });
  }
  const hasExternalKeys = externalLabelKeys(settings.labels).some((key) => keys.includes(key));
  await Promise.all([
    hasExternalKeys && (await catalogVersion(db)) === 0 ? claimStore(context) : requireCatalog(context),
    context.store(),
  ]);
  await addLabelKeys(db, keys);
  const report = await labelArchives(context, { lacking: keys }, keys, watch);
  for (const schema of await resolveSchemas(context)) {
    const source = await openSource(context, schema);
    await saveMissingJournalNames(context, source, watch.signal);
    if (!hasExternalKeys) continue;
    report.indexed += await recordExternalLabelsOfArchives(context, source, keys, watch.signal);
    report.labelled += await recordListedForLive(context, source, watch.signal);
  }
  return report;
}

/**
 * The journal names a thread by its digest, and saves the id of one that has no archive. The first release saved none,
 * and a rebuild finds none, so their live threads are found by hashing every id, which is too slow for a listing.
 */
async function saveMissingJournalNames({ db }: Context, { layout }: ThreadSource, signal?: AbortSignal): Promise<void> {
  if (!layout) return;
  const hasDroppedEntries = await openDroppedThreadTest(db);
  const withDigests = "unnest($2::text[]) as live(id), coldthread.thread_digest($1, live.id) digest";
  for await (const { ids } of threadIdPages(db, { layouts: [layout] })) {
    if (signal?.aborted) return;
    const rows = await db.query<{ id: string; digest: string; inTable: boolean }>(
      `select id, digest, exists (select from coldthread.journal where thread_digest = digest offset 0) as "inTable"
        from ${withDigests}
        where not exists (select from coldthread.archives where schema_name = $1 and thread_id = live.id offset 0)`,
      [layout.schema, ids],
    );
    const unnamed = rows.filter(({ digest, inTable }) => inTable || hasDroppedEntries(digest)).map(({ id }) => id);
    await writeUnlessErased(db, layout, unnamed, async (tx, threadIds) => {
      await tx.query(
        `insert into coldthread.journal_names select digest, $1, id from ${withDigests} order by 1 on conflict do nothing`,
        [layout.schema, threadIds],
      );
    });
  }
}

/** Reads each archive that the filter chooses, and adds what its checkpoints say of the keys to its record. */
export async function labelArchives(
  context: Context,
  filter: ArchiveFilter,
  keys: string[],
  { onProgress, signal, skipDamaged }: Watch & { skipDamaged?: boolean | undefined } = {},
): Promise<ReindexReport> {
  const total = onProgress ? await countArchives(context.db, filter) : null;
  const unfinished = noUnfinishedThreads();
  let [indexed, storedBytes, fatal] = [0, 0, false];
  for await (const page of archivePages(context.db, filter)) {
    const additions: AddedLabels[] = [];
    await pLimit(ARCHIVES_AT_ONCE).map(page, async (archive) => {
      if (fatal || signal?.aborted || (skipDamaged && archive.damage !== null)) return;
      try {
        const found = await readLabelsIn(context, archive, keys);
        additions.push({
          key: archive.key,
          ...addLabels(archive, found, keys),
          metadata: indexedMetadata(newestValues(found), keys),
        });
        storedBytes += archive.storedBytes;
      } catch (cause) {
        const error = await explainReadFailure(context, [archive], cause).catch((failure: unknown) => failure);
        addUnfinishedThread(
          unfinished,
          archive.schema,
          failed(archive.threadId, error instanceof NotReadyError ? thawsBegun("reindex") : error),
        );
        fatal ||= await stopsEveryThread(context, error);
      }
      onProgress?.({ done: indexed + additions.length + unfinished.failed, total, bytes: storedBytes });
    });
    await recordArchiveLabels(context, keys, additions);
    indexed += additions.length;
    if (fatal || signal?.aborted) break;
  }
  return { keys, indexed, labelled: 0, storedBytes, failed: unfinished.failed, failures: unfinished.failures };
}

async function readLabelsIn(context: Context, archive: ArchiveRecord, keys: string[]): Promise<FoundLabel[]> {
  const found: FoundLabel[] = [];
  const answered: string[] = [];
  let tables: PerTable<TableShape> | undefined;
  await readVerified(context, archive, {
    header(header) {
      tables = header.tables;
    },
    async member(table, file) {
      if (table === "checkpoint_blobs" || !tables) return;
      const checkpoints: ArchivedMetadata[] = [];
      for await (const rows of splitRows(file)) {
        for (const row of rows) {
          const fields = new RowFields(table, tables[table], row);
          // The shallow layout has the id only inside the checkpoint.
          const id =
            fields.text("checkpoint_id") ?? String(JSON.parse(fields.bytes("checkpoint")?.toString() ?? "{}").id);
          const json = table === "checkpoints" ? fields.bytes("metadata")?.toString() : undefined;
          if (json !== undefined) checkpoints.push({ id, namespace: fields.text("checkpoint_ns") ?? "", json });
          else if (fields.text("channel") === "__resume__") answered.push(id);
        }
      }
      if (checkpoints.length > 0) found.push(...(await readArchivedLabels(context.db, checkpoints, keys)));
    },
  });
  const [firstAnswer] = answered.sort();
  const isAnswer = ({ origin, first }: FoundLabel): boolean =>
    origin === "other" && firstAnswer !== undefined && first > firstAnswer;
  return found.map((label) => (isAnswer(label) ? { ...label, origin: "answer" } : label));
}

/**
 * Adds the labels that the application's table or the thread ids give. The application may drop its row, and the
 * database may be lost, so they are written to the store too.
 */
async function recordExternalLabelsOfArchives(
  context: Context,
  source: ThreadSource,
  keys: string[],
  signal?: AbortSignal,
): Promise<number> {
  const { db, settings } = context;
  const external = await checkExternalLabelSources(db, settings.labels, source);
  let count = 0;
  for await (const page of archivePages(db, { schemas: [source.schema], current: true })) {
    if (signal?.aborted) break;
    const externalOf = await db.transaction((tx) =>
      readExternalLabels(
        tx,
        external,
        page.map(({ threadId }) => threadId),
      ),
    );
    const changed = page.flatMap((archive) => {
      // An external label must not make a key count as read from the archive's own checkpoints.
      const added = addLabels(
        archive,
        externalOf(archive.threadId),
        keys.filter((key) => Object.hasOwn(archive.owners, key)),
      );
      return isDeepStrictEqual(added, { labels: archive.labels, owners: archive.owners })
        ? []
        : { key: archive.key, metadata: {}, ...added, file: newLabelFileKey(archive.key) };
    });
    if (changed.length === 0) continue;
    await requireOwnStore(context);
    // As with an archive, an intent lets an erasure or a clean-up find the object whatever becomes of this process.
    const files = changed.map(({ file }) => file);
    await recordIntents(db, files);
    await pLimit(ARCHIVES_AT_ONCE).map(changed, (added) =>
      writeRecord(context, added.file, labelsAndOwnersSchema, added),
    );
    await recordArchiveLabels(context, keys, changed);
    await removeLeftovers(context, await resolveIntents(db, files), { final: false });
    count += changed.length;
  }
  return count;
}

/** Records the external labels of live threads, which then keep them when the application's row changes or is deleted. */
export async function recordListedForLive(
  { db, settings }: Context,
  source: ThreadSource,
  signal?: AbortSignal,
): Promise<number> {
  const { schema, layout } = source;
  if (!layout || externalLabelKeys(settings.labels).length === 0) return 0;
  const external = await checkExternalLabelSources(db, settings.labels, source);
  let count = 0;
  for await (const { ids } of threadIdPages(db, { layouts: [layout] })) {
    if (signal?.aborted) break;
    await writeUnlessErased(db, layout, ids, async (tx, threadIds) => {
      const externalOf = await readExternalLabels(tx, external, threadIds);
      const noted = await readNotedLabels(tx, schema, threadIds);
      const starts = await readCheckpointLabels(tx, layout, threadIds, []);
      const threads = threadIds.map((threadId) => {
        const first = starts.get(threadId)?.start ?? "";
        const known = (noted.get(threadId) ?? []).filter((label) => label.first >= first);
        const fresh = externalOf(threadId).filter(
          (label) =>
            !known.some(
              ({ key, value, origin }) => key === label.key && value === label.value && origin === label.origin,
            ),
        );
        return { threadId, labels: fresh.map((label) => ({ ...label, first })) };
      });
      const changed = threads.filter(({ labels }) => labels.length > 0);
      await noteLabels(tx, schema, changed);
      count += changed.length;
    });
  }
  return count;
}

async function recordArchiveLabels({ db, author }: Context, keys: string[], additions: AddedLabels[]): Promise<void> {
  if (additions.length === 0) return;
  await db.transaction(async (tx) => {
    const present = await addArchiveLabels(tx, additions);
    const files = additions.flatMap(({ key, file }) => (present.has(key) && file) || []);
    await commitIntents(tx, [...(await lockOpenIntents(tx, files))]);
    await appendJournal(tx, author, [{ action: "reindex", details: { keys, archives: additions.length } }]);
  });
}
