import type { Readable } from "node:stream";
import type { BlobGetPropertiesResponse, BlobItem } from "@azure/storage-blob";
import pLimit from "p-limit";
import { ColdthreadError, UnavailableError, UsageError } from "../base/errors.js";
import type { S3Settings } from "../settings/settings.js";
import { DAY } from "../settings/units.js";
import { Container, createClient, nullOn } from "./azure-container.js";
import { networkError, Transport } from "./http.js";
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
  type Remaining,
  type Store,
  type StoreLog,
  type Upload,
} from "./store.js";
import { MultipartUpload, type ResponsePart, resumableBody, type UploadRequests } from "./transfer.js";

const S3_ONLY = ["storageClass", "serverSideEncryption", "kmsKeyId"] as const;

export async function openAzureStore(
  location: BucketLocation,
  s3: S3Settings,
  env: NodeJS.ProcessEnv,
  log?: StoreLog,
): Promise<Store> {
  const unusable = S3_ONLY.find((name) => s3[name]);
  if (unusable) {
    throw new UsageError(`s3.${unusable} cannot be honoured in ${location.url}`, {
      hint: "Remove it. The storage account sets the tier and the encryption.",
    });
  }
  const transport = new Transport(s3.requestTimeout, env);
  const client = (await createClient(env, transport)).getContainerClient(location.bucket);
  return new AzureStore(new Container(location, s3, client, transport), log);
}

/** A block blob for each object. It sets no immutability policy, and so refuses every lock. */
class AzureStore implements Store {
  readonly url: string;

  constructor(
    private readonly container: Container,
    private readonly log?: StoreLog,
  ) {
    this.url = container.location.url;
  }

  upload(key: string, expectedBytes?: number, protection: Protection = {}): Upload {
    this.refuseProtection(protection);
    return new MultipartUpload(checkKey(key), expectedBytes, uploadRequests(this.container, key), this.log);
  }

  async download(object: ObjectRef): Promise<Download | null> {
    const { container } = this;
    const key = checkKey(object.key);
    const first = await this.read(object, 0);
    if (!first) return null;
    const { versionId } = first;
    const name = `${key} in ${this.url}`;
    const body = resumableBody(first, {
      name,
      timeout: container.settings.requestTimeout,
      from: (offset) => this.read({ key, versionId }, offset),
      waitOrThrow(error, attempt) {
        // The SDK reports a body that broke off in words of its own.
        const known = error instanceof ColdthreadError || Object(error).code === "ETIMEDOUT";
        return container.retrier.waitOrThrow(`read ${name}`, known ? error : networkError("ECONNRESET"), attempt);
      },
    });
    return { body, versionId };
  }

  async inspect(object: ObjectRef): Promise<ObjectFacts | null> {
    const found = await this.properties(object);
    if (!found) return null;
    const { contentLength = 0, lastModified = new Date(), accessTier = "" } = found;
    return { bytes: contentLength, modifiedAt: lastModified, cold: /^(Cool|Cold|Archive|Smart)$/.test(accessTier) };
  }

  async *list(prefix: string): AsyncGenerator<ListedObject> {
    for await (const { key, properties } of this.container.blobs(checkPrefix(prefix))) {
      if (isPortableKey(key)) yield { key, bytes: properties.contentLength ?? 0, modifiedAt: properties.lastModified };
    }
  }

  async remove(key: string): Promise<void> {
    const { remaining } = await destroy(this.container, checkKey(key), { exact: true });
    if (remaining.every(({ lockedUntil }) => lockedUntil)) return;
    throw new UnavailableError(`${key} is still in ${this.url} after it was deleted`, { hint: "Run it again." });
  }

  async destroy(prefix: string, scope: DestroyScope = {}): Promise<Destroyed> {
    return destroy(this.container, checkPrefixToDestroy(prefix), scope);
  }

  async extendLock(_object: ObjectRef, lock: Lock): Promise<void> {
    this.refuseProtection({ lock });
  }

  async setLegalHold(_object: ObjectRef, legalHold: boolean): Promise<void> {
    this.refuseProtection({ legalHold });
  }

  async protectionOf(): Promise<Protection> {
    return { legalHold: false };
  }

  /** Azure makes no temporary copy: the blob itself moves back. */
  async thaw(object: ObjectRef): Promise<void> {
    const found = await this.properties(object);
    if (found?.accessTier !== "Archive" || found.archiveStatus) return;
    await this.container.send("thaw", object, (blob) => blob.setAccessTier("Hot")).catch(nullOn("BlobBeingRehydrated"));
  }

  close(): void {
    this.container.close();
  }

  private async read(object: ObjectRef, offset: number): Promise<(ResponsePart & { versionId: string | null }) | null> {
    const answer = await this.container
      .send("read", object, (blob) => blob.download(offset, undefined, { maxRetryRequests: 0 }))
      .catch(nullOn("BlobNotFound"));
    if (!answer) return null;
    // A break before anyone reads would otherwise end the process. The reader still gets the error.
    const body = (answer.readableStreamBody as Readable).on("error", () => {});
    const { etag, contentLength: length, contentRange: range, versionId = null } = answer;
    return { body, etag, length, range, versionId };
  }

  private properties(object: ObjectRef): Promise<BlobGetPropertiesResponse | null> {
    checkKey(object.key);
    return this.container.send("read", object, (blob) => blob.getProperties()).catch(nullOn("BlobNotFound"));
  }

  private refuseProtection({ lock, legalHold }: Protection): void {
    if (!legalHold && !(lock && lock.until.getTime() > Date.now())) return;
    throw new UsageError(`${this.url} is in Azure Blob Storage, where coldthread has no Object Lock`, {
      hint: "Use an S3 bucket that was created with Object Lock, or set retention.objectLock to off.",
    });
  }
}

function uploadRequests(container: Container, key: string): UploadRequests {
  // The ids of one blob's blocks must all be of one length.
  const idOf = (number: number): string => btoa(String(number).padStart(6, "0"));
  return {
    async put({ bytes, md5 }) {
      const options = { blobHTTPHeaders: { blobContentMD5: md5 } };
      const answer = await container.send("write", { key }, (blob) => blob.upload(bytes, bytes.length, options));
      return answer.versionId ?? null;
    },
    async begin() {},
    async putPart(number, { bytes, md5 }) {
      const options = { transactionalContentMD5: md5 };
      await container.send("write", { key }, (blob) => blob.stageBlock(idOf(number), bytes, bytes.length, options));
    },
    async complete(parts) {
      const ids = Array.from({ length: parts }, (_, at) => idOf(at + 1));
      return (await container.send("write", { key }, (blob) => blob.commitBlockList(ids))).versionId ?? null;
    },
    abort: () => dropBlocks(container, key),
  };
}

type Entry = BlobItem & { key: string };

const DELETES_AT_ONCE = 8;
const INCLUDE_EVERYTHING = {
  includeVersions: true,
  includeSnapshots: true,
  includeDeleted: true,
  includeUncommitedBlobs: true,
};

/**
 * Deletes every blob, version, snapshot and uncommitted block under `prefix`, or with `exact` of that key alone.
 * Nothing can purge what soft delete keeps, so that remains, as if locked until the account lets it go.
 */
async function destroy(
  container: Container,
  prefix: string,
  { exact = false, only = () => true }: DestroyScope & { exact?: boolean },
): Promise<Destroyed> {
  const limit = pLimit(DELETES_AT_ONCE);
  const list = async (): Promise<Entry[]> => {
    const entries: Entry[] = [];
    for await (const entry of container.blobs(prefix, INCLUDE_EVERYTHING)) {
      // A key sorts before every other key that it is a prefix of.
      if (exact && entry.key !== prefix) break;
      if (only(entry.key)) entries.push(entry);
    }
    return entries;
  };
  const deleteEach = async (objects: ObjectRef[]): Promise<number> => {
    const deleted = await limit.map(objects, (object) => deleteBlob(container, object)).finally(limit.clearQueue);
    return deleted.filter(Boolean).length;
  };

  let entries = await list();
  const present = entries.filter(({ deleted }) => !deleted);
  // An unfinished upload is listed as empty. It goes first, so that it cannot still become an object.
  for (const { key, properties } of present) if (!properties.contentLength) await dropBlocks(container, key);
  const keys = [...new Set(present.map(({ key }) => key))];
  let removed = await deleteEach(keys.map((key) => ({ key })));
  if (keys.length > 0) entries = await list();
  // With versioning, deleting a blob turns it into a version. Only then can that be deleted.
  const versions = entries.filter(
    ({ deleted, versionId, isCurrentVersion }) => !deleted && versionId && !isCurrentVersion,
  );
  if (versions.length > 0) {
    removed = await deleteEach(versions);
    entries = await list();
  }
  return { removed, remaining: entries.map(remainingOf) };
}

/** Whether there was an object to delete. */
async function deleteBlob(container: Container, object: ObjectRef): Promise<boolean> {
  const options = object.versionId ? {} : { deleteSnapshots: "include" as const };
  const deleted = await container.send("remove", object, (blob) => blob.delete(options)).catch(nullOn("BlobNotFound"));
  return deleted !== null;
}

/** Uncommitted blocks stay for a week, unless a commit leaves them out. */
async function dropBlocks(container: Container, key: string): Promise<void> {
  const blocks = await container
    .send("remove", { key }, (blob) => blob.getBlockList("uncommitted"))
    .catch(nullOn("BlobNotFound"));
  if (!blocks?.uncommittedBlocks?.length) return;
  const empty = await container
    .send("remove", { key }, (blob) => blob.commitBlockList([], { conditions: { ifNoneMatch: "*" } }))
    .catch(nullOn("BlobAlreadyExists", "ConditionNotMet"));
  if (!empty) return;
  await container
    .send("remove", { key }, (blob) => blob.delete({ conditions: { ifMatch: empty.etag } }))
    .catch(nullOn("BlobNotFound", "ConditionNotMet"));
}

function remainingOf({ key, versionId, deleted, properties }: Entry): Remaining {
  // Azure counts whole days, rounded down.
  const lockedUntil = deleted ? new Date(Date.now() + ((properties.remainingRetentionDays ?? 0) + 1) * DAY) : null;
  return { key, versionId: versionId ?? null, lockedUntil, legalHold: false };
}
