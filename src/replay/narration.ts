import { counted } from "../base/text.js";
import { sameValue } from "../encodings/value.js";
import { START } from "./channels.js";
import { changeEntries, type Entry, inputEntries, note, taskEntries, valueEntries } from "./entries.js";
import type { Reason, Replay, Step } from "./model.js";

/** A step as it is told, on a terminal or a page. None of its text is harmless yet. */
export interface Passage {
  step: Step;
  /** Where another conversation, generation or branch begins. */
  dividers: string[];
  title: string;
  entries: Entry[];
}

export function narrate(replay: Replay): Passage[] {
  const stepAt = (number: number | null): Step | undefined => replay.steps[(number ?? 0) - 1];
  return replay.steps.map((step, index) => ({
    step,
    dividers: dividersBefore(step, replay.steps[index - 1], replay),
    title: titleOf(step),
    entries: entriesOf(step, stepAt(step.previous), stepAt(step.previous ?? step.calledFrom)),
  }));
}

function dividersBefore(step: Step, last: Step | undefined, replay: Replay): string[] {
  const dividers: string[] = [];
  const begins = step.conversation !== last?.conversation;
  if (begins && replay.conversations > 1) {
    dividers.push(`Conversation ${step.conversation} of ${replay.conversations} under this thread id`);
  }
  if (step.generation !== last?.generation && replay.generations.length > 1) {
    dividers.push(step.generation === "live" ? "From the live database" : `From archive generation ${step.generation}`);
  }
  if (step.forkedFrom !== null) dividers.push(`Branch ${step.branch}: the thread went back to step ${step.forkedFrom}`);
  else if (!begins && step.branch !== last?.branch) dividers.push(`Branch ${step.branch}, continued`);
  return dividers;
}

function titleOf(step: Step): string {
  const parts = step.namespace === "" ? [] : step.namespace.split("|");
  // Only a subgraph's part ends in a task id. What the application called its root stays whole.
  const graphs = parts.map((part, at) => (at < parts.length - step.depth ? part : part.replace(/:.*/s, "")));
  return `${[...graphs, actionOf(step)].join(" › ")}${step.superseded ? " (superseded)" : ""}`;
}

function actionOf({ source, nodes }: Step): string {
  if (source === "input") return "Input";
  if (source === "update") return `Edited with updateState${nodes.length > 0 ? `, as ${nodes.join(", ")}` : ""}`;
  if (source === "fork") return "Taken up again";
  return nodes.map((node) => (node === START ? "Start" : node)).join(", ") || "Checkpoint";
}

function entriesOf(step: Step, previous: Step | undefined, enclosing: Step | undefined): Entry[] {
  // A run's first step mostly copies the input into the state.
  const copied = step.nodes.length === 1 && step.nodes[0] === START ? previous?.input : undefined;
  const given = copied === undefined ? [] : inputEntries(copied);
  const told = new Set(given.map(({ tone, text }) => `${tone} ${text}`));
  const outcome = [
    ...step.tasks.flatMap((task) => taskEntries(task, step.changes)),
    ...step.changes.flatMap(changeEntries),
  ];
  const metadata = Object.entries(step.metadata).filter(([key, value]) => !sameValue(enclosing?.metadata[key], value));
  const pending = step.pending.flatMap((task) => taskEntries(task, []));
  const nodes = [...new Set(step.pending.flatMap((task) => task.node ?? []))].join(", ");
  return [
    ...step.notes.map(note),
    ...metadata.flatMap(([key, value]) => valueEntries(`${key} (metadata)`, value)),
    ...(step.input === undefined ? [] : inputEntries(step.input)),
    ...outcome.filter(({ tone, text }) => !told.has(`${tone} ${text}`)),
    ...(step.source === "update" ? [note("LangGraph does not record who made an edit.")] : []),
    ...(pending.length > 0
      ? [{ ...note(`The next step${nodes && ` (${nodes})`} began, and did not finish.`), label: "Then" }]
      : []),
    ...pending,
    ...(step.next.length > 0 ? [{ ...note(step.next.join(", ")), label: "Still to run" }] : []),
  ];
}

export function summaryOf(replay: Replay): [label: string, text: string][] {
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

/** Ids begin with the time, so it is their ends that differ. */
export function shortId(checkpointId: string): string {
  return checkpointId.slice(-8);
}

export function strayEntries({ strayTasks }: Replay): Entry[] {
  return strayTasks.flatMap(({ tasks }) => tasks.flatMap((task) => taskEntries(task, [])));
}

export function stateTitle({ stateStep, steps, headCheckpointId, reasons }: Replay): string {
  const title =
    steps[(stateStep ?? 0) - 1]?.checkpointId === headCheckpointId ? "Final state" : `State at step ${stateStep}`;
  return reasons.some((reason) => reason.affectsState) ? `${title}, as far as it is known` : title;
}

/** Without the conversation, which is told apart. */
export function stateEntries({ state, messages }: Replay): Entry[] {
  const channels = Object.entries(state).filter(([channel]) => channel !== "messages" || messages.length === 0);
  return channels.flatMap(([channel, value]) => valueEntries(channel, value));
}
