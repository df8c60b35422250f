import { escapeRegExp } from "../../text.js";

/** For text that outlives an erased thread, such as the reason: people put the id in it. */
export function withoutId(text: string, threadId: string): string {
  const id = escapeRegExp(threadId);
  // A short id, such as 7, is also part of many innocent words.
  const pattern = threadId.length < 8 ? `(?<![\\p{L}\\p{N}])${id}(?![\\p{L}\\p{N}])` : id;
  return threadId ? text.replace(new RegExp(pattern, "giu"), "[thread]") : text;
}
