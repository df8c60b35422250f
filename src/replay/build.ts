// Builds a replay from a thread's rows: its steps, the state at one of them, or the difference between two.

import { NotFoundError } from "../base/errors.js";
import { entriesOf, field, type Message, sameValue, tagged, textField, type Value } from "../encodings/value.js";
import { type BranchPosition, branchPositions } from "./branches.js";
import { changesBetween } from "./changes.js";
import { compareText, INTERRUPT, isStateChannel, SENDS, START, triggeredNode } from "./channels.js";
import { dialogueOf } from "./dialogue.js";
import {
  type Conversation,
  findCheckpoint,
  type History,
  hasDeletedParent,
  type LinkedCheckpoint,
  readHistory,
  runtimeStepOf,
  sourceOf,
  strayWrites,
  timeOf,
  versionsAt,
} from "./history.js";
import type { Change, CheckpointDiff, DecodeOptions, Replay, State, Step, Task } from "./model.js";
import { IncompleteReasons } from "./reasons.js";
import { rebuiltChannels } from "./reducers.js";
import { latestState, messageChannelOf, messagesOf, stateAt, withoutRepeats } from "./state.js";
import { blobAt, channelsAt, channelsWithLostWrites } from "./stored-values.js";
import {
  asList,
  buildTasks,
  firstChild,
  groupTasksByOutcome,
  lastRerun,
  laterStepOfCaller,
  type TasksByOutcome,
} from "./tasks.js";
import { rowKey, type ThreadRows, tooLargeToReplay } from "./thread-rows.js";

interface ReplayOptions extends DecodeOptions {
  threadId: string;
  schema: string;
  /** The checkpoint whose state is wanted, in place of the head's: its id, or a unique beginning or end of it. */
  at?: string | undefined;
}

export interface StateAtStep {
  state: State;
  messages: Message[];
  changes: Change[];
}

const MAX_OUTPUT_MIB = 128;
const SHALLOW_NOTE = "The application's saver keeps only the latest checkpoint, so earlier steps were not recorded.";
const ROOTS_NOTE =
  "Several graphs ran under this thread id, each in a namespace of its own. The steps are of all, and the state is of one.";
const RUNTIME_METADATA = new Set([
  "source",
  "step",
  "parents",
  "writes",
  "counters_since_delta_snapshot",
  "delta_writes_versioned",
]);
const NOT_NODES = new Set(["__input__", INTERRUPT, "__snapshot_bumps__"]);

/** Runs nothing, so the same rows always give the same replay. */
export function buildReplay(rows: ThreadRows, options: ReplayOptions): Replay {
  const history = readHistory(rows, options);
  const shown = options.at === undefined ? history.head : findCheckpoint(history, options.at);
  const reasons = new IncompleteReasons();
  const limit = new OutputLimit();
  if (!shown) reasons.add("no-checkpoint", true);

  // As LangGraph does, merge pending writes into the latest state, and not into that of a checkpoint asked for by id.
  const latest = shown && options.at === undefined ? latestState(shown) : undefined;
  const merged = latest?.merged ?? new Set<string>();
  const steps = history.conversations.flatMap((conversation) =>
    buildSteps(conversation, shown, merged, reasons, limit),
  );
  for (const { step, message, pending } of dialogueOf(history).messages) {
    // What is in `messages` and is no message shows as a change of data.
    if (message.type !== "unknown") steps[(step ?? 0) - 1]?.said.push(limit.count({ message, pending }));
  }
  const strayTasks = history.conversations.flatMap((conversation) => buildStrayTasks(conversation, reasons));
  const state = latest?.state ?? stateAt(shown);
  for (const channel of merged) reasons.checkValue(state.get(channel) ?? null, true, channel);
  const reasonList = reasons.list();
  return {
    threadId: options.threadId,
    schema: options.schema,
    generations: [...rows.generations.keys()],
    conversations: history.conversations.length,
    headCheckpointId: history.head?.id ?? null,
    stateStep: shown?.number ?? null,
    state: limit.count(Object.fromEntries(state)),
    messages: limit.count(messagesOf(state)),
    messageChannel: messageChannelOf(state),
    complete: reasonList.length === 0,
    reasons: reasonList,
    notes: [
      ...(history.conversations.some(({ shallow }) => shallow) ? [SHALLOW_NOTE] : []),
      ...(history.conversations.some(({ roots }) => roots.size > 1) ? [ROOTS_NOTE] : []),
      ...clockNote(history),
      ...reducerNote(history),
    ],
    steps,
    strayTasks: limit.count(strayTasks),
  };
}

function clockNote({ head }: History): string[] {
  if (!head || head.children.length === 0) return [];
  return [
    `A clock went back while this thread ran. LangGraph takes step ${head.number} for the latest, though steps follow it, so the final state is that step's.`,
  ];
}

/** The rows do not name a reducer, so a reader should know which values were worked out, and how. */
function reducerNote({ conversations }: History): string[] {
  const rebuilt = conversations.flatMap(rebuiltChannels);
  const listed = (texts: string[]): string => [...new Set(texts)].sort(compareText).join(", ");
  if (rebuilt.length === 0) return [];
  const assumed = listed(rebuilt.flatMap(({ channel, assumed }) => (assumed ? channel : [])));
  const how = listed(rebuilt.map(({ channel, as }) => `${channel} (as ${as})`));
  const doubt = ` No snapshot confirms the reducer of ${assumed}: if it is the application's own, the value may differ.`;
  return [`Rebuilt from the writes of a DeltaChannel: ${how}.${assumed && doubt}`];
}

function buildSteps(
  conversation: Conversation,
  shown: LinkedCheckpoint | undefined,
  merged: ReadonlySet<string>,
  reasons: IncompleteReasons,
  limit: OutputLimit,
): Step[] {
  const tasksByCheckpoint = new Map<LinkedCheckpoint, TasksByOutcome>();
  const tasksFrom = (checkpoint: LinkedCheckpoint): TasksByOutcome => {
    const found = tasksByCheckpoint.get(checkpoint) ?? groupTasksByOutcome(checkpoint);
    tasksByCheckpoint.set(checkpoint, found);
    return found;
  };
  const notesOn = createStepNotes();
  const positioned = [...branchPositions(conversation)].sort(([a], [b]) => a.number - b.number);
  return positioned.map(([checkpoint, position]) => {
    const step = buildStep(checkpoint, position, tasksFrom);
    const stateIsComplete = reasons.checkState(checkpoint, checkpoint === shown);
    const isLatest =
      checkpoint.children.length === 0 && (checkpoint === shown || (position.depth === 0 && !position.superseded));
    const unmerged = (isLatest ? channelsWritten(step.pending) : []).filter(
      (channel) => checkpoint !== shown || !merged.has(channel),
    );
    for (const channel of unmerged) reasons.add("pending-writes", checkpoint === shown, channel);
    reasons.checkLinks(checkpoint);
    reasons.checkValue(checkpoint.metadata, false);
    if (step.input !== undefined) reasons.checkValue(step.input, false);
    return limit.count({ ...step, notes: notesOn(checkpoint), complete: stateIsComplete && unmerged.length === 0 });
  });
}

function channelsWritten(tasks: Task[]): string[] {
  return tasks.flatMap((task) => task.writes.map(({ channel }) => channel)).filter(isStateChannel);
}

/** The tasks whose checkpoint is gone. It also checks that every write of the conversation is readable. */
function buildStrayTasks(conversation: Conversation, reasons: IncompleteReasons): Replay["strayTasks"] {
  for (const { channel, stored } of conversation.writes.values()) {
    reasons.checkValue(conversation.decode(stored), false, isStateChannel(channel) ? channel : undefined);
  }
  const stray = strayWrites(conversation);
  if (stray.length > 0 && !conversation.shallow) reasons.add("pruned-history", false);
  return stray.map((writes) => {
    const { checkpointId = "", namespace = "" } = writes[0] ?? {};
    return { checkpointId, namespace, conversation: conversation.number, tasks: buildTasks(conversation, writes) };
  });
}

function buildStep(
  checkpoint: LinkedCheckpoint,
  position: BranchPosition,
  tasksFrom: (checkpoint: LinkedCheckpoint) => TasksByOutcome,
): Omit<Step, "notes" | "complete"> {
  const { parent, caller } = checkpoint;
  const channels = channelsAt(checkpoint);
  const input = sourceOf(checkpoint) === "input" ? channels.get(START) : undefined;
  const tasks = parent ? tasksLeadingTo(checkpoint, parent, tasksFrom(parent)) : [];
  const { pending } = tasksFrom(checkpoint);
  return {
    number: checkpoint.number,
    checkpointId: checkpoint.id,
    namespace: checkpoint.namespace,
    parentCheckpointId: checkpoint.parentId,
    conversation: checkpoint.conversation.number,
    generation: checkpoint.generation,
    time: timeOf(checkpoint),
    source: sourceOf(checkpoint),
    previous: parent?.number ?? null,
    calledFrom: caller?.number ?? null,
    ...position,
    nodes: nodesThatRan(checkpoint, tasks),
    ...(input !== undefined && { input: withoutRepeats(input, [parent, caller]) }),
    tasks,
    changes: changesBetween(stateAt(parent), stateAt(checkpoint)).map((change) => withoutCallerState(change, caller)),
    said: [],
    pending,
    next:
      checkpoint.children.length === 0 && !laterStepOfCaller(checkpoint)
        ? nodesStillToRun(checkpoint, channels, pending)
        : [],
    metadata: applicationMetadata(checkpoint),
  };
}

export function applicationMetadata(checkpoint: LinkedCheckpoint): State {
  return Object.fromEntries(entriesOf(checkpoint.metadata).filter(([key]) => !RUNTIME_METADATA.has(key)));
}

function tasksLeadingTo(checkpoint: LinkedCheckpoint, parent: LinkedCheckpoint, tasks: TasksByOutcome): Task[] {
  if (checkpoint === firstChild(parent, "loop")) return tasks.run;
  if (checkpoint === lastRerun(parent)) return tasks.rerun;
  return checkpoint === firstChild(parent, "update") ? tasks.update : [];
}

/** A subgraph's state begins as a copy of its caller's, which need not be shown again. */
function withoutCallerState(change: Change, caller: LinkedCheckpoint | undefined): Change {
  return change.op === "set" && caller ? { ...change, after: withoutRepeats(change.after, [caller]) } : change;
}

/** A node that ran has seen newer versions of its triggers; one that a `Send` started is known by its task. */
function nodesThatRan(checkpoint: LinkedCheckpoint, tasks: Task[]): string[] {
  const nodes = new Set(tasks.flatMap((task) => task.node ?? []));
  if (checkpoint.parent && sourceOf(checkpoint) === "loop") {
    const before = new Map(entriesOf(field(checkpoint.parent.body, "versions_seen")));
    for (const [node, seen] of entriesOf(field(checkpoint.body, "versions_seen"))) {
      if (!NOT_NODES.has(node) && !sameValue(before.get(node), seen)) nodes.add(node);
    }
  }
  // Older runtimes list the nodes in `metadata.writes`, including the node that `updateState` acted as.
  if (sourceOf(checkpoint) !== "input")
    for (const [node] of entriesOf(field(checkpoint.metadata, "writes"))) nodes.add(node);
  return [...nodes].sort(compareText);
}

function nodesStillToRun(
  checkpoint: LinkedCheckpoint,
  channels: Map<string, Value | undefined>,
  pending: Task[],
): string[] {
  const done = new Set(pending.filter((task) => task.status === "finished").map((task) => task.node));
  const due = new Set(pending.flatMap((task) => (task.status === "finished" ? [] : (task.node ?? []))));
  for (const [channel, value] of channels) {
    const node = triggeredNode(channel);
    if (node === undefined || value === undefined || tagged(value, "unreadable") || done.has(node)) continue;
    if (!channel.startsWith("join:") || isJoinComplete(channel, value)) due.add(node);
  }
  if (checkpoint.writes.length === 0) {
    for (const send of asList(channels.get(SENDS))) due.add(textField(send, "node") ?? START);
  }
  due.delete(START);
  return [...due].sort(compareText);
}

/** A join channel is named `join:a+b:c`, and its value lists the source nodes that have finished. */
function isJoinComplete(channel: string, value: Value): boolean {
  const finished = tagged(value, "set")?.items ?? value;
  return (
    Array.isArray(finished) &&
    finished.length === channel.split("+").length &&
    finished.every((source) => typeof source === "string")
  );
}

/** Returns a function that says what a reader could not tell from a step alone. Call it for each step in order. */
function createStepNotes(): (checkpoint: LinkedCheckpoint) => string[] {
  const versionsMade = new Set<string>();
  return (checkpoint) => {
    const notes: string[] = [];
    const { parent } = checkpoint;
    if (checkpoint.shallowVersion) return notes;

    if (hasDeletedParent(checkpoint)) {
      notes.push("The checkpoint before this one was deleted, so its changes are shown from an empty state.");
    } else if (
      sourceOf(checkpoint) === "loop" &&
      runtimeStepOf(checkpoint) > (parent ? runtimeStepOf(parent) : -2) + 1
    ) {
      notes.push("The application did not save the steps just before this one. Their changes are shown together.");
    }
    if (parent && sourceOf(checkpoint) === "loop" && checkpoint !== firstChild(parent, "loop")) {
      notes.push(`This ran again from step ${parent.number}. One set of writes is stored for all runs from there.`);
    }
    for (const channel of channelsWithLostWrites(checkpoint)) {
      notes.push(`What this step wrote to ${channel} is not stored, so LangGraph too has lost it.`);
    }

    const before = versionsAt(parent);
    for (const [channel, version] of parent ? versionsAt(checkpoint) : []) {
      if (!isStateChannel(channel) || before.get(channel) === version || !blobAt(checkpoint, channel, version)?.stored)
        continue;
      if (field(field(checkpoint.body, "channel_values"), channel) !== undefined) continue;
      const key = rowKey(checkpoint.conversation.number, checkpoint.namespace, channel, version);
      if (versionsMade.has(key)) {
        notes.push(`The saver kept an earlier branch's value of ${channel} in place of the one written here.`);
      }
      versionsMade.add(key);
    }
    return notes;
  };
}

/** The state at one step, and what turns that of step `from`, or the empty state, into it. */
export function stateAtStep(history: History, number: number, from: number | null): StateAtStep {
  const state = stateAt(checkpointOfStep(history, number));
  const before = stateAt(from === null ? undefined : checkpointOfStep(history, from));
  return new OutputLimit().count({
    state: Object.fromEntries(state),
    messages: messagesOf(state),
    changes: changesBetween(before, state),
  });
}

export function noSuchStep(number: number): NotFoundError {
  return new NotFoundError(`This thread has no step ${number}`, { hint: "Replay the whole thread to see its steps." });
}

function checkpointOfStep({ checkpoints }: History, number: number): LinkedCheckpoint {
  const checkpoint = checkpoints.find((candidate) => candidate.number === number);
  if (!checkpoint) throw noSuchStep(number);
  return checkpoint;
}

/** What turns the state stored at one checkpoint into that at another. They need not be on one branch, or in order. */
export function diffCheckpoints(
  rows: ThreadRows,
  fromId: string,
  toId: string,
  options: DecodeOptions = {},
): CheckpointDiff {
  const history = readHistory(rows, options);
  const [from, to] = [findCheckpoint(history, fromId), findCheckpoint(history, toId)];
  const reasons = new IncompleteReasons();
  const complete = [from, to].map((checkpoint) => reasons.checkState(checkpoint, true));
  return {
    from: describeCheckpoint(from),
    to: describeCheckpoint(to),
    changes: new OutputLimit().count(changesBetween(stateAt(from), stateAt(to))),
    complete: !complete.includes(false),
    reasons: reasons.list(),
  };
}

function describeCheckpoint(checkpoint: LinkedCheckpoint): CheckpointDiff["from"] {
  return {
    number: checkpoint.number,
    checkpointId: checkpoint.id,
    namespace: checkpoint.namespace,
    time: timeOf(checkpoint),
  };
}

/** Values are shared in memory and spelled out in the output, so a thread that fits may still be too much to print. */
class OutputLimit {
  #left = MAX_OUTPUT_MIB * 1024 * 1024;

  /** Counts roughly the characters of the part's JSON, and returns the part. */
  count<T>(part: T): T {
    this.#left -= typeof part === "string" ? part.length + 3 : 4;
    if (this.#left < 0) throw tooLargeToReplay(`would print more than ${MAX_OUTPUT_MIB} MiB`);
    if (Array.isArray(part)) for (const item of part) this.count(item);
    else if (typeof part === "object" && part !== null) for (const entry of Object.entries(part)) this.count(entry);
    return part;
  }
}
