import { randomBytes } from "node:crypto";
import { dirname, join } from "node:path";
import pg from "pg";
import { privateFolder, unprivilegedAccount, writePrivateFile } from "./account.js";
import { ensureProgram, type InstallOptions } from "./install-program.js";
import { freePort, LOOPBACK } from "./ports.js";
import { POSTGRES } from "./programs.js";
import { bareEnvironment, run } from "./run.js";
import { ServerProcess } from "./server-process.js";

export interface PostgresOptions extends InstallOptions {
  /** Flush to disk as production does. Off by default, for speed. */
  durable?: boolean;
  /** Also accept TLS, with a self-signed certificate for 127.0.0.1 and localhost. Needs `openssl`. */
  tls?: boolean;
  /** Server settings, such as `{ max_connections: 400 }`. */
  settings?: Record<string, string | number>;
}

export type PostgresServer = ServerProcess & {
  /** The superuser's URL for the database `postgres`. */
  url: string;
  port: number;
  /** With `tls`: the file for `sslrootcert`. */
  certificateFile: string | undefined;
};

const NOT_DURABLE = { fsync: "off", full_page_writes: "off" };

/** Starts an empty Postgres on a free loopback port. Call `destroy` when done. */
export async function startPostgres(options: PostgresOptions = {}): Promise<PostgresServer> {
  const program = await ensureProgram(POSTGRES, options);
  const port = await freePort();
  const account = unprivilegedAccount();
  const folder = privateFolder("postgres", account);
  const data = join(folder, "data");
  const password = randomBytes(12).toString("hex");
  const url = `postgres://postgres:${password}@${LOOPBACK}:${port}/postgres`;
  const certificateFile = options.tls ? join(data, "server.crt") : undefined;
  const settings = {
    ...(options.durable ? {} : NOT_DURABLE),
    ssl: options.tls ? "on" : "off",
    timezone: "UTC",
    ...options.settings,
    listen_addresses: LOOPBACK,
    port,
    unix_socket_directories: "",
  };

  const server = new ServerProcess({
    name: POSTGRES.name,
    program,
    args: ["-D", data, ...Object.entries(settings).flatMap(([name, value]) => ["-c", `${name}=${value}`])],
    folder,
    account,
    probe: () => probePostgres(url),
    stopSignal: "SIGINT",
    // Every backend dies at once and the next start recovers from the log. SIGKILL would leave the backends running.
    killSignal: "SIGQUIT",
  });
  await server.launch(async () => {
    const asServer = { ...account, cwd: folder, env: bareEnvironment(folder) };
    const passwordFile = writePrivateFile(join(folder, "password"), password, account);
    await run(join(dirname(program), "initdb"), initdbArguments(data, passwordFile), asServer);
    if (options.tls) await run("openssl", certificateArguments(), { ...asServer, cwd: data });
  });
  return Object.assign(server, { url, port, certificateFile });
}

export async function probePostgres(url: string): Promise<void> {
  const client = new pg.Client({ connectionString: url, ssl: false, connectionTimeoutMillis: 5000 });
  client.on("error", () => undefined);
  await client.connect();
  await client.end();
}

function initdbArguments(data: string, passwordFile: string): string[] {
  const access = ["-U", "postgres", "-A", "scram-sha-256", "--pwfile", passwordFile];
  return ["-D", data, "-E", "UTF8", "--locale=C", "--no-sync", ...access];
}

function certificateArguments(): string[] {
  const key = ["-newkey", "rsa:2048", "-nodes", "-keyout", "server.key"];
  const names = ["-subj", "/CN=localhost", "-addext", `subjectAltName=DNS:localhost,IP:${LOOPBACK}`];
  return ["req", "-x509", "-days", "30", "-out", "server.crt", ...key, ...names];
}
