import { readdirSync } from "node:fs";
import { expect, it } from "vitest";
import { onCleanup } from "../support/cleanup.js";
import { runCli, startCli } from "../support/cli.js";
import { temporaryFolder } from "../support/stores.js";

it("archives, restores, resumes and replays, ignores the user's settings, and cleans up", async () => {
  const TMPDIR = temporaryFolder();
  const { code, stdout, stderr } = await runCli(["demo"], { TMPDIR, COLDTHREAD_STORE: "not a store" });
  expect({ code, stderr }).toEqual({ code: 0, stderr: "" });
  const [before = 0, after = 0, archived = 0] = ["Postgres before", "Postgres after", "Archive folder"].map((label) =>
    Number(new RegExp(`${label} +\\d+ +([\\d,]+)`).exec(stdout)?.[1]?.replace(",", "")),
  );
  expect(archived).toBeGreaterThan(1000);
  expect(after + archived).toBe(before);
  expect(stdout).toContain("2 threads stayed");
  expect(stdout).toContain("Rows left: 0.");
  expect(stdout).toContain("carries on: refund → model.");
  expect(stdout).toMatch(
    /Read from +│ archive generation 2\n.*Answer +│ approved.*Assistant +│ Your \$162 is on its way back/s,
  );
  expect(readdirSync(TMPDIR)).toEqual([]);
}, 120_000);

it("with --serve leaves the console open with something on every page, and cleans up at Ctrl-C", async () => {
  const TMPDIR = temporaryFolder();
  const demo = startCli(["demo", "--serve"], { TMPDIR });
  onCleanup(() => demo.stop());
  await demo.waitForOutput("Ctrl-C stops it", 170_000);
  const [, url, token] = /(http:\/\/127\.0\.0\.1:\d+)\/#\/sign-in\?code=(\S+)/.exec(demo.stdout) ?? [];
  const get = async (path: string) =>
    (await fetch(`${url}/api/v1/${path}`, { headers: { authorization: `Bearer ${token}` } })).json();

  for (const list of ["threads?where=tenant=acme", "plan", "runs", "jobs", "holds", "journal"]) {
    expect((await get(list)).items.length, list).toBeGreaterThan(0);
  }
  expect((await get("overview")).history.length).toBeGreaterThan(5);
  expect((await get("erasures/pending")).waiting).toHaveLength(1);
  const { steps } = await get("threads/dispute-2210/replay");
  expect(steps.some((step) => step.depth > 0) && steps.some((step) => step.forkedFrom)).toBe(true);

  expect((await demo.stop("SIGINT")).stderr).toBe("");
  expect(readdirSync(TMPDIR)).toEqual([]);
}, 180_000);
