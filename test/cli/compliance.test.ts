import { expect, test } from "vitest";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";

test("an officer holds a thread, is refused its erasure, releases it, and gets a receipt", async () => {
  const { db } = await databaseWith("-a\u001b");
  const env = envOf(testContext(db));
  const run = (...args: string[]) => runCli([...args, "--actor", "officer", "--", "-a\u001b"], env);
  const grounds = ["--case", "LIT-1", "--reason", "court order"];

  expect(await run("hold", "add", ...grounds)).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/holds 1 thread/),
  });
  expect(JSON.parse((await run("hold", "list", "--json")).stdout)).toMatchObject({
    threadId: "-a\u001b",
    case: "LIT-1",
  });
  expect(await run("erase", "--reason", "asked")).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/--dry-run.*--yes/),
  });
  expect(await run("erase", "--reason", "asked", "--yes", "--override-retention")).toMatchObject({
    code: 4,
    stderr: expect.stringMatching(/legal hold \(case "LIT-1"\)/),
  });
  expect((await run("hold", "release", ...grounds)).stdout).toMatch(/1 erasure waited/);
  const { code, stdout } = await runCli(["erase", "--pending", "--yes"], env);
  expect(code).toBe(0);
  expect(stdout).toMatch(/^Erased: "-a\\u001b"\n.*destroyed .* live rows, 1 archive.*long-term store/s);
});
