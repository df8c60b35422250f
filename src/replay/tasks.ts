import { textField, type Value } from "../serde/value.js";
import {
  CALLER_TASK_ID,
  ERROR,
  INTERRUPT,
  isSignal,
  isStateChannel,
  RESUME,
  RETURN,
  SENDS,
  triggeredNode,
} from "./channels.js";
import { append, type Conversation, type Link } from "./history.js";
import { answered, listOf, pairAnswers, subgraphQuestions, withoutCopies } from "./interrupts.js";
import type { Task } from "./model.js";
import { withoutRepeats } from "./repeats.js";
import { isNodeMarker } from "./state.js";
import { type TaskName, taskNamer } from "./task-names.js";
import type { WriteRow } from "./thread-rows.js";

/** Writes are stored with the checkpoint that they started from. These are sorted by where they led. */
export interface Outcomes {
  /** To the first child that the graph itself made. */
  run: Task[];
  /** To the first child that `updateState` made. */
  update: Task[];
  pending: Task[];
}

export function sourceOf(link: Link): string | null {
  return textField(link.metadata, "source") ?? null;
}

export function firstChild(link: Link, source: "loop" | "update"): Link | undefined {
  return link.children.find((child) => !child.shallowVersion && sourceOf(child) === source);
}

export function outcomesOf(link: Link): Outcomes {
  const [ran, updated] = [firstChild(link, "loop"), firstChild(link, "update")];
  const nameOf = taskNamer(link);
  // JS gives an edit a path of its own. Elsewhere it has none, and if the graph ran too, no node accounts for it.
  const isEdit = ({ taskId, path, channel }: WriteRow): boolean => {
    if (!updated || taskId === CALLER_TASK_ID || isSignal(channel)) return false;
    if (path) return path.startsWith(`~${INTERRUPT}`);
    return !ran || nameOf(taskId, path).node === null;
  };
  const others = tasksOf(
    link.conversation,
    link.writes.filter((write) => !isEdit(write)),
    link,
    ran !== undefined,
  );
  const update = tasksOf(link.conversation, link.writes.filter(isEdit), link, true);
  return ran ? { run: others, update, pending: [] } : { run: [], update, pending: others };
}

/** `wentOn`: a later checkpoint shows that the run got past these tasks, whatever they stored. */
export function tasksOf(conversation: Conversation, writes: WriteRow[], from?: Link, wentOn = false): Task[] {
  if (writes.length === 0) return [];
  const byTask = new Map<string, WriteRow[]>();
  for (const write of writes) append(byTask, write.taskId, write);
  const nameOf = taskNamer(from);
  const tasks = [...byTask].map(([id, own]) => {
    const name = nameOf(id, own.find((write) => write.path)?.path ?? null);
    return toTask(conversation, id, name, own, from, wentOn);
  });

  const [callers, nodes] = [tasks.filter(({ id }) => isCaller(id)), tasks.filter(({ id }) => !isCaller(id))];
  for (const caller of callers) caller.interrupts = withoutCopies(caller.interrupts, nodes);
  const telling = callers.filter(({ writes, goto, interrupts, error }) => {
    return writes.length + goto.length + interrupts.length > 0 || error !== undefined;
  });
  return [...telling, ...nodes];
}

/** JS files an answer to one particular interrupt under that interrupt's id. */
function isCaller(taskId: string): boolean {
  return taskId === CALLER_TASK_ID || /^[0-9a-f]{32}$/.test(taskId);
}

function toTask(
  conversation: Conversation,
  id: string,
  { node, input }: TaskName,
  rows: WriteRow[],
  from: Link | undefined,
  wentOn: boolean,
): Task {
  const brief = (value: Value): Value => withoutRepeats(value, [from, from?.caller]);
  const signals = new Map<string, Value>();
  const writes: Task["writes"] = [];
  const goto: string[] = [];
  for (const { channel, stored } of rows) {
    const value = conversation.open(stored);
    const target = channel === SENDS ? textField(value, "node") : triggeredNode(channel);
    if (isSignal(channel)) signals.set(channel, value);
    else if (target !== undefined) goto.push(target);
    else if (from && isNodeMarker(from, channel, value)) continue;
    else if (isStateChannel(channel) || channel === RETURN) writes.push({ channel, value: brief(value) });
  }

  const [asked, resumed, error] = [signals.get(INTERRUPT), signals.get(RESUME), signals.get(ERROR)];
  const finished = wentOn || isCaller(id) || rows.some(({ channel }) => !isSignal(channel));
  const failedAfterAnswer = error !== undefined && resumed !== undefined;
  const interrupts = isCaller(id)
    ? listOf(id === CALLER_TASK_ID && resumed !== undefined ? [resumed] : resumed).map(answered)
    : pairAnswers(asked, resumed, finished || failedAfterAnswer, subgraphQuestions(conversation, id));
  const waits = error === undefined || interrupts.some(({ status }) => status === "unanswered");
  return {
    id,
    node,
    status: finished ? "finished" : waits ? "waiting" : "failed",
    ...(input !== undefined && { input: brief(input) }),
    writes,
    goto,
    interrupts,
    ...(error !== undefined && { error }),
  };
}
