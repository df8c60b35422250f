// The application's state at a checkpoint, and references in place of values that repeat an earlier state.

import { asMessage } from "../encodings/messages.js";
import { isFields, isObject, type Message, type Repeat, sameValue, tagged, type Value } from "../encodings/value.js";
import { compareText, isStateChannel, MESSAGES } from "./channels.js";
import type { Conversation, LinkedCheckpoint } from "./history.js";
import { deltaValue, withPendingWrites } from "./reducers.js";
import { deltaChannelsAt, storedAt } from "./stored-values.js";

/** Channel name to value, in order of name. */
export type Channels = ReadonlyMap<string, Value>;

/** The one channel of a graph whose state is not an object. */
const ROOT = "__root__";
const MAX_REPEAT_DEPTH = 3;
/** A smaller value is easier to read than a reference to it. */
const MIN_REPEAT = { plainItems: 8, characters: 400 };

/** A rebuilt list is a copy, so keeping every step's would take memory as steps times messages. */
const STATES_KEPT = 64;

const recentStates = new WeakMap<Conversation, Map<LinkedCheckpoint, Channels>>();

/** The application's state at this checkpoint. What is not known is `unreadable`, never a guess. */
export function stateAt(checkpoint: LinkedCheckpoint | undefined): Channels {
  if (!checkpoint) return new Map();
  const recent = recentStates.get(checkpoint.conversation) ?? new Map<LinkedCheckpoint, Channels>();
  recentStates.set(checkpoint.conversation, recent);
  const state = recent.get(checkpoint) ?? withDeltaChannels(checkpoint, recent);
  recent.delete(checkpoint);
  recent.set(checkpoint, state);
  const [oldest] = recent.keys();
  if (oldest && recent.size > STATES_KEPT) recent.delete(oldest);
  return state;
}

function withDeltaChannels(checkpoint: LinkedCheckpoint, known: Map<LinkedCheckpoint, Channels>): Channels {
  const state = storedAt(checkpoint);
  const rebuilt = deltaChannelsAt(checkpoint).filter((channel) => !state.has(channel));
  for (const channel of rebuilt) {
    const value = deltaValue(checkpoint, channel, known);
    if (value !== undefined) state.set(channel, value);
  }
  return rebuilt.length > 0 ? sortedByName(state) : state;
}

function sortedByName(state: Channels): Channels {
  return new Map([...state].sort(([a], [b]) => compareText(a, b)));
}

/**
 * The head's state as `getState` reports it: with what finished tasks have written since. `merged` and `unmerged` are
 * the channels that they wrote to, by whether the reducer is a known one.
 */
export function latestState(head: LinkedCheckpoint): { state: Channels; merged: Set<string>; unmerged: Set<string> } {
  const state = new Map(stateAt(head));
  const [merged, unmerged] = [new Set<string>(), new Set<string>()];
  for (const channel of new Set(head.writes.map((write) => write.channel).filter(isStateChannel))) {
    const value = withPendingWrites(head, channel, state.get(channel));
    (value === undefined ? unmerged : merged).add(channel);
    if (value !== undefined) state.set(channel, value);
  }
  return { state: sortedByName(state), merged, unmerged };
}

/** The channel that has the conversation: `messages`, unless that is empty and another is a list of messages. */
export function messageChannelOf(state: Channels): string | null {
  const named = state.get(MESSAGES);
  const isText = (item: Value): boolean => typeof item === "string";
  if (tagged(named, "unreadable") || (Array.isArray(named) && !named.every(isText))) return MESSAGES;
  let [longest, most]: [string | null, number] = [null, 0];
  for (const [channel, value] of state) {
    const items = channel === MESSAGES || channel === ROOT ? itemsOf(value) : value;
    if (!Array.isArray(items) || items.length <= most) continue;
    // The whole state of a graph may be a list with other things among its messages.
    if (channel === ROOT ? items.some(asMessage) : items.every(asMessage)) [longest, most] = [channel, items.length];
  }
  return longest ?? (Array.isArray(named) ? MESSAGES : null);
}

/** The messages of `messageChannelOf`. */
export function messagesOf(state: Channels): Message[] {
  const channel = messageChannelOf(state);
  const value = channel === null ? undefined : state.get(channel);
  if (value === undefined || tagged(value, "unreadable")) return [];
  const unknown = (content: Value): Message[] =>
    channel === MESSAGES ? [{ $type: "message", type: "unknown", content }] : [];
  return itemsOf(value).flatMap((item) => asMessage(item) ?? unknown(item));
}

function itemsOf(value: Value): Value[] {
  return Array.isArray(value) ? value : [value];
}

/**
 * Replaces what the state at one of `earlier` already had with a reference to it. Subgraphs and many nodes are given
 * the whole conversation and return it all, so the output would otherwise grow as steps times state.
 */
export function withoutRepeats(value: Value, earlier: (LinkedCheckpoint | undefined)[], depth = 0): Value {
  const repeat = findRepeat(value, earlier);
  if (repeat) return Array.isArray(value) ? [repeat, ...value.slice(repeat.count ?? 0)] : repeat;
  if (!isFields(value) || depth === MAX_REPEAT_DEPTH) return value;
  return Object.fromEntries(
    Object.entries(value).map(([key, part]) => [key, withoutRepeats(part, earlier, depth + 1)]),
  );
}

function findRepeat(value: Value, earlier: (LinkedCheckpoint | undefined)[]): Repeat | undefined {
  if (!Array.isArray(value) && !isLarge(value)) return undefined;
  let best: Repeat | undefined;
  for (const checkpoint of earlier) {
    if (!checkpoint) continue;
    for (const [channel, earlierValue] of stateAt(checkpoint)) {
      if (!Array.isArray(value)) {
        if (earlierValue === value) return { $type: "repeat", step: checkpoint.number, channel, count: null };
      } else if (Array.isArray(earlierValue)) {
        const count = commonPrefixLength(value, earlierValue);
        const isWorthReference =
          count >= MIN_REPEAT.plainItems || (count > 0 && (isObject(value[0]) || isLarge(value[0] ?? null)));
        if (isWorthReference && count > (best?.count ?? 0))
          best = { $type: "repeat", step: checkpoint.number, channel, count };
      }
    }
  }
  return best;
}

function commonPrefixLength(a: Value[], b: Value[]): number {
  let count = 0;
  while (count < a.length && count < b.length && sameValue(a[count], b[count])) count++;
  return count;
}

function isLarge(value: Value): boolean {
  let left = MIN_REPEAT.characters;
  const reachesMinimum = (part: Value): boolean => {
    left -= typeof part === "string" ? part.length : 8;
    return left <= 0 || (typeof part === "object" && part !== null && Object.values(part).some(reachesMinimum));
  };
  return reachesMinimum(value);
}
