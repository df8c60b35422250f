// Times scrapes of a generated catalog in a throwaway Postgres.
// Usage: npm run bench:scrape [-- ARCHIVES]     1,000,000 by default.
import { setTimeout as sleep } from "node:timers/promises";
import { init } from "../src/core/init.js";
import { Monitor } from "../src/monitoring/monitor.js";
import { openQueues } from "../src/queue/queues.js";
import { onCleanup, withCleanup } from "../test/support/cleanup.js";
import { testContext } from "../test/support/coldthread.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { insertion } from "./synthetic-catalog.js";

const ARCHIVES = Number(process.argv[2] ?? 1_000_000);

await withCleanup(async () => {
  const server = await startPostgres({ settings: { autovacuum: "off", max_wal_size: "4GB" } });
  onCleanup(() => server.destroy());
  const context = testContext(server);
  await init(context);
  await (await openQueues(context)).close();
  await context.db.query(insertion(1, ARCHIVES, ARCHIVES));
  await context.db.query("vacuum analyze");

  const monitor = new Monitor(context, { timeout: 60_000 });
  onCleanup(() => monitor.close());
  const times: string[] = [];
  for (let scrape = 0; scrape < 8; scrape++) {
    const start = performance.now();
    const text = await monitor.metrics();
    times.push((performance.now() - start).toFixed(0));
    if (!text.includes(`coldthread_archives ${ARCHIVES}\n`) || /^coldthread_up\S+ 0/m.test(text)) throw new Error(text);
    // Past the second for which the cheap readings are kept.
    await sleep(1100);
  }
  console.log(`${ARCHIVES.toLocaleString("en-US")} archives`);
  console.log(`First scrape, with the inventory: ${times[0]} ms. Later ones: ${times.slice(1).join(", ")} ms.`);
});
