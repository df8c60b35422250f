import type { Choice } from "../../policy/choice.js";
import type { Failed, Skipped } from "../results/outcomes.js";
import type { Rules } from "../rules/judge.js";

/** What becomes of the rows once they are archived: all go, none go, the older ones go, or all go for good. */
export type Mode = "archive" | "copy" | "trim" | "forget";

/** Plain JSON, so that it can wait in a queue. */
export interface BatchJob {
  mode: Mode;
  schema: string;
  threadIds: string[];
  /** An estimate of the rows' size. */
  bytes: number;
  choice: Choice;
  rules: Rules;
}

export interface Archived {
  result: "archived";
  threadId: string;
  generation: number;
  rows: number;
  sourceBytes: number;
  storedBytes: number;
  /** Its earlier archive was still right, so nothing new was stored. */
  reused: boolean;
}

export type Outcome = Archived | Skipped | Failed;
