// Times the first pages of `list` under each filter, on a generated catalog in a throwaway Postgres.
// Usage: npm run bench:list [-- ARCHIVES]     1,000,000 by default.
import { type ArchiveFilter, archivePages } from "../src/catalog/listing.js";
import { migrate } from "../src/catalog/migrate.js";
import { list } from "../src/core/browse.js";
import { createContext } from "../src/core/create-context.js";
import { loadSettings } from "../src/settings/load.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { insertion } from "./synthetic-catalog.js";

const ARCHIVES = Number(process.argv[2] ?? 1_000_000);
const TARGET_MS = 100;
const ADDED = 5000;
const FILTER_INDEXES = ["state", "labels", "activity", "label_keys"].map(
  (name) => `coldthread.packed_archives_${name}`,
);

const period = (since: string, until: string): ArchiveFilter => ({ since: new Date(since), until: new Date(until) });
const FILTERS: Record<string, ArchiveFilter> = {
  none: {},
  "id prefix": { prefix: "c4ca" },
  "state, 2%": { states: ["failed"] },
  "state, 0.01%": { states: ["stopped"] },
  "state, no match": { states: ["waiting"] },
  "one user": { where: { user_id: "4242" } },
  "one tenant, 1%": { where: { tenant: "42" } },
  "one hour": period("2025-03-01T10:00Z", "2025-03-01T11:00Z"),
  "one day": period("2025-03-01", "2025-03-02"),
  "one week": period("2025-03-01", "2025-03-08"),
  "one month": period("2025-03-01", "2025-04-01"),
  "since, no match": { since: new Date("2030-01-01") },
  "tenant and month": { where: { tenant: "42" }, ...period("2025-03-01", "2025-04-01") },
};

/** The best of five, since it is the work that is measured and not the machine's other load. */
async function milliseconds(work: () => Promise<unknown>): Promise<number> {
  const times: number[] = [];
  for (let round = 0; round < 5; round++) {
    const start = performance.now();
    await work();
    times.push(performance.now() - start);
  }
  return Math.min(...times);
}

const server = await startPostgres({ settings: { autovacuum: "off", max_wal_size: "4GB" } });
const context = createContext(
  loadSettings({ env: {}, overrides: { databaseUrl: server.url, index: ["user_id", "tenant"] } }),
);
try {
  const { db } = context;
  await migrate(db);
  await db.query(insertion(1, ARCHIVES, ARCHIVES));
  await db.query("vacuum analyze");
  console.log(`${ARCHIVES.toLocaleString("en-US")} archives\n${"filter".padEnd(18)}first page ms  two pages ms`);
  for (const [name, filter] of Object.entries(FILTERS)) {
    const first = await milliseconds(() => list(context, filter).next());
    const two = await milliseconds(async () => {
      const pages = archivePages(db, { ...filter, schemas: ["public"] });
      await pages.next();
      await pages.next();
    });
    if (first > TARGET_MS) process.exitCode = 1;
    const verdict = first > TARGET_MS ? "  MISSED" : "";
    console.log(`${name.padEnd(18)}${first.toFixed(0).padStart(13)}${two.toFixed(0).padStart(14)}${verdict}`);
  }
  let last = ARCHIVES;
  const add = (): Promise<unknown> => {
    last += ADDED;
    return db.query(insertion(last - ADDED + 1, last, ARCHIVES));
  };
  const withIndexes = await milliseconds(add);
  await db.query(`drop index ${FILTER_INDEXES.join()}`);
  const cost = (1000 * (withIndexes - (await milliseconds(add)))) / ADDED;
  console.log(`The filters' indexes add ${cost.toFixed(0)} µs to each archive.`);
} finally {
  await context.close();
  await server.destroy();
}
