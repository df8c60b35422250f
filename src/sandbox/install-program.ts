import pLimit from "p-limit";
import { toProblem, UsageError } from "../base/errors.js";
import { isRoot } from "./account.js";
import { installWithApt } from "./apt.js";
import { cachePrefix, findProgram, onPath } from "./find-program.js";
import type { Program } from "./programs.js";
import { run } from "./run.js";

interface Installer {
  name: string;
  install(): Promise<unknown>;
}

// Package managers lock their caches, so installs take turns.
const inTurn = pLimit(1);

/** The path of the program's server, which is installed first if it is missing and can be had. */
export async function ensureProgram(program: Program): Promise<string> {
  return findProgram(program) ?? inTurn(() => findProgram(program) ?? install(program));
}

async function install(program: Program): Promise<string> {
  const failures: string[] = [];
  for (const installer of installersFor(program)) {
    console.error(`Installing ${program.name} with ${installer.name}, once.`);
    await installer.install().catch((error: unknown) => failures.push(toProblem(error).message));
    const found = findProgram(program);
    if (found) return found;
  }
  const tried = failures.length > 0 ? ` (${failures.join("; ")})` : "";
  throw new UsageError(`${program.name} is not installed${tried}.`, { hint: `Run: ${installLine(program)}` });
}

function installersFor(program: Program): Installer[] {
  const { conda, apt } = program;
  const installers: Installer[] = [];
  if (conda && onPath("micromamba")) {
    installers.push({ name: "micromamba", install: () => run("micromamba", condaArguments(program, conda)) });
  }
  if (apt && isRoot() && onPath("apt-get")) installers.push({ name: "apt", install: () => installWithApt(apt) });
  return installers;
}

function condaArguments(program: Program, name: string): string[] {
  return ["create", "-qy", "-p", cachePrefix(program), "--override-channels", "-c", "conda-forge", name];
}

function installLine(program: Program): string {
  if (process.platform === "darwin") return `brew install ${program.brew}`;
  if (program.apt && (onPath("apt-get") || !program.conda)) return `sudo apt-get install ${program.apt}`;
  return ["micromamba", ...condaArguments(program, program.conda ?? program.executables[0])].join(" ");
}
