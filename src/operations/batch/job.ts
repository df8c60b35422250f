import type { Choice } from "../../policy/choice.js";
import type { Failed, Skipped } from "../results/outcomes.js";
import type { Rules } from "../rules/judge.js";

/** What becomes of the rows once they are archived: they go as the policy says, none go, the older ones go, or all go for good. */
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
  /** For a user's own deletion, which moves a held thread to the store. */
  evenIfHeld?: boolean;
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
  /** Its newest state stayed in Postgres. */
  trimmed: boolean;
  /** Of the rows that left Postgres. */
  freedBytes: number;
}

export type Outcome = Archived | Skipped | Failed;
