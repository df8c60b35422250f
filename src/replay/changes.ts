import { isFields, sameValue, type Value } from "../encodings/value.js";
import type { Change } from "./model.js";
import type { Channels } from "./state.js";

/** When a shorter text grows, it is shown whole, which reads better than only its new end. */
const MIN_LENGTH_FOR_APPEND = 200;

/** The changes that turn one state into the other. Their size follows what differs, not the size of the state. */
export function changesBetween(before: Channels, after: Channels): Change[] {
  const changes: Change[] = [];
  compareEntries(before, after, [], changes);
  return changes;
}

function compareEntries(before: Channels, after: Channels, path: string[], changes: Change[]): void {
  for (const [key, value] of after) {
    const old = before.get(key);
    if (old === undefined) changes.push({ op: "set", path: [...path, key], after: value });
    else if (old !== value) compareValues(old, value, [...path, key], changes);
  }
  for (const [key, old] of before) {
    if (!after.has(key)) changes.push({ op: "remove", path: [...path, key], before: old });
  }
}

function compareValues(before: Value, after: Value, path: string[], changes: Change[]): void {
  if (Array.isArray(before) && Array.isArray(after)) {
    compareLists(before, after, path, changes);
  } else if (isFields(before) && isFields(after)) {
    compareEntries(new Map(Object.entries(before)), new Map(Object.entries(after)), path, changes);
  } else if (isExtended(before, after)) {
    changes.push({ op: "append", path, text: (after as string).slice((before as string).length) });
  } else if (!sameValue(before, after)) {
    changes.push({ op: "set", path, before, after });
  }
}

function isExtended(before: Value, after: Value): boolean {
  if (typeof before !== "string" || typeof after !== "string") return false;
  return before.length >= MIN_LENGTH_FOR_APPEND && after.startsWith(before);
}

/**
 * One pass that keeps the items it can: enough for appending, editing in place and a sliding window. It finds an item
 * that moved by identity, which the decoder gives to equal bytes.
 */
function compareLists(before: Value[], after: Value[], path: string[], changes: Change[]): void {
  let [start, oldEnd, newEnd] = [0, before.length, after.length];
  while (start < oldEnd && start < newEnd && sameValue(before[start], after[start])) start++;
  while (start < oldEnd && start < newEnd && sameValue(before[oldEnd - 1], after[newEnd - 1])) {
    oldEnd--;
    newEnd--;
  }
  const oldIndexes = new Map<Value | undefined, number>();
  for (let at = oldEnd - 1; at >= start; at--) oldIndexes.set(before[at], at);

  let [oldAt, newAt] = [start, start];
  const spliceUpTo = (oldKept: number, newKept: number): void => {
    const [removed, added] = [before.slice(oldAt, oldKept), after.slice(newAt, newKept)];
    if (removed.length + added.length > 0) changes.push({ op: "splice", path, index: newAt, removed, added });
    [oldAt, newAt] = [oldKept + 1, newKept + 1];
  };
  for (let at = start; at < newEnd && oldAt < oldEnd; at++) {
    const alignedIndex = oldAt + (at - newAt);
    const kept =
      alignedIndex < oldEnd && sameValue(before[alignedIndex], after[at])
        ? alignedIndex
        : (oldIndexes.get(after[at]) ?? -1);
    if (kept >= oldAt) spliceUpTo(kept, at);
  }
  spliceUpTo(oldEnd, newEnd);
}

/** How many items two lists begin with that are one object, as the decoder makes of equal bytes. */
export function sharedStart(a: Value[], b: Value[]): number {
  let count = 0;
  while (count < a.length && count < b.length && a[count] === b[count]) count++;
  return count;
}
