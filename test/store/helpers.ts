import { createCipheriv, createHash, randomBytes } from "node:crypto";
import {
  CreateBucketCommand,
  ListMultipartUploadsCommand,
  ListObjectVersionsCommand,
  PutBucketVersioningCommand,
} from "@aws-sdk/client-s3";
import type { S3Settings } from "../../src/settings/settings.js";
import { openStore } from "../../src/store/open.js";
import type { ObjectRef, Store, StoreLog } from "../../src/store/store.js";
import { getBytes } from "../../src/store/store.js";
import { onCleanup } from "../support/cleanup.js";
import { type Hook, type ProxiedRequest, startStoreProxy } from "../support/store-proxy.js";
import { type S3Server, type S3Target, s3Target } from "../support/stores.js";

export const MIB = 1024 * 1024;
export const SETTINGS: S3Settings = { requestTimeout: 20_000, attempts: 3, thawDays: 3 };

export async function open(
  target: { url: string; env?: NodeJS.ProcessEnv },
  settings: Partial<S3Settings> = {},
  log?: StoreLog,
) {
  const store = await openStore(target.url, { ...SETTINGS, ...settings }, target.env, log);
  onCleanup(() => store.close());
  return store;
}

/** A store behind a proxy that records every request. `inject` sets the fault. */
export async function proxied(settings: Partial<S3Settings> = {}, target = s3Target()) {
  const requests: ProxiedRequest[] = [];
  let hook: Hook | undefined;
  const proxy = await startStoreProxy(target.env.AWS_ENDPOINT_URL as string, (request) => {
    requests.push(request);
    return hook?.(request);
  });
  onCleanup(() => proxy.close());
  const env = { ...target.env, AWS_ENDPOINT_URL: proxy.url };
  const warnings: object[] = [];
  return {
    store: await open({ url: target.url, env }, settings, {
      warn: (fields, message) => warnings.push({ ...fields, message }),
    }),
    warnings,
    direct: await open(target),
    target,
    env,
    proxy,
    requests,
    sent: (operation: string) => requests.filter((request) => request.operation === operation),
    inject: (next: Hook | undefined) => {
      hook = next;
    },
  };
}

/** The same incompressible bytes on every run. */
export function noise(length: number) {
  return createCipheriv("aes-128-ctr", Buffer.alloc(16), Buffer.alloc(16)).update(Buffer.alloc(length));
}

/** Comparing digests keeps a failure's diff short. */
export function digest(bytes: Uint8Array | null) {
  return bytes && `${bytes.length}:${createHash("sha256").update(bytes).digest("hex")}`;
}

export function read(store: Store, object: string | ObjectRef) {
  return getBytes(store, typeof object === "string" ? { key: object } : object, 64 * MIB);
}

export async function keys(store: Store, prefix = "") {
  const found: string[] = [];
  for await (const { key } of store.list(prefix)) found.push(key);
  return found;
}

export async function unfinishedUploads({ client, bucket, prefix }: S3Target) {
  const { Uploads = [] } = await client.send(new ListMultipartUploadsCommand({ Bucket: bucket }));
  return Uploads.map(({ Key = "" }) => Key).filter((key) => key.startsWith(`${prefix}/`));
}

export async function versionedTarget(server: S3Server, locking = false): Promise<S3Target> {
  const { client, env, prefix } = s3Target(server);
  // On SeaweedFS every bucket takes volumes, of which a server has few, so reruns share one.
  const Bucket = locking ? "coldthread-locking" : "coldthread-versioned";
  await client
    .send(new CreateBucketCommand({ Bucket, ObjectLockEnabledForBucket: locking || undefined }))
    .catch((error) => {
      if (!error.name.startsWith("BucketAlready")) throw error;
    });
  await client.send(new PutBucketVersioningCommand({ Bucket, VersioningConfiguration: { Status: "Enabled" } }));
  return { url: `s3://${Bucket}/${prefix}`, bucket: Bucket, prefix, env, client };
}

/** The key of every version and delete marker under the target's prefix. */
export async function versionedKeys({ client, bucket, prefix }: S3Target) {
  const page = await client.send(new ListObjectVersionsCommand({ Bucket: bucket, Prefix: `${prefix}/` }));
  return [...(page.Versions ?? []), ...(page.DeleteMarkers ?? [])].map(({ Key }) => Key?.slice(prefix.length + 1));
}

export function unusedBucketName() {
  return `missing-${randomBytes(6).toString("hex")}`;
}
