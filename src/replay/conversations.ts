import type { Generation } from "./model.js";
import { type GenerationRows, keyOf, type Tables, type ThreadRows } from "./thread-rows.js";

/** Merges the generations of each conversation. The conversation with the newest generation comes last. */
export function conversationsOf(rows: ThreadRows): Tables[] {
  const conversations = new Set<Tables>();
  const byGeneration = new Map<Generation | null, Tables>();
  for (const [generation, added] of rows.generations) {
    if (added.checkpoints.size + added.blobs.size + added.writes.size === 0) continue;
    const continued =
      added.parent === undefined
        ? [...conversations].findLast((earlier) => continues(added, earlier))
        : byGeneration.get(added.parent);
    const conversation = continued ?? { checkpoints: new Map(), blobs: new Map(), writes: new Map() };
    merge(conversation, added);
    byGeneration.set(generation, conversation);
    conversations.delete(conversation);
    conversations.add(conversation);
  }
  return [...conversations];
}

function continues(added: GenerationRows, earlier: Tables): boolean {
  const known = (namespace: string, id: string | null): boolean =>
    id !== null && earlier.checkpoints.has(keyOf(namespace, id));
  const checkpoints = [...added.checkpoints.values()];
  // Blobs alone are no conversation. Shallow rows never tell, and cannot collide.
  if (checkpoints.length + added.writes.size === 0 || checkpoints.some((row) => row.shallowVersion)) return true;
  return (
    checkpoints.some(({ namespace, id, parentId }) => known(namespace, id) || known(namespace, parentId)) ||
    [...added.writes.values()].some(({ namespace, checkpointId }) => known(namespace, checkpointId))
  );
}

function merge(into: Tables, added: Tables): void {
  for (const [key, row] of added.checkpoints) {
    into.checkpoints.set(key, { ...row, generation: into.checkpoints.get(key)?.generation ?? row.generation });
  }
  for (const [key, row] of added.blobs) into.blobs.set(key, row);
  for (const [key, row] of added.writes) into.writes.set(key, row);
}
