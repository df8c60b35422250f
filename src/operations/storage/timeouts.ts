import type { TransactionOptions } from "../../db/database.js";
import type { Settings } from "../../settings/settings.js";

/** Bytes a second. Below this a stream is taken for a frozen process, whose snapshot would hold vacuum back. */
const SLOWEST_STREAM = 256 * 1024;
/** Bytes that may still be in the sockets, the compressor and the upload's parts when a `COPY` has ended on the server. */
const IN_FLIGHT = 48 << 20;

/** A transaction that waits on the store needs as long as the store's retries, and as its bytes, may take. */
export function streamingTimeouts({ limits, s3 }: Settings, bytes: number): TransactionOptions {
  const rate = Math.min(SLOWEST_STREAM, (limits.bytesPerSecond ?? Infinity) / 2);
  const statementTimeout = Math.min(limits.statementTimeout + (1000 * bytes) / rate, 2 ** 31 - 1);
  const drain = (1000 * Math.min(bytes, IN_FLIGHT)) / rate;
  return { statementTimeout, idleTimeout: Math.min(30_000 + 2 * s3.requestTimeout + drain, 2 ** 31 - 1) };
}

/** For work under a thread's lock that waits on the store, behind others that do the same. */
export function waitingOnStore(settings: Settings): TransactionOptions {
  return { ...streamingTimeouts(settings, 2 ** 30), lockTimeout: settings.limits.statementTimeout };
}
