import { join } from "node:path";
import { privateFolder, unprivilegedAccount } from "../../src/sandbox/account.js";
import { ensureProgram } from "../../src/sandbox/install-program.js";
import { freePort, LOOPBACK } from "../../src/sandbox/ports.js";
import { probePostgres } from "../../src/sandbox/postgres.js";
import { POSTGRES } from "../../src/sandbox/programs.js";
import { bareEnvironment, run } from "../../src/sandbox/run.js";
import { ServerProcess } from "../../src/sandbox/server-process.js";
import { onCleanup } from "./cleanup.js";
import { postgresTool } from "./postgres-tools.js";

/** A streaming standby of a server from `startPostgres`. Returns the function that points a URL at it. */
export async function startStandby(primaryUrl: string, ...moreSettings: string[]) {
  const [program, port] = await Promise.all([ensureProgram(POSTGRES), freePort()]);
  const account = unprivilegedAccount();
  const folder = privateFolder("standby", account);
  const data = join(folder, "data");
  const onStandby = (url: string) => Object.assign(new URL(url), { port }).href;
  const settings = [`listen_addresses=${LOOPBACK}`, `port=${port}`, "unix_socket_directories=", "fsync=off"];
  const server = new ServerProcess({
    ...{ name: "The standby", program, folder, account, stopSignal: "SIGINT", killSignal: "SIGQUIT" },
    args: ["-D", data, ...[...settings, ...moreSettings].flatMap((setting) => ["-c", setting])],
    probe: () => probePostgres(onStandby(primaryUrl)),
  });
  const backup = ["-d", primaryUrl, "-D", data, "--write-recovery-conf", "--checkpoint=fast", "--no-sync"];
  const asServer = { ...account, cwd: folder, env: bareEnvironment(folder) };
  await server.launch(async () => run(await postgresTool("pg_basebackup"), backup, asServer));
  onCleanup(() => server.destroy());
  return onStandby;
}
