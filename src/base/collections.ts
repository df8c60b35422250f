/** The items in order, at most `size` at a time. */
export function* chunksOf<T>(items: readonly T[], size: number): Generator<T[]> {
  for (let at = 0; at < items.length; at += size) yield items.slice(at, at + size);
}

export function groupBy<T, Key>(items: Iterable<T>, keyOf: (item: T) => Key): Map<Key, T[]> {
  const groups = new Map<Key, T[]>();
  for (const item of items) addToGroup(groups, keyOf(item), item);
  return groups;
}

export function addToGroup<K, V>(groups: Map<K, V[]>, key: K, item: V): void {
  const group = groups.get(key);
  if (group) group.push(item);
  else groups.set(key, [item]);
}

/** For more numbers than a `Set` can hold. */
export function includesSorted(sorted: Float64Array | Int32Array, value: number): boolean {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((sorted[middle] as number) < value) low = middle + 1;
    else high = middle;
  }
  return sorted[low] === value;
}

/** Hands each item to `visit` until that returns false. Returns the generator's result if it ran to its end. */
export async function forEachItem<Item, Result>(
  items: AsyncGenerator<Item, Result>,
  visit: (item: Item) => unknown,
): Promise<Result | undefined> {
  for (let step = await items.next(); ; step = await items.next()) {
    if (step.done) return step.value;
    if ((await visit(step.value)) === false) return undefined;
  }
}
