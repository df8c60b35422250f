import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { beforeAll, describe, expect, test } from "vitest";
import { parse } from "yaml";
import { archive } from "../../src/index.js";
import { EVERYTHING } from "../support/coldthread.js";
import { eraseNow, hold } from "../support/compliance.js";
import { findTool } from "../support/tools.js";
import { deployment } from "../workers/support.js";
import { metricsOf, samples } from "./support.js";

const RULES = "config/alerts.yaml";
const CASES = "test/monitoring/alerts.promtool.yaml";
const rules: { alert: string; expr: string }[] = parse(readFileSync(RULES, "utf8")).groups[0].rules;

let scraped: string;

beforeAll(async () => {
  const { context } = await deployment("postgres", ["a", "b"]);
  await archive(context, EVERYTHING);
  await hold(context, "a");
  await eraseNow(context, "a");
  scraped = await metricsOf(context);
});

test.each(rules)("$alert names only series and labels that are exported", ({ expr }) => {
  const selectors = [...expr.matchAll(/coldthread_(\w+)(?:\{(.*?)\})?/g)];
  const grouped = [...expr.matchAll(/by \((.*?)\)/g)].flatMap(([, labels = ""]) => labels.split(", "));
  expect(selectors).not.toEqual([]);
  for (const [, name, matcher = ""] of selectors) {
    const series = Object.keys(samples(scraped)).filter((each) => each.split("{")[0] === name);
    expect(series).toContainEqual(expect.stringContaining(matcher));
    for (const label of grouped.filter((each) => each !== "job")) expect(series[0]).toContain(`${label}="`);
  }
});

test("the threshold for live reads is the edge of a bucket", () => {
  const threshold = /> (\S+)$/.exec(rules.find(({ alert }) => alert === "ColdthreadLiveReadsSlow")?.expr ?? "")?.[1];
  expect(scraped).toContain(`coldthread_live_read_duration_seconds_bucket{le="${threshold}"}`);
});

test("every alert has a case, and every alert and metric is in the manual", () => {
  const manual = readFileSync("docs/running.md", "utf8");
  const metrics = [...scraped.matchAll(/^# TYPE coldthread_(\w+)/gm)].map(([, name]) => name);
  const alerts = rules.map(({ alert }) => alert);
  expect(alerts.filter((alert) => !readFileSync(CASES, "utf8").includes(`"${alert}"`))).toEqual([]);
  expect([...alerts, ...metrics].filter((name) => !manual.includes(`\`${name}`))).toEqual([]);
});

describe.skipIf(!findTool("promtool"))("promtool", () => {
  test.each([
    ["accepts the rules", ["check", "rules", RULES]],
    ["passes their cases", ["test", "rules", CASES]],
    ["finds no fault with a scrape", ["check", "metrics"]],
  ])("%s", (_name, args) => {
    const { status, stdout, stderr } = spawnSync(findTool("promtool") ?? "", args, {
      input: scraped,
      encoding: "utf8",
    });
    expect(status, stdout + stderr).toBe(0);
  });
});
