// Keeps holds in effect, for `hold` and for sweeps: holds each thread, copies its live rows, and updates the store.

import pLimit from "p-limit";
import { z } from "zod";
import { archiveBatch } from "../archive/archive-batch.js";
import { type Archived, type BatchJob, intoBatches } from "../archive/batch.js";
import { chunksOf } from "../base/collections.js";
import { NotFoundError, UnavailableError } from "../base/errors.js";
import { attempts } from "../base/retry.js";
import { quoted } from "../base/text.js";
import {
  dropReleasedHolds,
  type FilterHold,
  type Hold,
  holdPages,
  insertThreadHolds,
  markHoldsStored,
  markLegalHoldSynced,
  type NewHold,
  readFilterHolds,
  readThreadHolds,
  readUnsyncedHolds,
  threadsNeedingLegalHoldSync,
} from "../catalog/holds.js";
import { appendJournal, type JournalEntry } from "../catalog/journal.js";
import { archivedThreadIds } from "../catalog/listing.js";
import { lockErasedObjects, lockThread, lockThreads } from "../catalog/locks.js";
import { readThreads } from "../catalog/threads.js";
import { fingerprintText, fingerprintThreads } from "../checkpoints/copy-out.js";
import { checkExternalLabelSources } from "../checkpoints/labels.js";
import type { Layout } from "../checkpoints/layout.js";
import { type Context, storeWaitTimeouts } from "../core/context.js";
import { type Candidate, candidatePages, rulesOf } from "../core/decide-threads.js";
import { openSource } from "../core/find-threads.js";
import { publishJournal } from "../core/journal.js";
import { addUnfinishedThread, type Failed, failed, type UnfinishedThreads } from "../core/outcomes.js";
import { requireStoreIdentity } from "../core/ownership.js";
import { recordListedForLive } from "../core/reindex.js";
import { selectedPages, type UnlabelledCount } from "../core/select.js";
import { readRecord, writeRecord } from "../core/stored-records.js";
import { databaseTime, type Transaction } from "../db/database.js";
import { hasLabels } from "../policy/labels.js";
import { HOLDS_PREFIX, threadDigest } from "../store/layout.js";
import { NO_UPLOADS } from "../store/store.js";

/** Each thread takes two places in Postgres's shared lock table. */
const THREADS_AT_ONCE = 100;
const OBJECTS_AT_ONCE = 16;
const COPY_ATTEMPTS = 4;

const holdSchema = z.object({
  id: z.uuid(),
  schema: z.string(),
  threadId: z.string().nullable(),
  filter: z.record(z.string(), z.string()).nullable(),
  filterId: z.uuid().nullable(),
  case: z.string(),
  reason: z.string(),
  placedBy: z.string(),
  placedAt: z.coerce.date(),
});

/** For a sweep: holds the threads that filters now match, and copies the held threads that have changed. */
export async function refreshHolds(
  context: Context,
  layouts: Layout[],
  report: UnfinishedThreads & { heldCopies: number },
  signal: AbortSignal,
): Promise<void> {
  for (const layout of layouts) {
    const { schema } = layout;
    const filters = await readFilterHolds(context.db, schema);
    if (filters.length > 0) {
      // The guard cannot read the application's table, so it needs those labels in the catalog.
      await recordListedForLive(context, { schema, layout, hasCatalog: true }, signal);
      await holdFilterMatches(context, filters, schema);
    }
    for await (const holds of holdPages(context.db, { schemas: [layout.schema] })) {
      const threadIds = await changedSinceCopy(context, layout, [
        ...new Set(holds.flatMap(({ threadId }) => threadId ?? [])),
      ]);
      for (const outcome of await copyLiveThreads(context, layout, threadIds, signal)) {
        if (outcome.result === "failed") addUnfinishedThread(report, layout.schema, outcome);
        else report.heldCopies += Number(!outcome.reused);
      }
    }
  }
}

/**
 * Holds threads, and returns how many of the holds are new. It waits for whatever is being done to each thread, and
 * `choose` then says, under the locks, which of them are still there to hold.
 */
export async function holdThreads(
  context: Context,
  fields: NewHold,
  threadIds: string[],
  choose: (tx: Transaction, threadIds: string[]) => Promise<string[]> = async (_tx, ids) => ids,
): Promise<number> {
  const { db, author, settings } = context;
  const { salt } = await requireStoreIdentity(context);
  let placed = 0;
  for (const page of chunksOf(threadIds, THREADS_AT_ONCE)) {
    placed += await db.transaction(
      async (tx) => {
        await lockThreads(tx, fields.schema, page);
        await lockErasedObjects(
          tx,
          page.map((id) => threadDigest(salt, fields.schema, id)),
        );
        const holds = await insertThreadHolds(tx, fields, await choose(tx, page));
        const entries = holds.map((hold) => holdEntry("hold", hold, hold.filterId ? undefined : hold.reason));
        await appendJournal(tx, { ...author, case: fields.case }, entries);
        return holds.length;
      },
      { lockTimeout: settings.limits.statementTimeout },
    );
  }
  return placed;
}

/**
 * Gives each thread of the schema that one of the filters now matches a hold of its own, which lasts even if the thread
 * loses the label. One pass serves all the filters. Unlabelled threads are counted only if there is a single filter.
 */
export async function holdFilterMatches(
  context: Context,
  filters: FilterHold[],
  schema: string,
): Promise<UnlabelledCount & { threadIds: string[] }> {
  const source = await openSource(context, schema);
  const externalSources = [await checkExternalLabelSources(context.db, context.settings.labels, source)];
  const conditions = filters.length === 1 ? { where: filters[0]?.filter } : { held: true };
  const archives = { ...conditions, schemas: [schema], externalSources, heldBy: filters.map(({ filter }) => filter) };
  const coverage = { unlabelled: 0 };
  const threadIds: string[] = [];
  // The selection is not checked: a hold that is in force must work whatever has become of its key.
  for await (const page of selectedPages(context, [{ source, conditions, archives }], coverage)) {
    const threadHolds = await readThreadHolds(
      context.db,
      schema,
      page.map(({ threadId }) => threadId),
    );
    for (const hold of filters) {
      const ids = page.filter(({ labels }) => hasLabels(labels, hold.filter)).map(({ threadId }) => threadId);
      const covered = new Set(
        threadHolds.filter(({ filterId }) => filterId === hold.id).map(({ threadId }) => threadId),
      );
      const notYetHeld = ids.filter((id) => !covered.has(id));
      if (notYetHeld.length > 0) await holdThreads(context, { ...hold, schema, filterId: hold.id }, notYetHeld);
      threadIds.push(...ids);
    }
  }
  return { threadIds, ...coverage };
}

/**
 * The journal entry for a hold or its release. A filter's values may name a person, so only its keys are journalled.
 */
export function holdEntry(
  action: "hold" | "release",
  hold: Hold,
  reason: string | undefined,
  sameFilter = false,
): JournalEntry {
  const { id, schema, threadId, filter, filterId } = hold;
  const details = {
    hold: id,
    ...(filter && { filterKeys: Object.keys(filter) }),
    ...(filterId && { filterHold: filterId }),
    // Marks the same request's hold in a further schema, so that a report counts it once.
    ...(sameFilter && { sameFilter }),
  };
  return { action, thread: threadId === null ? undefined : { schema, threadId }, details, note: reason };
}

/** The threads whose rows differ from their last copy in the store, or whose copy has been found damaged. */
function changedSinceCopy({ db }: Context, layout: Layout, threadIds: string[]): Promise<string[]> {
  const { schema } = layout;
  return db.transaction(
    async (tx) => {
      const fingerprints = await fingerprintThreads(tx, layout, threadIds);
      const recordOf = await readThreads(tx, schema, threadIds);
      const damaged = await archivedThreadIds(
        tx,
        schema,
        { threadIds, damaged: true, current: true },
        { limit: threadIds.length },
      );
      return [...fingerprints]
        .filter(([id, now]) => damaged.includes(id) || recordOf(id).copiedFingerprint !== fingerprintText(now))
        .map(([id]) => id);
    },
    { snapshot: true, byIndex: true },
  );
}

/** Stores a verified copy of each thread that has rows, since no hold can stop the application from deleting them. */
export async function copyLiveThreads(
  context: Context,
  layout: Layout,
  threadIds: string[],
  signal?: AbortSignal,
): Promise<(Archived | Failed)[]> {
  if (threadIds.length === 0) return [];
  const { db, settings } = context;
  const jobFields: Pick<BatchJob, "mode" | "choice" | "rules"> = {
    mode: "copy",
    choice: { olderThan: 0, include: "all" },
    rules: rulesOf(settings),
  };
  async function* liveCandidates(ids: string[]): AsyncGenerator<Candidate> {
    const decisionInputs = { ...jobFields, now: await databaseTime(db) };
    for await (const page of candidatePages(db, { layouts: [layout], threadIds: ids }, decisionInputs)) yield* page;
  }
  const outcomes: (Archived | Failed)[] = [];
  let left = threadIds;
  for await (const attempt of attempts({ first: 200, longest: 800, limit: COPY_ATTEMPTS })) {
    const busy: string[] = [];
    for await (const batch of intoBatches(liveCandidates(left), settings.limits)) {
      if (signal?.aborted) return outcomes;
      for (const outcome of await archiveBatch(context, { ...batch, ...jobFields })) {
        if (outcome.result !== "skipped") outcomes.push(outcome);
        else if (attempt < COPY_ATTEMPTS) busy.push(outcome.threadId);
        else outcomes.push(failed(outcome.threadId, notCopiedError(outcome.threadId, outcome.reason)));
      }
    }
    if (busy.length === 0) break;
    left = busy;
  }
  return outcomes;
}

function notCopiedError(threadId: string, reason: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is held, but could not be copied: ${reason}`, {
    hint: "Run it again; the next sweep also tries.",
  });
}

/** Brings the store up to date with the catalog's holds. Any later call finishes what a killed one left. */
export async function publishHolds(context: Context): Promise<void> {
  const { db } = context;
  const { salt } = await requireStoreIdentity(context);
  const store = await context.store();
  const limit = pLimit(OBJECTS_AT_ONCE);
  for (let holds = await readUnsyncedHolds(db); holds.length > 0; holds = await readUnsyncedHolds(db)) {
    const placed = holds.filter(({ released }) => !released);
    await limit.map(placed, (hold) => writeHoldObject(context, salt, hold));
    await markHoldsStored(
      db,
      placed.map(({ id }) => id),
    );
    const released = holds.filter(({ released }) => released);
    if (released.length === 0) continue;
    // The journal comes first, so that a rebuild can tell a released hold from one that only an old backup has.
    await publishJournal(context);
    await limit.map(released, (hold) => store.destroy(holdKey(salt, hold), NO_UPLOADS));
    await dropReleasedHolds(
      db,
      released.map(({ id }) => id),
    );
  }
  await syncStoreLegalHolds(context);
}

export function writeHoldObject(context: Context, salt: string, hold: Hold): Promise<void> {
  return writeRecord(context, holdKey(salt, hold), holdSchema, hold);
}

export function readHoldObject(context: Context, key: string): Promise<Hold | null> {
  return readRecord(context, key, holdSchema);
}

/** A thread's holds are stored under its digest, where its erasure will find them. */
export function holdsPrefix(digest: string): string {
  return `${HOLDS_PREFIX}${digest}/`;
}

export function holdKey(salt: string, { id, schema, threadId }: Hold): string {
  return `${holdsPrefix(threadId === null ? "filters" : threadDigest(salt, schema, threadId))}${id}.json`;
}

/** With Object Lock, the archives of a held thread have the store's own legal hold. */
async function syncStoreLegalHolds(context: Context): Promise<void> {
  const { db, settings } = context;
  const store = await context.store();
  const locking = settings.retention.objectLock !== "off";
  await pLimit(settings.limits.concurrency).map(await threadsNeedingLegalHoldSync(db, locking), (thread) =>
    db.transaction(async (tx) => {
      // Without the thread's lock, a release could lift the legal hold that a newer hold has just set.
      await lockThread(tx, thread.schema, thread.threadId);
      const held = (await readThreadHolds(tx, thread.schema, [thread.threadId])).length > 0;
      if (held && !locking) return;
      for (const object of await markLegalHoldSynced(tx, thread, held)) {
        await store.setLegalHold(object, held).catch((error: unknown) => {
          // A missing archive is for `verify` to report. It must not stop every later hold and sweep.
          if (!(error instanceof NotFoundError)) throw error;
        });
      }
    }, storeWaitTimeouts(settings)),
  );
}
