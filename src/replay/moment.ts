import { NotFoundError } from "../errors.js";
import type { Message } from "../serde/value.js";
import { changesBetween } from "./changes.js";
import type { History, Link } from "./history.js";
import type { Change, State } from "./model.js";
import { OutputLimit } from "./output-limit.js";
import { messagesOf, stateAt } from "./state.js";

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
