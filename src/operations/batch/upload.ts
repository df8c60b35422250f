import { keyringOf } from "../../archive/age/keyring.js";
import { writeArchive } from "../../archive/write.js";
import { type ArchiveRecord, recordOf } from "../../catalog/archives.js";
import type { TableRows } from "../../checkpoints/copy-out.js";
import { DamagedError, UnavailableError } from "../../errors.js";
import type { Upload } from "../../store/store.js";
import { quoted } from "../../text.js";
import type { Context } from "../context.js";
import { damageOf, readPinned } from "../reading/read-pinned.js";
import { lockAtUpload, lockEarlier } from "./locking.js";
import type { Subject } from "./subjects.js";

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
