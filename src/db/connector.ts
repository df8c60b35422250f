import { existsSync } from "node:fs";
import { userInfo } from "node:os";
import { TLSSocket } from "node:tls";
import pg from "pg";
import { type ColdthreadError, toProblem, UnavailableError, UsageError } from "../base/errors.js";
import type { DatabaseLogin, Settings } from "../settings/settings.js";
import {
  type ConnectionParameters,
  type ConnectionTarget,
  type PasswordSettings,
  passwordFor,
  readParameters,
  tlsAttempts,
  tlsOptions,
} from "./connection-settings.js";
import { explainPostgresError, isTlsFailure, isWrongPassword, sqlState } from "./postgres-errors.js";

export type DatabaseSettings = Pick<Settings, "databaseUrl"> & PasswordSettings;

interface ConnectOptions {
  /** The application's name, unless the URL gives one. */
  name: string;
  /** Milliseconds for each attempt to connect, unless the URL has `connect_timeout`. */
  timeout: number;
  queryTimeout?: number;
}

interface Host {
  /** A name, an address, or a socket's folder. Empty for this machine. */
  name: string;
  address: string;
  port: number;
}

/** How a connection was made. */
interface Login {
  host: Host;
  withTls: boolean;
  password: string | undefined;
}

/** Where Debian, Red Hat and Postgres's own build keep the socket. */
const SOCKET_FOLDERS = ["/var/run/postgresql", "/tmp"];

/** The logins that have worked in this process. If one is refused later, its password is probably being rotated. */
const acceptedLogins = new Set<string>();

/** Opens connections as libpq would: host by host, with TLS and without, and with the password of that moment. */
export class Connector {
  /** Host, port and database name, for messages. */
  readonly server: string;
  readonly target: ConnectionTarget;
  readonly parameters: ConnectionParameters;
  private readonly hosts: Host[];
  private readonly user: string;
  private readonly database: string;
  private readonly logins = new WeakMap<pg.Client, Login>();

  constructor(
    private readonly settings: DatabaseSettings,
    private readonly options: ConnectOptions,
  ) {
    this.parameters = readParameters(settings.databaseUrl ?? "");
    this.hosts = hostsOf(this.parameters);
    this.user = this.parameters.user ?? systemUser();
    this.database = this.parameters.dbname ?? this.user;
    const hosts = this.hosts.map(({ name, address, port }) => `${address || name || "localhost"}:${port}`);
    this.server = `${hosts.join()}/${this.database}`;
    this.target = { hosts: this.hosts, user: this.user, database: this.database };
  }

  /** A connection of the caller's own, to `end` when done. */
  async connect(): Promise<pg.Client> {
    let failure: unknown;
    for (const host of this.hosts) {
      try {
        return await this.requireSessionAttrs(await this.logIn(withDefaultName(host)));
      } catch (error) {
        failure = explainPostgresError(error, this.server);
        if (!toProblem(failure).retryable) break;
      }
    }
    throw failure;
  }

  /** Connects, to find a login that works now. */
  async findLogin(): Promise<Login> {
    const client = await this.connect();
    await client.end();
    return this.logins.get(client) as Login;
  }

  pool(config: Pick<pg.PoolConfig, "max" | "allowExitOnIdle" | "connectionTimeoutMillis" | "onConnect">): pg.Pool {
    const pool = new pg.Pool({ ...config, Client: pooledClientClass(() => this.connect()) });
    // The pool drops an idle connection that breaks, and no work is lost. Without a listener the event would end the
    // process.
    return pool.on("error", () => {});
  }

  private async logIn(host: Host): Promise<pg.Client> {
    const login: DatabaseLogin = { host: host.name, port: host.port, user: this.user, database: this.database };
    const key = JSON.stringify([this.settings.databaseUrl, login]);
    for (let refused: string | undefined; ; ) {
      const password = await passwordFor(this.settings, this.parameters, login, refused);
      try {
        const client = await this.negotiateTls(host, password);
        acceptedLogins.add(key);
        return client;
      } catch (cause) {
        if (!isWrongPassword(cause) || !this.passwordMayChange()) throw cause;
        if (refused === undefined && password !== undefined) refused = password;
        else if (!acceptedLogins.has(key)) throw cause;
        else {
          // A mounted secret follows the server's password with some delay.
          const hint = "If it is being rotated, try again in a minute.";
          throw new UnavailableError(`Postgres at ${this.server} no longer accepts the password`, { hint, cause });
        }
      }
    }
  }

  private passwordMayChange(): boolean {
    const { databasePassword, databasePasswordCommand } = this.settings;
    return !this.parameters.password && Boolean(databasePassword || databasePasswordCommand || !process.env.PGPASSWORD);
  }

  private async negotiateTls(host: Host, password: string | undefined): Promise<pg.Client> {
    const [first = false, second] = (host.address || host.name).startsWith("/") ? [] : tlsAttempts(this.parameters);
    try {
      return await this.connectOnce(host, first, password);
    } catch (error) {
      // libpq also switches TLS on or off after a wrong password, which could send the password in the clear.
      const otherModeMayWork = isTlsFailure(error) || (sqlState(error) === "28000" && !isWrongPassword(error));
      if (second === undefined || !otherModeMayWork) throw error;
      const offersNoTls = /does not support SSL/.test(String(error));
      return this.connectOnce(host, second, password).catch((later: unknown) => {
        const laterErrorSaysMore = offersNoTls || !(isTlsFailure(later) || /pg_hba/.test(String(later)));
        throw laterErrorSaysMore ? later : error;
      });
    }
  }

  private async connectOnce(host: Host, withTls: boolean, password: string | undefined): Promise<pg.Client> {
    const { parameters, options } = this;
    const binding = parameters.channel_binding ?? "prefer";
    const config = {
      host: host.address || host.name,
      port: host.port,
      user: this.user,
      database: this.database,
      options: parameters.options,
      application_name: parameters.application_name ?? options.name,
      ssl: withTls && tlsOptions(parameters, host.name),
      sslnegotiation: withTls && parameters.sslnegotiation === "direct" ? ("direct" as const) : ("postgres" as const),
      enableChannelBinding: withTls && binding !== "disable",
      keepAlive: parameters.keepalives !== "0",
      keepAliveInitialDelayMillis: 1000 * Number(parameters.keepalives_idle ?? 0),
      connectionTimeoutMillis: 1000 * Number(parameters.connect_timeout) || options.timeout,
      statement_timeout: Number(parameters.statement_timeout ?? 0),
      lock_timeout: Number(parameters.lock_timeout ?? 0),
      idle_in_transaction_session_timeout: Number(parameters.idle_in_transaction_session_timeout ?? 0),
      query_timeout: Number(parameters.query_timeout) || options.queryTimeout,
      // The driver calls this only once the server has said how it wants the password.
      password: (): string => {
        if (binding === "require" && !channelBinding.offered) throw this.noChannelBinding();
        if (password) return password;
        throw new UsageError(`Postgres at ${this.server} wants a password`, {
          hint: "Put it in COLDTHREAD_DATABASE_URL or a passfile, or set databasePasswordCommand.",
        });
      },
    };
    // A pool does not listen to a client that it has lent, so a break between two statements would end the process. The
    // client's next statement reports the break.
    const client = new pg.Client(config).on("error", () => {});
    const channelBinding = watchChannelBinding(client);
    try {
      await client.connect();
      if (binding === "require" && !channelBinding.proved) throw this.noChannelBinding();
      this.logins.set(client, { host, withTls, password });
      return client;
    } catch (error) {
      client.connection.stream.destroy();
      throw error;
    }
  }

  private noChannelBinding(): ColdthreadError {
    return new UsageError(`channel_binding is require, and Postgres at ${this.server} does not offer it`, {
      hint: "It needs TLS and a SCRAM password. Set those up, or remove channel_binding.",
    });
  }

  private async requireSessionAttrs(client: pg.Client): Promise<pg.Client> {
    const wanted = this.parameters.target_session_attrs ?? "any";
    if (wanted === "any") return client;
    try {
      const { rows } = await client.query(
        `select array[case when pg_is_in_recovery() then 'standby' else 'primary' end,
          case when current_setting('transaction_read_only')::boolean then 'read-only' else 'read-write' end] as kinds`,
      );
      if (rows[0].kinds.includes(wanted)) return client;
      throw new UnavailableError(`No Postgres at ${this.server} is ${wanted}, as target_session_attrs asks`, {
        hint: "Wait for the failover to finish, or check COLDTHREAD_DATABASE_URL.",
      });
    } catch (error) {
      await client.end();
      throw error;
    }
  }
}

/** node-postgres binds the channel where the server offers to, but never insists on it. */
function watchChannelBinding({ connection }: pg.Client): { offered: boolean; proved: boolean } {
  const watched = { offered: false, proved: false };
  connection.on("authenticationSASL", ({ mechanisms }: { mechanisms: string[] }) => {
    watched.offered = connection.stream instanceof TLSSocket && mechanisms.includes("SCRAM-SHA-256-PLUS");
  });
  // The driver checks the server's proof in this message, and fails the connection if it is wrong.
  connection.on("authenticationSASLFinal", () => {
    watched.proved = watched.offered;
  });
  return watched;
}

/**
 * A pool makes a client and then connects it, but a `pg.Client` can try only once. This class gives the pool a proxy
 * for whichever client `open` connects.
 */
function pooledClientClass(open: () => Promise<pg.Client>): new () => pg.Client {
  function PooledClient(): pg.Client {
    let client = new pg.Client({ ssl: false, sslnegotiation: "postgres" } as pg.ClientConfig);
    const connect = (done: (error?: unknown) => void): void =>
      void open().then((opened) => {
        client = opened;
        done();
      }, done);
    return new Proxy(client, {
      get: (_, key) => (key === "connect" ? connect : Reflect.get(client, key)),
      set: (_, key, value) => Reflect.set(client, key, value),
    });
  }
  return PooledClient as unknown as new () => pg.Client;
}

function hostsOf({ host = "", hostaddr = "", port = "" }: ConnectionParameters): Host[] {
  const [names, addresses, ports] = [host.split(","), hostaddr.split(","), port.split(",")];
  return Array.from({ length: Math.max(names.length, addresses.length) }, (_, at) => ({
    name: names[at] || addresses[at] || "",
    address: addresses[at] ?? "",
    port: Number(ports[ports.length === 1 ? 0 : at] || 5432),
  }));
}

function withDefaultName(host: Host): Host {
  const listensIn = (folder: string): boolean => existsSync(`${folder}/.s.PGSQL.${host.port}`);
  return { ...host, name: host.name || (SOCKET_FOLDERS.find(listensIn) ?? "localhost") };
}

function systemUser(): string {
  try {
    return userInfo().username;
  } catch (cause) {
    throw new UsageError("The database URL names no user", {
      hint: "Write it as postgres://user@host/database.",
      cause,
    });
  }
}

interface ConnectionKind {
  tls: "off" | "unverified" | "verified";
  /** `session` also stands for any proxy that keeps a client on one server connection. */
  pooler: "none" | "session" | "transaction";
}

const POOLER_TEST_ROUNDS = 4;

/** Tests for TLS and a pooler, with two connections of its own. It leaves no state on a pooler's server connections. */
export async function detectConnectionKind(settings: DatabaseSettings, timeout: number): Promise<ConnectionKind> {
  const connector = new Connector(settings, { name: "coldthread", timeout, queryTimeout: timeout });
  const opening = [connector.connect(), connector.connect()] as const;
  try {
    const [one, other] = await Promise.all(opening);
    const { stream } = one.connection;
    const tls = stream instanceof TLSSocket ? (stream.authorized ? "verified" : "unverified") : "off";
    const first = await readBackendPid(one);
    // A pooler makes up the process id that it tells its clients.
    if (first === Reflect.get(one, "processID")) return { tls, pooler: "none" };
    for (let round = 0; round < POOLER_TEST_ROUNDS; round++) {
      if ((await readBackendPid(other)) === first || (await readBackendPid(one)) !== first)
        return { tls, pooler: "transaction" };
    }
    return { tls, pooler: "session" };
  } finally {
    // Closes those that opened. A failure to open has been thrown above.
    await Promise.allSettled(opening.map(async (client) => (await client).end()));
  }
}

async function readBackendPid(client: pg.Client): Promise<number> {
  return (await client.query("select pg_backend_pid() as pid")).rows[0].pid;
}
