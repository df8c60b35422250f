// The requests that expiring and erasing send to a bucket, and what the daily `expire` reads as the catalog grows.
// Usage: npm run bench:requests -- [threads]
import { versionedTarget } from "../test/store/helpers.js";
import { withCleanup } from "../test/support/cleanup.js";
import { databaseWith } from "../test/support/conversations.js";
import { startMinio } from "../test/support/launch/minio.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { countingSite, listsEverything } from "../test/support/requests.js";
import { useServers } from "../test/support/servers.js";
import { s3Target } from "../test/support/stores.js";
import { readByExpire } from "../test/support/work-done.js";
import { printTable, times } from "./rig.js";

const many = Number(process.argv[2] ?? 200);
const [postgres, minio] = await Promise.all([startPostgres(), startMinio()]);
useServers({ postgres, minio: minio.address, missing: {} });

async function countRequests(bucket: "plain" | "versioned") {
  const target = bucket === "plain" ? s3Target("minio") : await versionedTarget("minio");
  const ids = Array.from({ length: 2 * (3 + many) }, (_, at) => `thread-${at}`);
  const site = await countingSite((await databaseWith(...ids)).db, target);
  const rows = [];
  for (const [command, run] of Object.entries({ expire: site.toExpire, erase: site.toErase })) {
    const [one, two, all] = [await run(ids.splice(0, 1)), await run(ids.splice(0, 2)), await run(ids.splice(0, many))];
    const each = two.length - one.length;
    rows.push({
      command: `${command}, ${bucket} bucket`,
      "each thread": each,
      fixed: one.length - each,
      [`all requests / ${many} threads`]: (all.length / many).toFixed(2),
      "listings of everything": all.filter((request) => listsEverything(request, target)).length,
    });
  }
  return rows;
}

await withCleanup(async () => {
  printTable([...(await countRequests("plain")), ...(await countRequests("versioned"))]);
  const [small, large] = [await readByExpire(10_000), await readByExpire(100_000)];
  printTable(
    (["rows", "buffers"] as const).map((what) => ({
      "read to expire two archives": what,
      "10,000 kept": small[what],
      "100,000 kept": large[what],
      ratio: times(large[what] / small[what]),
    })),
  );
}).finally(() => Promise.all([postgres.destroy(), minio.destroy()]));
