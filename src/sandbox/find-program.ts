import { homedir } from "node:os";
import { join } from "node:path";
import { isRoot } from "./account.js";
import { findServer, isExecutable, pathFolders } from "./find-server.js";
import type { Program } from "./programs.js";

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
