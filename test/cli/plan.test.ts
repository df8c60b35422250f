import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { archive } from "../../src/index.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING, envOf, testContext } from "../support/coldthread.js";
import { databaseWith } from "../support/conversations.js";
import { readOnlyUrl } from "../support/read-only.js";
import { temporaryFolder } from "../support/stores.js";

test("plan prints threads alone as JSON lines, totals apart, and no id as an escape sequence", async () => {
  const { db, agent } = await databaseWith("done\u001b[2J");
  await agent.say("asking", "a refund");
  await archive(testContext(db));
  const env = { COLDTHREAD_DATABASE_URL: await readOnlyUrl(db, "public") };
  const run = (...args: string[]) => runCli(["plan", "--as-of", "2100-01-01", ...args], env);
  const [all, summary, text] = await Promise.all([run("--all", "--json"), run("--summary", "--json"), run()]);
  expect(all.lines()).toMatchObject([
    { threadId: "asking", schema: "public", state: "waiting", action: "keep", reason: "waiting, never archived" },
    { state: "finished", action: "archive", lastActivity: expect.stringMatching(/Z$/) },
  ]);
  expect(all.stderr).toMatch(/would archive 1 of 2 threads.*legal holds, rests after a restore .* are unknown/s);
  expect(summary.json()).toMatchObject({ archive: 1, keep: 1, objects: 1, catalog: "denied" });
  expect(text.stdout).toMatch(/done\\u001b\[2J.*will not shrink.*nothing is destroyed/s);
  expect(text.stdout).not.toContain("asking");
  expect([all.code, summary.code, text.code]).toEqual([0, 0, 0]);
});

test("plan warns of approvals that would go, and of archives that expiry would destroy", async () => {
  const { db, agent } = await databaseWith("done");
  await agent.say("asking", "a refund");
  const config = join(temporaryFolder(), "coldthread.yaml");
  const rule = "{ name: acme, match: { metadata: { tenant: acme } }, keep: 7y }";
  writeFileSync(config, `policy: { waiting: 90d, rules: [${rule}] }\nretention: { thenDelete: true, grace: 10d }`);
  const { stdout, stderr } = await runCli(["plan", "--config", config, "--as-of", "2100-01-01"], {
    COLDTHREAD_DATABASE_URL: db.url,
  });
  expect(stdout).toMatch(
    /1 finished, 1 waiting.*rule acme applies to 0 threads.*over for 2 threads.*until 2100-01-11/s,
  );
  expect(stderr).toMatch(/has "tenant".*1 thread waiting for a person.*2 threads .* past retention.*2100-01-11/s);
});

test("stats and runs report a sweep", async () => {
  const { db } = await databaseWith("a", "b");
  const context = testContext(db);
  await archive(context);
  await archive(context, { ...EVERYTHING, limit: 1 });
  const run = (...args: string[]) => runCli(args, envOf(context));
  const [stats, table, last] = await Promise.all([run("stats"), run("runs"), run("runs", "--limit", "1", "--json")]);
  expect(stats.stdout).toMatch(/finished +1 .*█.*Archived +1 thread in 1 archive/s);
  expect(table.stdout).toMatch(/^ RUN.*\n +2 .*stopped early \(limit\)\n +1 .*tester\n$/);
  expect(last.lines()).toMatchObject([{ id: 2, outcome: "done", totals: { archived: 1 } }]);
});
