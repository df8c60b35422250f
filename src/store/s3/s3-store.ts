import type { Readable } from "node:stream";
import { HeadObjectCommand, RestoreObjectCommand } from "@aws-sdk/client-s3";
import { NotReadyError, UnavailableError } from "../../base/errors.js";
import type { S3Settings } from "../../settings/settings.js";
import { checkKey, checkPrefix, checkPrefixToDestroy, isPortableKey } from "../keys.js";
import type { BucketLocation } from "../location.js";
import { PartedUpload } from "../parted-upload.js";
import type {
  Destroyed,
  Download,
  ListedObject,
  Lock,
  ObjectFacts,
  ObjectRef,
  Protection,
  Store,
  Upload,
} from "../store.js";
import { Bucket } from "./bucket.js";
import { failureOf, isUnsupported, nullOn } from "./failures.js";
import { destroy } from "./s3-destroy.js";
import { download, getObject } from "./s3-download.js";
import { extendLock, protectionOf, setLegalHold } from "./s3-lock.js";
import { remove } from "./s3-remove.js";
import { S3UploadRequests } from "./s3-upload.js";

/** Amazon's and Google's. */
const COLD_CLASS = /^(INTELLIGENT_TIERING|\w+_IA|GLACIER\w*|DEEP_ARCHIVE|NEARLINE|COLDLINE|ARCHIVE)$/;

export class S3Store implements Store {
  readonly url: string;
  private readonly bucket: Bucket;

  constructor(location: BucketLocation, settings: S3Settings, env: NodeJS.ProcessEnv) {
    this.url = location.url;
    this.bucket = new Bucket(location, settings, env);
  }

  upload(key: string, expectedBytes?: number, protection?: Protection): Upload {
    return new PartedUpload(checkKey(key), expectedBytes, new S3UploadRequests(this.bucket, key, protection));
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
      await this.bucket.confirm();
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

  async destroy(prefix: string): Promise<Destroyed> {
    return destroy(this.bucket, checkPrefixToDestroy(prefix), () => this.list(prefix));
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
