import { ColdthreadError, NotReadyError, RefusedError, UnavailableError, UsageError } from "../../base/errors.js";
import { explainSilence, firstLine, isPassingStatus, type Silence } from "../retry.js";

/** What is kept of an SDK error. The error itself holds the request, with its token. */
export interface Failure extends Silence {
  /** Absent where no answer came. */
  status?: number;
  said: string;
}

interface SdkError extends Error {
  code?: string;
  statusCode?: number;
  proxyStatus?: number;
  response?: { headers?: { get(name: string): string | undefined } };
}

const ADDRESS = "the AZURE_STORAGE_* variables";
const MAY_PASS = /^(OperationTimedOut|InvalidBlockList)$/;
const NOT_SET_UP = /^ChainedTokenCredential|is unavailable|not available|be found|Unable to execute/;
/** The SDK drops the status of a managed identity's answer, so only an identity that is missing counts as a mistake. */
const NO_TOKEN_YET =
  /ManagedIdentityCredential:(?!.*(not found|Unable to load|invalid_))|network_error|temporarily|server_error|throttl/i;

/** Entra gave no token. */
export class CredentialsError extends Error {
  readonly mayPass: boolean;

  /** Once Entra has given a token, its failing to is taken for an outage. */
  constructor(cause: unknown, hasWorked: boolean) {
    const lines = (cause instanceof Error ? cause.message : String(cause)).split("\n");
    // The chain has a line for each of its sources, most of which were never set up.
    const tried = lines.filter((line) => !NOT_SET_UP.test(line));
    super(firstLine(tried[0] ?? "no identity is set up"));
    this.mayPass = hasWorked || tried.some((line) => NO_TOKEN_YET.test(line));
  }
}

export function toFailure(thrown: unknown): Failure {
  const error = (thrown instanceof Error ? thrown : new Error(String(thrown))) as SdkError;
  return {
    // An answer to HEAD has its code only in a header.
    code: firstLine(error.response?.headers?.get("x-ms-error-code") ?? error.code ?? error.name),
    status: error.statusCode,
    proxyStatus: error.proxyStatus,
    said: firstLine(error.message),
  };
}

/** For `catch`, after `explain`: null where the store answered with one of these codes. */
export function nullOn(...codes: string[]): (error: unknown) => null {
  return (error) => {
    if (error instanceof ColdthreadError && codes.includes(Object(error.cause).code)) return null;
    throw error;
  };
}

/** `action` completes "Cannot …", as in `read a/b in az://container`. */
export function explain(thrown: unknown, action: string, container: string): ColdthreadError {
  if (thrown instanceof ColdthreadError) return thrown;
  const cause = toFailure(thrown);
  const { code, status, said } = cause;
  const because = (Kind: typeof ColdthreadError, why: string, hint: string): ColdthreadError =>
    new Kind(`Cannot ${action}: ${why}`, { hint, cause });

  if (thrown instanceof CredentialsError) {
    return thrown.mayPass
      ? because(UnavailableError, `no credentials could be had (${said})`, "Try again later.")
      : because(UsageError, `found no usable credentials (${said})`, "Set AZURE_STORAGE_KEY, or set up an identity.");
  }
  if (status === undefined) {
    return explainSilence(cause, action, ADDRESS) ?? because(UsageError, said, `Check ${ADDRESS}.`);
  }
  if (code === "ContainerNotFound") {
    return because(UsageError, `the container ${container} does not exist`, "Create it, or check COLDTHREAD_STORE.");
  }
  if (code === "BlobArchived" || code === "BlobBeingRehydrated") {
    const hint = "Restoring its thread starts the thaw, which takes hours.";
    return because(NotReadyError, "it is in a cold storage class", hint);
  }
  if (/^BlobImmutable|^LeaseId/.test(code)) {
    return because(RefusedError, `the container has locked it (${code})`, "Wait for the lock to end, or lift it.");
  }
  // A failure with a good status is an answer that could not be parsed.
  if (status < 300 || isPassingStatus(status) || MAY_PASS.test(code) || /MD5/.test(said)) {
    return because(UnavailableError, `the store answered ${status} (${code})`, "Try again later.");
  }
  if (status === 401 || status === 403) {
    const hint = `Check ${ADDRESS} and the account's firewall. An identity needs Storage Blob Data Contributor.`;
    return because(UsageError, `access denied (${code}: ${said})`, hint);
  }
  return because(UsageError, `the store answered ${status} (${code}: ${said})`, `Check ${ADDRESS}.`);
}
