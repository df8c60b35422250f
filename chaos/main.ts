import { fork } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Command, Option } from "commander";
import pLimit from "p-limit";
import { toProblem } from "../src/base/errors.js";
import { onExit } from "../src/cli/demo/processes.js";
import { positiveInteger } from "../src/cli/shared/flags.js";
import { ensurePython } from "../test/support/launch/python.js";
import { findTool } from "../test/support/tools.js";
import { BREAKAGES, type Breakage, copyBuild } from "./breakage.js";
import type { RoundOrder, RoundResult } from "./round.js";
import { problemsOfRun, type Round, summarise } from "./summary.js";

interface Flags {
  faults: number;
  rounds?: number;
  seed: number;
  break?: Breakage[];
}

/** A longer round has more threads, and is slower for each fault. */
const FAULTS_PER_ROUND = 500;
/** One for each kind of store. Either spends much of its time waiting. */
const ROUNDS_AT_ONCE = 2;
/** A round needs room for the faults that it must have. */
const FEWEST_FAULTS = 5;

/** A short run has one round, since most of its time goes on starting the site and on the disasters. */
function roundsFor(faults: number): number {
  return faults < 100 ? 1 : Math.max(ROUNDS_AT_ONCE, Math.ceil(faults / FAULTS_PER_ROUND));
}

function say(text: string): void {
  console.error(`${process.uptime().toFixed(0).padStart(5)} s  ${text}`);
}

async function runRound(order: RoundOrder, suffix: string): Promise<Round> {
  // From Node 22 on, the cache shortens each of the many restarts.
  const env = { ...process.env, NODE_COMPILE_CACHE: join(order.build, "compiled") };
  const child = fork(new URL("round.ts", import.meta.url), [JSON.stringify(order)], { env });
  const cancel = onExit(() => child.kill());
  let result: RoundResult = { cases: {}, work: {}, tally: [], postgres: "", problems: ["Its process ended early"] };
  child.on("message", (message: RoundResult) => {
    result = message;
  });
  await once(child, "close").finally(cancel);
  const { seed, store, faults, logFile } = order;
  const command = `npm run chaos -- --faults ${faults} --rounds 1 --seed ${seed}${suffix}`;
  if (result.problems.length === 0) say(`Round ${seed} (${store}) passed`);
  else say([`Round ${seed} (${store}) FAILED. Its log is ${logFile}`, ...result.problems].join("\n         "));
  return { ...result, command };
}

/** Whether the run passed. */
async function runChaos(flags: Flags): Promise<boolean> {
  const { faults, seed, rounds: count = roundsFor(faults) } = flags;
  if (faults < FEWEST_FAULTS * count) throw new Error(`Each round needs at least ${FEWEST_FAULTS} faults`);
  await ensurePython();
  if (!findTool("pg_repack")) say("Leaving out `reclaim`, which needs pg_repack");
  const [build, logs] = ["build", "logs"].map((name) => mkdtempSync(join(tmpdir(), `coldthread-chaos-${name}-`)));
  onExit(() => rmSync(`${build}`, { recursive: true, force: true, maxRetries: 5 }));
  copyBuild(`${build}`, flags.break);

  say(`Starting on ${faults} faults, in ${count} round${count === 1 ? "" : "s"}, with logs in ${logs}`);
  const suffix = flags.break ? ` --break ${flags.break.join(" ")}` : "";
  const orders = Array.from(
    { length: count },
    (_, at): RoundOrder => ({
      seed: seed + at,
      store: (seed + at) % 2 === 1 ? "bucket" : "folder",
      faults: Math.floor((faults + at) / count),
      broken: flags.break !== undefined,
      build: `${build}`,
      logFile: join(`${logs}`, `round-${seed + at}.log`),
    }),
  );
  const rounds = await pLimit(ROUNDS_AT_ONCE).map(orders, (order) => runRound(order, suffix));
  const command = `npm run chaos -- --faults ${faults}${flags.rounds ? ` --rounds ${count}` : ""} --seed ${seed}${suffix}`;
  const problems = problemsOfRun(rounds);
  console.log(summarise({ command, seconds: process.uptime(), rounds, problems }));
  if (problems.length === 0) rmSync(`${logs}`, { recursive: true });
  return problems.length === 0;
}

const program = new Command("npm run chaos --")
  .description("Runs coldthread under faults, on servers of its own, and checks that it keeps its promises.")
  .option("--faults <count>", "how many must hit", positiveInteger("--faults"), FAULTS_PER_ROUND)
  .option(
    "--rounds <count>",
    `each has a site and a verdict of its own (default: one for ${FAULTS_PER_ROUND} faults, and two from 100)`,
    positiveInteger("--rounds"),
  )
  .option(
    "--seed <number>",
    "of the first round: it fixes the store and the choices, but not their timing",
    positiveInteger("--seed"),
    1,
  )
  .addOption(
    new Option("--break <part...>", "break the product, to see the check fail").choices(Object.keys(BREAKAGES)),
  );

try {
  process.exitCode = (await runChaos(program.parse().opts<Flags>())) ? 0 : 1;
} catch (error) {
  console.error(toProblem(error).message);
  process.exitCode = 2;
}
