import pLimit from "p-limit";
import { chunksOf } from "../base/collections.js";
import { UsageError } from "../base/errors.js";
import { escapeRegExp } from "../base/text.js";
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

export interface Match {
  /** The first checkpoint that holds the text or that it was written from; null if that checkpoint is gone. */
  checkpointId: string | null;
  namespace: string;
  time: string | null;
  /** A channel, or `(metadata)`. */
  channel: string;
  /** Conversation text: escape it before it goes to a terminal. */
  excerpt: string;
}

export interface SearchResult {
  matches: Match[];
  /** There are more than `limit`. */
  more: boolean;
  /** False if some value could not be read, so that the text may be there unseen. */
  complete: boolean;
}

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
  /** Called for each thread that has the text, in a fixed order, once the hit is in the journal. */
  onHit(hit: SearchHit): void | Promise<void>;
}

/** Few, because each thread in progress is in memory, decoded. */
const THREADS_AT_ONCE = 4;
/** Hits are journalled and reported after each group of this many threads. */
const THREADS_PER_OUTPUT = 32;
const MATCHES_PER_THREAD = 5;
const EXCERPT_MARGIN = 40;
const MAX_TEXT_LENGTH = 1000;
const SEARCHED_RUNTIME_CHANNELS = new Set([START, SENDS, INTERRUPT, RESUME, ERROR, RETURN]);

/** Looks for a text, in any letter case, in the live and archived threads that the filter selects. */
export async function search(
  context: Context,
  text: string,
  selection: Selection,
  { onHit, onProgress, signal }: SearchOptions,
): Promise<SearchReport> {
  const { db, settings } = context;
  const findText = (rows: ThreadRows): SearchResult =>
    searchRows(rows, text, { aesKey: settings.langgraphAesKey, limit: MATCHES_PER_THREAD });
  // Refuses a bad text or key before any thread is read.
  findText(new ThreadRows());
  const parts = await openSelection(context, selection);
  const hasCatalog = parts.some(({ source }) => source.hasCatalog);
  if (hasCatalog) {
    // The text itself may be a quotation, and the catalog keeps no conversation text.
    await appendJournal(db, context.author, [{ action: "search" }]);
  }

  const unfinished = noUnfinishedThreads();
  const counts = { searched: 0, found: 0, incomplete: 0, unlabelled: 0 };
  let stopped = false;
  const searchThread = async (source: ThreadSource, threadId: string): Promise<SearchHit[]> => {
    if (stopped || signal?.aborted) return [];
    try {
      const result = findText(await readThreadRows(context, source, threadId));
      counts.searched++;
      counts.incomplete += Number(!result.complete);
      return result.matches.length > 0 ? [{ threadId, schema: source.schema, ...result }] : [];
    } catch (error) {
      addUnfinishedThread(unfinished, source.schema, failed(threadId, error));
      stopped ||= await stopsEveryThread(context, error);
      return [];
    } finally {
      onProgress?.({ done: counts.searched + unfinished.failed, total: null, bytes: 0 });
    }
  };
  for await (const { source, threadIds } of threadGroups(context, parts, counts)) {
    const hits = (await pLimit(THREADS_AT_ONCE).map(threadIds, (threadId) => searchThread(source, threadId))).flat();
    const entries = hits.map(({ schema, threadId }) => ({ action: "search-hit", thread: { schema, threadId } }));
    if (hasCatalog) await appendJournal(db, context.author, entries);
    counts.found += hits.length;
    for (const hit of hits) await onHit(hit);
    if (stopped || signal?.aborted) break;
  }
  return { ...counts, failed: unfinished.failed, failures: unfinished.failures };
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

/** Where the text occurs in what the thread says, whatever its letter case. A passage that recurs is listed once. */
export function searchRows(
  rows: ThreadRows,
  text: string,
  options: DecodeOptions & { limit?: number } = {},
): SearchResult {
  if (text === "" || text.length > MAX_TEXT_LENGTH) {
    throw new UsageError(`The text to search for must have 1 to ${MAX_TEXT_LENGTH} characters`);
  }
  const pattern = new RegExp(escapeRegExp(text.normalize()), "iu");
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
  const writtenValue = ({ channel, stored }: WriteRow): Value => {
    const value = conversation.decode(stored);
    return channel === INTERRUPT ? questionsIn(value) : value;
  };
  for (const checkpoint of conversation.checkpoints.values()) {
    const where = { checkpointId: checkpoint.id, namespace: checkpoint.namespace, time: timeOf(checkpoint) };
    for (const [channel, value] of stateAt(checkpoint)) yield [value, { ...where, channel }];
    if (sourceOf(checkpoint) === "input") yield [channelsAt(checkpoint).get(START), { ...where, channel: START }];
    yield [Object.values(applicationMetadata(checkpoint)), { ...where, channel: "(metadata)" }];
    for (const write of checkpoint.writes) yield [writtenValue(write), { ...where, channel: write.channel }];
  }
  const noCheckpoint = { checkpointId: null, time: null };
  for (const write of conversation.writes.values()) {
    yield [writtenValue(write), { ...noCheckpoint, namespace: write.namespace, channel: write.channel }];
  }
  for (const { namespace, channel, stored } of conversation.blobs.values()) {
    if (stored) yield [conversation.decode(stored), { ...noCheckpoint, namespace, channel }];
  }
}

/** The parts of a value to search. Field names, class names, message ids and base64 are storage, not conversation. */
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
