import type { Readable } from "node:stream";
import { GetObjectCommand, type GetObjectCommandOutput } from "@aws-sdk/client-s3";
import { type Portion, resuming } from "../resuming.js";
import type { Download, ObjectRef } from "../store.js";
import { type Bucket, versionOf } from "./bucket.js";
import { isUnsupported, nullOn } from "./failures.js";

export async function download(bucket: Bucket, object: ObjectRef): Promise<Download | null> {
  const first = await getObject(bucket, object);
  if (!first) {
    // Not every provider tells a missing bucket from a missing key.
    await bucket.confirm();
    return null;
  }
  // SeaweedFS serves the prefix of other keys as an empty object with an empty ETag.
  if (first.ETag === '""' && first.ContentLength === 0) {
    (first.Body as Readable).destroy();
    return null;
  }
  const versionId = versionOf(first);
  const version = { key: object.key, versionId: versionId ?? object.versionId };
  const body = resuming(portionOf(first), {
    name: `${object.key} in ${bucket.location.url}`,
    timeout: bucket.settings.requestTimeout,
    async from(offset) {
      const rest = await getObject(bucket, version, offset > 0 ? `bytes=${offset}-` : undefined);
      return rest && portionOf(rest);
    },
    pauseOrThrow: (error, attempt) => bucket.pauseOrThrow(error, attempt, "read", object.key),
  });
  return { body, versionId };
}

export async function getObject(
  bucket: Bucket,
  { key, versionId }: ObjectRef,
  range?: string,
): Promise<GetObjectCommandOutput | null> {
  const input = { ...bucket.address(key), VersionId: versionId ?? undefined, Range: range };
  try {
    return await bucket
      .send("read", key, (s3) => s3.send(new GetObjectCommand(input)))
      .catch(nullOn("NoSuchKey", "NoSuchVersion"));
  } catch (error) {
    // A provider without versions may still hand out an id, and then refuse to be asked for it.
    if (versionId && isUnsupported(error)) return getObject(bucket, { key }, range);
    throw error;
  }
}

function portionOf({ Body, ETag, ContentLength, ContentRange }: GetObjectCommandOutput): Portion {
  return { body: Body as Readable, etag: ETag, length: ContentLength, range: ContentRange };
}
