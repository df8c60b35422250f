import { placesIn } from "./branches.js";
import { isStateChannel } from "./channels.js";
import { type Conversation, findCheckpoint, type Link, readHistory } from "./history.js";
import type { DecodeOptions, Replay, Step, Task } from "./model.js";
import { OutputLimit } from "./output-limit.js";
import { Reasons } from "./reasons.js";
import { messagesOf, stateAt } from "./state.js";
import { isPruned, stepNoter } from "./step-notes.js";
import { toStep } from "./steps.js";
import { type Outcomes, outcomesOf, tasksOf } from "./tasks.js";
import type { ThreadRows } from "./thread-rows.js";

export interface ReplayOptions extends DecodeOptions {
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
