/** Control characters, line separators and bidirectional overrides: what could redraw or reorder a terminal. */
const UNPRINTABLE = /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;
const SHORT_ESCAPES: Record<string, string> = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** A user's text as one line, with every unprintable character escaped. */
export function printable(text: string): string {
  return text.replace(
    UNPRINTABLE,
    (character) => SHORT_ESCAPES[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

/** An id or a name, for use inside a message. */
export function quoted(text: string): string {
  return printable(JSON.stringify(text.length > 120 ? `${text.slice(0, 119)}…` : text));
}

/** A number with its noun, such as "1,200 threads". */
export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

/** An estimate or a measurement of time, with no more digits than it deserves. */
export function roughTime(seconds: number): string {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function escapeRegExp(text: string): string {
  return text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
}

/**
 * The advice that the command line and the console give where `remove: auto` has left threads' newest states in
 * Postgres.
 */
export const HOW_TO_FREE_NEWEST_STATE: string =
  "A thread's newest state stays unless a wrapped saver wrote it last. To free that too, wrap the saver: " +
  "rehydrating(saver) in JavaScript, RehydratingSaver(saver) in Python. Then `--remove whole` frees the older threads.";
