// Puts a replay into words, for the terminal, the HTML file and the console. It must also run in a browser.

import { counted } from "../base/text.js";
import { asMessage } from "../encodings/messages.js";
import {
  entriesOf,
  field,
  isFields,
  isObject,
  type Message,
  sameValue,
  tagged,
  textField,
  type Value,
} from "../encodings/value.js";
import { RETURN, START } from "./channels.js";
import type { Change, Interrupt, Reason, Replay, Step, Task } from "./model.js";
import { showFields, showValue } from "./plain-text.js";

/** A step in words. Its text is not yet escaped for a terminal or a page. */
export interface StepText {
  step: Step;
  /** Where another conversation, generation or branch begins. */
  dividers: string[];
  title: string;
  entries: TranscriptEntry[];
}

/** One labelled piece of a transcript. Neither `label` nor `text` is escaped yet. */
export interface TranscriptEntry {
  tone: "human" | "ai" | "tool" | "system" | "question" | "answer" | "error" | "data" | "removed" | "note";
  label: string;
  text: string;
}

const SPEAKERS = new Map<string, Pick<TranscriptEntry, "tone" | "label">>([
  ["human", { tone: "human", label: "User" }],
  ["ai", { tone: "ai", label: "Assistant" }],
  ["tool", { tone: "tool", label: "Tool result" }],
  ["system", { tone: "system", label: "System" }],
]);

export function describeSteps(replay: Replay): StepText[] {
  const stepAt = (number: number | null): Step | undefined => replay.steps[(number ?? 0) - 1];
  return replay.steps.map((step, index) => ({
    step,
    dividers: dividersBefore(step, replay.steps[index - 1], replay),
    title: stepTitle(step),
    entries: stepEntries(step, stepAt(step.previous), stepAt(step.previous ?? step.calledFrom)),
  }));
}

function dividersBefore(step: Step, last: Step | undefined, replay: Replay): string[] {
  const dividers: string[] = [];
  const beginsConversation = step.conversation !== last?.conversation;
  if (beginsConversation && replay.conversations > 1) {
    dividers.push(`Conversation ${step.conversation} of ${replay.conversations} under this thread id`);
  }
  if (step.generation !== last?.generation && replay.generations.length > 1) {
    dividers.push(step.generation === "live" ? "From the live database" : `From archive generation ${step.generation}`);
  }
  if (step.forkedFrom !== null) dividers.push(`Branch ${step.branch}: the thread went back to step ${step.forkedFrom}`);
  else if (!beginsConversation && step.branch !== last?.branch) dividers.push(`Branch ${step.branch}, continued`);
  return dividers;
}

function stepTitle(step: Step): string {
  const parts = step.namespace === "" ? [] : step.namespace.split("|");
  // Only a subgraph's part ends in a task id. What the application called its root stays whole.
  const graphs = parts.map((part, at) => (at < parts.length - step.depth ? part : part.replace(/:.*/s, "")));
  return `${[...graphs, stepAction(step)].join(" › ")}${step.superseded ? " (superseded)" : ""}`;
}

function stepAction({ source, nodes }: Step): string {
  if (source === "input") return "Input";
  if (source === "update") return `Edited with updateState${nodes.length > 0 ? `, as ${nodes.join(", ")}` : ""}`;
  if (source === "fork") return "Taken up again";
  return nodes.map((node) => (node === START ? "Start" : node)).join(", ") || "Checkpoint";
}

function stepEntries(step: Step, previous: Step | undefined, enclosing: Step | undefined): TranscriptEntry[] {
  // A run's first step mostly copies the input into the state.
  const copiedInput = step.nodes.length === 1 && step.nodes[0] === START ? previous?.input : undefined;
  const inputShown = copiedInput === undefined ? [] : inputEntries(copiedInput);
  const alreadyShown = new Set(inputShown.map(({ tone, text }) => `${tone} ${text}`));
  const outcome = [
    ...step.tasks.flatMap((task) => taskEntries(task, step.changes)),
    ...step.changes.flatMap(changeEntries),
  ];
  const metadata = Object.entries(step.metadata).filter(([key, value]) => !sameValue(enclosing?.metadata[key], value));
  const pending = step.pending.flatMap((task) => taskEntries(task, []));
  const nodes = [...new Set(step.pending.flatMap((task) => task.node ?? []))].join(", ");
  return [
    ...step.notes.map(noteEntry),
    ...metadata.flatMap(([key, value]) => valueEntries(`${key} (metadata)`, value)),
    ...(step.input === undefined ? [] : inputEntries(step.input)),
    ...outcome.filter(({ tone, text }) => !alreadyShown.has(`${tone} ${text}`)),
    ...(step.source === "update" ? [noteEntry("LangGraph does not record who made an edit.")] : []),
    ...(pending.length > 0
      ? [{ ...noteEntry(`The next step${nodes && ` (${nodes})`} began, and did not finish.`), label: "Then" }]
      : []),
    ...pending,
    ...(step.next.length > 0 ? [{ ...noteEntry(step.next.join(", ")), label: "Still to run" }] : []),
  ];
}

export function summaryRows(replay: Replay): [label: string, text: string][] {
  const times = replay.steps.flatMap((step) => step.time ?? []).sort();
  const sources = replay.generations.map((from) =>
    from === "live" ? "the live database" : `archive generation ${from}`,
  );
  return [
    ["Thread", replay.threadId],
    ["Schema", replay.schema],
    ["Read from", sources.join(", ") || "nothing"],
    ["Period", times.length > 0 ? `${showTime(times[0])} to ${showTime(times.at(-1))} UTC` : "not recorded"],
    ["Contains", `${counted(replay.steps.length, "step")}, ${counted(replay.messages.length, "message")}`],
  ];
}

export function showTime(time: string | null | undefined): string {
  return time?.replace("T", " ").replace(/\.\d+Z$/, "") ?? "no time";
}

export function showReason({ message, channels }: Reason): string {
  return channels.length > 0 ? `${message} Concerns: ${channels.join(", ")}.` : message;
}

/** Checkpoint ids begin with the time, so it is their ends that differ. */
export function shortId(checkpointId: string): string {
  return checkpointId.slice(-8);
}

export function strayEntries({ strayTasks }: Replay): TranscriptEntry[] {
  return strayTasks.flatMap(({ tasks }) => tasks.flatMap((task) => taskEntries(task, [])));
}

export function graphStateTitle({ stateStep, steps, headCheckpointId, reasons }: Replay): string {
  const title =
    steps[(stateStep ?? 0) - 1]?.checkpointId === headCheckpointId ? "Final state" : `State at step ${stateStep}`;
  return reasons.some((reason) => reason.affectsState) ? `${title}, as far as it is known` : title;
}

/** The state without its messages, which are shown separately. */
export function stateEntries({ state, messages }: Replay): TranscriptEntry[] {
  const channels = Object.entries(state).filter(([channel]) => channel !== "messages" || messages.length === 0);
  return channels.flatMap(([channel, value]) => valueEntries(channel, value));
}

function noteEntry(text: string): TranscriptEntry {
  return { tone: "note", label: "Note", text };
}

export function messageEntries(message: Message): TranscriptEntry[] {
  if (message.type === "remove") return [{ tone: "removed", label: "Remove message", text: message.id ?? "" }];
  const { tone, label } = SPEAKERS.get(message.type) ?? { tone: "system", label: `Message (${message.type})` };
  const calls = (message.toolCalls ?? []).map(
    ({ name, args }): TranscriptEntry => ({ tone: "tool", label: "Tool call", text: `${name} ${showValue(args)}` }),
  );
  if (message.content === "" && calls.length > 0) return calls;
  const failed = textField(message.extra, "status") === "error";
  const remarks = [message.name ?? [], failed ? "failed" : []].flat().join(", ");
  const blocks = Array.isArray(message.content) ? message.content : [message.content];
  const text = blocks.map((block) => showValue(plainTextOf(block) ?? block)).join("\n");
  return [{ tone: failed ? "error" : tone, label: remarks ? `${label} (${remarks})` : label, text }, ...calls];
}

function plainTextOf(block: Value): string | undefined {
  return textField(block, "type") === "text" && entriesOf(block).length === 2 ? textField(block, "text") : undefined;
}

/** Shows messages under their speakers, and any other value under the label. */
export function valueEntries(label: string, value: Value, channel = label): TranscriptEntry[] {
  const messageOf = (item: Value): Message | undefined =>
    channel === "messages" ? asMessage(item) : tagged(item, "message");
  const items = Array.isArray(value) && !messageOf(value) ? value : [value];
  if (!items.some(messageOf)) return [{ tone: "data", label, text: showValue(value) }];
  return items.flatMap((item) => {
    const message = messageOf(item);
    return message ? messageEntries(message) : { tone: "data", label, text: showValue(item) };
  });
}

function inputEntries(input: Value): TranscriptEntry[] {
  const fields = isFields(input) ? entriesOf(input).filter(([key]) => key !== "$class") : [];
  return fields.length > 0 ? fields.flatMap(([key, value]) => valueEntries(key, value)) : valueEntries("Input", input);
}

export function changeEntries(change: Change): TranscriptEntry[] {
  const path = change.path.join(".");
  switch (change.op) {
    case "set": {
      const { before, after } = change;
      if (before === undefined || tagged(before, "unreadable")) return valueEntries(path, after);
      const [old, now] = [showValue(before), showValue(after)];
      if (old.length + now.length < 60) return [{ tone: "data", label: path, text: `${old} → ${now}` }];
      return [{ tone: "removed", label: `${path} was`, text: old }, ...valueEntries(path, after)];
    }
    case "remove":
      return [{ tone: "removed", label: `${path} cleared`, text: showValue(change.before) }];
    case "append":
      return [{ tone: "data", label: `${path} continued`, text: change.text }];
    case "splice": {
      const itemEntries = (label: string, items: Value[]): TranscriptEntry[] =>
        items.flatMap((item) => valueEntries(label, item, path));
      const removed = itemEntries(path, change.removed);
      return [
        ...removed.map(({ label, text }): TranscriptEntry => ({ tone: "removed", label: `${label} removed`, text })),
        ...itemEntries(`${path} added`, change.added),
      ];
    }
  }
}

/** `changes`: those that the task led to. A write that they already show is not repeated. */
function taskEntries(task: Task, changes: Change[]): TranscriptEntry[] {
  const node = task.node ?? "a task";
  const entries = task.input === undefined ? [] : valueEntries(`Sent to ${node}`, task.input);
  if (task.interrupts.some(({ relayed, status }) => relayed && status === "unanswered")) {
    entries.push(noteEntry(`${node} paused on a question from its subgraph.`));
  }
  for (const entry of interruptEntries(task)) entries.push(entry);
  if (task.error !== undefined) {
    const label = task.status === "finished" ? `Error in ${node}, at an earlier try` : `Error in ${node}`;
    entries.push({ tone: "error", label, text: showError(task.error) });
  }
  const notShown = task.writes.filter(
    (write) => !isUnchangedWrite(write) && !changes.some((change) => changeShowsWrite(change, write)),
  );
  return entries.concat(
    notShown.flatMap(({ channel, value }) => {
      return valueEntries(channel === RETURN ? "Task returned" : `Wrote to ${channel}`, value, channel);
    }),
  );
}

/** A subgraph returns even the channels that it did not change. */
function isUnchangedWrite({ channel, value }: Task["writes"][number]): boolean {
  return tagged(Array.isArray(value) && value.length === 1 ? value[0] : value, "repeat")?.channel === channel;
}

function changeShowsWrite(change: Change, { channel, value }: Task["writes"][number]): boolean {
  if (change.path[0] !== channel) return false;
  if (change.op !== "set" || change.path.length > 1) return true;
  if (tagged(change.after, "unreadable")) return tagged(value, "unreadable") !== undefined;
  return typeof change.after === "object" || sameValue(change.after, value);
}

export function interruptEntries({ node, interrupts }: Task): TranscriptEntry[] {
  const label = node === null ? "Asked" : `Asked by ${node}`;
  return interrupts
    .filter(({ relayed }) => !relayed)
    .flatMap((interrupt) => questionAndAnswerEntries(label, interrupt));
}

function questionAndAnswerEntries(
  label: string,
  { status, question, answer, answeredBy }: Interrupt,
): TranscriptEntry[] {
  const asked = question === undefined ? "‹the question is not stored›" : showFields(question);
  const entries: TranscriptEntry[] = [{ tone: "question", label, text: asked }];
  if (answer === undefined) {
    const text = status === "passed" ? "The run went on, but no answer is stored." : "No answer is stored.";
    return [...entries, { tone: "note", label: "Answer", text }];
  }
  const caveat = isObject(answer) ? ", beyond what the answer itself says" : "";
  const who =
    answeredBy === null
      ? `Who approved was not recorded${caveat}.`
      : `${showValue(answeredBy)}, according to the answer itself.`;
  return [
    ...entries,
    { tone: "answer", label: "Answer", text: showFields(answer) },
    { tone: "note", label: "Answered by", text: who },
  ];
}

function showError(error: Value): string {
  const [name, message] = [field(error, "name"), field(error, "message")];
  const plain = typeof name === "string" && typeof message === "string" && entriesOf(error).length === 2;
  return plain ? `${name}: ${message}` : showValue(error);
}
