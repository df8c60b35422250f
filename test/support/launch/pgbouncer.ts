import { join } from "node:path";
import type { Program } from "../../../scripts/installers/programs.js";
import { ensureProgram } from "../../../scripts/installers/programs.js";
import { probePostgres } from "../../../src/cli/demo/postgres.js";
import { privateFolder, unprivilegedAccount, writePrivateFile } from "../../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../../src/cli/demo/throwaway-server.js";
import { ServerProcess } from "./server-process.js";

export const PGBOUNCER: Program = {
  name: "pgbouncer",
  executables: ["pgbouncer"],
  variable: "SANDBOX_PGBOUNCER_BIN",
  refusesRoot: true,
  apt: "pgbouncer",
  brew: "pgbouncer",
};

/** Pools every database of a Postgres in transaction mode, for the URL's own role and for `roles`. */
export async function startPgbouncer(
  postgresUrl: string,
  roles: { name: string; password: string }[] = [],
): Promise<ServerProcess & { url: string; port: number }> {
  const program = await ensureProgram(PGBOUNCER);
  const port = await freePort();
  const account = unprivilegedAccount();
  const folder = privateFolder("pgbouncer", account);
  const postgres = new URL(postgresUrl);
  const url = Object.assign(new URL(postgresUrl), { port }).href;

  const users = [{ name: postgres.username, password: postgres.password }, ...roles];
  const userList = users.map(({ name, password }) => `"${name}" "${password}"\n`).join("");
  const settings = `[databases]
* = host=${postgres.hostname} port=${postgres.port}
[pgbouncer]
listen_addr = ${LOOPBACK}
listen_port = ${port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = ${writePrivateFile(join(folder, "users.txt"), userList, account)}
pool_mode = transaction
max_client_conn = 400
`;
  const args = [writePrivateFile(join(folder, "pgbouncer.ini"), settings, account)];
  const probe = () => probePostgres(url);
  const server = new ServerProcess({ name: PGBOUNCER.name, program, args, folder, account, probe });
  return Object.assign(await server.launch(), { url, port });
}
