import { expect, test } from "vitest";
import { runCli } from "../support/cli.js";
import { envOf, testContext } from "../support/coldthread.js";
import { archiveOnly } from "../support/compliance.js";
import { databaseWith } from "../support/conversations.js";
import { startServer, threadPath } from "../support/serving.js";

test("the API's errors name no flag, and the command line names it for the same mistakes", async () => {
  const { db, agent } = await databaseWith("retained", "reused");
  const context = testContext(db);
  await archiveOnly(context, "retained", "reused");
  await agent.say("reused", "another conversation under the same id");
  const { admin } = await startServer(context);
  const erase = (body: object) => admin.post("/api/v1/erasures", { reason: "asked", dryRun: true, ...body });

  const mistakes = [
    {
      ask: () => admin.get("/api/v1/threads?where=tenant"),
      command: ["threads", "--where", "tenant"],
      cause: "is not KEY=VALUE",
      flag: "--where tenant=acme",
    },
    {
      ask: () => erase({}),
      command: ["erase", "--reason", "asked", "--dry-run"],
      cause: "No thread was named",
      flag: "--threads-from",
    },
    {
      ask: () => erase({ threadIds: ["unknown"] }),
      command: ["erase", "unknown", "--reason", "asked", "--dry-run"],
      cause: "There is no thread",
      flag: "plan --all",
    },
    // Inside a receipt.
    {
      ask: () => erase({ threadIds: ["retained"] }),
      command: ["erase", "retained", "--reason", "asked", "--dry-run", "--json"],
      cause: "must be retained until",
      flag: "--override-retention",
    },
    // Stored by the worker that met it.
    {
      ask: async () => {
        await admin.post(threadPath("reused", "/restore?wait=true"));
        return admin.get("/api/v1/jobs");
      },
      command: ["restore", "reused", "--queue", "--json"],
      cause: "A different conversation has the id",
      flag: "--as NEW_ID",
    },
  ];
  for (const { ask, command, cause, flag } of mistakes) {
    const answer = (await ask()).bytes.toString();
    expect(answer).toContain(cause);
    expect(answer).not.toMatch(/\s--[a-z]|"--[a-z]|cliMessage/);

    const { stdout, stderr } = await runCli(command, envOf(context));
    for (const output of command.includes("--json") ? [stdout, stderr] : [stderr]) {
      expect(output).toContain(cause);
      expect(output).toContain(flag);
      expect(output).not.toContain("cliMessage");
    }
  }
});
