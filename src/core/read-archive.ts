// Reads an archive and verifies it against the catalog's record, and explains a read that fails.

import { createHash } from "node:crypto";
import {
  ColdthreadError,
  DamagedError,
  KeyError,
  NotFoundError,
  NotReadyError,
  RefusedError,
  SupersededError,
  toProblem,
} from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { quoted } from "../base/text.js";
import { keyIs } from "../catalog/archive-keys.js";
import { type ArchiveRecord, isPlaceholder, readArchives, unknownKeys } from "../catalog/archives.js";
import { isRebuilding } from "../catalog/control.js";
import { type Author, appendJournal, type ThreadName } from "../catalog/journal.js";
import type { Database, Sql } from "../db/database.js";
import { headerOpenerOf } from "../format/age.js";
import type { OpenHeader } from "../format/age-keys.js";
import { readArchive } from "../format/archive.js";
import { MINUTE, SECOND } from "../settings/units.js";
import { parseThreadKey, readMarker } from "../store/layout.js";
import type { Store } from "../store/store.js";
import type { Context, DamageRecording, Log } from "./context.js";
import { errorCodes } from "./outcomes.js";
import { requireOwnMarker } from "./ownership.js";

const NOT_AS_WRITTEN = "the object is not the one that was written";
/**
 * How long a read waits for its damage to be marked. It may itself hold the pool's last connection, or a lock that the
 * mark needs, until it has failed.
 */
const LONGEST_READER_WAIT = SECOND;

type Visitor = NonNullable<Parameters<typeof readArchive>[1]>;

/** Inside a transaction, `db` must be that one: waiting for a second connection could starve the pool for good. */
export type ReadContext = Pick<Context, "settings" | "store" | "author" | "damage"> & { db: Sql };

/**
 * Reads a whole archive and checks it against its record. Nothing that the visitor was given can be trusted until
 * this has returned. Damage that it meets is put on record, whatever becomes of the caller's transaction.
 */
export async function readVerified(
  context: ReadContext,
  record: ArchiveRecord,
  visitor: Visitor = {},
  openHeader: OpenHeader = headerOpenerOf(context.settings),
): Promise<void> {
  try {
    await readWithoutMarking(context, record, visitor, openHeader);
  } catch (error) {
    if (error instanceof DamagedError) await markIfDamaged(context, record, error);
    throw error;
  }
}

/**
 * Reads the archive again, since a download that was garbled on its way says nothing about the object. Only a clean
 * second read clears it: if that fails for any reason, the archive is marked.
 */
export async function markIfDamaged(context: ReadContext, record: ArchiveRecord, seen: DamagedError): Promise<void> {
  const again = await readWithoutMarking(context, record).catch((error: unknown) => error);
  if (again === undefined) return;
  await context.damage.record(context.author, record, damageOf(again instanceof DamagedError ? again : seen));
}

/** For a caller that records its own result, or must change nothing. */
export async function readWithoutMarking(
  context: ReadContext,
  record: ArchiveRecord,
  visitor: Visitor = {},
  openHeader: OpenHeader = headerOpenerOf(context.settings),
): Promise<void> {
  const store = await context.store();
  let headerSeen = false;
  try {
    const download = await store.download(record);
    if (!download) {
      // In the wrong store every archive would seem lost.
      await requireOwnMarker(context, store, await readMarker(store));
      throw await explainMissing(context.db, store, record);
    }
    const { summary } = await readArchive(
      limitBytes(record.storedBytes, download.body),
      {
        ...visitor,
        header(header) {
          headerSeen = true;
          if (header.threadId !== record.threadId || header.schema !== record.schema) {
            throw new DamagedError("the object is another thread's archive");
          }
          return visitor.header?.(header);
        },
      },
      { openHeader },
    ).catch(async (error: unknown) => {
      // A changed age header looks like a wrong key. The recorded SHA-256 tells them apart.
      if (error instanceof KeyError && !isPlaceholder(record) && !(await isAsWritten(store, record)))
        throw new DamagedError(NOT_AS_WRITTEN);
      // The record says that this release can read the object, so one of another version has replaced it.
      throw error instanceof RefusedError && !headerSeen ? new DamagedError(error.message) : error;
    });
    if (isPlaceholder(record))
      throw new DamagedError("the last `coldthread rebuild` could not read it, so run that again");
    if (summary.sha256 !== record.sha256 || summary.contentDigest !== record.contentDigest) {
      throw new DamagedError(NOT_AS_WRITTEN);
    }
  } catch (error) {
    const archive = `Generation ${record.generation} of thread ${quoted(record.threadId)}`;
    if (error instanceof KeyError) {
      throw new KeyError(`${archive} cannot be opened: ${error.message}`, { hint: error.hint });
    }
    if (!(error instanceof DamagedError)) throw error;
    throw new DamagedError(`${archive} is damaged: ${error.message.replace(/^The archive is damaged: /, "")}`, {
      hint: `Put ${record.key} back from a copy of the store, then run \`coldthread verify\`.`,
      cause: error,
    });
  }
}

/** An object that is missing is lost, unless a later archive has taken its place. */
async function explainMissing(sql: Sql, store: Store, record: ArchiveRecord): Promise<ColdthreadError> {
  const { schema, threadId, generation, key } = record;
  const archive = `Generation ${generation} of thread ${quoted(threadId)}`;
  const lost = new DamagedError("the object is missing");
  const recorded = await readArchives(sql, schema, [threadId]);
  if (!recorded.some((other) => other.key === key)) {
    return recorded.some((other) => other.generation >= generation)
      ? new SupersededError(`${archive} was superseded while it was being read`, { hint: "Run it again." })
      : lost;
  }
  const later: string[] = [];
  for await (const object of store.list(key.slice(0, key.lastIndexOf("/") + 1))) {
    const name = parseThreadKey(object.key);
    if (name?.isMark === false && name.generation >= generationInKey(record)) later.push(object.key);
  }
  // A rebuild has adopted all that it could read by the time that it looks for what is lost.
  if ((await unknownKeys(sql, later)).length === 0 || (await isRebuilding(sql))) return lost;
  return new RefusedError(`${archive} has given way in the store to an archive that this database does not know`, {
    hint: "After a failover or a restored backup, run `coldthread rebuild`. A clone needs a newer copy of the database.",
  });
}

/** For `catch`, where the caller reads the catalog again or passes over the archive. */
export function nullIfSuperseded(error: unknown): null {
  if (error instanceof SupersededError) return null;
  throw error;
}

/** What is wrong, without the thread's id or the advice. */
export function damageOf(error: DamagedError): string {
  return error.cause instanceof DamagedError ? error.cause.message : error.message;
}

async function isAsWritten(store: Store, record: ArchiveRecord): Promise<boolean> {
  const download = await store.download(record);
  if (!download) return false;
  const hash = createHash("sha256");
  for await (const chunk of limitBytes(record.storedBytes, download.body)) hash.update(chunk);
  return hash.digest("hex") === record.sha256;
}

async function* limitBytes(limit: number, body: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  let bytes = 0;
  for await (const chunk of body) {
    bytes += chunk.length;
    yield chunk;
    if (bytes > limit) throw new DamagedError("the object is larger than the one that was written");
  }
}

/** One generation among a thread's archives, then the parents that it needs. */
export function archiveWithParents(
  thread: ThreadName,
  archives: ArchiveRecord[],
  generation: number,
): [ArchiveRecord, ...ArchiveRecord[]] {
  const byGeneration = new Map(archives.map((archive) => [archive.generation, archive]));
  const first = byGeneration.get(generation);
  const later = archives.find((archive) => archive.generation > generation);
  if (!first && later && generation > 0) throw generationGone(generation, later);
  if (!first) throw noSuchArchive(thread, archives.length > 0 ? generation : undefined);
  const parents: ArchiveRecord[] = [];
  for (let child = first; child.needsParent; ) {
    const parent =
      child.parent !== null && child.parent < child.generation ? byGeneration.get(child.parent) : undefined;
    if (!parent) {
      throw new DamagedError(
        `Generation ${child.parent} of thread ${quoted(thread.threadId)} is missing from the catalog`,
        {
          hint: "Put its object back in the store, then run `coldthread rebuild`.",
        },
      );
    }
    parents.push(parent);
    child = parent;
  }
  return [first, ...parents];
}

function generationGone(generation: number, { schema, threadId, generation: next }: ArchiveRecord): NotFoundError {
  return new NotFoundError(
    `Thread ${quoted(threadId)} in schema ${quoted(schema)} has no generation ${generation} any more: it was superseded by a later one with all of its rows, or it expired`,
    {
      hint: `The journal says which. The next that it has is generation ${next}, whose replay shows each earlier step.`,
      cliHint: `\`coldthread journal list\` says which. Use --generation ${next}; \`replay --at\` shows the thread at an earlier step.`,
    },
  );
}

export function noSuchArchive({ schema, threadId }: ThreadName, generation?: number): NotFoundError {
  const what = generation === undefined ? "no archive" : `no generation ${generation}`;
  return new NotFoundError(`Thread ${quoted(threadId)} has ${what} in schema ${quoted(schema)}`, {
    hint: "Run `coldthread list` to see what is archived.",
  });
}

/** The generation that the archive was written as. A rebuild gives it another if two objects claim the same. */
export function generationInKey({ key, generation }: ArchiveRecord): number {
  return parseThreadKey(key)?.generation ?? generation;
}

/** Oldest first. */
export function inOrderOfWriting(archives: ArchiveRecord[]): ArchiveRecord[] {
  return [...archives].sort(
    (a, b) => generationInKey(a) - generationInKey(b) || a.archivedAt.getTime() - b.archivedAt.getTime(),
  );
}

export function newestOf(archives: ArchiveRecord[]): ArchiveRecord | undefined {
  return inOrderOfWriting(archives).at(-1);
}

export function noSuchThread(schema: string, threadId: string): NotFoundError {
  return new NotFoundError(`There is no thread ${quoted(threadId)} in schema ${quoted(schema)}`, {
    hint: "Check the id against the list of threads.",
    cliHint: "Run `coldthread plan --all` to see the threads that there are.",
  });
}

/** Asks for all of a thread's cold archives at once, since each takes hours. Returns the error to give the caller. */
export async function startThaw(context: Context, archives: ArchiveRecord[]): Promise<NotReadyError> {
  const store = await context.store();
  for (const archive of archives) {
    // Asking to thaw an object that is not cold is an error, so each is read first.
    const cause = await readVerified(context, archive).catch((failure: unknown) => failure);
    if (cause instanceof NotReadyError) await store.thaw(archive);
    else if (cause)
      context.log.warn(errorCodes(cause), "Another archive of a thread in cold storage could not be read");
  }
  return new NotReadyError(`Thread ${quoted(archives[0]?.threadId ?? "")} is in cold storage, and its thaw has begun`, {
    hint: "Try again in some hours.",
    cliHint: "Run this again in some hours. `coldthread restore --queue` has a worker wait for it.",
  });
}

/** For a command that reads the whole store. It names no thread, so that thousands of them make one line. */
export function thawsBegun(command: string): NotReadyError {
  return new NotReadyError("Some archives are in cold storage, and their thaw has begun", {
    hint: `Run \`coldthread ${command}\` again in some hours.`,
  });
}

/**
 * The error to report after work on these archives has failed with `error`. It starts a thaw for cold ones, and reads
 * them again to see whether damage was the cause. If that shows no damage, `error` stands.
 */
export async function explainReadFailure(
  context: Context,
  archives: ArchiveRecord[],
  error: unknown,
): Promise<unknown> {
  if (error instanceof NotReadyError) return startThaw(context, archives);
  if (error instanceof DamagedError || (error instanceof ColdthreadError && error.retryable)) return error;
  // Postgres can choke on a damaged row before the digest that would expose it has arrived.
  for (const archive of archives) {
    const damage = await readVerified(context, archive).catch((cause: unknown) => cause);
    if (damage instanceof DamagedError) return damage;
  }
  return error;
}

/** Marks archives that a reader found damaged. It has transactions of its own, since the reader's will roll back. */
export class DamageRecorder implements DamageRecording {
  private readonly writing = new Set<Promise<void>>();

  constructor(
    private readonly db: Database,
    private readonly log: Log,
  ) {}

  async record(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const written = new AbortController();
    const writing = this.mark(author, archive, damage)
      .catch((error: unknown) => {
        this.log.warn({ error: toProblem(error).message }, "An archive is damaged, and could not be marked so");
      })
      .finally(() => {
        this.writing.delete(writing);
        written.abort();
      });
    this.writing.add(writing);
    await sleep(LONGEST_READER_WAIT, written.signal);
  }

  async settled(): Promise<void> {
    await Promise.all(this.writing);
  }

  /** No row matches an upload that was never committed, nor an archive that has been erased or moved meanwhile. */
  private mark(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const { schema, threadId, generation, key, versionId } = archive;
    return this.db.transaction(
      async (tx) => {
        const marked = await tx.query(
          `update coldthread.archives set damage = $3, checked_at = now()
            where ${keyIs("$1")} and version_id is not distinct from $2 and damage is null returning 1`,
          [key, versionId, damage],
        );
        if (marked.length === 0) return;
        await appendJournal(tx, author, [{ action: "damage", thread: { schema, threadId }, details: { generation } }]);
      },
      { lockTimeout: MINUTE },
    );
  }
}
