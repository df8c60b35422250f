import { expect, vi } from "vitest";
import type { Context } from "../../src/index.js";
import { Monitor, type MonitorOptions } from "../../src/monitoring/monitor.js";
import { onCleanup } from "../support/cleanup.js";
import { startServer } from "../support/serving.js";

const ALL_UP = { 'up{part="database"}': 1, 'up{part="store"}': 1, 'up{part="queue"}': 1 };

/** A scrape's samples by series, each named without `coldthread_`. */
export function samples(text: string): Record<string, number> {
  const lines = [...text.matchAll(/^coldthread_(\S+) (\S+)$/gm)];
  return Object.fromEntries(lines.map(([, series, value]) => [series, Number(value)]));
}

/** `/metrics` of a server that has just started, and so has cached nothing. */
export async function metricsOf(context: Context) {
  const server = await startServer(context, { workers: false });
  // A part that is slow to answer, as on a busy machine, is left out of a scrape.
  const text = await vi.waitFor(
    async () => {
      const { bytes } = await server.admin.get("/metrics");
      expect(bytes.toString()).toMatch(/^coldthread_table_bytes/m);
      expect(samples(bytes.toString())).toMatchObject({ ...ALL_UP, archives: expect.any(Number) });
      return bytes.toString();
    },
    { timeout: 40_000 },
  );
  await server.close();
  return text;
}

/** A monitor that caches nothing, for what a server would show only once its cached values had expired. */
export function monitoring(context: Context, options: MonitorOptions = {}) {
  const monitor = new Monitor(context, { cache: false, timeout: 40_000, ...options });
  onCleanup(() => monitor.close());
  return { monitor, scrape: async () => samples(await monitor.metrics()) };
}
