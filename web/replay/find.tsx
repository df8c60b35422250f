// Replay's own find. The browser's cannot see rows that are not drawn, nor text that is folded.

import { createContext, type JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import type { TranscriptEntry } from "../../src/replay/describe-message.js";
import { finderOf, type Span } from "../../src/replay/search-text.js";
import { count } from "../base/format.js";
import { Icon } from "../ui/icon.js";

export interface Occurrence {
  step: number;
  entry: TranscriptEntry;
  span: Span;
}

export interface Found {
  /** In the order of reading. */
  occurrences: Occurrence[];
  spans: Map<TranscriptEntry, Span[]>;
  /** Some text has more occurrences than are marked. */
  capped: boolean;
}

/** What to mark in a chat, and the occurrence that the reader is at. */
export const Marked = createContext<{ spans: Found["spans"]; current?: Occurrence | undefined }>({ spans: new Map() });

export const MAX_FIND_LENGTH = 1000;
const MARKS_AN_ENTRY = 200;

export function findIn(steps: { step: number; entries: TranscriptEntry[] }[], text: string): Found {
  const found: Found = { occurrences: [], spans: new Map(), capped: false };
  const find = finderOf(text.slice(0, MAX_FIND_LENGTH));
  if (!find) return found;
  for (const { step, entries } of steps) {
    for (const entry of entries) {
      const spans = find(entry.text, MARKS_AN_ENTRY + 1);
      found.capped ||= spans.splice(MARKS_AN_ENTRY).length > 0;
      if (spans.length > 0) found.spans.set(entry, spans);
      for (const span of spans) found.occurrences.push({ step, entry, span });
    }
  }
  return found;
}

/** The nearest occurrence from a step on, or with `by` -1 back from it. It goes round at the end. */
export function nearestOccurrence({ occurrences }: Found, step: number, by: 1 | -1 = 1): Occurrence | undefined {
  if (by === 1) return occurrences.find((occurrence) => occurrence.step >= step) ?? occurrences[0];
  return occurrences.findLast((occurrence) => occurrence.step <= step) ?? occurrences.at(-1);
}

interface FindBarProps {
  text: string;
  found: Found;
  current: Occurrence | undefined;
  onText(text: string): void;
  onMove(by: 1 | -1): void;
}

export function FindBar({ text, found, current, onText, onMove }: FindBarProps): JSX.Element {
  const field = useRef<HTMLInputElement>(null);
  useEffect(() => {
    // Pressed again in the field, the keys open the browser's own find.
    const onKey = (event: KeyboardEvent): void => {
      const input = field.current;
      const pressed = (event.ctrlKey || event.metaKey) && !event.altKey && event.key === "f";
      if (!pressed || !input?.offsetParent || event.target === input || document.querySelector("dialog[open]")) return;
      event.preventDefault();
      input.focus();
      input.select();
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);

  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.isComposing) return;
    if (event.key === "Enter") onMove(event.shiftKey ? -1 : 1);
    else if (event.key === "Escape") onText("");
  };
  const move = (by: 1 | -1, label: string, keys: string): JSX.Element => (
    <button
      type="button"
      class="square"
      aria-label={label}
      title={`${label} (${keys})`}
      aria-disabled={found.occurrences.length === 0}
      onClick={() => onMove(by)}
    >
      <Icon name={by === 1 ? "down" : "up"} />
    </button>
  );
  return (
    <search class="find">
      <input
        ref={field}
        type="text"
        aria-label="Find in this thread"
        aria-keyshortcuts="Control+F Meta+F"
        placeholder="Find in this thread"
        enterKeyHint="search"
        autocomplete="off"
        dir="auto"
        maxLength={MAX_FIND_LENGTH}
        value={text}
        onInput={(event) => onText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <span class="muted" aria-live="polite">
        {text.trim() !== "" && describeFound(found, current)}
      </span>
      {move(-1, "Previous match", "Shift+Enter")}
      {move(1, "Next match", "Enter")}
    </search>
  );
}

function describeFound({ occurrences, capped }: Found, current: Occurrence | undefined): string {
  if (occurrences.length === 0) return "No match";
  const total = `${count(occurrences.length)}${capped ? "+" : ""}`;
  return current ? `${count(occurrences.indexOf(current) + 1)} of ${total}` : `${total} found`;
}
