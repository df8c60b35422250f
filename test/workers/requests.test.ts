import { describe, expect, it } from "vitest";
import { archive, archiveOnQueue, pause, restore, restoreOnQueue, runs, show } from "../../src/index.js";
import { archivedIds } from "../support/catalog.js";
import { runCli } from "../support/cli.js";
import { EVERYTHING } from "../support/coldthread.js";
import { toProblem } from "../support/internals.js";
import { entriesOf } from "../support/journal.js";
import { pathOf, RUINS } from "../support/objects.js";
import { dumpRows } from "../support/postgres.js";
import { BACKENDS, deployment, ids, queuesOf, recording, spawnWorker, startWorker, until } from "./support.js";

it("archives and restores from the command line, with a worker process", async () => {
  const { db, context, env } = await deployment(BACKENDS.at(-1), ["a:1", "42", "ünï"]);
  const before = await dumpRows(db);
  const worker = await spawnWorker(env);
  const archived = await runCli(
    ["archive", "--queue", "--older-than", "0s", "--actor", "ada", "--case", "C-7", "--json"],
    env,
  );
  expect(archived).toMatchObject({ code: 0, stderr: "" });
  expect(archived.json()).toMatchObject({ archived: 3, skipped: 0, failed: 0 });
  expect((await dumpRows(db)).checkpoints).toEqual([]);
  expect(await entriesOf(context, "archive")).toMatchObject(Array(3).fill({ actor: "ada", case: "C-7" }));
  const restored = await runCli(["restore", "--queue", "--all"], env);
  expect(restored).toMatchObject({ code: 0, stdout: expect.stringMatching(/^Restored 3 threads/) });
  expect(await dumpRows(db)).toEqual(before);
  const { code, stdout, stderr } = await worker.stop();
  expect({ code, stdout }).toEqual({ code: 0, stdout: "" });
  const lines = stderr
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  expect(lines.filter(({ level }) => level !== "info")).toEqual([]);
  expect(lines[0].msg).toMatch(/^No schedule/);
});

let direct: object | undefined;

describe.each(BACKENDS)("on %s", (backend) => {
  it("reports what a direct run reports, for trims, limits, damage and unknown threads", async () => {
    const outcomesWith = async (queued: boolean) => {
      const { context, db } = await deployment(backend, ids(4), { limits: { batchThreads: 2 } });
      if (queued) await startWorker(context);
      const [put, get] = queued ? [archiveOnQueue, restoreOnQueue] : [archive, restore];
      const outcomes: object[] = [
        await put(context, { ...EVERYTHING, mode: "trim", threadIds: ["t03"] }),
        await put(context, { ...EVERYTHING, limit: 3 }),
        await put(context, { threadIds: ["t03"] }),
        await put(context, { threadIds: ["nobody"] }).catch(toProblem),
      ];
      RUINS["a flipped byte"](pathOf(context, (await show(context, "t01")).key));
      outcomes.push(await get(context, { threadIds: ["t00", "t01", "nobody"] }));
      outcomes.push(await get(context, { where: { unindexed: "x" } }).catch(toProblem));
      await pause(context, "incident");
      outcomes.push(await put(context, EVERYTHING).catch(toProblem));
      outcomes.push((await runs(context)).map(({ status }) => status));
      const varying = ["seconds", "backedOffSeconds", "disk", "storedBytes", "sourceBytes", "freedBytes", "message"];
      const steady = (key: string, value: { threadId: string }[]) =>
        varying.includes(key)
          ? undefined
          : key === "failures"
            ? value.toSorted((a, b) => a.threadId.localeCompare(b.threadId))
            : value;
      return {
        outcomes: JSON.parse(JSON.stringify(outcomes, steady).replace(/idle [^,]+/g, "idle")),
        live: (await dumpRows(db)).checkpoints.length,
      };
    };
    direct ??= await outcomesWith(false);
    const queued = await outcomesWith(true);
    expect(queued).toEqual(direct);
    expect(queued.outcomes).toMatchObject([
      { mode: "trim", archived: 1 },
      { archived: 3, stopped: "limit" },
      { skipped: 1 },
      { exitCode: 3 },
      { restored: 1, failures: [{ exitCode: 3 }, { exitCode: 5 }] },
      { exitCode: 2 },
      { exitCode: 4 },
      ["paused", "failed", "done", "partial", "done"],
    ]);
  });

  it("says that no worker is running, withdraws a job on Ctrl-C, and runs another when one starts", async () => {
    const made = await deployment(backend, ids(2));
    const { queues } = await queuesOf(made.context);
    const { context, logged } = recording(made.context);
    const interrupt = new AbortController();
    const withdrawn = archiveOnQueue(context, { ...EVERYTHING, threadIds: ["t00"] }, { signal: interrupt.signal });
    const patient = archiveOnQueue(context, { ...EVERYTHING, threadIds: ["t01"] });
    await until(() => logged("Waiting for one: start `coldthread worker`").length === 2);
    interrupt.abort();
    await expect(withdrawn).rejects.toThrow("withdrawn");
    await startWorker(made.context);
    expect(await patient).toMatchObject({ archived: 1 });
    expect(await archivedIds(made.db)).toEqual(["t01"]);
    expect((await runs(context)).map(({ status }) => status).sort()).toEqual(["done", "partial"]);
    expect(await queues.hasWorkers()).toBe(true);
  });
});
