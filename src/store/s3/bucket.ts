import {
  ListObjectsV2Command,
  type ListObjectsV2CommandOutput,
  ListObjectVersionsCommand,
  type ListObjectVersionsOutput,
  type ListObjectVersionsRequest,
  type S3Client,
} from "@aws-sdk/client-s3";
import { ColdthreadError, UnavailableError, UsageError } from "../../base/errors.js";
import type { S3Settings } from "../../settings/settings.js";
import type { BucketLocation } from "../location.js";
import { pauseAfter } from "../retry.js";
import { Transport } from "../transport.js";
import { createClient } from "./client.js";
import { canRecover, explain, nullOn, toFailure } from "./failures.js";

/** Google Cloud Storage names versions only when asked in this way. Other providers ignore the header. */
const LIST_VERSIONS = { "x-amz-interop-list-objects-format": "enabled" };

/** Unversioned objects in a bucket that once had versions are reported as version "null". */
export function versionOf(answer: { VersionId?: string }): string | null {
  return answer.VersionId && answer.VersionId !== "null" ? answer.VersionId : null;
}

/** Sends requests about one bucket and prefix, retries them, and explains their failures. */
export class Bucket {
  private readonly client: S3Client;
  private closed = false;
  private seen = false;
  private looking: Promise<void> | undefined;

  constructor(
    readonly location: BucketLocation,
    readonly settings: S3Settings,
    env: NodeJS.ProcessEnv,
  ) {
    this.client = createClient(settings, env, new Transport(settings.requestTimeout, env));
  }

  address(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.location.bucket, Key: this.location.prefix + key };
  }

  async send<T>(verb: string, key: string, request: (client: S3Client) => Promise<T>): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      if (this.closed) throw new UnavailableError(`${this.location.url} has been closed`);
      try {
        return await request(this.client);
      } catch (error) {
        await this.pauseOrThrow(error, attempt, verb, key);
      }
    }
  }

  /** Waits before the next attempt, or throws if there should be none. */
  async pauseOrThrow(error: unknown, attempt: number, verb: string, key: string): Promise<void> {
    if (error instanceof ColdthreadError) throw error;
    const failure = toFailure(error);
    if (!canRecover(failure) || attempt >= this.settings.attempts || this.closed) {
      const { url, bucket } = this.location;
      throw explain(failure, key ? `${verb} ${key} in ${url}` : `${verb} ${url}`, bucket);
    }
    await pauseAfter(attempt);
  }

  async listPage(prefix: string, token?: string, maxKeys?: number): Promise<ListObjectsV2CommandOutput> {
    const { Bucket, Key: Prefix } = this.address(prefix);
    const input = { Bucket, Prefix, ContinuationToken: token, MaxKeys: maxKeys };
    const page = await this.send(maxKeys ? "open" : "list", "", (s3) => s3.send(new ListObjectsV2Command(input)));
    // A web page, such as the provider's console, must not pass for an empty bucket.
    if (page.IsTruncated === undefined) {
      throw new UsageError(`The server for ${this.location.url} does not answer as S3 does`, {
        hint: "Check that AWS_ENDPOINT_URL names the S3 port.",
      });
    }
    return page;
  }

  /** For removing `key`, or what starts with it. */
  versionsPage(key: string, input: ListObjectVersionsRequest): Promise<ListObjectVersionsOutput> {
    const command = new ListObjectVersionsCommand(input);
    command.middlewareStack.add(
      (next) => (args) => {
        Object.assign(Object(args.request).headers, LIST_VERSIONS);
        return next(args);
      },
      { step: "build" },
    );
    return this.send("remove", key, (s3) => s3.send(command));
  }

  /** Throws if the bucket is missing. It lists, because a policy that is limited to a prefix denies HeadBucket. */
  confirm(): Promise<void> {
    this.looking ??= this.listPage("", undefined, 1)
      .catch(nullOn("AccessDenied"))
      .then(() => {
        this.seen = true;
      })
      .finally(() => {
        this.looking = undefined;
      });
    return this.looking;
  }

  /** SeaweedFS creates a missing bucket on a write, so a mistyped name would quietly become a new store. */
  async confirmOnce(): Promise<void> {
    if (!this.seen) await this.confirm();
  }

  close(): void {
    this.closed = true;
    this.client.destroy();
  }
}
