import { Command, Option } from "commander";
import { toProblem } from "../src/base/errors.js";
import { positiveInteger } from "../src/cli/shared/flags.js";
import { withCleanup } from "../test/support/cleanup.js";
import { BREAKAGES, type Breakage } from "./breakage.js";
import { Crew } from "./crew.js";
import { Director, deal } from "./director.js";
import { everyFault } from "./faults.js";
import { Random } from "./random.js";
import { summarise } from "./summary.js";
import { judge } from "./verdict.js";
import { createWorld } from "./world.js";

interface Flags {
  faults?: number;
  seed: string;
  break?: Breakage;
  verbose?: boolean;
}

function say(text: string): void {
  console.error(`${process.uptime().toFixed(1).padStart(6)} s  ${text}`);
}

/** Whether the run passed. */
async function runChaos(flags: Flags): Promise<boolean> {
  const random = new Random(flags.seed);
  const { world, sites } = await createWorld(flags.break, flags.verbose ? say : () => {});
  if (!world.disk.method) say("Leaving out the full disk, which needs the right to mount, or prlimit");
  const faults = everyFault(world);
  const count = flags.faults ?? faults.length;
  const crews = sites.map((site) => new Crew(site, random.fork(site.name)));
  const director = new Director(deal(faults, count, random.fork("deck")), crews, random.fork("strikes"));

  say(`Starting on ${count} faults, with seed ${flags.seed}`);
  await Promise.all(crews.map((crew) => crew.start(director.watch)));
  let reported = 0;
  const unfired = await director
    .run((hits) => {
      if (hits < reported + 50 && hits < count) return;
      reported = hits;
      say(`${hits} of ${count} faults`);
    })
    .finally(() => Promise.all(crews.map((crew) => crew.stop())));

  say("Checking");
  const verdicts = await Promise.all(crews.map(judge));
  const problems = [
    ...unfired.map(({ kind, variant }) => `This fault never found its step, or never ended: ${kind}, ${variant}`),
    ...sites.flatMap(({ name, problems }) => problems.map((problem) => `With the ${name} store: ${problem}`)),
  ];
  const command = `npm run chaos -- --faults ${count} --seed ${flags.seed}${flags.break ? ` --break ${flags.break}` : ""}`;
  const postgres = (await sites[0]?.admin.query("show server_version"))?.rows[0].server_version.split(" ")[0];
  console.log(summarise({ command, seconds: process.uptime(), postgres, faults, director, crews, verdicts, problems }));
  return problems.length === 0;
}

const program = new Command("npm run chaos --")
  .description("Runs coldthread under faults, on servers of its own, and checks that no row is lost.")
  .option("--faults <count>", "how many must hit; by default, each once", positiveInteger("--faults"))
  .option("--seed <seed>", "fixes the order of the faults and the users' choices, but not their timing", "1")
  .addOption(new Option("--break <part>", "break the product, to see the check fail").choices(Object.keys(BREAKAGES)))
  .option("--verbose", "show each strike, and what the product says");

try {
  const flags = program.parse().opts<Flags>();
  process.exitCode = (await withCleanup(() => runChaos(flags))) ? 0 : 1;
} catch (error) {
  console.error(program.opts().verbose ? error : toProblem(error).message);
  process.exitCode = 2;
}
// A job that never ended would keep the process.
process.stdout.write("", () => process.exit());
