import { UsageError } from "../base/errors.js";
import { isTagged, type Tagged, type Value } from "../encodings/value.js";
import { applicationMetadata } from "./build.js";
import { ERROR, INTERRUPT, isStateChannel, RESUME, RETURN, SENDS, START } from "./channels.js";
import { type Conversation, readHistory, timeOf } from "./history.js";
import type { DecodeOptions } from "./model.js";
import { channelsAt, stateAt } from "./state.js";
import { questionsIn, sourceOf } from "./tasks.js";
import type { ThreadRows, WriteRow } from "./thread-rows.js";

export interface Match {
  /** The first checkpoint that holds the text or that it was written from; null if that checkpoint is gone. */
  checkpointId: string | null;
  namespace: string;
  time: string | null;
  /** A channel, or `(metadata)`. */
  channel: string;
  /** Conversation text: make it harmless before it goes to a terminal. */
  excerpt: string;
}

export interface SearchResult {
  matches: Match[];
  /** There are more than `limit`. */
  more: boolean;
  /** False if some value could not be read, so that the text may be there unseen. */
  complete: boolean;
}

const CONTEXT = 40;
const MAX_TEXT_LENGTH = 1000;
const TELLING = new Set([START, SENDS, INTERRUPT, RESUME, ERROR, RETURN]);

/** Where the text occurs in what the thread says, whatever its letter case. A passage that recurs is listed once. */
export function searchRows(
  rows: ThreadRows,
  text: string,
  options: DecodeOptions & { limit?: number } = {},
): SearchResult {
  if (text === "" || text.length > MAX_TEXT_LENGTH) {
    throw new UsageError(`The text to search for must have 1 to ${MAX_TEXT_LENGTH} characters`);
  }
  const pattern = new RegExp(text.normalize().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  const result: SearchResult = { matches: [], more: false, complete: true };
  const [seen, excerpts] = [new Set<object>(), new Set<string>()];

  const visit = (value: Value | undefined, where: Omit<Match, "excerpt">): void => {
    if (typeof value === "string" || typeof value === "number") {
      const excerpt = excerptOf(String(value).normalize(), pattern);
      if (excerpt === null || excerpts.has(excerpt)) return;
      if (excerpts.size >= (options.limit ?? 20)) result.more = true;
      else {
        excerpts.add(excerpt);
        result.matches.push({ ...where, excerpt });
      }
    } else if (typeof value === "object" && value !== null && !seen.has(value)) {
      seen.add(value);
      if (isTagged(value) && value.$type === "unreadable" && value.reason !== "delta-channel") result.complete = false;
      for (const part of contentOf(value)) visit(part, where);
    }
  };
  for (const conversation of readHistory(rows, options).conversations) {
    for (const [value, where] of valuesOf(conversation)) {
      if (isStateChannel(where.channel) || TELLING.has(where.channel)) visit(value, where);
    }
  }
  return result;
}

function* valuesOf(conversation: Conversation): Generator<[Value | undefined, Omit<Match, "excerpt">]> {
  const written = ({ channel, stored }: WriteRow): Value => {
    const value = conversation.open(stored);
    return channel === INTERRUPT ? questionsIn(value) : value;
  };
  for (const link of conversation.links.values()) {
    const where = { checkpointId: link.id, namespace: link.namespace, time: timeOf(link) };
    for (const [channel, value] of stateAt(link)) yield [value, { ...where, channel }];
    if (sourceOf(link) === "input") yield [channelsAt(link).get(START), { ...where, channel: START }];
    yield [Object.values(applicationMetadata(link)), { ...where, channel: "(metadata)" }];
    for (const write of link.writes) yield [written(write), { ...where, channel: write.channel }];
  }
  const nowhere = { checkpointId: null, time: null };
  for (const write of conversation.writes.values()) {
    yield [written(write), { ...nowhere, namespace: write.namespace, channel: write.channel }];
  }
  for (const { namespace, channel, stored } of conversation.blobs.values()) {
    if (stored) yield [conversation.open(stored), { ...nowhere, namespace, channel }];
  }
}

/** Field names, class names, message ids and base64 are how it was stored, not what was said. */
function contentOf(value: Extract<Value, object>): (Value | undefined)[] {
  if (Array.isArray(value)) return value;
  if (isTagged(value)) return taggedContent(value);
  return Object.entries(value).flatMap(([key, part]) => {
    if (key === "$class") return [];
    return /^[a-z_]+$/i.test(key) ? [part] : [key, part];
  });
}

function taggedContent(value: Tagged): (Value | undefined)[] {
  switch (value.$type) {
    case "message":
      return [
        value.content,
        value.name,
        ...(value.toolCalls ?? []).flatMap(({ name, args }) => [name, args]),
        value.extra,
      ];
    case "number":
    case "date":
      return [value.text];
    case "set":
      return value.items;
    case "map":
      return value.entries;
    case "instance":
      return value.args;
    default:
      return [];
  }
}

function excerptOf(text: string, pattern: RegExp): string | null {
  const match = pattern.exec(text);
  if (!match) return null;
  const [from, to] = [Math.max(match.index - CONTEXT, 0), match.index + match[0].length + CONTEXT];
  // The cut may have split a surrogate pair.
  const middle = text
    .slice(from, to)
    .replace(/\p{Cs}/gu, "")
    .replace(/\s+/g, " ");
  return `${from > 0 ? "…" : ""}${middle}${to < text.length ? "…" : ""}`;
}
