// Writes and reads the store's small objects, encrypted if encryption is set up.

import type { z } from "zod";
import { DamagedError, KeyError, toProblem, UnavailableError } from "../base/errors.js";
import { asBuffer } from "../db/copy.js";
import { decryptBytes, encryptBytes, headerOpenerOf, keyringOf, MAX_AGE_HEADER_BYTES } from "../format/age.js";
import type { ObjectRef, Protection } from "../store/store.js";
import { getBytes, putBytes } from "../store/store.js";
import type { Context } from "./context.js";

/** The receipt for a whole tenant names every thread. */
export const MAX_RECORD_BYTES = 256 << 20;

type StoreContext = Pick<Context, "settings" | "store">;

/** A small JSON object of the store, such as a hold or a tombstone. Null if it is gone. */
export async function readRecord<T>(context: Context, key: string, shape: z.ZodType<T>): Promise<T | null> {
  const bytes = await getDecrypted(context, key, MAX_RECORD_BYTES);
  try {
    return bytes && shape.parse(JSON.parse(bytes.toString()));
  } catch {
    // The parser's error may quote the record, so it is not passed on.
    throw new DamagedError(`${key} in the store cannot be read`, {
      hint: "Put back an intact copy, from an earlier version of the object or from a backup of the store.",
    });
  }
}

/**
 * Keeps only the fields of `shape`. A key always has the same record, so one that is there already is left alone.
 * `isNew` spares the look for it, where the caller has only just made the record.
 */
export function writeRecord(
  context: Context,
  key: string,
  shape: z.ZodType,
  record: unknown,
  { isNew = false } = {},
): Promise<void> {
  return putEncryptedOnce(context, key, Buffer.from(JSON.stringify(shape.parse(record))), isNew);
}

/**
 * Writes a small object, encrypted if encryption is set up, and reads it back. The key must be new: a folder refuses to
 * overwrite. After a failure the object may exist.
 */
export async function putEncrypted(
  context: StoreContext,
  key: string,
  bytes: Uint8Array,
  protection?: Protection,
): Promise<ObjectRef> {
  const store = await context.store();
  const object = await putBytes(
    store,
    key,
    await encryptBytes(asBuffer(bytes), await keyringOf(context.settings)),
    protection,
  );
  const readBack = await getDecrypted(context, object, bytes.length).catch((error: unknown) => {
    if (error instanceof DamagedError || error instanceof KeyError) return null;
    throw error;
  });
  if (readBack?.equals(bytes)) return object;
  throw new UnavailableError(`${key} in ${store.url} failed its read-back`, {
    hint: "Run it again, and `coldthread doctor` if it repeats.",
  });
}

/**
 * The content of a plain or encrypted object, or null if there is none. Throws `KeyError` if no key opens it, and
 * `DamagedError` if it was changed after encryption or its content is larger than `maxBytes`.
 */
export async function getDecrypted(
  context: StoreContext,
  key: string | ObjectRef,
  maxBytes: number,
): Promise<Buffer | null> {
  const object = typeof key === "string" ? { key } : key;
  const store = await context.store();
  const stored = await getBytes(store, object, maxBytes + Math.ceil(maxBytes / 1024) + 2 * MAX_AGE_HEADER_BYTES);
  if (!stored) return null;
  const name = `${object.key} in ${store.url}`;
  const hint = "Put back an intact copy, from an earlier version of the object or from a backup of the store.";
  const content = await decryptBytes(stored, headerOpenerOf(context.settings)).catch((error: unknown) => {
    if (error instanceof KeyError) throw new KeyError(`Cannot open ${name}: ${error.message}`, { hint: error.hint });
    throw error instanceof DamagedError ? new DamagedError(`${name} fails to decrypt`, { hint, cause: error }) : error;
  });
  if (content.length <= maxBytes) return content;
  throw new DamagedError(`${name} is larger than the ${maxBytes} bytes expected`, { hint });
}

/** For a key that always has the same content, and that a retry or another process may have written. */
async function putEncryptedOnce(context: Context, key: string, bytes: Uint8Array, isNew: boolean): Promise<void> {
  const isReadable = async (): Promise<boolean> => {
    try {
      return (await getDecrypted(context, key, Math.max(1 << 20, 2 * bytes.length))) !== null;
    } catch (error) {
      context.log.warn(
        { error: toProblem(error).message },
        "A record in the store could not be read, so it counts as unwritten",
      );
      return false;
    }
  };
  if (!isNew && (await isReadable())) return;
  await putEncrypted(context, key, bytes).catch(async (error: unknown) => {
    if (!(await isReadable())) throw error;
  });
}
