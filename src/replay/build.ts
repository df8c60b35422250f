import { entriesOf, field, sameValue, tagged, textField, type Value } from "../encodings/value.js";
import { changesBetween } from "./changes.js";
import { compareText, INTERRUPT, isStateChannel, SENDS, START, triggeredNode } from "./channels.js";
import {
  type Conversation,
  depthOf,
  findCheckpoint,
  type Link,
  readHistory,
  stepCountOf,
  timeOf,
  versionsAt,
} from "./history.js";
import type { Change, DecodeOptions, Replay, State, Step, Task } from "./model.js";
import { OutputLimit } from "./output-limit.js";
import { Reasons } from "./reasons.js";
import { withoutRepeats } from "./repeats.js";
import { blobAt, channelsAt, messagesOf, stateAt } from "./state.js";
import { firstChild, listOf, type Outcomes, outcomesOf, sourceOf, tasksOf } from "./tasks.js";
import { keyOf, type ThreadRows } from "./thread-rows.js";

interface ReplayOptions extends DecodeOptions {
  threadId: string;
  schema: string;
  /** The checkpoint whose state is wanted, in place of the head's: its id, or a unique beginning or end of it. */
  at?: string | undefined;
}

const SHALLOW_NOTE = "The application's saver keeps only the latest checkpoint, so earlier steps were not recorded.";
const ROOTS_NOTE =
  "Several graphs ran under this thread id, each in a namespace of its own. The steps are of all, and the state is of one.";

/** The same rows give the same replay. */
export function buildReplay(rows: ThreadRows, options: ReplayOptions): Replay {
  const history = readHistory(rows, options);
  const shown = options.at === undefined ? history.head : findCheckpoint(history, options.at);
  const reasons = new Reasons();
  const limit = new OutputLimit();
  if (!shown) reasons.add("no-checkpoint", true);

  const steps = history.conversations.flatMap((conversation) => stepsOf(conversation, shown, reasons, limit));
  const strayTasks = history.conversations.flatMap((conversation) => strayTasksOf(conversation, reasons));
  const state = stateAt(shown);
  const found = reasons.list();
  return {
    threadId: options.threadId,
    schema: options.schema,
    generations: [...rows.generations.keys()],
    conversations: history.conversations.length,
    headCheckpointId: history.head?.id ?? null,
    stateStep: shown?.number ?? null,
    state: limit.count(Object.fromEntries(state)),
    messages: limit.count(messagesOf(state)),
    complete: found.length === 0,
    reasons: found,
    notes: [
      ...(history.links.some((link) => link.shallowVersion) ? [SHALLOW_NOTE] : []),
      ...(history.conversations.some(({ roots }) => roots.size > 1) ? [ROOTS_NOTE] : []),
    ],
    steps,
    strayTasks: limit.count(strayTasks),
  };
}

function stepsOf(conversation: Conversation, shown: Link | undefined, reasons: Reasons, limit: OutputLimit): Step[] {
  const known = new Map<Link, Outcomes>();
  const outcomes = (link: Link): Outcomes => {
    const found = known.get(link) ?? outcomesOf(link);
    known.set(link, found);
    return found;
  };
  const notesOn = stepNoter();
  const placed = [...placesIn(conversation)].sort(([a], [b]) => a.number - b.number);
  return placed.map(([link, place]) => {
    const step = toStep(link, place, outcomes);
    const whole = reasons.checkState(link, link === shown);
    // LangGraph merges these whenever it is asked for the latest state.
    const isLatest = link.children.length === 0 && (link === shown || (place.depth === 0 && !place.superseded));
    const unmerged = isLatest ? channelsWritten(step.pending) : [];
    for (const channel of unmerged) reasons.add("pending-writes", link === shown, channel);
    if (isPruned(link)) reasons.add("pruned-history", false);
    if (link.cyclic) reasons.add("damaged-checkpoint", false);
    reasons.checkValue(link.metadata, false);
    if (step.input !== undefined) reasons.checkValue(step.input, false);
    return limit.count({ ...step, notes: notesOn(link), complete: whole && unmerged.length === 0 });
  });
}

function channelsWritten(tasks: Task[]): string[] {
  return tasks.flatMap((task) => task.writes.map(({ channel }) => channel)).filter(isStateChannel);
}

function strayTasksOf(conversation: Conversation, reasons: Reasons): Replay["strayTasks"] {
  for (const { channel, stored } of conversation.writes.values()) {
    reasons.checkValue(conversation.open(stored), false, isStateChannel(channel) ? channel : undefined);
  }
  const shallow = [...conversation.links.values()].some((link) => link.shallowVersion);
  const stray = [...conversation.writesAt.keys()].filter((key) => !conversation.links.has(key)).sort();
  // The shallow saver overwrites checkpoints as a matter of course.
  if (stray.length > 0 && !shallow) reasons.add("pruned-history", false);
  return stray.map((key) => {
    const writes = conversation.writesAt.get(key) ?? [];
    const { checkpointId = "", namespace = "" } = writes[0] ?? {};
    return { checkpointId, namespace, conversation: conversation.number, tasks: tasksOf(conversation, writes) };
  });
}

const RUNTIME_METADATA = new Set([
  "source",
  "step",
  "parents",
  "writes",
  "counters_since_delta_snapshot",
  "delta_writes_versioned",
]);
const NOT_NODES = new Set(["__input__", INTERRUPT, "__snapshot_bumps__"]);

function toStep(link: Link, place: Place, outcomes: (link: Link) => Outcomes): Omit<Step, "notes" | "complete"> {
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

type Place = Pick<Step, "depth" | "branch" | "forkedFrom" | "superseded">;

/** A checkpoint's first child continues its branch, and every other child begins a new one. */
function placesIn(conversation: Conversation): Map<Link, Place> {
  const links = [...conversation.links.values()];
  const current = new Set<Link>();
  const newest = new Map(links.map((link) => [link.namespace, link]));
  for (const tip of newest.values()) {
    for (let link: Link | undefined = tip; link; link = link.parent) current.add(link);
  }
  const forked = links.some((link) => link.children.length > 1);

  // A caller's namespace is shorter, so it has its place before its subgraph needs it.
  const starts = links.filter((link) => link.parent?.children[0] !== link);
  starts.sort((a, b) => a.namespace.length - b.namespace.length || a.number - b.number);
  const places = new Map<Link, Place>();
  let branches = 1;
  for (const start of starts) {
    const ownBranch = start.parent ? ++branches : undefined;
    for (let link: Link | undefined = start; link; link = link.children[0]) {
      // A subgraph belongs with the step into which its result went.
      const outcome = link.caller && (link.caller.children[0] ?? link.caller);
      const outer = outcome && places.get(outcome);
      places.set(link, {
        depth: depthOf(start),
        branch: ownBranch ?? outer?.branch ?? 1,
        forkedFrom: link === start ? (link.parent?.number ?? null) : null,
        superseded: (forked && !current.has(link)) || (outer?.superseded ?? false),
      });
    }
  }
  return places;
}

/** Returns a function that says what a reader could not tell from a step alone. Call it for each step in order. */
function stepNoter(): (link: Link) => string[] {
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

function isPruned(link: Link): boolean {
  return link.parentId !== null && !link.parent && !link.cyclic;
}
