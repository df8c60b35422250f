// Runs `coldthread demo` from a clone, installing a Postgres first if this machine has none. Usage: npm run demo [-- --serve]
import { dirname } from "node:path";
import { toProblem } from "../src/base/errors.js";
import { ensureProgram, POSTGRES } from "./installers/programs.js";

const postgres = await ensureProgram(POSTGRES).catch((error) => {
  const { message, exitCode } = toProblem(error);
  console.error(message);
  process.exit(exitCode);
});
process.env[POSTGRES.variable] = dirname(postgres);
process.argv.splice(2, 0, "demo");
await import(new URL("../dist/src/cli/main.js", import.meta.url).href);
