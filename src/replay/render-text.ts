import { printable } from "../base/text.js";
import {
  changeEntries,
  describeSteps,
  graphStateTitle,
  hasFinalState,
  messageEntries,
  shortId,
  showReason,
  showTime,
  stateEntries,
  strayEntries,
  summaryRows,
  type TranscriptEntry,
} from "./describe-steps.js";
import type { CheckpointDiff, Reason, Replay } from "./model.js";
import { printableLines } from "./plain-text.js";

export interface TerminalOptions {
  color?: boolean;
}

const LABEL_WIDTH = 14;
/** A label that is wider than its column pushes its own text aside, by this much at most. */
const MAX_LABEL_ALIGNED = 64;
const MAX_INDENTS = 8;
const ANSI_CODES = {
  heading: 1,
  note: 2,
  removed: 2,
  data: 0,
  system: 2,
  human: 36,
  ai: 32,
  tool: 34,
  question: 33,
  answer: 33,
  error: 31,
};

export function renderTranscript(replay: Replay, options: TerminalOptions = {}): string {
  const output = new TerminalText(options);
  output.entries(summaryRows(replay).map(([label, text]) => ({ tone: "note", label, text: printable(text) })));
  output.completeness(replay.reasons);
  output.entries(replay.notes.map((text) => ({ tone: "note", label: "Note", text })));

  for (const { step, dividers, title, entries } of describeSteps(replay)) {
    const indent = "    ".repeat(Math.min(step.depth, MAX_INDENTS));
    for (const divider of dividers) output.heading(`── ${divider} ──`);
    output.heading(`${indent}${step.number}. ${title}`, `${showTime(step.time)}  ${shortId(step.checkpointId)}`);
    output.entries(entries, indent);
  }
  output.section("Writes whose checkpoint is gone", strayEntries(replay));
  // The steps have just shown the messages, so those are repeated only for the state at an earlier step.
  const conversation = hasFinalState(replay) ? [] : replay.messages.flatMap(messageEntries);
  output.section(graphStateTitle(replay), [...conversation, ...stateEntries(replay)]);
  return output.text();
}

export function renderDiff(diff: CheckpointDiff, options: TerminalOptions = {}): string {
  const output = new TerminalText(options);
  for (const [label, { number, checkpointId, time }] of [
    ["From", diff.from],
    ["To", diff.to],
  ] as const) {
    output.entries([{ tone: "note", label, text: printable(`step ${number}  ${showTime(time)}  ${checkpointId}`) }]);
  }
  output.completeness(diff.reasons);
  if (diff.changes.length === 0) output.heading(diff.complete ? "No difference" : "No difference in what is known");
  output.section("Changes", diff.changes.flatMap(changeEntries));
  return output.text();
}

/** All output goes through this class, so that no text reaches the terminal unescaped. */
class TerminalText {
  readonly #lines: string[] = [];

  constructor(private readonly options: TerminalOptions) {}

  heading(title: string, aside?: string): void {
    const after = aside === undefined ? "" : `  ${this.#colored("note", printable(aside))}`;
    this.#lines.push("", `${this.#colored("heading", printable(title))}${after}`);
  }

  /** Each line of a user's text follows a vertical bar, so that none can pass for a line of the transcript's own. */
  entries(entries: TranscriptEntry[], indent = ""): void {
    const width = Math.min(
      entries.reduce((most, { label }) => Math.max(most, label.length), LABEL_WIDTH),
      2 * LABEL_WIDTH,
    );
    const bar = this.#colored("note", "│");
    for (const { tone, label, text } of entries) {
      let margin = this.#colored(tone, printable(label).padEnd(width));
      const blank = " ".repeat(Math.max(width, Math.min(label.length, MAX_LABEL_ALIGNED)));
      for (const line of printableLines(text)) {
        this.#lines.push(`${indent}  ${margin} ${bar} ${line}`);
        margin = blank;
      }
    }
  }

  section(title: string, entries: TranscriptEntry[]): void {
    if (entries.length > 0) this.heading(title);
    this.entries(entries);
  }

  completeness(reasons: Reason[]): void {
    if (reasons.length === 0) this.entries([{ tone: "note", label: "Complete", text: "yes" }]);
    this.entries(reasons.map((reason) => ({ tone: "error", label: "Not complete", text: showReason(reason) })));
  }

  text(): string {
    return `${this.#lines.join("\n")}\n`;
  }

  #colored(style: keyof typeof ANSI_CODES, text: string): string {
    return this.options.color ? `\x1b[${ANSI_CODES[style]}m${text}\x1b[0m` : text;
  }
}
