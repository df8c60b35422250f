import { DamagedError } from "../base/errors.js";
import type { ObjectRef, Protection, Store } from "./store.js";

export async function putBytes(
  store: Store,
  key: string,
  bytes: Uint8Array,
  protection?: Protection,
): Promise<ObjectRef> {
  const upload = store.upload(key, bytes.length, protection);
  try {
    await upload.write(bytes);
    return await upload.finish();
  } catch (error) {
    await upload.abort();
    throw error;
  }
}

/** Null if there is no such object. Stops reading, with `DamagedError`, once it is larger than `maxBytes`. */
export async function getBytes(store: Store, object: ObjectRef, maxBytes: number): Promise<Buffer | null> {
  const download = await store.download(object);
  if (!download) return null;
  const chunks: Uint8Array[] = [];
  let bytes = 0;
  for await (const chunk of download.body) {
    bytes += chunk.length;
    if (bytes > maxBytes) {
      throw new DamagedError(`${object.key} in ${store.url} is larger than the ${maxBytes} bytes expected`, {
        hint: "Check whether something else writes to this store.",
      });
    }
    chunks.push(chunk);
  }
  return Buffer.concat(chunks, bytes);
}
