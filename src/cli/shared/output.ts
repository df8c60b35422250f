// What commands print: results on stdout; notices, problems and progress on stderr.
import { once } from "node:events";
import { groupBy } from "../../base/collections.js";
import { DamagedError, type Problem, toProblem } from "../../base/errors.js";
import { printable, quoted } from "../../base/text.js";
import type { Progress, UnfinishedThreads } from "../../core/outcomes.js";

import { formatSize } from "../../settings/units.js";
import { describeUnlabelled, type Where } from "../../settings/where.js";

export const CLEAR_LINE = "\r\u001b[K";
const SHOWN = 10;

const BAR_WIDTH = 24;
const REDRAW_EVERY = 80;

interface ProgressBar {
  update(progress: Progress): void;
  clear(): void;
}

/** Waits for a slow reader, so that a long list does not pile up in memory. */
export async function print(text: string): Promise<void> {
  if (!process.stdout.write(`${text}\n`)) await once(process.stdout, "drain");
}

/** One line on stderr. */
export function printNotice(message: string): void {
  process.stderr.write(`${process.stderr.isTTY ? CLEAR_LINE : ""}coldthread: ${printable(message)}\n`);
}

/** Prints each different problem once, and sets the exit code: their own if they agree, 5 for any damage, else 1. */
export function reportProblems(problems: (Problem & { threadId?: string })[]): void {
  const lines = [...groupBy(problems, causeOf).values()].map(([first, ...others]) => {
    const message = first?.cliMessage ?? first?.message ?? "";
    const thread = first?.threadId === undefined ? undefined : quoted(first.threadId);
    return thread && others.length === 0 && !message.includes(thread) ? `Thread ${thread}: ${message}` : message;
  });
  for (const line of lines.slice(0, SHOWN)) printNotice(line);
  if (lines.length > SHOWN) printNotice("There are more problems than these. Add --json to list them.");
  const codes = new Set(problems.map(({ exitCode }) => exitCode));
  if (codes.size > 0) process.exitCode = codes.has(5) ? 5 : codes.size === 1 ? [...codes][0] : 1;
}

export function reportDamage(faults: { message: string }[]): void {
  reportProblems(faults.map(({ message }) => toProblem(new DamagedError(`${message}.`))));
}

/** A wrong setting, such as a refused credential, is one problem whichever archive met it. */
function causeOf({ code, message }: Problem): string {
  return code === "usage" ? message.replace(/ threads\/\S+ in /, " ") : message;
}

export function describeSkips({ skipped, skips }: UnfinishedThreads): string[] {
  const lines = skips
    .slice(0, SHOWN)
    .map(({ threadId, reason }) => `  skipped ${quoted(threadId)}: ${printable(reason)}`);
  return skipped > SHOWN ? [...lines, `  and ${skipped - SHOWN} more`] : lines;
}

/**
 * Pads cells into columns; a negative width aligns right. The last is left ragged, so the longest text belongs there.
 */
export function formatRow(cells: string[], widths: number[]): string {
  const padded = cells.map((cell, index) => {
    const width = widths[index] ?? 0;
    return width < 0 ? printable(cell).padStart(-width) : printable(cell).padEnd(width);
  });
  return padded.join("  ").trimEnd();
}

/** In UTC, to the minute. */
export function formatTime(time: Date | null): string {
  return time ? time.toISOString().slice(0, 16).replace("T", " ") : "-";
}

/** The line that ends every result chosen by label, if some threads lack the label. */
export function unlabelledLines(unlabelled: number, where: Where | undefined): string[] {
  return where && unlabelled > 0
    ? [`${describeUnlabelled(unlabelled, where)} \`coldthread doctor\` says how to label them.`]
    : [];
}

/** Prints that line after a list. In JSON each line of stdout is an item, so there it goes to stderr. */
export async function printUnlabelled(json: boolean, unlabelled: number, where: Where | undefined): Promise<void> {
  for (const line of unlabelledLines(unlabelled, where)) await (json ? printNotice(line) : print(line));
}

/** Draws on stderr, which must be a terminal. */
export function progressBar(label: string): ProgressBar {
  let drawnAt = -Infinity;
  return {
    update({ done, total, bytes }) {
      if (performance.now() - drawnAt < REDRAW_EVERY && done !== total) return;
      drawnAt = performance.now();
      const filled = total ? Math.round(BAR_WIDTH * Math.min(1, done / total)) : 0;
      const bar = total === null ? "" : `${"█".repeat(filled)}${"░".repeat(BAR_WIDTH - filled)} `;
      const count = [done, total].flatMap((number) => number?.toLocaleString("en-US") ?? []).join("/");
      const line = `${label} ${bar}${count}${bytes > 0 ? `  ${formatSize(bytes)}` : ""}`;
      process.stderr.write(CLEAR_LINE + line.slice(0, (process.stderr.columns || 80) - 1));
    },
    clear() {
      if (drawnAt !== -Infinity) process.stderr.write(CLEAR_LINE);
    },
  };
}
