// Looks for a text or a tool call in one thread's rows.

import { UsageError } from "../base/errors.js";
import { withoutBase64 } from "../encodings/attachments.js";
import { folded, isVector } from "../encodings/fold.js";
import { type MessagePart, messageParts } from "../encodings/message-parts.js";
import { entriesOf, field, isTagged, type Message, type Tagged, type Value } from "../encodings/value.js";
import { applicationMetadata } from "./build.js";
import { ERROR, INTERRUPT, isStateChannel, RESUME, RETURN, SENDS, START } from "./channels.js";
import { type DialogueToolCall, dialogueOf } from "./dialogue.js";
import { type History, type LinkedCheckpoint, readHistory, sourceOf, strayWrites, timeOf } from "./history.js";
import type { DecodeOptions } from "./model.js";
import { showValue } from "./plain-text.js";
import { type Finder, finderOf, type Span } from "./search-text.js";
import { channelAt, channelNames, channelsWithLostWrites, storedValue } from "./stored-values.js";
import { createStepFinder, questionsIn } from "./tasks.js";
import type { ThreadRows, WriteRow } from "./thread-rows.js";

/** A text, a tool, or both. With both, the text must be in the arguments or the result of a call of that tool. */
export interface SearchQuery {
  text?: string | undefined;
  /** Its whole name, in any letter case. */
  tool?: string | undefined;
}

export interface Match {
  /** The `number` of the replay's step that says it. Null, as is `checkpointId`, if that checkpoint is gone. */
  step: number | null;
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

export type Searcher = (rows: ThreadRows) => SearchResult;
type SearcherOptions = DecodeOptions & { limit?: number };

/** A stored value, and where it is stored. */
interface Placed {
  value: Value;
  namespace: string;
  channel: string;
  checkpoint?: LinkedCheckpoint | undefined;
  /** Set if it is one of the checkpoint's writes, which a later step shows. */
  write?: WriteRow;
}

const EXCERPT_MARGIN = 40;
const MAX_TEXT_LENGTH = 1000;
const SEARCHED_RUNTIME_CHANNELS = new Set([START, SENDS, INTERRUPT, RESUME, ERROR, RETURN]);

/** Throws for a query that cannot be used. Matches come in the order of the steps, and a passage that recurs comes once. */
export function createSearcher({ text, tool }: SearchQuery, { aesKey, limit = 20 }: SearcherOptions): Searcher {
  if (text === undefined && tool === undefined) {
    throw new UsageError("Nothing to search for was given", {
      hint: "Give a text, a tool's name, or both.",
      cliHint: "Give a text, --tool NAME, or both.",
    });
  }
  const find = text === undefined || text.length > MAX_TEXT_LENGTH ? null : finderOf(text);
  if (text !== undefined && !find)
    throw new UsageError(`The text to search for must have 1 to ${MAX_TEXT_LENGTH} characters, not counting spaces`);
  const name = tool?.trim().toLowerCase();
  if (name === "" || (name?.length ?? 0) > MAX_TEXT_LENGTH)
    throw new UsageError(`The tool's name must have 1 to ${MAX_TEXT_LENGTH} characters`);

  return (rows) => {
    const history = readHistory(rows, { aesKey });
    const values = storedValues(history);
    const scan = new Scan(name === undefined ? find : null);
    const candidates = values.filter(({ value }) => scan.mayMatch(value));
    const found = name === undefined ? textMatches(candidates, find, scan) : callMatches(history, name, find);
    const matches: Match[] = [];
    for (const match of found) if (matches.push(match) > limit) break;
    const lostWrites = history.checkpoints.some((checkpoint) => channelsWithLostWrites(checkpoint).length > 0);
    return { matches: matches.slice(0, limit), more: matches.length > limit, complete: scan.complete && !lostWrites };
  };
}

/** All that the thread stores of the application's, and of what was asked, answered and thrown. */
function storedValues({ conversations }: History): Placed[] {
  const values: Placed[] = [];
  const isSearched = (channel: string): boolean => SEARCHED_RUNTIME_CHANNELS.has(channel) || isStateChannel(channel);
  for (const conversation of conversations) {
    const addWrite = (write: WriteRow, checkpoint?: LinkedCheckpoint): void => {
      const { namespace, channel, stored } = write;
      if (!isSearched(channel)) return;
      const value = withoutBookkeeping(channel, conversation.decode(stored));
      values.push({ value, namespace, channel, checkpoint, write });
    };
    for (const checkpoint of conversation.checkpoints.values()) {
      const add = (channel: string, value: Value | undefined): void => {
        if (value !== undefined) values.push({ value, namespace: checkpoint.namespace, channel, checkpoint });
      };
      for (const channel of channelNames(checkpoint))
        if (isStateChannel(channel)) add(channel, storedValue(checkpoint, channel));
      if (sourceOf(checkpoint) === "input") add(START, channelAt(checkpoint, START));
      add("(metadata)", Object.values(applicationMetadata(checkpoint)));
      // A row that does not decode has no channels and no keys, which must not pass for an empty one.
      for (const column of [checkpoint.body, checkpoint.metadata])
        if (isTagged(column) && column.$type === "unreadable") add("(metadata)", column);
      for (const write of checkpoint.writes) addWrite(write, checkpoint);
    }
    for (const write of strayWrites(conversation).flat()) addWrite(write);
    for (const { namespace, channel, stored } of conversation.blobs.values()) {
      if (!stored || !isSearched(channel)) continue;
      values.push({ value: withoutBookkeeping(channel, conversation.decode(stored)), namespace, channel });
    }
  }
  return values;
}

/** An interrupt's id and the node that a `Send` names were said by nobody. */
function withoutBookkeeping(channel: string, value: Value): Value {
  if (channel === INTERRUPT) return questionsIn(value);
  if (channel !== SENDS) return value;
  return Array.isArray(value) ? value.map((send) => withoutBookkeeping(SENDS, send)) : (field(value, "args") ?? value);
}

/**
 * The first pass over a thread. It reads each distinct value once, with its files and signatures, and so passes over
 * only what cannot match. Most threads need no second pass.
 */
class Scan {
  complete = true;
  readonly #results = new Map<Value, boolean>();

  constructor(private readonly find: Finder | null) {}

  mayMatch(value: Value): boolean {
    if (value === null || typeof value === "boolean") return false;
    let result = this.#results.get(value);
    if (result !== undefined) return result;
    result = false;
    if (typeof value !== "object") result = this.find !== null && this.find(String(value), 1).length > 0;
    else if (isTagged(value) && value.$type === "unreadable") this.complete = false;
    // Every part is read even after a match, since any may be unreadable.
    else for (const part of partsOf(value)) if (this.mayMatch(part)) result = true;
    this.#results.set(value, result);
    return result;
  }
}

function* textMatches(candidates: Placed[], find: Finder | null, scan: Scan): Generator<Match> {
  const stepFinders = new Map<LinkedCheckpoint, ReturnType<typeof createStepFinder>>();
  const stepOf = ({ checkpoint, write }: Placed): LinkedCheckpoint | undefined => {
    if (!checkpoint || !write) return checkpoint;
    const finder = stepFinders.get(checkpoint) ?? createStepFinder(checkpoint);
    stepFinders.set(checkpoint, finder);
    return finder(write).step;
  };
  const ordered = candidates.map((placed) => ({ placed, step: stepOf(placed) }));
  ordered.sort((a, b) => (a.step?.number ?? Number.MAX_VALUE) - (b.step?.number ?? Number.MAX_VALUE));

  const [seen, excerpts] = [new Set<Value>(), new Set<string>()];
  for (const { placed, step } of ordered) {
    const { value, namespace, channel } = placed;
    for (const excerpt of find ? excerptsIn(value, find, scan, seen) : []) {
      if (excerpts.has(excerpt)) continue;
      excerpts.add(excerpt);
      yield step
        ? { step: step.number, checkpointId: step.id, namespace: step.namespace, time: timeOf(step), channel, excerpt }
        : { step: null, checkpointId: null, namespace, time: null, channel, excerpt };
    }
  }
}

function* callMatches(history: History, name: string, find: Finder | null): Generator<Match> {
  const scan = new Scan(find);
  for (const call of dialogueOf(history).toolCalls) {
    if (call.name.toLowerCase() !== name) continue;
    if (!find) {
      yield matchAt(call.message, describeCall(call));
      continue;
    }
    const { args, message, result } = call;
    const [inArguments] = excerptsIn(args, find, scan, new Set());
    if (inArguments !== undefined) yield matchAt(message, describeCall(call, find, inArguments));
    else {
      const [inResult] = excerptsIn(resultOf(call), find, scan, new Set());
      if (inResult !== undefined) yield matchAt(result ?? message, `${call.name} → ${inResult}`);
    }
  }
}

function resultOf({ result, builtInResult = null }: DialogueToolCall): Value {
  return result ? messageParts(result.message).flatMap(contentOf) : builtInResult;
}

function describeCall({ name, args }: DialogueToolCall, find?: Finder, fallback?: string): string {
  const shown = showValue(args);
  const [span] = find ? find(shown, 1) : [[0, 2 * EXCERPT_MARGIN] satisfies Span];
  return `${name} ${span ? excerptOf(shown, span) : fallback}`;
}

function matchAt({ step, checkpointId, namespace, time, channel }: Omit<Match, "excerpt">, excerpt: string): Match {
  return { step, checkpointId, namespace, time, channel, excerpt };
}

/** One excerpt for each text in the value that has the phrase, as people read it: without base64 and signatures. */
function* excerptsIn(value: Value, find: Finder, scan: Scan, seen: Set<Value>): Generator<string> {
  if (seen.has(value) || !scan.mayMatch(value)) return;
  seen.add(value);
  if (typeof value !== "object" || value === null) {
    const text = withoutBase64(String(value));
    for (const span of find(text, 1)) yield excerptOf(text, span);
  } else {
    for (const part of partsOf(value, true)) yield* excerptsIn(part, find, scan, seen);
  }
}

/** The parts of a value to search. Field names, class names and message ids are storage, not conversation. */
function partsOf(value: Extract<Value, object>, fold = false): Value[] {
  if (isTagged(value)) return taggedParts(value);
  // Folding a list would read every message in it to the end.
  if (Array.isArray(value)) return fold && isVector(value) ? [] : value;
  const shown = fold ? folded(value) : value;
  // A file has become its description.
  if (typeof shown !== "object" || shown === null) return [shown];
  const parts: Value[] = [];
  for (const [key, part] of entriesOf(value)) {
    if (key === "$class") continue;
    if (!/^[a-z_]+$/i.test(key)) parts.push(key);
    parts.push(typeof part === "string" ? (field(shown, key) ?? part) : part);
  }
  return parts;
}

function taggedParts(value: Tagged): Value[] {
  switch (value.$type) {
    case "message":
      return saidIn(value);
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

/** Beside a model's words lies its provider's bookkeeping, where every answer says "stop". Beside others', the application's data. */
function saidIn(message: Message): Value[] {
  const beside = message.type === "ai" ? null : field(message.extra, "additional_kwargs");
  return [...messageParts(message).flatMap(contentOf), message.name ?? null, beside ?? null];
}

function contentOf(part: MessagePart): Value[] {
  if ("text" in part) return [part.text];
  if ("value" in part) return [part.value];
  if (part.kind === "call") return [part.call.name, part.call.args, part.call.malformed?.error ?? null];
  return [part.attachment.name ?? null, part.attachment.location ?? null];
}

function excerptOf(text: string, [start, end]: Span): string {
  const from = Math.max(start - EXCERPT_MARGIN, 0);
  // A match may span any number of spaces.
  const to = Math.min(end, start + 2 * MAX_TEXT_LENGTH) + EXCERPT_MARGIN;
  // The cut may have split a surrogate pair.
  const middle = text
    .slice(from, to)
    .replace(/\p{Cs}/gu, "")
    .replace(/\s+/g, " ");
  return `${from > 0 ? "…" : ""}${middle}${to < text.length ? "…" : ""}`;
}
