// The connection pool, its transactions, and quoting for the SQL that runs on them.

import type { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import pg from "pg";
import copyStreams from "pg-copy-streams";
import QueryStream from "pg-query-stream";
import type { Limits } from "../settings/settings.js";
import { type Route, routeTo } from "./connection-settings.js";
import { Connector, type DatabaseSettings } from "./connector.js";
import type { CopyRow } from "./copy.js";
import { CopyMessages, CopyReader } from "./copy-reader.js";
import { explainPostgresError } from "./postgres-errors.js";

/** Runs one statement and returns its rows. */
export interface Sql {
  query<Row = Record<string, unknown>>(text: string, values?: unknown[]): Promise<Row[]>;
  /** Called by whoever adds to the journal, so that the new entries are sealed soon. */
  onJournalled?: (() => void) | undefined;
}

export interface TransactionOptions {
  /** One read-only REPEATABLE READ view. Otherwise READ COMMITTED, whatever the server's default. */
  snapshot?: boolean;
  /** For work on a few threads. Given a hundred ids, the planner would often rather read the whole table. */
  byIndex?: boolean;
  /** Milliseconds; 0 for none. Each defaults to the limit in the settings. */
  lockTimeout?: number;
  statementTimeout?: number;
  /** How long the server lets a frozen process hold this transaction's locks. */
  idleTimeout?: number;
}

const IDLE_TIMEOUT = 30_000;
const CONNECT_TIMEOUT = 15_000;

/** A pool that keeps no session state, so that it works through a pooler in transaction mode. */
export class Database implements Sql {
  /** Host, port and database name, for messages. */
  readonly server: string;
  readonly route: Route;
  /** Called after a statement has added to the journal or, for one in a transaction, once that has ended. */
  onJournalled: (() => void) | undefined;
  private readonly pool: pg.Pool;

  constructor(
    settings: DatabaseSettings,
    private readonly limits: Pick<Limits, "lockTimeout" | "statementTimeout"> & { connectTimeout?: number | undefined },
    connections = 10,
  ) {
    const connector = new Connector(settings, {
      name: "coldthread",
      timeout: limits.connectTimeout ?? CONNECT_TIMEOUT,
    });
    this.server = connector.server;
    this.route = routeTo(connector.target);
    this.pool = connector.pool({ max: connections, allowExitOnIdle: true });
  }

  /** One message, with no timeouts; of several statements, the last one's rows. Read LangGraph's tables in a `transaction` instead. */
  async query<Row = Record<string, unknown>>(text: string, values?: unknown[]): Promise<Row[]> {
    try {
      return [await this.pool.query(text, values)].flat().at(-1)?.rows ?? [];
    } catch (error) {
      throw explainPostgresError(error, this.server);
    }
  }

  /** Commits when `work` returns. If the connection drops during COMMIT, it throws though it may have committed. */
  async transaction<T>(work: (tx: Transaction) => Promise<T>, options: TransactionOptions = {}): Promise<T> {
    const client = await this.pool.connect().catch((error: unknown) => {
      throw explainPostgresError(error, this.server);
    });
    const connectionLost = new AbortController();
    const onError = (error: Error): void => connectionLost.abort(error);
    client.on("error", onError);
    const tx = new Transaction(client, this.server, connectionLost.signal);
    let journalled = false;
    tx.onJournalled = () => {
      journalled = true;
    };
    try {
      await (options.snapshot ? beginSnapshot(tx, this.begin(options)) : tx.query(this.begin(options)));
      const result = await work(tx);
      await tx.query([...tx.checks, "commit"].join("; "));
      return result;
    } catch (error) {
      if (tx.reusable) await tx.query("rollback").catch(onError);
      throw error;
    } finally {
      const keep = tx.reusable && !connectionLost.signal.aborted;
      if (keep) client.off("error", onError);
      client.release(!keep);
      if (journalled) this.onJournalled?.();
    }
  }

  close(): Promise<void> {
    return this.pool.end();
  }

  private begin(options: TransactionOptions): string {
    return `begin isolation level ${options.snapshot ? "repeatable read read only" : "read committed"};
      set local row_security = off;
      set local jit = off;
      ${options.byIndex ? "set local enable_seqscan = off;" : ""}
      set local lock_timeout = ${Math.ceil(options.lockTimeout ?? this.limits.lockTimeout)};
      set local statement_timeout = ${Math.ceil(options.statementTimeout ?? this.limits.statementTimeout)};
      set local idle_in_transaction_session_timeout = ${Math.ceil(options.idleTimeout ?? IDLE_TIMEOUT)}`;
  }
}

const TABLES_IN_REPACK = `select c.oid::regclass::text as name
  from pg_trigger join pg_class c on c.oid = coalesce(pg_partition_root(tgrelid), tgrelid)
  where tgname = 'repack_trigger' and has_schema_privilege(relnamespace, 'usage') and has_table_privilege(c.oid, 'select')`;

/**
 * pg_repack gives every row a new `xmin`, so to a snapshot from before its swap the table lacks rows, or all of them.
 * It waits for transactions that are older than its trigger. A younger one must lock the table before its snapshot.
 */
async function beginSnapshot(tx: Sql, begin: string): Promise<void> {
  const locked = new Set<string>();
  for (let start = begin; ; ) {
    const found = await tx.query<{ name: string }>(`${start}; ${TABLES_IN_REPACK}`);
    if (found.every(({ name }) => locked.has(name))) return;
    for (const { name } of found) locked.add(name);
    start = `rollback; ${begin}; lock table ${[...locked].join(", ")} in access share mode`;
  }
}

/** One open transaction. Its connection must not be used again once `reusable` is false. */
export class Transaction implements Sql {
  reusable = true;
  onJournalled: (() => void) | undefined;
  /** Statements that go in one message with COMMIT, so that no delay comes between. One that fails prevents it. */
  readonly checks: string[] = [];

  constructor(
    private readonly client: pg.PoolClient,
    private readonly server: string,
    /** Aborts when the connection is lost, which a stream in progress would not notice. */
    private readonly lost: AbortSignal,
  ) {}

  /** Of several statements, the last one's rows. */
  async query<Row = Record<string, unknown>>(text: string, values?: unknown[]): Promise<Row[]> {
    try {
      return [await this.client.query(text, values)].flat().at(-1)?.rows ?? [];
    } catch (error) {
      throw explainPostgresError(this.lost.reason ?? error, this.server);
    }
  }

  /** Reads a result through a cursor. */
  stream<Row>(text: string, values: unknown[]): AsyncGenerator<Row> {
    return this.read(() => this.client.query(new QueryStream(text, values, { batchSize: 1000 })));
  }

  /** A query's rows, as binary `COPY` sends them. A row of more than `partsAbove` bytes comes in parts. */
  copyOut(select: string, partsAbove?: number): AsyncGenerator<CopyRow[]> {
    const text = `copy (${select}) to stdout (format binary)`;
    return this.read(() => this.client.query(new CopyReader(text, new CopyMessages(partsAbove))));
  }

  /** Loads one binary `COPY` file into `table (columns)`, and returns the number of rows. */
  async copyIn(target: string, file: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<number> {
    this.reusable = false;
    const sink = this.client.query(copyStreams.from(`copy ${target} from stdin (format binary)`));
    try {
      await pipeline(file, sink, { signal: this.lost });
    } catch (error) {
      throw explainPostgresError(this.lost.reason ?? error, this.server);
    }
    this.reusable = true;
    return sink.rowCount;
  }

  private async *read<Item>(open: () => Readable): AsyncGenerator<Item> {
    this.reusable = false;
    const stream = open();
    const fail = (): void => void stream.emit("error", this.lost.reason);
    // The loop below gets the error. Without a listener, one that comes after the loop would end the process.
    stream.on("error", () => {});
    this.lost.addEventListener("abort", fail);
    try {
      this.lost.throwIfAborted();
      yield* stream;
      this.reusable = true;
    } catch (error) {
      throw explainPostgresError(this.lost.reason ?? error, this.server);
    } finally {
      this.lost.removeEventListener("abort", fail);
    }
  }
}

export const identifier: (name: string) => string = pg.escapeIdentifier;

/** Quotes a value, for statements that take no parameters, such as `COPY`. */
export const literal: (text: string) => string = pg.escapeLiteral;

export function qualified(schema: string, name: string): string {
  return `${identifier(schema)}.${identifier(name)}`;
}

export function identifiers(names: string[]): string {
  return names.map((name) => identifier(name)).join(", ");
}

/** SQL: the value if it is a JSON object, else null. jsonb's functions on objects fail on any other value. */
export function objectOrNull(json: string): string {
  return `case when jsonb_typeof(${json}) = 'object' then ${json} end`;
}

/** The LIKE pattern for texts that begin with exactly this. */
export function likePrefix(prefix: string): string {
  return `${prefix.replace(/[\\%_]/g, "\\$&")}%`;
}

/** Leaves out ids with a NUL: no row has one, and asking Postgres for one would be an error. */
export function storableIds(ids: string[]): string[] {
  return ids.filter((id) => !id.includes("\0"));
}

const UUID_DIGITS = /^[0-9a-f]{4}(-?[0-9a-f]{4}){7}$/i;

/** A uuid as Postgres prints it, for any spelling that a `uuid` column accepts. Null for any other text. */
export function asUuid(text: string): string | null {
  const digits = text.replace(/^\{(.*)\}$/, "$1");
  if (!UUID_DIGITS.test(digits)) return null;
  return digits
    .toLowerCase()
    .replaceAll("-", "")
    .replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/** Every age is measured on the database's clock, so that workers cannot disagree. */
export async function databaseTime(sql: Sql): Promise<Date> {
  const [row] = await sql.query<{ now: Date }>("select statement_timestamp() as now");
  return row?.now ?? new Date();
}
