import { printable } from "../base/text.js";
import {
  changeEntries,
  describeSteps,
  messageEntries,
  shortId,
  showReason,
  showTime,
  stateEntries,
  stateTitle,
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
  const page = new TerminalText(options);
  page.entries(summaryRows(replay).map(([label, text]) => ({ tone: "note", label, text: printable(text) })));
  page.completeness(replay.reasons);
  page.entries(replay.notes.map((text) => ({ tone: "note", label: "Note", text })));

  for (const { step, dividers, title, entries } of describeSteps(replay)) {
    const indent = "    ".repeat(Math.min(step.depth, MAX_INDENTS));
    for (const divider of dividers) page.heading(`── ${divider} ──`);
    page.heading(`${indent}${step.number}. ${title}`, `${showTime(step.time)}  ${shortId(step.checkpointId)}`);
    page.entries(entries, indent);
  }
  page.section("Writes whose checkpoint is gone", strayEntries(replay));
  // The steps have just told the conversation, unless an earlier moment was asked for.
  const conversation = replay.stateStep === replay.steps.length ? [] : replay.messages.flatMap(messageEntries);
  page.section(stateTitle(replay), [...conversation, ...stateEntries(replay)]);
  return page.text();
}

export function renderDiff(diff: CheckpointDiff, options: TerminalOptions = {}): string {
  const page = new TerminalText(options);
  for (const [label, { number, checkpointId, time }] of [
    ["From", diff.from],
    ["To", diff.to],
  ] as const) {
    page.entries([{ tone: "note", label, text: printable(`step ${number}  ${showTime(time)}  ${checkpointId}`) }]);
  }
  page.completeness(diff.reasons);
  if (diff.changes.length === 0) page.heading(diff.complete ? "No difference" : "No difference in what is known");
  page.section("Changes", diff.changes.flatMap(changeEntries));
  return page.text();
}

/** The only way onto the terminal, so that no text gets there before it is made harmless. */
class TerminalText {
  readonly #lines: string[] = [];

  constructor(private readonly options: TerminalOptions) {}

  heading(title: string, aside?: string): void {
    const after = aside === undefined ? "" : `  ${this.#paint("note", printable(aside))}`;
    this.#lines.push("", `${this.#paint("heading", printable(title))}${after}`);
  }

  /** Each line of a text stands behind a rule, so that none can pass for a line of the transcript's own. */
  entries(entries: TranscriptEntry[], indent = ""): void {
    const width = Math.min(
      entries.reduce((most, { label }) => Math.max(most, label.length), LABEL_WIDTH),
      2 * LABEL_WIDTH,
    );
    const rule = this.#paint("note", "│");
    for (const { tone, label, text } of entries) {
      let margin = this.#paint(tone, printable(label).padEnd(width));
      for (const line of printableLines(text)) {
        this.#lines.push(`${indent}  ${margin} ${rule} ${line}`);
        margin = " ".repeat(width);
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

  #paint(style: keyof typeof ANSI_CODES, text: string): string {
    return this.options.color ? `\x1b[${ANSI_CODES[style]}m${text}\x1b[0m` : text;
  }
}
