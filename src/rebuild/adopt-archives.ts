// The step of a rebuild that compares the store's archives with the catalog's.
import pLimit from "p-limit";
import { groupBy } from "../base/collections.js";
import { DamagedError, NotReadyError, toProblem } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, isPlaceholder, recordOf, unknownKeys } from "../catalog/archives.js";
import { readErasedThrough, reopenTombstones } from "../catalog/erasures.js";
import {
  cancelledIntents,
  dropIntents,
  recordPendingObjectLocks,
  suspendIntents,
  withdrawIntents,
} from "../catalog/intents.js";
import { addArchiveLabels } from "../catalog/labels.js";
import { readThreads } from "../catalog/threads.js";
import { perTable } from "../checkpoints/layout.js";
import { isNoteKey } from "../core/journal-objects.js";
import { stopsEveryThread } from "../core/outcomes.js";
import { newestOf, thawsBegun } from "../core/read-archive.js";
import { readRecord } from "../core/stored-records.js";
import { headerOpenerOf } from "../format/age.js";
import { readArchive } from "../format/archive.js";
import { type ArchiveHeader, FORMAT_VERSION, labelsAndOwnersSchema } from "../format/header.js";
import { verifyArchives } from "../maintenance/verify.js";
import {
  archiveOfLabelFile,
  forgottenKeyOf,
  hasOneSalt,
  parseSetAsideKey,
  parseThreadKey,
  THREADS_PREFIX,
  type ThreadKey,
  threadDigest,
} from "../store/layout.js";
import type { ListedObject, Store } from "../store/store.js";
import {
  archivesMissingFromRange,
  type KeyRange,
  type RecordedObject,
  readRecordedObjects,
  restoredSinceForgotten,
  updateVersionId,
} from "./catalog-queries.js";
import { setAsideThreads } from "./fork.js";
import { type FoundArchives, recordArchives } from "./record-archives.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";

const READS_AT_ONCE = 16;

/** A page's threads are locked together, and Postgres has room for a few thousand locks. */
const PAGE_SIZE = 200;

const NEVER_EXPIRES = new Date("9999-01-01T00:00:00Z");

type ThreadObject = ListedObject & ThreadKey;

interface StorePage {
  archives: ThreadObject[];
  /** The keys of forgotten marks. */
  marks: Set<string>;
  labelFiles: string[];
  /** The keys of the objects that an earlier rebuild has set aside. */
  setAside: string[];
  foreign: string[];
  range: KeyRange;
}

interface UnreadableObject {
  object: ThreadObject;
  error: unknown;
  /** If the header could be read, and names the same thread as the key. */
  header: ArchiveHeader | undefined;
}

/** A page's objects, other than those that the catalog has right. */
interface ClassifiedObjects {
  /** Intact archives that the catalog lacks. */
  found: ArchiveRecord[];
  unreadable: UnreadableObject[];
  /** Records whose object is not as they describe it. */
  suspects: ArchiveRecord[];
}

/**
 * Walks the store a page at a time: adds the archives that the catalog lacks, and checks those that the store lacks.
 */
export async function adoptArchives(rebuild: Rebuild): Promise<void> {
  const { context, store, report, watch } = rebuild;
  for await (const page of storePages(store)) {
    if (watch.signal?.aborted) return;
    report.foreign += page.foreign.length;
    for (const key of page.foreign) addNotice(report, `${quoted(key)} is not one of coldthread's objects.`);

    for (const key of page.setAside) rebuild.archivesSetAside.add(key);
    page.archives = await withoutErased(rebuild, page.archives);
    const unknown = new Set(rebuild.state.fork ? await unknownKeys(context.db, page.range.keys) : []);
    await suspendIntents(context.db, page.range.keys);
    const markedForCleanup = await cancelledIntents(context.db, page.range.keys);
    const recordedByKey = await readRecordedObjects(context.db, page.range.keys);
    const { found, unreadable, suspects } = await classifyObjects(rebuild, page, recordedByKey, markedForCleanup);
    for (const object of unreadable) await reportUnreadable(rebuild, object);
    const known = [...recordedByKey.values(), ...found];
    const placeholders = unreadable.flatMap(
      (each) => placeholderFor(each, newestInSameFolder(each.object, known)) ?? [],
    );
    const marked = known.filter(({ key }) => page.marks.has(forgottenKeyOf(key)));
    // An expired archive of the same generation has had its mark's key marked for clean-up.
    await dropIntents(
      context.db,
      marked.map(({ key }) => forgottenKeyOf(key)),
    );
    await ignoreStaleMarks(rebuild, [...recordedByKey.values()], page.marks);
    for (const foundInSchema of groupBySchema([...found, ...placeholders], marked, page.marks)) {
      await setAsideThreads(rebuild, foundInSchema, unknown);
      await recordArchives(rebuild, foundInSchema);
    }

    await withdrawIntents(context.db, page.range.keys);
    await removeStaleMarks(rebuild, marked);
    await adoptLabelFiles(rebuild, page.labelFiles);
    await verifySuspects(rebuild, async function* () {
      if (suspects.length > 0) yield suspects;
      yield* archivesMissingFromRange(context.db, page.range);
    });
  }
}

/** Everything under `threads/`. A page never ends within a thread's folder. */
export async function* storePages(store: Store): AsyncGenerator<StorePage> {
  let page = emptyPageAfter("");
  let last: ThreadObject | undefined;
  for await (const object of store.list(THREADS_PREFIX)) {
    if (isNoteKey(object.key)) continue;
    const labelled = archiveOfLabelFile(object.key);
    const setAside = parseSetAsideKey(object.key)?.key;
    const name = parseThreadKey(labelled ?? setAside ?? object.key);
    if (!name) {
      if (page.foreign.push(object.key) < PAGE_SIZE) continue;
      yield { ...emptyPageAfter(""), foreign: page.foreign.splice(0), range: { after: "", through: "", keys: [] } };
      continue;
    }
    if (last && last.digest !== name.digest && page.archives.length + page.marks.size >= PAGE_SIZE) {
      page.range.through = last.key;
      yield page;
      page = emptyPageAfter(last.key);
    }
    last = { ...object, ...name };
    if (labelled) page.labelFiles.push(object.key);
    else if (setAside) page.setAside.push(setAside);
    else if (name.isMark) page.marks.add(object.key);
    else {
      page.archives.push(last);
      page.range.keys.push(object.key);
    }
  }
  yield page;
}

function emptyPageAfter(after: string): StorePage {
  return {
    archives: [],
    marks: new Set(),
    labelFiles: [],
    setAside: [],
    foreign: [],
    range: { after, through: null, keys: [] },
  };
}

/**
 * Leaves out the objects of erased threads, which a lock, a failure or a late upload has kept, and marks those erasures
 * as unfinished.
 */
async function withoutErased({ context, report }: Rebuild, objects: ThreadObject[]): Promise<ThreadObject[]> {
  const erasedThrough = await readErasedThrough(
    context.db,
    objects.map(({ digest }) => digest),
  );
  const isErased = ({ digest, generation }: ThreadObject): boolean => generation <= erasedThrough(digest);
  const erased = objects.filter(isErased);
  if (erased.length > 0)
    await reopenTombstones(
      context.db,
      erased.map(({ digest }) => digest),
    );
  report.erased += erased.length;
  return objects.filter((object) => !isErased(object));
}

async function classifyObjects(
  rebuild: Rebuild,
  page: StorePage,
  recordedByKey: Map<string, RecordedObject>,
  markedForCleanup: Set<string>,
): Promise<ClassifiedObjects> {
  const { store, report, watch } = rebuild;
  const classified: ClassifiedObjects = { found: [], unreadable: [], suspects: [] };
  const classify = async (object: ThreadObject): Promise<void> => {
    const recorded = recordedByKey.get(object.key);
    if (recorded && (await recordLeadsToObject(store, recorded, object))) return;
    if (!recorded && markedForCleanup.has(object.key)) return void report.leftovers++;
    const read = await readObject(rebuild, object);
    if (!read) return;
    const expected = recorded && !isPlaceholder(recorded) ? recorded : undefined;
    if ("error" in read) {
      if (expected && read.error instanceof DamagedError) classified.suspects.push(expected);
      else classified.unreadable.push(read);
    } else if (!expected) classified.found.push(read);
    // The catalog's SHA-256 is the one defence against a rewritten archive, so it is never replaced.
    else if (expected.sha256 !== read.sha256) classified.suspects.push(expected);
    else await recordNewVersion(rebuild, { ...expected, versionId: read.versionId });
  };
  const limit = pLimit(READS_AT_ONCE);
  await limit
    .map(page.archives, async (object) => {
      await classify(object);
      report.archives++;
      watch.onProgress?.({ done: report.archives, total: null, bytes: report.storedBytes });
    })
    .finally(limit.clearQueue);
  return classified;
}

/** Whether the record still leads to its object. It does not once the object has been copied to another bucket. */
async function recordLeadsToObject(store: Store, recorded: RecordedObject, object: ThreadObject): Promise<boolean> {
  if (recorded.damage !== null || recorded.storedBytes !== object.bytes) return false;
  if (recorded.versionId === null) return true;
  try {
    const download = await store.download(recorded);
    await download?.body[Symbol.asyncIterator]().return?.();
    return download?.versionId === recorded.versionId;
  } catch (error) {
    // A cold object is there. After any other failure the caller reads the object whole, and reports what that meets.
    return error instanceof NotReadyError;
  }
}

/** Reads and checks all of an object, since nothing else says what it should be. Null if it has just been removed. */
async function readObject(rebuild: Rebuild, object: ThreadObject): Promise<ArchiveRecord | UnreadableObject | null> {
  const { context, store, identity } = rebuild;
  let matchingHeader: ArchiveHeader | undefined;
  try {
    const download = await store.download({ key: object.key });
    if (!download) return null;
    const { header, summary } = await readArchive(
      download.body,
      {
        header(header) {
          const keyMatches = threadDigest(identity.salt, header.schema, header.threadId) === object.digest;
          if (header.generation !== object.generation || (!keyMatches && hasOneSalt(identity))) {
            throw new DamagedError(
              "It is not the archive that its key names, but another thread's or another store's",
              {
                hint: "Move it out of the store, or put the right object in its place.",
              },
            );
          }
          if (keyMatches) matchingHeader = header;
        },
      },
      { openHeader: headerOpenerOf(context.settings) },
    );
    return recordOf(header, summary, { key: object.key, versionId: download.versionId });
  } catch (error) {
    if (await stopsEveryThread(context, error)) throw error;
    return { object, error, header: matchingHeader };
  }
}

/** For an object that was copied or put back: it has a new version, and has lost its Object Lock. */
function recordNewVersion({ context }: Rebuild, archive: ArchiveRecord): Promise<void> {
  const { key, versionId, retainUntil } = archive;
  const mode = context.settings.retention.objectLock;
  return context.db.transaction(async (tx) => {
    await updateVersionId(tx, archive);
    if (mode !== "off") await recordPendingObjectLocks(tx, [{ key, versionId, mode, until: retainUntil }]);
  });
}

async function reportUnreadable({ store, report }: Rebuild, { object, error }: UnreadableObject): Promise<void> {
  const { key } = object;
  const cause =
    error instanceof NotReadyError
      ? await store.thaw({ key }).then(
          () => thawsBegun("rebuild"),
          (failure) => failure,
        )
      : error;
  const { cliMessage, ...problem } = toProblem(cause);
  const message = cliMessage ?? problem.message;
  report[cause instanceof NotReadyError ? "cold" : cause instanceof DamagedError ? "damaged" : "failed"]++;
  const namesKey = cause instanceof NotReadyError || message.includes(key);
  addProblem(report, { ...problem, key, message: namesKey ? message : `${key}: ${message}` });
}

/**
 * A record for an object that cannot be read, if its header or a `sibling` in its folder says whose it is. Without one,
 * the thread would seem new, or an older generation would pass for the newest. It records no SHA-256, so every read of
 * it fails until a rebuild has replaced it.
 */
function placeholderFor(
  { object, header }: UnreadableObject,
  sibling: ArchiveRecord | undefined,
): ArchiveRecord | undefined {
  const { key, generation, bytes, modifiedAt } = object;
  // At least one checkpoint, so that the archive does not count as empty.
  const rows = header?.rows ?? perTable((table) => Number(table === "checkpoints"));
  const summary = { storedBytes: bytes, sha256: "", contentDigest: "", sourceBytes: 0, rows };
  if (header) return { ...recordOf(header, summary, { key }), retainUntil: NEVER_EXPIRES };
  if (!sibling) return undefined;
  return {
    ...sibling,
    ...summary,
    ...{ key, versionId: null, generation, parent: null, needsParent: false, formatVersion: FORMAT_VERSION },
    ...{ owners: {}, kind: "whole", state: "unknown", archivedAt: modifiedAt, retainUntil: NEVER_EXPIRES },
  };
}

function newestInSameFolder({ digest }: ThreadObject, known: ArchiveRecord[]): ArchiveRecord | undefined {
  return newestOf(known.filter(({ key }) => parseThreadKey(key)?.digest === digest));
}

/**
 * Takes out of `marks` those of threads that have been restored since they were forgotten. An older copy of the store
 * has such marks, and a restore by a process that may not write to the store leaves one.
 */
async function ignoreStaleMarks({ context }: Rebuild, recorded: RecordedObject[], marks: Set<string>): Promise<void> {
  const marked = recorded.map(({ key }) => key).filter((key) => marks.has(forgottenKeyOf(key)));
  if (marked.length === 0) return;
  for (const key of await restoredSinceForgotten(context.db, marked)) marks.delete(forgottenKeyOf(key));
}

/**
 * Removes from the store the forgotten marks that proved out of date: by the journal, or by rows that carry the thread
 * on.
 */
async function removeStaleMarks({ context, store }: Rebuild, marked: ArchiveRecord[]): Promise<void> {
  for (const [schema, archives] of groupBy(marked, (archive) => archive.schema)) {
    const recordOf = await readThreads(
      context.db,
      schema,
      archives.map(({ threadId }) => threadId),
    );
    for (const { key, threadId, generation } of archives) {
      const thread = recordOf(threadId);
      if (thread.status !== "forgotten" && thread.generation === generation) await store.remove(forgottenKeyOf(key));
    }
  }
}

/** A label file that cannot be read keeps the catalog out of service: it may have the label that a hold goes by. */
async function adoptLabelFiles({ context, report }: Rebuild, files: string[]): Promise<void> {
  for (const file of files) {
    try {
      const labelling = await readRecord(context, file, labelsAndOwnersSchema);
      const added = labelling && { ...labelling, key: archiveOfLabelFile(file) ?? "", metadata: {}, file };
      if (added) await context.db.transaction((tx) => addArchiveLabels(tx, [added]));
      await withdrawIntents(context.db, [file]);
    } catch (error) {
      report.failed++;
      addProblem(report, { ...toProblem(error), key: file });
    }
  }
}

function groupBySchema(found: ArchiveRecord[], marked: ArchiveRecord[], marks: Set<string>): Iterable<FoundArchives> {
  const schemas = new Map<string, FoundArchives>();
  const recordsOf = ({ schema, threadId }: ArchiveRecord): ArchiveRecord[] => {
    const foundInSchema: FoundArchives = schemas.get(schema) ?? { schema, threads: new Map(), marks };
    const records = foundInSchema.threads.get(threadId) ?? [];
    schemas.set(schema, foundInSchema);
    foundInSchema.threads.set(threadId, records);
    return records;
  };
  marked.forEach(recordsOf);
  for (const archive of found) recordsOf(archive).push(archive);
  return schemas.values();
}

/**
 * Reads each archive before calling it damaged or missing. The listing is not enough: it shows neither an earlier
 * version nor an object that was written a moment ago.
 */
async function verifySuspects(
  { context, report }: Rebuild,
  pages: () => AsyncIterable<ArchiveRecord[]>,
): Promise<void> {
  const { damaged, damages, failed, failures } = await verifyArchives(context, pages, null, {});
  report.damaged += damaged;
  report.failed += failed;
  for (const { schema, threadId, key, message } of damages) {
    addProblem(report, { ...toProblem(new DamagedError(message)), schema, threadId, key });
  }
  for (const failure of failures) addProblem(report, failure);
}
