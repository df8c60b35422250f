#!/usr/bin/env node
import { setFlagsFromString } from "node:v8";
import { CommanderError } from "commander";
import { toProblem } from "../base/errors.js";
import { createProgram } from "./program.js";
import { printNotice } from "./shared/output.js";

// A reader such as `head` may leave early. What was shown until then must still reach the store's journal.
let outputLost = false;
process.stdout.on("error", async (error: NodeJS.ErrnoException) => {
  if (outputLost) return;
  outputLost = true;
  if (error.code !== "EPIPE") printNotice(`Cannot write the output: ${error.message}`);
  await (await import("../core/journal.js")).finishCopying();
  process.exit(error.code === "EPIPE" ? undefined : 1);
});

// Node 24's V8 lets 64 MB of dead buffers gather before it collects the young ones, and by then it starts a full
// collection instead: a fifth of the time that a large thread takes. This brings back the threshold of earlier
// versions. It is set here, for the command's own process, and never in the library.
if (process.versions.v8.startsWith("13.6.")) setFlagsFromString("--scavenger-max-new-space-capacity-mb=8");

try {
  await createProgram().parseAsync();
} catch (error) {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : 2;
  } else if (!outputLost) {
    const { code, exitCode, ...problem } = toProblem(error);
    const message = problem.cliMessage ?? problem.message;
    printNotice(code === "unexpected" ? `${message}. This is a bug: set COLDTHREAD_DEBUG=1 and report it.` : message);
    if (process.env.COLDTHREAD_DEBUG && error instanceof Error) console.error(error.stack);
    process.exitCode = exitCode;
  }
}
