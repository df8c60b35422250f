import { field } from "../serde/value.js";
import { type Conversation, type Link, stepCountOf, versionsAt } from "./history.js";
import { keyOf } from "./thread-rows.js";

const known = new WeakMap<Conversation, Set<string>>();

/**
 * Python's saver, which keeps simple values in the checkpoint, writes no blob for a channel that was emptied or is not
 * tracked. Such a version is told from a lost blob by the step that made it: nothing in it wrote to the channel.
 */
export function wasLeftEmpty({ conversation, namespace }: Link, channel: string, version: string): boolean {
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
