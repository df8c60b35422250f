import { renameSync } from "node:fs";
import { connect, createServer } from "node:net";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { ensureProgram, POSTGRES } from "../../scripts/installers/programs.js";
import { probePostgres } from "../../src/cli/demo/postgres.js";
import { bareEnvironment, privateFolder, run, unprivilegedAccount } from "../../src/cli/demo/processes.js";
import { freePort, LOOPBACK } from "../../src/cli/demo/throwaway-server.js";
import { onCleanup } from "./cleanup.js";
import { withClient } from "./cluster.js";
import { type PostgresServer, startPostgres } from "./launch/postgres.js";
import { ServerProcess } from "./launch/server-process.js";
import { postgresTool } from "./postgres-tools.js";
import { listen } from "./proxies.js";

// Physical copies of a server of the test's own, made by Postgres's own tools.

type Reachable = { url: string; port: number };

export async function ownServer(options: { tls?: boolean } = {}) {
  const server = await startPostgres(options);
  onCleanup(() => server.destroy());
  return server;
}

/** The same role and database, on another port. */
export const on = ({ port }: { port: number }, url: string) => Object.assign(new URL(url), { port }).href;

/** A server started from a `pg_basebackup`, on a port of its own. With `standby`, it follows the original. */
export async function startCopy(originalUrl: string, { standby = false, settings = [] as string[] } = {}) {
  const [program, port] = await Promise.all([ensureProgram(POSTGRES), freePort()]);
  const account = unprivilegedAccount();
  const folder = privateFolder("copy", account);
  const data = join(folder, "data");
  const url = on({ port }, originalUrl);
  const all = [`listen_addresses=${LOOPBACK}`, `port=${port}`, "unix_socket_directories=", "fsync=off", ...settings];
  const server = new ServerProcess({
    ...{ name: "The copy", program, folder, account, stopSignal: "SIGINT", killSignal: "SIGQUIT" },
    args: ["-D", data, ...all.flatMap((setting) => ["-c", setting])],
    probe: () => probePostgres(url),
  });
  const backup = ["-d", originalUrl, "-D", data, "--checkpoint=fast", "--no-sync", ...(standby ? ["-R"] : [])];
  const asServer = { ...account, cwd: folder, env: bareEnvironment(folder) };
  await server.launch(async () => run(await postgresTool("pg_basebackup"), backup, asServer));
  onCleanup(() => server.destroy());
  return Object.assign(server, { url, port });
}

const ask = ({ url }: Reachable, text: string, values?: unknown[]) =>
  withClient(url, async (client) => (await client.query(text, values)).rows);

/** Lets the standby replay all that the primary has done, and nothing that it does from now on. */
export async function stopFollowing(standby: Reachable, primary: Reachable) {
  const [{ lsn }] = await ask(primary, "select pg_current_wal_flush_lsn() as lsn");
  // Chaos calls this too, where vitest's own waiting does not work.
  const until = async (condition: string, values?: unknown[]) => {
    const deadline = AbortSignal.timeout(30_000);
    while ((await ask(standby, `select where ${condition}`, values)).length === 0)
      await sleep(50, undefined, { signal: deadline });
  };
  await until("pg_last_wal_replay_lsn() >= $1", [lsn]);
  await ask(standby, "alter system set primary_conninfo = ''");
  await ask(standby, "select pg_reload_conf()");
  await until("not exists (select from pg_stat_wal_receiver)");
}

export const promote = (standby: Reachable) => ask(standby, "select pg_promote()");

/** Stops the server, runs `pg_upgrade`, and starts the new cluster on the same port. */
export async function upgrade(server: PostgresServer) {
  // It refuses a cluster with a database that takes no connections, as the tests' templates do.
  for (const { datname } of await ask(server, "select datname from pg_database where datname ~ '^template_'"))
    await ask(server, `drop database ${datname}`);
  await server.stop();
  const folder = dirname(server.logFile);
  const [old, data] = [join(folder, "old"), join(folder, "data")];
  const env = { ...bareEnvironment(folder), PGPASSWORD: new URL(server.url).password };
  const asServer = { ...unprivilegedAccount(), cwd: folder, env };
  const initdb = await postgresTool("initdb");
  renameSync(data, old);
  const access = ["-U", "postgres", "-A", "scram-sha-256", "--pwfile", join(folder, "password")];
  await run(initdb, ["-D", data, "-E", "UTF8", "--locale=C", "--no-sync", ...access], asServer);
  const clusters = ["-b", dirname(initdb), "-B", dirname(initdb), "-d", old, "-D", data, "-U", "postgres"];
  await run(await postgresTool("pg_upgrade"), [...clusters, "--link", "-o", "-F", "-O", "-F"], asServer);
  await server.start();
}

/** An address that keeps its name while the server behind it changes, as a Kubernetes service or a tunnel does. */
export async function addressOf(first: Reachable) {
  let target = first.port;
  const open = new Set<() => void>();
  const server = createServer((one) => {
    const other = connect(target, LOOPBACK).setNoDelay();
    const close = () => void [one.destroy(), other.destroy(), open.delete(close)];
    open.add(close);
    for (const socket of [one, other]) socket.on("error", close).on("close", close);
    one.setNoDelay().pipe(other).pipe(one);
  });
  return {
    port: Number((await listen(server)).split(":")[1]),
    async leadTo({ port }: Reachable) {
      target = port;
      for (const close of open) close();
      // The pools need a moment to drop the connections that were cut.
      await new Promise((resolve) => setTimeout(resolve, 100));
    },
  };
}
