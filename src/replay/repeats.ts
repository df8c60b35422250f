import { isFields, isObject, type Repeat, sameValue, type Value } from "../encodings/value.js";
import type { Link } from "./history.js";
import { stateAt } from "./state.js";

const MAX_SEARCH_DEPTH = 3;
/** Anything smaller is easier to read than a reference to it. */
const MIN = { plainItems: 8, characters: 400 };

/**
 * A subgraph is handed the whole conversation and hands it all back, and so does many a node. This puts a reference in
 * place of what the state at one of `earlier` already held, so that the output does not grow as steps times state.
 */
export function withoutRepeats(value: Value, earlier: (Link | undefined)[], depth = 0): Value {
  const repeat = findRepeat(value, earlier);
  if (repeat) return Array.isArray(value) ? [repeat, ...value.slice(repeat.count ?? 0)] : repeat;
  if (!isFields(value) || depth === MAX_SEARCH_DEPTH) return value;
  return Object.fromEntries(
    Object.entries(value).map(([key, part]) => [key, withoutRepeats(part, earlier, depth + 1)]),
  );
}

function findRepeat(value: Value, earlier: (Link | undefined)[]): Repeat | undefined {
  if (!Array.isArray(value) && !isLarge(value)) return undefined;
  let best: Repeat | undefined;
  for (const link of earlier) {
    if (!link) continue;
    for (const [channel, held] of stateAt(link)) {
      if (!Array.isArray(value)) {
        if (held === value) return { $type: "repeat", step: link.number, channel, count: null };
      } else if (Array.isArray(held)) {
        const count = commonStart(value, held);
        const worthIt = count >= MIN.plainItems || (count > 0 && (isObject(value[0]) || isLarge(value[0] ?? null)));
        if (worthIt && count > (best?.count ?? 0)) best = { $type: "repeat", step: link.number, channel, count };
      }
    }
  }
  return best;
}

function commonStart(a: Value[], b: Value[]): number {
  let count = 0;
  while (count < a.length && count < b.length && sameValue(a[count], b[count])) count++;
  return count;
}

function isLarge(value: Value): boolean {
  let left = MIN.characters;
  const exhausts = (part: Value): boolean => {
    left -= typeof part === "string" ? part.length : 8;
    return left <= 0 || (typeof part === "object" && part !== null && Object.values(part).some(exhausts));
  };
  return exhausts(value);
}
