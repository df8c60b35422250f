import {
  GetObjectLegalHoldCommand,
  HeadObjectCommand,
  PutObjectLegalHoldCommand,
  type PutObjectRequest,
  PutObjectRetentionCommand,
} from "@aws-sdk/client-s3";
import { NotFoundError, UsageError } from "../base/errors.js";
import type { Bucket } from "./s3-bucket.js";
import { failureOf, isUnsupported } from "./s3-errors.js";
import type { Lock, ObjectRef, Protection } from "./store.js";

export type LockHeaders = Pick<
  PutObjectRequest,
  "ObjectLockMode" | "ObjectLockRetainUntilDate" | "ObjectLockLegalHoldStatus"
>;

const MODES = { governance: "GOVERNANCE", compliance: "COMPLIANCE" } as const;
const MISSING = /^(NoSuch(Key|Version)|NotFound)$/;
/** S3 refuses a date that has passed, by its own clock and by the time that a retry arrives. */
const SHORTEST_LOCK = 60_000;

/** Whole seconds, which is all that some providers keep. Undefined for a date that has passed. */
function endOf(lock: Lock | undefined): Date | undefined {
  const now = Date.now();
  if (!lock || lock.until.getTime() <= now) return undefined;
  return new Date(Math.ceil(Math.max(lock.until.getTime(), now + SHORTEST_LOCK) / 1000) * 1000);
}

export function lockHeaders({ lock, legalHold }: Protection): LockHeaders {
  const until = endOf(lock);
  return {
    ObjectLockMode: lock && until && MODES[lock.mode],
    ObjectLockRetainUntilDate: until,
    ObjectLockLegalHoldStatus: legalHold ? "ON" : undefined,
  };
}

export async function extendLock(bucket: Bucket, object: ObjectRef, lock: Lock): Promise<void> {
  const until = endOf(lock);
  if (!until) return;
  const current = await lockOf(bucket, object);
  if (current && current.until >= lock.until) return;
  // Changing the mode of a running lock would take a bypass.
  const Retention = { Mode: MODES[(current ?? lock).mode], RetainUntilDate: until };
  const input = { ...versionAddress(bucket, object), Retention };
  await bucket
    .send("lock", object.key, (s3) => s3.send(new PutObjectRetentionCommand(input)))
    .catch(explainNoLock(bucket));
}

export async function setLegalHold(bucket: Bucket, object: ObjectRef, on: boolean): Promise<void> {
  const input = { ...versionAddress(bucket, object), LegalHold: { Status: on ? "ON" : "OFF" } as const };
  await bucket
    .send("set the legal hold of", object.key, (s3) => s3.send(new PutObjectLegalHoldCommand(input)))
    .catch(explainNoLock(bucket));
}

export async function protectionOf(bucket: Bucket, object: ObjectRef): Promise<Protection> {
  const input = versionAddress(bucket, object);
  const [lock, hold] = await Promise.all([
    lockOf(bucket, object),
    bucket
      .send("see the legal hold of", object.key, (s3) => s3.send(new GetObjectLegalHoldCommand(input)))
      .catch(nullIfUnset),
  ]);
  return { lock, legalHold: hold?.LegalHold?.Status === "ON" };
}

/** Not every server has GetObjectRetention. HEAD hides a lock from whoever may not see it, which the probe finds out. */
async function lockOf(bucket: Bucket, object: ObjectRef): Promise<Lock | undefined> {
  const input = versionAddress(bucket, object);
  const answer = await bucket
    .send("see the lock of", object.key, (s3) => s3.send(new HeadObjectCommand(input)))
    .catch(nullIfUnset);
  const { ObjectLockMode: Mode, ObjectLockRetainUntilDate: until } = answer ?? {};
  if (!Mode || !until || until.getTime() <= Date.now()) return undefined;
  return { mode: Mode === "COMPLIANCE" ? "compliance" : "governance", until };
}

/** For `catch`, after a request that asked for a lock or a hold. */
export function explainNoLock({ location }: Bucket): (error: unknown) => never {
  return (error) => {
    const failure = failureOf(error);
    if (MISSING.test(failure.code ?? ""))
      throw new NotFoundError(`The object is not in ${location.url}`, { cause: failure });
    // MinIO uses the same code when someone else has just set a longer lock.
    const lacksLocks = failure.code === "InvalidRequest" && !/WORM/.test(failure.detail ?? "");
    if (!lacksLocks && !isUnsupported(error)) throw error;
    throw new UsageError(`${location.url} has no Object Lock (${failure.code}: ${failure.detail})`, {
      hint: "Use a bucket that was created with Object Lock, or set retention.objectLock to off.",
      cause: failure,
    });
  };
}

/** The object has none or is gone, or the bucket or the provider has no Object Lock. */
function nullIfUnset(error: unknown): null {
  const unset = /^(InvalidRequest|NoSuchObjectLock\w+|ObjectLockConfigurationNotFound\w*|NoSuchObjectLegalHold)$/;
  const { code = "" } = failureOf(error);
  if (unset.test(code) || MISSING.test(code) || isUnsupported(error)) return null;
  throw error;
}

function versionAddress(bucket: Bucket, object: ObjectRef): { Bucket: string; Key: string; VersionId?: string } {
  return { ...bucket.address(object.key), VersionId: object.versionId ?? undefined };
}
