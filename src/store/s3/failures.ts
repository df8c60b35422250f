import { ColdthreadError, NotReadyError, RefusedError, UnavailableError, UsageError } from "../../errors.js";

/** What is kept of an SDK error. The error itself can hold the signed request, session token included. */
export interface Failure {
  /** S3's error code, or Node's. */
  code: string;
  /** Absent where no answer came. */
  status?: number;
  said: string;
  /** Where the bucket really is. */
  region?: string;
  /** Set for a cold object in Intelligent-Tiering. */
  accessTier?: string;
  /** The key is hidden by a delete marker, and may have versions under it. */
  deleteMarker?: boolean;
  clockCorrected?: boolean;
}

interface SdkError extends Error {
  code?: string;
  Region?: string;
  AccessTier?: string;
  $metadata?: { httpStatusCode?: number; clockSkewCorrected?: boolean };
  $response?: { statusCode?: number; headers?: Record<string, string> };
}

const DAMAGED_ON_THE_WAY = /^(BadDigest|InvalidDigest|XAmzContentSHA256Mismatch|IncompleteBody|RequestTimeout)$/;
const BAD_CREDENTIALS = /^(InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|Unauthorized)$/;
const BAD_TLS = /CERT|^ERR_(SSL|TLS)|^EPROTO$|^UNABLE_TO_/;

export function toFailure(thrown: unknown): Failure {
  const error = (thrown instanceof Error ? thrown : new Error(String(thrown))) as SdkError;
  return {
    code: oneLine(error.code ?? error.name),
    status: error.$metadata?.httpStatusCode ?? error.$response?.statusCode,
    said: oneLine(error.message),
    region: oneLine(error.$response?.headers?.["x-amz-bucket-region"] ?? error.Region ?? ""),
    accessTier: error.AccessTier,
    deleteMarker: error.$response?.headers?.["x-amz-delete-marker"] === "true",
    clockCorrected: error.$metadata?.clockSkewCorrected,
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

export function canRecover({ code, status, clockCorrected }: Failure): boolean {
  if (status === undefined)
    return /^(E[A-Z_]+|HPE_\w+)$/.test(code) && !BAD_TLS.test(code) && !/^ERR_INVALID/.test(code);
  if (code === "RestoreAlreadyInProgress" || status === 501) return false;
  // A failure with a good status is an answer that could not be parsed.
  if (status < 300 || status >= 500) return true;
  return [408, 409, 429].includes(status) || DAMAGED_ON_THE_WAY.test(code) || clockCorrected === true;
}

/** `action` completes "Cannot …", as in `read a/b in s3://bucket`. */
export function explain(cause: Failure, action: string, bucket: string): ColdthreadError {
  const { code, status, said, region } = cause;
  const usage = (why: string, hint: string): UsageError => new UsageError(`Cannot ${action}: ${why}`, { hint, cause });
  const unavailable = (why: string, hint: string): UnavailableError =>
    new UnavailableError(`Cannot ${action}: ${why}`, { hint, cause });

  if (/^(Credentials|Token)ProviderError$/.test(code)) {
    return usage("found no usable credentials", "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.");
  }
  if (code === "NoSuchBucket") {
    return usage(`the bucket ${bucket} does not exist`, "Create it, or check COLDTHREAD_STORE and AWS_ENDPOINT_URL.");
  }
  if (code === "InvalidObjectState") {
    const hint = "Restoring its thread starts the thaw, which takes hours.";
    return new NotReadyError(`Cannot ${action}: it is in a cold storage class`, { hint, cause });
  }
  if (BAD_CREDENTIALS.test(code) || status === 401) {
    return usage(`the credentials were refused (${code})`, "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
  }
  if (code === "RequestTimeTooSkewed") return usage("this machine's clock is wrong", "Set the clock.");
  if (code === "NoSuchUpload" || code === "InvalidPart") {
    return unavailable(`the store lost the unfinished upload (${code})`, "Run it again.");
  }
  if (canRecover(cause)) {
    if (status !== undefined) return unavailable(`the store answered ${status} (${code})`, "Try again later.");
    const why = code === "ETIMEDOUT" ? "the store made no progress within s3.requestTimeout" : "the connection failed";
    return unavailable(`${why} (${code})`, "Check that the store is running, and check AWS_ENDPOINT_URL.");
  }
  if (status === undefined) {
    return BAD_TLS.test(code)
      ? usage(`no TLS connection (${code})`, "Check AWS_ENDPOINT_URL; give a private CA in NODE_EXTRA_CA_CERTS.")
      : usage(said, "Check COLDTHREAD_STORE and the AWS_* variables.");
  }
  if (status < 400 || code === "AuthorizationHeaderMalformed" || code === "IllegalLocationConstraintException") {
    const hint = region ? `Set AWS_REGION=${region}.` : "Check AWS_REGION and AWS_ENDPOINT_URL.";
    return usage(`the bucket is in another region or at another address (${code})`, hint);
  }
  if (/object lock|WORM|retention|legal hold/i.test(said) && action.startsWith("remove")) {
    const hint = "Wait until its retention ends, or lift the lock in the bucket.";
    return new RefusedError(`Cannot ${action}: the bucket has locked it`, { hint, cause });
  }
  if (status === 403) {
    const hint = action.startsWith("read")
      ? "Grant what docs/providers.md lists: without s3:ListBucket, a missing object is also denied."
      : "Grant what docs/providers.md lists, and check for Object Lock.";
    return usage(`access denied (${code})`, hint);
  }
  return usage(`the store answered ${status} (${code}: ${said})`, "Check AWS_ENDPOINT_URL and the s3 settings.");
}

function oneLine(text: string): string {
  return String(text)
    .slice(0, 200)
    .replace(/[\s\p{Cc}]+/gu, " ");
}
