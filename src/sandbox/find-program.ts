import { spawnSync } from "node:child_process";
import { accessSync, constants, existsSync, readdirSync } from "node:fs";
import { homedir } from "node:os";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import { UsageError } from "../base/errors.js";
import { isRoot, unprivilegedAccount } from "./account.js";
import type { Program } from "./programs.js";

const USUAL_FOLDERS = ["/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin"];

/** The path of the program's server, if it is installed. */
export function findProgram(program: Program): string | undefined {
  const chosen = process.env[program.variable];
  const folder = (chosen ? [resolve(chosen)] : candidateFolders(program)).find((each) => holds(each, program));
  if (folder) return join(folder, program.executables[0]);
  if (!chosen) return undefined;
  throw new UsageError(`${program.variable} is ${chosen}, where ${program.name} cannot be run.`, {
    hint: `Set it to the folder that holds ${program.executables.join(" and ")}, or unset it.`,
  });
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

function candidateFolders(program: Program): string[] {
  const packaged = (program.folders ?? []).flatMap(expandVersions);
  return [...pathFolders(), ...packaged, ...USUAL_FOLDERS, join(cachePrefix(program), "bin")];
}

function pathFolders(): string[] {
  return (process.env.PATH ?? "")
    .split(delimiter)
    .filter(Boolean)
    .map((folder) => resolve(folder));
}

function expandVersions(pattern: string): string[] {
  const [before = "", after] = pattern.split("*");
  if (after === undefined) return [pattern];
  const parent = dirname(`${before}*`);
  const prefix = basename(`${before}*`).slice(0, -1);
  if (!existsSync(parent)) return [];
  return readdirSync(parent)
    .filter((entry) => entry.startsWith(prefix))
    .sort((a, b) => b.localeCompare(a, "en", { numeric: true }))
    .map((entry) => join(parent, entry, after));
}

function holds(folder: string, program: Program): boolean {
  if (!program.executables.every((name) => isExecutable(join(folder, name)))) return false;
  if (!program.refusesRoot) return true;
  const server = join(folder, program.executables[0]);
  return spawnSync(server, ["--version"], { ...unprivilegedAccount(), cwd: "/", stdio: "ignore" }).status === 0;
}

function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch {
    return false;
  }
}
