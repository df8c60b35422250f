import { ensureProgram } from "../../../scripts/installers/programs.js";
import { toProblem } from "../../../src/base/errors.js";
import { ARCHIVER, OWNER, quickSecret, withClient } from "../cluster.js";
import type { OptionalServer, Servers } from "../servers.js";
import { CHROMIUM } from "./chromium.js";
import { startMinio } from "./minio.js";
import { startPgbouncer } from "./pgbouncer.js";
import { type PostgresOptions, startPostgres } from "./postgres.js";
import { startRedis } from "./redis.js";
import { startSeaweedfs } from "./seaweedfs.js";
import type { ServerProcess } from "./server-process.js";

export interface RunningServers {
  addresses: Servers;
  destroy(): Promise<void>;
}

/** Starts every server at once. Only Postgres is required: why another could not be had goes in `missing`. */
export async function startServers(options: PostgresOptions = {}): Promise<RunningServers> {
  const started: ServerProcess[] = [];
  const missing: Servers["missing"] = {};
  const destroy = async () => void (await Promise.all(started.map((server) => server.destroy())));
  const track = <T extends ServerProcess>(server: T): T => {
    started.push(server);
    return server;
  };
  const absent = (name: OptionalServer) => (error: unknown) => {
    missing[name] = toProblem(error).message;
    return undefined;
  };
  const optional = <T extends ServerProcess>(name: OptionalServer, starting: Promise<T>) =>
    starting.then(track, absent(name));

  const required = startPostgres({ ...options, settings: { max_connections: 400, ...options.settings } }).then(track);
  const [seaweedfs, minio, redis, pgbouncer, chromium] = await Promise.all([
    optional("seaweedfs", startSeaweedfs()),
    optional("minio", startMinio()),
    optional("redis", startRedis()),
    optional(
      "pgbouncer",
      required.then(({ url }) => startPgbouncer(url, [OWNER, ARCHIVER])),
    ),
    ensureProgram(CHROMIUM).catch(absent("chromium")),
  ]);
  const postgres = await required.catch(async (error) => {
    await destroy();
    throw error;
  });
  const secret = quickSecret(new URL(postgres.url).password);
  await withClient(postgres.url, (admin) => admin.query(`ALTER ROLE postgres PASSWORD '${secret}'`));

  const addresses = {
    postgres: { url: postgres.url, port: postgres.port },
    seaweedfs: seaweedfs?.address,
    minio: minio?.address,
    redis: redis && { url: redis.url, port: redis.port },
    pgbouncer: pgbouncer && { url: pgbouncer.url, port: pgbouncer.port },
    chromium,
    missing,
  };
  return { addresses, destroy };
}
