import { UsageError } from "../base/errors.js";

/** Where a folder store keeps files that are still being written. No store accepts it, so that objects can be copied. */
export const UNFINISHED = ".unfinished";

const MAX_SEGMENT_BYTES = 255;
const MAX_KEY_BYTES = 1024;

/** Whether the key means the same, and stays under the store's root, in every bucket and file system. */
export function isPortableKey(key: string): boolean {
  if (/[\\\p{Cc}\p{Cs}]/u.test(key) || Buffer.byteLength(key) > MAX_KEY_BYTES) return false;
  return key
    .split("/")
    .every(
      (segment) => !["", ".", "..", UNFINISHED].includes(segment) && Buffer.byteLength(segment) <= MAX_SEGMENT_BYTES,
    );
}

export function checkKey(key: string): string {
  if (isPortableKey(key)) return key;
  throw new UsageError(`${JSON.stringify(key.slice(0, 100))} cannot be an object key`, {
    hint: "Use short, non-empty segments other than . and .., with no backslash or control character.",
  });
}

export function checkPrefixToDestroy(prefix: string): string {
  if (prefix === "") throw new UsageError("An empty prefix would destroy the whole store");
  return checkPrefix(prefix);
}

/** A prefix may be empty, and may end in the middle of a segment. */
export function checkPrefix(prefix: string): string {
  if (!isPortableKey(`${prefix}x`) && prefix !== "") checkKey(prefix);
  return prefix;
}
