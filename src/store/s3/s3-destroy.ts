import { AbortMultipartUploadCommand, DeleteObjectCommand, ListMultipartUploadsCommand } from "@aws-sdk/client-s3";
import pLimit from "p-limit";
import { RefusedError, UnavailableError } from "../../base/errors.js";
import type { Destroyed, ListedObject, Remaining } from "../store.js";
import { type Bucket, versionOf } from "./bucket.js";
import { failureOf, nullOn } from "./failures.js";
import { protectionOf } from "./s3-lock.js";
import { noneIfUnsupported, remove } from "./s3-remove.js";

const AT_ONCE = 8;

interface Version {
  key: string;
  VersionId: string | undefined;
  isMarker: boolean;
}

export async function destroy(
  bucket: Bucket,
  prefix: string,
  list: () => AsyncIterable<ListedObject>,
): Promise<Destroyed> {
  await bucket.confirmOnce();
  // Unfinished uploads go first, so that none of them can still become an object.
  await abortUploads(bucket, prefix).catch(noneIfUnsupported);
  const found = await listVersions(bucket, prefix).catch(noneIfUnsupported);
  // Some gateways answer every listing of versions with an empty one.
  if (found.length === 0) return destroyUnversioned(bucket, list);

  const limit = pLimit(AT_ONCE);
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
      refusals.set(nameOf(version), error);
    }
  };
  const objects = found.filter((version) => !version.isMarker);
  const markers = found.filter((version) => version.isMarker);
  // Markers come last, so that a failure brings back nothing that was deleted.
  for (const versions of [objects, markers]) await limit.map(versions, deleteVersion).finally(limit.clearQueue);

  const left = await listVersions(bucket, prefix);
  const remaining = await limit.map(left, async (version): Promise<Remaining> => {
    const object = { key: version.key, versionId: versionOf(version) };
    const { lock, legalHold = false } = version.isMarker ? {} : await protectionOf(bucket, object);
    const refusal = refusals.get(nameOf(version));
    if (refusal && !lock && !legalHold) throw refusal;
    return { ...object, lockedUntil: lock?.until ?? null, legalHold };
  });
  const kept = new Set(left.map(nameOf));
  return { removed: objects.filter((version) => !kept.has(nameOf(version))).length, remaining };
}

function nameOf({ key, VersionId }: Version): string {
  return `${key}\0${VersionId}`;
}

/** `remove` notices a provider that keeps versions and does not list them. */
async function destroyUnversioned(bucket: Bucket, list: () => AsyncIterable<ListedObject>): Promise<Destroyed> {
  const keys: string[] = [];
  for await (const { key } of list()) keys.push(key);
  if (keys.length === 0) return { removed: 0, remaining: [] };
  for (const key of keys) await remove(bucket, key);
  const remaining: Remaining[] = [];
  for await (const { key } of list()) remaining.push({ key, versionId: null, lockedUntil: null, legalHold: false });
  return { removed: keys.filter((key) => !remaining.some((left) => left.key === key)).length, remaining };
}

/** Lists the whole bucket's, because MinIO takes a prefix here for a whole key. */
async function abortUploads(bucket: Bucket, prefix: string): Promise<void> {
  const { Bucket, Key: start } = bucket.address(prefix);
  for (let after = {}; ; ) {
    const input = { Bucket, ...after };
    const page = await bucket.send("remove", prefix, (s3) => s3.send(new ListMultipartUploadsCommand(input)));
    for (const { Key, UploadId } of page.Uploads ?? []) {
      if (!Key?.startsWith(start)) continue;
      await bucket
        .send("remove", prefix, (s3) => s3.send(new AbortMultipartUploadCommand({ Bucket, Key, UploadId })))
        .catch(nullOn("NoSuchUpload"));
    }
    if (!page.IsTruncated) return;
    after = advanced(bucket, after, { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker });
  }
}

async function listVersions(bucket: Bucket, prefix: string): Promise<Version[]> {
  const { Bucket, Key: Prefix } = bucket.address(prefix);
  const versions: Version[] = [];
  for (let after = {}; ; ) {
    const input = { Bucket, Prefix, ...after };
    const page = await bucket.versionsPage(prefix, input);
    for (const entries of [page.Versions, page.DeleteMarkers]) {
      for (const { Key, VersionId } of entries ?? []) {
        // SeaweedFS lists its directories, which hold nothing.
        if (!Key?.startsWith(Prefix) || Key.endsWith("/")) continue;
        const key = Key.slice(bucket.location.prefix.length);
        versions.push({ key, VersionId, isMarker: entries === page.DeleteMarkers });
      }
    }
    if (!page.IsTruncated) return versions;
    after = advanced(bucket, after, { KeyMarker: page.NextKeyMarker, VersionIdMarker: page.NextVersionIdMarker });
  }
}

function advanced(bucket: Bucket, last: object, next: object): object {
  if (JSON.stringify(next) !== JSON.stringify(last)) return next;
  throw new UnavailableError(`The listing of ${bucket.location.url} broke off`, { hint: "Run it again." });
}
