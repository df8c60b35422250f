import { randomBytes } from "node:crypto";
import { once } from "node:events";
import type { PgPool, PgQueryable, PostgresConnectionOptions, QueueBaseOptions } from "bullmq";
import type pg from "pg";
import { ColdthreadError, UsageError } from "../base/errors.js";
import { Connector, type DatabaseSettings } from "../db/connector.js";
import { identifier } from "../db/database.js";
import { explainPostgresError } from "../db/postgres-errors.js";
import { type Backend, bullmq, CONNECT_TIMEOUT, withTimeout } from "./backend.js";

/**
 * Where BullMQ keeps its tables in Postgres. It makes them itself, so the role must be able to create in the schema.
 */
export const QUEUE_SCHEMA = "coldthread_queue";

/** Each of a worker's five queues listens on one, and they share the rest. */
const CONNECTIONS = 9;
const NOTIFY_WITHIN = 2000;
/** `checkPostgres` checks the version. On Postgres 13, BullMQ's check prints plain text among the JSON logs. */
const SKIP_VERSION_CHECK = { skipVersionCheck: true };

/** BullMQ's own start-up check looks in its default schema, and would remember an outage for good. */
class PreparedConnection extends bullmq.PostgresConnection {
  override readonly schema = QUEUE_SCHEMA;
  override async waitUntilReady(): Promise<void> {}
}

/** `variable` is the setting that gave the URL. */
export function postgresBackend(settings: DatabaseSettings, variable: string): Backend {
  const options = { name: "coldthread-queue", timeout: CONNECT_TIMEOUT };
  const checker = new Connector(settings, { ...options, queryTimeout: 60_000 });
  const { server } = checker;
  // Session settings would leak to a pooler's other clients, so this pool is used only after the check for one.
  const pool = new Connector(settings, options).pool({
    max: CONNECTIONS,
    connectionTimeoutMillis: CONNECT_TIMEOUT,
    onConnect: (client) =>
      client.query(
        `set search_path = ${QUEUE_SCHEMA}; set default_transaction_isolation = 'read committed'; set jit = off`,
      ),
  });
  pool.setMaxListeners(0);

  const backend: Backend = {
    kind: "postgres",
    server,
    connection: pool,
    factory(name, options, { withBlockingConnection } = {}) {
      const connection = new PreparedConnection(pool as PgPool);
      const listenerName = withBlockingConnection ? name : undefined;
      return new bullmq.PostgresQueueBackend(
        connection,
        name,
        options as QueueBaseOptions<PostgresConnectionOptions>,
        true,
        listenerName,
      );
    },
    check: () => withClient(checker, (client) => checkPostgres(client, checker)).then(() => []),
    prepare: () =>
      withTimeout(
        backend,
        withClient(checker, async (client) => {
          if (!(await checkPostgres(client, checker))) await migrate(client);
        }),
        60_000,
      ),
    explain(error) {
      const explained = explainPostgresError(error, server);
      if (!(explained instanceof ColdthreadError)) return error;
      return Object.assign(explained, { hint: explained.hint?.replace("COLDTHREAD_DATABASE_URL", variable) });
    },
    close: () => pool.end(),
  };
  return backend;
}

/** What an administrator runs so that the role can make BullMQ's tables, and nothing outside their schema. */
export function queueSchemaSql(role: string): string[] {
  return [
    `create schema if not exists ${QUEUE_SCHEMA};`,
    `grant usage, create on schema ${QUEUE_SCHEMA} to ${identifier(role)};`,
  ];
}

async function withClient<T>(connector: Connector, work: (client: pg.Client) => Promise<T>): Promise<T> {
  const client = await connector.connect();
  try {
    return await work(client);
  } finally {
    await client.end();
  }
}

/** Throws if the queue cannot live here. Returns whether its tables are up to date. */
async function checkPostgres(client: pg.Client, connector: Connector): Promise<boolean> {
  const { server } = connector;
  const { rows } = await client.query(
    `select pg_backend_pid() as pid, current_user as role,
        current_setting('server_version_num')::int / 10000 as major,
        exists (select from pg_tables where schemaname = $1 and tablename = 'migration') as started,
        (select pg_get_userbyid(relowner) from pg_class c join pg_namespace n on n.oid = relnamespace
          where nspname = $1 and relname = 'migration'
            and not (has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))) as stranger,
        coalesce((select has_schema_privilege(oid, 'create') from pg_namespace where nspname = $1),
          has_database_privilege(current_database(), 'create')) as "mayCreate"`,
    [QUEUE_SCHEMA],
  );
  const { pid, role, major, started, stranger: otherOwner, mayCreate } = rows[0];
  if (major < bullmq.MINIMUM_POSTGRES_VERSION) {
    throw new UsageError(
      `The queue needs Postgres ${bullmq.MINIMUM_POSTGRES_VERSION} or later, and ${server} is ${major}`,
      {
        hint: "Upgrade it, or set COLDTHREAD_QUEUE_URL to a newer Postgres or to Redis.",
      },
    );
  }
  // A pooler tells its clients a process id of its own making.
  if (pid !== Reflect.get(client, "processID") && !(await receivesNotifications(client, connector))) {
    throw new UsageError(
      `The queue needs LISTEN, which does not work at ${server}: it is a pooler in transaction mode`,
      {
        hint: "Set COLDTHREAD_QUEUE_URL to a direct postgres:// URL, or to a redis:// one.",
      },
    );
  }
  if (otherOwner && otherOwner !== role) {
    throw new UsageError(`The queue's tables at ${server} belong to ${otherOwner}, and ${role} may not use them`, {
      hint: "Set COLDTHREAD_QUEUE_URL to a URL with that role, so that one role uses the queue.",
    });
  }
  const version = started
    ? await bullmq.assertSchemaCompatibility(client as PgQueryable, QUEUE_SCHEMA, SKIP_VERSION_CHECK)
    : 0;
  if (version >= bullmq.LATEST_SCHEMA_VERSION) return true;
  if (mayCreate) return false;
  throw new UsageError(`The role ${role} may not create the queue's tables at ${server}`, {
    hint: `Have a DBA run: ${queueSchemaSql(role).join(" ")}`,
  });
}

async function receivesNotifications(listener: pg.Client, connector: Connector): Promise<boolean> {
  const channel = `coldthread_probe_${randomBytes(8).toString("hex")}`;
  return withClient(connector, async (sender) => {
    await listener.query(`listen ${channel}`);
    // Only the timeout counts as a no: a broken connection also fails the `unlisten`, which throws.
    const heard = once(listener, "notification", { signal: AbortSignal.timeout(NOTIFY_WITHIN) }).then(
      () => true,
      () => false,
    );
    await sender.query(`notify ${channel}`);
    return heard.finally(() => listener.query(`unlisten ${channel}`));
  });
}

/** BullMQ holds an advisory lock while it migrates, so processes that start together take turns. */
async function migrate(client: pg.Client): Promise<void> {
  await client.query("set default_transaction_isolation = 'read committed'");
  const { rowCount: hasSchema } = await client.query("select from pg_namespace where nspname = $1", [QUEUE_SCHEMA]);
  // IF NOT EXISTS would still ask for CREATE on the database, which a DBA may have kept back.
  const query = (text: string, values?: unknown[]): Promise<unknown> =>
    client.query(hasSchema && text.startsWith("CREATE SCHEMA") ? "select" : text, values);
  await bullmq.runMigrations({ query } as PgQueryable, QUEUE_SCHEMA, SKIP_VERSION_CHECK);
}
