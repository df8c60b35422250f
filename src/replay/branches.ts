// Which branch each checkpoint is on, and whether a later fork left it behind.

import { compareText } from "./channels.js";
import { type Conversation, depthOf, type LinkedCheckpoint } from "./history.js";
import type { Step } from "./model.js";

export type BranchPosition = Pick<Step, "depth" | "branch" | "forkedFrom" | "superseded">;

/** A checkpoint's first child continues its branch, and every other child begins a new one. */
export function branchPositions(conversation: Conversation): Map<LinkedCheckpoint, BranchPosition> {
  const checkpoints = [...conversation.checkpoints.values()];
  const current = checkpoints.some(({ children }) => children.length > 1) ? currentLines(checkpoints) : undefined;

  // A caller's namespace is shorter, so it has its position before its subgraph needs it.
  const starts = checkpoints.filter((checkpoint) => checkpoint.parent?.children[0] !== checkpoint);
  const forks = new Map(starts.filter(({ parent }) => parent).map((start, index) => [start, index + 2]));
  starts.sort((a, b) => a.namespace.length - b.namespace.length || a.number - b.number);
  const positions = new Map<LinkedCheckpoint, BranchPosition>();
  for (const start of starts) {
    const depth = depthOf(start);
    for (let checkpoint: LinkedCheckpoint | undefined = start; checkpoint; checkpoint = checkpoint.children[0]) {
      const resultStep = resultStepOf(checkpoint);
      const outer = resultStep && positions.get(resultStep);
      positions.set(checkpoint, {
        depth,
        branch: forks.get(start) ?? outer?.branch ?? 1,
        forkedFrom: checkpoint === start ? (checkpoint.parent?.number ?? null) : null,
        superseded: current?.has(checkpoint) === false || (outer?.superseded ?? false),
      });
    }
  }
  return positions;
}

/** A subgraph belongs with the step into which its result went: the first of the caller's children to follow it. */
function resultStepOf({ caller, number }: LinkedCheckpoint): LinkedCheckpoint | undefined {
  return caller && (caller.children.find((child) => child.number > number) ?? caller.children[0] ?? caller);
}

/** In each namespace: the checkpoint that LangGraph would load, its ancestors, and what a slow clock put after it. */
function currentLines(checkpoints: LinkedCheckpoint[]): Set<LinkedCheckpoint> {
  const newest = new Map<string, LinkedCheckpoint>();
  for (const checkpoint of checkpoints) {
    const other = newest.get(checkpoint.namespace);
    if (!other || compareText(checkpoint.id, other.id) > 0) newest.set(checkpoint.namespace, checkpoint);
  }
  const current = new Set<LinkedCheckpoint>();
  for (const tip of newest.values()) {
    for (let at: LinkedCheckpoint | undefined = tip; at; at = at.parent) current.add(at);
    for (let at = tip.children.at(-1); at; at = at.children.at(-1)) current.add(at);
  }
  return current;
}
