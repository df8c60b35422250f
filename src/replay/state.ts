// The application's state at a checkpoint, and references in place of values that repeat an earlier state.

import { asMessage } from "../encodings/messages.js";
import {
  entriesOf,
  field,
  isFields,
  isObject,
  type Message,
  type Repeat,
  sameValue,
  tagged,
  unreadable,
  type Value,
} from "../encodings/value.js";
import { compareText, isStateChannel } from "./channels.js";
import { type Conversation, type LinkedCheckpoint, runtimeStepOf, versionsAt } from "./history.js";
import { type BlobRow, rowKey } from "./thread-rows.js";

/** Channel name to value, in order of name. */
export type Channels = ReadonlyMap<string, Value>;

const MAX_REPEAT_DEPTH = 3;
/** A smaller value is easier to read than a reference to it. */
const MIN_REPEAT = { plainItems: 8, characters: 400 };

const stateByCheckpoint = new WeakMap<LinkedCheckpoint, Channels>();
const emptyVersionsByConversation = new WeakMap<Conversation, Set<string>>();

/** The application's state as this checkpoint stored it. What is not known is `unreadable`, never a guess. */
export function stateAt(checkpoint: LinkedCheckpoint | undefined): Channels {
  if (!checkpoint) return new Map();
  const cached = stateByCheckpoint.get(checkpoint);
  if (cached) return cached;

  const counters = new Map(entriesOf(field(checkpoint.metadata, "counters_since_delta_snapshot")));
  const state = new Map<string, Value>();
  const stored = channelsAt(checkpoint);
  for (const channel of [...new Set([...stored.keys(), ...counters.keys()])].filter(isStateChannel).sort(compareText)) {
    // JS stores an untracked channel as `undefined`.
    const value = tagged(stored.get(channel), "undefined") ? undefined : stored.get(channel);
    const isDelta = checkpoint.conversation.deltaChannels.has(rowKey(checkpoint.namespace, channel));
    const counter = counters.get(channel);
    const everWritten = stored.has(channel) || (Array.isArray(counter) && counter[0] !== 0);
    const absent = value === undefined || tagged(value, "unreadable")?.reason === "missing-blob";
    if (absent && isDelta && everWritten) state.set(channel, unreadable("delta-channel"));
    else if (value !== undefined && !isNodeMarker(checkpoint, channel, value)) state.set(channel, value);
  }
  stateByCheckpoint.set(checkpoint, state);
  return state;
}

/** Every channel that the checkpoint lists, the runtime's own too; undefined where it is empty. */
export function channelsAt(checkpoint: LinkedCheckpoint): Map<string, Value | undefined> {
  const channels = new Map<string, Value | undefined>(entriesOf(field(checkpoint.body, "channel_values")));
  for (const [channel, version] of versionsAt(checkpoint)) {
    const blob = blobAt(checkpoint, channel, version);
    if (blob?.stored) channels.set(channel, checkpoint.conversation.decode(blob.stored));
    else if (!channels.has(channel)) {
      const empty = blob !== undefined || wasLeftEmpty(checkpoint, channel, version);
      channels.set(channel, empty ? undefined : unreadable("missing-blob"));
    }
  }
  return channels;
}

export function blobAt(checkpoint: LinkedCheckpoint, channel: string, version: string): BlobRow | undefined {
  return checkpoint.conversation.blobs.get(rowKey(checkpoint.namespace, channel, checkpoint.shallowVersion ?? version));
}

/** Before format 3 each node had a channel of its own name, into which it wrote that name. */
export function isNodeMarker(checkpoint: LinkedCheckpoint, channel: string, value: Value): boolean {
  return value === channel && (field(checkpoint.body, "v") === 1 || field(checkpoint.body, "v") === 2);
}

/**
 * Python's saver, which keeps simple values in the checkpoint, writes no blob for a channel that was emptied or is not
 * tracked. Such a version differs from a lost blob in that the step that made it wrote nothing to the channel.
 */
function wasLeftEmpty({ conversation, namespace }: LinkedCheckpoint, channel: string, version: string): boolean {
  const versions = emptyVersionsByConversation.get(conversation) ?? findEmptyVersions(conversation);
  emptyVersionsByConversation.set(conversation, versions);
  return versions.has(rowKey(namespace, channel, version));
}

function findEmptyVersions({ checkpoints, blobs, writes }: Conversation): Set<string> {
  const everStored = new Set([...blobs.values(), ...writes.values()].map(({ channel }) => channel));
  const empty = new Set<string>();
  for (const checkpoint of checkpoints.values()) {
    const { parent, body } = checkpoint;
    if (!parent || field(body, "channel_values") === undefined) continue;
    if (runtimeStepOf(checkpoint) !== runtimeStepOf(parent) + 1) continue;
    const before = versionsAt(parent);
    const written = new Set(parent.writes.map(({ channel }) => channel));
    const updatedChannels = field(body, "updated_channels");
    const updated = Array.isArray(updatedChannels) ? new Set(updatedChannels) : undefined;
    for (const [channel, version] of versionsAt(checkpoint)) {
      if (before.get(channel) === version || written.has(channel)) continue;
      const writesShowEmpty = written.size > 0 && (!updated || !everStored.has(channel));
      if (writesShowEmpty || updated?.has(channel) === false) empty.add(rowKey(checkpoint.namespace, channel, version));
    }
  }
  return empty;
}

/** The conversation: the `messages` channel, or the whole state of a graph that is only a list of messages. */
export function messagesOf(state: Channels): Message[] {
  const listed = state.get("messages");
  if (Array.isArray(listed)) {
    return listed.map((item) => asMessage(item) ?? { $type: "message", type: "unknown", content: item });
  }
  const other = listed ?? state.get("__root__") ?? [];
  return (Array.isArray(other) ? other : [other]).flatMap((item) => asMessage(item) ?? []);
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
