import type { LimitFunction } from "p-limit";
import { toProblem, UsageError } from "../base/errors.js";
import { sleep } from "../base/retry.js";
import { quoted } from "../base/text.js";
import type { ArchiveRecord } from "../catalog/archives.js";
import { type Author, appendJournal } from "../catalog/journal.js";
import { catalogVersion } from "../catalog/migrate.js";
import { knownSchemas } from "../catalog/threads.js";
import type { Database, Sql, TransactionOptions } from "../db/database.js";
import { MINUTE, SECOND } from "../settings/duration.js";
import { isPattern, matchesPattern } from "../settings/patterns.js";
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
  damage: DamageRecorder;
  /** Copies its last journal entries to the store first, waiting a few seconds at most. */
  close(): Promise<void>;
}

/** The same context, acting on the threads of another schema. */
export function inSchema(context: Context, schema: string): Context {
  return { ...context, settings: { ...context.settings, schema, schemas: [schema], schemaIsNamed: true } };
}

type Scope = { db: Sql; settings: Pick<Settings, "schemas"> };

/** The schemas that a sweep covers: those that are named, and those with LangGraph's tables that a pattern matches. */
export function sweptSchemas({ db, settings }: Scope, entries = settings.schemas): Promise<string[]> {
  return resolve(entries, () => schemasWithCheckpoints(db));
}

/** Likewise, but a pattern also matches a schema of which only archives are left. */
export function schemasOf({ db, settings }: Scope, entries = settings.schemas): Promise<string[]> {
  return resolve(entries, async () => [
    ...(await schemasWithCheckpoints(db)),
    ...((await catalogVersion(db)) > 0 ? await knownSchemas(db) : []),
  ]);
}

async function resolve(entries: string[], candidates: () => Promise<string[]>): Promise<string[]> {
  const existing = entries.some(isPattern) ? (await candidates()).sort() : [];
  const schemas = entries.flatMap((entry) =>
    isPattern(entry) ? existing.filter((name) => matchesPattern(entry, name)) : entry,
  );
  if (schemas.length > 0 || entries.length === 0) return [...new Set(schemas)];
  throw new UsageError(`No schema with LangGraph's tables matches ${entries.map(quoted).join(" or ")}`, {
    hint: "Check `schemas` in the settings; names are case-sensitive.",
  });
}

export async function schemasWithCheckpoints(sql: Sql, { readable = false } = {}): Promise<string[]> {
  const rows = await sql.query<{ name: string }>(
    `select nspname as name from pg_class c join pg_namespace n on n.oid = relnamespace
     where relname = 'checkpoints' and relkind in ('r', 'p', 'v', 'm', 'f') and relpersistence <> 't'
       and (not $1 or has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))`,
    [readable],
  );
  return rows.map(({ name }) => name);
}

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

/** A reader may hold the pool's last connection, or a lock that the mark needs, until it has failed. */
const READERS_WAIT = SECOND;

/** Marks archives that a reader found damaged. It has transactions of its own, since the reader's will roll back. */
export class DamageRecorder {
  private readonly writing = new Set<Promise<void>>();

  constructor(
    private readonly db: Database,
    private readonly log: Log,
  ) {}

  /** Never throws. If it returns before the mark is written, that goes on in the background. */
  async record(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const written = new AbortController();
    const writing = this.mark(author, archive, damage)
      .catch((error: unknown) => {
        this.log.warn({ error: toProblem(error).message }, "An archive is damaged, and could not be marked so");
      })
      .finally(() => {
        this.writing.delete(writing);
        written.abort();
      });
    this.writing.add(writing);
    await sleep(READERS_WAIT, written.signal);
  }

  async settled(): Promise<void> {
    await Promise.all(this.writing);
  }

  /** No row matches an upload that was never committed, nor an archive that has been erased or moved meanwhile. */
  private mark(author: Author, archive: ArchiveRecord, damage: string): Promise<void> {
    const { schema, threadId, generation, key, versionId } = archive;
    return this.db.transaction(
      async (tx) => {
        const marked = await tx.query(
          `update coldthread.archives set damage = $3, checked_at = now()
            where key = $1 and version_id is not distinct from $2 and damage is null returning 1`,
          [key, versionId, damage],
        );
        if (marked.length === 0) return;
        await appendJournal(tx, author, [{ action: "damage", thread: { schema, threadId }, details: { generation } }]);
      },
      { lockTimeout: MINUTE },
    );
  }
}
