import type { Command } from "commander";
import type { Timing } from "../../workers/station.js";
import { UsageError } from "../base/errors.js";
import { quoted } from "../base/text.js";
import type { Context } from "../core/context.js";
import { parseDuration } from "../settings/duration.js";
import { withContext } from "./session.js";

const VARIABLES: Record<keyof Timing, string> = {
  lock: "COLDTHREAD_WORKER_LOCK",
  retry: "COLDTHREAD_WORKER_RETRY",
  thaw: "COLDTHREAD_WORKER_THAW",
  heal: "COLDTHREAD_WORKER_HEAL",
  tick: "COLDTHREAD_WORKER_TICK",
  collect: "COLDTHREAD_WORKER_COLLECT",
};

/** For a command that runs until SIGINT or SIGTERM aborts `signal`, and logs JSON to stderr. */
export async function asService(
  command: Command,
  run: (context: Context, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const stop = new AbortController();
  // Only the first is caught: a second signal ends the process at once, which is safe too.
  const onSignal = (): void => {
    process.off("SIGINT", onSignal).off("SIGTERM", onSignal);
    stop.abort();
  };
  process.on("SIGINT", onSignal).on("SIGTERM", onSignal);
  const { pino } = await import("pino");
  const format = {
    timestamp: pino.stdTimeFunctions.isoTime,
    formatters: { level: (level: string) => ({ level }) },
  };
  await withContext(command, (context) => run(context, stop.signal), pino(format, process.stderr));
  // A client that is still trying to reach a dead Redis would keep the process.
  setTimeout(() => process.exit(), 1000).unref();
}

export function timingFromEnvironment(): Partial<Timing> {
  const given = Object.entries(VARIABLES).filter(([, name]) => process.env[name]);
  return Object.fromEntries(
    given.map(([key, name]) => {
      const time = parseDuration(process.env[name] ?? "", name);
      if (time >= 10 && time <= 86_400_000) return [key, time];
      throw new UsageError(`${name} must be from 10ms to 1d`, { hint: "Unset it to use the default." });
    }),
  );
}

export function portOf(text: string, flag: string): number {
  if (/^\d{1,5}$/.test(text) && Number(text) <= 65_535) return Number(text);
  throw new UsageError(`${flag}: ${quoted(text)} is not a port`, { hint: "Give a number from 0 to 65535." });
}

/** One that was read from a file often ends in a newline, which no header can carry. */
export function secretIn(variable: string): string | undefined {
  return process.env[variable]?.trim() || undefined;
}
