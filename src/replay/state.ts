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

const stateByCheckpoint = new WeakMap<LinkedCheckpoint, Channels>();

/** The application's state as this checkpoint stored it. What is not known is `unreadable`, never a guess. */
export function stateAt(link: LinkedCheckpoint | undefined): Channels {
  if (!link) return new Map();
  const known = stateByCheckpoint.get(link);
  if (known) return known;

  const counters = new Map(entriesOf(field(link.metadata, "counters_since_delta_snapshot")));
  const state = new Map<string, Value>();
  const stored = channelsAt(link);
  for (const channel of [...new Set([...stored.keys(), ...counters.keys()])].filter(isStateChannel).sort(compareText)) {
    // JS stores an untracked channel as `undefined`.
    const value = tagged(stored.get(channel), "undefined") ? undefined : stored.get(channel);
    const isDelta = link.conversation.deltaChannels.has(rowKey(link.namespace, channel));
    const counter = counters.get(channel);
    const everWritten = stored.has(channel) || (Array.isArray(counter) && counter[0] !== 0);
    const absent = value === undefined || tagged(value, "unreadable")?.reason === "missing-blob";
    if (absent && isDelta && everWritten) state.set(channel, unreadable("delta-channel"));
    else if (value !== undefined && !isNodeMarker(link, channel, value)) state.set(channel, value);
  }
  stateByCheckpoint.set(link, state);
  return state;
}

/** Every channel that the checkpoint lists, the runtime's own too; undefined where it is empty. */
export function channelsAt(link: LinkedCheckpoint): Map<string, Value | undefined> {
  const channels = new Map<string, Value | undefined>(entriesOf(field(link.body, "channel_values")));
  for (const [channel, version] of versionsAt(link)) {
    const blob = blobAt(link, channel, version);
    if (blob?.stored) channels.set(channel, link.conversation.decode(blob.stored));
    else if (!channels.has(channel)) {
      const empty = blob !== undefined || wasLeftEmpty(link, channel, version);
      channels.set(channel, empty ? undefined : unreadable("missing-blob"));
    }
  }
  return channels;
}

export function blobAt(link: LinkedCheckpoint, channel: string, version: string): BlobRow | undefined {
  return link.conversation.blobs.get(rowKey(link.namespace, channel, link.shallowVersion ?? version));
}

/** Before format 3 each node had a channel of its own name, into which it wrote that name. */
export function isNodeMarker(link: LinkedCheckpoint, channel: string, value: Value): boolean {
  return value === channel && (field(link.body, "v") === 1 || field(link.body, "v") === 2);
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

const emptyVersionsByConversation = new WeakMap<Conversation, Set<string>>();

/**
 * Python's saver, which keeps simple values in the checkpoint, writes no blob for a channel that was emptied or is not
 * tracked. Such a version is told from a lost blob by the step that made it: nothing in it wrote to the channel.
 */
function wasLeftEmpty({ conversation, namespace }: LinkedCheckpoint, channel: string, version: string): boolean {
  const versions = emptyVersionsByConversation.get(conversation) ?? findEmptyVersions(conversation);
  emptyVersionsByConversation.set(conversation, versions);
  return versions.has(rowKey(namespace, channel, version));
}

function findEmptyVersions({ links, blobs, writes }: Conversation): Set<string> {
  const everStored = new Set([...blobs.values(), ...writes.values()].map(({ channel }) => channel));
  const empty = new Set<string>();
  for (const link of links.values()) {
    const { parent, body: checkpoint } = link;
    if (!parent || field(checkpoint, "channel_values") === undefined) continue;
    if (runtimeStepOf(link) !== runtimeStepOf(parent) + 1) continue;
    const before = versionsAt(parent);
    const written = new Set(parent.writes.map(({ channel }) => channel));
    const listed = field(checkpoint, "updated_channels");
    const updated = Array.isArray(listed) ? new Set(listed) : undefined;
    for (const [channel, version] of versionsAt(link)) {
      if (before.get(channel) === version || written.has(channel)) continue;
      const byTheWrites = written.size > 0 && (!updated || !everStored.has(channel));
      if (byTheWrites || updated?.has(channel) === false) empty.add(rowKey(link.namespace, channel, version));
    }
  }
  return empty;
}

const MAX_REPEAT_DEPTH = 3;
/** Anything smaller is easier to read than a reference to it. */
const MIN_REPEAT = { plainItems: 8, characters: 400 };

/**
 * A subgraph is handed the whole conversation and hands it all back, and so does many a node. This puts a reference in
 * place of what the state at one of `earlier` already held, so that the output does not grow as steps times state.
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
  for (const link of earlier) {
    if (!link) continue;
    for (const [channel, held] of stateAt(link)) {
      if (!Array.isArray(value)) {
        if (held === value) return { $type: "repeat", step: link.number, channel, count: null };
      } else if (Array.isArray(held)) {
        const count = commonPrefixLength(value, held);
        const worthIt =
          count >= MIN_REPEAT.plainItems || (count > 0 && (isObject(value[0]) || isLarge(value[0] ?? null)));
        if (worthIt && count > (best?.count ?? 0)) best = { $type: "repeat", step: link.number, channel, count };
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
  const exhausts = (part: Value): boolean => {
    left -= typeof part === "string" ? part.length : 8;
    return left <= 0 || (typeof part === "object" && part !== null && Object.values(part).some(exhausts));
  };
  return exhausts(value);
}
