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
import { UsageError } from "../../base/errors.js";
import type { S3Settings } from "../../settings/settings.js";
import type { Body, UploadRequests } from "../parted-upload.js";
import type { Protection } from "../store.js";
import { type Bucket, versionOf } from "./bucket.js";
import { failureOf, nullOn } from "./failures.js";
import { explainNoLock, extendLock, type LockHeaders, lockHeaders, setLegalHold } from "./s3-lock.js";

type WriteOptions = Pick<PutObjectRequest, "StorageClass" | "ServerSideEncryption" | "SSEKMSKeyId">;

export class S3UploadRequests implements UploadRequests {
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

  async put(body: Body): Promise<string | null> {
    await this.bucket.confirmOnce();
    const input = { ...this.newObject(), ...content(body) };
    return versionOf(await this.create((s3) => s3.send(new PutObjectCommand(input))));
  }

  async begin(): Promise<void> {
    await this.bucket.confirmOnce();
    const input = this.newObject();
    this.uploadId = (await this.create((s3) => s3.send(new CreateMultipartUploadCommand(input)))).UploadId;
    if (this.uploadId) return;
    throw new UsageError(`${this.bucket.location.url} began no multipart upload`, { hint: "Check AWS_ENDPOINT_URL." });
  }

  async putPart(PartNumber: number, body: Body): Promise<void> {
    const input = { ...this.multipart(), PartNumber, ...content(body) };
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

function content({ bytes, md5 }: Body): { Body: Uint8Array; ContentMD5: string } {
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
