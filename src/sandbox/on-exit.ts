import { constants } from "node:os";

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

const pending = new Set<() => void>();

/** Runs `cleanup` when the process ends, by a signal too. Returns a function that calls that off. */
export function onExit(cleanup: () => void): () => void {
  if (pending.size === 0) {
    process.on("exit", runPending);
    for (const signal of SIGNALS) process.prependListener(signal, exitUnlessHandled);
  }
  pending.add(cleanup);
  return () => {
    pending.delete(cleanup);
    if (pending.size > 0) return;
    process.off("exit", runPending);
    for (const signal of SIGNALS) process.off(signal, exitUnlessHandled);
  };
}

function runPending(): void {
  for (const cleanup of pending) cleanup();
}

/** Node's own response to these signals skips the exit event. */
function exitUnlessHandled(signal: NodeJS.Signals): void {
  if (process.listenerCount(signal) === 1) process.exit(128 + constants.signals[signal]);
}
