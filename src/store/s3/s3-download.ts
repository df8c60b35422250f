import type { Readable } from "node:stream";
import { GetObjectCommand, type GetObjectCommandOutput, type S3Client } from "@aws-sdk/client-s3";
import { UnavailableError } from "../../errors.js";
import { releasing } from "../releasing.js";
import type { Download, ObjectRef } from "../store.js";
import { type Bucket, versionOf } from "./bucket.js";
import { isUnsupported, nullOn } from "./failures.js";
import { type Answer, networkError } from "./transport.js";

type Output = Pick<GetObjectCommandOutput, "ETag" | "VersionId" | "ContentLength" | "ContentRange"> & {
  Body?: unknown;
};

/** A download that got this much further since it last broke has all its attempts again. */
const REAL_PROGRESS = 1024 * 1024;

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
  const body = resuming(bucket, { key: object.key, versionId: versionId ?? object.versionId }, first);
  return { body: releasing(body, () => (first.Body as Readable).destroy()), versionId };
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

/** The whole object, asking for the rest each time a body breaks off. */
async function* resuming(bucket: Bucket, object: ObjectRef, first: Output): AsyncGenerator<Uint8Array, void> {
  let answer = first;
  let delivered = 0;
  for (let attempt = 1; ; attempt++) {
    const before = delivered;
    // A server that ignores Range starts again from the first byte.
    let position = Number(/^bytes (\d+)-/.exec(answer.ContentRange ?? "")?.[1] ?? 0);
    try {
      if (answer.ETag !== first.ETag || position > delivered) throw changed(bucket, object);
      for await (const chunk of timed(answer.Body as Readable, bucket.settings.requestTimeout)) {
        const fresh = chunk.subarray(delivered - position);
        position += chunk.length;
        delivered += fresh.length;
        if (fresh.length > 0) yield fresh;
      }
      if (delivered === (first.ContentLength ?? position)) return;
      throw networkError("ECONNRESET");
    } catch (error) {
      if (delivered - before >= REAL_PROGRESS) attempt = 1;
      await bucket.pauseOrThrow(error, attempt, "read", object.key);
    } finally {
      (answer.Body as Readable).destroy();
    }
    const rest = await getObject(bucket, object, delivered > 0 ? `bytes=${delivered}-` : undefined);
    if (!rest) throw changed(bucket, object);
    answer = rest;
  }
}

/** The clock runs only while a chunk is wanted, so a slow reader is not taken for a stalled store. */
async function* timed(body: Readable, timeout: number): AsyncGenerator<Buffer, void> {
  const chunks: AsyncIterator<Buffer> = body[Symbol.asyncIterator]();
  for (;;) {
    const timer = setTimeout(() => body.destroy(networkError("ETIMEDOUT")), timeout);
    const next = await chunks.next().finally(() => clearTimeout(timer));
    if (next.done) return;
    yield next.value;
  }
}

function changed(bucket: Bucket, { key }: ObjectRef): UnavailableError {
  return new UnavailableError(`${key} in ${bucket.location.url} changed while it was being read`, {
    hint: "Run it again.",
  });
}
