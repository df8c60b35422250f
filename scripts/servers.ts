// Keeps a set of test servers running, so that a test run need not wait for its own.
// Usage: npm run servers [-- FILE]
import { rmSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { toProblem } from "../src/base/errors.js";
import { onExit } from "../src/cli/demo/processes.js";
import { startServers } from "../test/support/launch/all.js";

const file = resolve(process.argv[2] ?? ".test-servers.json");

const { addresses } = await startServers().catch((error) => {
  console.error(toProblem(error).message);
  process.exit(1);
});
writeFileSync(file, `${JSON.stringify(addresses, null, 2)}\n`, { mode: 0o600 });
onExit(() => rmSync(file, { force: true }));

for (const reason of Object.values(addresses.missing)) console.error(reason);
console.log(`The servers run until Ctrl-C. To use them:\n\n  COLDTHREAD_TEST_SERVERS=${file} npx vitest run [path]\n`);
