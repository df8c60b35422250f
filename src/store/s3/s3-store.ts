import type { Readable } from "node:stream";
import { RestoreObjectCommand } from "@aws-sdk/client-s3";
import { NotReadyError, UnavailableError } from "../../errors.js";
import type { S3Settings } from "../../settings/settings.js";
import { checkKey, checkPrefix, checkPrefixToDestroy, isPortableKey } from "../keys.js";
import type { BucketLocation } from "../location.js";
import type { Destroyed, Download, ListedObject, Lock, ObjectRef, Protection, Store, Upload } from "../store.js";
import { Bucket } from "./bucket.js";
import { failureOf, nullOn } from "./failures.js";
import { destroy } from "./s3-destroy.js";
import { download, getObject } from "./s3-download.js";
import { extendLock, protectionOf, setLegalHold } from "./s3-lock.js";
import { remove } from "./s3-remove.js";
import { S3Upload } from "./s3-upload.js";

export class S3Store implements Store {
  readonly url: string;
  private readonly bucket: Bucket;

  constructor(location: BucketLocation, settings: S3Settings, env: NodeJS.ProcessEnv) {
    this.url = location.url;
    this.bucket = new Bucket(location, settings, env);
  }

  upload(key: string, expectedBytes?: number, protection?: Protection): Upload {
    return new S3Upload(this.bucket, checkKey(key), expectedBytes, protection);
  }

  async download(object: ObjectRef): Promise<Download | null> {
    checkKey(object.key);
    return download(this.bucket, object);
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
