import {
  AbortMultipartUploadCommand,
  DeleteObjectCommand,
  type DeleteObjectCommandOutput,
  HeadObjectCommand,
  ListMultipartUploadsCommand,
} from "@aws-sdk/client-s3";
import pLimit from "p-limit";
import { ColdthreadError, RefusedError, UnavailableError } from "../base/errors.js";
import { type Bucket, versionOf } from "./s3-bucket.js";
import { failureOf, isUnsupported, nullOn } from "./s3-errors.js";
import { protectionOf } from "./s3-lock.js";
import type { Destroyed, DestroyScope, ListedObject, Remaining } from "./store.js";

const DELETES_AT_ONCE = 8;

/** `Store.remove`: every version of one key. */
export async function remove(bucket: Bucket, key: string): Promise<void> {
  const address = bucket.address(key);
  await bucket.requireBucketOnce();
  // Unfinished uploads go first, so that none of them can still become the object.
  await abortUploads(bucket, await uploadsOf(bucket, key));
  const deleteVersion = (VersionId: string | undefined): Promise<DeleteObjectCommandOutput | null> =>
    bucket
      .send("remove", key, (s3) => s3.send(new DeleteObjectCommand({ ...address, VersionId })))
      .catch(nullOn("NoSuchKey", "NoSuchVersion"));
  for (const id of (await versionIdsOf(bucket, key).catch(nullIfUnsupported)) ?? []) await deleteVersion(id);
  if (await isGone(bucket, key)) return;

  // Still there, so this provider does not list versions.
  const deleted = await deleteVersion(undefined);
  if (!deleted?.DeleteMarker && (await isGone(bucket, key))) return;
  // Under the new marker the object would look removed to the next attempt.
  if (deleted?.DeleteMarker && deleted.VersionId) await deleteVersion(deleted.VersionId);
  throw new ColdthreadError(`${bucket.location.url} still keeps a version of ${key} that it did not list`, {
    hint: "Remove it with the provider's own tools.",
  });
}

async function isGone(bucket: Bucket, key: string): Promise<boolean> {
  try {
    await bucket.send("remove", key, (s3) => s3.send(new HeadObjectCommand(bucket.address(key))));
    return false;
  } catch (error) {
    const { status, deleteMarker } = failureOf(error);
    if (status === 404) return !deleteMarker;
    throw error;
  }
}

/** Only for a provider that lacks the listing. One that denies it may be hiding versions. */
function nullIfUnsupported(error: unknown): null {
  if (isUnsupported(error)) return null;
  throw error;
}

interface UnfinishedUpload {
  key: string;
  UploadId: string | undefined;
}

/** `Store.listUploads`. */
export async function listUploads(bucket: Bucket, prefix: string): Promise<string[]> {
  return [...new Set((await uploadsUnder(bucket, prefix)).map(({ key }) => key))];
}

async function uploadsOf(bucket: Bucket, key: string): Promise<UnfinishedUpload[]> {
  return (await uploadsUnder(bucket, key)).filter((upload) => upload.key === key);
}

/** MinIO takes a prefix here for a whole key, so the empty one asks for the whole bucket's. */
async function uploadsUnder(bucket: Bucket, prefix: string): Promise<UnfinishedUpload[]> {
  const { Bucket, Key: start } = bucket.address(prefix);
  const uploads: UnfinishedUpload[] = [];
  for (let after = {}; ; ) {
    const input = { Bucket, Prefix: prefix ? start : undefined, ...after };
    const page = await bucket
      .send("list the unfinished uploads of", prefix, (s3) => s3.send(new ListMultipartUploadsCommand(input)))
      .catch(nullIfUnsupported);
    for (const { Key, UploadId } of page?.Uploads ?? [])
      if (Key?.startsWith(start)) uploads.push({ key: Key.slice(bucket.location.prefix.length), UploadId });
    if (!page?.IsTruncated) return uploads;
    after = requireProgress(bucket, after, { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker });
  }
}

async function abortUploads(bucket: Bucket, uploads: UnfinishedUpload[]): Promise<void> {
  for (const { key, UploadId } of uploads) {
    await bucket
      .send("remove", key, (s3) => s3.send(new AbortMultipartUploadCommand({ ...bucket.address(key), UploadId })))
      .catch(nullOn("NoSuchUpload"));
  }
}

/** Delete markers come last: removing one first would bring back a version that then proves to be locked. */
async function versionIdsOf(bucket: Bucket, key: string): Promise<(string | undefined)[]> {
  const { Bucket, Key } = bucket.address(key);
  const objects: (string | undefined)[] = [];
  const markers: (string | undefined)[] = [];
  let after = {};
  for (;;) {
    const input = { Bucket, Prefix: Key, ...after };
    const page = await bucket.versionsPage(key, input);
    for (const version of page.Versions ?? []) if (version.Key === Key) objects.push(version.VersionId);
    for (const marker of page.DeleteMarkers ?? []) if (marker.Key === Key) markers.push(marker.VersionId);
    if (!hasMoreOf(Key, page)) return [...objects, ...markers];
    after = { KeyMarker: page.NextKeyMarker, VersionIdMarker: page.NextVersionIdMarker };
  }
}

/** A key sorts before every other key that it is a prefix of. */
function hasMoreOf(key: string, page: { IsTruncated?: boolean; NextKeyMarker?: string }): boolean {
  return page.IsTruncated === true && page.NextKeyMarker === key;
}

interface Version {
  key: string;
  VersionId: string | undefined;
  isMarker: boolean;
  isLatest: boolean;
}

/**
 * `Store.destroy`: one listing, one request for each version, and a listing that proves them gone. `list` lists the
 * current versions under `prefix`.
 */
export async function destroy(
  bucket: Bucket,
  prefix: string,
  { only = () => true, uploads }: DestroyScope,
  list: () => AsyncIterable<ListedObject>,
): Promise<Destroyed> {
  await bucket.requireBucketOnce();
  // Unfinished uploads go first, so that none of them can still become an object.
  for (const key of new Set(uploads ?? (await listUploads(bucket, ""))))
    if (key.startsWith(prefix) && only(key)) await abortUploads(bucket, await uploadsOf(bucket, key));
  const listed = await listVersionsUnder(bucket, prefix).catch(nullIfUnsupported);
  // Some gateways answer every listing of versions with an empty one.
  if (!listed?.length) return destroyUnversioned(bucket, only, list);
  const found = listed.filter(({ key }) => only(key));
  if (found.length === 0) return { removed: 0, remaining: [] };

  const limit = pLimit(DELETES_AT_ONCE);
  const refusals = new Map<string, unknown>();
  const deleteVersion = async (version: Version): Promise<void> => {
    const input = { ...bucket.address(version.key), VersionId: version.VersionId };
    try {
      await bucket
        .send("remove", version.key, (s3) => s3.send(new DeleteObjectCommand(input)))
        .catch(nullOn("NoSuchKey", "NoSuchVersion"));
    } catch (error) {
      // Some providers refuse a locked version with a bare 403.
      if (version.isMarker || !(error instanceof RefusedError || failureOf(error).status === 403)) throw error;
      refusals.set(versionName(version), error);
    }
  };
  const objects = found.filter((version) => !version.isMarker);
  const markers = found.filter((version) => version.isMarker);
  // Markers come last, so that a failure brings back nothing that was deleted.
  for (const versions of [objects, markers]) await limit.map(versions, deleteVersion).finally(limit.clearQueue);

  const left = (await listVersionsUnder(bucket, prefix)).filter(({ key }) => only(key));
  const remaining = await limit.map(left, async (version): Promise<Remaining> => {
    const object = { key: version.key, versionId: versionOf(version) };
    const { lock, legalHold = false } = version.isMarker ? {} : await protectionOf(bucket, object);
    const refusal = refusals.get(versionName(version));
    if (refusal && !lock && !legalHold) throw refusal;
    return { ...object, lockedUntil: lock?.until ?? null, legalHold };
  });
  const kept = new Set(left.map(versionName));
  return { removed: objects.filter((version) => !kept.has(versionName(version))).length, remaining };
}

function versionName({ key, VersionId }: Version): string {
  return `${key}\0${VersionId}`;
}

/** `remove` notices a provider that keeps versions and does not list them. */
async function destroyUnversioned(
  bucket: Bucket,
  only: (key: string) => boolean,
  list: () => AsyncIterable<ListedObject>,
): Promise<Destroyed> {
  const keys: string[] = [];
  for await (const { key } of list()) if (only(key)) keys.push(key);
  if (keys.length === 0) return { removed: 0, remaining: [] };
  for (const key of keys) await remove(bucket, key);
  const remaining: Remaining[] = [];
  for await (const { key } of list())
    if (only(key)) remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
  return { removed: keys.filter((key) => !remaining.some((left) => left.key === key)).length, remaining };
}

/** `Store.listHidden`. A key's versions may span pages, and within a page they come apart from its markers. */
export async function* listHidden(bucket: Bucket, prefix: string): AsyncGenerator<string> {
  const marked = new Set<string>();
  try {
    for await (const page of versionPages(bucket, prefix)) {
      for (const { key, isMarker, isLatest } of page) if (isMarker && isLatest) marked.add(key);
      for (const { key, isMarker } of page) if (!isMarker && marked.delete(key)) yield key;
    }
  } catch (error) {
    nullIfUnsupported(error);
  }
}

async function listVersionsUnder(bucket: Bucket, prefix: string): Promise<Version[]> {
  const pages: Version[][] = [];
  for await (const page of versionPages(bucket, prefix)) pages.push(page);
  return pages.flat();
}

async function* versionPages(bucket: Bucket, prefix: string): AsyncGenerator<Version[]> {
  const { Bucket, Key: Prefix } = bucket.address(prefix);
  for (let after = {}; ; ) {
    const page = await bucket.versionsPage(prefix, { Bucket, Prefix, ...after });
    const versions: Version[] = [];
    for (const entries of [page.Versions, page.DeleteMarkers]) {
      for (const { Key, VersionId, IsLatest: isLatest = false } of entries ?? []) {
        // SeaweedFS lists its directories, which hold nothing.
        if (!Key?.startsWith(Prefix) || Key.endsWith("/")) continue;
        const key = Key.slice(bucket.location.prefix.length);
        versions.push({ key, VersionId, isMarker: entries === page.DeleteMarkers, isLatest });
      }
    }
    yield versions;
    if (!page.IsTruncated) return;
    after = requireProgress(bucket, after, {
      KeyMarker: page.NextKeyMarker,
      VersionIdMarker: page.NextVersionIdMarker,
    });
  }
}

function requireProgress(bucket: Bucket, last: object, next: object): object {
  if (JSON.stringify(next) !== JSON.stringify(last)) return next;
  throw new UnavailableError(`The listing of ${bucket.location.url} broke off`, { hint: "Run it again." });
}
