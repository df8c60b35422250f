import { userInfo } from "node:os";
import pLimit, { type LimitFunction } from "p-limit";
import type { Author } from "../catalog/journal.js";
import { Database } from "../db/database.js";
import { UsageError } from "../errors.js";
import type { Settings } from "../settings/settings.js";
import { openStore } from "../store/open.js";
import type { Store } from "../store/store.js";
import { JournalCopier } from "./journal/copier.js";
import { DamageRecorder } from "./reading/damage.js";

/** The part of pino's logger that operations use. */
export type Log = Record<"info" | "warn" | "error", (fields: object, message: string) => void>;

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
  copier: JournalCopier;
  damage: DamageRecorder;
  /** Copies its last journal entries to the store first, waiting a few seconds at most. */
  close(): Promise<void>;
}

export interface ContextOptions extends Partial<Author>, Pick<Settings, "databasePassword"> {
  log?: Log;
  /** Where the store finds its `AWS_*` settings. */
  env?: NodeJS.ProcessEnv;
  /** Milliseconds to wait for a connection to Postgres. */
  connectTimeout?: number;
}

const SILENT: Log = { info() {}, warn() {}, error() {} };

/** Connects to nothing until it is used. */
export function createContext(given: Settings, options: ContextOptions = {}): Context {
  const settings = options.databasePassword ? { ...given, databasePassword: options.databasePassword } : given;
  if (!settings.databaseUrl) {
    throw new UsageError("No database is set", { hint: "Set COLDTHREAD_DATABASE_URL to a postgres:// URL." });
  }
  const { concurrency } = settings.limits;
  const db = new Database(
    settings,
    { ...settings.limits, connectTimeout: options.connectTimeout },
    2 * concurrency + 2,
  );
  let opened: Promise<Store> | undefined;
  const closeStore = async (): Promise<void> => (await opened?.catch(() => undefined))?.close();
  const copier = new JournalCopier(
    () => context,
    async () => {
      await closeStore();
      if (!closing) opened = undefined;
    },
  );
  db.onJournalled = () => copier.wake();
  const log = options.log ?? SILENT;
  const damage = new DamageRecorder(db, log);
  let closing: Promise<void> | undefined;
  const context: Context = {
    settings,
    author: { actor: options.actor ?? systemUser(), case: options.case },
    log,
    db,
    copier,
    damage,
    batchSlots: pLimit(concurrency),
    async store() {
      if (!settings.store) {
        throw new UsageError("No store is set", {
          hint: "Set COLDTHREAD_STORE to s3://bucket/prefix, az://container/prefix or file:///folder.",
        });
      }
      opened ??= openStore(settings.store, settings.s3, options.env);
      return opened;
    },
    close() {
      closing ??= (async () => {
        await damage.settled();
        await copier.close();
        await closeStore();
        await db.close();
      })();
      return closing;
    },
  };
  return context;
}

/** The same context, acting on the threads of another schema. */
export function inSchema(context: Context, schema: string): Context {
  return { ...context, settings: { ...context.settings, schema, schemas: [schema], schemaIsNamed: true } };
}

function systemUser(): string {
  try {
    return userInfo().username;
  } catch {
    // A container's user often has no name.
    return `uid ${process.getuid?.() ?? "unknown"}`;
  }
}
