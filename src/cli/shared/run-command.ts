// What a command's action needs: its settings, a context, a progress bar, and a way to print its result.
import type { Command } from "commander";
import { jsonFor } from "../../base/errors.js";
import type { Context, Log } from "../../core/context.js";
import type { Watch } from "../../core/outcomes.js";
import type { Settings } from "../../settings/settings.js";
import { print, printNotice, progressBar } from "./output.js";

export interface GlobalFlags {
  config?: string;
  databaseUrl?: string;
  store?: string;
  schema?: string;
  queueUrl?: string;
  actor?: string;
  case?: string;
  json?: boolean;
}

const TERMINAL_LOG: Log = { info() {}, warn: logLine, error: logLine };

export async function loadCommandSettings(command: Command): Promise<Settings> {
  const { loadSettings } = await import("../../settings/load.js");
  const flags = command.optsWithGlobals<GlobalFlags>();
  return loadSettings({ configFile: flags.config, flags });
}

/** Gives `work` a context made from the flags, the environment and the settings file, and closes it afterwards. */
export async function withContext<T>(
  command: Command,
  work: (context: Context) => Promise<T>,
  log = TERMINAL_LOG,
): Promise<T> {
  const [settings, { createContext }] = await Promise.all([
    loadCommandSettings(command),
    import("../../core/create-context.js"),
  ]);
  const flags = command.optsWithGlobals<GlobalFlags>();
  const context = createContext(settings, { actor: flags.actor, case: flags.case, log });
  try {
    return await work(context);
  } finally {
    await context.close();
  }
}

export function wantsJson(command: Command): boolean {
  return command.optsWithGlobals<GlobalFlags>().json === true;
}

/** Prints a result as JSON, or as `describe` words it. */
export function printResult<T>(command: Command, result: T, describe: (result: T) => string | string[]): Promise<void> {
  return print(wantsJson(command) ? jsonFor("cli", result) : [describe(result)].flat().join("\n"));
}

/**
 * Shows progress on a terminal. The first SIGINT or SIGTERM lets the work in progress finish; a second ends at once.
 */
export async function withProgress<T>(label: string, work: (watch: Watch) => Promise<T>): Promise<T> {
  const bar = process.stderr.isTTY ? progressBar(label) : undefined;
  const interrupted = new AbortController();
  const removeListeners = (): void => void process.off("SIGINT", interrupt).off("SIGTERM", interrupt);
  function interrupt(): void {
    removeListeners();
    printNotice("Stopping after the work in hand. Run it again to carry on.");
    process.exitCode = 1;
    interrupted.abort();
  }
  process.on("SIGINT", interrupt).on("SIGTERM", interrupt);
  try {
    return await work({ onProgress: bar?.update, signal: interrupted.signal });
  } finally {
    removeListeners();
    bar?.clear();
  }
}

function logLine(fields: object, message: string): void {
  printNotice("error" in fields ? `${message}: ${fields.error}` : message);
}
