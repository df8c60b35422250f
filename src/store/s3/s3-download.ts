import type { Readable } from "node:stream";
import { GetObjectCommand, type GetObjectCommandOutput, type S3Client } from "@aws-sdk/client-s3";
import { type Portion, resuming } from "../resuming.js";
import type { Download, ObjectRef } from "../store.js";
import type { Answer } from "../transport.js";
import { type Bucket, versionOf } from "./bucket.js";
import { isUnsupported, nullOn } from "./failures.js";

type Output = Pick<GetObjectCommandOutput, "ETag" | "VersionId" | "ContentLength" | "ContentRange"> & {
  Body?: unknown;
};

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

export async function getObject(bucket: Bucket, { key, versionId }: ObjectRef, range?: string): Promise<Output | null> {
  const input = { ...bucket.address(key), VersionId: versionId ?? undefined, Range: range };
  const request = async (s3: S3Client): Promise<Output> => {
    const query = versionId ? { versionId } : undefined;
    const answer = range ? null : await bucket.shortcut.send("GetObject", key, { query, headers: {} });
    return answer ? outputOf(answer) : s3.send(new GetObjectCommand(input));
  };
  try {
    return await bucket.send("read", key, request).catch(nullOn("NoSuchKey", "NoSuchVersion"));
  } catch (error) {
    // A provider without versions may still hand out an id, and then refuse to be asked for it.
    if (versionId && isUnsupported(error)) return getObject(bucket, { key }, range);
    throw error;
  }
}

function outputOf({ headers, body }: Answer): Output {
  const length = headers["content-length"];
  const VersionId = headers["x-amz-version-id"]?.toString();
  return {
    Body: body,
    ETag: headers.etag,
    VersionId,
    ContentLength: length === undefined ? undefined : Number(length),
  };
}

function portionOf({ Body, ETag, ContentLength, ContentRange }: Output): Portion {
  return { body: Body as Readable, etag: ETag, length: ContentLength, range: ContentRange };
}
