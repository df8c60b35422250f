import type { Readable } from "node:stream";
import {
  AbortMultipartUploadCommand,
  type CompletedPart,
  CompleteMultipartUploadCommand,
  CreateMultipartUploadCommand,
  GetObjectCommand,
  HeadObjectCommand,
  PutObjectCommand,
  type PutObjectRequest,
  RestoreObjectCommand,
  type S3Client,
  type StorageClass,
  UploadPartCommand,
} from "@aws-sdk/client-s3";
import { NotReadyError, UnavailableError, UsageError } from "../base/errors.js";
import type { S3Settings } from "../settings/settings.js";
import { Bucket, versionOf } from "./s3-bucket.js";
import { destroy, listHidden, listUploads, remove } from "./s3-delete.js";
import { failureOf, isUnsupported, nullOn } from "./s3-errors.js";
import { explainNoLock, extendLock, type LockHeaders, lockHeaders, protectionOf, setLegalHold } from "./s3-lock.js";
import type { ObjectResponse } from "./s3-shortcut.js";
import {
  type BucketLocation,
  checkKey,
  checkPrefix,
  checkPrefixToDestroy,
  type Destroyed,
  type DestroyScope,
  type Download,
  isPortableKey,
  type ListedObject,
  type Lock,
  type ObjectFacts,
  type ObjectRef,
  type Protection,
  type Store,
  type StoreLog,
  type Upload,
} from "./store.js";
import { MultipartUpload, type Part, type ResponsePart, resumableBody, type UploadRequests } from "./transfer.js";

/** Amazon's and Google's. */
const COLD_CLASS = /^(INTELLIGENT_TIERING|\w+_IA|GLACIER\w*|DEEP_ARCHIVE|NEARLINE|COLDLINE|ARCHIVE)$/;

export class S3Store implements Store {
  readonly url: string;
  private readonly bucket: Bucket;

  constructor(
    location: BucketLocation,
    settings: S3Settings,
    env: NodeJS.ProcessEnv,
    private readonly log?: StoreLog,
  ) {
    this.url = location.url;
    this.bucket = new Bucket(location, settings, env);
  }

  upload(key: string, expectedBytes?: number, protection?: Protection): Upload {
    return new MultipartUpload(
      checkKey(key),
      expectedBytes,
      new S3UploadRequests(this.bucket, key, protection),
      this.log,
    );
  }

  async download(object: ObjectRef): Promise<Download | null> {
    checkKey(object.key);
    return download(this.bucket, object);
  }

  async inspect({ key, versionId }: ObjectRef): Promise<ObjectFacts | null> {
    const input = { ...this.bucket.address(checkKey(key)), VersionId: versionId ?? undefined };
    try {
      const head = await this.bucket.send("read", key, (s3) => s3.send(new HeadObjectCommand(input)));
      const { ContentLength = 0, LastModified = new Date(), StorageClass = "" } = head;
      return { bytes: ContentLength, modifiedAt: LastModified, cold: COLD_CLASS.test(StorageClass) };
    } catch (error) {
      if (versionId && isUnsupported(error)) return this.inspect({ key });
      if (failureOf(error).status !== 404) throw error;
      // An answer to HEAD does not tell a missing bucket from a missing key.
      await this.bucket.requireBucket();
      return null;
    }
  }

  async *list(prefix: string): AsyncGenerator<ListedObject> {
    checkPrefix(prefix);
    let token: string | undefined;
    for (;;) {
      const page = await this.bucket.listPage(prefix, token);
      for (const { Key = "", Size = 0, LastModified = new Date() } of page.Contents ?? []) {
        const key = Key.slice(this.bucket.location.prefix.length);
        // Consoles and copying tools leave markers for folders.
        if (isPortableKey(key)) yield { key, bytes: Size, modifiedAt: LastModified };
      }
      if (!page.IsTruncated) return;
      if (!page.NextContinuationToken || page.NextContinuationToken === token) {
        throw new UnavailableError(`The listing of ${this.url} broke off`, { hint: "Run it again." });
      }
      token = page.NextContinuationToken;
    }
  }

  async remove(key: string): Promise<void> {
    await remove(this.bucket, checkKey(key));
  }

  async destroy(prefix: string, scope: DestroyScope = {}): Promise<Destroyed> {
    return destroy(this.bucket, checkPrefixToDestroy(prefix), scope, () => this.list(prefix));
  }

  async listUploads(prefix: string): Promise<string[]> {
    return listUploads(this.bucket, checkPrefix(prefix));
  }

  listHidden(prefix: string): AsyncIterable<string> {
    return listHidden(this.bucket, checkPrefix(prefix));
  }

  async extendLock(object: ObjectRef, lock: Lock): Promise<void> {
    checkKey(object.key);
    await extendLock(this.bucket, object, lock);
  }

  async setLegalHold(object: ObjectRef, on: boolean): Promise<void> {
    checkKey(object.key);
    await setLegalHold(this.bucket, object, on);
  }

  async protectionOf(object: ObjectRef): Promise<Protection> {
    checkKey(object.key);
    return protectionOf(this.bucket, object);
  }

  async thaw(object: ObjectRef): Promise<void> {
    const key = checkKey(object.key);
    try {
      // Providers without cold classes answer RestoreObject in all sorts of ways, so only a cold object gets one.
      const answer = await getObject(this.bucket, object);
      (answer?.Body as Readable | undefined)?.destroy();
    } catch (error) {
      if (!(error instanceof NotReadyError)) throw error;
      // Intelligent-Tiering moves the object itself back, and refuses a number of days.
      const RestoreRequest = failureOf(error).accessTier ? {} : { Days: this.bucket.settings.thawDays };
      const input = { ...this.bucket.address(key), VersionId: object.versionId ?? undefined, RestoreRequest };
      await this.bucket
        .send("thaw", key, (s3) => s3.send(new RestoreObjectCommand(input)))
        .catch(nullOn("RestoreAlreadyInProgress", "ObjectAlreadyInActiveTierError"));
    }
  }

  close(): void {
    this.bucket.close();
  }
}

type WriteOptions = Pick<PutObjectRequest, "StorageClass" | "ServerSideEncryption" | "SSEKMSKeyId">;

class S3UploadRequests implements UploadRequests {
  private readonly options: WriteOptions;
  private uploadId: string | undefined;
  private readonly parts: CompletedPart[] = [];

  constructor(
    private readonly bucket: Bucket,
    private readonly key: string,
    private readonly protection: Protection = {},
  ) {
    this.options = writeOptions(bucket.settings);
  }

  async put(body: Part): Promise<string | null> {
    await this.bucket.requireBucketOnce();
    const input = { ...this.newObject(), ...bodyWithMd5(body) };
    // The shortcut sends no lock headers.
    const isProtected = this.protection.lock || this.protection.legalHold;
    const object = await this.create(
      async (s3) =>
        (!isProtected && (await this.bucket.shortcut.put(this.key, input))) || s3.send(new PutObjectCommand(input)),
    );
    return versionOf(object);
  }

  async begin(): Promise<void> {
    await this.bucket.requireBucketOnce();
    const input = this.newObject();
    this.uploadId = (await this.create((s3) => s3.send(new CreateMultipartUploadCommand(input)))).UploadId;
    if (this.uploadId) return;
    throw new UsageError(`${this.bucket.location.url} began no multipart upload`, { hint: "Check AWS_ENDPOINT_URL." });
  }

  async putPart(PartNumber: number, body: Part): Promise<void> {
    const input = { ...this.multipart(), PartNumber, ...bodyWithMd5(body) };
    const { ETag } = await this.send((s3) => s3.send(new UploadPartCommand(input)));
    this.parts[PartNumber - 1] = { PartNumber, ETag };
  }

  async complete(_parts: number, bytes: number): Promise<string | null> {
    const input = { ...this.multipart(), MultipartUpload: { Parts: this.parts } };
    const object = await this.send((s3) => s3.send(new CompleteMultipartUploadCommand(input))).catch(async (error) => {
      if (failureOf(error).code !== "NoSuchUpload") throw error;
      // An earlier attempt may have succeeded, and its answer been lost.
      const address = this.bucket.address(this.key);
      const found = await this.send((s3) => s3.send(new HeadObjectCommand(address))).catch(nullOn("NotFound"));
      if (found?.ContentLength !== bytes) throw error;
      return found;
    });
    const version = { key: this.key, versionId: versionOf(object) };
    // Some servers drop the protection that a multipart upload began with, and the probe's object is too small to tell.
    const { lock, legalHold } = this.protection;
    if (lock) await extendLock(this.bucket, version, lock);
    if (legalHold) await setLegalHold(this.bucket, version, true);
    return version.versionId;
  }

  abort(): Promise<unknown> {
    return this.send((s3) => s3.send(new AbortMultipartUploadCommand(this.multipart())));
  }

  private newObject(): { Bucket: string; Key: string } & WriteOptions & LockHeaders {
    return { ...this.bucket.address(this.key), ...this.options, ...lockHeaders(this.protection) };
  }

  private multipart(): { Bucket: string; Key: string; UploadId: string | undefined } {
    return { ...this.bucket.address(this.key), UploadId: this.uploadId };
  }

  private create<T>(request: (client: S3Client) => Promise<T>): Promise<T> {
    const { lock, legalHold } = this.protection;
    return lock || legalHold ? this.send(request).catch(explainNoLock(this.bucket)) : this.send(request);
  }

  private send<T>(request: (client: S3Client) => Promise<T>): Promise<T> {
    return this.bucket.send("write", this.key, request);
  }
}

function bodyWithMd5({ bytes, md5 }: Part): { Body: Uint8Array; ContentMD5: string } {
  return { Body: bytes, ContentMD5: md5.toString("base64") };
}

function writeOptions({ storageClass, serverSideEncryption, kmsKeyId }: S3Settings): WriteOptions {
  const StorageClass = storageClass?.toUpperCase() as StorageClass | undefined;
  if (StorageClass === "GLACIER" || StorageClass === "DEEP_ARCHIVE") {
    throw new UsageError(`An archive written as ${StorageClass} cannot be read back to verify it`, {
      hint: "Remove s3.storageClass, and let a lifecycle rule move archives there later.",
    });
  }
  const ServerSideEncryption = serverSideEncryption ?? (kmsKeyId ? "aws:kms" : undefined);
  return { StorageClass, ServerSideEncryption, SSEKMSKeyId: kmsKeyId };
}

async function download(bucket: Bucket, object: ObjectRef): Promise<Download | null> {
  const first = await getObject(bucket, object);
  if (!first) {
    // Not every provider tells a missing bucket from a missing key.
    await bucket.requireBucket();
    return null;
  }
  // SeaweedFS serves the prefix of other keys as an empty object with an empty ETag.
  if (first.ETag === '""' && first.ContentLength === 0) {
    (first.Body as Readable).destroy();
    return null;
  }
  const versionId = versionOf(first);
  const version = { key: object.key, versionId: versionId ?? object.versionId };
  const name = `${object.key} in ${bucket.location.url}`;
  const body = resumableBody(toResponsePart(first), {
    name,
    timeout: bucket.settings.requestTimeout,
    async from(offset) {
      const rest = await getObject(bucket, version, offset > 0 ? `bytes=${offset}-` : undefined);
      return rest && toResponsePart(rest);
    },
    waitOrThrow: (error, attempt) => bucket.retrier.waitOrThrow(`read ${name}`, error, attempt),
  });
  return { body, versionId };
}

/** Null if there is no such object. */
async function getObject(
  bucket: Bucket,
  { key, versionId }: ObjectRef,
  range?: string,
): Promise<ObjectResponse | null> {
  const input = { ...bucket.address(key), VersionId: versionId ?? undefined, Range: range };
  try {
    return await bucket
      .send<ObjectResponse>(
        "read",
        key,
        async (s3) => (!range && (await bucket.shortcut.get(key, versionId))) || s3.send(new GetObjectCommand(input)),
      )
      .catch(nullOn("NoSuchKey", "NoSuchVersion"));
  } catch (error) {
    // A provider without versions may still hand out an id, and then refuse to be asked for it.
    if (versionId && isUnsupported(error)) return getObject(bucket, { key }, range);
    throw error;
  }
}

function toResponsePart({ Body, ETag, ContentLength, ContentRange }: ObjectResponse): ResponsePart {
  return { body: Body as Readable, etag: ETag, length: ContentLength, range: ContentRange };
}
