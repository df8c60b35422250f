import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, mkdtempSync, readFileSync, renameSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { cachePrefix, onPath } from "../../../scripts/installers/programs.js";
import { toProblem, UsageError } from "../../../src/base/errors.js";
import { run } from "../../../src/cli/demo/processes.js";

const inProject = (path: string) => fileURLToPath(new URL(`../../../${path}`, import.meta.url));
const inCache = (name: string) => cachePrefix({ name, executables: [name], variable: "", brew: "" });

const REQUIREMENTS = inProject("python/tests/requirements.txt");
/** pip would take minutes over these packages. */
const UV = "uv==0.14.0";
/** Aegra needs 3.12. */
const IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 12))";

const digest = createHash("sha256").update(readFileSync(REQUIREMENTS)).digest("hex").slice(0, 12);
const FOLDER = inCache(`python-${digest}`);
const PYTHON = join(FOLDER, "bin", "python");

/** The tests' Python, which has the pinned packages, if it has been made. */
export function findPython(): string | undefined {
  return existsSync(PYTHON) ? PYTHON : undefined;
}

/** In which it imports `coldthread`, and the graphs in test/python, from this checkout. */
export function pythonEnvironment(): NodeJS.ProcessEnv {
  return { ...process.env, PYTHONPATH: `${inProject("python")}:${inProject("test/python")}`, PYTHONUTF8: "1" };
}

/** Makes it if need be. The folder takes its name last, so that a run killed halfway leaves none half made. */
export async function ensurePython(): Promise<string> {
  if (findPython()) return PYTHON;
  console.error("Installing the tests' Python packages, once.");
  mkdirSync(dirname(FOLDER), { recursive: true });
  const draft = mkdtempSync(`${FOLDER}-draft-`);
  const python = join(draft, "bin", "python");
  try {
    await run(await interpreter(), ["-m", "venv", draft]);
    await run(python, ["-m", "pip", "install", "--quiet", "--only-binary", ":all:", UV]);
    await run(python, ["-m", "uv", "pip", "install", "--quiet", "--only-binary", ":all:", "-r", REQUIREMENTS]);
    // What is there has lost its interpreter, unless another run has just made it.
    if (findPython()) return PYTHON;
    rmSync(FOLDER, { recursive: true, force: true });
    renameSync(draft, FOLDER);
    return PYTHON;
  } catch (cause) {
    throw new UsageError(`The tests' Python could not be made (${toProblem(cause).message}).`, {
      hint: "It needs PyPI, and either Python 3.12 or later with venv, or micromamba.",
      cause,
    });
  } finally {
    rmSync(draft, { recursive: true, force: true });
  }
}

async function interpreter(): Promise<string> {
  const chosen = process.env.SANDBOX_PYTHON_BIN;
  if (chosen) return join(chosen, "python3");
  const prefix = inCache("python");
  const fromConda = join(prefix, "bin", "python3");
  for (const candidate of ["python3.13", "python3.12", "python3", fromConda]) {
    if (spawnSync(candidate, ["-c", IS_RECENT]).status === 0) return candidate;
  }
  if (!onPath("micromamba")) throw new UsageError("No Python 3.12 or later is on PATH");
  await run("micromamba", ["create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", "python=3.12"]);
  return fromConda;
}
