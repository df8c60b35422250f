// How a sweep bears ten times the threads, a distant store and the queue, and, only when named, a backlog at full scale.
// Usage: npm run bench:scale -- [--rounds 3] [--threads 34000] [growth] [distance] [queue] [full]
import { deepStrictEqual } from "node:assert";
import { parseArgs } from "node:util";
import { TABLE_NAMES } from "../src/checkpoints/layout.js";
import { dumpRows, type TestDatabase } from "../test/support/postgres.js";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, expectRows, printTable, startRig, times, withWorker } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { rounds: { type: "string", default: "3" }, threads: { type: "string", default: "34000" } },
});
const rig = await startRig();

interface Variant {
  name: string;
  source: TestDatabase;
  env?: Record<string, string>;
  queued?: boolean;
}

function sweep({ source, env: extra, queued }: Variant) {
  return rig.onCopy(source, async (db, base) => {
    const env = { ...base, ...extra };
    const run = await (queued
      ? withWorker(env, () => measure(CLI, [...ARCHIVE_ALL, "--queue"], env))
      : measure(CLI, ARCHIVE_ALL, env));
    await expectRows(db, 0);
    return run;
  });
}

/** Takes turns, so that a slow minute of the machine's falls on both. */
async function compare(...variants: [Variant, Variant]): Promise<void> {
  const runs = variants.map((): Awaited<ReturnType<typeof measure>>[] => []);
  for (let round = 0; round < Number(values.rounds); round++) {
    for (const [index, variant] of variants.entries()) runs[index].push(await sweep(variant));
  }
  const [seconds, megabytes] = ["seconds", "megabytes"].map((figure) =>
    runs.map((all) => median(all.map((run) => run[figure]))),
  );
  printTable([
    ...variants.map(({ name }, index) => ({
      sweep: name,
      s: seconds[index].toFixed(1),
      "peak, MB": megabytes[index].toFixed(0),
    })),
    { sweep: "ratio", s: times(seconds[1] / seconds[0]), "peak, MB": times(megabytes[1] / megabytes[0]) },
  ]);
}

const CASES = {
  async growth() {
    const variantOf = async (threads: number) => ({
      name: `${threads} chat threads`,
      source: await rig.databaseWith({ ...WORKLOADS.chat, threads }),
    });
    await compare(await variantOf(WORKLOADS.chat.threads), await variantOf(10 * WORKLOADS.chat.threads));
  },

  async distance() {
    const source = await rig.databaseWith(WORKLOADS.chat);
    const { env, stop } = await rig.delayedStore(30);
    await compare({ name: "on loopback", source }, { name: "30 ms away", source, env }).finally(stop);
  },

  async queue() {
    const source = await rig.databaseWith({ ...WORKLOADS.support, threads: 1500 });
    await compare({ name: "1500 support threads", source }, { name: "through the queue", source, queued: true });
  },

  async full() {
    const db = await rig.databaseWith({ ...WORKLOADS.support, threads: Number(values.threads) });
    const env = rig.envFor(db);
    const one = async (sql: string) => Number(Object.values((await db.admin(`select ${sql}`))[0])[0]);
    const gigabytes = async (sql: string) => ((await one(sql)) / 1e9).toFixed(2);
    const tables = TABLE_NAMES.map((table) => `pg_total_relation_size('${table}')`).join(" + ");
    const wal = "pg_current_wal_lsn() - '0/0'";
    const sample = (
      await db.query("select thread_id from checkpoints group by 1 order by md5(thread_id) limit 100")
    ).map((row) => row.thread_id);
    const sampled = async () => {
      const rows = [];
      for (const id of sample) rows.push(await dumpRows(db, "public", id));
      return rows;
    };
    const [before, checkpoints, sizeBefore] = [
      await sampled(),
      await one("count(*) from checkpoints"),
      await gigabytes(tables),
    ];
    await db.admin("checkpoint");
    const walBefore = await one(wal);

    const archive = await measure(CLI, ARCHIVE_ALL, env);
    const [walWritten, sizeAfter] = [await gigabytes(`${wal} - ${walBefore}`), await gigabytes(tables)];
    await expectRows(db, 0);
    await db.query("vacuum");
    const sizeVacuumed = await gigabytes(tables);
    const verify = await measure(CLI, ["verify"], env);
    await measure(CLI, ["restore", ...sample], env);
    deepStrictEqual(await sampled(), before);

    const { archived, sourceBytes, storedBytes } = JSON.parse(archive.stdout);
    const figures = {
      "threads, checkpoints": `${archived}, ${checkpoints}`,
      "rows, stored (GB)": `${(sourceBytes / 1e9).toFixed(2)}, ${(storedBytes / 1e9).toFixed(2)}`,
      archive: `${archive.seconds.toFixed(0)} s, ${archive.megabytes.toFixed(0)} MB at its peak`,
      "verify, of all": `${verify.seconds.toFixed(0)} s, ${verify.megabytes.toFixed(0)} MB at its peak`,
      "restored and identical": `${sample.length} of ${sample.length} sampled threads`,
      "WAL written (GB)": walWritten,
      "tables before, after, after VACUUM (GB)": `${sizeBefore}, ${sizeAfter}, ${sizeVacuumed}`,
      "catalog and journal (GB)": await gigabytes(
        "sum(pg_total_relation_size(oid)) from pg_class where relnamespace = 'coldthread'::regnamespace and relkind = 'r'",
      ),
    };
    printTable(Object.entries(figures).map(([figure, value]) => ({ figure, value })));
  },
};

console.log(`Node ${process.versions.node}\n`);
for (const name of positionals.length > 0 ? positionals : ["growth", "distance", "queue"]) await CASES[name]();
await rig.stop();
