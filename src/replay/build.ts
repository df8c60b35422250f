import { NotFoundError } from "../base/errors.js";
import { MAX_DEPTH, MAX_ENCODED_BYTES } from "../encodings/reader.js";
import {
  entriesOf,
  field,
  isFields,
  type Message,
  sameValue,
  tagged,
  textField,
  type UnreadableReason,
  type Value,
} from "../encodings/value.js";
import { changesBetween } from "./changes.js";
import { compareText, INTERRUPT, isStateChannel, SENDS, START, triggeredNode } from "./channels.js";
import {
  type Conversation,
  depthOf,
  findCheckpoint,
  type History,
  type LinkedCheckpoint,
  readHistory,
  runtimeStepOf,
  timeOf,
  versionsAt,
} from "./history.js";
import type { Change, CheckpointDiff, DecodeOptions, Reason, ReasonCode, Replay, State, Step, Task } from "./model.js";
import { blobAt, channelsAt, messagesOf, stateAt, withoutRepeats } from "./state.js";
import { asList, buildTasks, firstChild, groupTasksByOutcome, sourceOf, type TasksByOutcome } from "./tasks.js";
import { rowKey, type ThreadRows, tooLargeToReplay } from "./thread-rows.js";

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
  const reasons = new IncompleteReasons();
  const limit = new OutputLimit();
  if (!shown) reasons.add("no-checkpoint", true);

  const steps = history.conversations.flatMap((conversation) => buildSteps(conversation, shown, reasons, limit));
  const strayTasks = history.conversations.flatMap((conversation) => buildStrayTasks(conversation, reasons));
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

function buildSteps(
  conversation: Conversation,
  shown: LinkedCheckpoint | undefined,
  reasons: IncompleteReasons,
  limit: OutputLimit,
): Step[] {
  const known = new Map<LinkedCheckpoint, TasksByOutcome>();
  const outcomes = (link: LinkedCheckpoint): TasksByOutcome => {
    const found = known.get(link) ?? groupTasksByOutcome(link);
    known.set(link, found);
    return found;
  };
  const notesOn = createStepNotes();
  const placed = [...branchPositions(conversation)].sort(([a], [b]) => a.number - b.number);
  return placed.map(([link, place]) => {
    const step = buildStep(link, place, outcomes);
    const whole = reasons.checkState(link, link === shown);
    // LangGraph merges these whenever it is asked for the latest state.
    const isLatest = link.children.length === 0 && (link === shown || (place.depth === 0 && !place.superseded));
    const unmerged = isLatest ? channelsWritten(step.pending) : [];
    for (const channel of unmerged) reasons.add("pending-writes", link === shown, channel);
    if (hasDeletedParent(link)) reasons.add("pruned-history", false);
    if (link.cyclic) reasons.add("damaged-checkpoint", false);
    reasons.checkValue(link.metadata, false);
    if (step.input !== undefined) reasons.checkValue(step.input, false);
    return limit.count({ ...step, notes: notesOn(link), complete: whole && unmerged.length === 0 });
  });
}

function channelsWritten(tasks: Task[]): string[] {
  return tasks.flatMap((task) => task.writes.map(({ channel }) => channel)).filter(isStateChannel);
}

function buildStrayTasks(conversation: Conversation, reasons: IncompleteReasons): Replay["strayTasks"] {
  for (const { channel, stored } of conversation.writes.values()) {
    reasons.checkValue(conversation.decode(stored), false, isStateChannel(channel) ? channel : undefined);
  }
  const shallow = [...conversation.links.values()].some((link) => link.shallowVersion);
  const stray = [...conversation.writesAt.keys()].filter((key) => !conversation.links.has(key)).sort();
  // The shallow saver overwrites checkpoints as a matter of course.
  if (stray.length > 0 && !shallow) reasons.add("pruned-history", false);
  return stray.map((key) => {
    const writes = conversation.writesAt.get(key) ?? [];
    const { checkpointId = "", namespace = "" } = writes[0] ?? {};
    return { checkpointId, namespace, conversation: conversation.number, tasks: buildTasks(conversation, writes) };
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

function buildStep(
  link: LinkedCheckpoint,
  place: BranchPosition,
  outcomes: (link: LinkedCheckpoint) => TasksByOutcome,
): Omit<Step, "notes" | "complete"> {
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
    nodes: nodesThatRan(link, tasks),
    ...(input !== undefined && { input: withoutRepeats(input, [parent, caller]) }),
    tasks,
    changes: changesBetween(stateAt(parent), stateAt(link)).map((change) => withoutCallerState(change, caller)),
    pending,
    next: link.children.length === 0 ? nodesStillToRun(link, channels, pending) : [],
    metadata: applicationMetadata(link),
  };
}

export function applicationMetadata(link: LinkedCheckpoint): State {
  return Object.fromEntries(entriesOf(link.metadata).filter(([key]) => !RUNTIME_METADATA.has(key)));
}

function tasksLeadingTo(link: LinkedCheckpoint, parent: LinkedCheckpoint, outcomes: TasksByOutcome): Task[] {
  if (link === firstChild(parent, "loop")) return outcomes.run;
  return link === firstChild(parent, "update") ? outcomes.update : [];
}

/** A subgraph's state begins as a copy of its caller's. */
function withoutCallerState(change: Change, caller: LinkedCheckpoint | undefined): Change {
  return change.op === "set" && caller ? { ...change, after: withoutRepeats(change.after, [caller]) } : change;
}

/** A node that ran has seen newer versions of its triggers; one that a `Send` started is known by its task. */
function nodesThatRan(link: LinkedCheckpoint, tasks: Task[]): string[] {
  const nodes = new Set(tasks.flatMap((task) => task.node ?? []));
  if (link.parent && sourceOf(link) === "loop") {
    const before = new Map(entriesOf(field(link.parent.body, "versions_seen")));
    for (const [node, seen] of entriesOf(field(link.body, "versions_seen"))) {
      if (!NOT_NODES.has(node) && !sameValue(before.get(node), seen)) nodes.add(node);
    }
  }
  // Older runtimes name them here, also the one that an edit was made as.
  if (sourceOf(link) !== "input") for (const [node] of entriesOf(field(link.metadata, "writes"))) nodes.add(node);
  return [...nodes].sort(compareText);
}

function nodesStillToRun(link: LinkedCheckpoint, channels: Map<string, Value | undefined>, pending: Task[]): string[] {
  const done = new Set(pending.filter((task) => task.status === "finished").map((task) => task.node));
  const due = new Set(pending.flatMap((task) => (task.status === "finished" ? [] : (task.node ?? []))));
  for (const [channel, value] of channels) {
    const node = triggeredNode(channel);
    if (node === undefined || value === undefined || tagged(value, "unreadable") || done.has(node)) continue;
    if (!channel.startsWith("join:") || isJoinComplete(channel, value)) due.add(node);
  }
  if (link.writes.length === 0) {
    for (const send of asList(channels.get(SENDS))) due.add(textField(send, "node") ?? START);
  }
  due.delete(START);
  return [...due].sort(compareText);
}

/** A join is named `join:a+b:c`, and holds the sources that have finished. */
function isJoinComplete(channel: string, value: Value): boolean {
  const heard = tagged(value, "set")?.items ?? value;
  return (
    Array.isArray(heard) &&
    heard.length === channel.split("+").length &&
    heard.every((source) => typeof source === "string")
  );
}

type BranchPosition = Pick<Step, "depth" | "branch" | "forkedFrom" | "superseded">;

/** A checkpoint's first child continues its branch, and every other child begins a new one. */
function branchPositions(conversation: Conversation): Map<LinkedCheckpoint, BranchPosition> {
  const links = [...conversation.links.values()];
  const current = new Set<LinkedCheckpoint>();
  const newest = new Map(links.map((link) => [link.namespace, link]));
  for (const tip of newest.values()) {
    for (let link: LinkedCheckpoint | undefined = tip; link; link = link.parent) current.add(link);
  }
  const forked = links.some((link) => link.children.length > 1);

  // A caller's namespace is shorter, so it has its place before its subgraph needs it.
  const starts = links.filter((link) => link.parent?.children[0] !== link);
  starts.sort((a, b) => a.namespace.length - b.namespace.length || a.number - b.number);
  const places = new Map<LinkedCheckpoint, BranchPosition>();
  let branches = 1;
  for (const start of starts) {
    const ownBranch = start.parent ? ++branches : undefined;
    for (let link: LinkedCheckpoint | undefined = start; link; link = link.children[0]) {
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
function createStepNotes(): (link: LinkedCheckpoint) => string[] {
  const versionsMade = new Set<string>();
  return (link) => {
    const notes: string[] = [];
    const { parent } = link;
    if (link.shallowVersion) return notes;

    if (hasDeletedParent(link)) {
      notes.push("The checkpoint before this one was deleted, so its changes are shown from an empty state.");
    } else if (sourceOf(link) === "loop" && runtimeStepOf(link) > (parent ? runtimeStepOf(parent) : -2) + 1) {
      notes.push("The application did not save the steps just before this one. Their changes are shown together.");
    }
    if (parent && sourceOf(link) === "loop" && link !== firstChild(parent, "loop")) {
      notes.push(`This ran again from step ${parent.number}. One set of writes is stored for all runs from there.`);
    }

    const before = versionsAt(parent);
    for (const [channel, version] of parent ? versionsAt(link) : []) {
      if (!isStateChannel(channel) || before.get(channel) === version || !blobAt(link, channel, version)?.stored)
        continue;
      if (field(field(link.body, "channel_values"), channel) !== undefined) continue;
      const key = rowKey(link.conversation.number, link.namespace, channel, version);
      if (versionsMade.has(key)) {
        notes.push(`The saver kept an earlier branch's value of ${channel} in place of the one written here.`);
      }
      versionsMade.add(key);
    }
    return notes;
  };
}

function hasDeletedParent(link: LinkedCheckpoint): boolean {
  return link.parentId !== null && !link.parent && !link.cyclic;
}

export interface StateAtStep {
  state: State;
  messages: Message[];
  changes: Change[];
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

function checkpointOfStep({ links }: History, number: number): LinkedCheckpoint {
  const link = links.find((candidate) => candidate.number === number);
  if (!link) throw noSuchStep(number);
  return link;
}

/** What turns the state stored at checkpoint `a` into that at `b`. They need not be on one branch, or in order. */
export function diffCheckpoints(rows: ThreadRows, a: string, b: string, options: DecodeOptions = {}): CheckpointDiff {
  const history = readHistory(rows, options);
  const [from, to] = [findCheckpoint(history, a), findCheckpoint(history, b)];
  const reasons = new IncompleteReasons();
  const whole = [from, to].map((link) => reasons.checkState(link, true));
  return {
    from: describeCheckpoint(from),
    to: describeCheckpoint(to),
    changes: new OutputLimit().count(changesBetween(stateAt(from), stateAt(to))),
    complete: !whole.includes(false),
    reasons: reasons.list(),
  };
}

function describeCheckpoint(link: LinkedCheckpoint): CheckpointDiff["from"] {
  return { number: link.number, checkpointId: link.id, namespace: link.namespace, time: timeOf(link) };
}

const MAX_OUTPUT_MIB = 128;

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

const EXPLANATIONS: Record<ReasonCode, string> = {
  "no-checkpoint": "The thread has no checkpoint of its own, so its state is not known.",
  "pruned-history": "Some checkpoints were deleted, so part of the history is missing.",
  "damaged-checkpoint": "A checkpoint is not in the form that LangGraph writes.",
  "pending-writes":
    "Some tasks finished after the last checkpoint. Their writes are shown, but only the application can merge them into the state.",
  "missing-blob": "A checkpoint refers to a value that is not stored.",
  "delta-channel":
    "A DeltaChannel stores its writes, not its value. The writes are shown, but only the application can merge them.",
  encrypted: "The application encrypted some values, and its key was not given (COLDTHREAD_LANGGRAPH_AES_KEY).",
  "wrong-key":
    "COLDTHREAD_LANGGRAPH_AES_KEY is not the key that some values were encrypted with, or they have been altered.",
  pickle: "Some values are Python pickles, which are never loaded, because loading one runs code.",
  malformed: "Some values are not valid in the encoding that they claim.",
  "unknown-encoding": "Some values are in an encoding that coldthread does not know.",
  "too-deep": `Some values are nested more than ${MAX_DEPTH} levels deep.`,
  "too-large": `Some values are too large to decode: over ${MAX_ENCODED_BYTES / 2 ** 20} MiB, or of too many parts.`,
};

const ALL_READABLE: UnreadableReason[] = [];

/** Gathers why a replay is incomplete, one entry for each kind of reason. */
class IncompleteReasons {
  readonly #found = new Map<ReasonCode, { channels: Set<string>; affectsState: boolean }>();
  readonly #inside = new WeakMap<object, UnreadableReason[]>();

  add(code: ReasonCode, affectsState: boolean, channel?: string): void {
    const entry = this.#found.get(code) ?? { channels: new Set(), affectsState };
    entry.affectsState ||= affectsState;
    if (channel !== undefined) entry.channels.add(channel);
    this.#found.set(code, entry);
  }

  /** Returns whether the value is whole. */
  checkValue(value: Value, affectsState: boolean, channel?: string): boolean {
    const codes = this.#unreadableIn(value);
    for (const code of codes) this.add(code, affectsState, channel);
    return codes.length === 0;
  }

  /** Returns whether the state at this checkpoint is known in full. */
  checkState(link: LinkedCheckpoint, affectsState: boolean): boolean {
    const listed = field(link.body, "channel_versions");
    const sound = isFields(listed) || tagged(listed, "map") !== undefined;
    if (!sound) this.add("damaged-checkpoint", affectsState);
    const whole = [...stateAt(link)].map(([channel, value]) => this.checkValue(value, affectsState, channel));
    return sound && !whole.includes(false);
  }

  list(): Reason[] {
    return (Object.keys(EXPLANATIONS) as ReasonCode[]).flatMap((code) => {
      const entry = this.#found.get(code);
      if (!entry) return [];
      const channels = [...entry.channels].sort(compareText);
      return { code, message: EXPLANATIONS[code], channels, affectsState: entry.affectsState };
    });
  }

  #unreadableIn(value: Value): readonly UnreadableReason[] {
    if (typeof value !== "object" || value === null) return ALL_READABLE;
    const own = tagged(value, "unreadable");
    if (own) return [own.reason];
    let codes = this.#inside.get(value);
    if (codes) return codes;
    codes = ALL_READABLE;
    for (const part of Array.isArray(value) ? value : Object.values(value)) {
      const found = this.#unreadableIn(part);
      if (found.length > 0) codes = [...new Set([...codes, ...found])];
    }
    this.#inside.set(value, codes);
    return codes;
  }
}
