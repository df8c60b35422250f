// Times a sweep of one workload by this build and by others, in turn, so that a change in load falls on all of them.
// Usage: npm run bench:compare -- [--rounds 7] WORKLOAD OTHER_CHECKOUT...    (each other checkout already built)
import { join } from "node:path";
import { parseArgs } from "node:util";
import { CLI, measure, median } from "./measure.js";
import { ARCHIVE_ALL, expectRows, printTable, startRig, times } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { rounds: { type: "string", default: "7" } },
});
const [workload, ...checkouts] = positionals;
const builds = [
  { name: "this", main: CLI, seconds: [] as number[] },
  ...checkouts.map((name) => ({ name, main: join(name, "dist/src/cli/main.js"), seconds: [] as number[] })),
];

const rig = await startRig();
try {
  const source = await rig.databaseWith(WORKLOADS[workload]);
  for (let round = 0; round < Number(values.rounds); round++) {
    for (const { main, seconds } of round % 2 ? builds.toReversed() : builds) {
      await rig.onCopy(source, async (db, env) => {
        seconds.push((await measure(main, ARCHIVE_ALL, env)).seconds);
        await expectRows(db, 0);
      });
    }
  }
} finally {
  await rig.stop();
}

console.log(`Node ${process.versions.node}, ${workload}, ${values.rounds} rounds\n`);
printTable(
  builds.map(({ name, seconds }) => ({
    build: name,
    "median, s": median(seconds).toFixed(2),
    "range, s": `${Math.min(...seconds).toFixed(2)} to ${Math.max(...seconds).toFixed(2)}`,
    "median ratio to this": times(median(seconds.map((each, round) => each / builds[0].seconds[round]))),
  })),
);
