import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { UsageError } from "../base/errors.js";
import { appendJournal } from "../catalog/journal.js";
import type { Context } from "../core/context.js";
import type { ThreadSource } from "../core/find-threads.js";
import {
  addUnfinishedThread,
  failed,
  noUnfinishedThreads,
  stopsEveryThread,
  type UnfinishedThreads,
  type Watch,
} from "../core/outcomes.js";
import {
  openSelection,
  type SchemaSelection,
  type Selection,
  selectedPages,
  type UnlabelledCount,
} from "../core/select.js";
import { isTagged, type Tagged, type Value } from "../encodings/value.js";
import { applicationMetadata } from "./build.js";
import { ERROR, INTERRUPT, isStateChannel, RESUME, RETURN, SENDS, START } from "./channels.js";
import { type Conversation, readHistory, timeOf } from "./history.js";
import type { DecodeOptions } from "./model.js";
import { readThreadRows } from "./read-thread.js";
import { channelsAt, stateAt } from "./state.js";
import { questionsIn, sourceOf } from "./tasks.js";
import { ThreadRows, type WriteRow } from "./thread-rows.js";

export interface SearchHit extends SearchResult {
  schema: string;
  threadId: string;
}

export interface SearchReport extends Pick<UnfinishedThreads, "failed" | "failures">, UnlabelledCount {
  searched: number;
  found: number;
  /** Threads with a value that could not be read, where the text may be unseen. */
  incomplete: number;
}

export interface SearchOptions extends Watch {
  /** Called for each thread that has the text, in a fixed order, once the reading is in the journal. */
  onHit(hit: SearchHit): void | Promise<void>;
}

/** Each thread in progress is held decoded in memory. */
const THREADS_AT_ONCE = 4;
/** Threads between one output and the next. */
const THREADS_PER_OUTPUT = 32;
const MATCHES_PER_THREAD = 5;

/** Looks for a text, in any letter case, in the live and archived threads that the filter selects. */
export async function search(
  context: Context,
  text: string,
  selection: Selection,
  { onHit, onProgress, signal }: SearchOptions,
): Promise<SearchReport> {
  const { db, settings } = context;
  const look = (rows: ThreadRows): SearchResult =>
    searchRows(rows, text, { aesKey: settings.langgraphAesKey, limit: MATCHES_PER_THREAD });
  // Refuses a bad text or key before any thread is read.
  look(new ThreadRows());
  const parts = await openSelection(context, selection);
  const hasCatalog = parts.some(({ source }) => source.hasCatalog);
  if (hasCatalog) {
    // The text itself may be a quotation, and the catalog keeps none.
    await appendJournal(db, context.author, [{ action: "search" }]);
  }

  const shortfall = noUnfinishedThreads();
  const counts = { searched: 0, found: 0, incomplete: 0, unlabelled: 0 };
  let fatal = false;
  const searchThread = async (source: ThreadSource, threadId: string): Promise<SearchHit[]> => {
    if (fatal || signal?.aborted) return [];
    try {
      const result = look(await readThreadRows(context, source, threadId));
      counts.searched++;
      counts.incomplete += Number(!result.complete);
      return result.matches.length > 0 ? [{ threadId, schema: source.schema, ...result }] : [];
    } catch (error) {
      addUnfinishedThread(shortfall, source.schema, failed(threadId, error));
      fatal ||= await stopsEveryThread(context, error);
      return [];
    } finally {
      onProgress?.({ done: counts.searched + shortfall.failed, total: null, bytes: 0 });
    }
  };
  for await (const { source, threadIds } of threadGroups(context, parts, counts)) {
    const hits = (await pLimit(THREADS_AT_ONCE).map(threadIds, (threadId) => searchThread(source, threadId))).flat();
    const entries = hits.map(({ schema, threadId }) => ({ action: "search-hit", thread: { schema, threadId } }));
    if (hasCatalog) await appendJournal(db, context.author, entries);
    counts.found += hits.length;
    for (const hit of hits) await onHit(hit);
    if (fatal || signal?.aborted) break;
  }
  return { ...counts, failed: shortfall.failed, failures: shortfall.failures };
}

async function* threadGroups(
  context: Context,
  parts: SchemaSelection[],
  coverage: UnlabelledCount,
): AsyncGenerator<{ source: ThreadSource; threadIds: string[] }> {
  for (const part of parts) {
    for await (const page of selectedPages(context, [part], coverage)) {
      for (const threads of chunksOf(page, THREADS_PER_OUTPUT))
        yield { source: part.source, threadIds: threads.map(({ threadId }) => threadId) };
    }
  }
}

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

const EXCERPT_MARGIN = 40;
const MAX_TEXT_LENGTH = 1000;
const SEARCHED_RUNTIME_CHANNELS = new Set([START, SENDS, INTERRUPT, RESUME, ERROR, RETURN]);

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
      if (isStateChannel(where.channel) || SEARCHED_RUNTIME_CHANNELS.has(where.channel)) visit(value, where);
    }
  }
  return result;
}

function* valuesOf(conversation: Conversation): Generator<[Value | undefined, Omit<Match, "excerpt">]> {
  const written = ({ channel, stored }: WriteRow): Value => {
    const value = conversation.decode(stored);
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
    if (stored) yield [conversation.decode(stored), { ...nowhere, namespace, channel }];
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
  const [from, to] = [Math.max(match.index - EXCERPT_MARGIN, 0), match.index + match[0].length + EXCERPT_MARGIN];
  // The cut may have split a surrogate pair.
  const middle = text
    .slice(from, to)
    .replace(/\p{Cs}/gu, "")
    .replace(/\s+/g, " ");
  return `${from > 0 ? "…" : ""}${middle}${to < text.length ? "…" : ""}`;
}
