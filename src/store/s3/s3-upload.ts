import { createHash } from "node:crypto";
import {
  AbortMultipartUploadCommand,
  type CompletedPart,
  CompleteMultipartUploadCommand,
  CreateMultipartUploadCommand,
  HeadObjectCommand,
  PutObjectCommand,
  type PutObjectRequest,
  type S3Client,
  type StorageClass,
  UploadPartCommand,
} from "@aws-sdk/client-s3";
import { ColdthreadError, UsageError } from "../../errors.js";
import type { S3Settings } from "../../settings/settings.js";
import type { ObjectRef, Protection, Upload } from "../store.js";
import { type Bucket, versionOf } from "./bucket.js";
import { failureOf, nullOn } from "./failures.js";
import { explainNoLock, lockHeaders } from "./s3-lock.js";

const MIB = 1024 * 1024;
const MAX_PARTS = 10_000;
const PARTS_IN_FLIGHT = 2;

type WriteOptions = Pick<PutObjectRequest, "StorageClass" | "ServerSideEncryption" | "SSEKMSKeyId">;

/** Leaves room for an object twice as large as expected. */
export function partSizeFor(expectedBytes = 0): number {
  return Math.min(Math.max(8, Math.ceil((2 * expectedBytes) / MAX_PARTS / MIB) || 0), 1024) * MIB;
}

/** One PUT for an object that fits a part. Otherwise parts of equal size, which R2 insists on. */
export class S3Upload implements Upload {
  private readonly options: WriteOptions;
  private readonly partSize: number;
  private chunks: Uint8Array[] = [];
  private buffered = 0;
  private written = 0;
  private uploadId: string | undefined;
  private readonly parts: CompletedPart[] = [];
  private readonly inFlight: Promise<void>[] = [];
  /** Steps run in order, and after one has failed so does every later one. */
  private steps: Promise<unknown> = Promise.resolve();
  private ended = false;

  constructor(
    private readonly bucket: Bucket,
    private readonly key: string,
    expectedBytes?: number,
    private readonly protection: Protection = {},
  ) {
    this.options = writeOptions(bucket.settings);
    this.partSize = partSizeFor(expectedBytes);
  }

  write(chunk: Uint8Array): Promise<void> {
    return this.step(async () => {
      for (let offset = 0; offset < chunk.length; ) {
        if (this.buffered === this.partSize) await this.startPart();
        const piece = chunk.subarray(offset, offset + this.partSize - this.buffered);
        this.chunks.push(piece);
        this.buffered += piece.length;
        this.written += piece.length;
        offset += piece.length;
      }
    });
  }

  async finish(): Promise<ObjectRef> {
    const finished = this.step(() => (this.uploadId === undefined ? this.put() : this.complete()));
    this.ended = true;
    return { key: this.key, versionId: versionOf(await finished) };
  }

  async abort(): Promise<void> {
    this.ended = true;
    await this.steps.catch(() => {});
    // A part that arrives after the abort would be kept, and billed.
    await Promise.allSettled(this.inFlight.splice(0));
    this.chunks = [];
    if (this.uploadId === undefined) return;
    const input = this.multipart();
    this.uploadId = undefined;
    await this.send((s3) => s3.send(new AbortMultipartUploadCommand(input))).catch(() => {});
  }

  private step<T>(work: () => Promise<T>): Promise<T> {
    if (this.ended) return this.steps.then(() => Promise.reject(new Error("The upload has ended")));
    const step = this.steps.then(work);
    this.steps = step;
    return step;
  }

  private async put(): Promise<{ VersionId?: string }> {
    await this.bucket.confirmOnce();
    const input = {
      ...this.bucket.address(this.key),
      ...this.options,
      ...lockHeaders(this.protection),
      ...this.takeBody(),
    };
    const { lock, legalHold } = this.protection;
    const extra = {
      body: input.Body,
      headers: { "content-md5": input.ContentMD5, "content-length": String(input.Body.length) },
    };
    return this.create(async (s3) => {
      const answer = lock || legalHold ? null : await this.bucket.shortcut.send("PutObject", this.key, extra);
      return answer
        ? { VersionId: answer.headers["x-amz-version-id"]?.toString() }
        : s3.send(new PutObjectCommand(input));
    });
  }

  private async startPart(): Promise<void> {
    this.uploadId ??= await this.begin();
    if (this.parts.length === MAX_PARTS) {
      throw new ColdthreadError(`${this.key} is far larger than expected and needs more than ${MAX_PARTS} parts`);
    }
    if (this.inFlight.length === PARTS_IN_FLIGHT) await this.inFlight.shift();
    const part: CompletedPart = { PartNumber: this.parts.length + 1 };
    this.parts.push(part);
    const input = { ...this.multipart(), PartNumber: part.PartNumber, ...this.takeBody() };
    const sent = this.send((s3) => s3.send(new UploadPartCommand(input))).then(({ ETag }) => {
      part.ETag = ETag;
    });
    // Its failure is thrown by whichever step next waits for it.
    sent.catch(() => {});
    this.inFlight.push(sent);
  }

  private async begin(): Promise<string | undefined> {
    await this.bucket.confirmOnce();
    const input = { ...this.bucket.address(this.key), ...this.options, ...lockHeaders(this.protection) };
    const { UploadId } = await this.create((s3) => s3.send(new CreateMultipartUploadCommand(input)));
    if (UploadId) return UploadId;
    throw new UsageError(`${this.bucket.location.url} began no multipart upload`, { hint: "Check AWS_ENDPOINT_URL." });
  }

  private async complete(): Promise<{ VersionId?: string }> {
    await this.startPart();
    await Promise.all(this.inFlight);
    const input = { ...this.multipart(), MultipartUpload: { Parts: this.parts } };
    const object = await this.send((s3) => s3.send(new CompleteMultipartUploadCommand(input))).catch(async (error) => {
      if (failureOf(error).code !== "NoSuchUpload") throw error;
      // An earlier attempt may have succeeded, and its answer been lost.
      const address = this.bucket.address(this.key);
      const found = await this.send((s3) => s3.send(new HeadObjectCommand(address))).catch(nullOn("NotFound"));
      if (found?.ContentLength !== this.written) throw error;
      return found;
    });
    this.uploadId = undefined;
    return object;
  }

  private takeBody(): { Body: Uint8Array; ContentMD5: string } {
    const Body = this.chunks.length === 1 ? (this.chunks[0] as Uint8Array) : Buffer.concat(this.chunks, this.buffered);
    this.chunks = [];
    this.buffered = 0;
    return { Body, ContentMD5: createHash("md5").update(Body).digest("base64") };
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
