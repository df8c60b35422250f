import type { BlobItem, BlockBlobClient, ContainerClient, ContainerListBlobsOptions } from "@azure/storage-blob";
import { UnavailableError, UsageError } from "../../base/errors.js";
import type { S3Settings } from "../../settings/settings.js";
import type { BucketLocation } from "../location.js";
import { pauseAfter } from "../retry.js";
import type { ObjectRef } from "../store.js";
import type { Transport } from "../transport.js";
import { explain } from "./failures.js";

/** Azure names a version by its time. A catalog that came from another kind of store may have that one's ids. */
const VERSION_ID = /^\d{4}-\d\d-\d\dT/;

/** Sends requests about one container and prefix, retries them, and explains their failures. */
export class Container {
  private closed = false;

  constructor(
    readonly location: BucketLocation,
    readonly settings: S3Settings,
    private readonly client: ContainerClient,
    private readonly transport: Transport,
  ) {}

  send<T>(verb: string, { key, versionId }: ObjectRef, request: (blob: BlockBlobClient) => Promise<T>): Promise<T> {
    const blob = this.client.getBlockBlobClient(this.location.prefix + key);
    const version = versionId && VERSION_ID.test(versionId) ? blob.withVersion(versionId).getBlockBlobClient() : blob;
    return this.retrying(`${verb} ${key} in`, () => request(version));
  }

  /** Waits before the next attempt, or throws if there should be none. `action` is followed by the store's URL. */
  async pauseOrThrow(error: unknown, attempt: number, action: string): Promise<void> {
    const explained = explain(error, `${action} ${this.location.url}`, this.location.bucket);
    const isOutage = explained !== error && explained instanceof UnavailableError;
    if (!isOutage || attempt >= this.settings.attempts || this.closed) throw explained;
    await pauseAfter(attempt);
  }

  /** Each blob whose key starts with `prefix`, in order. */
  async *blobs(prefix: string, include: ContainerListBlobsOptions = {}): AsyncGenerator<BlobItem & { key: string }> {
    const options = { ...include, includeMetadata: true, prefix: this.location.prefix + prefix };
    for (let continuationToken: string | undefined; ; ) {
      const page = await this.retrying("list", async () => {
        const pages = this.client.listBlobsFlat(options).byPage({ continuationToken });
        // The SDK trips over XML that is not a listing.
        return (await pages.next().catch((error) => (error instanceof TypeError ? null : Promise.reject(error))))
          ?.value;
      });
      // A web page must not pass for an empty container.
      if (!page?.containerName) {
        throw new UsageError(`The server for ${this.location.url} does not answer as Blob Storage does`, {
          hint: "Check the AZURE_STORAGE_* variables.",
        });
      }
      for (const blob of page.segment.blobItems as BlobItem[]) {
        // An account with a hierarchical namespace lists its directories.
        if (blob.metadata?.hdi_isfolder !== "true")
          yield { ...blob, key: blob.name.slice(this.location.prefix.length) };
      }
      if (!page.continuationToken) return;
      if (page.continuationToken === continuationToken) {
        throw new UnavailableError(`The listing of ${this.location.url} broke off`, { hint: "Run it again." });
      }
      continuationToken = page.continuationToken;
    }
  }

  close(): void {
    this.closed = true;
    this.transport.destroy();
  }

  private async retrying<T>(action: string, request: () => Promise<T>): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      if (this.closed) throw new UnavailableError(`${this.location.url} has been closed`);
      try {
        return await request();
      } catch (error) {
        await this.pauseOrThrow(error, attempt, action);
      }
    }
  }
}
