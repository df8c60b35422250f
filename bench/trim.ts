// How much smaller the tables are after a default sweep of threads that no wrapper wrote, and a VACUUM FULL.
// Usage: npm run bench:trim -- [workload...]
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { archive } from "../src/sweep/sweep.js";
import { withCleanup } from "../test/support/cleanup.js";
import { DEFAULT_REMOVAL, testContext } from "../test/support/coldthread.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase, type TestDatabase } from "../test/support/postgres.js";
import { dependencyProse } from "./prose.js";
import { printTable } from "./rig.js";
import { WORKLOADS, writeWorkload } from "./workloads.js";

const names = process.argv.length > 2 ? process.argv.slice(2) : ["chat", "support"];

/** With their indexes and TOAST. */
async function compactBytes(db: TestDatabase, schema: string, tables?: readonly string[]): Promise<number> {
  await db.admin("vacuum full");
  const [{ bytes }] = await db.admin(
    `select sum(pg_total_relation_size(oid)) as bytes from pg_class
     where relnamespace = $1::regnamespace and relkind = 'r' and coalesce(relname = any($2), true)`,
    [schema, tables],
  );
  return Number(bytes);
}

const megabytes = (bytes: number) => (bytes / 1e6).toFixed(1);
const saved = (before: number, after: number) => `${(100 * (1 - after / before)).toFixed(1)}%`;

const postgres = await startPostgres();
await withCleanup(async () => {
  const rows = [];
  for (const name of names) {
    const workload = WORKLOADS[name];
    if (!workload) throw new Error(`The workloads are ${Object.keys(WORKLOADS).join(", ")}`);
    const db = await createDatabase({ clusterUrl: postgres.url });
    await writeWorkload(db, workload, dependencyProse());
    const before = await compactBytes(db, "public", TABLE_NAMES);
    const { trimmed } = await archive(testContext(db, DEFAULT_REMOVAL), { olderThan: 0 });
    if (trimmed !== workload.threads) throw new Error(`Only ${trimmed} threads lost their history`);
    const [after, catalog] = [await compactBytes(db, "public", TABLE_NAMES), await compactBytes(db, "coldthread")];
    rows.push({
      ...{ workload: name, threads: trimmed, "before, MB": megabytes(before), "after, MB": megabytes(after) },
      ...{ smaller: saved(before, after), "catalog, MB": megabytes(catalog) },
      "smaller, with the catalog": saved(before, after + catalog),
    });
  }
  printTable(rows);
}).finally(() => postgres.destroy());
