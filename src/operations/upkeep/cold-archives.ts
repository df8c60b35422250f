import type { ArchiveRecord } from "../../catalog/archives.js";
import { type DueArchive, recordSeenCold } from "../../catalog/due-checks.js";
import { DamagedError, NotReadyError } from "../../errors.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { readWithoutMarking } from "../reading/read-pinned.js";

/** Intelligent-Tiering moves nothing smaller, nor by default does a lifecycle rule. Those are spared the extra request. */
const SMALLEST_MOVED = 128_000;

/** Reads an archive back. Of one that would have to thaw, checks the size instead, and throws `NotReadyError`. */
export async function readOrInspect(context: Context, archive: ArchiveRecord): Promise<void> {
  try {
    await readWithoutMarking(context, archive);
  } catch (error) {
    if (!(error instanceof NotReadyError)) throw error;
    const facts = await (await context.store()).inspect(archive);
    if (facts && facts.bytes !== archive.storedBytes) throw otherSize(archive);
    if (facts) await recordSeenCold(context.db, archive);
    throw error;
  }
}

/** As `readOrInspect`, but also leaves unread what could be read only at a cost, unless it may have changed. */
export async function readUnlessCold(context: Context, archive: DueArchive): Promise<void> {
  const mayBeCold = archive.wasCold || archive.storedBytes >= SMALLEST_MOVED;
  const facts = mayBeCold && !archive.damaged ? await (await context.store()).inspect(archive) : null;
  if (!facts?.cold || facts.bytes !== archive.storedBytes || facts.modifiedAt > archive.lookedAt) {
    return readOrInspect(context, archive);
  }
  await recordSeenCold(context.db, archive);
  throw new NotReadyError(`${archive.key} is in a cold storage class`);
}

function otherSize({ generation, threadId, key }: ArchiveRecord): DamagedError {
  const cause = new DamagedError("the object in cold storage is not of the size that was written");
  return new DamagedError(`Generation ${generation} of thread ${quoted(threadId)} is damaged: ${cause.message}`, {
    hint: `Put ${key} back from a copy of the store, then run \`coldthread verify\`.`,
    cause,
  });
}
