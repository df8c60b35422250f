import { existsSync, readFileSync } from "node:fs";
import { isIP } from "node:net";
import { homedir, hostname } from "node:os";
import { join } from "node:path";
import { type ConnectionOptions, checkServerIdentity, type SecureVersion } from "node:tls";
import { UsageError } from "../base/errors.js";

/** Each libpq parameter that is honoured, and the variable that stands in for it. */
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

export type Parameters = Partial<Record<keyof typeof VARIABLES, string>>;

const TLS_VERSIONS = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
const CHOICES: Partial<Record<string, string[]>> = {
  sslmode: ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"],
  sslnegotiation: ["postgres", "direct"],
  channel_binding: ["disable", "prefer", "require"],
  target_session_attrs: ["any", "read-write", "read-only", "primary", "standby"],
  ssl_min_protocol_version: TLS_VERSIONS,
  ssl_max_protocol_version: TLS_VERSIONS,
};
const NUMBERS = /_timeout$|^keepalives/;

/** What coldthread cannot do, each with its variable and the values that ask for nothing. */
const NOT_HONOURED: Record<string, [variable: string, ...harmless: string[]]> = {
  gssencmode: ["PGGSSENCMODE", "disable", "prefer"],
  load_balance_hosts: ["PGLOADBALANCEHOSTS", "disable"],
  require_auth: ["PGREQUIREAUTH"],
  requirepeer: ["PGREQUIREPEER"],
  requiressl: ["PGREQUIRESSL", "0"],
  sslcertmode: ["PGSSLCERTMODE", "allow"],
  sslcrldir: ["PGSSLCRLDIR"],
  sslsni: ["PGSSLSNI", "1"],
};

/** Tuning that promises nothing. libpq too ignores most of it on a system that lacks it. */
const WITHOUT_EFFECT = [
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
export function readParameters(url: string, env: NodeJS.ProcessEnv = process.env): Parameters {
  const own = parseUrl(url);
  const service = own.service ?? env.PGSERVICE;
  const given = { ...(service ? readService(service, env) : {}), ...own };
  const parameters = { ...fromVariables(env), ...given };
  for (const [name, value] of Object.entries(parameters)) {
    check(name, value, name in given ? undefined : variableOf(name));
  }
  return parameters;
}

function parseUrl(url: string): Record<string, string> {
  const [matched, userInfo = "", hostList = "", dbname = "", query = ""] = URL_PARTS.exec(url) ?? [];
  const hosts = hostList.split(",").map((each) => HOST_AND_PORT.exec(each) ?? []);
  if (!matched || hosts.some((parts) => parts.length === 0)) throw malformed();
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
    ...pairs.filter((pair) => !SSL_ON.test(pair)).map((pair) => standardPair(...splitOnce(pair, "="))),
  ];
  return Object.fromEntries(entries.filter(([, value]) => value).map((pair) => pair.map(decode)));
}

/** Other drivers' spellings, for a URL that the application uses too. */
function standardPair(name: string, value: string): [string, string] {
  if (name === "sslmode" && value === "no-verify") return [name, "require"];
  return [name, name === "options" ? value.replace(/(?<=-c)\+|\+(?=-)/g, " ") : value];
}

function splitOnce(text: string, separator: string): [string, string] {
  const at = text.indexOf(separator);
  return at < 0 ? [text, ""] : [text.slice(0, at), text.slice(at + 1)];
}

function decode(text: string): string {
  return text.replace(/(%[0-9a-f]{2})+/gi, (run) => Buffer.from(run.replaceAll("%", ""), "hex").toString());
}

function readService(service: string, env: NodeJS.ProcessEnv): Record<string, string> {
  const own = env.PGSERVICEFILE || join(homedir(), ".pg_service.conf");
  const files = [own, ...(env.PGSYSCONFDIR ? [join(env.PGSYSCONFDIR, "pg_service.conf")] : [])];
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

function fromVariables(env: NodeJS.ProcessEnv): Record<string, string> {
  const names = [...Object.keys(VARIABLES), ...Object.keys(NOT_HONOURED)];
  return Object.fromEntries(names.map((name) => [name, env[variableOf(name) ?? ""]]).filter(([, value]) => value));
}

function variableOf(name: string): string | undefined {
  return VARIABLES[name as keyof Parameters] ?? NOT_HONOURED[name]?.[0];
}

/** `variable` is where the value came from, if not from the URL or its service. */
function check(name: string, value: string, variable: string | undefined): void {
  if (WITHOUT_EFFECT.includes(name)) return;
  if (!/^\w{1,40}$/.test(name)) throw malformed();
  const subject = variable ?? `${name} in the database URL`;
  if (!Object.hasOwn(VARIABLES, name)) {
    if (Object.hasOwn(NOT_HONOURED, name) && NOT_HONOURED[name]?.includes(value, 1)) return;
    throw new UsageError(`coldthread cannot honour ${subject}`, {
      hint: "Remove it, or check its spelling. docs/database.md lists the parameters.",
    });
  }
  const choices = CHOICES[name];
  if (choices && !choices.includes(value)) {
    throw new UsageError(`${subject} must be one of ${choices.join(", ")}`, { hint: "Write one of those." });
  }
  const isPort = (port: string): boolean => /^\d*$/.test(port) && Number(port) < 65_536;
  if (name === "port" ? !value.split(",").every(isPort) : NUMBERS.test(name) && !/^\d{1,9}$/.test(value)) {
    throw new UsageError(`${subject} is not a number that fits`, { hint: "Write digits only." });
  }
}

function malformed(): UsageError {
  return new UsageError("The database URL cannot be used", {
    hint: "Write it as postgres://user:password@host:5432/database, with special characters percent-encoded.",
  });
}

/** Reads a file that the URL or a `PG*` variable names. */
export function readNamedFile(path: string): string {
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
export function tlsAttempts(parameters: Parameters): boolean[] {
  const mode = modeOf(parameters);
  if (mode === "disable") return [false];
  if (mode === "allow") return [false, true];
  return mode === "prefer" ? [true, false] : [true];
}

/** Reads the files anew for each connection, so that a renewed certificate is used. */
export function tlsOptions(parameters: Parameters, host: string): ConnectionOptions {
  const { sslrootcert, sslcrl, sslcert, sslkey } = parameters;
  const mode = modeOf(parameters);
  const ca = sslrootcert === "system" ? undefined : read(sslrootcert, "root.crt");
  const cert = read(sslcert, "postgresql.crt");
  // A public authority signs for anyone, so it proves nothing unless the name is checked too.
  const checksName = mode === "verify-full" || (mode === "verify-ca" && ca === undefined);
  return {
    ca,
    cert,
    key: cert && read(sslkey, "postgresql.key"),
    passphrase: parameters.sslpassword,
    crl: read(sslcrl, "root.crl"),
    minVersion: parameters.ssl_min_protocol_version as SecureVersion | undefined,
    maxVersion: parameters.ssl_max_protocol_version as SecureVersion | undefined,
    servername: isIP(host) ? undefined : host,
    rejectUnauthorized: checksName || ca !== undefined,
    checkServerIdentity: (_, certificate) => (checksName ? checkServerIdentity(host, certificate) : undefined),
  };
}

/** libpq's default is `prefer`. Whoever names a certificate expects TLS, so then there is no falling back. */
function modeOf({ sslmode, sslrootcert, sslcert, sslnegotiation }: Parameters): string {
  if (sslrootcert === "system") return "verify-full";
  const expectsTls = sslrootcert || sslcert || sslnegotiation === "direct";
  return sslmode ?? (expectsTls ? "require" : "prefer");
}

/** A file that is named must be there. libpq's default one need not. */
function read(named: string | undefined, usual: string): string | undefined {
  const path = named ?? join(homedir(), ".postgresql", usual);
  return named || existsSync(path) ? readNamedFile(path) : undefined;
}

/** Where a URL leads, as far as the client can tell. */
export interface Target {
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

/** A socket, a name with no domain, loopback, and what Docker gives to containers on every host. */
const LOCAL = /^(\/.*|[^.:]*|127\..*|0\.0\.0\.0|::1?|172\.17\..*|.*\.(localhost|localdomain|docker\.internal))$/;
const SHORT_NAME = /^(?!localhost$)[a-z][\w-]*$/;

export function routeTo({ hosts, user, database }: Target, machine: Machine = thisMachine()): Route {
  const named = hosts.map(({ name, port }) => {
    const host = name.toLowerCase() || "localhost";
    return { host: machine.serviceDomain && SHORT_NAME.test(host) ? `${host}.${machine.serviceDomain}` : host, port };
  });
  const address = `${named.map(({ host, port }) => `${host}:${port}`).join()}/${database}`;
  const isLocal = named.some(({ host }) => LOCAL.test(host));
  return { address, user, machine: isLocal ? machine.name : "", boot: isLocal ? machine.boot : "" };
}

function thisMachine(): Machine {
  return {
    name: hostname(),
    boot: systemFile("/proc/sys/kernel/random/boot_id").trim(),
    serviceDomain: /^search\s+(\S+\.svc\.\S+)/m.exec(systemFile("/etc/resolv.conf"))?.[1],
  };
}

function systemFile(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}
