// Works out from a checkpoint's writes which nodes ran, what they wrote, and what they asked and were answered.

import { createHash } from "node:crypto";
import { addToGroup } from "../base/collections.js";
import { entriesOf, field, sameValue, textField, type Value } from "../encodings/value.js";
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
import { type Conversation, type LinkedCheckpoint, sourceOf, subgraphOf, versionAt } from "./history.js";
import type { Interrupt, Task } from "./model.js";
import { withoutRepeats } from "./state.js";
import { channelAt, channelsAt, isNodeMarker, writtenFrom } from "./stored-values.js";
import type { WriteRow } from "./thread-rows.js";

/** A checkpoint is stored with the writes of the tasks that started from it. These are grouped by where they led. */
export interface TasksByOutcome {
  /** To the first child that the graph itself made. */
  run: Task[];
  /** To the last child that the graph made, if it ran from here again: what the application sent that time. */
  rerun: Task[];
  /** To the first child that `updateState` made. */
  update: Task[];
  /** To no checkpoint. */
  pending: Task[];
}

interface TaskName {
  node: string | null;
  input?: Value | undefined;
}

const [PULL, PUSH] = ["__pregel_pull", "__pregel_push"];
const APPROVER_KEY = /^((approved|answered|reviewed|decided|rejected)_?by|approver|reviewer)(_?(id|name|email))?$/i;

export function groupTasksByOutcome(checkpoint: LinkedCheckpoint): TasksByOutcome {
  const { conversation, writes } = checkpoint;
  const outcomeOf = createOutcomeFinder(checkpoint);
  const tasksOf = (outcome: keyof TasksByOutcome): Task[] => {
    const own = writes.filter((write) => outcomeOf(write) === outcome);
    return buildTasks(conversation, own, checkpoint, outcome !== "pending");
  };
  const [run, rerun] = [tasksOf("run"), tasksOf("rerun")];
  // A second answer is to the question that the first run stored, if that run stored only one.
  const asked = run.flatMap(({ node, interrupts }) =>
    interrupts.flatMap(({ question }) => (question === undefined ? [] : { node, question })),
  );
  const only = asked.length === 1 ? asked[0] : undefined;
  for (const task of rerun.filter(({ interrupts }) => interrupts.length > 0)) {
    task.node = only?.node ?? null;
    // LangGraph JS keeps all the answers to one interrupt in one row.
    task.interrupts = task.interrupts
      .slice(-1)
      .map((interrupt) => ({ ...interrupt, ...(only && { question: only.question }), again: true }));
  }
  const pending = tasksOf("pending").map((stored) => {
    const task = stored.status === "waiting" && ranOnUnsaved(checkpoint) ? asPassed(stored) : stored;
    const last = lastStepOfSubgraph(checkpoint, task);
    return last ? { ...task, afterStep: last.number } : task;
  });
  return { run, rerun, update: tasksOf("update"), pending };
}

/** The step with which an enclosing graph went on after this step of a subgraph. */
export function laterStepOfCaller({ caller, number }: LinkedCheckpoint): LinkedCheckpoint | undefined {
  for (let outer = caller; outer; outer = outer.caller) {
    const later = outer.children.find((child) => child.number > number);
    if (later) return later;
  }
  return undefined;
}

/** Under durability `exit`, a subgraph that is resumed and ends saves nothing, so its last rows still show it waiting. */
function ranOnUnsaved(checkpoint: LinkedCheckpoint): boolean {
  const later = checkpoint.children.length === 0 ? laterStepOfCaller(checkpoint) : undefined;
  return later !== undefined && sourceOf(later) === "loop";
}

function asPassed(task: Task): Task {
  const interrupts = task.interrupts.map(
    (interrupt): Interrupt => (interrupt.status === "unanswered" ? { ...interrupt, status: "passed" } : interrupt),
  );
  return { ...task, status: "finished", interrupts };
}

/** Returns a function that tells where one of this checkpoint's writes led. */
function createOutcomeFinder(checkpoint: LinkedCheckpoint): (write: WriteRow) => keyof TasksByOutcome {
  const [ran, updated] = [firstChild(checkpoint, "loop"), firstChild(checkpoint, "update")];
  const ranAgain = lastRerun(checkpoint) !== undefined;
  const nameOf = createTaskNamer(checkpoint);
  // LangGraph JS gives the writes of `updateState` a task path of their own. Other runtimes store no path, so if the
  // graph ran from here too, the edit is the task that matches no node.
  const isEdit = ({ taskId, path, channel }: WriteRow): boolean => {
    if (!updated || taskId === CALLER_TASK_ID || isSignal(channel)) return false;
    if (path) return path.startsWith(`~${INTERRUPT}`);
    return !ran || nameOf(taskId, path).node === null;
  };
  // The application's answer is overwritten by its next, while a node's rows keep the first run's.
  const isOfRerun = ({ taskId, channel, stored }: WriteRow): boolean => {
    if (!ranAgain || !isCallerTask(taskId)) return false;
    if (channel !== RESUME)
      return isStateChannel(channel) && versionAt(ran, channel) === versionAt(checkpoint, channel);
    const answer = answersOfCaller(taskId, checkpoint.conversation.decode(stored)).at(-1);
    const taken = answersTaken(checkpoint);
    return taken.length > 0 && !taken.some((other) => sameValue(other, answer));
  };
  return (write) => {
    if (isEdit(write)) return "update";
    if (!ran) return "pending";
    return isOfRerun(write) ? "rerun" : "run";
  };
}

/** Returns a function that gives the step which shows one of this checkpoint's writes, and whether it is pending. */
export function createStepFinder(
  checkpoint: LinkedCheckpoint,
): (write: WriteRow) => { step: LinkedCheckpoint; pending: boolean } {
  const outcomeOf = createOutcomeFinder(checkpoint);
  const nameOf = createTaskNamer(checkpoint);
  return (write) => {
    const outcome = outcomeOf(write);
    if (outcome === "pending") {
      const task = { id: write.taskId, node: nameOf(write.taskId, write.path).node };
      return { step: lastStepOfSubgraph(checkpoint, task) ?? checkpoint, pending: true };
    }
    const step =
      outcome === "rerun" ? lastRerun(checkpoint) : firstChild(checkpoint, outcome === "run" ? "loop" : "update");
    return { step: step ?? checkpoint, pending: false };
  };
}

/** These checkpoints, those of their subgraphs, and of theirs in turn. */
function withSubgraphs(checkpoints: LinkedCheckpoint[]): Set<LinkedCheckpoint> {
  const steps = new Set(checkpoints);
  for (const step of steps) for (const inner of step.called) steps.add(inner);
  return steps;
}

function lastStepOfSubgraph(from: LinkedCheckpoint, task: Pick<Task, "id" | "node">): LinkedCheckpoint | undefined {
  let last = from;
  for (const step of withSubgraphs(subgraphOf(from.conversation, from, task)))
    if (step.number > last.number) last = step;
  return last === from ? undefined : last;
}

/** The answers that the nodes which started from this checkpoint took, in subgraphs too. */
function answersTaken(checkpoint: LinkedCheckpoint): Value[] {
  return [...withSubgraphs([checkpoint])]
    .flatMap(({ writes }) => writes.filter(({ channel, taskId }) => channel === RESUME && !isCallerTask(taskId)))
    .flatMap(({ stored }) => asList(checkpoint.conversation.decode(stored)));
}

function answersOfCaller(taskId: string, resumed: Value | undefined): Value[] {
  return taskId === CALLER_TASK_ID && resumed !== undefined ? [resumed] : asList(resumed);
}

/** The last child that the graph itself made, if it made several. */
export function lastRerun(checkpoint: LinkedCheckpoint): LinkedCheckpoint | undefined {
  const last = checkpoint.children.findLast((child) => !child.shallowVersion && sourceOf(child) === "loop");
  return last === firstChild(checkpoint, "loop") ? undefined : last;
}

export function firstChild(checkpoint: LinkedCheckpoint, source: "loop" | "update"): LinkedCheckpoint | undefined {
  return checkpoint.children.find((child) => !child.shallowVersion && sourceOf(child) === source);
}

/** `runContinued`: a later checkpoint shows that the run got past these tasks, whatever they stored. */
export function buildTasks(
  conversation: Conversation,
  writes: WriteRow[],
  from?: LinkedCheckpoint,
  runContinued = false,
): Task[] {
  if (writes.length === 0) return [];
  const byTask = new Map<string, WriteRow[]>();
  for (const write of writes) addToGroup(byTask, write.taskId, write);
  const nameOf = createTaskNamer(from);
  const tasks = [...byTask].map(([id, taskWrites]) => {
    const name = nameOf(id, taskWrites.find((write) => write.path)?.path ?? null);
    return buildTask(conversation, id, name, taskWrites, from, runContinued);
  });

  const [callers, nodes] = [tasks.filter(({ id }) => isCallerTask(id)), tasks.filter(({ id }) => !isCallerTask(id))];
  // LangGraph JS passes an answer down to a subgraph that has finished. The enclosing graph's step tells of it.
  const passedDown = from?.caller !== undefined && nodes.length === 0 && !runContinued;
  for (const caller of callers) caller.interrupts = passedDown ? [] : withoutDuplicateAnswers(caller.interrupts, nodes);
  const nonEmptyCallers = callers.filter(({ writes, goto, interrupts, error }) => {
    return writes.length + goto.length + interrupts.length > 0 || error !== undefined;
  });
  // What the application writes comes before the nodes run. An answer that none of them took came after those they did.
  const tookAnswer = nodes.some(({ interrupts }) => interrupts.some(({ status }) => status === "answered"));
  const late = nonEmptyCallers.filter(({ interrupts }) => tookAnswer && interrupts.length > 0);
  return [...nonEmptyCallers.filter((caller) => !late.includes(caller)), ...nodes, ...late];
}

/**
 * Whether the writes are the application's, not a node's. LangGraph JS stores an answer to one particular interrupt
 * under that interrupt's id.
 */
function isCallerTask(taskId: string): boolean {
  return taskId === CALLER_TASK_ID || /^[0-9a-f]{32}$/.test(taskId);
}

function buildTask(
  conversation: Conversation,
  id: string,
  { node, input }: TaskName,
  rows: WriteRow[],
  from: LinkedCheckpoint | undefined,
  runContinued: boolean,
): Task {
  const subgraph = subgraphOf(conversation, from, { id, node });
  const earlier = [from, from?.caller];
  const signals = new Map<string, Value>();
  const writes: Task["writes"] = [];
  const goto: string[] = [];
  for (const { channel, stored } of rows) {
    const value = conversation.decode(stored);
    const target = channel === SENDS ? textField(value, "node") : triggeredNode(channel);
    if (isSignal(channel)) signals.set(channel, value);
    else if (target !== undefined) goto.push(target);
    else if (from && isNodeMarker(from, channel, value)) continue;
    else if (isStateChannel(channel) || channel === RETURN)
      writes.push({ channel, value: withoutRepeats(value, [...earlier, subgraph.at(-1)]) });
  }

  const [asked, resumed, error] = [signals.get(INTERRUPT), signals.get(RESUME), signals.get(ERROR)];
  const inSubgraph = (signal: string): Value[] => subgraph.flatMap((checkpoint) => writtenFrom(checkpoint, signal));
  const finished = runContinued || isCallerTask(id) || rows.some(({ channel }) => !isSignal(channel));
  const failedAfterAnswer = error !== undefined && resumed !== undefined;
  const interrupts = isCallerTask(id)
    ? answersOfCaller(id, resumed).map(toAnsweredInterrupt)
    : pairAnswers(asked, resumed, finished || failedAfterAnswer, inSubgraph(INTERRUPT).flatMap(questionsIn));
  const waits = error === undefined || interrupts.some(({ status }) => status === "unanswered");
  return {
    id,
    node,
    status: finished ? "finished" : waits ? "waiting" : "failed",
    ...(input !== undefined && { input: withoutRepeats(input, earlier) }),
    writes,
    goto,
    interrupts,
    ...(error !== undefined && { error }),
    ...(error !== undefined && inSubgraph(ERROR).some((inner) => sameValue(inner, error)) && { errorRelayed: true }),
  };
}

/** Returns a function that tells which node a task that ran from this checkpoint was. */
function createTaskNamer(checkpoint: LinkedCheckpoint | undefined): (taskId: string, path: string | null) => TaskName {
  let sends: TaskName[] | undefined;
  let byId: Map<string, TaskName> | undefined;
  return (taskId, path) => {
    if (path?.startsWith(`~${PULL}, `)) return { node: path.slice(PULL.length + 3) };
    if (!checkpoint) return { node: null };
    sends ??= sendsAt(checkpoint, channelAt(checkpoint, SENDS));
    const sendIndex = /^~__pregel_push, (\d+)/.exec(path ?? "")?.[1];
    if (sendIndex !== undefined) return sends[Number(sendIndex)] ?? { node: null };
    byId ??= possibleTasks(checkpoint, channelsAt(checkpoint), sends);
    return byId.get(taskId) ?? { node: null };
  };
}

/** The tasks that `Send` started from this checkpoint. Before format 4 they are found only in the parent's writes. */
function sendsAt({ parent, conversation }: LinkedCheckpoint, stored: Value | undefined): TaskName[] {
  const written = parent?.writes.filter((write) => write.channel === SENDS) ?? [];
  // A Topic channel of JS may be stored as a pair: the values seen, and the current ones.
  const listed = Array.isArray(stored) && Array.isArray(stored[1]) ? stored[1] : stored;
  const sends = Array.isArray(listed) ? listed : written.map((write) => conversation.decode(write.stored));
  return sends.map((send) => ({ node: textField(send, "node") ?? null, input: field(send, "args") }));
}

/** Older JS savers store no task path, but a task's id is a hash of its node's name: work out the ids that could be. */
function possibleTasks(
  checkpoint: LinkedCheckpoint,
  channels: Map<string, Value | undefined>,
  sends: TaskName[],
): Map<string, TaskName> {
  const tasks = new Map<string, TaskName>();
  const step = field(checkpoint.metadata, "step");
  if (typeof step !== "number") return tasks;
  const idOf = (node: string, ...rest: unknown[]): string => {
    const namespace = checkpoint.namespace === "" ? node : `${checkpoint.namespace}|${node}`;
    return uuid5(checkpoint.id, JSON.stringify([namespace, String(step + 1), node, ...rest]));
  };

  const ranNext = entriesOf(field(checkpoint.children[0]?.body, "versions_seen"));
  const triggers = ranNext.flatMap(([node, seen]) => entriesOf(seen).map(([channel]) => ({ node, channel })));
  for (const channel of channels.keys()) triggers.push({ node: triggeredNode(channel) ?? "", channel });
  for (const { node, channel } of triggers) {
    if (node !== "" && channels.get(channel) !== undefined) tasks.set(idOf(node, PULL, [channel]), { node });
  }
  for (const [index, send] of sends.entries()) tasks.set(idOf(send.node ?? "", PUSH, String(index)), send);
  return tasks;
}

function uuid5(namespace: string, name: string): string {
  const hash = createHash("sha1")
    .update(Buffer.from(namespace.replaceAll("-", ""), "hex"))
    .update(name)
    .digest();
  hash.writeUInt8((hash.readUInt8(6) & 0x0f) | 0x50, 6);
  hash.writeUInt8((hash.readUInt8(8) & 0x3f) | 0x80, 8);
  return hash.toString("hex", 0, 16).replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/**
 * A task keeps all its answers but only its latest question. So the last answer belongs to that question if the task
 * got past it, and to an earlier one if it is still waiting.
 */
function pairAnswers(
  asked: Value | undefined,
  resumed: Value | undefined,
  taskContinued: boolean,
  inSubgraph: Value[],
): Interrupt[] {
  const questions = questionsIn(asked).map((question): Interrupt => {
    const relayed = inSubgraph.some((inner) => sameValue(inner, question));
    return { status: taskContinued ? "passed" : "unanswered", question, answeredBy: null, ...(relayed && { relayed }) };
  });
  const answers = asList(resumed).map(toAnsweredInterrupt);
  const last = taskContinued && questions.length === 1 && !questions[0]?.relayed ? answers.pop() : undefined;
  return answers.concat(questions.map((question) => ({ ...question, ...last })));
}

export function questionsIn(asked: Value | undefined): Value[] {
  return asList(asked).map((entry) => {
    const question = field(entry, "value");
    return question === undefined ? entry : question;
  });
}

/**
 * LangGraph stores an answer as the application's write, and again as the answered task's, unless that task ended
 * first.
 */
function withoutDuplicateAnswers(given: Interrupt[], tasks: Task[]): Interrupt[] {
  const taken = tasks.flatMap((task) => task.interrupts);
  if (taken.some(({ relayed }) => relayed)) return [];
  return given.filter(({ answer }) => !taken.some((interrupt) => sameValue(interrupt.answer, answer)));
}

function toAnsweredInterrupt(answer: Value): Interrupt {
  return {
    status: "answered",
    answer,
    answeredBy: entriesOf(answer).find(([key]) => APPROVER_KEY.test(key))?.[1] ?? null,
  };
}

export function asList(value: Value | undefined): Value[] {
  if (value === undefined) return [];
  return Array.isArray(value) ? value : [value];
}
