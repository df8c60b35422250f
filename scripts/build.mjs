// Compiles into dist/, bundles the console, and makes the command executable. Arguments go to tsc.
import { spawnSync } from "node:child_process";
import { chmodSync, existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { buildWeb } from "./build-web.mjs";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

const tsc = ["node_modules/typescript/bin/tsc", ...process.argv.slice(2)];
const { status } = spawnSync(process.execPath, tsc, { stdio: "inherit" });
if (existsSync("dist/src/cli/main.js")) chmodSync("dist/src/cli/main.js", 0o755);
await buildWeb();
process.exit(status ?? 1);
