import { changesBetween } from "./changes.js";
import { findCheckpoint, type Link, readHistory, timeOf } from "./history.js";
import type { CheckpointDiff, DecodeOptions } from "./model.js";
import { OutputLimit } from "./output-limit.js";
import { Reasons } from "./reasons.js";
import { stateAt } from "./state.js";
import type { ThreadRows } from "./thread-rows.js";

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
