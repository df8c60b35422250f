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
import { RETURN } from "./channels.js";
import type { Change, Interrupt, Task } from "./model.js";
import { showForm, showValue } from "./plain-text.js";

/** One labelled piece of a transcript, in any medium. Neither part is harmless yet. */
export interface Entry {
  tone: "human" | "ai" | "tool" | "system" | "question" | "answer" | "error" | "data" | "removed" | "note";
  label: string;
  text: string;
}

const SPEAKERS = new Map<string, Pick<Entry, "tone" | "label">>([
  ["human", { tone: "human", label: "User" }],
  ["ai", { tone: "ai", label: "Assistant" }],
  ["tool", { tone: "tool", label: "Tool result" }],
  ["system", { tone: "system", label: "System" }],
]);

export function note(text: string): Entry {
  return { tone: "note", label: "Note", text };
}

export function messageEntries(message: Message): Entry[] {
  if (message.type === "remove") return [{ tone: "removed", label: "Remove message", text: message.id ?? "" }];
  const { tone, label } = SPEAKERS.get(message.type) ?? { tone: "system", label: `Message (${message.type})` };
  const calls = (message.toolCalls ?? []).map(
    ({ name, args }): Entry => ({ tone: "tool", label: "Tool call", text: `${name} ${showValue(args)}` }),
  );
  if (message.content === "" && calls.length > 0) return calls;
  const failed = textField(message.extra, "status") === "error";
  const remarks = [message.name ?? [], failed ? "failed" : []].flat().join(", ");
  const blocks = Array.isArray(message.content) ? message.content : [message.content];
  const text = blocks.map((block) => showValue(plainBlock(block) ?? block)).join("\n");
  return [{ tone: failed ? "error" : tone, label: remarks ? `${label} (${remarks})` : label, text }, ...calls];
}

function plainBlock(block: Value): string | undefined {
  return textField(block, "type") === "text" && entriesOf(block).length === 2 ? textField(block, "text") : undefined;
}

/** Messages as a conversation, and anything else under the label. */
export function valueEntries(label: string, value: Value, channel = label): Entry[] {
  const messageOf = (item: Value): Message | undefined =>
    channel === "messages" ? asMessage(item) : tagged(item, "message");
  const items = Array.isArray(value) && !messageOf(value) ? value : [value];
  if (!items.some(messageOf)) return [{ tone: "data", label, text: showValue(value) }];
  return items.flatMap((item) => {
    const message = messageOf(item);
    return message ? messageEntries(message) : { tone: "data", label, text: showValue(item) };
  });
}

export function inputEntries(input: Value): Entry[] {
  const fields = isFields(input) ? entriesOf(input).filter(([key]) => key !== "$class") : [];
  return fields.length > 0 ? fields.flatMap(([key, value]) => valueEntries(key, value)) : valueEntries("Input", input);
}

export function changeEntries(change: Change): Entry[] {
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
      const itemEntries = (label: string, items: Value[]): Entry[] =>
        items.flatMap((item) => valueEntries(label, item, path));
      const removed = itemEntries(path, change.removed);
      return [
        ...removed.map(({ label, text }): Entry => ({ tone: "removed", label: `${label} removed`, text })),
        ...itemEntries(`${path} added`, change.added),
      ];
    }
  }
}

/** `changes`: those that the task led to. A write that they already show is not told twice. */
export function taskEntries(task: Task, changes: Change[]): Entry[] {
  const node = task.node ?? "a task";
  const entries = task.input === undefined ? [] : valueEntries(`Sent to ${node}`, task.input);
  if (task.interrupts.some(({ relayed, status }) => relayed && status === "unanswered")) {
    entries.push(note(`${node} paused on a question from its subgraph.`));
  }
  for (const entry of interruptEntries(task)) entries.push(entry);
  if (task.error !== undefined) {
    const label = task.status === "finished" ? `Error in ${node}, at an earlier try` : `Error in ${node}`;
    entries.push({ tone: "error", label, text: showError(task.error) });
  }
  const untold = task.writes.filter((write) => !isUnchanged(write) && !changes.some((change) => shows(change, write)));
  return entries.concat(
    untold.flatMap(({ channel, value }) => {
      return valueEntries(channel === RETURN ? "Task returned" : `Wrote to ${channel}`, value, channel);
    }),
  );
}

/** A subgraph hands back even the channels that it did not touch. */
function isUnchanged({ channel, value }: Task["writes"][number]): boolean {
  return tagged(Array.isArray(value) && value.length === 1 ? value[0] : value, "repeat")?.channel === channel;
}

function shows(change: Change, { channel, value }: Task["writes"][number]): boolean {
  if (change.path[0] !== channel) return false;
  if (change.op !== "set" || change.path.length > 1) return true;
  if (tagged(change.after, "unreadable")) return tagged(value, "unreadable") !== undefined;
  return typeof change.after === "object" || sameValue(change.after, value);
}

export function interruptEntries({ node, interrupts }: Task): Entry[] {
  const label = node === null ? "Asked" : `Asked by ${node}`;
  return interrupts.filter(({ relayed }) => !relayed).flatMap((interrupt) => exchange(label, interrupt));
}

function exchange(label: string, { status, question, answer, answeredBy }: Interrupt): Entry[] {
  const asked = question === undefined ? "‹the question is not stored›" : showForm(question);
  const entries: Entry[] = [{ tone: "question", label, text: asked }];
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
    { tone: "answer", label: "Answer", text: showForm(answer) },
    { tone: "note", label: "Answered by", text: who },
  ];
}

function showError(error: Value): string {
  const [name, message] = [field(error, "name"), field(error, "message")];
  const plain = typeof name === "string" && typeof message === "string" && entriesOf(error).length === 2;
  return plain ? `${name}: ${message}` : showValue(error);
}
