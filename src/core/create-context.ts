import { userInfo } from "node:os";
import pLimit from "p-limit";
import { UsageError } from "../base/errors.js";
import type { Author } from "../catalog/journal.js";
import { Database } from "../db/database.js";
import type { Settings } from "../settings/settings.js";
import { STORE_FORMS } from "../settings/wording.js";
import { openStore } from "../store/open.js";
import type { Store } from "../store/store.js";
import type { Context, Log } from "./context.js";
import { JournalCopier } from "./journal.js";
import { DamageRecorder } from "./read-archive.js";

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
  // A store that failed to open has nothing to close, and its error went to the caller of `store()`.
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
          hint: `Set COLDTHREAD_STORE to ${STORE_FORMS}.`,
        });
      }
      opened ??= openStore(settings.store, settings.s3, options.env, log);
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

function systemUser(): string {
  try {
    return userInfo().username;
  } catch (error) {
    // A container's user often has no entry in /etc/passwd.
    if ((error as NodeJS.ErrnoException).code !== "ERR_SYSTEM_ERROR") throw error;
    return `uid ${process.getuid?.() ?? "unknown"}`;
  }
}
