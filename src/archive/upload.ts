import pLimit from "p-limit";
import { DamagedError, NotFoundError, UnavailableError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import { type ArchiveRecord, recordOf } from "../catalog/archives.js";
import {
  clearPendingObjectLocks,
  INTENT_HOURS,
  type PendingObjectLock,
  readPendingObjectLocks,
} from "../catalog/intents.js";
import type { TableRows } from "../checkpoints/copy-out.js";
import type { Context } from "../core/context.js";
import { damageOf, readPinned } from "../core/read-archive.js";
import { keyringOf } from "../format/age.js";
import { writeArchive } from "../format/archive.js";
import type { Lock, Upload } from "../store/store.js";
import type { Subject } from "./prepare.js";

/** A thread whose rows have all been read and packed. Its object does not exist yet. */
export interface Packed {
  subject: Subject;
  upload: Upload;
  summary: Awaited<ReturnType<typeof writeArchive>>;
}

/** A thread whose every row has been read back from the store. Only these are ever committed. */
export interface Verified {
  subject: Subject;
  archive: ArchiveRecord;
  reused: boolean;
}

export async function pack(
  context: Context,
  subject: Subject,
  rows: AsyncIterable<TableRows> | Iterable<TableRows>,
  bytes: number,
): Promise<Packed> {
  const keyring = await keyringOf(context.settings);
  const upload = (await context.store()).upload(subject.key, 2 * bytes, { lock: lockAtUpload(subject) });
  try {
    return {
      subject,
      upload,
      summary: await writeArchive(subject.header, rows, (chunk) => upload.write(chunk), bytes, { keyring }),
    };
  } catch (error) {
    await upload.abort();
    throw error;
  }
}

export async function storeAndReadBack(context: Context, { subject, upload, summary }: Packed): Promise<Verified> {
  const { reusable } = subject;
  if (reusable?.contentDigest === summary.contentDigest && (await canReuse(context, subject, reusable))) {
    await upload.abort();
    return { subject, archive: reusable, reused: true };
  }
  try {
    const archive = recordOf(subject.header, summary, await upload.finish());
    await readPinned(context, archive);
    return { subject, archive, reused: false };
  } catch (error) {
    await upload.abort();
    if (!(error instanceof DamagedError)) throw error;
    // Not damage in the catalog's sense: nothing depends on the object, and another upload may well succeed.
    throw new UnavailableError(`The upload of ${quoted(subject.threadId)} failed its read-back: ${damageOf(error)}`, {
      hint: "No row was deleted. Run it again, and `coldthread doctor` if it repeats.",
    });
  }
}

/** An earlier archive that is damaged, frozen, out of reach or under a retired key is simply not reused. */
async function canReuse(context: Context, subject: Subject, archive: ArchiveRecord): Promise<boolean> {
  try {
    await readPinned(context, archive, {}, (await keyringOf(context.settings)).openWithCurrent);
    return await lockEarlier(context, subject, archive);
  } catch {
    return false;
  }
}

// A lock cannot be taken back, and an upload may never be committed. So an upload is locked only for as long as its
// intent lasts. The commit records that the full lock is owed, and it is set right afterwards, or by the next sweep.

const PAGE = 200;

function lockAtUpload({ lock, header }: Subject): Lock | undefined {
  const intentEnds = Date.parse(header.archivedAt) + INTENT_HOURS * 3_600_000;
  return lock && { mode: lock.mode, until: new Date(Math.min(lock.until.getTime(), intentEnds)) };
}

export function locksOwedFor(committed: Verified[]): PendingObjectLock[] {
  return committed.flatMap(({ subject: { lock }, archive: { key, versionId }, reused }) =>
    lock && !reused ? { key, versionId, ...lock } : [],
  );
}

/** An earlier archive is committed already, so it is locked in full at once. Says whether it is now safe to rely on. */
async function lockEarlier(context: Context, { lock }: Subject, archive: ArchiveRecord): Promise<boolean> {
  if (!lock || archive.retainUntil.getTime() <= Date.now()) return true;
  const store = await context.store();
  const running = (await store.protectionOf(archive)).lock;
  if (running?.mode === "governance" && lock.mode === "compliance") return false;
  await store.extendLock(archive, { mode: lock.mode, until: archive.retainUntil });
  return true;
}

/** Sets the locks that are owed on these keys, or on all. Throws if some could not be set; they stay owed. */
export async function setOwedLocks(context: Context, keys?: string[]): Promise<void> {
  let failure: { error: unknown } | undefined;
  for (let after = ""; ; ) {
    const owed = await readPendingObjectLocks(context.db, { keys, after, limit: PAGE });
    if (owed.length === 0) break;
    const store = await context.store();
    const settled: string[] = [];
    await pLimit(16).map(owed, async ({ key, versionId, mode, until }) => {
      try {
        await store.extendLock({ key, versionId }, { mode, until });
        settled.push(key);
      } catch (error) {
        // It was erased meanwhile, or is lost, which is for `verify` to say.
        if (error instanceof NotFoundError) settled.push(key);
        else failure = { error };
      }
    });
    await clearPendingObjectLocks(context.db, settled);
    if (settled.length === 0 || owed.length < PAGE) break;
    after = owed.at(-1)?.key ?? "";
  }
  if (failure) throw failure.error;
}
