// Runs the tests' Python, which is made first if need be. Usage: npm run python -- -m pytest python
import { spawnSync } from "node:child_process";
import { toProblem } from "../src/base/errors.js";
import { ensurePython, pythonEnvironment } from "../test/support/launch/python.js";

const python = await ensurePython().catch((error) => {
  console.error(toProblem(error).message);
  process.exit(1);
});
process.exit(spawnSync(python, process.argv.slice(2), { stdio: "inherit", env: pythonEnvironment() }).status ?? 1);
