import { field } from "../serde/value.js";
import { isStateChannel } from "./channels.js";
import { type Link, stepCountOf, versionsAt } from "./history.js";
import { blobAt } from "./state.js";
import { firstChild, sourceOf } from "./tasks.js";
import { keyOf } from "./thread-rows.js";

/** Returns a function that says what a reader could not tell from a step alone. Call it for each step in order. */
export function stepNoter(): (link: Link) => string[] {
  const versionsMade = new Set<string>();
  return (link) => {
    const notes: string[] = [];
    const { parent } = link;
    if (link.shallowVersion) return notes;

    if (isPruned(link)) {
      notes.push("The checkpoint before this one was deleted, so its changes are shown from an empty state.");
    } else if (sourceOf(link) === "loop" && stepCountOf(link) > (parent ? stepCountOf(parent) : -2) + 1) {
      notes.push("The application did not save the steps just before this one. Their changes are shown together.");
    }
    if (parent && sourceOf(link) === "loop" && link !== firstChild(parent, "loop")) {
      notes.push(`This ran again from step ${parent.number}. One set of writes is stored for all runs from there.`);
    }

    const before = versionsAt(parent);
    for (const [channel, version] of parent ? versionsAt(link) : []) {
      if (!isStateChannel(channel) || before.get(channel) === version || !blobAt(link, channel, version)?.stored)
        continue;
      if (field(field(link.checkpoint, "channel_values"), channel) !== undefined) continue;
      const key = keyOf(link.conversation.number, link.namespace, channel, version);
      if (versionsMade.has(key)) {
        notes.push(`The saver kept an earlier branch's value of ${channel} in place of the one written here.`);
      }
      versionsMade.add(key);
    }
    return notes;
  };
}

export function isPruned(link: Link): boolean {
  return link.parentId !== null && !link.parent && !link.cyclic;
}
