// Times coldthread, directly and through the queue, against the baseline script and the floor.
// Usage: npm run bench -- [--rounds 3] [--prose FILE] [--chart bench.svg] [WORKLOAD...]
import { writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import type { TestDatabase } from "../test/support/postgres.js";
import { barChart } from "./chart.js";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, countRows, expectRows, printTable, startRig, times, withWorker } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const script = (name: string) => fileURLToPath(new URL(name, import.meta.url));
const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "3" },
    prose: { type: "string" },
    chart: { type: "string", default: "bench.svg" },
  },
});
const rig = await startRig(values.prose);

async function round(source: TestDatabase) {
  const rows = await countRows(source);
  const emptying = <T>(run: (db: TestDatabase, env: Record<string, string>) => Promise<T>) =>
    rig.onCopy(source, async (db, env) => {
      const result = await run(db, env);
      await expectRows(db, 0);
      return result;
    });
  const baseline = await emptying((db) => measure(script("baseline.mjs"), [db.url, rig.bucket], rig.aws));
  const { archive, restore } = await rig.onCopy(source, async (db, env) => {
    const archive = await measure(CLI, ARCHIVE_ALL, env);
    await expectRows(db, 0);
    const restore = await measure(CLI, ["restore", "--all"], env);
    await expectRows(db, rows);
    return { archive, restore };
  });
  const queue = await emptying((_db, env) => withWorker(env, () => measure(CLI, [...ARCHIVE_ALL, "--queue"], env)));
  const { archived, storedBytes } = JSON.parse(archive.stdout);
  const floor = await emptying((db) =>
    measure(script("floor.mjs"), [db.url, rig.bucket, archived, storedBytes], rig.aws),
  );
  return { baseline, archive, queue, floor, restore };
}

const [speeds, sizes, bars] = [[], [], {}];
for (const workload of positionals.length > 0 ? positionals : Object.keys(WORKLOADS)) {
  const source = await rig.databaseWith(WORKLOADS[workload]);
  const rounds: Awaited<ReturnType<typeof round>>[] = [];
  while (rounds.length < Number(values.rounds)) rounds.push(await round(source));
  await source.drop();

  const middle = (run: string, figure: string) => median(rounds.map((each) => each[run][figure]));
  const [baseline, archive, queue, floor, restore] = Object.keys(rounds[0]).map((run) => middle(run, "seconds"));
  const { archived, sourceBytes, storedBytes } = JSON.parse(rounds[0].archive.stdout);
  const { stored } = JSON.parse(rounds[0].baseline.stdout);
  bars[workload] = { "baseline script": baseline, coldthread: archive, "through the queue": queue, floor };
  speeds.push({
    workload,
    "baseline, s": baseline.toFixed(1),
    "archive, s": archive.toFixed(1),
    faster: times(baseline / archive),
    "queue, s": queue.toFixed(1),
    "of direct": times(queue / archive),
    "floor, s": floor.toFixed(1),
    "restore, s": restore.toFixed(1),
    "faster, each round": rounds.map((each) => times(each.baseline.seconds / each.archive.seconds)).join(" "),
  });
  sizes.push({
    workload,
    threads: archived,
    "rows, MB": (sourceBytes / 1e6).toFixed(0),
    "baseline stores, MB": (stored / 1e6).toFixed(1),
    "coldthread stores, MB": (storedBytes / 1e6).toFixed(1),
    smaller: times(stored / storedBytes),
    "baseline's peak, MB": middle("baseline", "megabytes").toFixed(0),
    "coldthread's peak, MB": middle("archive", "megabytes").toFixed(0),
  });
}
await rig.stop();

const method = `Node ${process.versions.node}, medians of ${values.rounds} rounds`;
console.log(`${method}, ${(rig.prose.length / 1e6).toFixed(1)} MB of prose\n`);
printTable(speeds);
printTable(sizes);
writeFileSync(values.chart, barChart(`Time to archive (${method})`, bars));
console.log(`The chart is in ${values.chart}.`);
