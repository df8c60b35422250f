import type { Context } from "../../src/core/context.js";
import { Monitor, type MonitorOptions } from "../../src/monitoring/monitor.js";
import { onCleanup } from "../support/cleanup.js";

/** A scrape's samples by series, each named without `coldthread_`. */
export function samples(text: string): Record<string, number> {
  const lines = [...text.matchAll(/^coldthread_(\S+) (\S+)$/gm)];
  return Object.fromEntries(lines.map(([, series, value]) => [series, Number(value)]));
}

export function monitoring(context: Context, options: MonitorOptions = {}) {
  const monitor = new Monitor(context, { cache: false, timeout: 40_000, ...options });
  onCleanup(() => monitor.close());
  return { monitor, scrape: async () => samples(await monitor.metrics()) };
}
