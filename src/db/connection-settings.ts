// What libpq would read to connect: the URL, the service file, `PG*` variables, TLS files and the password.

import { exec } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { isIP } from "node:net";
import { homedir, hostname } from "node:os";
import { join } from "node:path";
import { type ConnectionOptions, checkServerIdentity, type SecureVersion } from "node:tls";
import { LRUCache } from "lru-cache";
import { toProblem, UnavailableError, UsageError } from "../base/errors.js";
import { printable } from "../base/text.js";
import type { DatabaseLogin, Settings } from "../settings/settings.js";

/** Each libpq parameter that is supported, and the environment variable that is its default. */
const VARIABLES = {
  host: "PGHOST",
  hostaddr: "PGHOSTADDR",
  port: "PGPORT",
  dbname: "PGDATABASE",
  user: "PGUSER",
  password: null,
  passfile: "PGPASSFILE",
  service: "PGSERVICE",
  options: "PGOPTIONS",
  application_name: null,
  connect_timeout: "PGCONNECT_TIMEOUT",
  keepalives: null,
  keepalives_idle: null,
  target_session_attrs: "PGTARGETSESSIONATTRS",
  channel_binding: "PGCHANNELBINDING",
  sslmode: "PGSSLMODE",
  sslnegotiation: "PGSSLNEGOTIATION",
  sslrootcert: "PGSSLROOTCERT",
  sslcrl: "PGSSLCRL",
  sslcert: "PGSSLCERT",
  sslkey: "PGSSLKEY",
  sslpassword: null,
  ssl_min_protocol_version: "PGSSLMINPROTOCOLVERSION",
  ssl_max_protocol_version: "PGSSLMAXPROTOCOLVERSION",
  // These are node-postgres's own.
  statement_timeout: null,
  lock_timeout: null,
  idle_in_transaction_session_timeout: null,
  query_timeout: null,
} as const;

export type ConnectionParameters = Partial<Record<keyof typeof VARIABLES, string>>;

const TLS_VERSIONS = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
const ALLOWED_VALUES: Partial<Record<string, string[]>> = {
  sslmode: ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"],
  sslnegotiation: ["postgres", "direct"],
  channel_binding: ["disable", "prefer", "require"],
  target_session_attrs: ["any", "read-write", "read-only", "primary", "standby"],
  ssl_min_protocol_version: TLS_VERSIONS,
  ssl_max_protocol_version: TLS_VERSIONS,
};
const NUMERIC_PARAMETER = /_timeout$|^keepalives/;

/** Parameters that coldthread cannot apply, each with its variable and the values that ask for nothing. */
const UNSUPPORTED: Record<string, [variable: string, ...acceptedValues: string[]]> = {
  gssencmode: ["PGGSSENCMODE", "disable", "prefer"],
  load_balance_hosts: ["PGLOADBALANCEHOSTS", "disable"],
  require_auth: ["PGREQUIREAUTH"],
  requirepeer: ["PGREQUIREPEER"],
  requiressl: ["PGREQUIRESSL", "0"],
  sslcertmode: ["PGSSLCERTMODE", "allow"],
  sslcrldir: ["PGSSLCRLDIR"],
  sslsni: ["PGSSLSNI", "1"],
};

/** Tuning that is safe to ignore. libpq too ignores most of it on a system that lacks it. */
const IGNORED = [
  ...["keepalives_interval", "keepalives_count", "tcp_user_timeout", "sslcompression", "krbsrvname", "gsslib"],
  ...["client_encoding", "fallback_application_name", "uselibpqcompat"],
];

/** As in libpq, a password may hold a bare `?` or `#`, and there may be several hosts. */
const URL_PARTS = /^postgres(?:ql)?:\/\/(?:([^/@]*(?:@[^/?]*)?)@)?([^/?]*)(?:\/([^?]*))?(?:\?(.*))?$/is;
const SSL_ON = /^ssl=(true|1)$/;
const HOST_AND_PORT = /^(?:\[([^\]]+)\]|([^:[\]]*))(?::(\d*))?$/;

/**
 * Reads a URL as psql does: what it leaves out comes from its service, then from the `PG*` variables. Refuses whatever
 * would not be honoured. No error repeats a value, which may be part of a password.
 */
export function readParameters(url: string, env: NodeJS.ProcessEnv = process.env): ConnectionParameters {
  const fromUrl = parseUrl(url);
  const service = fromUrl.service ?? env.PGSERVICE;
  const given = { ...(service ? readService(service, env) : {}), ...fromUrl };
  const parameters = { ...readVariables(env), ...given };
  for (const [name, value] of Object.entries(parameters)) {
    checkParameter(name, value, name in given ? undefined : variableOf(name));
  }
  return parameters;
}

function parseUrl(url: string): Record<string, string> {
  const [matched, userInfo = "", hostList = "", dbname = "", query = ""] = URL_PARTS.exec(url) ?? [];
  const hosts = hostList.split(",").map((each) => HOST_AND_PORT.exec(each) ?? []);
  if (!matched || hosts.some((parts) => parts.length === 0)) throw malformedUrl();
  const [user = "", password = ""] = splitOnce(userInfo, ":");
  const pairs = query.split("&");
  const entries = [
    // Other drivers' `ssl=true` comes first, so that it never weakens an `sslmode`.
    ["sslmode", pairs.some((pair) => SSL_ON.test(pair)) ? "require" : ""],
    ["user", user],
    ["password", password],
    ["host", hosts.map(([, bracketed, plain]) => bracketed ?? plain).join()],
    ["port", hosts.some((parts) => parts[3]) ? hosts.map((parts) => parts[3]).join() : ""],
    ["dbname", dbname],
    ...pairs.filter((pair) => !SSL_ON.test(pair)).map((pair) => toLibpqParameter(...splitOnce(pair, "="))),
  ];
  return Object.fromEntries(entries.filter(([, value]) => value).map((pair) => pair.map(percentDecode)));
}

/** Other drivers' spellings, for a URL that the application uses too. */
function toLibpqParameter(name: string, value: string): [string, string] {
  if (name === "sslmode" && value === "no-verify") return [name, "require"];
  return [name, name === "options" ? value.replace(/(?<=-c)\+|\+(?=-)/g, " ") : value];
}

function splitOnce(text: string, separator: string): [string, string] {
  const at = text.indexOf(separator);
  return at < 0 ? [text, ""] : [text.slice(0, at), text.slice(at + 1)];
}

function percentDecode(text: string): string {
  return text.replace(/(%[0-9a-f]{2})+/gi, (run) => Buffer.from(run.replaceAll("%", ""), "hex").toString());
}

function readService(service: string, env: NodeJS.ProcessEnv): Record<string, string> {
  const userFile = env.PGSERVICEFILE || join(homedir(), ".pg_service.conf");
  const files = [userFile, ...(env.PGSYSCONFDIR ? [join(env.PGSYSCONFDIR, "pg_service.conf")] : [])];
  for (const file of files.filter(existsSync)) {
    const sections = readNamedFile(file).split(/^[ \t]*\[/m);
    const lines = sections.find((section) => section.startsWith(`${service}]`))?.split("\n");
    const pairs = lines?.slice(1).map((line) => splitOnce(line.trim(), "="));
    if (pairs) return Object.fromEntries(pairs.filter(([name, value]) => value && !name.startsWith("#")));
  }
  throw new UsageError(`The database service is not defined in ${files.join(" or ")}`, {
    hint: "Check service in the URL, PGSERVICE and PGSERVICEFILE.",
  });
}

function readVariables(env: NodeJS.ProcessEnv): Record<string, string> {
  const names = [...Object.keys(VARIABLES), ...Object.keys(UNSUPPORTED)];
  return Object.fromEntries(names.map((name) => [name, env[variableOf(name) ?? ""]]).filter(([, value]) => value));
}

function variableOf(name: string): string | undefined {
  return VARIABLES[name as keyof ConnectionParameters] ?? UNSUPPORTED[name]?.[0];
}

/** `variable` is where the value came from, if not from the URL or its service. */
function checkParameter(name: string, value: string, variable: string | undefined): void {
  if (IGNORED.includes(name)) return;
  if (!/^\w{1,40}$/.test(name)) throw malformedUrl();
  const subject = variable ?? `${name} in the database URL`;
  if (!Object.hasOwn(VARIABLES, name)) {
    if (Object.hasOwn(UNSUPPORTED, name) && UNSUPPORTED[name]?.includes(value, 1)) return;
    throw new UsageError(`coldthread cannot honour ${subject}`, {
      hint: "Remove it, or check its spelling. docs/database-and-storage.md lists the parameters.",
    });
  }
  const choices = ALLOWED_VALUES[name];
  if (choices && !choices.includes(value)) {
    throw new UsageError(`${subject} must be one of ${choices.join(", ")}`, { hint: "Write one of those." });
  }
  const isPort = (port: string): boolean => /^\d*$/.test(port) && Number(port) < 65_536;
  if (name === "port" ? !value.split(",").every(isPort) : NUMERIC_PARAMETER.test(name) && !/^\d{1,9}$/.test(value)) {
    throw new UsageError(`${subject} is not a number that fits`, { hint: "Write digits only." });
  }
}

function malformedUrl(): UsageError {
  return new UsageError("The database URL cannot be used", {
    hint: "Write it as postgres://user:password@host:5432/database, with special characters percent-encoded.",
  });
}

/** Reads a file that the URL or a `PG*` variable names. */
function readNamedFile(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch (cause) {
    throw new UsageError(`The database URL cannot be used: it names a file that cannot be read (${path})`, {
      hint: "Check the path, in the URL or its PG* variable, and that this user may read the file.",
      cause,
    });
  }
}

/** Whether each attempt at one host uses TLS, in the order that libpq makes them. */
export function tlsAttempts(parameters: ConnectionParameters): boolean[] {
  const mode = sslModeOf(parameters);
  if (mode === "disable") return [false];
  if (mode === "allow") return [false, true];
  return mode === "prefer" ? [true, false] : [true];
}

/** Reads the files anew for each connection, so that a renewed certificate is used. */
export function tlsOptions(parameters: ConnectionParameters, host: string): ConnectionOptions {
  const { sslrootcert, sslcrl, sslcert, sslkey } = parameters;
  const mode = sslModeOf(parameters);
  const ca = sslrootcert === "system" ? undefined : readTlsFile(sslrootcert, "root.crt");
  const cert = readTlsFile(sslcert, "postgresql.crt");
  // A public authority signs for anyone, so it proves nothing unless the name is checked too.
  const checksName = mode === "verify-full" || (mode === "verify-ca" && ca === undefined);
  return {
    ca,
    cert,
    key: cert && readTlsFile(sslkey, "postgresql.key"),
    passphrase: parameters.sslpassword,
    crl: readTlsFile(sslcrl, "root.crl"),
    minVersion: parameters.ssl_min_protocol_version as SecureVersion | undefined,
    maxVersion: parameters.ssl_max_protocol_version as SecureVersion | undefined,
    servername: isIP(host) ? undefined : host,
    rejectUnauthorized: checksName || ca !== undefined,
    checkServerIdentity: (_, certificate) => (checksName ? checkServerIdentity(host, certificate) : undefined),
  };
}

/** What makes libpq check a server's certificate as `tlsOptions` does. */
export function libpqSslMode(parameters: ConnectionParameters): { sslmode: string; usesNodeAuthorities: boolean } {
  const { ca, rejectUnauthorized } = tlsOptions(parameters, "");
  if (!rejectUnauthorized) return { sslmode: "require", usesNodeAuthorities: false };
  const checksName = ca === undefined || sslModeOf(parameters) === "verify-full";
  return { sslmode: checksName ? "verify-full" : "verify-ca", usesNodeAuthorities: ca === undefined };
}

/** libpq's default is `prefer`. Whoever names a certificate expects TLS, so then there is no falling back. */
function sslModeOf({ sslmode, sslrootcert, sslcert, sslnegotiation }: ConnectionParameters): string {
  if (sslrootcert === "system") return "verify-full";
  const expectsTls = sslrootcert || sslcert || sslnegotiation === "direct";
  return sslmode ?? (expectsTls ? "require" : "prefer");
}

/** A file that the parameters name must exist. libpq's default one need not. */
function readTlsFile(named: string | undefined, defaultName: string): string | undefined {
  const path = named ?? join(homedir(), ".postgresql", defaultName);
  return named || existsSync(path) ? readNamedFile(path) : undefined;
}

export type PasswordSettings = Pick<Settings, "databasePassword" | "databasePasswordCommand">;

const PASSWORD_TIMEOUT = 30_000;
/**
 * A cloud's password command takes a second, and a process opens dozens of connections. Its tokens last 15 minutes or
 * more.
 */
const REUSE_PASSWORD_FOR = 60_000;

/** What each command printed, for all the pools of this process. */
const commandPasswords = new LRUCache<string, Promise<string>>({ max: 100, ttl: REUSE_PASSWORD_FOR });

/** The password for a new connection. `refused` is one that the server has just turned down, and is not reused. */
export async function passwordFor(
  settings: PasswordSettings,
  parameters: ConnectionParameters,
  login: DatabaseLogin,
  refused?: string,
): Promise<string | undefined> {
  const { databasePassword, databasePasswordCommand } = settings;
  if (parameters.password) return parameters.password;
  if (databasePassword) return passwordFromFunction(databasePassword, login);
  if (databasePasswordCommand) return passwordFromCommand(databasePasswordCommand, login, refused);
  return process.env.PGPASSWORD || passwordFromPassfile(parameters.passfile, login);
}

async function passwordFromFunction(
  getPassword: NonNullable<Settings["databasePassword"]>,
  login: DatabaseLogin,
): Promise<string> {
  let timer: NodeJS.Timeout | undefined;
  const timedOut = new Promise<never>((_, reject) => {
    timer = setTimeout(() => reject(new Error(`no answer in ${PASSWORD_TIMEOUT / 1000} s`)), PASSWORD_TIMEOUT);
  });
  try {
    return await Promise.race([getPassword(login), timedOut]);
  } catch (cause) {
    throw new UnavailableError(`databasePassword failed: ${lastLine(toProblem(cause).message)}`, {
      hint: "Try again, or check that function.",
      cause,
    });
  } finally {
    clearTimeout(timer);
  }
}

async function passwordFromCommand(
  command: string,
  login: DatabaseLogin,
  refused: string | undefined,
): Promise<string> {
  const key = JSON.stringify([command, login]);
  const last = commandPasswords.get(key);
  if (last && (await last) !== refused) return last;
  // Of several connections that were refused together, the first runs the command for all.
  const newest = commandPasswords.get(key);
  if (newest && newest !== last) return newest;
  const password = runPasswordCommand(command, login);
  commandPasswords.set(key, password);
  // The caller gets the error, and the next connection runs the command again.
  password.catch(() => commandPasswords.delete(key));
  return password;
}

/** No error quotes the command or its standard output, since either may hold a secret. */
function runPasswordCommand(command: string, { host, port, user, database }: DatabaseLogin): Promise<string> {
  const env = { ...process.env, PGHOST: host, PGPORT: String(port), PGUSER: user, PGDATABASE: database };
  return new Promise((resolve, reject) => {
    const child = exec(command, { env, timeout: PASSWORD_TIMEOUT, killSignal: "SIGKILL" }, (error, stdout, stderr) => {
      const password = stdout.replace(/[\r\n]+$/, "");
      if (!error && password) return resolve(password);
      const how = !error
        ? "printed nothing"
        : error.killed
          ? "did not finish"
          : `failed (${error.code ?? error.signal})`;
      // The shell answers 126 or 127 for a program that it cannot run.
      const ErrorClass = error?.code === 126 || error?.code === 127 ? UsageError : UnavailableError;
      const errorLine = lastLine(stderr);
      const hint = "Run databasePasswordCommand by hand, as the same user.";
      reject(new ErrorClass(`The database's password command ${how}${errorLine && `: ${errorLine}`}`, { hint }));
    });
    child.stdin?.end();
  });
}

/** libpq's format. Unlike libpq, this reads a file that a group may read: a mounted secret is often one. */
function passwordFromPassfile(
  named: string | undefined,
  { host, port, database, user }: DatabaseLogin,
): string | undefined {
  const path = named ?? join(homedir(), ".pgpass");
  if (!existsSync(path)) return undefined;
  const wanted = [host.startsWith("/") ? [host, "localhost"] : [host], [String(port)], [database], [user]];
  const unescaped = (field: string): string => field.replace(/\\(.)/g, "$1");
  for (const line of readNamedFile(path).split(/\r?\n/)) {
    const fields = [...`${line}:`.matchAll(/((?:\\.|[^:\\])*):/gy)].map(([, field = ""]) => field);
    const matches = wanted.every((names, at) => fields[at] === "*" || names.includes(unescaped(fields[at] ?? "")));
    if (matches && fields[4]) return unescaped(fields[4]);
  }
  return undefined;
}

function lastLine(text: string): string {
  return printable(text.trim().split("\n").at(-1) ?? "").slice(0, 200);
}

/** Where a URL leads, as far as the client can tell. */
export interface ConnectionTarget {
  hosts: { name: string; port: number }[];
  user: string;
  database: string;
}

interface Machine {
  name: string;
  /** Linux's id for this boot, which the containers of one host share. Empty elsewhere. */
  boot: string;
  /** In a Kubernetes pod, the domain of its namespace's services. */
  serviceDomain: string | undefined;
}

/** How this process reaches its database. */
export interface Route {
  /** Hosts, ports and the database's name. */
  address: string;
  user: string;
  /** Both are empty unless the address is local, so that it leads somewhere else from another machine. */
  machine: string;
  boot: string;
}

/**
 * Hosts that mean something else on each machine: a socket, a name with no domain, loopback, and Docker's own
 * addresses.
 */
const MACHINE_RELATIVE_HOST =
  /^(\/.*|[^.:]*|127\..*|0\.0\.0\.0|::1?|172\.17\..*|.*\.(localhost|localdomain|docker\.internal))$/;
const FILE_UNAVAILABLE = /^(ENOENT|ENOTDIR|EISDIR|EACCES|EPERM|ERR_ACCESS_DENIED)$/;
const SHORT_NAME = /^(?!localhost$)[a-z][\w-]*$/;

/** In Kubernetes a service's short name gets its namespace's domain, so that every pod reports the same address. */
export function routeTo({ hosts, user, database }: ConnectionTarget, machine: Machine = thisMachine()): Route {
  const named = hosts.map(({ name, port }) => {
    const host = name.toLowerCase() || "localhost";
    return { host: machine.serviceDomain && SHORT_NAME.test(host) ? `${host}.${machine.serviceDomain}` : host, port };
  });
  const address = `${named.map(({ host, port }) => `${host}:${port}`).join()}/${database}`;
  const isLocal = named.some(({ host }) => MACHINE_RELATIVE_HOST.test(host));
  return { address, user, machine: isLocal ? machine.name : "", boot: isLocal ? machine.boot : "" };
}

function thisMachine(): Machine {
  return {
    name: hostname(),
    boot: readSystemFile("/proc/sys/kernel/random/boot_id").trim(),
    serviceDomain: /^search\s+(\S+\.svc\.\S+)/m.exec(readSystemFile("/etc/resolv.conf"))?.[1],
  };
}

/** Empty on a system that lacks the file, or hides it from this process. */
function readSystemFile(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch (error) {
    if (FILE_UNAVAILABLE.test((error as NodeJS.ErrnoException).code ?? "")) return "";
    throw error;
  }
}
