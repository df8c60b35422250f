import { ColdthreadError, NotReadyError, RefusedError, UnavailableError, UsageError } from "../base/errors.js";
import { explainNoResponse, firstLine, isTransientStatus, mayRespondLater, type NoResponse } from "./http.js";

/** What is kept of an SDK error. The error itself can hold the signed request, session token included. */
interface Failure extends NoResponse {
  /** S3's error code, or Node's. */
  code: string;
  /** Absent where no answer came. */
  status?: number;
  detail: string;
  /** Where the bucket really is. */
  region?: string;
  /** Set for a cold object in Intelligent-Tiering. */
  accessTier?: string;
  /** The key is hidden by a delete marker, and may have versions under it. */
  deleteMarker?: boolean;
  /** The SDK has corrected its clock or dropped expired credentials, or the source of credentials may recover. */
  transient?: boolean;
}

/** No credentials could be had, so the bucket was never asked. */
export class CredentialsError extends Error {
  readonly code = "NoCredentials";

  constructor(
    detail: string,
    readonly transient: boolean,
  ) {
    super(detail);
  }
}

interface SdkError extends Error {
  code?: string;
  proxyStatus?: number;
  transient?: boolean;
  Region?: string;
  AccessTier?: string;
  $metadata?: { httpStatusCode?: number; clockSkewCorrected?: boolean; credentialsInvalidated?: boolean };
  $response?: { statusCode?: number; headers?: Record<string, string> };
}

const DAMAGED_ON_THE_WAY = /^(BadDigest|InvalidDigest|XAmzContentSHA256Mismatch|IncompleteBody|RequestTimeout)$/;
const BAD_CREDENTIALS = /^(InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|Unauthorized)$/;
/** S3, KMS and STS send these with a status of 400 or 403. */
const BUSY =
  /Throttl|^SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded|KMSInternal|DependencyTimeout|KeyUnavailable|^IDPCommunicationError/;

export function toFailure(thrown: unknown): Failure {
  const error = (thrown instanceof Error ? thrown : new Error(String(thrown))) as SdkError;
  return {
    code: firstLine(error.code ?? error.name),
    status: error.$metadata?.httpStatusCode ?? error.$response?.statusCode,
    detail: firstLine(error.message),
    region: firstLine(error.$response?.headers?.["x-amz-bucket-region"] ?? error.Region ?? ""),
    accessTier: error.AccessTier,
    deleteMarker: error.$response?.headers?.["x-amz-delete-marker"] === "true",
    proxyStatus: error.proxyStatus,
    transient: error.transient || error.$metadata?.clockSkewCorrected || error.$metadata?.credentialsInvalidated,
  };
}

/** The failure behind an error from `explain`. */
export function failureOf(error: unknown): Partial<Failure> {
  return error instanceof ColdthreadError ? ((error.cause as Failure | undefined) ?? {}) : {};
}

/** For `catch`: null where the store answered with one of these codes. */
export function nullOn(...codes: string[]): (error: unknown) => null {
  return (error) => {
    if (codes.includes(failureOf(error).code ?? "")) return null;
    throw error;
  };
}

export function isUnsupported(error: unknown): boolean {
  const { code, status } = failureOf(error);
  return code === "NotImplemented" || status === 501 || status === 405;
}

export function isTransient(failure: Failure): boolean {
  const { code, status, transient } = failure;
  if (transient) return true;
  if (status === undefined) return mayRespondLater(failure);
  if (code === "RestoreAlreadyInProgress" || status === 501) return false;
  // A failure with a good status is an answer that could not be parsed.
  return (
    status < 300 || status === 409 || isTransientStatus(status) || DAMAGED_ON_THE_WAY.test(code) || BUSY.test(code)
  );
}

/** `action` completes "Cannot …", as in `read a/b in s3://bucket`. */
export function explain(cause: Failure, action: string, bucket: string): ColdthreadError {
  const { code, status, detail, region } = cause;
  const usage = (why: string, hint: string): UsageError => new UsageError(`Cannot ${action}: ${why}`, { hint, cause });
  const unavailable = (why: string, hint: string): UnavailableError =>
    new UnavailableError(`Cannot ${action}: ${why}`, { hint, cause });

  if (code === "NoCredentials") {
    const hint = "Check the role or AWS_PROFILE, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.";
    if (!isTransient(cause)) return usage(`found no usable credentials (${detail})`, hint);
    return unavailable(`no credentials could be had (${detail})`, "Try again later.");
  }
  if (status === undefined) {
    return (
      explainNoResponse(cause, action, "AWS_ENDPOINT_URL") ??
      usage(detail, "Check COLDTHREAD_STORE and the AWS_* variables.")
    );
  }
  if (code === "NoSuchBucket") {
    return usage(`the bucket ${bucket} does not exist`, "Create it, or check COLDTHREAD_STORE and AWS_ENDPOINT_URL.");
  }
  if (code === "InvalidObjectState") {
    const hint = "Restoring its thread starts the thaw, which takes hours.";
    return new NotReadyError(`Cannot ${action}: it is in a cold storage class`, { hint, cause });
  }
  if (code === "ExpiredToken" && isTransient(cause)) {
    return unavailable("the credentials have expired, and no new ones could be had", "Try again later.");
  }
  if (BAD_CREDENTIALS.test(code) || status === 401) {
    return usage(`the credentials were refused (${code})`, "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
  }
  if (code === "RequestTimeTooSkewed") return usage("this machine's clock is wrong", "Set the clock.");
  if (code === "NoSuchUpload" || code === "InvalidPart") {
    return unavailable(`the store lost the unfinished upload (${code})`, "Run it again.");
  }
  if (isTransient(cause)) return unavailable(`the store answered ${status} (${code}: ${detail})`, "Try again later.");
  if (status < 400 || code === "AuthorizationHeaderMalformed" || code === "IllegalLocationConstraintException") {
    const hint = region ? `Set AWS_REGION=${region}.` : "Check AWS_REGION and AWS_ENDPOINT_URL.";
    return usage(`the bucket is in another region or at another address (${code})`, hint);
  }
  if (/object lock|WORM|retention|legal hold/i.test(detail) && action.startsWith("remove")) {
    const hint = "Wait until its retention ends, or lift the lock in the bucket.";
    return new RefusedError(`Cannot ${action}: the bucket has locked it`, { hint, cause });
  }
  if (status === 403) {
    const hint = action.startsWith("read")
      ? "Grant what docs/database-and-storage.md lists: without s3:ListBucket, a missing object is also denied."
      : "Grant what docs/database-and-storage.md lists, and check for Object Lock.";
    return usage(`access denied (${code}: ${detail})`, hint);
  }
  return usage(`the store answered ${status} (${code}: ${detail})`, "Check AWS_ENDPOINT_URL and the s3 settings.");
}
