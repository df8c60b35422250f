// One round, in a process of its own: it starts a site, strikes it, checks it, and sends main.ts the result.

import { createWriteStream } from "node:fs";
import { removeAll } from "../src/cli/demo/throwaway-server.js";
import { withCleanup } from "../test/support/cleanup.js";
import { isolateEnvironment } from "../test/support/environment.js";
import { temporaryFolder } from "../test/support/stores.js";
import type { Findings } from "./check/findings.js";
import { Crew } from "./crew.js";
import { Director } from "./director.js";
import { everyFault } from "./faults.js";
import { Random } from "./random.js";
import { createSite, type SiteOptions } from "./site.js";
import { judge } from "./verdict.js";

export interface RoundOrder extends Omit<SiteOptions, "log" | "folder"> {
  seed: number;
  faults: number;
  /** With a safeguard gone, some operator may never succeed. */
  broken: boolean;
  /** Gets each strike, each turn, what the product says, and at the end the journal. */
  logFile: string;
}

export interface RoundResult extends Pick<Findings, "cases" | "work" | "problems"> {
  tally: Director["tally"];
  postgres: string;
}

const LAST_OPERATORS = 120_000;

async function runRound(order: RoundOrder, log: SiteOptions["log"]): Promise<RoundResult> {
  const random = new Random(`${order.seed}`);
  const folder = temporaryFolder();
  const site = await createSite({ ...order, folder, log });
  // This follows the ends of the servers, and of the disk that is mounted in it.
  process.on("exit", () => removeAll(folder));
  const { findings } = site;
  const postgres = (await site.admin.query("show server_version")).rows[0].server_version.split(" ")[0];
  const crew = new Crew(site, random.fork("crew"));
  const director = new Director(everyFault(site), order.faults, crew, random.fork("strikes"));
  try {
    log("Starting");
    await crew.start(director.watch);
    if (!(await director.run()))
      findings.problems.push(`The faults stopped finding their steps after ${director.hits}`);
    log("The faults are over");
    await crew.stop(order.broken ? LAST_OPERATORS / 8 : LAST_OPERATORS);
    log("Checking");
    await judge(crew);
  } catch (error) {
    log(`${Object(error).stack}`);
    findings.problems.push(`The round could not go on: ${error}`);
    await crew.stop();
  }
  log(`Done: ${findings.problems.join("\n")}`);
  return { ...findings, tally: director.tally, postgres };
}

const order: RoundOrder = JSON.parse(`${process.argv[2]}`);
isolateEnvironment(process.env, { postgres: { url: "", port: 0 }, missing: {} });
delete process.env.COLDTHREAD_REMOVE;
process.on("disconnect", () => process.exit(1));
const file = createWriteStream(order.logFile);
const log = (text: string): void => void file.write(`${new Date().toISOString().slice(11, 23)} ${text.trimEnd()}\n`);
await withCleanup(async () => {
  const result = await runRound(order, log);
  await Promise.all([new Promise((sent) => process.send?.(result, sent)), new Promise((end) => file.end(end))]);
  // Each server and process ends when this one exits, which is quicker than closing them in order.
  process.exit();
});
