// The types of a replay, which are also its JSON.

import type { Message, UnreadableReason, Value } from "../encodings/value.js";

export type Generation = number | "live";

/** Channel name to value. */
export type State = Record<string, Value>;

/** A thread, step by step, as plain JSON. docs/library.md explains each field. */
export interface Replay {
  threadId: string;
  schema: string;
  generations: Generation[];
  /** How many unrelated conversations have had this id. */
  conversations: number;
  headCheckpointId: string | null;
  /** The `number` of the step whose `state` and `messages` these are: the head, unless another was asked for. */
  stateStep: number | null;
  state: State;
  messages: Message[];
  /** The channel of `state` that `messages` are from. */
  messageChannel: string | null;
  complete: boolean;
  reasons: Reason[];
  notes: string[];
  steps: Step[];
  /** Writes whose checkpoint is gone. */
  strayTasks: { checkpointId: string; namespace: string; conversation: number; tasks: Task[] }[];
}

/** One checkpoint, and what led to it. Steps refer to one another by `number`. */
export interface Step {
  /** Its place in `steps`, from 1. */
  number: number;
  checkpointId: string;
  namespace: string;
  parentCheckpointId: string | null;
  conversation: number;
  /** The first generation that holds it. */
  generation: Generation;
  time: string | null;
  /** LangGraph's own: `input`, `loop`, `update` (by `updateState`) or `fork`. */
  source: string | null;
  /** The step whose state `changes` apply to; null for the empty state. */
  previous: number | null;
  /** 0 for the root graph, 1 for its subgraphs, and so on. */
  depth: number;
  /** In a subgraph: the step of the enclosing graph after which it was started. */
  calledFrom: number | null;
  /** 1 for a conversation's first line of steps; each fork takes the next number. */
  branch: number;
  /** On the first step of a fork: the step that it went back to. */
  forkedFrom: number | null;
  /** A later fork left this step behind. */
  superseded: boolean;
  nodes: string[];
  input?: Value;
  /** What ran between `previous` and this step. */
  tasks: Task[];
  changes: Change[];
  /** The messages that this step is the first to say. `pending`: a task said it afterwards, and reached no checkpoint. */
  said: { message: Message; pending: boolean }[];
  /** What began after this step and reached no later one. */
  pending: Task[];
  /** Where no step follows: the nodes that were still due to run. */
  next: string[];
  /** What the application added to the checkpoint's metadata. */
  metadata: State;
  notes: string[];
  /** Whether the state at this step is known in full. */
  complete: boolean;
}

export interface Task {
  id: string;
  /** Null for the caller's own writes, and where the rows do not tell. */
  node: string | null;
  status: "finished" | "waiting" | "failed";
  /** What a `Send` gave it. */
  input?: Value;
  writes: { channel: string; value: Value }[];
  /** The nodes that it chose to run next. */
  goto: string[];
  interrupts: Interrupt[];
  /** On a finished task, the error of an earlier attempt. */
  error?: Value;
  /** The error was only passed up from a subgraph, whose own step has it. */
  errorRelayed?: true;
  /** On a pending task that ran a subgraph: the last step of that. The task's outcome came after it. */
  afterStep?: number;
}

export interface Interrupt {
  /** `passed`: the run went on, and no answer is stored with this task. */
  status: "answered" | "unanswered" | "passed";
  /** Absent where a later question of the same task overwrote it. */
  question?: Value;
  answer?: Value;
  /** Whom the answer itself names. LangGraph records nobody. */
  answeredBy: Value;
  /** Only passed up from a subgraph, whose own step has the question and its answer. */
  relayed?: true;
  /** The question had been answered before. LangGraph may have gone on with the earlier answer. */
  again?: true;
}

/** Applied in order, a step's changes turn the previous state into its own. A path begins with the channel. */
export type Change =
  | { op: "set"; path: string[]; before?: Value; after: Value }
  | { op: "remove"; path: string[]; before: Value }
  | { op: "append"; path: string[]; text: string }
  | { op: "splice"; path: string[]; index: number; removed: Value[]; added: Value[] };

export type ReasonCode =
  UnreadableReason | "pruned-history" | "no-checkpoint" | "pending-writes" | "damaged-checkpoint";

/** Why a replay is not complete. */
export interface Reason {
  code: ReasonCode;
  message: string;
  channels: string[];
  /** Whether `state` and `messages` are touched by it, and not only other steps. */
  affectsState: boolean;
}

export interface CheckpointDiff {
  from: { number: number; checkpointId: string; namespace: string; time: string | null };
  to: CheckpointDiff["from"];
  changes: Change[];
  complete: boolean;
  reasons: Reason[];
}

export interface DecodeOptions {
  /** The application's own key for `EncryptedSerializer`. */
  aesKey?: string | undefined;
}
