import { createHash } from "node:crypto";
import { type OpenHeader, openerOf } from "../../archive/age/keyring.js";
import { readArchive } from "../../archive/read.js";
import { type ArchiveRecord, isUnread } from "../../catalog/archives.js";
import type { Sql } from "../../db/sql.js";
import { DamagedError, KeyError, RefusedError } from "../../errors.js";
import { readMarker } from "../../store/marker.js";
import type { Store } from "../../store/store.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { requireOwnMarker } from "../storage/ownership.js";

type Visitor = NonNullable<Parameters<typeof readArchive>[1]>;

/** Inside a transaction, `db` must be that one: waiting for a second connection could starve the pool for good. */
export type Reader = Pick<Context, "settings" | "store" | "author" | "damage"> & { db: Sql };

const NOT_AS_WRITTEN = "the object is not the one that was written";

/**
 * Reads a whole archive and checks it against its record. Nothing that the visitor was given can be trusted until
 * this has returned. Damage that it meets is put on record, whatever becomes of the caller's transaction.
 */
export async function readPinned(
  context: Reader,
  record: ArchiveRecord,
  visitor: Visitor = {},
  openHeader: OpenHeader = openerOf(context.settings),
): Promise<void> {
  try {
    await readWithoutMarking(context, record, visitor, openHeader);
  } catch (error) {
    if (error instanceof DamagedError) await markIfDamaged(context, record, error);
    throw error;
  }
}

/** Reads the archive again: a download that was garbled on its way says nothing about the object. */
export async function markIfDamaged(context: Reader, record: ArchiveRecord, seen: DamagedError): Promise<void> {
  const again = await readWithoutMarking(context, record).catch((error: unknown) => error);
  if (again === undefined) return;
  await context.damage.record(context.author, record, damageOf(again instanceof DamagedError ? again : seen));
}

/** For a caller that records its own verdict, or must change nothing. */
export async function readWithoutMarking(
  context: Reader,
  record: ArchiveRecord,
  visitor: Visitor = {},
  openHeader: OpenHeader = openerOf(context.settings),
): Promise<void> {
  const store = await context.store();
  let headerSeen = false;
  try {
    const download = await store.download(record);
    if (!download) {
      // In the wrong store every archive would seem lost.
      await requireOwnMarker(context, store, await readMarker(store));
      throw new DamagedError("the object is missing");
    }
    const { summary } = await readArchive(
      atMost(record.storedBytes, download.body),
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
      // A changed age header looks like a wrong key. The pinned digest tells them apart.
      if (error instanceof KeyError && !isUnread(record) && !(await isAsWritten(store, record)))
        throw new DamagedError(NOT_AS_WRITTEN);
      // The record says that this release can read the object, so one of another version has replaced it.
      throw error instanceof RefusedError && !headerSeen ? new DamagedError(error.message) : error;
    });
    if (isUnread(record)) throw new DamagedError("the last `coldthread rebuild` could not read it, so run that again");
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

/** What is wrong, without the thread's id or the advice. */
export function damageOf(error: DamagedError): string {
  return error.cause instanceof DamagedError ? error.cause.message : error.message;
}

async function isAsWritten(store: Store, record: ArchiveRecord): Promise<boolean> {
  const download = await store.download(record);
  if (!download) return false;
  const hash = createHash("sha256");
  for await (const chunk of atMost(record.storedBytes, download.body)) hash.update(chunk);
  return hash.digest("hex") === record.sha256;
}

async function* atMost(limit: number, body: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  let bytes = 0;
  for await (const chunk of body) {
    bytes += chunk.length;
    yield chunk;
    if (bytes > limit) throw new DamagedError("the object is larger than the one that was written");
  }
}
