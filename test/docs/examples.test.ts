import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { loadSettings } from "../../src/index.js";
import { temporaryFolder } from "../support/stores.js";
import { callsIn, commandRunBy } from "./parsing.js";

const pages = ["README.md", ...readdirSync("docs").map((name) => join("docs", name))];
const manual = pages.filter((page) => page.endsWith(".md")).map((page) => readFileSync(page, "utf8"));

const blocksOf = (language: string) =>
  manual.flatMap((text) =>
    [...text.matchAll(new RegExp(`\`\`\`${language}\\n(.*?)\`\`\``, "gs"))].map(([, block]) => block),
  );

test("every command in the manual's shell examples parses", () => {
  const calls = blocksOf("sh").flatMap((block) => block.split("\n").flatMap(callsIn));
  expect(calls.length).toBeGreaterThan(50);
  for (const call of calls) expect(() => commandRunBy(call), call.join(" ")).not.toThrow();
});

test("every YAML example in the manual loads as settings", () => {
  const blocks = blocksOf("yaml");
  expect(blocks.length).toBeGreaterThan(5);
  const configFile = join(temporaryFolder(), "coldthread.yaml");
  for (const block of blocks) {
    writeFileSync(configFile, block);
    expect(() => loadSettings({ env: {}, configFile }), block).not.toThrow();
  }
});
