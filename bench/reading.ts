// `search` and `extract` against `verify` of the same archives, at two sizes.
// Usage: npm run bench:reading -- [--threads 2000] [--threads 20000] [--rounds 3] [--workload chat]
import { deepStrictEqual } from "node:assert";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { CLI, type Measured, measure, median } from "./measure.js";
import { ARCHIVE_ALL, expectRows, printTable, startRig, times } from "./rig.js";
import { WORKLOADS } from "./workloads.js";

const { values } = parseArgs({
  options: {
    threads: { type: "string", multiple: true, default: ["2000", "20000"] },
    rounds: { type: "string", default: "3" },
    workload: { type: "string", default: "chat" },
  },
});
const rig = await startRig();

/** Runs each command once, and checks that it did all of its work. */
async function round(threads: number, env: Record<string, string>): Promise<Record<string, Measured>> {
  const run = async (args: string[], summary: (stdout: string) => unknown, expected: unknown) => {
    const measured = await measure(CLI, args, env);
    deepStrictEqual(summary(measured.stdout), expected, args.join(" "));
    return measured;
  };
  const search = (args: string[], found: number) => {
    const line = `Found in ${found.toLocaleString("en-US")} of ${threads.toLocaleString("en-US")} threads.`;
    return run(["search", ...args], (stdout) => stdout.trimEnd().split("\n").at(-1), line);
  };
  const out = await mkdtemp(join(tmpdir(), "coldthread-extract-"));
  const extract = (read: number) => run(["extract", "--out", out, "--json"], (stdout) => JSON.parse(stdout).read, read);
  try {
    return {
      verify: await run(["verify", "--json"], (stdout) => JSON.parse(stdout).checked, threads),
      "search, found in none": await search(["I don't want a refund"], 0),
      "search, found in all": await search(["the"], threads),
      "search --tool, found in all": await search(["--tool", "search"], threads),
      extract: await extract(threads),
      "extract again": await extract(0),
    };
  } finally {
    await rm(out, { recursive: true });
  }
}

console.log(`Node ${process.versions.node}, ${values.workload} threads\n`);
try {
  for (const threads of values.threads.map(Number)) {
    const db = await rig.databaseWith({ ...WORKLOADS[values.workload], threads });
    const env = rig.envFor(db);
    await measure(CLI, ARCHIVE_ALL, env);
    await expectRows(db, 0);
    await db.admin("vacuum analyze");
    const rounds: Record<string, Measured>[] = [];
    while (rounds.length < Number(values.rounds)) rounds.push(await round(threads, env));
    const middle = (name: string, figure: "seconds" | "megabytes") => median(rounds.map((runs) => runs[name][figure]));
    printTable(
      Object.keys(rounds[0]).map((name) => ({
        [`${threads} threads`]: name,
        s: middle(name, "seconds").toFixed(1),
        "ms a thread": ((1000 * middle(name, "seconds")) / threads).toFixed(2),
        "against verify": times(middle(name, "seconds") / middle("verify", "seconds")),
        "peak, MB": middle(name, "megabytes").toFixed(0),
      })),
    );
    await db.drop();
  }
} finally {
  await rig.stop();
}
