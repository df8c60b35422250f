import { join } from "node:path";
import { ensureProgram, POSTGRES } from "../../../scripts/installers/programs.js";
import { NOT_DURABLE, planPostgres } from "../../../src/cli/demo/postgres.js";
import { bareEnvironment, run } from "../../../src/cli/demo/processes.js";
import { LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { ServerProcess } from "./server-process.js";

export interface PostgresOptions {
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

/** Starts an empty Postgres on a free loopback port, installing one if need be. Call `destroy` when done. */
export async function startPostgres({ durable, tls, settings }: PostgresOptions = {}): Promise<PostgresServer> {
  const { spec, url, port, initdb } = await planPostgres(await ensureProgram(POSTGRES), {
    ...(durable ? {} : NOT_DURABLE),
    ...(tls && { ssl: "on" }),
    ...settings,
  });
  const data = join(spec.folder, "data");
  const server = await new ServerProcess({ ...spec, stopSignal: "SIGINT" }).launch(async () => {
    await initdb();
    if (tls)
      await run("openssl", certificateArguments(), { ...spec.account, cwd: data, env: bareEnvironment(spec.folder) });
  });
  return Object.assign(server, { url, port, certificateFile: tls ? join(data, "server.crt") : undefined });
}

function certificateArguments(): string[] {
  const key = ["-newkey", "rsa:2048", "-nodes", "-keyout", "server.key"];
  const names = ["-subj", "/CN=localhost", "-addext", `subjectAltName=DNS:localhost,IP:${LOOPBACK}`];
  return ["req", "-x509", "-days", "30", "-out", "server.crt", ...key, ...names];
}
