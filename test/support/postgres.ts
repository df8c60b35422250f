import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { onCleanup } from "./cleanup.js";
import { ARCHIVER, cloneDatabase, databaseUrl, EMPTY, OWNER, type Template, withClient } from "./cluster.js";
import { requireServer, servers } from "./servers.js";

/** Each call has a connection of its own. Of several statements, the last one's rows are returned. */
type Query = <Row extends pg.QueryResultRow = pg.QueryResultRow>(text: string, values?: unknown[]) => Promise<Row[]>;

export interface TestDatabase {
  name: string;
  /** For coldthread: may create schemas, and read and write the owner's tables, but owns none of them. */
  url: string;
  /** For the application, which owns LangGraph's tables. */
  ownerUrl: string;
  /** The superuser. */
  adminUrl: string;
  /** Runs SQL as the owner. */
  query: Query;
  /** Runs SQL as the superuser. */
  admin: Query;
  drop(): Promise<void>;
}

export interface DatabaseOptions {
  /** The superuser's URL of another server than the shared one, such as one from `startPostgres`. */
  clusterUrl?: string;
  template?: Template;
}

/** An empty database, dropped when the test ends, or the file if it was made in `beforeAll`. */
export async function createDatabase(options: DatabaseOptions = {}): Promise<TestDatabase> {
  const { clusterUrl = servers().postgres.url, template = EMPTY } = options;
  const name = `test_${randomBytes(8).toString("hex")}`;
  await cloneDatabase(clusterUrl, name, template);
  const drop = () => dropDatabase(clusterUrl, name);
  // A server of the test's own takes its databases with it, and may be down by then.
  if (!options.clusterUrl) onCleanup(drop);

  const url = databaseUrl(clusterUrl, name, ARCHIVER);
  const ownerUrl = databaseUrl(clusterUrl, name, OWNER);
  const adminUrl = databaseUrl(clusterUrl, name);
  return { name, url, ownerUrl, adminUrl, query: queryAs(ownerUrl), admin: queryAs(adminUrl), drop };
}

/** The same database and role, through pgbouncer in transaction mode. */
export function throughPgbouncer(url: string): string {
  return Object.assign(new URL(url), { port: requireServer("pgbouncer").port }).href;
}

export type RowDump = Record<"checkpoints" | "checkpoint_blobs" | "checkpoint_writes", string[]>;

/** Every row as Postgres prints it, sorted. Read as the superuser, so that nothing can hide a row. */
export function dumpRows(db: Pick<TestDatabase, "adminUrl">, schema = "public", threadId?: string): Promise<RowDump> {
  return withClient(db.adminUrl, async (client) => {
    const dump = async (table: string) => {
      const { rows } = await client.query<{ line: string }>(
        `SELECT ROW(t.*)::text AS line FROM ${pg.escapeIdentifier(schema)}.${table} t
         WHERE $1::text IS NULL OR thread_id::text = $1`,
        [threadId ?? null],
      );
      return rows.map(({ line }) => line).sort();
    };
    await client.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
    return {
      checkpoints: await dump("checkpoints"),
      checkpoint_blobs: await dump("checkpoint_blobs"),
      checkpoint_writes: await dump("checkpoint_writes"),
    };
  });
}

function queryAs(url: string): Query {
  return (text, values) =>
    withClient(url, async (client) => [await client.query(text, values)].flat().at(-1)?.rows ?? []);
}

function dropDatabase(clusterUrl: string, name: string): Promise<void> {
  return withClient(clusterUrl, async (admin) => {
    // A pool's end() resolves before its sockets close, and cutting one off then raises an uncaught error.
    for (let wait = 0; wait < 20; wait++) {
      const { rowCount } = await admin.query("SELECT FROM pg_stat_activity WHERE datname = $1", [name]);
      if (rowCount === 0) break;
      await sleep(10);
    }
    await admin.query(`DROP DATABASE IF EXISTS ${name} WITH (FORCE)`);
  });
}

/** The name of an English collation. On a server that was built without ICU, another that at least is not the default. */
export async function otherCollation(db: Pick<TestDatabase, "query">): Promise<string> {
  return (await db.query("select from pg_collation where collname = 'en-x-icu'")).length > 0 ? "en-x-icu" : "POSIX";
}
