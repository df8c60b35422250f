import { spawnSync } from "node:child_process";
import { accessSync, constants, existsSync, readdirSync } from "node:fs";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import { UsageError } from "../base/errors.js";
import { unprivilegedAccount } from "./account.js";

/** How to recognise an installed server. */
export interface ServerFiles {
  name: string;
  /** Executables that must lie in one folder. The first is the server. */
  executables: [string, ...string[]];
  /** The variable that names that folder, for an install that would not be found. */
  variable: string;
  /** Where packages put it outside PATH. A `*` stands for a version; the newest wins. */
  folders?: string[];
  /** It refuses to run as root, so another account must be able to execute it. */
  refusesRoot?: boolean;
}

const USUAL_FOLDERS = ["/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin"];

/** The path of the server's executable, if it is installed. `otherFolders` are searched last. */
export function findServer(files: ServerFiles, otherFolders: string[] = []): string | undefined {
  const chosen = process.env[files.variable];
  const folders = chosen
    ? [resolve(chosen)]
    : [...pathFolders(), ...(files.folders ?? []).flatMap(expandVersions), ...USUAL_FOLDERS, ...otherFolders];
  const folder = folders.find((each) => canRunFrom(each, files));
  if (folder) return join(folder, files.executables[0]);
  if (!chosen) return undefined;
  throw new UsageError(`${files.variable} is ${chosen}, where ${files.name} cannot be run.`, {
    hint: `Set it to the folder that holds ${files.executables.join(" and ")}, or unset it.`,
  });
}

export function pathFolders(): string[] {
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

function canRunFrom(folder: string, files: ServerFiles): boolean {
  if (!files.executables.every((name) => isExecutable(join(folder, name)))) return false;
  if (!files.refusesRoot) return true;
  const server = join(folder, files.executables[0]);
  return spawnSync(server, ["--version"], { ...unprivilegedAccount(), cwd: "/", stdio: "ignore" }).status === 0;
}

export function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch (error) {
    // Most folders on PATH lack the file, and some are gone, closed to this user, or no folders at all.
    if (["ENOENT", "EACCES", "ENOTDIR", "ELOOP"].includes(Object(error).code)) return false;
    throw error;
  }
}
