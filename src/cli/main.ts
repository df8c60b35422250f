#!/usr/bin/env node
import { CommanderError } from "commander";
import { toProblem } from "../base/errors.js";
import { collectDeadBuffersSooner } from "./heap.js";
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

collectDeadBuffersSooner();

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
