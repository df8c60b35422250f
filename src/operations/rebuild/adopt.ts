import pLimit from "p-limit";
import { labellingSchema } from "../../archive/header.js";
import { type ArchiveRecord, isUnread } from "../../catalog/archives.js";
import { withdrawIntents } from "../../catalog/intents.js";
import { addArchiveLabels } from "../../catalog/labels.js";
import { type Pin, readPins, repin, unlistedPins } from "../../catalog/pins.js";
import { DamagedError, toProblem } from "../../errors.js";
import { archiveOfLabelFile, forgottenKeyOf, parseThreadKey } from "../../store/object-names.js";
import { quoted } from "../../text.js";
import { newestOf } from "../reading/chain.js";
import { readRecord } from "../storage/stored-records.js";
import { checkArchives } from "../verify.js";
import { withoutErased } from "./erased.js";
import { examine, isInPlace, reportUnreadable, type Unreadable } from "./examine.js";
import { type NamedObject, type StorePage, storePages } from "./listing.js";
import { type Findings, recordFindings } from "./record.js";
import { addNotice, addProblem, type Rebuild } from "./report.js";
import { standIn } from "./stand-in.js";

const READS_AT_ONCE = 16;

/** What became of a page's objects, other than those that the catalog has right. */
interface Sorted {
  found: ArchiveRecord[];
  unreadable: Unreadable[];
  /** Records whose object is not as they describe it. */
  suspects: ArchiveRecord[];
}

/** Walks the store a page at a time: adds the archives that the catalog lacks, and checks those that the store lacks. */
export async function adoptArchives(rebuild: Rebuild): Promise<void> {
  const { context, store, report, watch } = rebuild;
  for await (const page of storePages(store)) {
    if (watch.signal?.aborted) return;
    report.foreign += page.foreign.length;
    for (const key of page.foreign) addNotice(report, `${quoted(key)} is not one of coldthread's objects.`);

    page.archives = await withoutErased(rebuild, page.archives);
    const doomed = await withdrawIntents(context.db, page.stretch.keys);
    const pins = await readPins(context.db, page.stretch.keys);
    const { found, unreadable, suspects } = await sortObjects(rebuild, page, pins, doomed);
    for (const object of unreadable) await reportUnreadable(rebuild, object);
    const known = [...pins.values(), ...found];
    const standIns = unreadable.flatMap((each) => standIn(each, siblingOf(each.object, known)) ?? []);
    const marked = known.filter(({ key }) => page.marks.has(forgottenKeyOf(key)));
    for (const findings of bySchema([...found, ...standIns], marked, page.marks)) {
      await recordFindings(rebuild, findings);
    }

    await adoptLabelFiles(rebuild, page.labelFiles);
    await verifySuspects(rebuild, async function* () {
      if (suspects.length > 0) yield suspects;
      yield* unlistedPins(context.db, page.stretch);
    });
  }
}

async function sortObjects(
  rebuild: Rebuild,
  page: StorePage,
  pins: Map<string, Pin>,
  doomed: Set<string>,
): Promise<Sorted> {
  const { context, store, report, watch } = rebuild;
  const sorted: Sorted = { found: [], unreadable: [], suspects: [] };
  const sortOne = async (object: NamedObject): Promise<void> => {
    const pin = pins.get(object.key);
    if (pin && (await isInPlace(store, pin, object))) return;
    if (!pin && doomed.has(object.key)) return void report.leftovers++;
    const read = await examine(rebuild, object);
    if (!read) return;
    const expected = pin && !isUnread(pin) ? pin : undefined;
    if ("error" in read) {
      if (expected && read.error instanceof DamagedError) sorted.suspects.push(expected);
      else sorted.unreadable.push(read);
    } else if (!expected) sorted.found.push(read);
    // The catalog's digest is the one defence against a rewritten archive, so it is never replaced.
    else if (expected.sha256 !== read.sha256) sorted.suspects.push(expected);
    else await repin(context.db, read);
  };
  const limit = pLimit(READS_AT_ONCE);
  await limit
    .map(page.archives, async (object) => {
      await sortOne(object);
      report.archives++;
      watch.onProgress?.({ done: report.archives, total: null, bytes: report.storedBytes });
    })
    .finally(limit.clearQueue);
  return sorted;
}

/** One that cannot be read keeps the catalog out of service: it may have the label that a hold goes by. */
async function adoptLabelFiles({ context, report }: Rebuild, files: string[]): Promise<void> {
  for (const file of files) {
    try {
      const labelling = await readRecord(context, file, labellingSchema);
      const added = labelling && { ...labelling, key: archiveOfLabelFile(file) ?? "", metadata: {}, file };
      if (added) await context.db.transaction((tx) => addArchiveLabels(tx, [added]));
      await withdrawIntents(context.db, [file]);
    } catch (error) {
      report.failed++;
      addProblem(report, { ...toProblem(error), key: file });
    }
  }
}

function siblingOf({ digest }: NamedObject, known: ArchiveRecord[]): ArchiveRecord | undefined {
  return newestOf(known.filter(({ key }) => parseThreadKey(key)?.digest === digest));
}

function bySchema(found: ArchiveRecord[], marked: ArchiveRecord[], marks: Set<string>): Iterable<Findings> {
  const schemas = new Map<string, Findings>();
  const recordsOf = ({ schema, threadId }: ArchiveRecord): ArchiveRecord[] => {
    const findings: Findings = schemas.get(schema) ?? { schema, threads: new Map(), marks };
    const records = findings.threads.get(threadId) ?? [];
    schemas.set(schema, findings);
    findings.threads.set(threadId, records);
    return records;
  };
  marked.forEach(recordsOf);
  for (const archive of found) recordsOf(archive).push(archive);
  return schemas.values();
}

/** A listing is no verdict: it does not show an earlier version, nor an object that was written a moment ago. */
async function verifySuspects(
  { context, report }: Rebuild,
  pages: () => AsyncIterable<ArchiveRecord[]>,
): Promise<void> {
  const { damaged, damages, failed, failures } = await checkArchives(context, pages, null, {});
  report.damaged += damaged;
  report.failed += failed;
  for (const { schema, threadId, key, message } of damages) {
    addProblem(report, { ...toProblem(new DamagedError(message)), schema, threadId, key });
  }
  for (const failure of failures) addProblem(report, failure);
}
