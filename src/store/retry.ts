import { setTimeout as sleep } from "node:timers/promises";
import { type ColdthreadError, UnavailableError, UsageError } from "../base/errors.js";

const FIRST_PAUSE = 100;
const LONGEST_PAUSE = 5_000;
const BAD_TLS = /CERT|^ERR_(SSL|TLS)|^EPROTO$|^UNABLE_TO_/;

/** Waits after a failed attempt, the first being 1. */
export async function pauseAfter(attempt: number): Promise<void> {
  const longest = Math.min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE);
  await sleep(longest * (0.5 + Math.random() / 2));
}

/** A request to which the store gave no answer. */
export interface Silence {
  /** Node's error code. */
  code: string;
  /** What a proxy answered in the store's place. */
  proxyStatus?: number;
}

export function isPassingStatus(status: number): boolean {
  return status >= 500 || status === 408 || status === 429;
}

/** Whether a later attempt may get an answer. */
export function mayPass({ code, proxyStatus }: Silence): boolean {
  if (proxyStatus !== undefined) return isPassingStatus(proxyStatus);
  return /^(E[A-Z_]+|HPE_\w+)$/.test(code) && !BAD_TLS.test(code) && !/^ERR_INVALID/.test(code);
}

/** `address` is the variable that holds the store's address. Undefined if the network is not the cause. */
export function explainSilence(cause: Silence, action: string, address: string): ColdthreadError | undefined {
  const { code, proxyStatus } = cause;
  const Kind = mayPass(cause) ? UnavailableError : UsageError;
  const because = (why: string, hint: string): ColdthreadError => new Kind(`Cannot ${action}: ${why}`, { hint, cause });
  if (proxyStatus !== undefined) {
    return because(`the proxy answered ${proxyStatus}`, "Check HTTPS_PROXY or HTTP_PROXY, and NO_PROXY.");
  }
  if (BAD_TLS.test(code)) {
    return because(`no TLS connection (${code})`, `Check ${address}; give a private CA in NODE_EXTRA_CA_CERTS.`);
  }
  if (!mayPass(cause)) return undefined;
  const why = code === "ETIMEDOUT" ? "the store made no progress within s3.requestTimeout" : "the connection failed";
  return because(`${why} (${code})`, `Check that the store is running, and check ${address} and any proxy.`);
}

/** What a server said, fit for a message. Later lines can quote the signed request, token included. */
export function firstLine(text: string): string {
  return (String(text).trim().split("\n", 1)[0] ?? "").slice(0, 400).replace(/[\s\p{Cc}]+/gu, " ");
}
