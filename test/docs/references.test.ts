import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { commandReference, descendants, examplesOf, pathOf } from "../../scripts/command-reference.js";
import { settingsReference } from "../../scripts/settings-reference.js";
import { createProgram } from "../../src/cli/program.js";
import { callsIn, commandRunBy } from "./parsing.js";

const program = createProgram();

test("the generated references are current", () => {
  for (const [file, text] of [commandReference(), ...settingsReference()]) {
    expect(readFileSync(file, "utf8"), `${file.pathname} is stale: run npm run docs`).toBe(text);
  }
});

test.each([program, ...descendants(program)].map((command) => [pathOf(command), command] as const))(
  "`coldthread %s --help` has an example of it, and all its examples parse",
  (path, command) => {
    const reached = examplesOf(command).flatMap(callsIn).map(commandRunBy);
    expect(reached.filter((each) => path === "" || `${each} `.startsWith(`${path} `))).not.toEqual([]);
  },
);

test.each([
  "coldthread archive --limt 5",
  "coldthread archive --limit five",
  "coldthread show",
  "coldthread hold add 1f0c2a",
  "coldthread plan && coldthread archve",
])("an example such as `%s` would be noticed", (example) => {
  expect(() => callsIn(example).map(commandRunBy)).toThrow();
});
