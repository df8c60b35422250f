// Builds for `npm pack`, `npm publish`, `npm link` and an install from git, all of which run `prepare`.
// So do `npm ci` and `npm install` in a clone, where it does nothing: what follows them builds for itself.
import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, realpathSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

const { npm_command: command, npm_config_local_prefix: project, npm_config_global: global } = process.env;
const inOwnProject = project !== undefined && realpathSync(project) === process.cwd() && global !== "true";
if (inOwnProject && ["ci", "install", "update"].includes(command)) process.exit(0);

// npm passes -g on to the install in its temporary clone, and then unpacks into that clone and deletes it.
if (global === "true" && "_PACOTE_NO_PREPARE_" in process.env) {
  console.error("npm cannot install coldthread globally from git. In a clone, run `npm pack`, and install that file.");
  process.exit(1);
}

// The compiler must be installed here, whatever npm was told to do with the package.
const env = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !/^npm_config_(global|location|prefix|dry_run)$/i.test(name)),
);
const { status } = spawnSync(process.execPath, ["scripts/bootstrap.mjs"], { stdio: "inherit", env });
if (status !== 0) process.exit(status ?? 1);

// tsc leaves behind what it made of a file that has since been removed.
for (const folder of ["src", "workers"]) {
  for (const name of readdirSync(join("dist", folder), { recursive: true })) {
    const source = join(folder, name.replace(/\.(d\.ts|js)$/, ".ts"));
    if (!existsSync(source)) rmSync(join("dist", folder, name), { recursive: true, force: true });
  }
}
