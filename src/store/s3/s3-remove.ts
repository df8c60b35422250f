import {
  AbortMultipartUploadCommand,
  DeleteObjectCommand,
  type DeleteObjectCommandOutput,
  HeadObjectCommand,
  ListMultipartUploadsCommand,
} from "@aws-sdk/client-s3";
import { ColdthreadError } from "../../base/errors.js";
import type { Bucket } from "./bucket.js";
import { failureOf, isUnsupported, nullOn } from "./failures.js";

export async function remove(bucket: Bucket, key: string): Promise<void> {
  const address = bucket.address(key);
  await bucket.confirmOnce();
  // Unfinished uploads go first, so that none of them can still become the object.
  for (const UploadId of await unfinishedUploads(bucket, key).catch(noneIfUnsupported)) {
    await bucket
      .send("remove", key, (s3) => s3.send(new AbortMultipartUploadCommand({ ...address, UploadId })))
      .catch(nullOn("NoSuchUpload"));
  }
  const deleteVersion = (VersionId: string | undefined): Promise<DeleteObjectCommandOutput | null> =>
    bucket
      .send("remove", key, (s3) => s3.send(new DeleteObjectCommand({ ...address, VersionId })))
      .catch(nullOn("NoSuchKey", "NoSuchVersion"));
  for (const id of await versions(bucket, key).catch(noneIfUnsupported)) await deleteVersion(id);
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
export function noneIfUnsupported(error: unknown): never[] {
  if (isUnsupported(error)) return [];
  throw error;
}

async function unfinishedUploads(bucket: Bucket, key: string): Promise<(string | undefined)[]> {
  const { Bucket, Key } = bucket.address(key);
  const ids: (string | undefined)[] = [];
  let after = {};
  for (;;) {
    const input = { Bucket, Prefix: Key, ...after };
    const page = await bucket.send("remove", key, (s3) => s3.send(new ListMultipartUploadsCommand(input)));
    for (const upload of page.Uploads ?? []) if (upload.Key === Key) ids.push(upload.UploadId);
    if (!hasMoreOf(Key, page)) return ids;
    after = { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker };
  }
}

/** Delete markers come last: removing one first would bring back a version that then proves to be locked. */
async function versions(bucket: Bucket, key: string): Promise<(string | undefined)[]> {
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
