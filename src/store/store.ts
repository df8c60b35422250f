import { DamagedError, UsageError } from "../base/errors.js";

/** The store's URL, taken apart. */
export interface BucketLocation {
  kind: "s3" | "az";
  url: string;
  /** Or Azure's container. */
  bucket: string;
  /** Empty, or ends in `/`. */
  prefix: string;
}

export interface FolderLocation {
  kind: "folder";
  url: string;
  path: string;
}

/** Hears of a failure to tidy up, which must neither fail the work that came before it nor hide that work's error. */
export interface StoreLog {
  warn(fields: object, message: string): void;
}

/** Names one stored object. Keys are relative to the store's prefix, with `/` between segments. */
export interface ObjectRef {
  key: string;
  /** Set only where the store keeps versions. */
  versionId?: string | null;
}

export interface ListedObject {
  key: string;
  bytes: number;
  modifiedAt: Date;
}

export interface ObjectFacts {
  bytes: number;
  modifiedAt: Date;
  /** In a storage class where reading it takes a thaw, has a fee, or moves it to a dearer tier. */
  cold: boolean;
}

/** Object Lock: nobody deletes the version before `until`, except, under governance, with a special permission. */
export interface Lock {
  mode: "governance" | "compliance";
  until: Date;
}

export interface Protection {
  /** One whose date has passed counts as none. */
  lock?: Lock;
  legalHold?: boolean;
}

/** With neither a lock nor a hold, it was written meanwhile: destroy again. */
export interface Remaining {
  key: string;
  versionId: string | null;
  lockedUntil: Date | null;
  legalHold: boolean;
}

export interface Destroyed {
  /** Versions of objects. Delete markers and unfinished uploads are not counted. */
  removed: number;
  remaining: Remaining[];
}

/** Narrows `Store.destroy`, so that one listing can serve several keys. */
export interface DestroyScope {
  /** Of the keys under the prefix, only these are touched or reported. */
  only?: (key: string) => boolean;
  /** Every key that may have an unfinished upload. Without this, S3 has to list those of the whole bucket. */
  uploads?: string[];
}

/** For objects that are too small to have been uploaded in parts. */
export const NO_UPLOADS: DestroyScope = { uploads: [] };

/** One object being written. Nothing shows under its key until `finish`. */
export interface Upload {
  /** Resolves when there is room for more. The chunk must not be changed afterwards. */
  write(chunk: Uint8Array): Promise<void>;
  finish(): Promise<ObjectRef>;
  /** Gives up what was written. Safe to call at any time, also after a failure. It logs what it cannot remove. */
  abort(): Promise<void>;
}

export interface Download {
  /** Must be read to its end or returned early. Throws `UnavailableError` when it stalls or is cut short. */
  body: AsyncIterable<Uint8Array>;
  versionId: string | null;
}

/**
 * Where archives live. Every call ends within a deadline and retries what can recover. It then throws
 * `UnavailableError`, or at once `UsageError` for a missing bucket or bad credentials.
 */
export interface Store {
  /** For messages; holds no credential. */
  readonly url: string;
  /**
   * Callers never reuse a key: a folder refuses, and a bucket overwrites. `expectedBytes` is a rough upper bound,
   * for choosing a part size. A store without Object Lock refuses `protection` with `UsageError`.
   */
  upload(key: string, expectedBytes?: number, protection?: Protection): Upload;
  /** Null if there is no such object. Throws `NotReadyError` while it is in a cold storage class. */
  download(object: ObjectRef): Promise<Download | null>;
  /** Null if there is no such object. No provider counts this as reading it. */
  inspect(object: ObjectRef): Promise<ObjectFacts | null>;
  /** Every object whose key starts with `prefix`, in order of key; but SeaweedFS puts `a/b` before `a-b`. */
  list(prefix: string): AsyncIterable<ListedObject>;
  /** Removes every version of the key, and its unfinished uploads. A missing key is fine. */
  remove(key: string): Promise<void>;
  /**
   * Removes every version, delete marker and unfinished upload whose key starts with `prefix`, which must not be empty.
   * It bypasses no lock, and lists again to say what remains.
   */
  destroy(prefix: string, scope?: DestroyScope): Promise<Destroyed>;
  /**
   * The keys under `prefix` that have an unfinished upload, in a store where `destroy` needs a request of its own to
   * find them. MinIO answers only for a whole key, or for the empty prefix, which lists the whole bucket's.
   */
  listUploads?(prefix: string): Promise<string[]>;
  /** The keys under `prefix` whose versions a delete marker hides from `list`, in a store that has such markers. */
  listHidden?(prefix: string): AsyncIterable<string>;
  /** Never shortens a lock, and a running lock keeps its mode. Does nothing for a date that has passed. */
  extendLock(object: ObjectRef, lock: Lock): Promise<void>;
  setLegalHold(object: ObjectRef, on: boolean): Promise<void>;
  /** Removes what killed writes left before then. Only a folder needs it, where even a small object takes two steps. */
  removeUnfinished?(before: Date): Promise<void>;
  /** What the store says is in force now. */
  protectionOf(object: ObjectRef): Promise<Protection>;
  /** Asks for a cold object to be made readable. Safe to repeat. */
  thaw(object: ObjectRef): Promise<void>;
  close(): void;
}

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

/** Returns the key, or throws `UsageError`. */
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

/** A generator that is returned before its first `next` never runs its `finally`. This calls `release` even then. */
export function withRelease<T>(generator: AsyncGenerator<T, void>, release: () => unknown): AsyncIterable<T> {
  return {
    [Symbol.asyncIterator]: () => ({
      next: () => generator.next(),
      return: async () => {
        await release();
        return generator.return();
      },
    }),
  };
}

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
