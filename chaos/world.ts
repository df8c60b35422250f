import { rmSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { onExit } from "../src/cli/demo/processes.js";
import { onCleanup } from "../test/support/cleanup.js";
import { isolateEnvironment } from "../test/support/environment.js";
import { startMinio } from "../test/support/launch/minio.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { startRedis } from "../test/support/launch/redis.js";
import { s3Client } from "../test/support/launch/s3.js";
import { s3Environment } from "../test/support/launch/s3-address.js";
import type { ServerProcess } from "../test/support/launch/server-process.js";
import { temporaryFolder } from "../test/support/stores.js";
import { type Breakage, productMain } from "./breakage.js";
import { bucketObjects, folderObjects } from "./check/objects.js";
import { createDisk } from "./disk.js";
import { createSite, type Site, type World } from "./site.js";

const DISK_MEGABYTES = 128;

/** Two deployments on one Postgres: a bucket with its queue in Redis, and a folder with its queue in Postgres. */
export async function createWorld(
  breakage: Breakage | undefined,
  log: World["log"],
): Promise<{ world: World; sites: Site[] }> {
  isolateEnvironment(process.env, { postgres: { url: "", port: 0 }, missing: {} });
  const scratch = temporaryFolder();
  const disk = createDisk(scratch, DISK_MEGABYTES);
  onCleanup(onExit(() => rmSync(scratch, { recursive: true, force: true, maxRetries: 5 })));
  // From Node 22 on, this shortens each of the many restarts.
  process.env.NODE_COMPILE_CACHE = join(scratch, "compiled");
  const main = productMain(scratch, breakage);
  const [postgres, redis, minio] = await Promise.all([
    startPostgres({ settings: { max_connections: 300, checkpoint_timeout: "30s" } }).then(destroyedLater),
    startRedis({ durable: true }).then(destroyedLater),
    startMinio().then(destroyedLater),
  ]);
  const world: World = { postgres, redis, disk, scratch, main, log };
  const { address } = minio;
  const client = s3Client(address);
  onCleanup(() => client.destroy());
  const folder = join(world.disk.folder, "store");
  const sites = await Promise.all([
    createSite(world, "bucket", bucketObjects(client, address.bucket, "chaos/"), {
      ...s3Environment(address),
      COLDTHREAD_STORE: `s3://${address.bucket}/chaos`,
      COLDTHREAD_QUEUE_URL: redis.url,
    }),
    createSite(world, "folder", folderObjects(folder), { COLDTHREAD_STORE: pathToFileURL(folder).href }),
  ]);
  return { world, sites };
}

function destroyedLater<Server extends ServerProcess>(server: Server): Server {
  onCleanup(() => server.destroy());
  return server;
}
