import pLimit from "p-limit";
import { toProblem } from "../base/errors.js";
import { type ArchiveRecord, readArchives, unknownKeys } from "../catalog/archives.js";
import { readErasureRequests, receiptPages, tombstonePages } from "../catalog/erasures.js";
import { holdPages } from "../catalog/holds.js";
import { markForLaterCleanup } from "../catalog/intents.js";
import { markNoteUnsynced, notePages } from "../catalog/journal-copies.js";
import { archivePages } from "../catalog/listing.js";
import { lockThread } from "../catalog/locks.js";
import { readThread } from "../catalog/threads.js";
import { requestKey, tombstoneKey, writeRequestObject, writeTombstoneObject } from "../compliance/erase-objects.js";
import { writeForgottenMarks } from "../compliance/forget.js";
import { holdKey, writeHoldObject } from "../compliance/held-threads.js";
import { receiptKey, writeReceiptObject } from "../compliance/receipts.js";
import { storeWaitTimeouts } from "../core/context.js";
import { noteKey } from "../core/journal-objects.js";
import { newestOf } from "../core/read-archive.js";
import { writeRecord } from "../core/stored-records.js";
import type { Sql } from "../db/database.js";
import { labelsAndOwnersSchema } from "../format/header.js";
import { forgottenKeyOf, parseThreadKey, threadDigest } from "../store/layout.js";
import { earlierForgottenArchives, labelFilePages, readRecordedObjects } from "./catalog-queries.js";
import { addProblem, type Rebuild } from "./report.js";

const REPAIRS_AT_ONCE = 16;

/**
 * Writes again all that the catalog knows and the store has lost, so that the next loss of the database loses none of
 * it. Only archives cannot be written again. The journal's copies follow when the rebuild ends.
 */
export async function repairStore(rebuild: Rebuild): Promise<void> {
  const { context, identity, watch } = rebuild;
  const { db } = context;
  if (!rebuild.mayWrite) return;
  await adoptUnfinishedUploads(rebuild);
  const repairEach = async <T>(
    pages: AsyncIterable<T[]> | T[][],
    repair: (item: T) => Promise<void>,
  ): Promise<void> => {
    for await (const page of pages) if (!watch.signal?.aborted) await pLimit(REPAIRS_AT_ONCE).map(page, repair);
  };
  await repairEach(holdPages(db, {}), (hold) =>
    writeIfMissing(rebuild, holdKey(identity.salt, hold), () => writeHoldObject(context, identity.salt, hold)),
  );
  await repairEach(tombstonePages(db), (tombstone) =>
    writeIfMissing(rebuild, tombstoneKey(tombstone), () => writeTombstoneObject(context, tombstone)),
  );
  await repairEach([await readErasureRequests(db)], (request) => {
    const digest = threadDigest(identity.salt, request.schema, request.threadId);
    return writeIfMissing(rebuild, requestKey(digest, request), () => writeRequestObject(context, digest, request));
  });
  await repairEach(receiptPages(db), (receipt) =>
    writeIfMissing(rebuild, receiptKey(receipt), () => writeReceiptObject(context, receipt)),
  );
  await repairEach(archivePages(db, { current: true, statuses: ["forgotten"] }), async (current) => {
    // If the newest archive is damaged, the newest intact one is marked too. It would otherwise pass for a thread that
    // was never forgotten.
    const fallback = current.damage === null ? undefined : await newestIntact(db, current);
    for (const archive of fallback ? [current, fallback] : [current]) {
      await writeIfMissing(rebuild, forgottenKeyOf(archive.key), () =>
        withThreadLock(rebuild, archive, async (tx) => {
          const { status } = await readThread(tx, archive.schema, archive.threadId);
          if (status === "forgotten") await writeForgottenMarks(context, tx, [archive]);
        }),
      );
    }
  });
  await repairEach([await earlierForgottenArchives(db)], (archive) =>
    writeIfMissing(rebuild, forgottenKeyOf(archive.key), () =>
      withThreadLock(rebuild, archive, async (tx) => {
        if ((await readRecordedObjects(tx, [archive.key])).size > 0) await writeForgottenMarks(context, tx, [archive]);
      }),
    ),
  );
  await repairEach(labelFilePages(db), ({ file, ...archive }) =>
    writeIfMissing(rebuild, file, () =>
      withThreadLock(rebuild, archive, async (tx) => {
        const recorded = (await readRecordedObjects(tx, [archive.key])).get(archive.key);
        if (recorded) await writeRecord(context, file, labelsAndOwnersSchema, recorded);
      }),
    ),
  );
  await repairEach(notePages(db), async (entry) => {
    const stored = (await rebuild.store.inspect({ key: noteKey(entry) })) !== null;
    if (stored === entry.erased) await markNoteUnsynced(db, entry.id);
  });
}

/** Clean-ups and erasures go by intents, and those of a sweep that was lost with its database are gone. */
async function adoptUnfinishedUploads({ context: { db }, store }: Rebuild): Promise<void> {
  const keys = ((await store.listUploads?.("")) ?? []).filter((key) => parseThreadKey(key));
  await markForLaterCleanup(db, await unknownKeys(db, keys));
}

/** A failure keeps the catalog out of service, since nothing else would try again. */
async function writeIfMissing({ store, report }: Rebuild, key: string, write: () => Promise<void>): Promise<void> {
  if (await store.inspect({ key })) return;
  try {
    await write();
    report.rewritten++;
  } catch (error) {
    report.failed++;
    addProblem(report, { ...toProblem(error), key });
  }
}

/** Without the thread's lock, an object could be written after an erasure has cleared the thread's folder. */
function withThreadLock(
  { context }: Rebuild,
  { schema, threadId }: Pick<ArchiveRecord, "schema" | "threadId">,
  work: (tx: Sql) => Promise<void>,
): Promise<void> {
  return context.db.transaction(async (tx) => {
    await lockThread(tx, schema, threadId);
    await work(tx);
  }, storeWaitTimeouts(context.settings));
}

async function newestIntact(sql: Sql, { schema, threadId }: ArchiveRecord): Promise<ArchiveRecord | undefined> {
  const keys = (await readArchives(sql, schema, [threadId])).map(({ key }) => key);
  return newestOf([...(await readRecordedObjects(sql, keys)).values()].filter(({ damage }) => damage === null));
}
