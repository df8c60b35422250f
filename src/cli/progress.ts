import type { Progress } from "../core/outcomes.js";
import { formatSize } from "../settings/size.js";
import { CLEAR_LINE } from "./output.js";

const WIDTH = 24;
const REDRAW_EVERY = 80;

export interface ProgressBar {
  update(progress: Progress): void;
  clear(): void;
}

/** Draws on stderr, which must be a terminal. */
export function progressBar(label: string): ProgressBar {
  let drawnAt = -Infinity;
  return {
    update({ done, total, bytes }) {
      if (performance.now() - drawnAt < REDRAW_EVERY && done !== total) return;
      drawnAt = performance.now();
      const filled = total ? Math.round(WIDTH * Math.min(1, done / total)) : 0;
      const bar = total === null ? "" : `${"█".repeat(filled)}${"░".repeat(WIDTH - filled)} `;
      const count = [done, total].flatMap((number) => number?.toLocaleString("en-US") ?? []).join("/");
      const line = `${label} ${bar}${count}${bytes > 0 ? `  ${formatSize(bytes)}` : ""}`;
      process.stderr.write(CLEAR_LINE + line.slice(0, (process.stderr.columns || 80) - 1));
    },
    clear() {
      if (drawnAt !== -Infinity) process.stderr.write(CLEAR_LINE);
    },
  };
}
