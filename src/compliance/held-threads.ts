import pLimit from "p-limit";
import { z } from "zod";
import { archiveBatch } from "../archive/archive-batch.js";
import { type Archived, type BatchJob, intoBatches } from "../archive/batch.js";
import { chunksOf } from "../base/collections.js";
import { NotFoundError, UnavailableError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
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
import type { Transaction } from "../db/database.js";
import { databaseTime } from "../db/database.js";
import { hasLabels } from "../policy/labels.js";
import { HOLDS_PREFIX, threadDigest } from "../store/object-names.js";

/** Each takes two places in Postgres's shared lock table. */
const THREADS_AT_ONCE = 100;

/**
 * Holds threads, and returns how many of the holds are new. It waits for whatever is being done to each thread, and
 * `choose` then says, under the locks, which of them are still there to hold.
 */
export async function holdThreads(
  context: Context,
  grounds: NewHold,
  threadIds: string[],
  choose: (tx: Transaction, threadIds: string[]) => Promise<string[]> = async (_tx, ids) => ids,
): Promise<number> {
  const { db, author, settings } = context;
  const { salt } = await requireStoreIdentity(context);
  let placed = 0;
  for (const page of chunksOf(threadIds, THREADS_AT_ONCE)) {
    placed += await db.transaction(
      async (tx) => {
        await lockThreads(tx, grounds.schema, page);
        await lockErasedObjects(
          tx,
          page.map((id) => threadDigest(salt, grounds.schema, id)),
        );
        const holds = await insertThreadHolds(tx, grounds, await choose(tx, page));
        const entries = holds.map((hold) => holdEntry("hold", hold, hold.filterId ? undefined : hold.reason));
        await appendJournal(tx, { ...author, case: grounds.case }, entries);
        return holds.length;
      },
      { lockTimeout: settings.limits.statementTimeout },
    );
  }
  return placed;
}

/**
 * Gives each thread of the schema that one of the filters now matches a hold of its own, which outlasts its labels'
 * sources. One pass serves them all. Only for a single filter are the threads counted that it cannot judge.
 */
export async function holdFilterMatches(
  context: Context,
  filters: FilterHold[],
  schema: string,
): Promise<UnlabelledCount & { threadIds: string[] }> {
  const source = await openSource(context, schema);
  const lists = [await checkExternalLabelSources(context.db, context.settings.labels, source)];
  const conditions = filters.length === 1 ? { where: filters[0]?.filter } : { held: true };
  const archives = { ...conditions, schemas: [schema], lists, heldBy: filters.map(({ filter }) => filter) };
  const coverage = { unlabelled: 0 };
  const threadIds: string[] = [];
  // The selection is not checked: a hold that is in force must work whatever has become of its key.
  for await (const page of selectedPages(context, [{ source, conditions, archives }], coverage)) {
    const own = await readThreadHolds(
      context.db,
      schema,
      page.map(({ threadId }) => threadId),
    );
    for (const hold of filters) {
      const ids = page.filter(({ labels }) => hasLabels(labels, hold.filter)).map(({ threadId }) => threadId);
      const covered = new Set(own.filter(({ filterId }) => filterId === hold.id).map(({ threadId }) => threadId));
      const fresh = ids.filter((id) => !covered.has(id));
      if (fresh.length > 0) await holdThreads(context, { ...hold, schema, filterId: hold.id }, fresh);
      threadIds.push(...ids);
    }
  }
  return { threadIds, ...coverage };
}

/** A filter's values may name a person, so only its keys go into the chain. */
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
    // The same request, in a further schema.
    ...(sameFilter && { sameFilter }),
  };
  return { action, thread: threadId === null ? undefined : { schema, threadId }, details, note: reason };
}

/** A sweep's part in holds: takes in threads that filters now match, and copies held threads that have changed. */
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

/** Also those whose copy has been found damaged. */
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

const COPY_ATTEMPTS = 4;

/** Stores a verified copy of each thread that has rows, since no hold can stop the application from deleting them. */
export async function copyLiveThreads(
  context: Context,
  layout: Layout,
  threadIds: string[],
  signal?: AbortSignal,
): Promise<(Archived | Failed)[]> {
  const { db, settings } = context;
  const order: Pick<BatchJob, "mode" | "choice" | "rules"> = {
    mode: "copy",
    choice: { olderThan: 0, include: "all" },
    rules: rulesOf(settings),
  };
  async function* live(ids: string[]): AsyncGenerator<Candidate> {
    const judging = { ...order, now: await databaseTime(db) };
    for await (const page of candidatePages(db, { layouts: [layout], threadIds: ids }, judging)) yield* page;
  }
  const outcomes: (Archived | Failed)[] = [];
  for (let attempt = 1, left = threadIds; left.length > 0; attempt++) {
    const busy: string[] = [];
    for await (const batch of intoBatches(live(left), settings.limits)) {
      if (signal?.aborted) return outcomes;
      for (const outcome of await archiveBatch(context, { ...batch, ...order })) {
        if (outcome.result !== "skipped") outcomes.push(outcome);
        else if (attempt < COPY_ATTEMPTS) busy.push(outcome.threadId);
        else outcomes.push(failed(outcome.threadId, notCopiedError(outcome.threadId, outcome.reason)));
      }
    }
    left = busy;
    if (busy.length > 0) await sleep(100 * attempt ** 2);
  }
  return outcomes;
}

function notCopiedError(threadId: string, reason: string): UnavailableError {
  return new UnavailableError(`Thread ${quoted(threadId)} is held, but could not be copied: ${reason}`, {
    hint: "Run it again; the next sweep also tries.",
  });
}

const OBJECTS_AT_ONCE = 16;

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
    // First, so that a rebuild can tell a released hold from one that an old backup alone knows of.
    await publishJournal(context);
    await limit.map(released, (hold) => store.destroy(holdKey(salt, hold)));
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

/** Under the thread's digest, where its erasure will find it. */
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
      // Otherwise a release could lift what a newer hold has just set.
      await lockThread(tx, thread.schema, thread.threadId);
      const held = (await readThreadHolds(tx, thread.schema, [thread.threadId])).length > 0;
      if (held && !locking) return;
      for (const object of await markLegalHoldSynced(tx, thread, held)) {
        await store.setLegalHold(object, held).catch((error: unknown) => {
          // That it is lost is for `verify` to say. It must not stop every later hold and sweep.
          if (!(error instanceof NotFoundError)) throw error;
        });
      }
    }, storeWaitTimeouts(settings)),
  );
}
