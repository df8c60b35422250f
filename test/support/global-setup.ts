import type { TestProject } from "vitest/node";
import { toProblem } from "../../src/base/errors.js";
import { run } from "../../src/cli/demo/processes.js";
import type { RunningServers } from "./launch/all.js";
import { ensurePython } from "./launch/python.js";
import { keptServers } from "./servers.js";
import { missingTools } from "./tools.js";

export default async function setup(project: TestProject): Promise<() => Promise<void>> {
  // Type errors are for `npm run typecheck`: they should not keep an unrelated test from running.
  const build = () => run(process.execPath, ["scripts/build.mjs", "--noCheck"], { cwd: project.config.root });
  const python = ensurePython().then(
    () => ({}),
    (error) => ({ python: toProblem(error).message }),
  );
  const [{ addresses, destroy }] = await Promise.all([findOrStartServers(), build()]).catch((error) => {
    console.error(`\n${toProblem(error).message}\n`);
    process.exit(1);
  });
  const lackOfPython = await python;
  Object.assign(addresses.missing, missingTools(), lackOfPython);
  const missing = Object.values(addresses.missing);
  if (missing.length > 0 && !["", "0", "false"].includes(process.env.CI ?? "")) {
    console.error(`\nUnder CI no test may be left out for want of a program.\n${missing.join("\n")}\n`);
    process.exit(1);
  }
  project.provide("servers", addresses);
  project.onTestsRerun(async () => void (await build()));
  return destroy;
}

async function findOrStartServers(): Promise<RunningServers> {
  const addresses = keptServers();
  if (addresses) return { addresses, destroy: async () => undefined };
  const { startServers } = await import("./launch/all.js");
  return startServers();
}
