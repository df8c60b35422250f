import type { ThreadFacts } from "../checkpoints/facts.js";
import { DAY } from "../settings/duration.js";
import type { Policy, Remove } from "../settings/settings.js";
import type { Candidate, Decision } from "./decide.js";

/** What leaves Postgres: every row, or all but what the newest state needs. */
export type Removal = "whole" | "history";

export interface Removable {
  facts: ThreadFacts;
  /** The newest checkpoint that a wrapper wrote. */
  wrappedCheckpointId: string | null;
  /** Its rows belong to a chat that its user deleted. */
  forgotten: boolean;
  /** In any namespace, though none may show itself to be a root. */
  hasCheckpoints: boolean;
}

/** Only a wrapper brings a thread back, so under `auto` any other thread keeps the state that its user returns to. */
export function removalOf(thread: Removable, remove: Remove, now: Date): Removal {
  const { facts, wrappedCheckpointId, forgotten, hasCheckpoints } = thread;
  if (remove === "whole" || forgotten) return "whole";
  const { headCheckpointId, lastActivity } = facts;
  // With no checkpoint there is no state to keep, unless a run is only now starting.
  if (headCheckpointId === null)
    return hasCheckpoints || (lastActivity && now.getTime() - lastActivity.getTime() < DAY) ? "history" : "whole";
  return remove === "auto" && wrappedCheckpointId !== null && wrappedCheckpointId >= headCheckpointId
    ? "whole"
    : "history";
}

/** Whether `policy.trim` takes the history of a thread that is only too recent to be archived. */
export function isTrimDue({ facts, standing }: Candidate, { cause }: Decision, policy: Policy, now: Date): boolean {
  const since = (time: Date | null): number => (time ? now.getTime() - time.getTime() : Number.NaN);
  if (cause !== "too-recent" || policy.trim === "never" || since(standing.restoredAt) < policy.restAfterRestore)
    return false;
  return since(facts.lastActivity) >= policy.trim;
}
