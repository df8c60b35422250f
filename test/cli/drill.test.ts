import { expect, test } from "vitest";
import { archive } from "../../src/index.js";
import { runCli, startCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { connect, untilBlocked } from "../support/interference.js";

async function copied() {
  const { db } = await databaseWith("a", "b");
  const context = testContext(db);
  await archive(context, { ...EVERYTHING, mode: "copy" });
  return { db, env: envOf(context) };
}

test("a difference ends in exit code 5", async () => {
  const { db, env } = await copied();
  await db.query("update checkpoint_blobs set type = 'x' where thread_id = 'b'");
  const [sound, both] = await Promise.all([
    runCli(["drill", "a", "--json"], env),
    runCli(["drill", "--sample", "100%"], env),
  ]);
  expect([sound.code, sound.json().passed, both.code]).toEqual([0, true, 5]);
  expect(both.stdout).toMatch(/identical +a .*DIFFERENT +b .*The drill FAILED/s);
});

test.each(["SIGINT", "SIGKILL"] as const)("%s between restoring and comparing leaves no schema", async (signal) => {
  const { db, env } = await copied();
  const blocker = await connect(db.adminUrl);
  await blocker.query("begin; lock table checkpoint_writes");
  const running = startCli(["drill"], env);
  await untilBlocked(db);
  running.signal(signal);
  await (signal === "SIGINT" ? running.waitForOutput("Stopping") : running.exited);
  await blocker.query("rollback");
  expect((await running.exited).code).toBe(signal === "SIGINT" ? 1 : null);
  expect(await db.admin("select from pg_namespace where nspname like 'coldthread_drill%'")).toEqual([]);
});
