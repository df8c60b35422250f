// The values that a checkpoint itself stores, in its row or in blobs.

import { entriesOf, field, tagged, unreadable, type Value } from "../encodings/value.js";
import { compareText, isStateChannel } from "./channels.js";
import { type Conversation, type LinkedCheckpoint, runtimeStepOf, versionAt, versionsAt } from "./history.js";
import { type BlobRow, rowKey } from "./thread-rows.js";

const emptyVersionsByConversation = new WeakMap<Conversation, Set<string>>();

/** Every channel that the checkpoint lists, the runtime's own too; undefined where it is empty. */
export function channelsAt(checkpoint: LinkedCheckpoint): Map<string, Value | undefined> {
  return new Map(channelNames(checkpoint).map((channel) => [channel, channelAt(checkpoint, channel)]));
}

export function channelNames({ body }: LinkedCheckpoint): string[] {
  const listed = [...entriesOf(field(body, "channel_values")), ...entriesOf(field(body, "channel_versions"))];
  return [...new Set(listed.map(([channel]) => channel))];
}

export function channelAt(checkpoint: LinkedCheckpoint, channel: string): Value | undefined {
  const inline = field(field(checkpoint.body, "channel_values"), channel);
  const version = versionAt(checkpoint, channel);
  if (version === undefined) return inline;
  const blob = blobAt(checkpoint, channel, version);
  if (blob?.stored) return checkpoint.conversation.decode(blob.stored);
  if (isDelta(checkpoint, channel)) {
    // Python's saver marks a snapshot with `true`, beside its blob.
    return inline === true && !blob ? unreadable("missing-blob") : (inline ?? undefined);
  }
  if (inline !== undefined) return inline;
  return blob || wasLeftEmpty(checkpoint, channel, version) ? undefined : unreadable("missing-blob");
}

/** The application's value in the channel, if the checkpoint stores one. A DeltaChannel has one only at a snapshot. */
export function storedValue(checkpoint: LinkedCheckpoint, channel: string): Value | undefined {
  const value = channelAt(checkpoint, channel);
  // JS stores an untracked channel as `undefined`.
  return value === undefined || tagged(value, "undefined") || isNodeMarker(checkpoint, channel, value)
    ? undefined
    : value;
}

/** The application's channels that this checkpoint stores a value of. No reducer is run. */
export function storedAt(checkpoint: LinkedCheckpoint): Map<string, Value> {
  const stored = new Map<string, Value>();
  for (const channel of channelNames(checkpoint).filter(isStateChannel).sort(compareText)) {
    const value = storedValue(checkpoint, channel);
    if (value !== undefined) stored.set(channel, value);
  }
  return stored;
}

export function isDelta({ conversation, namespace }: LinkedCheckpoint, channel: string): boolean {
  return conversation.deltaChannels.get(namespace)?.has(channel) ?? false;
}

export function deltaChannelsAt({ conversation, namespace }: LinkedCheckpoint): string[] {
  return [...(conversation.deltaChannels.get(namespace) ?? [])].filter(isStateChannel);
}

/** What the tasks that started from this checkpoint wrote to the channel, in the order in which LangGraph applies it. */
export function writtenFrom({ writes, conversation }: LinkedCheckpoint, channel: string): Value[] {
  return writes.filter((write) => write.channel === channel).map(({ stored }) => conversation.decode(stored));
}

/** The DeltaChannels that this step changed, though neither a write nor a snapshot is stored. */
export function channelsWithLostWrites(checkpoint: LinkedCheckpoint): string[] {
  const { parent } = checkpoint;
  if (!parent || checkpoint.shallowVersion) return [];
  return deltaChannelsAt(checkpoint).filter(
    (channel) =>
      versionAt(checkpoint, channel) !== versionAt(parent, channel) &&
      !parent.writes.some((write) => write.channel === channel) &&
      storedValue(checkpoint, channel) === undefined,
  );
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
