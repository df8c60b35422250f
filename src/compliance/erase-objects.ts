// An erasure's work in the store: destroys the thread's objects, and keeps its tombstone and request there.

import { z } from "zod";
import { type ColdthreadError, type ErrorDetails, RefusedError, UnavailableError } from "../base/errors.js";
import { counted } from "../base/text.js";
import { readPause } from "../catalog/control.js";
import { type ErasureRequest, recordTombstoneProgress, type Tombstone } from "../catalog/erasures.js";
import { casesHoldingDigest } from "../catalog/holds.js";
import { cancelledUploadsUnder, intentsUnder, markUploadsEnded } from "../catalog/intents.js";
import { appendJournal, countEntries } from "../catalog/journal.js";
import { lockErasedObjects, shareGlobalLock } from "../catalog/locks.js";
import { latest } from "../checkpoints/lineage.js";
import { tablesCopiedByRepack } from "../checkpoints/repack.js";
import { type Context, storeWaitTimeouts } from "../core/context.js";
import { listThreadUploads } from "../core/destroy-archives.js";
import { describeHold } from "../core/hold-coverage.js";
import { readRecord, writeRecord } from "../core/stored-records.js";
import { databaseTime, type Sql } from "../db/database.js";
import { ERASURES_PREFIX, threadPrefix } from "../store/layout.js";
import { type Destroyed, NO_UPLOADS, type Remaining, type Store } from "../store/store.js";
import { holdsPrefix } from "./held-threads.js";

interface DestroyResult extends Destroyed {
  /** Why the erasure is not finished. A `RefusedError` means that it has only to wait. */
  error: ColdthreadError | null;
}

export interface DestroyOptions {
  /** This process has just recorded the tombstone, so the store cannot have it from an earlier attempt. */
  isNew: boolean;
  /** From `listThreadUploads`, if the caller has asked for many threads at once. */
  uploads: string[] | undefined;
}

export type StoredTombstone = Omit<Tombstone, "finishedAt" | "lockedUntil" | "watchUntil">;

const tombstoneSchema = z.object({
  digest: z.string().regex(/^[0-9a-f]{64}$/),
  throughGeneration: z.int32().positive(),
  erasedAt: z.coerce.date(),
  lastActivity: z.null().or(z.coerce.date()),
  unreachedCopies: z.array(z.object({ server: z.string().nullable(), schema: z.string(), as: z.string().nullable() })),
});

const requestSchema = z.object({
  schema: z.string(),
  threadId: z.string(),
  reason: z.string(),
  overrideRetention: z.boolean(),
  requestedBy: z.string(),
  case: z.string().nullable(),
  requestedAt: z.coerce.date(),
  whileForgotten: z.boolean().nullish(),
  unrelatedTo: z.array(z.string()).nullish(),
  owner: z.record(z.string(), z.string()).nullish(),
});

/**
 * Puts the tombstone in the store, then destroys every version of the objects that it covers. It destroys by
 * generation, so that a new conversation under the same id keeps its archives.
 */
export async function destroyStoredObjects(
  context: Context,
  tombstone: Tombstone,
  { isNew, uploads }: DestroyOptions,
): Promise<DestroyResult> {
  const { db, settings, author } = context;
  const { digest } = tombstone;
  const store = await context.store();
  await writeTombstoneObject(context, tombstone, { isNew });
  const listedUploads = uploads ?? (await listThreadUploads(context));
  return db.transaction(async (tx) => {
    await shareGlobalLock(tx);
    await lockErasedObjects(tx, [digest]);
    const refusal = await pauseOrHoldError(tx, digest);
    if (refusal) return { removed: 0, remaining: [], error: refusal };
    const uploadDeadlines = await cancelledUploadDeadlines(tx, store, tombstone);
    const results = [
      await destroyGenerations(tx, store, tombstone, listedUploads),
      await destroyRequestObjects(store, digest),
      // A hold in force would have stopped the erasure, so only a released one can have left its object.
      ...((await countEntries(tx, digest, "release")) > 0
        ? [await store.destroy(holdsPrefix(digest), NO_UPLOADS)]
        : []),
    ];
    const removed = results.reduce((sum, result) => sum + result.removed, 0);
    const remaining = results.flatMap((result) => result.remaining);
    const lockedUntil = latestLockEnd(remaining);
    const error =
      remaining.length > 0
        ? remainingObjectsError(remaining, lockedUntil)
        : (expectedWriteError(tombstone, uploadDeadlines, await databaseTime(tx)) ??
          (await repackCopyError(tx, tombstone)));
    await recordTombstoneProgress(tx, tombstone, { finished: error === null, lockedUntil });
    if (
      removed > 0 ||
      (tombstone.finishedAt === null && (error === null || (remaining.length > 0 && !tombstone.lockedUntil)))
    ) {
      const details = { removed, remaining: remaining.length, lockedUntil };
      await appendJournal(tx, author, [{ action: "erase-objects", thread: { digest }, details }]);
    }
    return { removed, remaining, error };
  }, storeWaitTimeouts(settings));
}

async function pauseOrHoldError(sql: Sql, digest: string): Promise<RefusedError | null> {
  if (await readPause(sql)) {
    return new RefusedError(
      "Deletion is paused, so the store keeps what is left of it",
      hintToFinish("Run `coldthread resume`"),
    );
  }
  const cases = await casesHoldingDigest(sql, digest);
  if (cases.length === 0) return null;
  return new RefusedError(`What is left of it is ${describeHold(cases)}`, hintToFinish("Release the hold"));
}

/** Until when each cancelled upload of the thread may still arrive. One that has arrived is destroyed with the rest. */
async function cancelledUploadDeadlines(sql: Sql, store: Store, { digest }: Tombstone): Promise<Date[]> {
  const uploads = await cancelledUploadsUnder(sql, threadPrefix(digest));
  if (uploads.length === 0) return [];
  const arrived: string[] = [];
  for await (const { key } of store.list(threadPrefix(digest))) arrived.push(key);
  await markUploadsEnded(sql, arrived);
  return uploads.filter(({ key }) => !arrived.includes(key)).map(({ until }) => until);
}

/** Destroys the archives that the tombstone covers, with their marks, label files and unfinished uploads. */
async function destroyGenerations(
  sql: Sql,
  store: Store,
  { digest, throughGeneration }: Tombstone,
  listedUploads: string[],
): Promise<Destroyed> {
  const prefix = threadPrefix(digest);
  const only = (key: string): boolean => Number(/^\d{6,}/.exec(key.slice(prefix.length))?.[0]) <= throughGeneration;
  // The intents have the uploads that began after the listing, and those that MinIO leaves out of it.
  const uploads = [...listedUploads, ...(await intentsUnder(sql, prefix))];
  const { removed, remaining } = await store.destroy(prefix, { only, uploads });
  if (removed + remaining.length > 0) return { removed, remaining };
  // A listing of versions that finds nothing may be one that does not work, so a plain listing must agree.
  for await (const { key } of store.list(prefix))
    if (only(key)) remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
  return { removed, remaining };
}

/** It lists the tombstones too, since a listing that shows one needs no second listing to confirm it. */
export function destroyRequestObjects(store: Store, digest: string): Promise<Destroyed> {
  const only = (key: string): boolean => key.startsWith(requestsPrefix(digest));
  return store.destroy(`${ERASURES_PREFIX}${digest}/`, { ...NO_UPLOADS, only });
}

function latestLockEnd(remaining: Remaining[]): Date | null {
  const times = remaining.flatMap(({ lockedUntil }) => lockedUntil?.getTime() ?? []);
  return times.length > 0 ? new Date(Math.max(...times)) : null;
}

function remainingObjectsError(remaining: Remaining[], lockedUntil: Date | null): ColdthreadError {
  const versions = `The store still has ${counted(remaining.length, "object version")} of it`;
  if (remaining.some(({ legalHold }) => legalHold)) {
    return new RefusedError(`${versions}, under the store's own legal hold`, hintToFinish("Lift that hold"));
  }
  if (!lockedUntil) return new UnavailableError(versions, { hint: "Run it again." });
  return new RefusedError(`${versions}, locked until ${lockedUntil.toISOString()}`, hintToFinish("Wait until then"));
}

/** Keeps the erasure pending while a run or a cancelled upload may still write to the thread. */
function expectedWriteError({ watchUntil }: Tombstone, uploadDeadlines: Date[], now: Date): RefusedError | null {
  const running = watchUntil && watchUntil > now ? [watchUntil] : [];
  const until = latest([...running, ...uploadDeadlines]);
  if (!until) return null;
  const what =
    running.length > 0 ? "a run that was in flight may write it back" : "a sweep's upload of it may still land";
  return new RefusedError(
    `Its content is gone, but ${what}`,
    hintToFinish(`Wait until that has ended, at the latest until ${until.toISOString()}`),
  );
}

/** Keeps the erasure pending while pg_repack's copy or log, which only a superuser can reach, may have its rows. */
async function repackCopyError(sql: Sql, { finishedAt }: Tombstone): Promise<RefusedError | null> {
  const [copied] = finishedAt === null ? await tablesCopiedByRepack(sql) : [];
  if (!copied) return null;
  return new RefusedError(
    `Its content is gone, but pg_repack has a copy of ${copied.name} that may still hold some`,
    hintToFinish("Let `coldthread reclaim` finish, or run it again if it was killed"),
  );
}

function hintToFinish(step: string): ErrorDetails {
  return {
    hint: `${step}; the next run of the pending erasures then finishes the erasure.`,
    cliHint: `${step}; \`coldthread erase --pending --yes\` or \`expire\` then finishes the erasure.`,
  };
}

function requestsPrefix(digest: string): string {
  return `${ERASURES_PREFIX}${digest}/request`;
}

export function tombstoneKey({ digest, throughGeneration }: Tombstone): string {
  return `${ERASURES_PREFIX}${digest}/${String(throughGeneration).padStart(6, "0")}.tombstone`;
}

export function requestKey(digest: string, request: ErasureRequest): string {
  return `${requestsPrefix(digest)}${request.overrideRetention ? "-override" : ""}.json`;
}

export function writeTombstoneObject(context: Context, tombstone: Tombstone, { isNew = false } = {}): Promise<void> {
  return writeRecord(context, tombstoneKey(tombstone), tombstoneSchema, tombstone, { isNew });
}

export function writeRequestObject(context: Context, digest: string, request: ErasureRequest): Promise<void> {
  return writeRecord(context, requestKey(digest, request), requestSchema, request);
}

/** For `rebuild`: reads a tombstone or a request from under `erasures/`. */
export async function readErasureObject(
  context: Context,
  key: string,
): Promise<{ tombstone?: StoredTombstone | null; request?: ErasureRequest | null }> {
  if (key.endsWith(".tombstone")) return { tombstone: await readRecord(context, key, tombstoneSchema) };
  return key.endsWith(".json") ? { request: await readRecord(context, key, requestSchema) } : {};
}
