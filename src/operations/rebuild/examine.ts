import { openerOf } from "../../archive/age/keyring.js";
import type { ArchiveHeader } from "../../archive/header.js";
import { readArchive } from "../../archive/read.js";
import { type ArchiveRecord, recordOf } from "../../catalog/archives.js";
import type { Pin } from "../../catalog/pins.js";
import { DamagedError, NotReadyError, toProblem } from "../../errors.js";
import { hasOneSalt } from "../../store/marker.js";
import { threadDigest } from "../../store/object-names.js";
import type { Store } from "../../store/store.js";
import { thawsBegun } from "../reading/thaw.js";
import { stopsEveryThread } from "../results/outage.js";
import type { NamedObject } from "./listing.js";
import { addProblem, type Rebuild } from "./report.js";

export interface Unreadable {
  object: NamedObject;
  error: unknown;
  /** If that much could be read, and the key vouches for it. */
  header: ArchiveHeader | undefined;
}

/** Reads and checks all of an object, since nothing else says what it should be. Null if it has just been removed. */
export async function examine(rebuild: Rebuild, object: NamedObject): Promise<ArchiveRecord | Unreadable | null> {
  const { context, store, identity } = rebuild;
  let vouched: ArchiveHeader | undefined;
  try {
    const download = await store.download({ key: object.key });
    if (!download) return null;
    const { header, summary } = await readArchive(
      download.body,
      {
        header(header) {
          const named = threadDigest(identity.salt, header.schema, header.threadId) === object.digest;
          if (header.generation !== object.generation || (!named && hasOneSalt(identity))) {
            throw new DamagedError(
              "It is not the archive that its key names, but another thread's or another store's",
              {
                hint: "Move it out of the store, or put the right object in its place.",
              },
            );
          }
          if (named) vouched = header;
        },
      },
      { openHeader: openerOf(context.settings) },
    );
    return recordOf(header, summary, { key: object.key, versionId: download.versionId });
  } catch (error) {
    if (await stopsEveryThread(context, error)) throw error;
    return { object, error, header: vouched };
  }
}

/** Whether the record still leads to its object. It does not once the object has been copied to another bucket. */
export async function isInPlace(store: Store, pin: Pin, object: NamedObject): Promise<boolean> {
  if (pin.damage !== null || pin.storedBytes !== object.bytes) return false;
  if (pin.versionId === null) return true;
  try {
    const download = await store.download(pin);
    await download?.body[Symbol.asyncIterator]().return?.();
    return download?.versionId === pin.versionId;
  } catch (error) {
    return error instanceof NotReadyError;
  }
}

export async function reportUnreadable({ store, report }: Rebuild, { object, error }: Unreadable): Promise<void> {
  const { key } = object;
  const cause =
    error instanceof NotReadyError
      ? await store.thaw({ key }).then(
          () => thawsBegun("rebuild"),
          (failure) => failure,
        )
      : error;
  const { cliMessage, ...problem } = toProblem(cause);
  const message = cliMessage ?? problem.message;
  report[cause instanceof NotReadyError ? "cold" : cause instanceof DamagedError ? "damaged" : "failed"]++;
  const named = cause instanceof NotReadyError || message.includes(key);
  addProblem(report, { ...problem, key, message: named ? message : `${key}: ${message}` });
}
