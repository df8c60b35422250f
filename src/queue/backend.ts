// What the Postgres and the Redis backend of the queue have in common.
import { createRequire } from "node:module";
import type * as BullMQ from "bullmq";
import { UnavailableError } from "../base/errors.js";
import type { DatabaseSettings } from "../db/connector.js";
import type { Settings } from "../settings/settings.js";

/** BullMQ's CommonJS build loads in a third of the time. */
export const bullmq: typeof BullMQ = createRequire(import.meta.url)("bullmq");

export type QueueSettings = Pick<Settings, "queueUrl"> & DatabaseSettings;

/** Where jobs are kept, in the terms that BullMQ's constructors take. */
export interface Backend {
  kind: "postgres" | "redis";
  /** Without credentials, for messages. */
  server: string;
  connection: object;
  factory: BullMQ.BackendFactory<BullMQ.IQueueBackend, object>;
  /** Throws if the queue could not work here. Changes nothing. Returns warnings. */
  check(): Promise<string[]>;
  /** Checks, and creates or upgrades what BullMQ needs. */
  prepare(): Promise<void>;
  /** Turns the driver's error into one that names a next step. */
  explain(error: unknown): unknown;
  close(): Promise<void>;
}

export const CONNECT_TIMEOUT = 5000;

/** Gives a call to the queue a deadline. Redis's client would hold the call for as long as the server is down. */
export async function withTimeout<T>(backend: Backend, call: Promise<T>, within = 15_000): Promise<T> {
  let timer: NodeJS.Timeout | undefined;
  const timeout = new Promise<never>((_, reject) => {
    const hint = "Check that it is running, and check COLDTHREAD_QUEUE_URL.";
    timer = setTimeout(
      () => reject(new UnavailableError(`The queue at ${backend.server} does not answer`, { hint })),
      within,
    ).unref();
  });
  try {
    return await Promise.race([call, timeout]);
  } catch (error) {
    throw backend.explain(error);
  } finally {
    clearTimeout(timer);
  }
}
