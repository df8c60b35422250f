// Builds the last release from the git history, once, with the dependencies that it had.
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { cachePrefix } from "../../scripts/installers/programs.js";
import { run } from "../../src/cli/demo/processes.js";

const COMMIT = "b7bf193f4e10246d4290533310c35200e0a26e76";
const name = `release-${COMMIT.slice(0, 7)}`;

export const PROJECT = fileURLToPath(new URL("../..", import.meta.url));
export const RELEASE = cachePrefix({ name, executables: [name], variable: "", brew: "" });

/** The folder takes its name last, so that a run killed halfway leaves none half made. */
export async function buildRelease(): Promise<void> {
  if (existsSync(RELEASE)) return;
  mkdirSync(dirname(RELEASE), { recursive: true });
  const draft = mkdtempSync(`${RELEASE}-draft-`);
  try {
    await run("git", ["archive", "--output", join(draft, "source.tar"), COMMIT], { cwd: PROJECT }).catch((cause) => {
      throw new Error(`This clone lacks commit ${COMMIT}. Run \`git fetch --unshallow\`.`, { cause });
    });
    await run("tar", ["xf", "source.tar"], { cwd: draft });
    await run("npm", ["ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"], { cwd: draft });
    await run(process.execPath, ["scripts/build.mjs", "--noCheck"], { cwd: draft });
    if (!existsSync(RELEASE)) renameSync(draft, RELEASE);
  } finally {
    rmSync(draft, { recursive: true, force: true });
  }
}
