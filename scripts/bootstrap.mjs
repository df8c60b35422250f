// Makes a fresh clone ready: installs the dependencies if they are missing or stale, then builds.
// It runs before anything is installed, so it imports only from Node. Usage: bootstrap.mjs [--no-build]
import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

if (Number.parseInt(process.versions.node, 10) < 20) {
  console.error(`coldthread needs Node 20 or later, and this is ${process.version}.`);
  process.exit(1);
}
if (!isInstalled()) {
  console.error("Installing the dependencies with npm ci.");
  run("npm", ["ci", "--include=dev", "--no-audit", "--no-fund", "--loglevel=error"]);
}
if (!process.argv.includes("--no-build")) run(process.execPath, ["scripts/build.mjs"]);

/** npm lists what it installed in a lock file of its own, which it writes last. */
function isInstalled() {
  const installed = installedPackages();
  return Object.entries(packagesIn("package-lock.json")).every(([path, wanted]) =>
    path in installed ? installed[path].version === wanted.version : path === "" || wanted.optional,
  );
}

function packagesIn(lockFile) {
  return JSON.parse(readFileSync(lockFile, "utf8")).packages;
}

function installedPackages() {
  try {
    return packagesIn("node_modules/.package-lock.json");
  } catch (error) {
    // Nothing is installed yet, or an install was cut short. Either way `npm ci` is next.
    if (error.code === "ENOENT" || error instanceof SyntaxError) return {};
    throw error;
  }
}

function run(program, args) {
  // Everything goes to stderr: stdout belongs to the command that follows.
  const { status, error } = spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  if (error) console.error(`Could not run ${program}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}
