import { entriesOf, field, sameValue, tagged, textField, type Value } from "../serde/value.js";
import type { Place } from "./branches.js";
import { changesBetween } from "./changes.js";
import { compareText, INTERRUPT, SENDS, START, triggeredNode } from "./channels.js";
import { type Link, timeOf } from "./history.js";
import { listOf } from "./interrupts.js";
import type { Change, State, Step, Task } from "./model.js";
import { withoutRepeats } from "./repeats.js";
import { channelsAt, stateAt } from "./state.js";
import { firstChild, type Outcomes, sourceOf } from "./tasks.js";

const RUNTIME_METADATA = new Set([
  "source",
  "step",
  "parents",
  "writes",
  "counters_since_delta_snapshot",
  "delta_writes_versioned",
]);
const NOT_NODES = new Set(["__input__", INTERRUPT, "__snapshot_bumps__"]);

export function toStep(link: Link, place: Place, outcomes: (link: Link) => Outcomes): Omit<Step, "notes" | "complete"> {
  const { parent, caller } = link;
  const channels = channelsAt(link);
  const input = sourceOf(link) === "input" ? channels.get(START) : undefined;
  const tasks = parent ? tasksLeadingTo(link, parent, outcomes(parent)) : [];
  const { pending } = outcomes(link);
  return {
    number: link.number,
    checkpointId: link.id,
    namespace: link.namespace,
    parentCheckpointId: link.parentId,
    conversation: link.conversation.number,
    generation: link.generation,
    time: timeOf(link),
    source: sourceOf(link),
    previous: parent?.number ?? null,
    calledFrom: caller?.number ?? null,
    ...place,
    nodes: nodesOf(link, tasks),
    ...(input !== undefined && { input: withoutRepeats(input, [parent, caller]) }),
    tasks,
    changes: changesBetween(stateAt(parent), stateAt(link)).map((change) => withoutHandedOver(change, caller)),
    pending,
    next: link.children.length === 0 ? dueNodes(link, channels, pending) : [],
    metadata: applicationMetadata(link),
  };
}

export function applicationMetadata(link: Link): State {
  return Object.fromEntries(entriesOf(link.metadata).filter(([key]) => !RUNTIME_METADATA.has(key)));
}

function tasksLeadingTo(link: Link, parent: Link, outcomes: Outcomes): Task[] {
  if (link === firstChild(parent, "loop")) return outcomes.run;
  return link === firstChild(parent, "update") ? outcomes.update : [];
}

/** A subgraph's state begins as a copy of its caller's. */
function withoutHandedOver(change: Change, caller: Link | undefined): Change {
  return change.op === "set" && caller ? { ...change, after: withoutRepeats(change.after, [caller]) } : change;
}

/** A node that ran has seen newer versions of its triggers; one that a `Send` started is known by its task. */
function nodesOf(link: Link, tasks: Task[]): string[] {
  const nodes = new Set(tasks.flatMap((task) => task.node ?? []));
  if (link.parent && sourceOf(link) === "loop") {
    const before = new Map(entriesOf(field(link.parent.checkpoint, "versions_seen")));
    for (const [node, seen] of entriesOf(field(link.checkpoint, "versions_seen"))) {
      if (!NOT_NODES.has(node) && !sameValue(before.get(node), seen)) nodes.add(node);
    }
  }
  // Older runtimes name them here, also the one that an edit was made as.
  if (sourceOf(link) !== "input") for (const [node] of entriesOf(field(link.metadata, "writes"))) nodes.add(node);
  return [...nodes].sort(compareText);
}

function dueNodes(link: Link, channels: Map<string, Value | undefined>, pending: Task[]): string[] {
  const done = new Set(pending.filter((task) => task.status === "finished").map((task) => task.node));
  const due = new Set(pending.flatMap((task) => (task.status === "finished" ? [] : (task.node ?? []))));
  for (const [channel, value] of channels) {
    const node = triggeredNode(channel);
    if (node === undefined || value === undefined || tagged(value, "unreadable") || done.has(node)) continue;
    if (!channel.startsWith("join:") || hasHeardFromAll(channel, value)) due.add(node);
  }
  if (link.writes.length === 0) {
    for (const send of listOf(channels.get(SENDS))) due.add(textField(send, "node") ?? START);
  }
  due.delete(START);
  return [...due].sort(compareText);
}

/** A join is named `join:a+b:c`, and holds the sources that have finished. */
function hasHeardFromAll(channel: string, value: Value): boolean {
  const heard = tagged(value, "set")?.items ?? value;
  return (
    Array.isArray(heard) &&
    heard.length === channel.split("+").length &&
    heard.every((source) => typeof source === "string")
  );
}
