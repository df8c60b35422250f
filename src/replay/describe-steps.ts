// Puts a replay into words, for the terminal, the HTML file and the console. It must also run in a browser.

import { addToGroup } from "../base/collections.js";
import { counted } from "../base/text.js";
import { isVector } from "../encodings/fold.js";
import {
  entriesOf,
  field,
  isFields,
  isObject,
  type Message,
  sameValue,
  tagged,
  type Value,
} from "../encodings/value.js";
import { RETURN, START } from "./channels.js";
import { entriesWithSummary, messageEntries, type TranscriptEntry, valueEntry } from "./describe-message.js";
import { itemsOf, messageOf } from "./find-messages.js";
import type { Change, Interrupt, Reason, Replay, Step, Task } from "./model.js";
import { showFields, showValue } from "./plain-text.js";

export { messageEntries, type TranscriptEntry };

/** A step in words. Its text is not yet escaped for a terminal or a page. */
export interface StepText {
  step: Step;
  /** Where another conversation, generation or branch begins. */
  dividers: string[];
  title: string;
  entries: TranscriptEntry[];
}

/** More removed messages than this are counted, not listed. */
const MAX_REMOVALS_LISTED = 4;
const EXCERPT_LENGTH = 60;
const SECOND_ANSWER =
  "This question already had an answer, and LangGraph may have kept that one. What follows shows which it acted on.";

export function describeSteps(replay: Replay): StepText[] {
  const stepAt = (number: number | null): Step | undefined => replay.steps[(number ?? 0) - 1];
  const endingAt = new Map<number, Task[]>();
  // The innermost task ends first.
  for (const task of replay.steps.toReversed().flatMap((step) => step.pending)) {
    if (task.afterStep !== undefined) addToGroup(endingAt, task.afterStep, task);
  }
  return replay.steps.map((step, index) => ({
    step,
    dividers: dividersBefore(step, replay.steps[index - 1], replay),
    title: stepTitle(step),
    entries: [
      ...stepEntries(step, stepAt(step.previous), stepAt(step.previous ?? step.calledFrom)),
      ...pendingEntries(step, endingAt.get(step.number) ?? []),
    ],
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

/** Messages are told from `said` alone. The input, the writes and the changes hold copies of them. */
function stepEntries(step: Step, previous: Step | undefined, enclosing: Step | undefined): TranscriptEntry[] {
  // A run's first step mostly copies the input into the state.
  const copiedInput = step.nodes.length === 1 && step.nodes[0] === START ? previous?.input : undefined;
  const alreadyShown = new Set(inputEntries(copiedInput).map(textOf));
  const isNew = (entry: TranscriptEntry): boolean => !alreadyShown.has(textOf(entry));
  const metadata = Object.entries(step.metadata).filter(([key, value]) => !sameValue(enclosing?.metadata[key], value));
  return [
    ...step.notes.map(noteEntry),
    ...metadata.flatMap(([key, value]) => valueEntries(`${key} (metadata)`, value)),
    ...step.tasks
      .flatMap((task) => [...sentEntries(task), ...taskEntries(task, step.changes, dataEntries)])
      .filter(isNew),
    ...messageChangeEntries(step, copiedInput !== undefined),
    ...inputEntries(step.input),
    ...step.changes
      .flatMap((change) => describeChange(change, isInDialogue(change) ? dataEntries : valueEntries))
      .filter(isNew),
    ...(step.source === "update" ? [noteEntry("LangGraph does not record who made an edit.")] : []),
  ];
}

/** `ending`: the tasks of enclosing graphs whose subgraph ends with this step. */
function pendingEntries({ pending, said, next }: Step, ending: Task[]): TranscriptEntry[] {
  const nodes = [...new Set(pending.flatMap((task) => task.node ?? []))].join(", ");
  const wentOn = pending.some(({ interrupts }) => interrupts.some(({ status }) => status === "passed"));
  const end =
    wentOn && pending.every(({ status }) => status === "finished") ? "its end was not saved" : "did not finish";
  const began = { ...noteEntry(`The next step${nodes && ` (${nodes})`} began, and ${end}.`), label: "Then" };
  return [
    ...(pending.length > 0 ? [began] : []),
    ...pending.flatMap((task) => [
      ...sentEntries(task),
      ...(task.afterStep === undefined ? taskEntries(task, [], dataEntries) : []),
    ]),
    ...ending.flatMap((task) => taskEntries(task, [], dataEntries)),
    ...said.flatMap(({ message, pending }) => (pending ? messageEntries(message) : [])),
    ...(next.length > 0 ? [{ ...noteEntry(next.join(", ")), label: "Still to run" }] : []),
  ];
}

/** What the step said, after what it took out of the conversation. `copiesInput`: it adds what the input step told. */
function messageChangeEntries(step: Step, copiesInput: boolean): TranscriptEntry[] {
  const said = step.said.flatMap(({ message, pending }) => (pending ? [] : message));
  const [added, removed]: [Message[], Message[]] = [[], []];
  for (const change of step.changes.filter(isInDialogue)) {
    const messagesIn = (value: Value): Message[] =>
      itemsOf(value, change.path.at(-1) ?? "").flatMap(({ message }) => message ?? []);
    if (change.op !== "splice" && change.op !== "set") continue;
    for (const message of messagesIn(change.op === "set" ? change.after : change.added)) added.push(message);
    if (change.op === "splice") for (const message of messagesIn(change.removed)) removed.push(message);
  }
  const wording = (message: Message): string => messageEntries(message).map(textOf).join("\n");
  const [saidNow, kept] = [new Set(said.map(wording)), new Set(added.map(wording))];
  const editedIds = new Set(added.flatMap(({ id }) => id ?? []));
  const gone = removed.filter((message) => !kept.has(wording(message)));
  const isEdited = ({ id }: Message): boolean => id !== undefined && editedIds.has(id);
  const copies = copiesInput ? [] : added.filter((message) => !saidNow.has(wording(message)));
  // A new branch may take over what an abandoned one said, and its reader should not have to look there.
  const followsUnknown = step.changes.some((change) => change.op === "set" && tagged(change.before, "unreadable"));
  const isRetold = step.forkedFrom !== null && !followsUnknown;
  const count: TranscriptEntry = {
    tone: "data",
    label: "Added",
    text: `${counted(copies.length, "message")}, told above`,
  };
  return [
    ...removalEntries(gone.filter((message) => !isEdited(message))),
    ...gone
      .filter(isEdited)
      .flatMap(messageEntries)
      .map((entry): TranscriptEntry => ({ ...entry, tone: "removed", label: `${entry.label} was` })),
    ...(isRetold ? copies.flatMap(messageEntries) : copies.length > 0 ? [count] : []),
    ...said.flatMap(messageEntries).map(step.depth > 0 && step.source === "input" ? asPrompt : (entry) => entry),
  ];
}

/** What a subgraph is the first to hear came from its caller, as an agent's task for a subagent does. */
function asPrompt(entry: TranscriptEntry): TranscriptEntry {
  return entry.tone === "human" ? { ...entry, tone: "system", label: entry.label.replace(/^User/, "Prompt") } : entry;
}

/** Each has been told in full, so its beginning is enough. */
function removalEntries(messages: Message[]): TranscriptEntry[] {
  const entries = messages
    .flatMap((message) => {
      const parts = messageEntries(message);
      return parts.find(({ aside }) => !aside) ?? parts.slice(0, 1);
    })
    .map(({ label, text }): TranscriptEntry => ({ tone: "removed", label: `${label} removed`, text: excerptOf(text) }));
  if (entries.length <= MAX_REMOVALS_LISTED) return entries;
  const text = `${entries.length} messages removed, from “${entries[0]?.text}” to “${entries.at(-1)?.text}”`;
  return [{ tone: "removed", label: "Message list", text }];
}

function excerptOf(text: string): string {
  const start = [...text.slice(0, 2 * EXCERPT_LENGTH)].slice(0, EXCERPT_LENGTH).join("");
  return `${start.replace(/\s+/g, " ")}${start.length < text.length ? "…" : ""}`;
}

/** Whether the dialogue has the messages of this change: it reads each channel, and the lists directly inside one. */
function isInDialogue(change: Change): boolean {
  const isList = change.op === "splice" || (change.op === "set" && Array.isArray(change.after));
  return change.path.length === 1 || (change.path.length === 2 && isList);
}

function textOf({ tone, text }: TranscriptEntry): string {
  return `${tone} ${text}`;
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
  return strayTasks.flatMap(({ tasks }) => tasks.flatMap((task) => taskEntries(task, [], valueEntries)));
}

/** False if the state at an earlier step was asked for. */
export function hasFinalState({ stateStep, steps, headCheckpointId }: Replay): boolean {
  return (steps[(stateStep ?? 0) - 1]?.checkpointId ?? null) === headCheckpointId;
}

export function graphStateTitle(replay: Replay): string {
  const title = hasFinalState(replay) ? "Final state" : `State at step ${replay.stateStep}`;
  return replay.reasons.some((reason) => reason.affectsState) ? `${title}, as far as it is known` : title;
}

/** The state without its messages, which are shown separately. */
export function stateEntries({ state, messages, messageChannel }: Replay): TranscriptEntry[] {
  const channels = Object.entries(state);
  return channels.flatMap(([channel, value]) =>
    (channel === messageChannel && messages.length > 0 ? dataEntries : valueEntries)(channel, value),
  );
}

function noteEntry(text: string): TranscriptEntry {
  return { tone: "note", label: "Note", text };
}

type DescribeValue = (label: string, value: Value, channel?: string) => TranscriptEntry[];

/** Shows messages under their speakers, and any other value under the label. */
export function valueEntries(label: string, value: Value, channel = label): TranscriptEntry[] {
  return entriesByItem(label, value, channel, messageEntries);
}

/** Like `valueEntries`, without the messages. A removal is no message, and nothing else tells of one that is pending. */
function dataEntries(label: string, value: Value, channel = label): TranscriptEntry[] {
  return entriesByItem(label, value, channel, (message) => (message.type === "remove" ? messageEntries(message) : []));
}

function entriesByItem(
  label: string,
  value: Value,
  channel: string,
  describe: (message: Message) => TranscriptEntry[],
): TranscriptEntry[] {
  const items = itemsOf(value, channel);
  if (!items.some(({ message }) => message)) return entriesWithSummary({ tone: "data", label }, value);
  return items.flatMap(({ item, message }) =>
    message ? describe(message) : valueEntry({ tone: "data", label }, item),
  );
}

function inputEntries(input: Value | undefined): TranscriptEntry[] {
  if (input === undefined) return [];
  const fields = isFields(input) && !messageOf(input) ? entriesOf(input).filter(([key]) => key !== "$class") : [];
  return fields.length > 0 ? fields.flatMap(([key, value]) => dataEntries(key, value)) : dataEntries("Input", input);
}

/** A change in full, messages too. */
export function changeEntries(change: Change): TranscriptEntry[] {
  return describeChange(change, valueEntries);
}

function describeChange(change: Change, describe: DescribeValue): TranscriptEntry[] {
  const [path, channel] = [change.path.join("."), change.path.at(-1)];
  switch (change.op) {
    case "set": {
      const { before, after } = change;
      // A value that is no longer known has not been taken away, so the earlier one is not shown as removed.
      if (before === undefined || tagged(before, "unreadable") || tagged(after, "unreadable"))
        return describe(path, after, channel);
      // The step that said the earlier message has shown it.
      if (describe === dataEntries && messageOf(before) && messageOf(after)) return [];
      const [old, now] = [showValue(before), showValue(after)];
      if (old.length + now.length < 60) return [{ tone: "data", label: path, text: `${old} → ${now}` }];
      return [valueEntry({ tone: "removed", label: `${path} was` }, before), ...describe(path, after, channel)];
    }
    case "remove":
      return [valueEntry({ tone: "removed", label: `${path} cleared` }, change.before)];
    case "append":
      return [valueEntry({ tone: "data", label: `${path} continued` }, change.text)];
    case "splice": {
      const itemEntries = (label: string, items: Value[]): TranscriptEntry[] => {
        if (isVector(items)) return [valueEntry({ tone: "data", label }, items)];
        return itemsOf(items, channel ?? "").flatMap(({ item, message }) =>
          message ? describe(label, message) : valueEntries(label, item),
        );
      };
      const removed = itemEntries(path, change.removed);
      return [
        ...removed.map((entry): TranscriptEntry => ({ ...entry, tone: "removed", label: `${entry.label} removed` })),
        ...itemEntries(`${path} added`, change.added),
      ];
    }
  }
}

function sentEntries({ node, input }: Task): TranscriptEntry[] {
  return input === undefined ? [] : valueEntries(`Sent to ${node ?? "a task"}`, input);
}

/** `changes`: those that the task led to. A write that they already show is not repeated. */
function taskEntries(task: Task, changes: Change[], describe: DescribeValue): TranscriptEntry[] {
  const node = task.node ?? "a task";
  const entries = interruptEntries(task);
  if (task.interrupts.some(({ relayed, status }) => relayed && status === "unanswered")) {
    entries.unshift(noteEntry(`${node} paused on a question from its subgraph.`));
  }
  if (task.errorRelayed) {
    if (task.status !== "finished") entries.push(noteEntry(`That error ended ${node} too.`));
  } else if (task.error !== undefined) {
    const label = task.status === "finished" ? `Error in ${node}, at an earlier try` : `Error in ${node}`;
    entries.push({ tone: "error", label, text: showError(task.error) });
  }
  const notShown = task.writes.filter(
    (write) => !isUnchangedWrite(write) && !changes.some((change) => changeShowsWrite(change, write)),
  );
  return entries.concat(
    notShown.flatMap(({ channel, value }) => {
      return describe(channel === RETURN ? "Task returned" : `Wrote to ${channel}`, value, channel);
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
  { status, question, answer, answeredBy, again }: Interrupt,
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
    ...(again ? [{ tone: "note" as const, label: "Answered again", text: SECOND_ANSWER }] : []),
  ];
}

function showError(error: Value): string {
  const [name, message] = [field(error, "name"), field(error, "message")];
  const plain = typeof name === "string" && typeof message === "string" && entriesOf(error).length === 2;
  return showValue(plain ? `${name}: ${message}` : error);
}
