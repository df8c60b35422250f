import { asMessage } from "../encodings/messages.js";
import { entriesOf, field, type Message, tagged, unreadable, type Value } from "../encodings/value.js";
import { compareText, isStateChannel } from "./channels.js";
import { type Conversation, type Link, stepCountOf, versionsAt } from "./history.js";
import { type BlobRow, keyOf } from "./thread-rows.js";

/** Channel name to value, in order of name. */
export type Channels = ReadonlyMap<string, Value>;

const states = new WeakMap<Link, Channels>();

/** The application's state as this checkpoint stored it. What is not known is `unreadable`, never a guess. */
export function stateAt(link: Link | undefined): Channels {
  if (!link) return new Map();
  const known = states.get(link);
  if (known) return known;

  const counters = new Map(entriesOf(field(link.metadata, "counters_since_delta_snapshot")));
  const state = new Map<string, Value>();
  const stored = channelsAt(link);
  for (const channel of [...new Set([...stored.keys(), ...counters.keys()])].filter(isStateChannel).sort(compareText)) {
    // JS stores an untracked channel as `undefined`.
    const value = tagged(stored.get(channel), "undefined") ? undefined : stored.get(channel);
    const isDelta = link.conversation.deltaChannels.has(keyOf(link.namespace, channel));
    const counter = counters.get(channel);
    const everWritten = stored.has(channel) || (Array.isArray(counter) && counter[0] !== 0);
    const absent = value === undefined || tagged(value, "unreadable")?.reason === "missing-blob";
    if (absent && isDelta && everWritten) state.set(channel, unreadable("delta-channel"));
    else if (value !== undefined && !isNodeMarker(link, channel, value)) state.set(channel, value);
  }
  states.set(link, state);
  return state;
}

/** Every channel that the checkpoint lists, the runtime's own too; undefined where it is empty. */
export function channelsAt(link: Link): Map<string, Value | undefined> {
  const channels = new Map<string, Value | undefined>(entriesOf(field(link.checkpoint, "channel_values")));
  for (const [channel, version] of versionsAt(link)) {
    const blob = blobAt(link, channel, version);
    if (blob?.stored) channels.set(channel, link.conversation.open(blob.stored));
    else if (!channels.has(channel)) {
      const empty = blob !== undefined || wasLeftEmpty(link, channel, version);
      channels.set(channel, empty ? undefined : unreadable("missing-blob"));
    }
  }
  return channels;
}

export function blobAt(link: Link, channel: string, version: string): BlobRow | undefined {
  return link.conversation.blobs.get(keyOf(link.namespace, channel, link.shallowVersion ?? version));
}

/** Before format 3 each node had a channel of its own name, into which it wrote that name. */
export function isNodeMarker(link: Link, channel: string, value: Value): boolean {
  return value === channel && (field(link.checkpoint, "v") === 1 || field(link.checkpoint, "v") === 2);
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

const known = new WeakMap<Conversation, Set<string>>();

/**
 * Python's saver, which keeps simple values in the checkpoint, writes no blob for a channel that was emptied or is not
 * tracked. Such a version is told from a lost blob by the step that made it: nothing in it wrote to the channel.
 */
function wasLeftEmpty({ conversation, namespace }: Link, channel: string, version: string): boolean {
  const versions = known.get(conversation) ?? emptyVersions(conversation);
  known.set(conversation, versions);
  return versions.has(keyOf(namespace, channel, version));
}

function emptyVersions({ links, blobs, writes }: Conversation): Set<string> {
  const everStored = new Set([...blobs.values(), ...writes.values()].map(({ channel }) => channel));
  const empty = new Set<string>();
  for (const link of links.values()) {
    const { parent, checkpoint } = link;
    if (!parent || field(checkpoint, "channel_values") === undefined) continue;
    if (stepCountOf(link) !== stepCountOf(parent) + 1) continue;
    const before = versionsAt(parent);
    const written = new Set(parent.writes.map(({ channel }) => channel));
    const listed = field(checkpoint, "updated_channels");
    const updated = Array.isArray(listed) ? new Set(listed) : undefined;
    for (const [channel, version] of versionsAt(link)) {
      if (before.get(channel) === version || written.has(channel)) continue;
      const byTheWrites = written.size > 0 && (!updated || !everStored.has(channel));
      if (byTheWrites || updated?.has(channel) === false) empty.add(keyOf(link.namespace, channel, version));
    }
  }
  return empty;
}
