import { execFileSync } from "node:child_process";
import { expect, it } from "vitest";
import { submitJob } from "../../src/core/jobs.js";
import { archive, rebuild, runs } from "../../src/index.js";
import { sweepOrder } from "../../src/sweep/record.js";
import { EVERYTHING } from "../support/coldthread.js";
import { eraseNow, wholeDump } from "../support/compliance.js";
import { dumpRows } from "../support/postgres.js";
import { postgresTool } from "../support/postgres-tools.js";
import { deployment, queuesOf, sibling, startWorker, until } from "../workers/support.js";

it("runs no job of a backup that is restored in place, and keeps no erased id in one", async () => {
  const erased = "ada@example.com";
  const { context, db } = await deployment("postgres", [erased, "a", "b"]);
  await archive(context, { ...EVERYTHING, threadIds: [erased, "a"], limit: 1 });
  const { queues } = await queuesOf(context);
  await submitJob(context, sweepOrder(context.settings, { ...EVERYTHING, limit: 1 }), queues);
  await submitJob(context, { kind: "restore", request: { schema: "public", threadIds: [erased] } }, queues);
  // A rebuild of a catalog that has lost nothing leaves its jobs alone.
  await rebuild(context);
  expect(await runs(context)).toMatchObject([{ finishedAt: null }, { status: "partial", canRetry: true }]);
  const rows = await dumpRows(db);
  const backup = execFileSync(await postgresTool("pg_dump"), ["--clean", db.adminUrl]);

  await archive(context, { ...EVERYTHING, threadIds: ["a"] });
  expect(await eraseNow(context, erased)).toMatchObject([{ outcome: "erased" }]);
  execFileSync(await postgresTool("psql"), ["-q", "-v", "ON_ERROR_STOP=1", db.adminUrl], { input: backup });
  const restored = sibling(context);
  expect(await rebuild(restored)).toMatchObject({ inService: true, problems: [] });
  expect(await wholeDump(db)).not.toContain(erased);

  await startWorker(restored);
  await until(async () => (await runs(restored))[0].finishedAt);
  expect(await runs(restored)).toMatchObject([
    { status: "failed", error: expect.stringContaining("rebuilt"), totals: null, canRetry: false },
    { status: "partial", totals: { archived: 1 }, canRetry: false },
  ]);
  expect(await dumpRows(db)).toEqual(rows);
});
