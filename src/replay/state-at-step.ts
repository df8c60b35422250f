import { NotFoundError } from "../base/errors.js";
import type { Message } from "../encodings/value.js";
import { changesBetween } from "./changes.js";
import { findCheckpoint, type History, type Link, readHistory, timeOf } from "./history.js";
import type { Change, CheckpointDiff, DecodeOptions, State } from "./model.js";
import { OutputLimit } from "./output-limit.js";
import { Reasons } from "./reasons.js";
import { messagesOf, stateAt } from "./state.js";
import type { ThreadRows } from "./thread-rows.js";

export interface Moment {
  state: State;
  messages: Message[];
  changes: Change[];
}

/** The state at one step, and what turns that of step `from`, or the empty state, into it. */
export function momentOf(history: History, number: number, from: number | null): Moment {
  const state = stateAt(linkOf(history, number));
  const before = stateAt(from === null ? undefined : linkOf(history, from));
  return new OutputLimit().count({
    state: Object.fromEntries(state),
    messages: messagesOf(state),
    changes: changesBetween(before, state),
  });
}

export function noSuchStep(number: number): NotFoundError {
  return new NotFoundError(`This thread has no step ${number}`, { hint: "Replay the whole thread to see its steps." });
}

function linkOf({ links }: History, number: number): Link {
  const link = links.find((candidate) => candidate.number === number);
  if (!link) throw noSuchStep(number);
  return link;
}

/** What turns the state stored at checkpoint `a` into that at `b`. They need not be on one branch, or in order. */
export function diffCheckpoints(rows: ThreadRows, a: string, b: string, options: DecodeOptions = {}): CheckpointDiff {
  const history = readHistory(rows, options);
  const [from, to] = [findCheckpoint(history, a), findCheckpoint(history, b)];
  const reasons = new Reasons();
  const whole = [from, to].map((link) => reasons.checkState(link, true));
  return {
    from: describe(from),
    to: describe(to),
    changes: new OutputLimit().count(changesBetween(stateAt(from), stateAt(to))),
    complete: !whole.includes(false),
    reasons: reasons.list(),
  };
}

function describe(link: Link): CheckpointDiff["from"] {
  return { number: link.number, checkpointId: link.id, namespace: link.namespace, time: timeOf(link) };
}
