// Installs the servers that the tests and `npm run demo` need. None of this ships in the package.
import { existsSync, rmSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import pLimit from "p-limit";
import { toProblem, UsageError } from "../../src/base/errors.js";
import {
  findServer,
  isExecutable,
  POSTGRES_FILES,
  pathFolders,
  type ServerFiles,
} from "../../src/cli/demo/postgres.js";
import { isRoot, onExit, run } from "../../src/cli/demo/processes.js";

/** A server program, and what each package manager calls it. */
export interface Program extends ServerFiles {
  conda?: string;
  apt?: string;
  brew: string;
}

export const POSTGRES: Program = { ...POSTGRES_FILES, conda: "postgresql", apt: "postgresql", brew: "postgresql@17" };

/** The path of the program's server, if it is installed, by these scripts or otherwise. */
export function findProgram(program: Program): string | undefined {
  return findServer(program, [join(cachePrefix(program), "bin")]);
}

export function onPath(executable: string): boolean {
  return pathFolders().some((folder) => isExecutable(join(folder, executable)));
}

/** Where a conda package of the program is installed. */
export function cachePrefix(program: Program): string {
  const name = program.conda ?? program.executables[0];
  // No other account can execute what lies under root's home.
  if (program.refusesRoot && isRoot()) return join("/var/cache/coldthread", name);
  return join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "coldthread", name);
}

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

const SERVICE_POLICY = "/usr/sbin/policy-rc.d";

/** Installs a Debian package without starting its service. Needs root. */
async function installWithApt(name: string): Promise<void> {
  const env = { ...process.env, DEBIAN_FRONTEND: "noninteractive" };
  await run("apt-get", ["update", "-qq"], { env });

  // Debian asks this script before it starts a service, and 101 means no. An administrator's own script stays.
  const isOurs = !existsSync(SERVICE_POLICY);
  const removePolicy = (): void => {
    if (isOurs) rmSync(SERVICE_POLICY, { force: true });
  };
  if (isOurs) writeFileSync(SERVICE_POLICY, "#!/bin/sh\nexit 101\n", { mode: 0o755 });
  const cancelOnExit = onExit(removePolicy);
  try {
    await run("apt-get", ["install", "-qqy", "--no-install-recommends", name], { env });
  } finally {
    cancelOnExit();
    removePolicy();
  }
}
