import { execFile } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { pythonEnvironment } from "../support/launch/python.js";
import { servers } from "../support/servers.js";
import { temporaryFolder } from "../support/stores.js";
import { findTool, requireTool } from "../support/tools.js";

test.skipIf(!findTool("python"))(
  "the Python package passes its own tests, in python/tests",
  async ({ signal }) => {
    const file = join(temporaryFolder(), "servers.json");
    writeFileSync(file, JSON.stringify(servers()), { mode: 0o600 });
    const env = { ...pythonEnvironment(), COLDTHREAD_TEST_SERVERS: file };
    const args = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "python"];
    const { failed, output } = await new Promise<{ failed: boolean; output: string }>((resolve) =>
      execFile(requireTool("python"), args, { env, signal, maxBuffer: 64 << 20 }, (error, stdout, stderr) =>
        resolve({ failed: error !== null, output: stdout + stderr }),
      ),
    );
    expect(failed, output).toBe(false);
    expect(output).toMatch(/^\d+ passed(, \d+ warnings?)? in /m);
  },
  600_000,
);
