// The journal's room in Postgres, and the time and peak memory of each command that reads it.
// Usage: npm run bench:journal -- [entries] [days]
import { createHash, randomBytes } from "node:crypto";
import { archive, publishJournal } from "../src/index.js";
import { withCleanup } from "../test/support/cleanup.js";
import { envOf, testContext } from "../test/support/coldthread.js";
import { appendEntries } from "../test/support/internals.js";
import { startPostgres } from "../test/support/launch/postgres.js";
import { createDatabase } from "../test/support/postgres.js";
import { CLI, measure } from "./measure.js";
import { createThreads } from "./synthetic-threads.js";

const THREADS = 5000;
const BATCH = 200;
const entries = Number(process.argv[2] ?? 1_000_000);
const days = Number(process.argv[3] ?? 100);
const postgres = await startPostgres();

function archiveEntry(number: number) {
  const digest = createHash("sha256").update(String(number)).digest("hex");
  const details = {
    generation: 1,
    key: `threads/${digest.slice(0, 2)}/${digest}/000001-${randomBytes(8).toString("hex")}.tar.zst`,
    sha256: randomBytes(32).toString("hex"),
    rows: { checkpoints: 12, checkpoint_blobs: 20, checkpoint_writes: 30 },
    reused: false,
  };
  return { action: "archive", thread: { digest }, details };
}

await withCleanup(async () => {
  const context = testContext(await createThreads(postgres.url, { threads: THREADS, checkpoints: 3 }));
  const { db } = context;
  const printRoom = async (label: string, count: number): Promise<void> => {
    const [{ bytes }] = await db.query(`select sum(pg_total_relation_size(oid))::float8 as bytes from pg_class
      where relnamespace = 'coldthread'::regnamespace and relkind = 'r' and relname like 'journal%'`);
    console.log(`${label}: ${Math.round(bytes / count)} bytes each in the journal's tables and indexes`);
  };
  const run = async (label: string, args: string[], env = {}): Promise<number> => {
    const { seconds, megabytes } = await measure(CLI, args, { ...envOf(context), ...env });
    console.log(`${label.padEnd(32)}${seconds.toFixed(1).padStart(7)} s${megabytes.toFixed(0).padStart(6)} MB`);
    return seconds;
  };
  const { archived } = await archive(context);
  await printRoom(`${archived} threads, just swept`, archived);

  // Each day is one sweep's entries, in batches. It lasts as long as appending them takes.
  const starts: string[] = [];
  for (let day = 0, made = 0; day < days; day++) {
    starts.push(
      (await db.query("select pg_sleep(0.002), clock_timestamp() as now, pg_sleep(0.002)"))[0].now.toISOString(),
    );
    while (made < ((day + 1) * entries) / days) {
      await appendEntries(
        context,
        Array.from({ length: BATCH }, () => archiveEntry(made++)),
      );
    }
    await publishJournal(context);
  }
  console.log(`${entries.toLocaleString("en-US")} more entries, over ${days} days`);
  await run("a sweep, which drops old ones", ["archive"]);
  await db.query("vacuum full coldthread.journal, coldthread.journal_copies");
  await printRoom("All entries, with the freed room returned", archived + entries);

  const day = ["--since", starts[days >> 1], "--until", starts[(days >> 1) + 1]];
  await run("journal list, the newest 100", ["journal", "list", "--newest-first", "--limit", "100"]);
  await run("journal list, one old thread", ["journal", "list", "--digest", archiveEntry(0).thread.digest]);
  await run("journal verify", ["journal", "verify"]);
  const whole = await run("report --csv", ["report", "--csv", "/dev/null"]);
  const oneDay = await run("report --csv, one day", ["report", ...day, "--csv", "/dev/null"]);
  console.log(`The whole report takes ${(whole / oneDay).toFixed(1)} times as long as one day's.`);
  const empty = await createDatabase({ clusterUrl: postgres.url });
  await run("rebuild, in an empty database", ["rebuild"], { COLDTHREAD_DATABASE_URL: empty.url });
}).finally(() => postgres.destroy());
