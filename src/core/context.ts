import type { LimitFunction } from "p-limit";
import type { ArchiveRecord } from "../catalog/archives.js";
import type { Author } from "../catalog/journal.js";
import type { Database, TransactionOptions } from "../db/database.js";
import type { Settings } from "../settings/settings.js";
import type { Store } from "../store/store.js";

/** The part of pino's logger that operations use. */
export type Log = Record<"info" | "warn" | "error", (fields: object, message: string) => void>;

/** Copies the journal's new entries to the store in the background. */
export interface JournalCopying {
  /** Says that the journal may have new entries. */
  wake(): void;
  /** For a service: until the returned function is called, it also copies what other processes append. */
  watch(): () => void;
  /** Copies what is left now. Never throws. */
  finish(): Promise<void>;
}

/** Marks in the catalog the archives that a read found damaged. */
export interface DamageRecording {
  /** Never throws. If it returns before the mark is written, that goes on in the background. */
  record(author: Author, archive: ArchiveRecord, damage: string): Promise<void>;
  /** Waits for the marks that are still being written. */
  settled(): Promise<void>;
}

/** What every operation works with. Copy it with a spread to act as another author. */
export interface Context {
  settings: Settings;
  author: Author;
  log: Log;
  db: Database;
  /** Opened on first use, since some operations need no store. */
  store(): Promise<Store>;
  /** A batch needs two connections at once, so more batches than this could starve the pool. */
  batchSlots: LimitFunction;
  /** Told of each attempt to restore a thread: `restored`, `skipped`, or the code of its error. */
  onRestore?: (result: string, seconds: number) => void;
  copier: JournalCopying;
  damage: DamageRecording;
  /** Copies its last journal entries to the store first, waiting a few seconds at most. */
  close(): Promise<void>;
}

/** The same context, acting on the threads of another schema. */
export function inSchema(context: Context, schema: string): Context {
  return { ...context, settings: { ...context.settings, schema, schemas: [schema], schemaIsNamed: true } };
}

/** A slower stream is taken for a frozen process, whose snapshot would hold vacuum back. */
const SLOWEST_BYTES_PER_SECOND = 256 * 1024;
/** Bytes that may still be in the sockets, the compressor and the upload's parts when a `COPY` has ended on the server. */
const BYTES_IN_FLIGHT = 48 << 20;

/**
 * Timeouts for a transaction that streams to or from the store. They allow for the store's retries, and for `bytes`.
 */
export function streamingTimeouts({ limits, s3 }: Settings, bytes: number): TransactionOptions {
  // Streams share `bytesPerSecond`: allow for the workers' batches, and as many again from commands, at half speed.
  const rate = Math.min(SLOWEST_BYTES_PER_SECOND, (limits.bytesPerSecond ?? Infinity) / (4 * limits.concurrency));
  const statementTimeout = Math.min(limits.statementTimeout + (1000 * bytes) / rate, 2 ** 31 - 1);
  const drain = (1000 * Math.min(bytes, BYTES_IN_FLIGHT)) / rate;
  return { statementTimeout, idleTimeout: Math.min(30_000 + 2 * s3.requestTimeout + drain, 2 ** 31 - 1) };
}

/** Timeouts for a transaction that waits on the store under a thread's lock, perhaps behind others that do the same. */
export function storeWaitTimeouts(settings: Settings): TransactionOptions {
  return { ...streamingTimeouts(settings, 2 ** 30), lockTimeout: settings.limits.statementTimeout };
}
